"""Cell-type calls, and their Bayes factors, candidate patterns, sampler and labels."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

from jaxtca.association.effects import CellTypeEffects
from jaxtca.cell_type_calls.bayes_factors import compute_squared_scale, fit_patterns
from jaxtca.cell_type_calls.candidate_patterns import (
    build_candidate_patterns,
    compute_attenuation_matrix,
    compute_cell_type_correlation,
)
from jaxtca.cell_type_calls.gibbs_sampler import PatternBaseMeasure, sample_pattern_posterior
from jaxtca.cell_type_calls.pattern_labels import label_patterns, select_calls
from jaxtca.cell_type_calls.support_prior import find_related_groups, list_supports
from jaxtca.engine import Engine
from tests.cell_type_calls.simulated_effects import (
    BLOOD_CONCENTRATION,
    count_calls,
    run_calls,
    simulate_effects,
)

MANY_TYPES_CONCENTRATION = np.r_[12, np.full(18, 0.6)]


@pytest.mark.parametrize("column_count", [1, 2])
def test_bayes_factors_equal_density_ratios(column_count):
    effects = simulate_effects([[1, 0, 0]] * 4, BLOOD_CONCENTRATION[:3], column_count, 8)[0]
    directions = np.array([[1.0, 0, 0], [1, 1, 1], [0.5, -1, 0]])
    factors = Engine().call(fit_patterns, effects.packed_covariance, directions, effects.estimate)
    whitener = np.linalg.inv(np.linalg.cholesky(effects.unpack_covariance(slice(1))[0]))
    spans = [np.kron(direction[:, None], np.eye(column_count)) for direction in directions]
    spans.append(np.eye(3 * column_count))
    for span, actual in zip(spans, factors.log_bayes_factors.T, strict=True):
        z = effects.estimate.reshape(8, -1) @ whitener.T @ linalg.orth(whitener @ span)
        df = z.shape[1]
        cauchy = stats.multivariate_t(shape=compute_squared_scale(df) * np.eye(df), df=1)
        expected = cauchy.logpdf(z) - stats.norm.logpdf(z).sum(axis=1)
        np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_attenuation_matrix_matches_regression_on_noisy_fractions():
    rng = np.random.default_rng(0)
    fractions = rng.dirichlet(BLOOD_CONCENTRATION, 100_000)
    measured = fractions + rng.normal(0, 0.025, fractions.shape)
    measured /= measured.sum(axis=1, keepdims=True)
    actual = compute_attenuation_matrix(measured.T @ measured / len(measured), 0.025)
    np.testing.assert_allclose(actual, np.linalg.lstsq(measured, fractions)[0], atol=0.02)


def test_related_groups_are_inferred_from_cell_type_means():
    rng = np.random.default_rng(0)
    lineages = rng.normal(size=(500, 3))[:, [0, 1, 0, 1, 2, 2]]
    means = 5 * rng.normal(size=(500, 1)) + lineages + 0.3 * rng.normal(size=(500, 6))
    indicators = find_related_groups(compute_cell_type_correlation(means))
    groups = {tuple(np.flatnonzero(indicator)) for indicator in indicators}
    assert groups == {(0, 2), (1, 3), (4, 5), (1, 3, 4, 5), (0, 2, 4, 5), (0, 1, 2, 3)}


def test_sampler_matches_exact_posterior_for_one_hit():
    base_measure = PatternBaseMeasure(build_candidate_patterns(np.eye(3) / 3, None))
    prior = base_measure.compute_mean()
    log_likelihood = np.random.default_rng(0).normal(size=(1, len(prior)))
    expected = prior * np.exp(log_likelihood[0])
    actual = sample_pattern_posterior(log_likelihood, base_measure).responsibilities[0]
    np.testing.assert_allclose(
        np.bincount(base_measure.family, actual),
        np.bincount(base_measure.family, expected / expected.sum()),
        atol=0.07,
    )


@pytest.mark.parametrize(
    ("shape", "expected_label", "options"),
    [
        ([0, 1, 0, 0, 0, 0], "B", {}),
        ([0, 1, 0, 0, 0, 0], "B", {"fraction_error": 0.02}),
        ([0, 1, 0, 0, 0, 0], "B", {"column_count": 2}),
        ([1, 1, 1, 1, 1, 1], "all types", {}),
        ([0, 1, 1, 0, 0, 0], "B + C", {}),
        ([0, 1], "B", {"concentration": BLOOD_CONCENTRATION[:2]}),
        (np.eye(19)[3], "D", {"concentration": MANY_TYPES_CONCENTRATION}),
    ],
)
def test_pattern_shared_by_all_hits_is_recovered(shape, expected_label, options):
    effects, is_hit, truth = simulate_effects([shape] * 150, **options)
    table, calls = run_calls(effects, is_hit)
    patterns = calls.patterns
    right_count, false_count = count_calls(table, truth)
    assert right_count > 0.8 * truth[is_hit].any(axis=2).sum()
    assert false_count <= 0.075 * (right_count + false_count)
    is_called = table.filter(like="called_").to_numpy()
    assert not is_called[~is_hit].any()
    assert table["pattern"].notna().eq(is_hit).all()
    assert table["pattern"].mode()[0] == expected_label == patterns.index[0]
    assert patterns["high"].iloc[0] > 0.95
    assert patterns[["share", "prior"]].sum().tolist() == pytest.approx([1, 1])
    assert not patterns["informative"].iloc[1:].any()

    means, stds = (
        table.filter(like=prefix).to_numpy().reshape(truth.shape)[is_called]
        for prefix in ("posterior_effect_", "posterior_sd_")
    )
    assert (np.vecdot(means, truth[is_called]) >= 0).mean() > 0.97
    assert (abs(means - truth[is_called]) <= 1.96 * stds).mean() > 0.9


@pytest.mark.parametrize(
    ("shape", "study_count"), [([1, 1, 1, 1, 1, 0], 5), ([1, 1, 1, 0, 1, 0], 10)]
)
def test_rare_type_without_effect_is_not_called_with_the_others(shape, study_count):
    # A study's hits share their evidence on a rare type, so the rate holds only over studies.
    counts = np.zeros(2)
    for seed in range(study_count):
        effects, is_hit, truth = simulate_effects([shape] * 150, seed=seed)
        counts += count_calls(run_calls(effects, is_hit)[0], truth)
    assert counts[0] > 0.4 * study_count * 150 * sum(shape)
    assert counts[1] <= 0.075 * counts.sum()


@pytest.mark.parametrize("other_types", [np.ones(5), np.eye(5)[1]], ids=["all", "one"])
def test_type_without_information_is_neither_called_nor_excluded(other_types):
    concentration = np.append(np.full(5, 3.0), 0.0005)
    effects, is_hit, _ = simulate_effects(
        [np.append(other_types, 1)] * 150, z_range=(10, 20), concentration=concentration
    )
    table = run_calls(effects, is_hit)[0][:150]
    assert table["prob_F"].between(0.1, 0.8).all()
    expected = "at least A + B + C + D + E (F unknown)" if other_types.all() else "at least B"
    assert table["pattern"].mode()[0] == expected


def test_group_of_three_among_many_types_is_found_by_sampled_supports():
    shape = np.isin(np.arange(19), [2, 7, 11]) * 1.0
    effects, is_hit, _ = simulate_effects([shape] * 150, concentration=MANY_TYPES_CONCENTRATION)
    assert run_calls(effects, is_hit)[0]["pattern"].mode()[0] == "C + H + L"


def test_prior_probability_of_a_type_is_bounded_whatever_the_others_do():
    correlation = np.corrcoef(np.random.default_rng(0).normal(size=(7, 9)))
    supports, probabilities = list_supports(7, correlation)
    by_support = dict(zip(map(tuple, supports), probabilities, strict=True))
    assert len(by_support) == 127
    odds = [
        by_support[tuple(support | single)] / by_support[tuple(support)]
        for support in supports
        for single in np.eye(7, dtype=bool)[~support]
    ]
    assert 1 / 3 <= min(odds) < max(odds) <= 3


def test_sampled_supports_represent_the_prior():
    # The proposal is concentrated on large supports, and the weights must correct for that.
    supports, probabilities = list_supports(12, None, np.ones((1, 12), bool))
    sizes = np.arange(13)
    expected = 5 * stats.binom.pmf(sizes, 12, 0.25) + 3 * stats.binom.pmf(sizes, 12, 0.75)
    actual = np.bincount(supports.sum(axis=1), probabilities, 13)[1:]
    np.testing.assert_allclose(
        actual.cumsum(), expected[1:].cumsum() / expected[1:].sum(), atol=0.1
    )


def test_precise_estimates_are_not_shrunk_to_a_pattern():
    shapes = np.random.default_rng(1).uniform(0.5, 1.5, (150, 6))
    effects, is_hit, truth = simulate_effects(shapes, z_range=(20, 300))
    table = run_calls(effects, is_hit)[0][:150]
    standard_errors = np.sqrt(effects.unpack_covariance(slice(1))[0].diagonal())
    errors = table.filter(like="posterior_effect_").to_numpy() - truth[:150, :, 0]
    is_covered = abs(errors) <= 1.96 * table.filter(like="posterior_sd_").to_numpy()
    assert is_covered[table.filter(like="called_").to_numpy()].mean() > 0.9
    is_significant = abs(effects.estimate[:150, :, 0]) > 5 * standard_errors
    assert table.filter(like="prob_").to_numpy()[is_significant].min() > 0.95


def test_strong_effects_outside_candidates_are_not_called_in_all_types():
    rng = np.random.default_rng(1)
    shapes = rng.permuted(np.tile([1, -0.7, 0.5, 0, 0, 0], (100, 1)), axis=1)
    effects, is_hit, truth = simulate_effects(shapes, z_range=(15, 30))
    right_count, false_count = count_calls(run_calls(effects, is_hit)[0], truth)
    assert right_count > 0.7 * truth[is_hit].any(axis=2).sum()
    assert false_count <= 0.075 * (right_count + false_count)


def test_calls_do_not_depend_on_site_order_and_untested_sites_are_nan():
    effects, is_hit, _ = simulate_effects(np.eye(6)[[0, 1] * 20])
    effects.estimate[-1] = np.nan
    table = run_calls(effects, is_hit)[0]
    reversed_effects = CellTypeEffects(effects.estimate[::-1], effects.packed_covariance[::-1])
    reversed_table = run_calls(reversed_effects, is_hit[::-1])[0]
    pd.testing.assert_frame_equal(table, reversed_table[::-1].reset_index(drop=True), atol=1e-5)
    probabilities = table.filter(like="prob_")
    assert table.filter(regex="prob_|posterior_").iloc[-1].isna().all()
    assert probabilities[40:-1].mean().max() < 0.02


def test_single_cell_type_is_called_at_every_hit():
    effects, is_hit, _ = simulate_effects([[1]] * 50, BLOOD_CONCENTRATION[:1])
    table, calls = run_calls(effects, is_hit)
    assert table["called_A"].eq(is_hit).all()
    assert list(calls.patterns.index) == ["all types"]


def test_study_without_hits_has_no_proportions_or_labels():
    table, calls = run_calls(simulate_effects(np.eye(6)[:1])[0], np.zeros(2000, bool))
    assert calls.patterns["share"].isna().all()
    assert table["pattern"].isna().all()


def test_calls_and_labels_for_known_probabilities():
    probabilities = np.array(
        [[1, 0.05, 0, 0], [1, 0.3, 0.3, 0], [0.5, 0.5, 0, 0], [1, 1, 1, 0.99], [1, 0.7, 0.7, 0.6]]
    )
    is_called = select_calls(probabilities, 0.05)
    assert list(is_called.sum(axis=1)) == [1, 1, 0, 4, 0]
    expected = ["A", "at least A", "within A + B", "all types", "unresolved"]
    assert label_patterns(probabilities, is_called, list("ABCD")) == expected


def test_design_effect_prevents_false_pattern_from_correlated_errors():
    # The effect is equal in all types, but one error term biases every site towards type B.
    effects, is_hit, _ = simulate_effects([np.ones(6)] * 150)
    covariance = effects.unpack_covariance(slice(1))[0]
    shared_error = covariance[1] - covariance[0]
    shared_error *= 1.5 / np.sqrt(shared_error[1] - shared_error[0])
    bulk_scores = effects.estimate[:, :, 0] @ np.linalg.solve(covariance, np.ones(6))
    effects.estimate[:, :, 0] += np.sign(bulk_scores)[:, None] * shared_error[None]
    patterns = run_calls(effects, is_hit)[1].patterns
    assert patterns.at["all types", "high"] < 0.3
    assert patterns.at["all types", "share"] < patterns.at["all types", "prior"] / 10
    patterns = run_calls(effects, is_hit, design_effect=is_hit.sum())[1].patterns
    assert patterns.at["all types", "share"] > patterns.at["all types", "prior"] / 2
    assert not patterns["informative"].any()
