"""Name the array that a matrix's site IDs suggest, without any annotation file."""

import numpy as np
import pandas as pd

from jaxtca.diagnostics import Diagnostics
from jaxtca.io.manifest_reader import strip_replicate_suffixes
from jaxtca.messages import Parameter

_PREVIEW_SITE_COUNT = 1000
# The IDs of human CpGs are spread evenly up to cg28000000, and most of the mouse's lie above.
_HUMAN_MEDIAN_RANGE = 5_000_000, 28_000_000
# In ascending order, rounded up: the probes of the arrays whose IDs have no suffix. EPIC v2's are
# often removed.
_PROBE_COUNTS = {
    "HM27": 28_000,
    "Mammal40": 39_000,
    "HM450": 487_000,
    "EPIC": 869_000,
    "EPICv2": 938_000,
}
_MSA_PROBE_COUNT = 285_000
# Filtering seldom leaves a smaller proportion of an array's probes.
_MIN_RETAINED_PROPORTION = 0.6


def infer_platform_from_ids(sites: pd.Index) -> str | None:
    """Return the platform that the form and the number of `sites` suggest, if any."""
    preview = sites[:: max(len(sites) // _PREVIEW_SITE_COUNT, 1)]
    numbers = pd.to_numeric(preview.str.extract(r"^cg(\d{8})", expand=False))
    if numbers.isna().mean() > 0.5 or np.nanmedian(numbers) < _HUMAN_MEDIAN_RANGE[0]:
        return None
    if np.nanmedian(numbers) > _HUMAN_MEDIAN_RANGE[1]:
        return "MM285"

    def is_plausible(probe_count: int) -> bool:
        return _MIN_RETAINED_PROPORTION * probe_count <= len(sites) <= probe_count

    if np.mean(strip_replicate_suffixes(preview) != preview) > 0.5:
        return "MSA" if is_plausible(_MSA_PROBE_COUNT) else "EPICv2"
    return next((name for name, count in _PROBE_COUNTS.items() if is_plausible(count)), None)


def record_platform_hint(sites: pd.Index, diagnostics: Diagnostics) -> None:
    """Tell a user who gave no site table which one would fit."""
    if (platform := infer_platform_from_ids(sites)) is not None:
        diagnostics.record_info(
            "platform_suggested",
            f"The site IDs suggest the {platform} array. For its positions, genes and mask of "
            "unreliable probes, set ",
            Parameter("site_table", platform),
            ".",
        )
