"""The phenotype of `regress`: its covariates, its outliers and its correlation within clusters."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from jaxtca.confounders.groupings import SampleClusters, count_shared_pairs
from jaxtca.data.covariate_basis import CovariateBasis
from jaxtca.data.covariates import CompleteCases
from jaxtca.data.design import Design
from jaxtca.data.phenotype import Phenotype
from jaxtca.data.phenotype_recoding import find_recoded_variables
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.messages import Parameter, format_name_list, list_private_names
from jaxtca.regression.site_terms import MIN_UNEXPLAINED_PROPORTION
from jaxtca.regression.two_step import IntraclassCorrelation

# The probability that a normal phenotype is reported to have an outlier.
_OUTLIER_ALPHA = 0.01
# Residuals are clipped at the usual 2.5 standard deviations, but at most a tenth of them.
_CLIP_SD = 2.5
_MAX_CLIPPED_PROPORTION = 0.1
_CLIP_ITERATIONS = 10


class PhenotypeCorrelation(NamedTuple):
    """The phenotype's correlation Ω between samples.

    Attributes:
        components: One term for each grouping.
        efficiency: The ratio of effective to actual samples, (tr Ω)² / (n tr Ω²).
    """

    components: tuple[IntraclassCorrelation, ...]
    efficiency: float

    def compute_excess_df(self, columns: np.ndarray) -> float:
        """Compute tr(Cᵀ(Ω − I)C): the further df that the orthonormal `columns` C remove."""
        return float(
            sum(
                term.correlation
                @ (
                    np.bincount(term.cluster_codes, column) ** 2
                    - np.bincount(term.cluster_codes, column**2)
                )
                for term in self.components
                for column in columns.T
            )
        )


def build_phenotype_basis(
    phenotype: Phenotype,
    design: Design,
    complete_cases: CompleteCases,
    required_df: int,
    diagnostics: Diagnostics,
) -> CovariateBasis:
    """Build the basis of the model's fractions and covariates, and the phenotype's covariates.

    Raises:
        InputError: If the phenotype has more than two levels, is constant, or is collinear with
            the basis; or if fewer than `required_df` degrees of freedom remain.
    """
    name = phenotype.name
    y = phenotype.columns.loc[complete_cases.sheet.index]
    if y.shape[1] > 1:
        raise InputError(
            f"The phenotype {name!r} has {y.shape[1] + 1} levels, but regress requires a numeric "
            "or binary one. Use associate, or exclude the samples of the other levels."
        )
    phenotype_covariates = complete_cases.columns()
    basis = design.build_basis(phenotype_covariates)
    if len(basis.names) + required_df > len(y):
        required_count = len(basis.names) + len(basis.dropped) + required_df
        raise InputError(
            f"Too few samples: {design.fractions.shape[1]} fractions, "
            f"{design.cell.shape[1] + design.global_.shape[1]} covariates of the model, "
            f"{phenotype_covariates.shape[1]} of the phenotype and {required_df} degrees of "
            f"freedom for the effects and residuals require {required_count} samples, but there "
            f"are {len(y)}."
        )
    if len(dropped := basis.dropped.difference(basis.names)):
        diagnostics.record_warning(
            "covariates_redundant",
            f"Dropped {len(dropped):,} covariates that are constant or redundant",
            list_private_names(dropped),
            ".",
            item_count=len(dropped),
        )
    if np.ptp(y.to_numpy()) == 0:
        raise InputError(f"The phenotype {name!r} does not vary among {len(y)} samples.")

    _validate_not_in_model(replace(phenotype, columns=y), design, complete_cases.sheet)
    variables = complete_cases.formulas[0].variables
    same_variables = [variable for variable in variables if variable == phenotype.variable]
    if collinear_names := same_variables or basis.find_collinear_columns(y):
        raise InputError(
            f"The phenotype {name!r} is collinear with {format_name_list(collinear_names)}. "
            "Remove those from ",
            Parameter("covariates"),
            ".",
        )
    return basis


def _validate_not_in_model(phenotype: Phenotype, design: Design, sheet: pd.DataFrame) -> None:
    recoded_columns = [
        column
        for variable in find_recoded_variables(phenotype, design, sheet)
        for columns in design.find_variable_columns(variable)
        for column in columns
    ]
    names = list(dict.fromkeys(recoded_columns))
    if names := names or design.build_basis().find_collinear_columns(phenotype.columns):
        raise InputError(
            f"The test would be circular: the phenotype {phenotype.name!r} is determined by "
            f"covariates or fractions of the model ({format_name_list(names)}). Fit the model "
            "without it, or use associate."
        )


def has_outliers(residuals: np.ndarray, phenotype_values: pd.Series) -> bool:
    """Test whether a non-binary phenotype's largest residual exceeds a normal Bonferroni bound."""
    limit = -ndtri(_OUTLIER_ALPHA / 2 / len(residuals)) * residuals.std()
    return phenotype_values.nunique() > 2 and bool(np.abs(residuals).max() > limit)


def clip_outliers(y: np.ndarray, basis: CovariateBasis) -> np.ndarray:
    """Convert the residuals `y` to Huber's pseudo-observations, and adjust them again.

    Each sample is clipped about its leave-one-out prediction. About its fitted value, an outlier
    with unusual fractions would not be clipped, and such samples dominate the tests by cell type.
    """
    leverages = np.square(basis.vectors).sum(axis=1)
    one_minus_leverage = np.maximum(1 - leverages, MIN_UNEXPLAINED_PROPORTION)
    clipped = y
    for _ in range(_CLIP_ITERATIONS):
        residuals = basis.compute_residuals(clipped)
        predicted = clipped - residuals / one_minus_leverage
        min_limit = np.quantile(np.abs(y - predicted), 1 - _MAX_CLIPPED_PROPORTION)
        limit = max(_CLIP_SD * residuals.std(), min_limit)
        clipped = np.clip(y, predicted - limit, predicted + limit)
    return basis.compute_residuals(clipped)


def estimate_phenotype_correlation(y: np.ndarray, clusters: SampleClusters) -> PhenotypeCorrelation:
    """Fit Ω = I + Σ_g ρ_g [same cluster of g] to the products y_i y_j (Haseman and Elston 1972).

    ρ is 1 for a phenotype that is constant in clusters, and −1 for one that alternates in pairs.
    """
    groupings = clusters.groupings
    if not groupings:
        return PhenotypeCorrelation((), 1.0)
    y = y / y.std()
    all_codes = [grouping.codes for grouping in groupings]
    product_sums = [(np.square(np.bincount(codes, y)).sum() - y @ y) / 2 for codes in all_codes]
    pair_counts = np.array(
        [[count_shared_pairs(first, second) for second in all_codes] for first in all_codes]
    )
    rho = np.linalg.lstsq(pair_counts, np.array(product_sums))[0]

    # A cluster of size s has the eigenvalues 1 − ρ and 1 + (s − 1) ρ, which must not be negative.
    rho /= max(rho.clip(min=0).sum(), 1)
    components = tuple(
        IntraclassCorrelation(
            grouping.codes, np.maximum(correlation, -1 / np.maximum(grouping.sizes - 1, 1))
        )
        for grouping, correlation in zip(groupings, rho, strict=True)
    )
    return PhenotypeCorrelation(components, float(len(y) / (len(y) + 2 * rho @ pair_counts @ rho)))
