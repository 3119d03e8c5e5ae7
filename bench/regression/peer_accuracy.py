"""ReFACTor, refitted fractions and the power of `regress` beside R TCA.

python -m bench.regression.peer_accuracy [refactor] [refit] [mixed] [power]
"""

import logging
import sys

import numpy as np
import pandas as pd
import scipy.stats
from scipy.linalg import subspace_angles

import jaxtca
from bench.data import read_cohort
from bench.peer import TCA_CALL, build_standard_inputs, run_r
from bench.regression.supplement_data import (
    COVARIATES,
    compute_fraction_errors,
    simulate_mixed_cohort,
    simulate_noisy_fractions,
    simulate_phenotype_cohort,
)
from bench.regression.supplement_experiments import TESTS

THRESHOLDS = 10.0 ** -np.arange(2, 9)
REFIT_CODE = 'keep("W", {}$W)'.format(
    TCA_CALL.format(", refit_W = TRUE, refit_W.features = rownames(X), refit_W.sparsity = nrow(X)")
)


def build_r_inputs(cohort) -> dict[str, pd.DataFrame]:
    tables = build_standard_inputs(cohort)
    return tables | {"C1": tables["C1"][["age"]]}


def compare_refactor() -> None:
    betas = read_cohort("blood-100")[0]
    code = """
        result <- refactor(X, 6, verbose = FALSE, log_file = NULL)
        keep("scores", result$scores)
        keep("sites", result$ranked_list)
    """
    r_result, components = run_r(code, X=betas), jaxtca.refactor(betas, 6)
    overlap_count = components.ranked_sites[:100].isin(r_result["sites"].iloc[:100, 0]).sum()
    angle = subspace_angles(components.to_numpy(), r_result["scores"].to_numpy()).max()
    print(
        f"blood-100: {overlap_count} of R's best 100 sites; "
        f"largest angle to its components {angle:.1e}"
    )


def compare_refit() -> None:
    print("types  input  R      jaxtca (correlation with the truth; 500 sites, 250 samples)")
    for k in (3, 6):
        cohort = jaxtca.simulate(500, 250, k, affected=0, seed=k)
        for correlation in (0.5, 0.7, 0.9):
            noisy = simulate_noisy_fractions(cohort.fractions, correlation, seed=k)
            r_result = run_r(REFIT_CODE, **build_r_inputs(cohort) | {"W": noisy})["W"]
            model = jaxtca.fit(
                cohort.betas, noisy, cohort.samples, refit_fractions=True, **COVARIATES
            )
            scores = (
                compute_fraction_errors(w, cohort.fractions)[0]
                for w in (noisy, r_result, model.fractions)
            )
            print(f"{k:<6}", *(f"{score:.3f} " for score in scores), flush=True)


def compare_mixed_refit() -> None:
    print("types  mixed  input  R      jaxtca (correlation with the truth; 300 sites, 100 samples)")
    for k in (3, 6):
        for mixing_proportion in (0.25, 0.5, 0.7):
            betas, noisy, truth = simulate_mixed_cohort(k, mixing_proportion, seed=k)
            r_result = run_r(REFIT_CODE, X=betas, W=noisy)["W"]
            refitted = jaxtca.fit(betas, noisy, refit_fractions=True).fractions
            scores = (compute_fraction_errors(w, truth)[0] for w in (noisy, r_result, refitted))
            print(
                f"{k:<6} {mixing_proportion:<6}", *(f"{score:.3f} " for score in scores), flush=True
            )


def compare_power() -> None:
    print("types scenario test  R  R by F  shrunk  ml")
    print("(proportion of 240 sites with p < 1e-4 / its mean over thresholds from 1e-2 to 1e-8)")
    for k in (3, 6):
        for scenario, test in TESTS.items():
            strengths = np.linspace(0.15, 0.6 if k == 3 else 0.9, 240)
            cohort, betas, y, effects = simulate_phenotype_cohort(k, scenario, strengths, seed=k)
            # R's results depend on the phenotype's unit. Of the powers of ten, 0.1 suits it best.
            code = f"""
                model <- {TCA_CALL.format("")}
                test <- function(rows, ...) tcareg(X[rows, ], tcasub(model, rownames(X)[rows],
                    log_file = NULL, verbose = FALSE), y, C3 = cbind(C1, C2, W[, -1]),
                    fast_mode = FALSE, verbose = FALSE, log_file = NULL, ...)$pvals
                p <- numeric(nrow(X))
                if ("{test}" != "marginal") p <- test(seq_len(nrow(X)), test = "{test}") else
                    for (h in seq_len(ncol(W))) {{
                        rows <- which(effects[, h] != 0)
                        p[rows] <- test(rows, test = "custom", alternative_model = colnames(W)[h])
                    }}
                keep("p", p)
            """
            tables = build_r_inputs(cohort) | {
                "X": betas,
                "y": y.to_frame() / 10,
                "effects": effects,
            }
            p_values = [run_r(code, **tables)["p"].to_numpy()]
            # R's ratio on the F scale, where its false-positive rate is ours.
            df, n = k if test == "joint" else 1, len(y)
            residual_df = n - k - tables["C1"].shape[1] - tables["C2"].shape[1] - df
            unexplained = np.exp(-scipy.stats.chi2.isf(p_values[0], df) / n)
            p_values.append(scipy.stats.beta.cdf(unexplained, residual_df / 2, df / 2))
            for method in ("shrunk", "ml"):
                model = jaxtca.fit(
                    betas, cohort.fractions, cohort.samples, method=method, **COVARIATES
                )
                p = jaxtca.regress(model, betas, y, test=test, hidden_factors=0).filter(regex="^p_")
                p_values.append(p.to_numpy()[effects != 0] if test == "marginal" else p.to_numpy())
            powers = (
                f"{(p < 1e-4).mean():.3f}/{(p.reshape(-1, 1) < THRESHOLDS).mean():.3f}"
                for p in p_values
            )
            print(k, scenario, test, *powers, flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    comparisons = {
        "refactor": compare_refactor,
        "refit": compare_refit,
        "mixed": compare_mixed_refit,
        "power": compare_power,
    }
    for name in sys.argv[1:] or comparisons:
        comparisons[name]()
