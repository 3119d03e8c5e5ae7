"""Batches and real effects that form hidden factors: short versions of the benchmark."""

import numpy as np
import pandas as pd
import pytest

import jaxtca
from bench.association.dependent import fit_study
from bench.association.planted import COVARIATES
from bench.confounders.hidden_factors import (
    count_contradictions,
    fit_whole_tissue,
    score_studies,
)
from bench.confounders.real_effects import (
    simulate_strong_batch,
    simulate_unequal_variances,
    simulate_variable_response,
)

pytestmark = pytest.mark.usefixtures("data", "reduced_draw_count")


def test_strong_batch_gives_few_false_hits():
    records = ("chips", "none", "sheet")
    scores = score_studies([simulate_strong_batch(i, 0.8, name) for i, name in enumerate(records)])
    assert scores["false, least squares"] > 0.8
    assert scores["false"] <= 0.1
    assert scores["found"] >= 0.85


@pytest.mark.parametrize(("proportion", "chips"), [(0.05, False), (0.25, True)])
def test_variable_response_is_found(proportion, chips):
    scores = score_studies([simulate_variable_response(0, proportion, False, chips)])
    assert scores["found"] >= 0.9
    assert scores["false"] <= 0.1


def test_undecided_factor_hides_no_signal(tmp_path):
    planted = simulate_variable_response(0, 0.25, True, False)
    study = jaxtca.ewas(*planted[:3], phenotype="y", global_covariates=COVARIATES, fdr=0.1)
    table = study.table
    assert study.factor_decisions["decision"].iloc[0] == "undecided"
    assert table["q_direct"].equals(table["q_any"])
    assert table["factor_dependent"].equals((table["q_total"] <= 0.1) & (table["q_direct"] > 0.1))
    assert table["factor_dependent"][planted.effects.any(axis=1)].mean() >= 0.9

    outside_count = (table["factor_dependent"] & ~table["hit"]).sum()
    assert f"{outside_count:,} outside" in repr(study).splitlines()[2]
    study.save(tmp_path / "study")
    listed = pd.read_csv(tmp_path / "study/hits.csv", index_col=0)
    assert set(listed.index) == set(table.index[table["hit"] | table["factor_dependent"]])
    assert listed["hit"].equals(table["hit"][listed.index])
    page = (tmp_path / "study/report.html").read_text()
    assert f"{outside_count:,} outside" in page[: page.index("<nav>")]
    assert table["q_total"].idxmin() in page[page.index("<h2>Hidden factors that follow") :]
    loaded = jaxtca.load_study(tmp_path / "study")
    pd.testing.assert_frame_equal(loaded.factor_decisions, study.factor_decisions)


def test_requested_factors_are_all_adjusted_for_and_still_reported():
    planted = simulate_variable_response(0, 0.25, True, True)
    table = jaxtca.associate(fit_study(planted), planted.betas, "y", hidden_factors=3)
    is_true = planted.effects.any(axis=1)
    assert (table["q_any"][is_true] <= 0.05).mean() < 0.1
    assert table["factor_dependent"][is_true].mean() >= 0.9


@pytest.mark.parametrize("case_proportion", [0.5, 0.25])
def test_unequal_variances_at_skewed_sites_give_no_hits(case_proportion):
    betas, sheet = simulate_unequal_variances(0, case_proportion=case_proportion)
    table = jaxtca.associate(fit_whole_tissue(betas, sheet), betas, "y")
    assert (table["q_any"] <= 0.05).sum() <= 2


def test_p_values_agree_with_intervals_in_tumours(cohort):
    betas, _, sheet = cohort("colon-tumours")
    table = jaxtca.associate(fit_whole_tissue(betas, sheet), betas, "group")
    assert count_contradictions(table) == 0
    z_scores = (table["effect_bulk"] / table["se_bulk"]).abs()
    assert np.min(z_scores[table["p_bulk"] < 1e-5]) > 2.5
