"""The pass over the cohorts. Only one cohort's estimates are in memory at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special

from jaxtca.association.effects import CellTypeEffects
from jaxtca.cell_type_calls.calls import subsample_evenly
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine, tree
from jaxtca.io.matrix import ArrayMatrix
from jaxtca.linalg.packed import get_packed_diagonal_indices
from jaxtca.meta_analysis.consistency import SignComparison, compare_signs
from jaxtca.meta_analysis.fixed_effects import (
    CohortSummaryStatistics,
    EffectMapping,
    NormalEquations,
    PooledStatistics,
    PoolingSums,
    StandardizedScores,
    compute_cohort_terms,
    solve_fixed_effects,
)
from jaxtca.meta_analysis.site_matching import SiteRowMapping
from jaxtca.study.summary import MULTIMODAL_COLUMN, PhenotypeCoding, StudySummary

# The sampling error of an overlap is then below the uncertainty of the cohorts' own inflation.
_MAX_COMPARED_SITES = 20_000


class AlignedCohort(NamedTuple):
    """A cohort's summary, with the mappings from the pooled sites and effects to its own."""

    summary: StudySummary
    row_mapping: SiteRowMapping
    effect_mapping: EffectMapping


class PoolingResult(NamedTuple):
    """The outcome of pooling, by site.

    Attributes:
        statistics: The pooled estimates and test statistics.
        cohort_counts: The number of cohorts that contribute.
        sample_counts: The number of samples in those cohorts.
        is_multimodal: Whether any cohort flagged the site as multimodal.
        bulk_weights: By cohort, the trace of its information on the bulk effects, or 0.
        scores: By cohort, its z-scores at a subsample of the sites that cohorts share.
        sign_comparisons: By cohort, for a phenotype with one effect.
    """

    statistics: PooledStatistics
    cohort_counts: np.ndarray
    sample_counts: np.ndarray
    is_multimodal: np.ndarray
    bulk_weights: dict[str, np.ndarray]
    scores: dict[str, StandardizedScores]
    sign_comparisons: dict[str, SignComparison]

    @property
    def effects(self) -> CellTypeEffects:
        """The pooled effects by cell type and level, with their covariance."""
        by_type = self.statistics.by_type
        site_count, type_count = self.statistics.marginal_chi2.shape
        estimates = by_type.effects.reshape(site_count, type_count, -1)
        return CellTypeEffects(estimates, by_type.packed_covariance)


@dataclass(frozen=True)
class CohortPool:
    """The cohorts of a meta-analysis, and the sites and effects into which they are pooled.

    Attributes:
        cohorts: By name.
        site_count: The number of pooled sites.
        cell_types: The pooled cell types.
        coding: The encoding of the pooled phenotype.
        engine: It must have float64 precision.
    """

    cohorts: Mapping[str, AlignedCohort]
    site_count: int
    cell_types: list[str]
    coding: PhenotypeCoding
    engine: Engine

    def pool_effects(self, diagnostics: Diagnostics) -> PoolingResult:
        """Sum the cohorts' normal equations, and solve them for the pooled effects."""
        level_count = len(self.coding.columns)
        effect_count = len(self.cell_types) * level_count
        accumulator = _CohortAccumulator(
            self.site_count, effect_count, level_count, self._select_compared_rows(), diagnostics
        )
        # An external table is checked against the cohorts that state their coding.
        for name in sorted(
            self.cohorts, key=lambda key: self.cohorts[key].summary.header.is_external
        ):
            accumulator.add_cohort(name, self.cohorts[name], self.engine)
        statistics = self.engine.map(
            solve_fixed_effects,
            _wrap_as_matrix(accumulator.cohort_counts[:, None]),
            None,
            accumulator.sums,
            bytes_per_site=_estimate_bytes_per_site(effect_count),
            label="Pooling",
        )
        return PoolingResult(
            statistics,
            accumulator.cohort_counts,
            accumulator.sample_counts,
            accumulator.is_multimodal,
            accumulator.bulk_weights,
            accumulator.scores,
            accumulator.sign_comparisons,
        )

    def _select_compared_rows(self) -> np.ndarray:
        listing_counts = np.zeros(self.site_count, int)
        for cohort in self.cohorts.values():
            listing_counts[cohort.row_mapping.pooled_rows] += 1
        return subsample_evenly(np.flatnonzero(listing_counts > 1), _MAX_COMPARED_SITES)

    def get_by_type_cohorts(self) -> dict[str, AlignedCohort]:
        """Return the cohorts that contribute to the effects by cell type."""
        return {
            name: cohort
            for name, cohort in self.cohorts.items()
            if cohort.effect_mapping.cell_types.any()
        }

    def select_cohort(self, name: str, pooled_rows: np.ndarray) -> Self:
        """Return a pool of the cohort `name` alone, restricted to the sites at `pooled_rows`."""
        cohort = self.cohorts[name]
        new_rows = pd.Index(pooled_rows).get_indexer(cohort.row_mapping.pooled_rows)
        is_selected = new_rows >= 0
        mapping = SiteRowMapping(cohort.row_mapping.cohort_rows[is_selected], new_rows[is_selected])
        cohorts = {name: cohort._replace(row_mapping=mapping)}
        return replace(self, cohorts=cohorts, site_count=len(pooled_rows))

    def compute_cell_type_correlation(self) -> np.ndarray:
        """Average the cell types' correlation matrix over the cohorts and over merged types."""
        matrices = []
        for cohort in self.get_by_type_cohorts().values():
            membership = cohort.effect_mapping.cell_types
            averaging = membership / membership.sum(axis=0)
            correlation = np.array(cohort.summary.header.cell_type_correlation)
            matrices.append(averaging.T @ correlation @ averaging)
        mean_matrix = np.mean(matrices, axis=0)
        std = np.sqrt(mean_matrix.diagonal().clip(np.finfo(float).eps))
        return mean_matrix / np.outer(std, std)


