"""Fitted cohorts, null phenotypes and added effects, for measuring the tests of `associate`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

import jaxtca
from bench.data import DATA_DIRECTORY, read_cohort

PHENOTYPE_KINDS = ("balanced", "unbalanced", "continuous", "skewed", "confounded")
EFFECT_PATTERNS = ("common type", "rare type", "all types", "opposite")
# In least-squares standard errors: for the test of one cell type, and for the joint test.
EFFECT_SIZES = {"weak": (2.5, 3.5), "strong": (4.5, 5.5)}


@dataclass(frozen=True)
class FittedCohort:
    """Betas and their model, with age and sex as global covariates where they are recorded."""

    betas: pd.DataFrame
    model: jaxtca.Model

    def build_design(self, y: pd.Series) -> np.ndarray:
        """Build the least-squares design. The last columns are the effects of `y` by cell type."""
        fractions = self.model.fractions.to_numpy()
        return np.hstack([fractions, self.model.design.global_, fractions * y.to_numpy()[:, None]])


class LeastSquaresTests(NamedTuple):
    """The results of `fit_least_squares`.

    Attributes:
        p_values: Sites × tests: one for each cell type, then the joint test.
        residual_std: By site.
        precision: The inverse covariance of the effects, for a residual sd of 1.
    """

    p_values: np.ndarray
    residual_std: np.ndarray
    precision: np.ndarray


def fit_cohort(
    name: str, sample_count: int | None = None, site_count: int | None = None
) -> FittedCohort:
    """Fit a real cohort, or "simulated": three cell types whose σ differ by up to tenfold."""
    rng = np.random.default_rng(0)
    if name == "simulated":
        fractions = pd.DataFrame(rng.dirichlet([2, 1, 1], sample_count))
        sheet = None
        type_variances = np.exp(rng.uniform(np.log(1e-4), np.log(1e-2), (site_count, 3)))
        variances = type_variances @ (fractions**2).T
        betas = 0.5 + np.sqrt(variances + 0.005**2) * rng.normal(size=variances.shape)
    else:
        betas, fractions, sheet = read_cohort(name)
        betas = betas.iloc[:site_count, np.sort(rng.permutation(betas.shape[1])[:sample_count])]
        if name == "blood-markers":
            path = DATA_DIRECTORY / name / "expected-robust.csv"
            fractions = pd.read_csv(path, index_col=0).iloc[:, :6]
        if fractions is None:  # the tumour cohorts have none; random fractions are the worst case
            fractions = pd.DataFrame(rng.dirichlet([6, 2, 1], betas.shape[1]), betas.columns)
    covariates = []
    if sheet is not None:
        covariates = list(sheet.filter(["age", "sexF", "gender"]).dropna(axis=1))
    return FittedCohort(betas, jaxtca.fit(betas, fractions, sheet, global_covariates=covariates))


def draw_null_phenotype(kind: str, model: jaxtca.Model, rng: np.random.Generator) -> pd.Series:
    """Draw a phenotype without effects. An unbalanced one has 10–25% cases, and at least 10."""
    fractions = model.fractions
    n = len(fractions)
    ranks = rng.permutation(n)
    noise = rng.normal(size=n)
    covariates = stats.zscore(np.hstack([fractions, model.design.global_]))
    risk = stats.zscore(covariates @ rng.normal(size=covariates.shape[1])) + 2 * noise
    values = {
        "balanced": ranks < n / 2,
        "unbalanced": ranks < max((0.1 + 0.15 * stats.norm.cdf(noise[0])) * n, 10),
        "continuous": noise,
        "skewed": np.exp(noise),
        "confounded": risk > np.median(risk),
    }[kind]
    return pd.Series(values, fractions.index, float, name="y")


def fit_least_squares(betas: np.ndarray, design: np.ndarray, type_count: int) -> LeastSquaresTests:
    """Fit CellDMC's model, and test the last `type_count` columns of `design`."""
    coefficients, residual_squares = np.linalg.lstsq(design, betas.T)[:2]
    df = len(design) - design.shape[1]
    covariance = np.linalg.inv(design.T @ design)[-type_count:, -type_count:]
    precision = np.linalg.inv(covariance)
    residual_std = np.sqrt(residual_squares / df)
    scaled = (coefficients[-type_count:] / residual_std).T
    by_type = stats.f.sf(scaled**2 / np.diag(covariance), 1, df)
    joint = stats.f.sf((scaled @ precision * scaled).sum(1) / type_count, type_count, df)
    return LeastSquaresTests(np.column_stack([by_type, joint]), residual_std, precision)


def build_effect_cases(
    fractions: pd.DataFrame, precision: np.ndarray
) -> dict[str, tuple[np.ndarray, int]]:
    """Build each case's effects for a residual sd of 1, and the index of the test for them."""
    type_count = fractions.shape[1]
    means = fractions.mean().to_numpy()
    order = np.argsort(-means)
    common, second, rare = order[0], order[1], order[means[order] > 0.02][-1]
    singles = np.eye(type_count)
    opposite = singles[common] - singles[second]
    directions = singles[common], singles[rare], np.ones(type_count), opposite
    test_indices = common, rare, type_count, type_count
    standard_errors = np.sqrt(np.diag(np.linalg.inv(precision)))
    cases = {}
    for pattern, direction, index in zip(EFFECT_PATTERNS, directions, test_indices, strict=True):
        is_joint = index == type_count
        se = 1 / np.sqrt(direction @ precision @ direction) if is_joint else standard_errors[index]
        for strength, sizes in EFFECT_SIZES.items():
            cases[f"{pattern}, {strength}"] = direction * se * sizes[int(is_joint)], index
    return cases


def get_type_columns(table: pd.DataFrame, quantity: str, model: jaxtca.Model) -> np.ndarray:
    """Return "effect", "se" or "p" for each cell type. For "p", the joint test is appended."""
    terms = [*model.fractions.columns, *(["joint"] if quantity == "p" else [])]
    return table[[f"{quantity}_{term}" for term in terms]].to_numpy()
