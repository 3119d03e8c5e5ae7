"""The screen with covariates, fractions and related samples."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca import InputError, Kernels
from jaxtca.cli import main
from jaxtca.screening.adjustment import adjust_values, build_location_scale_design
from jaxtca.screening.design_effects import compute_confounding_design_effect

KERNELS = Kernels(np.linspace(0.3, 0.7, 6), 0.04, 0.3)
SAMPLE_COUNT = 160


@pytest.fixture(scope="module")
def sheet():
    """Return a sample sheet of 80 people with two visits. Cases have more neutrophils."""
    rng = np.random.default_rng(0)
    sheet = pd.DataFrame(
        {"person": np.arange(SAMPLE_COUNT) // 2, "age": rng.normal(50, 10, SAMPLE_COUNT)}
    )
    sheet["case"] = sheet["person"] % 2
    sheet["Neu"] = (0.5 + 0.15 * sheet["case"] + rng.normal(0, 0.08, SAMPLE_COUNT)).clip(0.1, 0.9)
    return sheet.assign(person=sheet["person"].map("P{}".format)).rename(index="s{:03}".format)


def label_betas(values, sheet):
    return pd.DataFrame(values, columns=sheet.index).rename(index="cg{}".format)


def test_adjusted_difference_has_the_regression_t_statistic(sheet):
    groups = sheet["case"].to_numpy(np.int32)
    design = np.column_stack([np.ones(SAMPLE_COUNT), sheet["Neu"], sheet["age"], groups])
    adjustment = build_location_scale_design(groups, np.linalg.qr(design[:, :3])[0])
    values = np.random.default_rng(1).normal(size=(2000, SAMPLE_COUNT)) + 9 * design[:, 1]
    values[0, ::3] = np.nan
    adjusted, means = map(np.float64, jax.jit(adjust_values)(values, groups, adjustment))
    assert (np.isnan(adjusted) == np.isnan(values)).all()
    for site in (0, 1):
        observed = ~np.isnan(values[site])
        effect = np.linalg.lstsq(design[observed], values[site, observed])[0][-1]
        assert means[site, 1] - means[site, 0] == pytest.approx(effect, abs=1e-3)
    mean_difference = adjusted[1:, groups == 1].mean(1) - adjusted[1:, groups == 0].mean(1)
    effects = np.linalg.lstsq(design, values[1:].T)[0][-1]
    z_scores = effects / np.sqrt(np.linalg.inv(design.T @ design)[-1, -1])
    assert np.abs(mean_difference / np.sqrt(4 / SAMPLE_COUNT) - z_scores).mean() < 0.03
    assert adjusted[1:].std(1, ddof=1).mean() == pytest.approx(1, abs=0.015)


def test_fractions_remove_composition_and_keep_spread_and_shape(sheet, tmp_path):
    rng, case, neutrophils = (
        np.random.default_rng(2),
        sheet["case"].to_numpy(),
        sheet["Neu"].to_numpy(),
    )
    noise = rng.normal(0, 0.04, (128, SAMPLE_COUNT))
    noise[:16] *= 1 + 2 * case
    bimodal_noise = 0.12 * np.sign(noise[16:32]) + noise[32:48] / 2
    noise[16:32] = np.where(case, bimodal_noise, 3 * noise[16:32])
    noise[64:] *= np.exp(4 * (neutrophils - 0.6))
    betas = label_betas(0.5 + 0.6 * (neutrophils - 0.58) + noise, sheet)
    fractions = pd.DataFrame({"Neu": neutrophils, "Lym": 1 - neutrophils}, sheet.index)
    options = {"samples": sheet, "kernels": KERNELS}
    assert len(jaxtca.screen(betas, "case", hidden_factors=0, **options).hits()) > 120
    result = jaxtca.screen(betas, "case", covariates="age", fractions=fractions, **options)
    is_different = (result.table["prob_equal"] < 0.1).to_numpy()
    assert (
        is_different[:16].sum() >= 15
        and is_different[16:32].sum() >= 10
        and is_different[32:].sum() <= 1
    )
    adjusted = result.adjuster(betas[:3])
    np.testing.assert_allclose(
        adjusted.loc[:, case == 1].std(axis=1), result.table["sd_1"][:3], 1e-3
    )

    command = ["screen", f"{tmp_path}/betas.csv", "--groups=case", "--covariates=age"]
    betas.to_csv(tmp_path / "betas.csv")
    for name, table in (("samples", sheet), ("fractions", fractions), ("kernels", KERNELS.table)):
        table.to_csv(tmp_path / f"{name}.csv")
        command.append(f"--{name}={tmp_path}/{name}.csv")
    assert main([*command, f"--out={tmp_path}/out"]) == 0
    table = pd.read_parquet(tmp_path / "out/screen.parquet")
    np.testing.assert_allclose(table["prob_equal"], result.table["prob_equal"], atol=1e-3)
    assert "Adjusted for age, cell fractions" in (tmp_path / "out/report.html").read_text("utf-8")


def test_unequal_covariate_variances_do_not_inflate_the_design_effect():
    rng = np.random.default_rng(3)
    groups = np.arange(400, dtype=np.int32) % 2
    covariate = 3 * groups + rng.normal(size=400) * (0.3 + 1.2 * groups)
    adjustment = build_location_scale_design(
        groups, np.linalg.qr(np.column_stack([np.ones(400), covariate]))[0]
    )

    def compute_mean_effect(values):
        kernel = np.digitize(values, [-3, -2, -1, 0, 1, 2, 3])
        is_in_kernel = jax.nn.one_hot(kernel, 8, axis=1, dtype=bool)
        return float(compute_confounding_design_effect(is_in_kernel, adjustment).mean())

    noise = rng.normal(size=(1000, 400))
    assert compute_mean_effect(noise * (1 + 2 * groups)) == pytest.approx(
        compute_mean_effect(noise), abs=0.05
    )
    assert compute_mean_effect(noise + 0.5 * covariate) > 3


def test_covariate_collinear_with_the_groups_raises(sheet):
    betas = label_betas(np.random.default_rng(3).uniform(0.3, 0.7, (128, SAMPLE_COUNT)), sheet)
    with pytest.raises(InputError, match="person") as error:
        jaxtca.screen(betas, "case", samples=sheet, covariates="person", kernels=KERNELS)
    assert error.value.message.parameter_names == ("covariates", "clusters")


def test_duplicate_visits_give_the_evidence_of_one(sheet):
    rng = np.random.default_rng(4)
    values = rng.normal(0.5, 0.1, (128, SAMPLE_COUNT // 2)).repeat(2, 1) + rng.normal(
        0, 0.005, (128, SAMPLE_COUNT)
    )
    betas = label_betas(values.clip(0, 1), sheet)
    options = {"kernels": KERNELS, "prior_equal": 0.5}
    result = jaxtca.screen(betas, sheet["case"], permutation_check=True, **options)
    one_visit = jaxtca.screen(
        betas.mask(np.tile([False, True], (128, SAMPLE_COUNT // 2))),
        sheet["case"],
        clusters=None,
        **options,
    )
    independent = jaxtca.screen(betas, sheet["case"], clusters=None, **options)
    log_factors = [
        screen_result.table["log_bayes_factor"]
        for screen_result in (result, one_visit, independent)
    ]
    assert (
        (log_factors[0] - log_factors[1]).abs().mean()
        < 0.2
        < 1
        < (log_factors[2] - log_factors[1]).abs().mean()
    )
    np.testing.assert_allclose(result.table["design_effect"], 2, atol=0.02)
    # Permuting single samples would separate a person's visits, and bias the result towards H0.
    assert result.permuted.table["log_bayes_factor"].mean() == pytest.approx(
        log_factors[0].mean(), abs=0.5
    )
    assert "person or family" in repr(result)
