"""The log-likelihood that `method="ml"` reaches, compared with R TCA's, at R's estimate of τ.

`python -m bench.tca.likelihood` compares them on a simulation and on real blood.
With `--fixtures` it rewrites the small case that the tests use.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import norm

import jaxtca
from bench import peer
from bench.data import read_cohort

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "tests" / "tca" / "fixtures"

_R_SCRIPT = f"""
fit <- {peer.TCA_CALL.format(", vars.mle = TRUE")}
keep("mu", fit$mus_hat); keep("sigma", fit$sigmas_hat); keep("tau", fit$tau_hat)
keep("gamma", fit$gammas_hat); keep("delta", fit$deltas_hat)
keep("version", as.character(packageVersion("TCA")))
"""


def compute_r_likelihood(X, W, C1, C2) -> pd.DataFrame:
    """Evaluate equation 17 at R TCA's estimates, by site. The arguments have R TCA's names."""
    r_fit = peer.run_r(_R_SCRIPT, X=X, W=W, C1=C1, C2=C2)
    w, tau = W.to_numpy(), r_fit["tau"].iloc[0, 0]
    interactions = (w[:, :, None] * C1.to_numpy()[:, None]).reshape(len(w), -1)
    coefficients = np.hstack([r_fit["mu"], r_fit["gamma"], r_fit["delta"]])
    mean = coefficients @ np.hstack([w, interactions, C2]).T
    std = np.sqrt(r_fit["sigma"].to_numpy() ** 2 @ (w**2).T + tau**2)
    columns = {
        "log_likelihood": norm.logpdf(X, mean, std).sum(1),
        "tau": tau,
        "tca_version": r_fit["version"].iloc[0, 0],
    }
    return pd.DataFrame(columns, X.index)


def compare_likelihoods(name, X, W, C1, C2) -> None:
    r_result = compute_r_likelihood(X, W, C1, C2)
    model = jaxtca.fit(
        X, W, cell_covariates=C1, global_covariates=C2, method="ml", tau=r_result["tau"].iloc[0]
    )
    gain = model.log_likelihood - r_result["log_likelihood"]
    print(
        f"{name}: within 0.01 of R or above it at {(gain >= -0.01).mean():.1%} of {len(X)} sites; "
        f"minimum gain {gain.min():.4f}, median {gain.median():.3f}"
    )


def write_fixtures() -> None:
    tables = peer.build_standard_inputs(jaxtca.simulate(100, 120, 4, seed=1))
    tables = {name: table.astype(float).round(4) for name, table in tables.items()}
    tables["W"] = tables["W"].div(tables["W"].sum(axis=1), axis=0)
    for name, table in (tables | {"r_ml": compute_r_likelihood(**tables)}).items():
        table.to_csv(FIXTURE_DIRECTORY / f"{name}.csv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixtures", action="store_true")
    if parser.parse_args().fixtures:
        return write_fixtures()
    compare_likelihoods("simulation", **peer.build_standard_inputs(jaxtca.simulate(500, seed=2)))
    X, W, sheet = read_cohort("blood-658")
    W = W.clip(lower=0).div(W.clip(lower=0).sum(axis=1), axis=0)
    C1 = sheet[["disease", "age"]]
    compare_likelihoods("blood-658", X, W, C1, sheet.drop(columns=C1.columns))


if __name__ == "__main__":
    main()
