"""Conversion of the sampler's estimates to labelled tables."""

from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import expit

from jaxtca.data.result_metadata import label_statuses
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.messages import Parameter
from jaxtca.screening.adaptive_sampling import (
    AdaptiveSampler,
    ScreenEstimates,
    compute_probability_error,
)
from jaxtca.screening.block import SiteRandomStreams
from jaxtca.screening.kernels import Kernels
from jaxtca.screening.prior import compute_bayesian_q_values
from jaxtca.screening.spatial import SpatialPrior
from jaxtca.stats.fdr import DEFAULT_FDR

if TYPE_CHECKING:
    import xarray as xr

# Sites per chunk when computing distances. It affects only the memory use.
_CHUNK_SITE_COUNT = 4096
# Densities are compared on intervals of a quarter of each kernel's sd, out to four sd.
_STANDARD_BREAKPOINTS = np.linspace(-4, 4, 33)
# NUTS keeps 512 draws of every weight, so this many weights take 1 GB.
_MAX_NUTS_WEIGHTS = 500_000


def build_site_table(
    estimates: ScreenEstimates, sites: pd.Index, diagnostics: Diagnostics
) -> pd.DataFrame:
    """Build the table of probabilities and Bayes factors, with NaN at unusable sites."""
    rows, posterior = estimates.usable_rows, estimates.posterior
    standard_error = estimates.bayes_factors.standard_error[rows]
    prob_equal = expit(posterior.log_odds)
    log_odds_error = posterior.propagate_errors(standard_error)
    columns = {
        "prob_equal": prob_equal,
        "log_bayes_factor": estimates.bayes_factors.log_bayes_factor[rows],
        "mcse": compute_probability_error(posterior.log_odds, log_odds_error),
        "mcse_log_bayes_factor": standard_error,
        "q_value": compute_bayesian_q_values(prob_equal),
    }
    table = pd.DataFrame(columns, rows).reindex(range(len(sites))).set_axis(sites)
    table["n"] = estimates.descriptives.observed_count
    table["sweeps"] = estimates.sweep_counts
    table["status"] = label_statuses(np.asarray(estimates.descriptives.status), sites, diagnostics)
    table["prior_driven"] = (table["q_value"] <= DEFAULT_FDR) & (table["log_bayes_factor"] > 0)
    return table


def compute_mean_weights(estimates: ScreenEstimates, prob_equal: pd.Series) -> np.ndarray:
    """Average the weights over H0 and H1, giving sites × groups × kernels."""
    weights = estimates.bayes_factors.weights
    null_probability = prob_equal.to_numpy(weights.dtype)[:, None, None]
    return null_probability * weights[:, :1] + (1 - null_probability) * weights[:, 1:]


def build_group_columns(
    estimates: ScreenEstimates, weights: np.ndarray, kernels: Kernels, groups: pd.Index
) -> dict[str, np.ndarray]:
    """Build the columns of each group's mean and sd, and of the distance between densities."""
    columns = {}
    for index, group in enumerate(groups):
        columns[f"mean_{group}"] = np.asarray(estimates.descriptives.mean[:, index], float)
        columns[f"sd_{group}"] = np.asarray(estimates.descriptives.sd[:, index], float)
    return columns | {"distance": compute_total_variation(weights, kernels)}


def compute_total_variation(weights: np.ndarray, kernels: Kernels) -> np.ndarray:
    """Compute ½ ∫ |f − g| between the groups' mixtures: the maximum over pairs of groups."""
    breakpoints = np.unique(kernels.mean + kernels.sd * _STANDARD_BREAKPOINTS[:, None])
    cdf = kernels.compute_cdf([-np.inf, *breakpoints, np.inf])
    masses = np.diff(cdf, axis=0).T.astype(weights.dtype)
    distance = np.zeros(len(weights))
    for start in range(0, len(weights), _CHUNK_SITE_COUNT):
        chunk = slice(start, start + _CHUNK_SITE_COUNT)
        for first, second in combinations(range(weights.shape[1]), 2):
            differences = (weights[chunk, first] - weights[chunk, second]) @ masses
            distance[chunk] = np.maximum(distance[chunk], np.abs(differences).sum(1) / 2)
    return distance


