"""Plots of the results at all sites: QQ, Manhattan and volcano plots."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.special import betaincinv

from jaxtca.errors import InputError
from jaxtca.io.chromosomes import get_chromosome_sort_key, normalize_chromosome
from jaxtca.messages import format_name_list
from jaxtca.plot.result_columns import has_positions, infer_levels, list_effects
from jaxtca.plot.style import (
    BLUE,
    DARK_GRAY,
    LIGHT_GRAY,
    RED,
    draw_thinned_points,
    escape_label,
    prepare_axes,
)
from jaxtca.screening.result import ScreenResult
from jaxtca.stats.genomic_inflation import compute_genomic_inflation

# Highlights the sites of a table that has no hits or calls of its own.
_DEFAULT_FDR = 0.05
# The conventional threshold for a family-wise error rate of 5% over an EPIC array.
_ARRAY_WIDE_P_THRESHOLD = 9e-8
_LOG_P_LABEL = "−log₁₀ p"
_TEST_TITLES = {
    "any": "Any effect",
    "bulk": "Bulk",
    "differ": "Types differ",
    "joint": "Joint test",
}
_MAX_LABELS = 10
_MAX_LABEL_CANDIDATES = 100
_LABEL_SIZE_INCHES = np.array([[0.85, 0.16]])


class _SiteSignificance(NamedTuple):
    """The vertical axis of a Manhattan or volcano plot.

    Attributes:
        table: The results by site.
        scores: Each site's −log₁₀ p, or its log₁₀ Bayes factor.
        is_significant: Whether each site is a hit, or has a call.
    """

    table: pd.DataFrame
    scores: np.ndarray
    is_significant: np.ndarray
    axis_label: str
    title: str


def qq(table: pd.DataFrame, test: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot a test's p-values against uniform quantiles, with the pointwise 95% band.

    λ is the inflation factor that the table records or, if it has none, that of a χ² statistic with
    one degree of freedom.

    Args:
        table: The result of `associate` or `regress`, or the `table` of a study.
        test: "any", "bulk", "differ", "joint" or a cell type. By default "any", or "joint" if the
            table lacks it.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If `table` is not a DataFrame, or lacks the test.

    Example:
        >>> ax = jaxtca.plot.qq(study.table, "bulk")
    """
    test = test or _get_default_test(table)
    p = _get_p_values(table, test)
    p = np.sort(p[~np.isnan(p)])
    ax = prepare_axes(ax, f"Expected {_LOG_P_LABEL}", f"Observed {_LOG_P_LABEL}", _get_title(test))
    if site_count := len(p):
        ranks = np.unique(np.geomspace(1, site_count, 60).round())
        # The k-th smallest of n uniform values is Beta(k, n + 1 − k).
        upper, lower = (
            _compute_minus_log10(betaincinv(ranks, site_count + 1 - ranks, quantile))
            for quantile in (0.025, 0.975)
        )
        diagonal = _compute_minus_log10((ranks - 0.5) / site_count)
        ax.fill_between(diagonal, upper, lower, color=LIGHT_GRAY, alpha=0.45, linewidth=0)
        ax.plot(diagonal, diagonal, color=DARK_GRAY, linewidth=0.8)
        expected = _compute_minus_log10((np.arange(site_count) + 0.5) / site_count)
        draw_thinned_points(ax, expected, _compute_minus_log10(p), BLUE)
        inflation = table.attrs.get("inflation", {}).get(test) or compute_genomic_inflation(p)
        ax.text(0.04, 0.96, f"λ = {inflation:.2f}", transform=ax.transAxes, va="top")
    return ax


