"""The probes that a site table masks as unreliable, which no analysis tests by default."""

import numpy as np
import pandas as pd

from jaxtca.data.site_annotations import MASK_COLUMN
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.messages import Parameter

# Both the flag of such a probe and, unless it is tested, its status.
MASKED_LABEL = "masked"


def select_unmasked_sites(
    annotations: pd.DataFrame, keep_masked: bool, diagnostics: Diagnostics
) -> np.ndarray:
    """Return whether each site of `annotations` is to be tested, and record the others.

    Raises:
        InputError: If none is.
    """
    if keep_masked or MASK_COLUMN not in annotations:
        return np.ones(len(annotations), bool)
    is_masked = annotations[MASK_COLUMN].to_numpy()
    record_masked_sites(is_masked, diagnostics)
    return ~is_masked


def record_masked_sites(is_masked: np.ndarray, diagnostics: Diagnostics) -> None:
    """Record how many sites are not tested, or raise `InputError` if that is all of them."""
    parts = (
        f"{is_masked.sum():,} sites are masked as cross-reactive or affected by a SNP, and are not "
        "tested. To test them, set ",
        Parameter("keep_masked", True),
        ".",
    )
    if is_masked.all():
        raise InputError("No site is left to test: ", *parts)
    if is_masked.any():
        diagnostics.record_info("sites_masked", *parts, item_count=int(is_masked.sum()))
