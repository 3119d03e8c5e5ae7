"""The specialised block functions, for complete data and for batches, against the general one."""

import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca.association import associate
from jaxtca.association.adjustment import NuisanceEstimator
from jaxtca.association.association_block import associate_block, associate_permuted_block
from jaxtca.association.hypothesis import build_hypothesis
from jaxtca.association.phenotype_result import build_scan_tasks
from jaxtca.association.whitened_design import PhenotypeTerms, stack_permuted_designs
from jaxtca.confounders.groupings import SampleClusters, SampleGrouping
from jaxtca.data.phenotype import read_phenotype
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine, select_random_sites, tree


def estimate_for_disease(simulated, model, values, is_clustered):
    sheet = simulated.samples
    phenotype = read_phenotype("disease", sheet, Diagnostics())
    hypothesis = build_hypothesis(model.design, sheet, phenotype, ["Neu", "CD4T"], Diagnostics())
    groupings = (SampleGrouping("pair", np.arange(200) // 2, "given"),) if is_clustered else ()
    estimator = NuisanceEstimator(values, hypothesis, SampleClusters(groupings), bounded=True)
    factors = estimator.find_hidden_factors(2, pd.DataFrame(index=hypothesis.phenotype.index))
    return estimator.estimate_parameters(factors.select_factors())


def test_missing_values_outside_subsample_are_rerun(simulated, model, monkeypatch):
    # The subsample has no missing value, so the first pass uses the program for complete data.
    monkeypatch.setattr(associate, "SUBSAMPLE_SITE_COUNT", 100)
    rows = np.setdiff1d(np.arange(500), select_random_sites(simulated.betas.index, 100))[:4]
    betas = simulated.betas.copy()
    for row, missing_count in zip(rows[:3], (1, 60, 200), strict=True):
        betas.iloc[row, :missing_count] = np.nan
    betas.iloc[rows[3], :2] = [np.inf, -np.inf]
    table = jaxtca.associate(model, betas, "disease", permutations=3)
    assert table["n"].iloc[rows].tolist() == [199, 140, 0, 200]
    assert table["status"].iloc[rows].tolist() == ["ok", "ok", "too_few_samples", "out_of_range"]

    def build_tasks_allowing_missing(test, allow_missing, keep_covariance):
        assert not allow_missing
        return build_scan_tasks(test, True, keep_covariance)

    monkeypatch.setattr(associate, "build_scan_tasks", build_tasks_allowing_missing)
    expected = jaxtca.associate(model, betas, "disease", permutations=3)
    pd.testing.assert_frame_equal(table, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("is_clustered", [False, True], ids=["complete", "missing and clustered"])
def test_permutation_batch_equals_separate_runs(simulated, model, is_clustered):
    values = simulated.betas.to_numpy(copy=True)[:200]
    rng = np.random.default_rng(0)
    values[rng.random(values.shape) < 0.03 * is_clustered] = np.nan
    estimates = estimate_for_disease(simulated, model, values, is_clustered)
    design = estimates.whitened_design
    y = estimates.adjustment.hypothesis.phenotype.to_numpy()
    terms = [estimates.build_permuted_terms(rng.permutation(y)) for _ in range(3)]
    is_unfitted = np.arange(200) == 5
    engine = Engine("float64")
    designs = stack_permuted_designs(design._replace(allow_missing=is_clustered), terms)
    batch = engine.call(associate_permuted_block, values, designs, is_unfitted)
    for index, permuted in enumerate(terms):
        single = engine.call(
            associate_block, values, design.replace_phenotype(permuted), is_unfitted
        )
        for actual, expected in zip(tree.leaves(batch), tree.leaves(single), strict=True):
            np.testing.assert_allclose(actual[:, index], expected, rtol=1e-6, atol=1e-9)


def test_identity_permutation_reproduces_observed_design(simulated, model):
    estimates = estimate_for_disease(simulated, model, simulated.betas.to_numpy(), True)
    terms = estimates.build_permuted_terms(estimates.adjustment.hypothesis.phenotype.to_numpy())
    for name in PhenotypeTerms._fields:
        expected = getattr(estimates.whitened_design, name)
        tree.map(np.testing.assert_array_equal, getattr(terms, name), expected)


def test_permutation_p_values_do_not_depend_on_batch_size(simulated, model, monkeypatch):
    def run_permutations():
        sites = simulated.betas.index[:30]
        return jaxtca.associate(model, simulated.betas, "disease", sites=sites, permutations=7)

    expected = run_permutations()
    monkeypatch.setattr("jaxtca.association.permutation_test._MAX_BATCH_SIZE", 4)
    table = run_permutations()
    pd.testing.assert_frame_equal(table, expected)
    assert table.attrs["calibration"] == expected.attrs["calibration"]
