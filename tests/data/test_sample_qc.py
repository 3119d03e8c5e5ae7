"""Failed samples, the scale of the values, and the columns of the fractions."""

import numpy as np
import pandas as pd
import pytest

from jaxtca import InputError
from jaxtca.data.dataset import align_dataset
from jaxtca.diagnostics import Diagnostics

RNG = np.random.default_rng(0)
FAILURES = {
    "zeros": lambda betas: 0 * betas,
    "noise": lambda betas: np.random.default_rng(1).random(len(betas)),
    "shuffled": lambda betas: np.random.default_rng(1).permutation(betas),
    "percent": lambda betas: 100 * betas,
    "M-values": lambda betas: np.log2(betas.clip(0.01, 0.99) / (1 - betas.clip(0.01, 0.99))),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_failed_sample_is_excluded_and_recorded(study, failure):
    betas = study.betas.assign(S07=FAILURES[failure](study.betas["S07"]))
    assert list(study.sheet.index.difference(study.read(betas=betas).samples)) == ["S07"]
    assert (study.notes[0].code, study.notes[0].sample_ids) == ("samples_failed", ("S07",))
    dataset, _ = study.read().open_dataset(betas, Diagnostics())
    assert "S07" not in dataset.samples
    assert len(dataset.design.fractions) == 95


def test_samples_of_another_tissue_are_kept(study):
    other_profile = RNG.random(200)
    betas = study.betas.assign(S00=other_profile, S01=other_profile + RNG.normal(0, 0.1, 200))
    betas["S02"] = 0.5 * betas["S02"] + 0.5 * RNG.random(200)
    betas.loc["cg00000000", "S03"] = 999
    assert len(study.read(betas=betas).samples) == 96


@pytest.mark.parametrize("name", ["breast-tumours", "colon-tumours", "blood-100"])
def test_only_the_noise_sample_fails_in_a_real_cohort(cohort, name):
    betas = cohort(name)[0].copy()
    dataset = align_dataset(betas.assign(noise=RNG.random(len(betas))), Diagnostics())
    assert list(dataset.validate_scale().find_failed_samples()) == ["noise"]


def test_many_samples_on_another_scale_raise(study):
    with pytest.raises(InputError, match=r"percentages.*32 samples: 'S00', 'S03'"):
        study.read(betas=study.betas * np.resize([100, 1, 1], 96))


@pytest.mark.parametrize("scale", ["beta", "m"])
def test_shifted_betas_are_not_mistaken_for_m_values(study, scale):
    with pytest.raises(InputError, match=r"add 0\.5") as raised:
        study.read(betas=study.betas - 0.5, scale=scale)
    assert "convert" not in str(raised.value)


def test_scale_error_of_a_model_suggests_no_other_scale(study):
    with pytest.raises(InputError, match="M-values") as raised:
        study.read().open_dataset(FAILURES["M-values"](study.betas), Diagnostics())
    assert raised.value.message.parameter_names == ()


@pytest.mark.parametrize("total", [1, 100])
@pytest.mark.parametrize("error_std", [0, 0.01])
@pytest.mark.parametrize(
    "extra_columns",
    [
        {"P-value": 0.0, "Correlation": 0.98, "RMSE": RNG.uniform(0.1, 0.3, 96)},
        {"bmi": RNG.normal(26, 4, 96), "age": RNG.integers(20, 80, 96), "note": "fine"},
        {"all": 100.0, "batch": np.arange(96) % 8 + 10},
    ],
)
def test_cell_types_are_the_columns_that_sum_to_the_total(study, total, error_std, extra_columns):
    sums = total * np.random.default_rng(1).normal(1, error_std, (96, 1))
    cohort = study.read(fractions=(study.fractions * sums).assign(**extra_columns))
    pd.testing.assert_frame_equal(cohort.design.fractions, study.fractions, check_names=False)
    assert all(repr(name) in study.notes[0] for name in extra_columns)


def test_small_score_beside_exact_fractions_is_not_a_cell_type(study):
    fractions = study.fractions.assign(misfit=RNG.uniform(0.01, 0.05, 96))
    assert list(study.read(fractions=fractions).cell_types) == list("ABC")


@pytest.mark.parametrize("seed", range(20))
def test_rare_cell_type_is_kept(study, seed):
    rng = np.random.default_rng(seed)
    proportions = rng.dirichlet([60, 20, 10, 5, 3, rng.choice([0.02, 0.5, 2])], 96)
    sums = rng.normal(rng.uniform(0.9, 1.1), rng.choice([0, 0.005, 0.03]), (96, 1))
    fractions = pd.DataFrame(proportions * sums, study.sheet.index, list("ABCDEF")).round(4)
    assert len(study.read(fractions=fractions).cell_types) == 6
