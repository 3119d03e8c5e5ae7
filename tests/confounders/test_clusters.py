"""Detection of sample clusters, relatives and duplicates."""

import json
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from bench.confounders.studies import read_blood_chips, simulate_sibships, simulate_two_visits
from jaxtca.confounders.clusters import find_clusters
from jaxtca.confounders.groupings import encode_groups
from jaxtca.confounders.mantel import MantelTest
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError


def detect_clusters(values, sheet=None, basis=None, cluster_spec="auto", **options):
    n = values.shape[1]
    if sheet is None:
        sheet = pd.DataFrame(index=getattr(values, "columns", [f"s{index}" for index in range(n)]))
    basis = np.ones((n, 1)) if basis is None else basis
    return find_clusters(np.asarray(values), basis, sheet, cluster_spec, Diagnostics(), **options)


def get_names(clusters):
    return [grouping.name for grouping in clusters.groupings]


def is_same_partition(codes, labels):
    return np.array_equal(encode_groups(codes), encode_groups(np.asarray(labels)))


def simulate_noise(rng, *intercepts, sample_count=240, site_count=600):
    """Simulate three strong latent factors, and a random intercept for each (codes, variance)."""
    values = rng.normal(size=(site_count, sample_count))
    values += 0.5 * rng.normal(size=(site_count, 3)) @ rng.normal(size=(3, sample_count))
    for codes, variance in intercepts:
        values += np.sqrt(variance) * rng.normal(size=(site_count, codes.max() + 1))[:, codes]
    return values


def build_sheet(**columns):
    sheet = pd.DataFrame(columns)
    return sheet.set_axis([f"s{index}" for index in range(len(sheet))])


def test_mantel_moments_match_enumeration_of_all_permutations():
    profiles = np.random.default_rng(0).normal(size=(7, 5)) + 0.5
    mantel = MantelTest.from_profiles(profiles)
    all_codes = set(permutations([0, 0, 0, 1, 1, 2, 3]))
    z_scores = [mantel.test_grouping(np.array(codes)).z_score for codes in all_codes]
    np.testing.assert_allclose([np.mean(z_scores), np.var(z_scores)], [0, 1], atol=1e-5)


def test_mantel_test_is_calibrated_with_one_dominant_factor():
    rng = np.random.default_rng(0)
    mantel = MantelTest.from_profiles(rng.normal(size=(120, 1)) + 0.05 * rng.normal(size=(120, 30)))
    results = [mantel.test_grouping(rng.permutation(120) % 12) for _ in range(2000)]
    p_values = np.array([result.p_value for result in results])
    assert 0.035 < np.mean(p_values < 0.05) < 0.065
    assert np.mean(p_values < 0.005) < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_person_and_chip_are_selected_but_not_their_correlates(seed):
    rng = np.random.default_rng(seed)
    people = np.arange(240) // 2
    chips = rng.permutation(240) // 12
    ages = rng.integers(20, 60, 120)[people]
    sheet = build_sheet(
        weight=rng.normal(size=120)[people],
        born=[f"in {1990 - age}" for age in ages],
        age=ages,
        person=[f"p{person}" for person in people],
        chip=chips,
        plate=chips // 5,
        well=rng.permutation(240) % 24,
    )
    values = simulate_noise(rng, (people, 1.5), (chips, 0.3))
    values += rng.normal(size=(600, 1)) * ages / 30
    values[rng.random(values.shape) < 0.03] = np.nan
    clusters = detect_clusters(values, sheet)
    assert get_names(clusters) == ["person", "chip"]
    assert is_same_partition(clusters.groupings[1].codes, chips)
    assert "s1" not in json.dumps(clusters.build_summary())

    inferred = detect_clusters(values, sheet.drop(columns=["person", "weight"]))
    assert get_names(inferred) == ["person or family", "chip"]
    assert is_same_partition(inferred.groupings[0].codes, people)

    order = rng.permutation(240)
    shuffled = detect_clusters(values[:, order], sheet.iloc[order])
    assert shuffled.build_summary() == clusters.build_summary()
    assert is_same_partition(shuffled.groupings[0].codes, people[order])


def test_people_absent_from_incomplete_column_are_inferred():
    rng = np.random.default_rng(0)
    people = np.arange(240) // 2
    sheet = build_sheet(person=[f"p{person}" if person < 80 else None for person in people])
    sheet["empty"] = pd.array([None] * 240, "Int64")
    values = simulate_noise(rng, (people, 1.5))
    values[0, :2] = 1e300, np.inf
    (grouping,) = detect_clusters(values, sheet).groupings
    assert is_same_partition(grouping.codes, people)


