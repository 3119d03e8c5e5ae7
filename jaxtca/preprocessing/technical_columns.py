"""Add each array's technical records to the sample sheet.

`confounders.sample_records` recognises them by name, as evidence that a hidden factor is a batch.
"""

import numpy as np
import pandas as pd

from jaxtca.data.covariate_basis import ZERO_NORM_TOLERANCE

_CHIP_COLUMNS = ["chip", "position"]
# The first components are the background, the brightness and the balance of the channels.
_CONTROL_COLUMNS = [f"control_probes_{number}" for number in range(1, 5)]
TECHNICAL_COLUMNS = (*_CHIP_COLUMNS, *_CONTROL_COLUMNS)


def add_technical_columns(
    sheet: pd.DataFrame, qc: pd.DataFrame, controls: pd.DataFrame
) -> pd.DataFrame:
    """Add `chip`, `position` and `control_probes_N`, except for names that the sheet has."""
    records = qc[_CHIP_COLUMNS].join(_compute_control_components(controls))
    existing_names = {str(name).casefold() for name in sheet}
    return sheet.join(records[[name for name in records if name not in existing_names]])


def _compute_control_components(controls: pd.DataFrame) -> pd.DataFrame:
    """Return the principal components of the log intensities, as in Lehne et al. (2015)."""
    # An intensity of 0 is a bead type that some revision of the chip lacks.
    values = np.log2(controls.loc[:, controls.all()].to_numpy(float))
    vectors, singular_values, _ = np.linalg.svd(values - values.mean(axis=0), full_matrices=False)
    count = min(len(_CONTROL_COLUMNS), int((singular_values > ZERO_NORM_TOLERANCE).sum()))
    scores = vectors[:, :count] * np.sqrt(len(values))
    # The sign of a singular vector depends on the LAPACK library.
    scores *= np.where(scores[:1] < 0, -1, 1)
    return pd.DataFrame(scores, controls.index, _CONTROL_COLUMNS[:count])
