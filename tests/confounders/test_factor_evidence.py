"""The records, the rotation and the evidence by which a hidden factor is decided."""

import numpy as np
import pandas as pd
import pytest

from jaxtca.confounders.factor_evidence import fit_within_strata
from jaxtca.confounders.factor_rotation import compute_sparse_rotation, estimate_site_proportions
from jaxtca.confounders.hidden_factors import find_hidden_factors
from jaxtca.confounders.sample_records import SampleRecord, find_sample_records

SAMPLE_COUNT = 240
SITE_COUNT = 1000
Y = np.arange(SAMPLE_COUNT) % 2.0
INTERCEPT = np.ones((SAMPLE_COUNT, 1))


def draw_batch(rng):
    return np.where(rng.random(SAMPLE_COUNT) < 0.2, 1 - Y, Y)


def draw_chips(rng, within=None):
    keys = rng.random(SAMPLE_COUNT) + (0 if within is None else 2 * within)
    return keys.argsort().argsort() // 12


def decide(rng, sources, **columns):
    """Decide the factors of noise plus `sources`: pairs of scores and a proportion of sites."""
    values = rng.normal(size=(SITE_COUNT, SAMPLE_COUNT))
    for scores, proportion in sources:
        is_moved = rng.permutation(SITE_COUNT) < proportion * SITE_COUNT
        values += np.outer(is_moved * rng.choice([-1, 1], SITE_COUNT), scores)
    sheet = pd.DataFrame(columns, range(SAMPLE_COUNT)).rename(index="S{}".format)
    return find_hidden_factors(values, INTERCEPT, Y[:, None], sheet, "auto")


def get_decision(factors, scores):
    name = factors.values.corrwith(pd.Series(scores, factors.values.index)).abs().idxmax()
    return tuple(factors.decisions.loc[name, ["decision", "reason"]])


@pytest.mark.parametrize("seed", range(3))
def test_batch_and_response_in_one_study_are_separated(seed):
    rng = np.random.default_rng(seed)
    batch, dose = draw_batch(rng), Y * rng.exponential(size=SAMPLE_COUNT)
    factors = decide(rng, [(batch, 0.3), (dose, 0.2)], slide=draw_chips(rng, batch))
    assert get_decision(factors, batch) == ("confounder", "explained_by_record")
    assert get_decision(factors, dose) == ("effect", "follows_within_batches")
    counts = [factors.select_factors(name).shape[1] for name in ("total", "decided", "direct")]
    assert counts == [0, 1, 2]


def test_response_is_an_effect_at_few_sites_and_undecided_at_many():
    rng = np.random.default_rng(0)
    dose = Y * rng.exponential(size=SAMPLE_COUNT)
    assert get_decision(decide(rng, [(dose, 0.04)]), dose) == ("effect", "few_sites")
    assert get_decision(decide(rng, [(dose, 0.25)]), dose) == ("undecided", "no_evidence")


def test_columns_that_are_not_batches_are_no_evidence_of_an_effect():
    rng = np.random.default_rng(0)
    storage = Y + rng.normal(size=SAMPLE_COUNT)
    columns = {"sex": rng.integers(2, size=SAMPLE_COUNT), "Sentrix_Position": draw_chips(rng)}
    assert get_decision(decide(rng, [(storage, 0.3)], **columns), storage)[0] == "undecided"


def test_severity_of_the_disease_does_not_explain_its_effect_away():
    rng = np.random.default_rng(0)
    dose = Y * rng.exponential(size=SAMPLE_COUNT)
    factors = decide(rng, [(dose, 0.2)], severity=dose, chip=draw_chips(rng))
    assert get_decision(factors, dose)[0] == "effect"


def test_batch_that_crosses_chips_is_found_in_any_column_or_by_its_modes():
    rng = np.random.default_rng(0)
    batch, days = draw_batch(rng), 100 * (Y + rng.normal(size=SAMPLE_COUNT))
    chips = draw_chips(rng)
    assert get_decision(decide(rng, [(batch, 0.3)], chip=chips), batch)[1] == "discrete_groups"
    dates = (pd.Timestamp("2024-01-01") + pd.to_timedelta(days.round(), "D")).strftime("%Y-%m-%d")
    for scores, column in ((batch, np.array(["a", "b"])[batch.astype(int)]), (days / 100, dates)):
        factors = decide(rng, [(scores, 0.3)], chip=chips, x=column)
        assert list(factors.decisions["record"]) == ["x"]


def test_responders_are_not_a_batch():
    rng = np.random.default_rng(0)
    responds = Y * (rng.random(SAMPLE_COUNT) < 0.5)
    factors = decide(rng, [(2 * responds, 0.2)], chip=draw_chips(rng))
    assert get_decision(factors, responds)[0] == "effect"


