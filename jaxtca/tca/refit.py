"""Re-estimation of the fractions, by alternating between the sites' and the samples' parameters.

The bulk means identify the fractions only up to a linear map, along which an unpenalised
alternation drifts. The objective is therefore the negative log-likelihood plus a penalty that
treats the input fractions as noisy measurements of the true ones.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxtca.data.aliases import SitesLike
from jaxtca.data.covariate_basis import build_covariate_basis
from jaxtca.data.design import Design
from jaxtca.data.lookup import find_sites
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine
from jaxtca.errors import InputError
from jaxtca.fractions.refactor import DEFAULT_MIN_SD, DEFAULT_SITE_COUNT, rank_sites
from jaxtca.io.matrix import ArrayMatrix, Matrix
from jaxtca.messages import Parameter, SampleIds
from jaxtca.stats.status import SiteStatus
from jaxtca.tca.refit_optimizer import RefitOptimizer
from jaxtca.tca.refit_steps import GAIN_TOLERANCE, SiteRequirements, compute_site_status

# The sites are held in memory, and their SVD is computed in one piece.
_MAX_SITES = 50_000
# The conventional minimum number of observations for each coefficient of a regression.
_MIN_SITES_PER_CELL_TYPE = 5
_MAX_ITERATIONS = 10
_FINAL_STEPS = 20
# The alternation stops at a smaller gain in log-likelihood per sample. A step of d standard errors
# gains d² / 2, so this is about a third of a standard error.
_ITERATION_TOLERANCE = 10 * GAIN_TOLERANCE


@dataclass(frozen=True)
class FractionRefit:
    """The result of `refit_fractions=True`, available as `Model.refit`.

    Attributes:
        fractions: The refitted fractions, as samples × cell types.
        converged: By sample, whether its fractions are optimal given the sites' parameters.
        sites: The IDs of the sites that were used.
        objective: The penalised negative log-likelihood after each iteration.
    """

    fractions: pd.DataFrame
    converged: pd.Series
    sites: pd.Index
    objective: list[float]


def refit_cell_fractions(
    engine: Engine,
    matrix: Matrix,
    design: Design,
    diagnostics: Diagnostics,
    *,
    sites: SitesLike | None = None,
    tau: float | None = None,
    bounded: bool = True,
) -> FractionRefit:
    """Refit the fractions of a full-rank `design` on `sites`, or on those that ReFACTor selects.

    Raises:
        InputError: If there is only one cell type, or there are too few or too many sites.
    """
    input_fractions = design.fractions
    sample_ids = input_fractions.index
    sample_count, cell_type_count = input_fractions.shape
    if cell_type_count == 1:
        raise InputError(
            Parameter("refit_fractions", True), " requires at least 2 cell types, but there is 1."
        )
    covariate_basis = build_covariate_basis(design.cell, design.global_).vectors
    informative = _read_informative_sites(
        engine, matrix, design, covariate_basis, sites, bounded, diagnostics
    )
    optimizer = RefitOptimizer(engine, informative, design, covariate_basis, tau, bounded)
    objective: list[float] = []
    min_gain = _ITERATION_TOLERANCE * sample_count
    for _ in range(_MAX_ITERATIONS):
        optimizer.update_sites()
        objective.append(optimizer.update_fractions(max_steps=1).objective)
        if len(objective) > 1 and objective[-2] - objective[-1] < min_gain:
            break
    final = optimizer.update_fractions(max_steps=_FINAL_STEPS)

    observed_counts = np.isfinite(informative.values).sum(0)
    converged = final.converged & (observed_counts >= cell_type_count)
    fractions = optimizer.fractions / optimizer.fractions.sum(1, keepdims=True)
    fractions = np.where(observed_counts[:, None] > 0, fractions, input_fractions)
    diagnostics.record_warning(
        "fractions_refitted",
        f"Refitted the fractions on {len(informative.sites):,} sites; their mean absolute change "
        f"is {np.abs(fractions - input_fractions.to_numpy()).mean():.3f}.",
        item_count=len(informative.sites),
    )
    if len(unconverged := sample_ids[~converged]):
        diagnostics.record_warning(
            "refit_not_converged",
            f"The fractions of {len(unconverged):,} samples did not converge",
            SampleIds(unconverged),
            ".",
            item_count=len(unconverged),
        )
    return FractionRefit(
        fractions=pd.DataFrame(fractions, sample_ids, input_fractions.columns),
        converged=pd.Series(converged, sample_ids, name="converged"),
        sites=informative.sites,
        objective=[*objective, final.objective],
    )


def _read_informative_sites(
    engine: Engine,
    matrix: Matrix,
    design: Design,
    covariate_basis: np.ndarray,
    sites: SitesLike | None,
    bounded: bool,
    diagnostics: Diagnostics,
) -> ArrayMatrix:
    """Read `sites`, or ReFACTor's selection, into memory, and keep those whose status is OK."""
    n, k = design.fractions.shape
    p = design.build_matrix().shape[1]
    if sites is None:
        min_sd = DEFAULT_MIN_SD if bounded else 0
        distances = rank_sites(
            matrix, covariate_basis, k, min_sd, engine, diagnostics, min_dimensions=k
        )
        sites = distances.index[:DEFAULT_SITE_COUNT]
    rows = np.unique(find_sites(sites, matrix.sites, "the betas"))
    if len(rows) > _MAX_SITES:
        raise InputError(
            Parameter("refit_sites"), f" has {len(rows):,} sites; the limit is {_MAX_SITES:,}."
        )
    candidates = ArrayMatrix(matrix.read(rows), matrix.sites[rows], matrix.samples)
    requirements = SiteRequirements(min_sample_count=p + k + 1, bounded=bounded)
    status = engine.map(
        compute_site_status, candidates, requirements, bytes_per_site=8 * n, label="Checking"
    )
    is_ok = status == SiteStatus.OK
    min_site_count = _MIN_SITES_PER_CELL_TYPE * k
    if is_ok.sum() < min_site_count:
        raise InputError(
            f"Refitting the fractions of {k} cell types requires {min_site_count} sites with the "
            f"status 'ok', but there are {is_ok.sum()}. List more sites in ",
            Parameter("refit_sites"),
            ".",
        )
    return ArrayMatrix(candidates.values[is_ok], candidates.sites[is_ok], matrix.samples)
