"""The components of a study that need no fitted model: flags, composition and factor links."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxtca.association.effect_columns import get_effect_columns
from jaxtca.cell_type_calls.findings import get_bulk_values
from jaxtca.confounders.groupings import SampleClusters, SampleGrouping
from jaxtca.study.composition import compute_composition_effects
from jaxtca.study.factor_links import compute_factor_links
from jaxtca.study.flags import has_impossible_effect, is_multimodal


@pytest.mark.parametrize("sample_count", [6, 30, 600])
def test_unimodal_sites_are_rarely_flagged(sample_count):
    rng = np.random.default_rng(0)
    assert is_multimodal(rng.beta(2, 5, (2000, sample_count))).mean() < 0.02


def test_genotypes_are_multimodal_and_outliers_are_not():
    rng = np.random.default_rng(0)
    values = rng.normal(0.9, 0.03, (3, 100))
    values[0] -= 0.4 * rng.binomial(2, 0.2, 100)
    values[1, :2] = 0.05
    values[:, -3:] = np.nan
    assert list(is_multimodal(values)) == [True, False, False]


def test_real_site_with_a_mode_at_zero_is_multimodal(data):
    betas = pd.read_csv(data / "blood-100/betas.csv.gz", index_col=0)
    assert is_multimodal(betas.loc[["cg21570597"]].to_numpy()).all()


def test_impossible_effect_must_be_significant_or_called():
    estimates = np.array([[1.3, 0], [1.3, 0], [1.3, 0], [0.9, 0]])[:, :, None]
    se = np.array([[0.2, 1], [1, 1], [1, 1], [0.1, 1]])[:, :, None]
    is_called = np.array([[0, 0], [0, 0], [1, 0], [1, 0]], bool)
    actual = has_impossible_effect(estimates, se, np.ones(1), is_called)
    assert list(actual) == [True, False, True, False]
    assert has_impossible_effect(estimates / 40, se / 40, np.array([50]), is_called)[3]


def test_bulk_columns_are_not_confused_with_a_similarly_named_cell_type():
    levels = ["mild", "severe"]
    columns = get_effect_columns("effect", ["bulk[x]", "bulk"], levels)
    table = pd.DataFrame([[1, 2, 3, 4]], columns=columns)
    assert get_bulk_values(table, np.array([0]), "effect", levels).tolist() == [[3, 4]]


def test_composition_matches_the_jackknife_and_accounts_for_repeated_people():
    rng = np.random.default_rng(0)
    person = np.repeat(np.arange(40), 2)
    phenotype = pd.DataFrame({"case": (person % 2).astype(float)})
    age = pd.DataFrame({"age": rng.normal(size=80) + phenotype["case"]})
    fractions = pd.DataFrame(rng.dirichlet([5, 3, 2], 40)[person], columns=list("ABC"))
    groups = phenotype["case"].astype(int).astype("category")
    table = compute_composition_effects(fractions, phenotype, age, groups, SampleClusters())

    design = np.column_stack([phenotype, np.ones(80), age])
    effects = np.linalg.lstsq(design, fractions)[0][0]
    jackknife_effects = [
        np.linalg.lstsq(np.delete(design, row, 0), fractions.drop(row))[0][0] for row in range(80)
    ]
    se = np.linalg.norm(np.array(jackknife_effects) - effects, axis=0)
    np.testing.assert_allclose(table[["effect", "se"]].T, [effects, se])
    np.testing.assert_allclose(table["p"], 2 * stats.t.sf(abs(effects / se), 77))
    np.testing.assert_allclose(table["mean_1"], fractions[person % 2 == 1].mean())

    clusters = SampleClusters((SampleGrouping("person", person, "given"),))
    clustered = compute_composition_effects(fractions, phenotype, age, groups, clusters)
    np.testing.assert_allclose(clustered["se"] / se, 2**0.5, rtol=0.1)


def test_factor_links_are_adjusted_r_squared():
    rng = np.random.default_rng(0)
    sheet = pd.DataFrame({"plate": rng.integers(8, size=4000), "x": rng.normal(size=4000)})
    sheet["name"] = sheet.index.astype(str)
    factors = pd.DataFrame({"f": sheet["plate"] % 2 - 0.5 + 0.5 * sheet["x"]})
    phenotype = pd.DataFrame({"y": rng.normal(size=4000)})
    links = compute_factor_links(factors, "y", phenotype, sheet, SampleClusters())["f"]
    assert links.to_dict() == pytest.approx({"y": 0, "plate": 0.5, "x": 0.5}, abs=0.06)
