"""The inputs that `fit` corrects, reports and rejects."""

import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca import InputError


@pytest.fixture(scope="module")
def baseline(fit):
    return fit()


def assert_same_fit(model, expected, note_text=None):
    """Compare the log-likelihoods, and check that a note contains `note_text`, if it is given."""
    np.testing.assert_allclose(model.log_likelihood, expected.log_likelihood, atol=2e-3)
    assert note_text is None or note_text in " ".join(model.notes)


def test_arrays_are_aligned_by_position(sim, fit, baseline):
    model = fit(betas=sim.betas.to_numpy(), fractions=sim.fractions.to_numpy())
    assert_same_fit(model, baseline)
    expected = jaxtca.tensor(baseline, sim.betas)
    np.testing.assert_allclose(jaxtca.tensor(model, sim.betas.to_numpy()), expected, atol=1e-4)
    with pytest.raises(InputError, match=r"120 samples .* 119"):
        fit(fractions=sim.fractions.to_numpy()[1:])


def test_array_stays_aligned_after_the_fit_excludes_samples(sim, fit):
    sheet = sim.samples.assign(age=sim.samples["age"].mask(np.arange(120) == 5))
    model = fit(betas=sim.betas.to_numpy(), samples=sheet)
    expected = jaxtca.tensor(fit(samples=sheet), sim.betas)
    np.testing.assert_allclose(jaxtca.tensor(model, sim.betas.to_numpy()), expected, atol=1e-4)


def test_ids_are_text_and_match_after_r_renaming(sim, fit, baseline):
    ids = ["007", "NA", "1e5", "a.b", *(f"2{i}-A" for i in range(116))]
    r_names = ["X007", "NA", "X1e5", "a.b", *(f"X2{i}.A" for i in range(116))]
    tables = {"fractions": sim.fractions.set_axis(ids)[::-1], "samples": sim.samples.set_axis(ids)}
    assert_same_fit(
        fit(betas=sim.betas.set_axis(r_names, axis=1), **tables), baseline, "R's renaming"
    )


def test_sheet_may_have_its_ids_in_a_column(sim, fit, baseline):
    assert_same_fit(fit(samples=sim.samples[::-1].reset_index()), baseline)


def test_row_numbers_are_not_used_as_ids(sim, fit, baseline):
    def shuffle_with_row_numbers(table):
        return table.reset_index().sample(frac=1, random_state=0).reset_index(drop=True)

    tables = {
        "fractions": sim.fractions.reset_index(),
        "samples": shuffle_with_row_numbers(sim.samples),
    }
    assert_same_fit(fit(betas=sim.betas.to_numpy(), **tables), baseline)
    ids = pd.Index(range(1, 121), name="sample_id")
    numbered = {"betas": sim.betas.set_axis(ids, axis=1), "fractions": sim.fractions.set_axis(ids)}
    sheet = sim.samples.set_axis(ids).reset_index().sort_values("age")
    assert_same_fit(fit(**numbered, samples=sheet), baseline)
    with pytest.raises(InputError, match="row numbers from 0"):
        fit(**numbered | {"fractions": sim.fractions.reset_index(drop=True)}, samples=sheet)


def test_excluded_samples_are_recorded(sim, fit):
    sheet = sim.samples.assign(sex=sim.samples["sex"].mask(sim.samples.index == "S0007"))
    model = fit(samples=sheet)
    assert model.notes[0].sample_ids == ("S0007",)
    assert "'sex'" in model.notes[0]
    without_fractions = fit(fractions=sim.fractions.drop("S0007"))
    assert_same_fit(without_fractions, model)
    diagnostic = without_fractions.notes[0]
    assert (diagnostic.code, diagnostic.sample_ids) == ("samples_not_in_table", ("S0007",))


@pytest.mark.parametrize("total", [0.93, 100])
def test_fractions_are_rescaled(sim, fit, baseline, total):
    assert_same_fit(fit(fractions=sim.fractions * total), baseline, "Rescaled")


def test_text_column_is_not_a_cell_type(sim, fit, baseline):
    assert_same_fit(fit(fractions=sim.fractions.assign(remarks="fine")), baseline, "'remarks'")


def test_negative_rounding_error_is_clipped(sim, fit):
    fractions = sim.fractions.copy()
    fractions.iloc[0] = 1, 0, 0, -1e-17
    assert fit(fractions=fractions).fractions.iloc[0].tolist() == [1, 0, 0, 0]


def test_m_values_are_converted_on_request(sim, fit):
    betas = sim.betas.astype(float).clip(0.01, 0.99)
    assert_same_fit(fit(betas=np.log2(betas / (1 - betas)), scale="m"), fit(betas=betas))


