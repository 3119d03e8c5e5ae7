"""The data of a fitted model. `Model` adds its methods, and `model_file` its saved form."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxtca.data.cohort import Cohort
from jaxtca.diagnostics import Diagnostic
from jaxtca.tca.refit import FractionRefit


@dataclass(frozen=True, repr=False, eq=False)
class ModelContents:
    """The fields of `Model`, which documents them."""

    mu: pd.DataFrame
    sigma: pd.DataFrame
    common_sigma: pd.DataFrame
    gamma: pd.DataFrame
    delta: pd.DataFrame
    tau: float
    log_likelihood: pd.Series
    status: pd.Series
    cohort: Cohort
    refit: FractionRefit | None
    method: str
    notes: list[Diagnostic]
    provenance: dict[str, Any]


def build_gamma_columns(covariates: pd.Index | list[str], cell_types: pd.Index) -> pd.MultiIndex:
    """Return the (covariate, cell type) pairs, coded so that pandas considers them sorted."""
    codes = np.indices((len(covariates), len(cell_types))).reshape(2, -1)
    return pd.MultiIndex([covariates, cell_types], codes, names=["covariate", "cell_type"])
