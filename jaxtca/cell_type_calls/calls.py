"""`call_cell_types`: from each site's estimated effects to the cell types that have them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.special import expit

from jaxtca.association.effect_columns import get_effect_columns
from jaxtca.association.effects import CellTypeEffects
from jaxtca.cell_type_calls.neighbor_pooling import TrainingHits, pool_hits_with_neighbors
from jaxtca.cell_type_calls.neighbors import HitNeighborhoods, NeighborSharing, SitePositions
from jaxtca.cell_type_calls.passes import PatternPasses
from jaxtca.cell_type_calls.pattern_labels import label_patterns, select_calls
from jaxtca.cell_type_calls.pattern_prior import (
    PatternPrior,
    choose_candidates,
    estimate_log_odds,
    estimate_prior,
    increase_odds_to_fdr,
)
from jaxtca.cell_type_calls.proportion_table import build_proportion_table
from jaxtca.cell_type_calls.site_posterior import SitePosterior
from jaxtca.engine import Engine

# More hits would make the posterior narrower than a finite list of patterns justifies.
MAX_TRAINING_HITS = 1000
_MOMENT_SITE_COUNT = 64


class CellTypeCalls(NamedTuple):
    """The result of `call_cell_types`.

    Attributes:
        columns: By site: `prob_<type>`, `called_<type>`, `pattern`, which only hits have, and then
            `posterior_effect_<type>` and `posterior_sd_<type>`.
        patterns: The table of `build_proportion_table`.
        prior: The prior, for calling further effects of the same study, such as those of regions.
        sharing: What adjacent sites share; None unless a hit has a neighbour.
    """

    columns: dict[str, Any]
    patterns: pd.DataFrame
    prior: PatternPrior
    sharing: NeighborSharing | None


def call_cell_types(
    effects: CellTypeEffects,
    is_hit: Bool[np.ndarray, " sites"],
    cell_types: list[str],
    *,
    levels: Sequence[str],
    fdr: float,
    engine: Engine,
    cell_type_correlation: Float[np.ndarray, "types types"] | None = None,
    test_count: float | None = None,
    design_effect: float = 1.0,
    prior: PatternPrior | None = None,
    positions: SitePositions | None = None,
) -> CellTypeCalls:
    """Estimate the proportions of the patterns among the hits, and call each hit's cell types.

    Args:
        effects: The estimates, by site.
        is_hit: The sites that are significant at the false discovery rate `fdr`. Only they get
            calls.
        cell_types: The names of the cell types.
        levels: The phenotype's design columns, which name the columns of the effects.
        fdr: Also the expected proportion of false calls.
        engine: How to compute. The work is small, so it is never sent to a Dask cluster.
        cell_type_correlation: From `compute_cell_type_correlation`. Groups of related types get a
            higher prior probability than other groups.
        test_count: The number of tests that the hits were selected from. By default, the number of
            sites with estimates.
        design_effect: The number of hits that are as informative about the proportions as one
            independent hit, if their errors are correlated.
        prior: A prior to use, instead of estimating one.
        positions: With these, the hits pool their evidence with their neighbours. They are not used
            with a given `prior`.
    """
    is_hit = np.asarray(is_hit, bool)
    site_count, type_count, column_count = effects.estimate.shape
    estimates = effects.estimate.reshape(site_count, type_count * column_count)
    is_pending = np.isfinite(estimates.sum(axis=1))
    tested_rows = np.flatnonzero(is_pending)
    hit_count = int(is_hit.sum())
    log_odds = estimate_log_odds(hit_count, test_count or len(tested_rows), fdr, column_count)
    # Each table column is contiguous.
    posterior = SitePosterior(
        np.full((site_count, type_count), np.nan, np.float32, "F"),
        *(np.full(estimates.shape, np.nan, order="F") for _ in range(2)),
    )

    def store_posterior(rows: np.ndarray, values: SitePosterior) -> None:
        for destination, source in zip(posterior, values, strict=True):
            destination[rows] = source
        is_pending[rows] = False

    training_rows = np.zeros(0, int)
    if prior is None:
        sorted_rows = _sort_by_z_score(effects, tested_rows)
        training_rows = subsample_evenly(sorted_rows[is_hit[sorted_rows]], MAX_TRAINING_HITS)
        candidates = choose_candidates(
            effects,
            subsample_evenly(sorted_rows, _MOMENT_SITE_COUNT),
            training_rows,
            cell_type_correlation,
            log_odds=log_odds,
            design_effect=design_effect,
            engine=engine,
        )
        prior = PatternPrior(candidates, None)
    passes = PatternPasses(effects, prior.candidates, engine)

    sharing = None
    if len(training_rows):
        log_factors = passes.compute_log_bayes_factors(training_rows)
        prior = estimate_prior(prior.candidates, log_factors, log_odds, design_effect)
        assert prior.posterior is not None
        responsibilities = prior.posterior.responsibilities
        log_odds = increase_odds_to_fdr(log_odds, log_factors, responsibilities, fdr)
        probabilities = responsibilities * expit(log_factors + log_odds)
        if positions is not None:
            neighborhoods = HitNeighborhoods(effects, positions, is_hit)
            if np.isin(training_rows, neighborhoods.hit_rows).any():
                prior, probabilities, sharing = pool_hits_with_neighbors(
                    passes,
                    neighborhoods,
                    TrainingHits(training_rows, log_factors, probabilities),
                    prior,
                    log_odds=log_odds,
                    design_effect=design_effect,
                    store_other_hits=store_posterior,
                )
        store_posterior(training_rows, passes.average_patterns(training_rows, probabilities))
    # The other sites did not inform the proportions, so the posterior means are their prior.
    if len(other_rows := np.flatnonzero(is_pending)):
        pattern_log_odds = log_odds + np.log(prior.get_proportions())
        store_posterior(other_rows, passes.apply_prior(other_rows, pattern_log_odds))

    columns, labels = _build_columns(posterior, is_hit, cell_types, levels, fdr)
    return CellTypeCalls(columns, build_proportion_table(prior, cell_types, labels), prior, sharing)


def subsample_evenly(rows: np.ndarray, max_count: int) -> np.ndarray:
    """Return `rows`, or `max_count` evenly spaced elements of it if it has more."""
    if len(rows) <= max_count:
        return rows
    return rows[((np.arange(max_count) + 0.5) * len(rows) // max_count).astype(int)]


def _build_columns(
    posterior: SitePosterior,
    is_hit: Bool[np.ndarray, " sites"],
    cell_types: list[str],
    levels: Sequence[str],
    fdr: float,
) -> tuple[dict[str, Any], list[str]]:
    """Return the columns of `CellTypeCalls`, and the labels of the hits."""
    probabilities = posterior.probability
    is_called = np.zeros(probabilities.shape, bool)
    # With a single cell type, every hit is in that type.
    is_called[is_hit] = True if len(cell_types) == 1 else select_calls(probabilities[is_hit], fdr)
    labels = label_patterns(probabilities[is_hit], is_called[is_hit], cell_types)
    columns: dict[str, Any] = {
        f"{prefix}_{name}": values[:, index]
        for prefix, values in (("prob", probabilities), ("called", is_called))
        for index, name in enumerate(cell_types)
    }
    patterns = pd.Series(labels, np.flatnonzero(is_hit), str).reindex(range(len(is_hit)))
    columns["pattern"] = patterns.array
    mean_columns = get_effect_columns("posterior_effect", cell_types, levels)
    columns.update(zip(mean_columns, posterior.mean.T, strict=True))
    std_columns = get_effect_columns("posterior_sd", cell_types, levels)
    columns.update(zip(std_columns, posterior.std.T, strict=True))
    return columns, labels


def _sort_by_z_score(effects: CellTypeEffects, rows: np.ndarray) -> np.ndarray:
    """Sort `rows` by the first effect's |z|, so that subsamples do not depend on site order."""
    with np.errstate(divide="ignore", invalid="ignore"):
        squared_z = effects.estimate[rows, 0, 0] ** 2 / effects.packed_covariance[rows, 0]
    return rows[np.argsort(squared_z)]
