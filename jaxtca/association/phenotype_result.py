"""The steps for one phenotype around the scan: its tasks, its permutations and its table."""

from functools import partial

import numpy as np
import pandas as pd

from jaxtca.association.effect_columns import BULK_TERM, EffectQuantity, get_effect_columns
from jaxtca.association.effects import AlternativeTest, CellTypeEffects
from jaxtca.association.p_values import AssociationPValues, build_nan_mask
from jaxtca.association.permutation_test import (
    PermutationResult,
    generate_null_phenotypes,
    run_permutation_test,
)
from jaxtca.association.postprocessing import (
    EffectEstimates,
    SiteTestResults,
    compute_permuted_p_values,
    postprocess_statistics,
)
from jaxtca.association.prepared_test import PreparedTest
from jaxtca.association.result_table import (
    build_result_columns,
    compute_inflation_by_test,
    get_p_values_by_test,
    summarize_cell_type_precision,
)
from jaxtca.association.scan import ScanSites, ScanTask, run_permuted_task
from jaxtca.confounders.factor_dependence import build_dependence_columns, report_factor_dependence
from jaxtca.confounders.hidden_factors import FactorSelection
from jaxtca.data.result_metadata import label_statuses
from jaxtca.engine import Engine
from jaxtca.stats.fdr import compute_q_values
from jaxtca.stats.status import SiteStatus


def build_scan_tasks(
    test: PreparedTest, allow_missing: bool, keep_covariance: bool
) -> list[ScanTask]:
    """Build a task for each of the nuisance estimates, the alternative ones last.

    Each returns `SiteTestResults`.
    """
    phenotype_std = test.hypothesis.phenotype.to_numpy().std(axis=0)
    return [
        ScanTask(
            estimates.whitened_design._replace(allow_missing=allow_missing),
            test.sample_mask,
            partial(
                postprocess_statistics,
                nulls=estimates.null_distributions,
                phenotype_std=phenotype_std,
                keep_covariance=keep_covariance,
            ),
        )
        for estimates in (*test.nuisance_estimates, *test.alternative_estimates.values())
    ]