class _CohortAccumulator:
    """The running sums and counts over the cohorts, by pooled site."""

    def __init__(
        self,
        site_count: int,
        effect_count: int,
        level_count: int,
        compared_rows: np.ndarray,
        diagnostics: Diagnostics,
    ) -> None:
        self.sums = PoolingSums(
            _allocate_normal_equations(site_count, effect_count),
            _allocate_normal_equations(site_count, level_count),
            *np.zeros((4, site_count)),
        )
        self.cohort_counts = np.zeros(site_count, int)
        self.sample_counts = np.zeros(site_count, int)
        self.is_multimodal = np.zeros(site_count, bool)
        self.bulk_weights: dict[str, np.ndarray] = {}
        self.scores: dict[str, StandardizedScores] = {}
        self.sign_comparisons: dict[str, SignComparison] = {}
        self._compared_rows = pd.Index(compared_rows)
        self._diagnostics = diagnostics

    def add_cohort(self, name: str, cohort: AlignedCohort, engine: Engine) -> None:
        """Add the cohort's terms at each site that it tested with a non-singular covariance."""
        summary, row_mapping, effect_mapping = cohort
        header = summary.header
        table = summary.read(header.statistic_columns)
        is_tested = table["p_bulk"].notna().to_numpy()[row_mapping.cohort_rows]
        if not is_tested.any():
            self._diagnostics.record_warning(
                "cohort_without_tested_sites", f"The cohort {name!r} has no tested site."
            )
            return
        cohort_rows = row_mapping.cohort_rows[is_tested]
        pooled_rows = row_mapping.pooled_rows[is_tested]
        statistics = _read_cohort_statistics(summary, table, cohort_rows)
        if effect_mapping.levels.size == 1:
            unit = effect_mapping.levels.item()
            self.sign_comparisons[name] = self._compare_signs(pooled_rows, statistics, unit)
        weights = self.bulk_weights[name] = np.zeros(len(self.cohort_counts))
        score_shape = len(self._compared_rows), self.sums.by_type.score.shape[1]
        self.scores[name] = StandardizedScores(*np.full((2, *score_shape), np.nan))

        blocks = engine.stream(
            compute_cohort_terms,
            _wrap_as_matrix(summary.read(header.covariance_columns).to_numpy()),
            effect_mapping,
            statistics,
            rows=cohort_rows,
            bytes_per_site=_estimate_bytes_per_site(len(header.effect_columns)),
            label=f"Adding {name}",
        )
        is_usable = np.zeros(len(cohort_rows), bool)
        has_cell_types = bool(effect_mapping.cell_types.any())
        for block_slice, (terms, scores) in blocks:
            block_mask = is_usable[block_slice] = _find_usable_sites(terms, has_cell_types)
            target_rows = pooled_rows[block_slice][block_mask]
            for total, term in zip(tree.leaves(self.sums), tree.leaves(terms), strict=True):
                total[target_rows] += term[block_mask]
            weights[target_rows] = _get_information_diagonal(terms.bulk)[block_mask].sum(axis=1)
            self._store_scores(name, pooled_rows[block_slice], scores, block_mask)
        self.cohort_counts[pooled_rows] += is_usable
        self.sample_counts[pooled_rows] += is_usable * table["n"].to_numpy(int)[cohort_rows]
        self.is_multimodal[pooled_rows] |= table[MULTIMODAL_COLUMN].to_numpy(bool)[cohort_rows]
        if singular_count := int(np.count_nonzero(~is_usable)):
            self._diagnostics.record_warning(
                "cohort_singular_covariance",
                f"Excluded the cohort {name!r} at {singular_count:,} sites with a singular "
                "covariance.",
                item_count=singular_count,
            )

    def _store_scores(
        self, name: str, pooled_rows: np.ndarray, scores: StandardizedScores, is_usable: np.ndarray
    ) -> None:
        indices = self._compared_rows.get_indexer(pooled_rows)
        is_stored = is_usable & (indices >= 0)
        for target, values in zip(self.scores[name], scores, strict=True):
            target[indices[is_stored]] = values[is_stored]

    def _compare_signs(
        self, pooled_rows: np.ndarray, statistics: CohortSummaryStatistics, unit: float
    ) -> SignComparison:
        score = self.sums.bulk.calibrated_score[pooled_rows, 0]
        information = self.sums.bulk.information[pooled_rows, 0]
        z = np.sign(unit * statistics.bulk_effects[:, 0]) * np.sqrt(statistics.bulk_chi2)
        return compare_signs(z, score / np.sqrt(np.where(information > 0, information, np.inf)))