def manhattan(
    result: pd.DataFrame | ScreenResult, test: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot each site's significance along the genome, or in row order if there are no positions.

    Up to ten top hits are labelled with their gene or ID. For p-values, a solid line marks the
    weakest hit and a dotted line p = 9e-8. For a screen, the score is the log₁₀ Bayes factor for a
    difference.

    Args:
        result: A table of tests, as for `qq`, or the result of `screen`.
        test: As for `qq`. It is ignored for a screen.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If `result` is neither a table nor a screen, or lacks the test.

    Example:
        >>> ax = jaxtca.plot.manhattan(study.table.join(site_table))
    """
    significance = _compute_significance(result, test)
    table, scores, is_significant, axis_label, title = significance
    if has_positions(table):
        ax = prepare_axes(ax, "Chromosome", axis_label, title)
        x, is_odd_chromosome = _lay_out_chromosomes(table, ax)
    else:
        ax = prepare_axes(ax, "Sites in the matrix's order", axis_label, title)
        ax.xaxis.set_major_formatter("{x:,.0f}")
        x = np.arange(len(scores)) + 1.0
        is_odd_chromosome = np.zeros(len(scores), bool)
    for mask, color in ((~is_odd_chromosome, DARK_GRAY), (is_odd_chromosome, LIGHT_GRAY)):
        draw_thinned_points(ax, x[mask & ~is_significant], scores[mask & ~is_significant], color)
    draw_thinned_points(ax, x[is_significant], scores[is_significant], RED, 4)
    if not isinstance(result, ScreenResult):
        threshold = -np.log10(_ARRAY_WIDE_P_THRESHOLD)
        ax.axhline(threshold, color=DARK_GRAY, linewidth=0.8, linestyle=":")
        # Calls follow from posterior probabilities, so they have no p-value threshold.
        if is_significant.any() and f"called_{test}" not in result:
            ax.axhline(scores[is_significant].min(), color=RED, linewidth=0.8)
    ax.margins(x=0.01, y=0.08)
    _label_top_hits(ax, x, significance)
    return ax


def volcano(
    result: pd.DataFrame | ScreenResult, cell_type: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot each site's significance against its effect.

    A cell type's effect is its `posterior_effect`, if the table has one. If the phenotype has
    several levels, each site's largest effect is used. For a screen, the effect is the difference
    between the groups' fitted means.

    Args:
        result: A table of tests, as for `qq`, or the result of `screen`.
        cell_type: A cell type, or "bulk". It is ignored for a screen.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If `cell_type` is missing, or the table has no test of it.

    Example:
        >>> ax = jaxtca.plot.volcano(study.table, "bulk")
    """
    if not isinstance(result, ScreenResult) and cell_type in (None, "any", "differ", "joint"):
        raise InputError(f"cell_type must be a cell type or 'bulk', not {cell_type!r}.")
    _, scores, is_significant, axis_label, title = _compute_significance(result, cell_type)
    if isinstance(result, ScreenResult):
        effects, effect_label = _compute_mean_differences(result)
    else:
        effects, effect_label = _select_largest_effects(result, str(cell_type))
    ax = prepare_axes(ax, effect_label, axis_label, title)
    ax.axvline(0, color=LIGHT_GRAY, linewidth=0.8, zorder=0)
    draw_thinned_points(ax, effects[~is_significant], scores[~is_significant], DARK_GRAY)
    draw_thinned_points(ax, effects[is_significant], scores[is_significant], RED, 4)
    ax.locator_params("x", nbins=4)
    return ax


def _compute_minus_log10(p: np.ndarray) -> np.ndarray:
    """Return −log₁₀ p, which stays finite where a p-value has underflowed to 0."""
    return -np.log10(np.maximum(p, np.finfo(float).tiny))


def _get_title(test: str) -> str:
    return _TEST_TITLES.get(test) or escape_label(test)


def _get_default_test(table: pd.DataFrame) -> str:
    """Return "any", or "joint" for the table of `regress`, which has no other test."""
    return "any" if "p_any" in getattr(table, "columns", ()) else "joint"


def _get_p_values(table: pd.DataFrame, test: str) -> np.ndarray:
    if not isinstance(table, pd.DataFrame):
        raise InputError(
            "Expected the DataFrame from associate or regress, or study.table, not a "
            f"{type(table).__name__}."
        )
    if f"p_{test}" not in table:
        tests = [name[2:] for name in map(str, table.columns) if name.startswith("p_")]
        raise InputError(
            f"The table has no test {test!r}. It has {format_name_list(tests, 20) or 'none'}."
        )
    return table[f"p_{test}"].to_numpy(float)


def _compute_significance(
    result: pd.DataFrame | ScreenResult, test: str | None
) -> _SiteSignificance:
    if isinstance(result, ScreenResult):
        table = result.table
        scores = -table["log_bayes_factor"].to_numpy(float) / np.log(10)
        is_significant = table["q_value"].to_numpy() <= _DEFAULT_FDR
        return _SiteSignificance(table, scores, is_significant, "log₁₀ BF for a difference", "")
    test = test or _get_default_test(result)
    scores = _compute_minus_log10(_get_p_values(result, test))
    decision_column = "hit" if test in ("any", "bulk") else f"called_{test}"
    if decision_column in result:
        is_significant = result[decision_column].to_numpy(bool)
    elif f"q_{test}" in result:
        is_significant = result[f"q_{test}"].to_numpy() <= _DEFAULT_FDR
    else:
        is_significant = np.zeros(len(result), bool)
    return _SiteSignificance(result, scores, is_significant, _LOG_P_LABEL, _get_title(test))


def _label_top_hits(ax: Axes, x: np.ndarray, significance: _SiteSignificance) -> None:
    """Label the strongest hits with their gene or ID, skipping labels that would overlap."""
    table = significance.table
    scores = significance.scores
    rows = np.flatnonzero(significance.is_significant & np.isfinite(x) & np.isfinite(scores))
    rows = rows[np.argsort(-scores[rows])[:_MAX_LABEL_CANDIDATES]]
    ax.autoscale_view()
    points = np.column_stack([x[rows], scores[rows]])
    points_inches = ax.transData.transform(points) / ax.figure.dpi
    labeled_indices: list[int] = []
    for index, row in enumerate(rows):
        distances = np.abs(points_inches[labeled_indices] - points_inches[index])
        is_clear = (distances > _LABEL_SIZE_INCHES).any(axis=1).all()
        if len(labeled_indices) < _MAX_LABELS and is_clear:
            labeled_indices.append(index)
            gene = table["gene"].iloc[row] if "gene" in table else None
            name = table.index[row] if pd.isna(gene) else str(gene).split(";")[0]
            relative_x = ax.transLimits.transform(points[index])[0]
            alignment = "left" if relative_x < 0.05 else "right" if relative_x > 0.95 else "center"
            ax.annotate(
                escape_label(name),
                tuple(points[index]),
                xytext=(0, 3),
                textcoords="offset points",
                ha=alignment,  # keeps the label within the axes
                fontsize="x-small",
            )


def _select_largest_effects(table: pd.DataFrame, term: str) -> tuple[np.ndarray, str]:
    """Return each site's effect of largest absolute value over the levels, and the axis label."""
    levels = infer_levels(table, term)
    is_posterior = any(names.estimate in table for names in list_effects(term, levels, True))
    columns = list_effects(term, levels, is_posterior)
    quantity = "posterior effect" if is_posterior else "effect"
    effects = np.array([table[column.estimate] for column in columns])
    largest = np.take_along_axis(effects, np.abs(effects).argmax(0)[None], 0)[0]
    return largest, quantity.capitalize() if len(effects) == 1 else f"Largest {quantity} of a level"


def _compute_mean_differences(result: ScreenResult) -> tuple[np.ndarray, str]:
    """Return each site's difference (or range) of the groups' fitted means, and the axis label."""
    grid = result.kernels.build_grid(2001)
    densities = result.kernels.density(grid)
    kernel_means = grid @ densities / densities.sum(0).clip(1e-300)
    groups = result.weights.columns.unique("group")
    means = np.array([result.weights[group].to_numpy() @ kernel_means for group in groups])
    if len(groups) > 2:
        return np.ptp(means, axis=0), "Range of the groups' fitted means"
    label = f"Fitted mean: {escape_label(groups[1])} − {escape_label(groups[0])}"
    return means[1] - means[0], label


def _lay_out_chromosomes(table: pd.DataFrame, ax: Axes) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the chromosomes along the x axis of `ax`, and set its ticks.

    Returns:
        Each site's x coordinate, and whether its chromosome has an odd index.
    """
    codes, raw_names = pd.factorize(table["chromosome"])
    names = list(map(normalize_chromosome, raw_names))
    sorted_names = sorted(set(names), key=get_chromosome_sort_key)
    rank_by_name = {name: rank for rank, name in enumerate(sorted_names)}
    ranks = np.array([*map(rank_by_name.get, names), -1])[codes]  # a missing chromosome has code -1
    positions = np.where(ranks >= 0, table["position"].to_numpy(float, na_value=np.nan), np.nan)
    lengths = np.zeros(len(sorted_names))
    np.fmax.at(lengths, ranks, positions)
    lengths += 0.005 * lengths.sum()
    starts = np.cumsum(lengths) - lengths
    centers = starts + lengths / 2
    if len(sorted_names) == 1:  # its sites may all lie far from its midpoint
        centers[0] = (np.nanmin(positions) + np.nanmax(positions)) / 2
    tick_ranks = [0]
    for rank in range(1, len(sorted_names)):
        if centers[rank] - centers[tick_ranks[-1]] > 0.02 * lengths.sum():
            tick_ranks.append(rank)
    tick_labels = [escape_label(sorted_names[rank]) for rank in tick_ranks]
    ax.set_xticks(centers[tick_ranks], tick_labels, fontsize="small")
    return starts[ranks] + positions, ranks % 2 == 1
