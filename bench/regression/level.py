"""The false-positive rate of `regress` over the nominal rate, on real noise.

python -m bench.regression.level [tests] [phenotypes] [clusters]
"""

import logging
import sys
from collections.abc import Iterable
from functools import partial

import numpy as np
import pandas as pd

import jaxtca
from bench.confounders.studies import (
    CLUSTERED_PHENOTYPES,
    draw_clustered_phenotype,
    read_blood_chips,
    simulate_sibships,
    simulate_two_visits,
)
from bench.data import read_cohort

ALPHAS = 0.05, 1e-3
TESTS = "joint", "single_effect", "marginal", "marginal_conditional"


def draw_cases(
    rng: np.random.Generator, neutrophils: np.ndarray, case_count: int, log_odds_ratio: float = 0
) -> np.ndarray:
    """Draw cases whose odds depend on `neutrophils`, with `log_odds_ratio` for one sd."""
    risks = log_odds_ratio * neutrophils / neutrophils.std() + rng.gumbel(size=len(neutrophils))
    return risks >= np.sort(risks)[-case_count]


# Each draws a phenotype from a generator and the samples' neutrophil fractions.
SKEWED_PHENOTYPES = {
    **{f"{count} cases": partial(draw_cases, case_count=count) for count in (5, 10, 20, 50)},
    "10 cases with more neutrophils": partial(draw_cases, case_count=10, log_odds_ratio=1.5),
    "grades 0, 1, 2": lambda rng, x: rng.permutation(np.repeat([0, 1, 2], [len(x) - 18, 15, 3])),
    "log-normal, sd 2": lambda rng, x: rng.lognormal(0, 2, len(x)),
    "log-normal in neutrophils": lambda rng, x: rng.lognormal(x / x.std()),
    "zero but in 15": lambda rng, x: draw_cases(rng, x, 15) * rng.lognormal(size=len(x)),
}


def compute_rejection_ratios(
    model: jaxtca.Model, betas: pd.DataFrame, phenotypes: Iterable, alphas=ALPHAS, **options
) -> np.ndarray:
    """Return the rejection rate over the nominal one at each of `alphas`, pooling all p-values.

    `hidden_factors` defaults to 0, because each number of factors needs its own compilation.
    """
    betas = betas.copy()  # consolidates the columns, which makes each call faster
    options = {"hidden_factors": 0} | options
    tables = [jaxtca.regress(model, betas, y, **options) for y in phenotypes]
    p = pd.concat(tables).filter(regex="^p_").to_numpy()
    assert np.isfinite(p).all()
    return np.array([(p < alpha).mean() / alpha for alpha in alphas])


def print_ratios(name: str, *ratios: np.ndarray) -> None:
    cells = (" / ".join(f"{ratio:.2f}" for ratio in cell) for cell in ratios)
    print(f"{name:40}", *cells, sep="   ", flush=True)


def fit_blood(name: str = "blood-658") -> tuple[jaxtca.Model, pd.DataFrame]:
    betas, fractions, samples = read_cohort(name)
    sex = list(samples.filter(["sexF", "gender"]))
    return jaxtca.fit(betas, fractions, samples, global_covariates=sex), betas


def report_tests(rng: np.random.Generator) -> None:
    model, betas = fit_blood("blood-100")
    ages = [rng.permutation(model.samples.age) for _ in range(20)]
    print_ratios("blood-100, joint", compute_rejection_ratios(model, betas, ages))
    model, betas = fit_blood()
    ages = [rng.permutation(model.samples.age) for _ in range(100)]
    for test in TESTS:
        print_ratios(
            test,
            compute_rejection_ratios(
                model, betas, ages[: 25 if "marginal" in test else None], test=test
            ),
        )


def report_phenotypes(rng: np.random.Generator) -> None:
    """Use two-step estimates, which are faster and have the same p-values for these phenotypes."""
    print(f"At 0.05 / 0.001 / 0.0001: {', '.join(TESTS)}")
    model, betas = fit_blood()
    for name, draw_phenotype in SKEWED_PHENOTYPES.items():
        phenotypes = [draw_phenotype(rng, model.fractions.Nue.to_numpy()) for _ in range(40)]
        ratios = [
            compute_rejection_ratios(
                model,
                betas,
                phenotypes[: 6 if "marginal" in test else None],
                (*ALPHAS, 1e-4),
                test=test,
                two_step=True,
                clusters=None,
            )
            for test in TESTS
        ]
        print_ratios(name, *ratios)


def report_clusters(rng: np.random.Generator) -> None:
    print("The joint test: default, and two-step with clusters=None")

    def compare_methods(
        name: str, model: jaxtca.Model, betas: pd.DataFrame, phenotypes: list
    ) -> None:
        independent_ratios = compute_rejection_ratios(
            model, betas, phenotypes, two_step=True, clusters=None
        )
        print_ratios(name, compute_rejection_ratios(model, betas, phenotypes), independent_ratios)

    chips = read_blood_chips()
    compare_methods(
        "by chip",
        *fit_blood(),
        [draw_clustered_phenotype("between", chips, rng) for _ in range(60)],
    )
    for simulate_study in (simulate_two_visits, simulate_sibships):
        betas, fractions, samples, _ = simulate_study(0, copies=20)
        model = jaxtca.fit(
            betas, fractions, samples[["age", "sexF"]], global_covariates="age + sexF"
        )
        for kind in CLUSTERED_PHENOTYPES:
            phenotypes = [draw_clustered_phenotype(kind, samples["person"], rng) for _ in range(3)]
            compare_methods(f"{simulate_study.__name__}, {kind}", model, betas, phenotypes)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    reports = {"tests": report_tests, "phenotypes": report_phenotypes, "clusters": report_clusters}
    for name in sys.argv[1:] or reports:
        reports[name](np.random.default_rng(0))
