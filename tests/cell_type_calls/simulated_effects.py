"""Simulated estimates of effects in cell types, and their calls."""

import numpy as np
import pandas as pd
from scipy import linalg, stats

from jaxtca.association.effects import CellTypeEffects
from jaxtca.cell_type_calls.calls import call_cell_types
from jaxtca.engine import Engine
from jaxtca.stats.fdr import compute_q_values

BLOOD_CONCENTRATION = np.array([12.0, 2.4, 1.8, 1.6, 1.2, 1.0])


def simulate_effects(
    shapes,
    concentration=BLOOD_CONCENTRATION,
    column_count=1,
    site_count=2000,
    z_range=(3, 7),
    fraction_error=0.0,
    error_correlation=0.0,
    seed=0,
):
    """Simulate least-squares estimates from 200 samples, with `shapes` at the first sites.

    The errors of each five consecutive sites have the correlation `error_correlation`.

    Returns the estimates, the mask of hits, and the true effects by site, cell type and column.
    """
    rng = np.random.default_rng(seed)
    fractions = rng.dirichlet(concentration, 200)
    y = rng.normal(size=(200, column_count))
    measured = (fractions + rng.normal(0, fraction_error, fractions.shape)).clip(0)
    measured /= measured.sum(axis=1, keepdims=True)
    true_design = (fractions[:, :, None] * y[:, None]).reshape(200, -1)
    design = (measured[:, :, None] * y[:, None]).reshape(200, -1)
    truth = np.zeros((site_count, fractions.shape[1], column_count))
    sizes = rng.normal(size=(len(shapes), 1, column_count))
    truth[: len(shapes)] = np.array(shapes)[:, :, None] * sizes
    signal = truth.reshape(site_count, -1) @ true_design.T
    norms = np.linalg.norm(signal, axis=1)[:, None].clip(1e-9)
    scales = rng.uniform(*z_range, (site_count, 1)) / norms
    errors = np.sqrt(1 - error_correlation) * rng.normal(size=signal.shape)
    errors += np.sqrt(error_correlation) * rng.normal(size=signal.shape)[np.arange(site_count) // 5]
    values = scales * signal + errors
    covariance = np.linalg.inv(design.T @ design)
    estimates = (values @ design @ covariance).reshape(truth.shape)
    packed = np.tile(covariance[np.triu_indices(len(covariance))], (site_count, 1))
    bulk_p = stats.chi2.sf(((values @ linalg.orth(y)) ** 2).sum(axis=1), column_count)
    is_hit = compute_q_values(bulk_p) <= 0.05
    return CellTypeEffects(estimates, packed), is_hit, scales[:, :, None] * truth


def run_calls(effects, is_hit, **options):
    cell_types = list("ABCDEFGHIJKLMNOPQRS")[: effects.estimate.shape[1]]
    levels = list("xyz")[: effects.estimate.shape[2]]
    calls = call_cell_types(
        effects, is_hit, cell_types, levels=levels, fdr=0.05, engine=Engine(), **options
    )
    return pd.DataFrame(calls.columns), calls


def count_calls(table, truth):
    """Return the numbers of right and of false calls."""
    is_called = table.filter(like="called_").to_numpy()
    has_effect = truth.any(axis=2)
    return (is_called & has_effect).sum(), (is_called & ~has_effect).sum()
