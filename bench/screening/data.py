"""Data for the screen: simulated from its model, or real cohorts with their default kernels."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from bench.data import read_cohort
from jaxtca import Kernels, fit_kernels

# The real cohorts, and the columns that hold their groups.
GROUP_COLUMNS = {"breast-tumours": "basal", "colon-tumours": "group", "blood-658": "disease"}

# Like those of a tumour cohort: neighbours overlap, and low methylation is the most common.
NINE_KERNELS = Kernels(np.linspace(0.06, 0.9, 9), 0.055, np.geomspace(2.5, 0.25, 9))


class SimulatedScreenData(NamedTuple):
    """`values` are sites × samples, and `weights` sites × groups × kernels."""

    values: np.ndarray
    groups: np.ndarray
    equal: np.ndarray
    weights: np.ndarray


def simulate_from_kernels(
    kernels: Kernels, group_sizes: list[int], equal: np.ndarray, rng: np.random.Generator
) -> SimulatedScreenData:
    """Simulate groups that share their weights at the sites where `equal` is true."""
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    weights = rng.dirichlet(kernels.alpha, (len(equal), len(group_sizes)))
    weights[equal] = weights[equal, :1]
    lower_quantile, upper_quantile = np.zeros(len(kernels)), np.ones(len(kernels))
    if kernels.bounded:
        lower_quantile, upper_quantile = (
            ndtr(-kernels.mean / kernels.sd),
            ndtr((1 - kernels.mean) / kernels.sd),
        )
    values = np.empty((len(equal), len(groups)), np.float32)
    for row, site_weights in zip(values, weights, strict=True):
        memberships = np.concatenate(
            [
                rng.choice(len(group_weights), size, p=group_weights)
                for group_weights, size in zip(site_weights, group_sizes, strict=True)
            ]
        )
        row[:] = kernels.mean[memberships] + kernels.sd[memberships] * ndtri(
            rng.uniform(lower_quantile[memberships], upper_quantile[memberships])
        )
    return SimulatedScreenData(values, groups, equal, weights)


class ScreenCohort(NamedTuple):
    """The arguments of one screen."""

    betas: pd.DataFrame
    groups: pd.Series
    kernels: Kernels


def build_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--kernel-cache", type=Path, metavar="DIRECTORY", help="reuse fitted kernels"
    )
    return parser


def load_or_fit_kernels(name: str, cache_directory: Path | None, run_fit) -> Kernels:
    """Return `run_fit()`, cached in `cache_directory` if that is given."""
    if cache_directory is None:
        return run_fit()
    path = cache_directory / f"{name}.kernels"
    if not path.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        run_fit().save(path)
    return Kernels.load(path)


def read_screen_cohort(name: str, cache_directory: Path | None) -> ScreenCohort:
    betas, _, samples = read_cohort(name)
    groups = samples.loc[betas.columns, GROUP_COLUMNS[name]]
    return ScreenCohort(
        betas, groups, load_or_fit_kernels(name, cache_directory, lambda: fit_kernels(betas))
    )
