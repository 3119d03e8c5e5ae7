"""Parsing of a sheet's variables: batches, dates, codes for missing and names."""

import logging

import numpy as np
import pandas as pd
import pytest

from jaxtca import InputError
from jaxtca.data.phenotype import read_phenotype, read_values
from jaxtca.diagnostics import Diagnostics

CODES = np.repeat(np.arange(1, 9), 12)
DAYS = pd.Timestamp("2021-01-01") + pd.to_timedelta(np.arange(96) * 3, "D")


def assert_same_design(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)


@pytest.mark.parametrize(
    ("name", "values"),
    [("plate", CODES), ("SamplePlate", CODES * 1.0), ("batch.no", CODES), ("x", CODES + 2e11)],
)
def test_batches_in_digits_are_categories(study, name, values):
    actual = study.columns(f"age + {name}", {name: values})
    assert study.notes[0].code == "covariate_treated_as_categorical"
    assert f"{name!r} as 8 categories" in study.notes[0]
    assert_same_design(actual, study.columns(f"age + C({name})", {name: values.astype(int)}))
    assert actual.shape[1] == 8 and not study.notes


def test_methylation_distinguishes_a_batch_from_a_dose(study):
    rng = np.random.default_rng(1)
    dose = study.betas + np.outer(rng.normal(0, 0.02, 200), CODES - 4) / 2
    assert study.columns("x", {"x": CODES}, betas=dose).shape[1] == 1
    assert not study.notes
    batch = study.betas.copy()
    batch.iloc[:10] += rng.normal(0, 0.03, (10, 9))[:, CODES]
    assert study.columns("x * sex", {"x": CODES}, betas=batch).shape[1] == 15
    assert study.columns("I(x)", {"x": CODES}, betas=batch).shape[1] == 1


def test_a_batch_of_single_samples_is_refused(study):
    with pytest.raises(InputError, match=r"C\(run\).*I\(run\)"):
        study.columns("run", {"run": np.arange(96)})


def test_each_variable_is_printed_as_it_was_read(study, caplog):
    caplog.set_level(logging.INFO, "jaxtca")
    study.columns("age + sex + day", {"day": DAYS})
    assert caplog.messages[:3] == [
        "Read 'age' as a number from 20 to 79.",
        "Read 'sex' as 2 categories ('F', 'M').",
        "Read 'day' as dates, with one slope a day.",
    ]


@pytest.mark.parametrize(
    "spelling", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%b-%Y", "%Y/%m/%d 00:00"]
)
def test_dates_are_days_however_they_are_written(study, spelling):
    actual = study.columns("day", {"day": DAYS.strftime(spelling)})
    np.testing.assert_allclose(actual["day"], 3 * (np.arange(96) - 47.5))


@pytest.mark.parametrize(
    ("days", "cause"),
    [
        (["01/02/2021", "03/04/2021"], "order of day and month"),
        (["13/02/2021", "02/13/2021"], "order of day and month"),
        (["13/02/21", "14/02/21"], "century"),
        (["2021-01-01", "2021-02-31", "2021-01-03"], "also '2021-02-31'"),
        (["2021-01-01", "spring", "2021-01-03"], "also 'spring'"),
    ],
)
def test_ambiguous_dates_are_refused(study, days, cause):
    with pytest.raises(InputError, match=cause):
        study.columns("day", {"day": np.resize(days, 96)})


def test_one_sheet_gives_one_design_from_every_format(study, tmp_path):
    missing_mask = np.where(np.arange(96) == 5, np.nan, 1)
    sheet = study.sheet.assign(
        chip=(CODES + 200144450000) * missing_mask, day=DAYS, smoker=np.arange(96) % 5 == 0
    )
    formula = "age + sex + chip + day + smoker"
    expected = study.read(formula, sheet=sheet).design.global_
    assert expected.shape == (95, 11)
    sheet.to_csv(tmp_path / "s.csv")
    sheet.to_parquet(tmp_path / "s.parquet")
    sheet.to_excel(tmp_path / "s.xlsx")
    as_text = pd.read_csv(tmp_path / "s.csv", index_col=0, dtype=str, na_filter=False)
    factors = sheet.assign(sex=sheet["sex"].astype("category"), day=DAYS.date)
    for sheet_input in (*tmp_path.iterdir(), as_text, factors, sheet.convert_dtypes()):
        np.testing.assert_allclose(study.read(formula, sheet=sheet_input).design.global_, expected)


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ([1, 2], -9),
        ([1, 2], 9),
        (range(20, 80), -9),
        (range(20, 80), -1),
        (range(20, 80), 999),
        (np.linspace(-2, 2, 50), -99),
        (np.linspace(18, 40, 50), 99.9),
        (["never", "former", "current"], "Unknown"),
        (["never", "former", "current"], "-"),
        (["never", "former", "current"], "[Not Available]"),
    ],
)
def test_a_code_for_missing_is_refused_until_it_is_declared(study, values, code):
    column = pd.Series([code] * 4 + list(np.resize(values, 92).tolist()), study.sheet.index)
    with pytest.raises(InputError, match=r"in 4 samples.*missing_codes="):
        study.columns("x", {"x": column})
    with pytest.raises(InputError, match="missing_codes="):
        read_phenotype(column, study.sheet, Diagnostics())
    expected = study.columns("x", {"x": column.where(column != code)})
    for missing_codes in (code, [str(code)], {"X": [code]}):
        assert_same_design(study.columns("x", {"x": column}, missing_codes=missing_codes), expected)
    for missing_codes in ([], {"x": []}):
        assert len(study.columns("x", {"x": column}, missing_codes=missing_codes)) == 96


@pytest.mark.parametrize(
    "values",
    [[-1, 0, 1], [-1, 1], range(10), range(40, 100), range(-9, 9), ["+", "-"], ["none", "x"]],
)
def test_real_values_that_resemble_codes_are_accepted(study, values):
    assert len(study.columns("x", {"x": np.resize(values, 96)})) == 96
    assert not study.notes


def test_declaring_one_code_does_not_hide_another(study):
    with pytest.raises(InputError, match="'999'"):
        study.columns("x", {"x": [-9, 999, *range(94)]}, missing_codes=[-9])


def test_names_with_points_work_inside_functions(study):
    values = {"smoking.status": CODES % 3, "class": CODES % 2, "b.m.i": study.sheet["age"]}
    actual = study.columns("C(smoking.status) + C(class) + np.log(b.m.i)", values)
    expected = np.column_stack([CODES % 3 == 1, CODES % 3 == 2, CODES % 2, np.log(values["b.m.i"])])
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize("kind", [object, "category"])
@pytest.mark.parametrize("other", ["Ex smoker ", "ex smoker.", "ex-smoker"])
def test_groups_that_are_spelled_two_ways_are_refused(study, kind, other):
    groups = pd.Series(["ex smoker", other, "never"] * 32, study.sheet.index, kind)
    with pytest.raises(InputError, match="differ in case"):
        read_values(groups, study.sheet, Diagnostics(), categorical=True)


def test_new_samples_are_read_as_the_cohort_was(study):
    sheet = study.sheet.assign(plate=CODES, day=DAYS, scan=DAYS[CODES % 3])
    cohort = study.read("plate + day + C(scan) + sex", sheet=sheet)
    new = sheet.iloc[[3, 50, 90]].astype(str)
    dataset, _ = cohort.open_new_samples(study.betas, study.fractions, new, Diagnostics())
    assert_same_design(dataset.design.global_, cohort.design.global_.loc[new.index])
