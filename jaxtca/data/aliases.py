"""Type aliases for the arguments of the public functions."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np
import pandas as pd

from jaxtca.io.matrix import Matrix, SupportsShape

type PathLike = str | os.PathLike[str]
# Sites × samples.
type BetasLike = PathLike | pd.DataFrame | Matrix | SupportsShape
# One row per sample. Arrays and sequences are aligned by position, and the others by sample ID.
type TableLike = PathLike | pd.DataFrame | pd.Series | SupportsShape | Sequence[object]
# A formula over the sample sheet such as "age + sex", a table, or a list of names and tables.
type CovariatesLike = str | TableLike | Sequence[str | TableLike] | None
# A column name of the sample sheet, or one value per sample.
type PhenotypeLike = str | pd.Series | np.ndarray | Sequence[object]
# One site ID, or several.
type SitesLike = str | Iterable[str]
# Maps a name to one or several cell types.
type CellTypes = Mapping[str, str | Sequence[str]]
type Scale = Literal["beta", "m", "percent", "unbounded"]
# Values of the sample sheet that encode "missing". An empty sequence declares that none do.
type MissingCodeValues = str | float | Sequence[str | float]
# Codes for all columns, or by column name.
type MissingCodes = MissingCodeValues | Mapping[str, MissingCodeValues] | None
