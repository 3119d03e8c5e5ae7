"""The estimates of the correlation between two cell types and of τ, against their true values.

python -m bench.tca.variance_parameters [--draws 10]
"""

import argparse
import logging

import numpy as np

import jaxtca
from bench.tca.mixtures import NOISE_STD, simulate_correlated_types
from bench.tca.tensor_accuracy import FIRST_SEED


def estimate_correlation_and_tau(seed, sample_count, correlation):
    """Return the median site's correlation, and τ as a multiple of its true value."""
    mixtures = simulate_correlated_types(
        seed, sample_count=sample_count, correlation=correlation, factor_proportion=0
    )
    model = jaxtca.fit(mixtures.betas, mixtures.fractions)
    return (model.covariance / model.sigma.prod(axis=1)).median(), model.tau / NOISE_STD


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=10)
    seeds = range(FIRST_SEED, FIRST_SEED + parser.parse_args().draws)
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    for sample_count in (200, 30):
        for correlation in (0, 0.4, 0.7):
            estimates, tau_ratios = np.transpose(
                [estimate_correlation_and_tau(seed, sample_count, correlation) for seed in seeds]
            )
            print(
                f"{sample_count:3} samples, correlation {correlation:.1f}: {estimates.mean():.2f} "
                f"({estimates.min():.2f} to {estimates.max():.2f}), τ × {tau_ratios.mean():.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
