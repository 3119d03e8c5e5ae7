"""`refactor`: reference-free components of cell composition (ReFACTor)."""

from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Unpack

import numpy as np
import pandas as pd
import scipy.linalg

from jaxtca.data.aliases import BetasLike, CovariatesLike, MissingCodes, Scale, TableLike
from jaxtca.data.covariate_basis import build_covariate_basis
from jaxtca.data.covariates import read_covariates
from jaxtca.data.dataset import MethylationDataset, open_dataset
from jaxtca.data.result_metadata import build_result_metadata
from jaxtca.diagnostics import Diagnostic, Diagnostics
from jaxtca.engine import Engine, EngineOptions
from jaxtca.errors import InputError
from jaxtca.fractions.refactor_block import (
    RefactorInputs,
    compute_cross_products,
    normalize_residuals,
    score_sites,
)
from jaxtca.io.input_files import track_input_files
from jaxtca.io.matrix import Matrix
from jaxtca.messages import Parameter

# The defaults of Rahmani et al. (2016).
DEFAULT_SITE_COUNT = 500
DEFAULT_MIN_SD = 0.02

# With more samples, the samples × samples cross-products cost more than subspace iteration.
_MAX_EXACT_SAMPLES = 4096
_OVERSAMPLING_DIMENSIONS = 256
_SUBSPACE_PASSES = 4
_BYTES_PER_VALUE = 16


class RefactorComponents(pd.DataFrame):
    """A DataFrame of samples × components, which `fit` accepts as `global_covariates`.

    Attributes:
        distances: By site, in ascending order: the distance from the low-rank approximation.
        loadings: The best sites × components.

    Example:
        >>> jaxtca.refactor(cohort.betas, 2, n_sites=50).loadings.shape
        (50, 2)
    """

    _metadata = ["distances", "loadings"]  # noqa: RUF012 (pandas' convention)

    @property
    def ranked_sites(self) -> pd.Index:
        """The sites that passed the filters, best first."""
        return self.distances.index


@dataclass(frozen=True, kw_only=True, eq=False)
class RefactorOptions:
    """The keywords of `refactor` that specify the components, validated on construction."""

    n_components: int
    rank: int
    covariates: CovariatesLike = None
    remove_covariates: bool = False
    n_sites: int = DEFAULT_SITE_COUNT
    min_sd: float = DEFAULT_MIN_SD
    missing_codes: MissingCodes = None

    def __post_init__(self) -> None:
        counts = {"n_components": self.n_components, "rank": self.rank, "n_sites": self.n_sites}
        for name, count in counts.items():
            if not isinstance(count, Integral) or count < 1:
                raise InputError(
                    Parameter(name), f" must be a whole number above 0, not {count!r}."
                )
        if not isinstance(self.min_sd, Real) or not self.min_sd >= 0:
            raise InputError(Parameter("min_sd"), f" must be 0 or more, not {self.min_sd!r}.")
        if self.n_components > self.n_sites:
            raise InputError(
                f"{self.n_sites} sites cannot give {self.n_components} components: raise ",
                Parameter("n_sites"),
                ".",
            )


