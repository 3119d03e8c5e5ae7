"""The p-values of `regress` for a phenotype with few cases or a long tail."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.special

import jaxtca
from jaxtca.engine import Engine
from jaxtca.regression.hypotheses import build_hypotheses
from jaxtca.regression.passes import RegressPassRunner
from jaxtca.regression.phenotype_distribution import (
    fit_binary_distribution,
    fit_numeric_distribution,
    requires_saddlepoint,
)

OPTIONS = {"test": "marginal_conditional", "two_step": True, "clusters": None, "hidden_factors": 0}


def compute_dense_ratio(tensor, basis, distribution, dropped_type):
    """Compute the penalised likelihood ratio for one cell type with SciPy, in float64."""
    n, k = tensor.shape
    ridge = k / n
    adjusted = tensor - basis @ np.linalg.lstsq(basis, tensor)[0]

    def minimize_loss(columns):
        design = np.column_stack([np.linalg.qr(columns)[0], np.full(n, n**-0.5)])

        def compute_loss(theta):
            exponents = distribution["deviations"] * (design @ theta[:-1])
            exponents += distribution["square_deviations"] * theta[-1] / np.sqrt(n)
            exponents += distribution["log_probabilities"]
            return scipy.special.logsumexp(exponents, axis=0).sum() + ridge * theta @ theta / 2

        return scipy.optimize.minimize(compute_loss, np.zeros(design.shape[1] + 1)).fun

    null_loss = minimize_loss(np.delete(adjusted, dropped_type, axis=1))
    return 2 * (1 + ridge) * (null_loss - minimize_loss(adjusted))


@pytest.mark.parametrize("is_binary", [True, False])
def test_statistic_matches_scipy(study, is_binary):
    model, betas = study.model, study.betas.copy()
    betas.iloc[255, ::7] = np.nan
    dataset, indexer = model.open_dataset(betas, jaxtca.diagnostics.Diagnostics(), None)
    basis = dataset.design.build_basis()
    phenotype = (study.y > 1.6).to_numpy() if is_binary else np.exp(study.y.to_numpy())
    y = basis.compute_residuals(phenotype * 1.0)
    if is_binary:
        distribution = fit_binary_distribution(phenotype, basis.vectors, 3)
    else:
        distribution = fit_numeric_distribution(y, basis.vectors, 3)
    hypotheses = build_hypotheses("marginal_conditional", model.cohort.cell_types, None, None)
    sample_arrays, parameters = model.build_arrays(dataset.design, indexer.cohort_rows)
    runner = RegressPassRunner(
        engine=Engine(),
        matrix=dataset.matrix,
        rows=indexer.matrix_rows,
        samples=sample_arrays,
        parameters=parameters,
        hypotheses=hypotheses,
        basis=basis.vectors,
        factors=basis.vectors[:, :0],
        bounded=True,
        needs_leverages=False,
    )
    sites = np.array([0, 230, 255])
    actual = hypotheses.subtract_null_fits(runner.run_saddlepoint(y, distribution, sites))

    tensor = jaxtca.tensor(model, betas, clip=False).transpose("site", "sample", "cell_type")
    for site, ratios in zip(sites, actual, strict=True):
        observed = betas.iloc[site].notna().to_numpy()
        names = "deviations", "square_deviations", "log_probabilities"
        subset = {name: getattr(distribution, name)[:, observed] for name in names}
        columns = tensor[site].to_numpy().astype(float)[observed]
        expected = [
            compute_dense_ratio(columns, basis.vectors[observed], subset, h) for h in range(3)
        ]
        np.testing.assert_allclose(ratios, expected, atol=0.03, rtol=0.005)


def test_outlier_in_one_case_is_not_a_hit(study):
    """A random sample is a case with probability 0.04, so that is all the evidence there is."""
    betas = study.betas.copy()
    betas.iloc[:20, 0] = 1.0 * (betas.iloc[:20, 0] < 0.5)
    is_case = np.arange(200) % 25 == 0
    table = jaxtca.regress(study.fit(betas=betas), betas, is_case, **OPTIONS | {"test": "joint"})
    assert table.statistic_joint[:20].median() > 20
    assert table.p_joint[:20].min() > 1e-3


def test_standard_errors_agree_with_corrected_p_values(study):
    table = jaxtca.regress(study.model, study.betas, study.y > 1.6, **OPTIONS)
    z = (table.effect_Neu / table.se_Neu).abs()[table.p_Neu < 0.05]
    assert len(z) > 10
    np.testing.assert_allclose(z, -scipy.special.ndtri(table.p_Neu[z.index] / 2), rtol=0.06)


def test_effect_in_few_cases_is_found_and_not_assigned_to_other_types(study):
    """The cases' large residuals increase the variance of the other cell types' scores."""
    neutrophils = study.cohort.fractions.Neu.to_numpy()
    sigma = study.cohort.sigma.Neu.to_numpy()[:200]
    rng = np.random.default_rng(0)
    is_case = rng.permutation(200) < 12
    betas = study.betas.copy()
    direction = np.sign(0.5 - betas[:200].mean(axis=1).to_numpy())
    shifts = np.outer(3 * sigma * direction, neutrophils * is_case)
    betas[:200] = (betas[:200] + shifts.astype(np.float32)).clip(0, 1)
    by_type = jaxtca.regress(study.model, betas, is_case, **OPTIONS)[:200]
    joint = jaxtca.regress(study.model, betas, is_case, **OPTIONS | {"test": "joint"})[:200]
    assert (joint.p_joint < 1e-6).mean() > 0.75
    assert (by_type[["p_CD4T", "p_CD8T"]] < 0.01).mean(axis=None) < 0.02


@pytest.mark.parametrize(
    ("draw_phenotype", "expected"),
    [
        (lambda rng, x: rng.normal(size=len(x)), False),
        (lambda rng, x: rng.uniform(size=len(x)), False),
        (lambda rng, x: rng.logistic(size=len(x)) < x, False),
        (lambda rng, x: rng.uniform(size=len(x)) < 0.1, True),
        (lambda rng, x: rng.choice([-1, 0, 1], len(x), p=[0.02, 0.96, 0.02]), True),
        (lambda rng, x: rng.uniform(-1, 1, len(x)) * np.exp(x / 5), True),
    ],
)
def test_saddlepoint_is_used_only_where_the_f_test_is_invalid(draw_phenotype, expected):
    rng = np.random.default_rng(0)
    x = rng.normal(size=500)
    basis = np.linalg.qr(np.column_stack([np.ones(500), x]))[0]
    y = pd.Series(draw_phenotype(rng, x), dtype=float)
    residuals = y.to_numpy() - basis @ (basis.T @ y.to_numpy())
    assert requires_saddlepoint(residuals, basis, y.nunique() == 2) == expected