class PhenotypeResult:
    """The scanned sites of one phenotype.

    Args:
        test: The prepared test.
        task_results: The results of its `build_scan_tasks`.
        sites: The sites that were scanned.
        fit_status: The model's status at each site. An unfitted site keeps it, and has no test.
    """

    def __init__(
        self,
        test: PreparedTest,
        task_results: list[SiteTestResults],
        sites: ScanSites,
        fit_status: pd.Series,
    ) -> None:
        self._test = test
        self._sites = sites
        self._fit_status = fit_status
        results = task_results[0]
        self._alternative_results = dict(
            zip(
                test.alternative_estimates,
                task_results[len(test.nuisance_estimates) :],
                strict=True,
            )
        )
        if len(test.nuisance_estimates) > 1:
            bulk_results = task_results[1]
            nan_mask = build_nan_mask(results.status)[:, None]
            results = results._replace(
                p_values=_replace_bulk_p_values(results.p_values, bulk_results.p_values),
                bulk=EffectEstimates(*(values + nan_mask for values in bulk_results.bulk)),
            )
        self._results = results

    def run_permutations(
        self, engine: Engine, permutation_count: int, seed: int
    ) -> PermutationResult | None:
        """Test permuted phenotypes, with the nuisance estimates of the observed one.

        Returns None if `permutation_count` is 0.
        """
        if not permutation_count:
            return None
        test = self._test
        cell_types = test.hypothesis.cell_types
        has_missing = bool(self._results.observed_count.min() < test.sample_mask.sum())
        sites = self._sites.load_into_memory() if self._sites.count_chunks() == 1 else self._sites

        def test_batch(engine: Engine, phenotypes: tuple[np.ndarray, ...]) -> dict[str, np.ndarray]:
            p_values = []
            for estimates in test.nuisance_estimates:
                task = ScanTask(
                    estimates.whitened_design._replace(allow_missing=has_missing),
                    test.sample_mask,
                    partial(compute_permuted_p_values, nulls=estimates.null_distributions),
                )
                terms = list(map(estimates.build_permuted_terms, phenotypes))
                p_values.append(run_permuted_task(engine, sites, task, terms))
            merged = _replace_bulk_p_values(p_values[0], p_values[-1])
            return get_p_values_by_test(merged, cell_types)

        phenotypes = generate_null_phenotypes(
            test.hypothesis, test.clusters, permutation_count, seed
        )
        observed = get_p_values_by_test(self._results.p_values, cell_types)
        return run_permutation_test(engine, test_batch, phenotypes, permutation_count, observed)

    def build_alternatives(self) -> dict[FactorSelection, AlternativeTest]:
        """Collect the tests of the direct and the total effect that differ from the main test."""
        hypothesis = self._test.hypothesis
        levels = list(hypothesis.phenotype.columns)
        alternatives = {}
        for selection, results in self._alternative_results.items():
            p_values = results.p_values
            columns = {"p_any": p_values.any, "p_bulk": p_values.bulk, "p_differ": p_values.differ}
            quantities: tuple[EffectQuantity, ...] = ("effect", "se")
            for quantity, values in zip(quantities, results.bulk, strict=True):
                names = get_effect_columns(quantity, BULK_TERM, levels)
                columns |= dict(zip(names, values.T, strict=True))
            table = pd.DataFrame(columns, self._fit_status.index, copy=False)
            alternatives[selection] = AlternativeTest(table, _get_effects(results, len(levels)))
        return alternatives

    def build_table(
        self, permutations: PermutationResult | None
    ) -> tuple[pd.DataFrame, CellTypeEffects]:
        """Build the table by site, with its summaries in `attrs`, and the effects as arrays."""
        test = self._test
        results = self._results
        cell_types = test.hypothesis.cell_types
        levels = list(test.hypothesis.phenotype.columns)
        columns = build_result_columns(
            results.p_values, results.by_type, results.bulk, cell_types, levels
        )
        q_values = columns["q_any" if cell_types else "q_joint"]
        alternative_q_values = {
            selection: compute_q_values(alternative.p_values.any)
            for selection, alternative in self._alternative_results.items()
        }
        columns |= build_dependence_columns(q_values, alternative_q_values)
        if permutations:
            columns |= {f"perm_p_{name}": p for name, p in permutations.p_values.items()}
        columns |= {"n": results.observed_count, "status": self._build_status_column()}

        table = pd.DataFrame(columns, self._fit_status.index, copy=False)
        estimates = test.nuisance_estimates[0]
        table.attrs = {
            "inflation": compute_inflation_by_test(results.p_values, cell_types, len(levels)),
            "cell_types": {},
            "clusters": test.clusters.build_summary(),
            "hidden_factors": estimates.factors.shape[1],
            "factor_decisions": test.hidden_factors.build_summary(),
        }
        if cell_types:
            table.attrs["cell_types"] = summarize_cell_type_precision(
                results.by_type,
                test.hypothesis,
                estimates.whitened_design.bounded,
                test.diagnostics,
            )
        if permutations:
            table.attrs["calibration"] = permutations.calibration
        report_factor_dependence(test.hidden_factors, table, test.outcome.name, test.diagnostics)
        return table, _get_effects(results, len(levels))

    def _build_status_column(self) -> pd.Series:
        is_unfitted = self._sites.is_unfitted
        codes = np.where(is_unfitted, SiteStatus.OK.value, self._results.status)
        status = label_statuses(codes, self._fit_status.index, self._test.diagnostics)
        if is_unfitted.any():
            status = status.where(~is_unfitted, self._fit_status.to_numpy())
        return status


def _get_effects(results: SiteTestResults, level_count: int) -> CellTypeEffects:
    estimates = results.by_type.effect
    estimates = estimates.reshape(len(estimates), -1, level_count)
    return CellTypeEffects(estimates, results.packed_covariance)


def _replace_bulk_p_values(
    p_values: AssociationPValues, source: AssociationPValues
) -> AssociationPValues:
    """Take the bulk p-values from `source`, at the sites that have a test in `p_values`."""
    return p_values._replace(bulk=np.where(np.isnan(p_values.bulk), np.nan, source.bulk))
