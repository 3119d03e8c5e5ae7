"""Plots of a screen and its kernels."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxtca.data.aliases import BetasLike
from jaxtca.data.lookup import find_sites
from jaxtca.data.scale import convert_to_betas
from jaxtca.errors import InputError
from jaxtca.io.matrix_reader import open_matrix
from jaxtca.messages import format_name_list
from jaxtca.plot.style import (
    BLUE,
    DARK_GRAY,
    RED,
    add_legend,
    escape_label,
    get_group_color,
    prepare_axes,
)
from jaxtca.screening.kernels import Kernels
from jaxtca.screening.result import ScreenResult


def kernels(kernels: Kernels, *, ax: Axes | None = None) -> Axes:
    """Plot each kernel's density.

    Args:
        kernels: The result of `fit_kernels`, or the `kernels` of a screen.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> ax = jaxtca.plot.kernels(jaxtca.Kernels(mean=[0.2, 0.8], sd=0.1, alpha=1))
    """
    ax = prepare_axes(ax, _get_value_label(kernels), "Density")
    grid = kernels.build_grid(1001)
    for index, density in enumerate(kernels.density(grid).T[np.argsort(kernels.mean)]):
        ax.plot(grid, density, color=get_group_color(index % 6), linewidth=1.3)
    ax.set_ylim(bottom=0)
    return ax


def kernel_choice(kernels: Kernels, *, ax: Axes | None = None) -> Axes:
    """Plot the held-out log-density against the number of kernels.

    The bars are two standard errors of the difference from the best number.

    Args:
        kernels: The result of `fit_kernels` without `n_kernels`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If the number of kernels was given instead of chosen.

    Example:
        >>> ax = jaxtca.plot.kernel_choice(jaxtca.fit_kernels(cohort.betas))  # doctest: +SKIP
    """
    if (curve := kernels.held_out) is None:
        raise InputError("kernels.held_out is None, because the number of kernels was given.")
    ax = prepare_axes(ax, "Number of kernels", "Held-out log-density", f"Chosen: {len(kernels)}")
    ax.errorbar(curve.index, curve["log_density"], 2 * curve["se"], fmt="o-", color=BLUE, ms=3.5)
    ax.axvline(len(kernels), color=RED, linestyle="--", linewidth=1)
    ax.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    return ax


def probabilities(result: ScreenResult, *, ax: Axes | None = None) -> Axes:
    """Plot a histogram of `prob_equal`, and that of the permutation check if there is one.

    Args:
        result: The result of `screen`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> kernels = jaxtca.Kernels(mean=np.linspace(0.05, 0.95, 7), sd=0.07, alpha=0.3)
        >>> result = jaxtca.screen(cohort.betas, cohort.samples["disease"], kernels=kernels)
        >>> ax = jaxtca.plot.probabilities(result)
    """
    ax = prepare_axes(ax, "Probability of no difference", "Sites")
    edges = np.linspace(0, 1, 26)

    def count_sites(screen: ScreenResult) -> np.ndarray:
        return np.histogram(screen.table["prob_equal"].dropna(), edges)[0]

    observed = ax.stairs(count_sites(result), edges, fill=True, color=BLUE, alpha=0.8)
    if result.permuted is not None:
        permuted = ax.stairs(count_sites(result.permuted), edges, color=DARK_GRAY, linewidth=1.5)
        add_legend(ax, [observed, permuted], ["true labels", "permuted"], loc="upper center")
    ax.yaxis.set_major_formatter("{x:,g}")
    return ax


def densities(result: ScreenResult, betas: BetasLike, site: str, *, ax: Axes | None = None) -> Axes:
    """Plot each group's histogram at one site, with its fitted density.

    Args:
        result: The result of `screen`.
        betas: The matrix that was screened.
        site: The site's ID.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If `betas` lacks the site or a screened sample, or the site has no values.

    Example:
        >>> kernels = jaxtca.Kernels(mean=np.linspace(0.05, 0.95, 7), sd=0.07, alpha=0.3)
        >>> result = jaxtca.screen(cohort.betas, cohort.samples["disease"], kernels=kernels)
        >>> ax = jaxtca.plot.densities(result, cohort.betas, cohort.betas.index[0])
    """
    return draw_densities(result, read_screened_values(result, betas, [site]).iloc[0], ax)


def read_screened_values(
    result: ScreenResult, betas: BetasLike, sites: Sequence[str]
) -> pd.DataFrame:
    """Read `sites` × the screen's samples, converted and adjusted as they were for the screen."""
    samples = result.groups.index
    matrix = open_matrix(betas, samples=samples)
    columns = matrix.samples.get_indexer(samples)
    if not matrix.labelled and len(matrix.samples) == len(samples):
        columns = np.arange(len(samples))
    if (columns < 0).any():
        absent_samples = format_name_list(samples[columns < 0])
        raise InputError(f"betas lacks the screen's samples {absent_samples}.")
    if (scale := result.provenance["options"]["scale"]) in ("m", "percent"):
        matrix = convert_to_betas(matrix, scale)
    values = matrix.read(find_sites(sites, matrix.sites, "the betas"))
    table = pd.DataFrame(values[:, columns], list(map(str, sites)), samples)
    return table if result.adjuster is None else result.adjuster(table)


def draw_densities(result: ScreenResult, values: pd.Series, ax: Axes | None) -> Axes:
    """Draw `densities` from one row of `read_screened_values`."""
    values = values[np.isfinite(values)]
    if values.empty:
        raise InputError(f"The site {values.name!r} has no values.")
    # Many sites span only a small part of the scale, so the axis covers just their range.
    margin = 0.15 * np.ptp(values) + result.kernels.sd.min()
    limits = (0, 1) if result.kernels.bounded else (-np.inf, np.inf)
    clipped = values.clip(*limits)
    lower, upper = np.clip([clipped.min() - margin, clipped.max() + margin], *limits)
    fitted = result.density(str(values.name), np.linspace(lower, upper, 301))
    ax = prepare_axes(ax, _get_value_label(result.kernels), "Density", escape_label(values.name))
    edges = np.linspace(fitted.index[0], fitted.index[-1], 31)
    lines = []
    for index, (group, density) in enumerate(fitted.items()):
        color = get_group_color(index)
        group_values = values[result.groups[values.index] == group].clip(edges[0], edges[-1])
        heights = np.histogram(group_values, edges)[0] / max(len(group_values), 1) / np.diff(edges)
        ax.stairs(heights, edges, fill=True, color=color, alpha=0.3)
        lines += ax.plot(fitted.index, density.to_numpy(), color=color, linewidth=1.5)
    add_legend(ax, lines, list(fitted.columns), loc="best")
    return ax


def _get_value_label(kernels: Kernels) -> str:
    return "Methylation" if kernels.bounded else "Value"