def test_sparse_factor_of_chips_that_hold_one_group_is_a_confounder():
    rng = np.random.default_rng(0)
    chips = draw_chips(rng, Y)
    shifts = 1.5 * Y + rng.normal(size=chips.max() + 1)[chips]
    assert get_decision(decide(rng, [(shifts, 0.05)], chip=chips), shifts)[0] == "confounder"


def test_unrelated_factor_is_adjusted_without_a_decision():
    rng = np.random.default_rng(0)
    factors = decide(rng, [(np.arange(SAMPLE_COUNT) // 2 % 2, 0.3)])
    assert factors.decisions.empty
    assert factors.select_factors().shape[1] == 1
    assert not factors.list_alternatives()


@pytest.mark.parametrize(
    ("name", "is_batch", "is_technical"),
    [
        ("Sentrix_ID", True, True),
        ("samplePlate", True, True),
        ("EXTRACTION DATE", True, True),
        ("Sentrix_Position", False, True),
        ("control_probes_1", False, True),
        ("platelets", False, False),
        ("case_control", False, False),
    ],
)
def test_record_kind_follows_the_column_name(name, is_batch, is_technical):
    (record,) = find_sample_records(pd.DataFrame({name: np.arange(20) % 4}))
    assert (record.is_batch, record.is_technical) == (is_batch, is_technical)


@pytest.mark.parametrize("chip_format", ["GSM1_20000000000{}", "chip{}"])
def test_chips_are_read_from_sample_ids(chip_format):
    ids = [f"{chip_format.format(index // 8)}_R0{index % 8 + 1}C01" for index in range(24)]
    record = find_sample_records(pd.DataFrame(index=ids))[0]
    assert record.is_batch
    np.testing.assert_array_equal(record.codes, np.arange(24) // 8)


def test_stratified_fit_equals_dense_regression():
    rng = np.random.default_rng(0)
    codes = draw_chips(rng)
    basis = np.linalg.qr(np.column_stack([INTERCEPT, rng.normal(size=SAMPLE_COUNT)])).Q
    columns = np.column_stack([Y, Y + 0.1 * codes + rng.normal(size=SAMPLE_COUNT)])
    y, factor = (columns - basis @ basis.T @ columns).T
    total_slope = y @ factor / (y @ y)
    fit = fit_within_strata(factor, total_slope * y, basis, SampleRecord("chip", codes, True, True))
    design = np.column_stack([y, basis[:, 1], np.eye(codes.max() + 1)[codes]])
    coefficients, residual_sum, rank, _ = np.linalg.lstsq(design, factor)
    variance = residual_sum[0] / (SAMPLE_COUNT - rank) * np.linalg.inv(design.T @ design)[0, 0]
    assert fit.slope_ratio == pytest.approx(coefficients[0] / total_slope)
    assert fit.standard_error == pytest.approx(np.sqrt(variance) / total_slope)


def test_rotation_recovers_sparse_loadings_and_their_site_proportions():
    rng = np.random.default_rng(0)
    proportions = np.array([0.02, 0.1, 0.25])
    signal = (rng.random((20_000, 3)) < proportions) * rng.choice([-1, 1], (20_000, 3))
    noisy = signal + rng.normal(0, 0.3, signal.shape)
    mixed = np.linalg.qr(noisy @ rng.normal(size=(3, 3))).Q
    correlations = np.corrcoef((mixed @ compute_sparse_rotation(mixed)).T, noisy.T)[:3, 3:]
    assert np.abs(correlations).max(axis=0).min() > 0.99
    estimates = estimate_site_proportions(noisy, np.full(signal.shape, 0.09))
    np.testing.assert_allclose(estimates, proportions, rtol=0.25)


def test_row_on_the_chip_is_a_confounder():
    rng = np.random.default_rng(0)
    slots = (Y + rng.normal(size=SAMPLE_COUNT)).reshape(-1, 8).argsort().argsort().ravel()
    ids = [f"{200_000_000_000 + i // 8}_R0{slot + 1}C01" for i, slot in enumerate(slots)]
    values = rng.normal(size=(SITE_COUNT, SAMPLE_COUNT))
    values += np.outer(rng.normal(0, 0.1, SITE_COUNT), slots)
    factors = find_hidden_factors(values, INTERCEPT, Y[:, None], pd.DataFrame(index=ids), "auto")
    assert list(factors.decisions["record"]) == ["row on the chip"]


def test_biomarker_of_an_exposure_is_not_a_confounder_but_a_risk_factor_is():
    rng = np.random.default_rng(0)
    dose = Y + rng.normal(0, 0.6, SAMPLE_COUNT)
    assert get_decision(decide(rng, [(dose, 0.04)], cotinine=dose), dose)[0] == "effect"
    smokes = np.where(np.arange(SAMPLE_COUNT) // 2 % 20 < 7, 1 - Y, Y)
    assert get_decision(decide(rng, [(2 * smokes, 0.04)], smokes=smokes), smokes)[0] == "confounder"
