"""Pool the reported, the direct and the total effect, each with the same corrections.

Where hidden factors correlate with the phenotype, a cohort's summary has a test with them (the
direct effect) and one without them (the total effect). These are different quantities, so one
cohort's total effect is never pooled with another's direct effect.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.confounders.factor_dependence import build_dependence_columns
from jaxtca.confounders.hidden_factors import FactorSelection
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.messages import format_name_list
from jaxtca.meta_analysis.consistency import validate_directions, validate_external_scales
from jaxtca.meta_analysis.overlap import OverlapMode, Overlaps, correct_for_overlaps, find_overlaps
from jaxtca.meta_analysis.pooling import CohortPool, PoolingResult
from jaxtca.meta_analysis.random_effects import pool_random_effects, validate_single_effect
from jaxtca.meta_analysis.result_table import build_pooled_table
from jaxtca.study.summary import SummaryHeader

# For each cohort that takes part in a pooled test, its name and which of its tests it contributes.
type _TestSelection = tuple[tuple[str, FactorSelection], ...]


@dataclass(frozen=True, kw_only=True)
class PoolingOptions:
    """The options of `meta` that affect the tests.

    Attributes:
        fdr: The false discovery rate of `factor_dependent`.
        random_effects: As for `meta`.
        overlap: As for `meta`.
        confirmed_cohorts: Those whose coding and scale `recode` or `units` states.
    """

    fdr: float
    random_effects: bool
    overlap: OverlapMode
    confirmed_cohorts: Collection[str]


class PooledTests(NamedTuple):
    """The reported test.

    Attributes:
        pooling: The cohorts, each with the test that it contributes.
        pooled: Their pooled statistics, after all corrections.
        table: The tests by site, with `q_direct`, `q_total` and `factor_dependent`.
        overlaps: The correlations of the cohorts that share samples.
    """

    pooling: CohortPool
    pooled: PoolingResult
    table: pd.DataFrame
    overlaps: Overlaps


def pool_tests(
    pooling: CohortPool, sites: pd.DataFrame, options: PoolingOptions, diagnostics: Diagnostics
) -> PooledTests:
    """Run each distinct pooled test once.

    Args:
        pooling: The aligned cohorts.
        sites: The sites' annotations, and the `status` to report where no cohort has a test.
        options: The options of `meta`.
        diagnostics: Receives the diagnostics of the reported test.

    Raises:
        InputError: If no site is tested, or the cohorts overlap or disagree in scale or direction.
    """
    if options.random_effects:
        validate_single_effect(pooling)
    headers = {name: cohort.summary.header for name, cohort in pooling.cohorts.items()}
    reported = _select_tests(headers, _choose_reported_effect(headers, diagnostics))
    direct = _select_tests(headers, "direct")
    total = _select_total_tests(headers, diagnostics) or reported

    overlaps: Overlaps | None = None
    q_values = {}
    # Overlaps are estimated from the direct effects, whose errors correlate least between sites.
    for selection in dict.fromkeys((direct, total, reported)):
        selected = _apply_selection(pooling, selection)
        is_reported = selection == reported
        pooled = selected.pool_effects(diagnostics if is_reported else Diagnostics(quiet=True))
        if overlaps is None:
            level_count = len(pooling.coding.columns)
            overlaps = find_overlaps(pooled.scores, level_count, options.overlap, diagnostics)
        if is_reported:
            _validate_results(pooled, headers, options.confirmed_cohorts, diagnostics)
        tests = _build_tests(selected, pooled, overlaps, sites, options.random_effects)
        q_values[selection] = tests.table["q_any"].to_numpy(copy=True)
        if is_reported:
            result = tests
        del pooled, tests  # frees an alternative test before the next pass

    alternatives: dict[FactorSelection, np.ndarray] = {
        "direct": q_values[direct],
        "total": q_values[total],
    }
    columns = build_dependence_columns(q_values[reported], alternatives, options.fdr)
    for name, column in columns.items():
        result.table.insert(list(result.table).index("cochran_q"), name, column)
    return result


def _choose_reported_effect(
    headers: Mapping[str, SummaryHeader], diagnostics: Diagnostics
) -> FactorSelection:
    """Keep each cohort's own decisions on its hidden factors, unless their estimands conflict."""
    total, direct = (
        [name for name, header in headers.items() if header.estimand == estimand]
        for estimand in ("total", "direct")
    )
    if not (total and direct):
        return "decided"
    diagnostics.record_warning(
        "cohort_estimands_differ",
        f"The total effect was reported by {format_name_list(total)}, and the direct effect, given "
        f"hidden factors, by {format_name_list(direct)}. The direct effects of all were pooled. "
        "The columns q_total and factor_dependent show the sites that are significant without "
        "those factors.",
    )
    return "direct"


def _select_tests(headers: Mapping[str, SummaryHeader], effect: FactorSelection) -> _TestSelection:
    return tuple(
        (name, effect if effect in header.alternatives else "decided")
        for name, header in headers.items()
    )


def _select_total_tests(
    headers: Mapping[str, SummaryHeader], diagnostics: Diagnostics
) -> _TestSelection:
    """Select the cohorts that have a total effect. Select none if no cohort has two tests."""
    if not any(header.alternatives for header in headers.values()):
        return ()
    lacking = [
        name
        for name, header in headers.items()
        if header.estimand == "direct" and "total" not in header.alternatives
    ]
    if lacking:
        diagnostics.record_warning(
            "cohorts_without_total_effect",
            f"The column q_total omits {format_name_list(lacking)}, which an earlier release "
            "tested only with hidden factors. Run ewas again to include them.",
            item_count=len(lacking),
        )
    return tuple(item for item in _select_tests(headers, "total") if item[0] not in lacking)


def _apply_selection(pooling: CohortPool, selection: _TestSelection) -> CohortPool:
    cohorts = {}
    for name, test in selection:
        cohort = pooling.cohorts[name]
        cohorts[name] = cohort._replace(summary=cohort.summary.select_test(test))
    return replace(pooling, cohorts=cohorts)


def _validate_results(
    pooled: PoolingResult,
    headers: Mapping[str, SummaryHeader],
    confirmed_cohorts: Collection[str],
    diagnostics: Diagnostics,
) -> None:
    if not pooled.cohort_counts.any():
        raise InputError("No cohort has a tested site.")
    validate_external_scales(pooled.bulk_weights, headers, confirmed_cohorts)
    validate_directions(pooled.sign_comparisons, headers, confirmed_cohorts, diagnostics)


def _build_tests(
    pooling: CohortPool,
    pooled: PoolingResult,
    overlaps: Overlaps,
    sites: pd.DataFrame,
    random_effects: bool,
) -> PooledTests:
    pooled = correct_for_overlaps(pooling, pooled, overlaps)
    if random_effects:
        pooled, between_variance = pool_random_effects(pooling, pooled, overlaps)
    table = build_pooled_table(
        pooled,
        sites.drop(columns="status"),
        sites["status"],
        pooling.cell_types,
        pooling.coding.columns,
        is_bulk_only=random_effects,
    )
    if random_effects:
        table.insert(list(table).index("i2") + 1, "tau2", between_variance)
    return PooledTests(pooling, pooled, table, overlaps)