def build_gene_table(estimates: ScreenEstimates, site_genes: pd.Series) -> pd.DataFrame:
    """Build the table of each gene's P0 and number of usable sites."""
    genes = site_genes.cat.categories.rename("gene")
    gene_codes = site_genes.cat.codes.to_numpy()[estimates.usable_rows]
    site_counts = np.bincount(gene_codes, minlength=len(genes))
    columns = {"prior_equal": estimates.posterior.stratum_means, "n_sites": site_counts}
    return pd.DataFrame(columns, genes)


def build_run_table(
    table: pd.DataFrame, usable_rows: np.ndarray, prior: SpatialPrior
) -> pd.DataFrame:
    """List the runs of two or more consecutive hits, each within `reach` of the previous one."""
    assert prior.markov is not None
    order, distances_bp = prior.sort_sites(usable_rows)
    sorted_table = table.iloc[usable_rows[order]].rename_axis("site").reset_index()
    is_hit = (sorted_table["q_value"] <= DEFAULT_FDR).to_numpy()
    continues_run = np.roll(is_hit, 1) & (distances_bp <= prior.markov.reach)
    runs = (
        sorted_table[is_hit]
        .groupby(np.cumsum(~continues_run)[is_hit])
        .agg(
            chromosome=("chromosome", "first"),
            start=("position", "first"),
            end=("position", "last"),
            n_sites=("site", "size"),
            first_site=("site", "first"),
            last_site=("site", "last"),
            prob_equal=("prob_equal", "mean"),
            distance=("distance", "mean"),
        )
    )
    return runs[runs["n_sites"] > 1].reset_index(drop=True).rename_axis("run")


def validate_nuts_size(site_count: int, group_count: int, kernel_count: int) -> None:
    """Raise `InputError` if the NUTS draws would take more than 1 GB."""
    max_site_count = _MAX_NUTS_WEIGHTS // ((1 + group_count) * kernel_count)
    if site_count > max_site_count:
        raise InputError(
            Parameter("method", "nuts"),
            f" keeps its draws in memory, so it accepts at most {max_site_count:,} sites, not "
            f"{site_count:,}. Screen with the default method first, then pass only the hits, with "
            "that result's ",
            Parameter("kernels"),
            " and ",
            Parameter("prior_equal"),
            ".",
        )


def draw_posterior_dataset(
    estimates: ScreenEstimates, sampler: AdaptiveSampler, groups: pd.Index
) -> "xr.Dataset":
    """Draw each hypothesis from its posterior probability, and the weights under it by NUTS."""
    import xarray as xr

    from jaxtca.screening.nuts import NutsSiteInputs, sample_nuts_block

    rows = estimates.usable_rows
    keys = sampler.site_keys[rows]
    streams = SiteRandomStreams(keys, np.zeros(len(keys), np.int32))
    draws = sampler.engine.map(
        sample_nuts_block,
        sampler.matrix,
        sampler.inputs,
        NutsSiteInputs(streams, estimates.bayes_factors.weights[rows]),
        rows=rows,
        bytes_per_site=sampler.bytes_per_site,
        label="Drawing by NUTS",
        full_optimization=True,
    )
    draw_shape = draws.diverging.shape[1:]
    uniforms = np.array([np.random.default_rng(key).random(draw_shape) for key in keys])
    equal = uniforms < expit(estimates.posterior.log_odds)[:, None, None]
    weights = np.where(equal[..., None, None], draws.weights[..., :1, :], draws.weights[..., 1:, :])
    dims = "site", "chain", "draw", "group", "kernel"
    variables = {
        "equal": (dims[:3], equal.astype(np.int8)),
        "weights": (dims, weights),
        "diverging": (dims[:3], draws.diverging),
    }
    coords = {dim: np.arange(size) for dim, size in zip(dims, weights.shape, strict=True)}
    coords["site"] = sampler.matrix.sites[rows].to_numpy()
    coords["group"] = groups.to_numpy()
    return xr.Dataset(variables, coords).transpose("chain", "draw", ...)