def test_twins_with_two_visits_give_nested_groupings():
    rng = np.random.default_rng(0)
    people = np.arange(240) // 2
    values = simulate_noise(rng, (people, 1), (people // 2, 1.5))
    inner, outer = detect_clusters(values, build_sheet(person=people)).groupings
    assert inner.name == "person"
    assert is_same_partition(outer.codes, people // 2)


def test_covariates_and_excluded_or_absorbed_columns_are_not_selected():
    rng = np.random.default_rng(0)
    plates = np.arange(240) % 4
    chips = rng.permutation(240) // 12
    ages = rng.integers(20, 50, 240)
    values = simulate_noise(rng, (plates, 0.3), (chips, 0.3))
    values += rng.normal(size=(600, 1)) * np.log(ages) * 3
    sheet = build_sheet(plate=plates, chip=chips, age=ages)
    assert get_names(detect_clusters(values, sheet)) == ["chip"]
    assert not detect_clusters(values, sheet, exclude=["chip"])
    assert not detect_clusters(values, sheet, np.eye(20)[chips])


def test_requested_columns_are_validated_and_used_without_testing():
    values = simulate_noise(np.random.default_rng(0), sample_count=8)
    sheet = build_sheet(
        plate=[1] * 4 + [2] * 4, person=["a", "a ", None, None, *"bbcd"], one=1, tube=range(8)
    )
    clusters = detect_clusters(values, sheet, cluster_spec=["Plate", "person"])
    assert get_names(clusters) == ["person", "plate"]
    assert is_same_partition(clusters.groupings[0].codes, [*"aaxybbcd"])
    assert not detect_clusters(values, sheet, cluster_spec=None)
    assert not detect_clusters(values, sheet, cluster_spec=[])
    for cluster_spec, expected_message in [
        ("family", "'family'"),
        ("tube", "No two samples .* 'tube'"),
        ("one", "All samples .* 'one'"),
        (3, "clusters must be 'auto'"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            detect_clusters(values, sheet, cluster_spec=cluster_spec)


def test_near_identical_samples_are_reported_with_redactable_ids():
    rng = np.random.default_rng(0)
    values = simulate_noise(rng)
    values[:, 7] = values[:, 30] + 0.3 * rng.normal(size=600)
    values[:20, 7] = np.nan
    diagnostics = Diagnostics()
    sheet = build_sheet(x=range(240))
    clusters = find_clusters(values, np.ones((240, 1)), sheet, "auto", diagnostics)
    assert clusters.near_identical == (("s30", "s7"),)
    (diagnostic,) = diagnostics
    assert (diagnostic.code, diagnostic.item_count) == ("near_identical_samples", 1)
    assert diagnostic.sample_ids == ("s30", "s7")
    assert "s30 = s7" in diagnostic
    assert "s30" not in diagnostic.redact_sample_ids()


@pytest.mark.parametrize("shape", [(0, 20), (5, 20), (100, 3), (100, 8), (40, 300)])
def test_small_and_constant_inputs_have_no_clusters(shape):
    assert not detect_clusters(np.random.default_rng(0).normal(size=shape))
    assert not detect_clusters(np.full(shape, 0.3))


@pytest.mark.parametrize("simulate_study", [simulate_two_visits, simulate_sibships])
@pytest.mark.parametrize("copies", [1, 4])
def test_relatives_are_inferred_from_real_residuals(data, simulate_study, copies):
    betas, fractions, sheet, _ = simulate_study(0, copies=copies, factors=True)
    basis = np.hstack([fractions, sheet[["age", "sexF", "between"]]])
    (grouping,) = detect_clusters(betas, sheet[["age", "sexF"]], basis).groupings
    assert is_same_partition(grouping.codes, sheet["person"])
    assert grouping.correlation == pytest.approx(0.475, abs=0.08)
    assert get_names(detect_clusters(betas, sheet, basis)) == ["person"]


@pytest.mark.parametrize(
    ("name", "expected_names"),
    [
        ("blood-658", ["chip"]),
        ("colon-tumours", ["patient"]),
        ("blood-100", []),
        ("breast-tumours", []),
        ("sorted-blood/mix-500", []),
    ],
)
def test_groupings_of_real_cohorts(cohort, name, expected_names):
    betas, fractions, sheet = cohort(name)
    sheet = None if sheet is None else sheet.loc[betas.columns]
    basis = sheet[["group"]] if name == "colon-tumours" else fractions
    clusters = detect_clusters(betas.iloc[:2000], sheet, basis)
    assert get_names(clusters) == expected_names
    assert not clusters.near_identical
    if name == "blood-658":
        assert is_same_partition(clusters.groupings[0].codes, read_blood_chips())


@pytest.mark.parametrize("site_count", [1, 10])
def test_recorded_grouping_is_found_in_a_small_panel(site_count):
    rng = np.random.default_rng(0)
    people = np.arange(200) // 2
    values = rng.normal(size=(site_count, 200)) + 2 * rng.normal(size=(site_count, 100))[:, people]
    sheet = pd.DataFrame({"person": people.astype(str), "random": rng.permutation(people)})
    clusters = find_clusters(values, np.ones((200, 1)), sheet, "auto", Diagnostics())
    assert [grouping.name for grouping in clusters.groupings] == ["person"]
