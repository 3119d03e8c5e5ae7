"""Each site's estimated effects in the cell types, and their covariance."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxtca.linalg.packed import get_packed_indices


class CellTypeEffects(NamedTuple):
    """Unshrunk estimates, assumed to be normal around the true effects. NaN at an untested site.

    A site has m = types × columns effects, ordered by cell type. A numeric or binary phenotype has
    one column, and a categorical one has a column for each level except the reference.

    Attributes:
        estimate: The change in each cell type's methylation per unit of each column.
        packed_covariance: The upper triangle of the m × m covariance matrix, row by row.
    """

    estimate: Float[np.ndarray, "sites types columns"]
    packed_covariance: Float[np.ndarray, "sites pairs"]

    def unpack_covariance(self, sites: slice | np.ndarray) -> Float[np.ndarray, "selected m m"]:
        """Return the full covariance matrices of the indexed `sites`, in float64."""
        _, type_count, column_count = self.estimate.shape
        indices = get_packed_indices(type_count * column_count)
        return self.packed_covariance[sites].astype(float)[:, indices]


class AlternativeTest(NamedTuple):
    """The test of a phenotype under another selection of the hidden factors.

    Attributes:
        table: By site: `p_any`, `p_bulk`, `p_differ`, and the bulk effects and their errors.
        effects: The effects by cell type, with their covariance.
    """

    table: pd.DataFrame
    effects: CellTypeEffects