def _allocate_normal_equations(site_count: int, effect_count: int) -> NormalEquations:
    return NormalEquations(
        information=np.zeros((site_count, effect_count * (effect_count + 1) // 2)),
        score=np.zeros((site_count, effect_count)),
        calibrated_score=np.zeros((site_count, effect_count)),
    )


def _read_cohort_statistics(
    summary: StudySummary, table: pd.DataFrame, rows: np.ndarray
) -> CohortSummaryStatistics:
    """Collect the statistics at `rows`. `table` holds the summary's `statistic_columns`."""
    header = summary.header
    level_count = len(header.coding.columns)
    differ_df = len(header.effect_columns) - level_count
    return CohortSummaryStatistics(
        effects=summary.read(header.effect_columns).to_numpy()[rows],
        bulk_effects=table[header.coding.get_column_names("effect")].to_numpy()[rows],
        bulk_se=table[header.coding.get_column_names("se")].to_numpy()[rows],
        bulk_chi2=compute_chi2_quantile(table["p_bulk"].to_numpy(float)[rows], level_count),
        differ_chi2=compute_chi2_quantile(table["p_differ"].to_numpy(float)[rows], differ_df),
        residual_df=header.residual_df * table["n"].to_numpy(float)[rows] / header.sample_count,
    )


def compute_chi2_quantile(p_values: np.ndarray, df: int) -> np.ndarray:
    """Invert the χ² survival function. The result is finite even where a p-value underflowed."""
    if df == 0:
        return np.zeros(len(p_values))
    p_values = p_values.clip(np.finfo(float).tiny, 1)
    return special.ndtri(p_values / 2) ** 2 if df == 1 else special.chdtri(df, p_values)


def _find_usable_sites(terms: PoolingSums, has_cell_types: bool) -> np.ndarray:
    """Return whether each site's terms are finite, with positive information on every effect."""
    diagonal = _get_information_diagonal(terms.by_type if has_cell_types else terms.bulk)
    is_finite = [
        np.isfinite(leaf).reshape(len(leaf), -1).all(axis=1) for leaf in tree.leaves(terms)
    ]
    return np.all(is_finite, axis=0) & (diagonal > 0).all(axis=1)


def _get_information_diagonal(equations: NormalEquations) -> np.ndarray:
    return np.asarray(equations.information)[
        :, get_packed_diagonal_indices(equations.score.shape[1])
    ]


def _estimate_bytes_per_site(effect_count: int) -> int:
    return 4 * 10 * effect_count**2  # about ten covariance-sized matrices


def _wrap_as_matrix(values: np.ndarray) -> ArrayMatrix:
    return ArrayMatrix(values, pd.RangeIndex(len(values)), pd.RangeIndex(values.shape[1]))