@track_input_files
def refactor(
    betas: BetasLike,
    n_components: int,
    *,
    samples: TableLike | None = None,
    covariates: CovariatesLike = None,
    remove_covariates: bool = False,
    rank: int | None = None,
    n_sites: int = DEFAULT_SITE_COUNT,
    min_sd: float = DEFAULT_MIN_SD,
    scale: Scale = "beta",
    missing_codes: MissingCodes = None,
    **options: Unpack[EngineOptions],
) -> RefactorComponents:
    """Compute the principal components of the sites that a low-rank approximation fits best.

    Args:
        betas: Sites × samples.
        n_components: The number of components to return.
        samples: The sample sheet.
        covariates: A formula, names or a table, whose effects are removed before sites are ranked.
        remove_covariates: Whether to remove them before the components are computed, too.
        rank: The rank of the approximation, about the number of cell types. By default,
            `n_components`.
        n_sites: The number of best sites from which the components are computed.
        min_sd: Sites with a smaller standard deviation are excluded.
        scale: The scale of `betas`: "beta", "m", "percent" or "unbounded".
        missing_codes: Values of the covariates that encode "missing", as for `fit`.
        **options: The keywords of `jaxtca.engine.Engine`, such as `precision` and `device`.

    Returns:
        Samples × components, with the attributes `ranked_sites`, `distances` and `loadings`.

    Raises:
        InputError: If an option is invalid, or there are too few samples or variable sites.

    Example:
        >>> components = jaxtca.refactor(cohort.betas, 2, n_sites=50)
        >>> list(components), len(components)
        (['refactor1', 'refactor2'], 120)
    """
    engine = Engine(**options)
    refactor_options = RefactorOptions(
        n_components=n_components,
        rank=n_components if rank is None else rank,
        covariates=covariates,
        remove_covariates=remove_covariates,
        n_sites=n_sites,
        min_sd=min_sd,
        missing_codes=missing_codes,
    )
    diagnostics = Diagnostics()
    dataset = open_dataset(betas, diagnostics, samples=samples, scale=scale)
    return refactor_dataset(dataset, refactor_options, engine, diagnostics)


def refactor_dataset(
    dataset: MethylationDataset, options: RefactorOptions, engine: Engine, diagnostics: Diagnostics
) -> RefactorComponents:
    """Compute the ReFACTor components of the complete cases of a validated dataset."""
    cases = read_covariates(
        [options.covariates],
        dataset.matrix,
        dataset.sheet,
        diagnostics,
        missing_codes=options.missing_codes,
    )
    basis = build_covariate_basis(cases.columns()).vectors
    distances = rank_sites(
        cases.matrix,
        basis,
        options.rank,
        options.min_sd,
        engine,
        diagnostics,
        min_dimensions=options.n_components,
    )
    if len(distances) < options.n_sites:
        diagnostics.record_warning(
            "refactor_fewer_sites",
            f"The components come from {len(distances):,} sites, not {options.n_sites:,}.",
            item_count=len(distances),
        )

    removed_basis = basis if options.remove_covariates else basis[:, :1]
    best_sites = distances.index[: options.n_sites]
    components = _compute_components(
        cases.matrix, best_sites, removed_basis, options.n_components, engine, diagnostics
    )
    components.distances = distances
    components.attrs |= build_result_metadata(
        "refactor",
        diagnostics,
        engine,
        n_components=options.n_components,
        covariates=cases.terms,
        remove_covariates=options.remove_covariates,
        rank=options.rank,
        n_sites=options.n_sites,
        min_sd=options.min_sd,
        scale=dataset.scale,
    )
    return components


