"""The error of the tensor, compared with that of the bulk value, maximum likelihood and R TCA.

    python -m bench.tca.tensor_accuracy [--draws 10] [--first-seed 100] [--peers] [SET ...]

Errors are averaged over the draws. `--peers` adds `method="ml"` and R TCA, which take minutes.
"""

import argparse
import logging
from functools import partial
from typing import NamedTuple

import numpy as np

import jaxtca
from bench import peer
from bench.tca import mixtures as generators

_R_SCRIPT = f"""
z <- tensor(X, {peer.TCA_CALL.format("")}, verbose = FALSE, log_file = NULL)
keep("z", do.call(cbind, z))
"""
# The estimator was developed on the seeds below 10.
FIRST_SEED = 100
# Each generator takes a seed. The first two read files, and so have only one draw.
DATASETS = {
    "mix-100": lambda seed: generators.read_blood_mixtures("mix-100"),
    "mix-500": lambda seed: generators.read_blood_mixtures("mix-500"),
    "mix-100-covariates": generators.add_null_covariates,
    "two-sorted-types": generators.mix_two_sorted_types,
    "colon-30": partial(generators.mix_colon_tissues, 30),
    "colon-200": partial(generators.mix_colon_tissues, 200),
    "colon-pairs": generators.mix_colon_pairs,
    "independent": generators.simulate_independent_types,
    "correlated": generators.simulate_correlated_types,
    "correlated-by-type": partial(
        generators.simulate_correlated_types, type_specific_loadings=True
    ),
    "correlated-6-types": partial(generators.simulate_correlated_types, cell_type_count=6),
    "correlated-0.7": partial(generators.simulate_correlated_types, correlation=0.7),
    "correlated-0.7-no-factor": partial(
        generators.simulate_correlated_types, correlation=0.7, factor_proportion=0
    ),
}


class TensorAccuracy(NamedTuple):
    """`correlation` is across samples, averaged over sites and cell types."""

    rmse: float
    correlation: float
    rmse_by_type: np.ndarray


def score_tensor(estimate, truth) -> TensorAccuracy:
    a, b = (tensor - tensor.mean(1, keepdims=True) for tensor in (estimate, truth))
    correlation = (a * b).sum(1) / np.sqrt((a**2).sum(1) * (b**2).sum(1) + 1e-30)
    squared_errors = (estimate - truth) ** 2
    return TensorAccuracy(
        np.sqrt(squared_errors.mean()), correlation.mean(), np.sqrt(squared_errors.mean((0, 1)))
    )


def get_bulk_tensor(mixtures):
    """Use the bulk value as the estimate for every cell type."""
    return mixtures.betas.to_numpy()[:, :, None]


def estimate_tensor(mixtures, method="shrunk"):
    model = jaxtca.fit(
        mixtures.betas, mixtures.fractions, cell_covariates=mixtures.cell_covariates, method=method
    )
    return jaxtca.tensor(model, mixtures.betas).to_numpy()


def estimate_tensor_in_r(mixtures):
    inputs = {"X": mixtures.betas, "W": mixtures.fractions, "C1": mixtures.cell_covariates}
    z = peer.run_r(_R_SCRIPT, **inputs)["z"].to_numpy()
    return z.reshape(len(z), mixtures.fractions.shape[1], -1).transpose(0, 2, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", metavar="SET", help=", ".join(DATASETS))
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--peers", action="store_true")
    arguments = parser.parse_args()
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    estimators = {"bulk": get_bulk_tensor}
    if arguments.peers:
        estimators |= {"R TCA": estimate_tensor_in_r, "ml": partial(estimate_tensor, method="ml")}
    estimators["shrunk"] = estimate_tensor
    for name in arguments.datasets or DATASETS:
        draw_count = 1 if name in ("mix-100", "mix-500") else arguments.draws
        seeds = range(arguments.first_seed, arguments.first_seed + draw_count)
        scores = {method: [] for method in estimators}
        for mixtures in map(DATASETS[name], seeds):
            for method, estimator in estimators.items():
                accuracy = score_tensor(estimator(mixtures), mixtures.true_tensor)
                scores[method].append((accuracy.rmse, accuracy.correlation))
        means = {method: np.mean(draws, axis=0) for method, draws in scores.items()}
        columns = ("{} {:.5f} ({:.3f})".format(method, *mean) for method, mean in means.items())
        print(f"{name:25}", *columns, sep="  ", flush=True)


if __name__ == "__main__":
    main()