def test_betas_slightly_out_of_range_are_accepted(sim, fit, baseline):
    assert_same_fit(fit(betas=sim.betas - 0.1), baseline)


def test_redundant_nuisance_columns_are_dropped_and_reported(sim, fit, baseline):
    sheet = sim.samples.assign(one=1, first=sim.samples["plate"] == "P1")
    model = fit(samples=sheet, global_covariates="sex + plate + smoking + first + one + age")
    assert_same_fit(model, baseline, "'first', 'one', 'age'")
    assert model.delta.columns.equals(baseline.delta.columns)


def test_covariates_may_be_names_tables_or_non_identifiers(sim, fit, baseline):
    sheet = sim.samples.rename(columns={"age": "age (years)"})
    table = pd.get_dummies(sheet[["plate", "smoking"]], drop_first=True)[::-1]
    assert_same_fit(
        fit(
            samples=sheet,
            cell_covariates=["disease", "age (years)"],
            global_covariates=["SEX", table],
        ),
        baseline,
    )


def test_covariate_can_be_limited_to_cell_types(fit):
    gamma = fit(limit_to={"age": ["CD4T"]}).gamma
    assert (gamma["age"] != 0).all().to_dict() == {
        "Neu": False,
        "CD4T": True,
        "CD8T": False,
        "Mono": False,
    }
    assert (gamma["age"]["Neu"] == 0).all() and (gamma["disease"] != 0).all(axis=None)


def test_cell_types_can_be_merged(sim, fit, baseline):
    fractions = sim.fractions.assign(
        a=sim.fractions["Mono"] / 4, Mono=sim.fractions["Mono"] * 3 / 4
    )
    assert_same_fit(fit(fractions=fractions, merge_cell_types={"Mono": ["Mono", "a"]}), baseline)


INVALID_INPUTS = {
    "M-values": lambda sim: {"betas": np.log2((sim.betas + 0.01) / (1.01 - sim.betas))},
    "percentages": lambda sim: {"betas": sim.betas * 100},
    "(?i)raw signals": lambda sim: {"betas": sim.betas * 9000},
    "lie in .0, 1. as betas do": lambda sim: {"scale": "m"},
    "'S0000'.*'xS0000'": lambda sim: {"betas": sim.betas.add_prefix("x")},
    "Duplicated sample IDs: 'S0000'": lambda sim: {
        "fractions": sim.fractions.iloc[[0, *range(120)]]
    },
    "Duplicated site IDs": lambda sim: {"betas": sim.betas.iloc[[0, 0, 1]]},
    "cannot be negative": lambda sim: {"fractions": sim.fractions - 0.05},
    "sum to about 1": lambda sim: {"fractions": sim.fractions.drop(columns="Neu")},
    "holds text": lambda sim: {"fractions": sim.fractions.assign(NK=["low", *[0] * 119])},
    "'Eos' is zero in every sample": lambda sim: {"fractions": sim.fractions.assign(Eos=0)},
    "'Copy' .* 'Mono'": lambda sim: {
        "fractions": sim.fractions.assign(
            Mono=sim.fractions["Mono"] / 2, Copy=sim.fractions["Mono"] / 2
        )
    },
    "= 17 coefficients.*need 22 samples, but there are 15": lambda sim: {
        "betas": sim.betas.iloc[:, :15]
    },
    "'disease' .* in 2 samples": lambda sim: {
        "samples": sim.samples.assign(disease=np.arange(120) < 2)
    },
    "'weight' is not a column": lambda sim: {"cell_covariates": "weight"},
    "Cannot read the formula": lambda sim: {"cell_covariates": "age +* ("},
    "right-hand side": lambda sim: {"cell_covariates": "disease ~ age"},
    "not finite": lambda sim: {"cell_covariates": "log(disease)"},
    "'age' .*'old'": lambda sim: {
        "samples": sim.samples.assign(age=["old", *sim.samples["age"].iloc[1:]])
    },
    "differ in case": lambda sim: {
        "samples": sim.samples.assign(sex=["f", *sim.samples["sex"].iloc[1:]])
    },
    "Unknown cell types 'T'": lambda sim: {"limit_to": {"age": "T"}},
    "Cannot limit 'sex'": lambda sim: {"limit_to": {"sex": "Neu"}},
    "method must be": lambda sim: {"method": "moments"},
    "tau must be": lambda sim: {"tau": -1},
    "block_size must be": lambda sim: {"block_size": 0},
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_invalid_input_raises_with_its_cause(sim, fit, message):
    with pytest.raises(InputError, match=message):
        fit(**INVALID_INPUTS[message](sim))