def rank_sites(
    matrix: Matrix,
    basis: np.ndarray,
    rank: int,
    min_sd: float,
    engine: Engine,
    diagnostics: Diagnostics,
    *,
    min_dimensions: int,
) -> pd.Series:
    """Return the sites' distances from the low-rank approximation, in ascending order.

    Args:
        matrix: Sites × samples.
        basis: An orthonormal basis of the intercept and the covariates, which are removed first.
        rank: The rank of the approximation.
        min_sd: Sites with a smaller standard deviation are excluded.
        engine: Runs the passes over the matrix.
        diagnostics: Receives the number of excluded sites.
        min_dimensions: The number of dimensions that the caller will extract from the sites.

    Raises:
        InputError: If too few samples or sites remain for that many dimensions.
    """
    sample_count, column_count = basis.shape
    dimension_count = max(rank + 1, min_dimensions)
    if sample_count - column_count < dimension_count:
        raise InputError(
            f"Too few samples for ReFACTor: an intercept, {column_count - 1} covariates and "
            f"{dimension_count} dimensions need {column_count + dimension_count} samples, but "
            f"there are {sample_count}."
        )
    inputs = RefactorInputs(basis, np.asarray(float(min_sd)), None)
    inputs = replace(inputs, axes=_compute_leading_eigenvectors(matrix, inputs, rank, engine))
    bytes_per_site = _BYTES_PER_VALUE * sample_count
    scores = engine.map(
        score_sites, matrix, inputs, label="Ranking sites", bytes_per_site=bytes_per_site
    )

    is_kept = scores.observed & scores.variable
    exclusion = Diagnostic(
        "refactor_sites_excluded",
        f"Of {len(is_kept):,} sites, ReFACTor excluded {(scores.observed & ~is_kept).sum():,} that "
        "vary too little (",
        Parameter("min_sd", float(min_sd)),
        f") and {(~scores.observed).sum():,} that are missing in most samples.",
        item_count=(~is_kept).sum(),
    )
    if is_kept.sum() < dimension_count:
        raise InputError(
            exclusion, f" That leaves {is_kept.sum()}, and it needs {dimension_count}."
        )
    if not is_kept.all():
        diagnostics.add_diagnostic(exclusion)
    distances = scores.distance[is_kept].astype(float)
    return pd.Series(distances, matrix.sites[is_kept], name="distance").sort_values(kind="stable")


def _compute_components(
    matrix: Matrix,
    sites: pd.Index,
    removed_basis: np.ndarray,
    component_count: int,
    engine: Engine,
    diagnostics: Diagnostics,
) -> RefactorComponents:
    """Return the principal components of the sites' standardised residuals on `removed_basis`."""
    values = matrix.read(matrix.sites.get_indexer(sites))
    inputs = RefactorInputs(removed_basis, np.zeros(()), None)
    unit_residuals = engine.call(normalize_residuals, values, inputs).z
    standardized = unit_residuals.astype(float) * np.sqrt(len(matrix.samples) - 1)
    loadings = np.linalg.svd(standardized, full_matrices=False).U[:, :component_count]
    # A component's sign is arbitrary, so its largest loading is made positive.
    largest_rows = np.abs(loadings).argmax(axis=0)
    loadings *= np.sign(loadings[largest_rows, np.arange(component_count)])

    has_values = np.isfinite(values).any(axis=0)
    diagnostics.record_excluded_samples(
        "samples_without_refactor_sites",
        matrix.samples[~has_values],
        "with no value at these sites",
    )
    names = [f"refactor{number}" for number in range(1, component_count + 1)]
    scores = standardized.T[has_values] @ loadings
    components = RefactorComponents(scores, matrix.samples[has_values], names)
    components.loadings = pd.DataFrame(loadings, sites, names)
    return components


def _compute_leading_eigenvectors(
    matrix: Matrix, inputs: RefactorInputs, rank: int, engine: Engine
) -> np.ndarray:
    """Return samples × rank: the leading eigenvectors of ZᵀZ, for the standardised sites Z."""
    sample_count = len(matrix.samples)

    def multiply_gram(vectors: np.ndarray | None) -> np.ndarray:
        """Return ZᵀZ times `vectors`, or ZᵀZ itself for None."""
        return engine.sum(
            compute_cross_products,
            matrix,
            replace(inputs, axes=vectors),
            label="Finding components",
            bytes_per_site=_BYTES_PER_VALUE * sample_count,
        )

    if sample_count <= _MAX_EXACT_SAMPLES:
        leading_indices = sample_count - rank, sample_count - 1
        return scipy.linalg.eigh(multiply_gram(None), subset_by_index=leading_indices)[1]
    # Subspace iteration (Halko, Martinsson and Tropp 2011, algorithm 4.4).
    vectors = np.random.default_rng(0).normal(size=(sample_count, rank + _OVERSAMPLING_DIMENSIONS))
    for _ in range(_SUBSPACE_PASSES):
        vectors = multiply_gram(np.linalg.qr(vectors).Q)
    return np.linalg.svd(vectors, full_matrices=False).U[:, :rank]
