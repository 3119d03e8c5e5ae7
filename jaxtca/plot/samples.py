"""Plots of individual samples: their fractions, and their methylation at one site."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jaxtca.association.hypothesis import (
    AssociationHypothesis,
    build_hypothesis,
    build_interaction_hypothesis,
)
from jaxtca.association.prepared_test import parse_phenotype
from jaxtca.data.aliases import BetasLike, MissingCodes, PhenotypeLike
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.messages import format_name_list
from jaxtca.plot.style import BLUE, add_legend, escape_label, get_group_color, prepare_axes
from jaxtca.study.sample_groups import MAX_NUMERIC_GROUPS, group_samples
from jaxtca.tca.model import Model, validate_model

# Its multiples modulo 1 are a low-discrepancy sequence, which gives an even, deterministic jitter.
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2
# With more characters in all, the tick labels are rotated.
_MAX_TICK_LABEL_CHARACTERS = 32


def fractions(
    table: pd.DataFrame, groups: pd.Series | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot a box of each cell type's fractions, optionally by group.

    Args:
        table: The fractions, samples × cell types.
        groups: A label for each sample, such as `study.groups`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> ax = jaxtca.plot.fractions(study.model.fractions, study.groups)
    """
    ax = prepare_axes(ax, "Fraction", "")
    y = np.arange(table.shape[1]) + 1
    subsets = {"": table} if groups is None else dict(list(table.groupby(groups, observed=True)))
    width = 0.75 / max(len(subsets), 1)
    for index, subset in enumerate(subsets.values()):
        color = BLUE if groups is None else get_group_color(index)
        ax.boxplot(
            [column.dropna().to_numpy() for _, column in subset.items()],
            positions=y + width * (index - (len(subsets) - 1) / 2),
            orientation="horizontal",
            widths=0.8 * width,
            manage_ticks=False,
            showcaps=False,
            patch_artist=True,
            boxprops={"facecolor": (color, 0.25), "edgecolor": color},
            medianprops={"color": color, "linewidth": 2},
            whiskerprops={"color": color},
            flierprops={"markersize": 2.5, "markerfacecolor": color, "markeredgewidth": 0},
        )
    ax.set_yticks(y, list(map(escape_label, table.columns)))
    ax.set_ylim(len(y) + 0.5, 0.5)
    if groups is not None:
        patches = [Patch(color=get_group_color(index)) for index in range(len(subsets))]
        add_legend(ax, patches, list(subsets), title=escape_label(groups.name or ""), loc="best")
    return ax


def site(
    model: Model,
    betas: BetasLike,
    phenotype: PhenotypeLike,
    site: str,
    cell_type: str,
    *,
    missing_codes: MissingCodes = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one site's methylation against a cell type's fraction, with a line for each group.

    The values are adjusted for the fractions and covariates. An effect in that cell type gives the
    groups' lines different slopes.

    Args:
        model: The result of `fit`, or the `model` of a study.
        betas: A matrix of the model's samples.
        phenotype: A column of the sample sheet, an interaction "a:b", or a value for each sample.
            A number with more than three values is split into tertiles.
        site: The site's ID.
        cell_type: The cell type whose fraction is on the x axis.
        missing_codes: Values of the phenotype that denote missing data.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If the site, cell type or phenotype is unknown, or the site has no values.

    Example:
        >>> site = study.table["p_any"].idxmin()
        >>> ax = jaxtca.plot.site(model, cohort.betas, "disease", site, study.cell_types[0])
    """
    values, plotter = _read_site(model, betas, phenotype, site, missing_codes)
    return plotter.draw_adjusted_values(values, cell_type, ax)


def raw(
    model: Model,
    betas: BetasLike,
    phenotype: PhenotypeLike,
    site: str,
    *,
    missing_codes: MissingCodes = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot one site's unadjusted values by group, with each group's median.

    A numeric phenotype with more than three values gets a scatter plot with a least-squares line.

    Args:
        model: The result of `fit`, or the `model` of a study.
        betas: A matrix of the model's samples.
        phenotype: A column of the sample sheet, an interaction "a:b", or a value for each sample.
            In an interaction, a number with more than three values is split into tertiles.
        site: The site's ID.
        missing_codes: Values of the phenotype that denote missing data.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If the site or phenotype is unknown, or the site has no values.

    Example:
        >>> ax = jaxtca.plot.raw(model, cohort.betas, "disease", cohort.betas.index[0])
    """
    values, plotter = _read_site(model, betas, phenotype, site, missing_codes)
    return plotter.draw_raw_values(values, ax)


class SitePlotter(NamedTuple):
    """Draws any site's values by sample, for one phenotype and design.

    Attributes:
        hypothesis: The phenotype and the covariates.
        groups: Each sample's group, from `group_samples`.
        factors: The latent factors to adjust for, samples × factors.
        is_interaction: Whether the phenotype is the product of two variables.
    """

    hypothesis: AssociationHypothesis
    groups: pd.Series
    factors: np.ndarray
    is_interaction: bool

    @property
    def is_continuous(self) -> bool:
        """Whether the phenotype is one number with too many values to form groups."""
        value_count = self.hypothesis.phenotype.iloc[:, 0].nunique()
        return not self.is_interaction and value_count > MAX_NUMERIC_GROUPS

    def draw_raw_values(self, values: pd.Series, ax: Axes | None) -> Axes:
        """Draw the plot of `raw`. The name of `values` is the site's ID."""
        y = self._align_values(values)
        ax = prepare_axes(
            ax, escape_label(self.groups.name), "Raw value", escape_label(values.name)
        )
        if self.is_continuous:
            x = self.hypothesis.phenotype.iloc[:, 0].reindex(self.groups.index).to_numpy(float)
            self._draw_trend(ax, x[np.isfinite(y)], y[np.isfinite(y)], BLUE)
            return ax
        names = self.groups.cat.categories
        for index, name in enumerate(names):
            group_values = y[np.isfinite(y) & (self.groups == name)]
            jitter = np.arange(len(group_values)) * _INVERSE_GOLDEN_RATIO % 1 - 0.5
            color = get_group_color(index)
            self._draw_samples(ax, index + 0.6 * jitter, group_values, color)
            if len(group_values):
                median = np.median(group_values)
                ax.hlines(median, index - 0.38, index + 0.38, color=color, linewidth=2)
        labels = list(map(escape_label, names))
        ax.set_xticks(range(len(names)), labels)
        if len(names) * max(map(len, labels)) > _MAX_TICK_LABEL_CHARACTERS:
            ax.tick_params("x", labelsize="x-small", labelrotation=15)
        return ax

    def draw_adjusted_values(self, values: pd.Series, cell_type: str, ax: Axes | None) -> Axes:
        """Draw the plot of `site`. The name of `values` is the site's ID."""
        fractions = self.hypothesis.covariate_design.fractions
        if cell_type not in fractions:
            known_types = format_name_list(fractions.columns, 20)
            raise InputError(f"cell_type={cell_type!r} is not among {known_types}.")
        y = self._align_values(values)
        is_observed = np.isfinite(y)
        y = self._adjust_values(y, is_observed)
        x = fractions[cell_type].to_numpy()[is_observed]

        x_label = f"Fraction of {escape_label(cell_type)}"
        ax = prepare_axes(ax, x_label, "Adjusted methylation", escape_label(values.name))
        lines = {}
        for index, name in enumerate(self.groups.cat.categories):
            in_group = (self.groups == name).to_numpy()[is_observed]
            if in_group.any():
                color = get_group_color(index)
                lines[name] = self._draw_trend(ax, x[in_group], y[in_group], color)
        title = escape_label(self.groups.name)
        add_legend(ax, list(lines.values()), list(lines), title=title, loc="best")
        return ax

    def _adjust_values(self, values: np.ndarray, is_observed: np.ndarray) -> np.ndarray:
        """Return the observed values minus the centred fit of the covariates and factors."""
        hypothesis = self.hypothesis
        y = values[is_observed]
        nuisance = np.hstack([hypothesis.covariate_design.build_matrix(), self.factors])[
            is_observed
        ]
        tested = hypothesis.build_tested_columns(hypothesis.phenotype.to_numpy())[is_observed]
        # The phenotype is in the same regression, so that no covariate absorbs its effect.
        coefficients = np.linalg.lstsq(np.hstack([nuisance, tested / tested.std()]), y)[0]
        nuisance_fit = nuisance @ coefficients[: nuisance.shape[1]]
        return y - nuisance_fit + nuisance_fit.mean()

    def _align_values(self, values: pd.Series) -> np.ndarray:
        aligned = values.reindex(self.groups.index).to_numpy(float)
        if not np.isfinite(aligned).any():
            raise InputError(f"The site {values.name!r} has no values.")
        return aligned

    def _draw_trend(self, ax: Axes, x: np.ndarray, y: np.ndarray, color: str) -> Line2D:
        """Draw the samples and their least-squares line, and return the line."""
        self._draw_samples(ax, x, y, color)
        coefficients = np.linalg.lstsq(np.vander(x - x.mean(), 2), y)[0]
        x_range = np.array([x.min(), x.max()])
        fitted = np.polyval(coefficients, x_range - x.mean())
        return ax.plot(x_range, fitted, color=color, linewidth=2, zorder=3)[0]

    def _draw_samples(self, ax: Axes, x: np.ndarray, y: np.ndarray, color: str) -> None:
        marker_size = 2.5 if len(self.groups) > 300 else 4
        ax.plot(x, y, "o", color=color, alpha=0.45, markersize=marker_size, markeredgewidth=0)


def _read_site(
    model: Model, betas: BetasLike, phenotype: PhenotypeLike, site: str, missing_codes: MissingCodes
) -> tuple[pd.Series, SitePlotter]:
    """Return the site's values in the samples that have the phenotype, and their plotter."""
    diagnostics = Diagnostics(quiet=True)
    cohort = validate_model(model).cohort
    outcome, variables = parse_phenotype(
        phenotype, cohort.sheet, diagnostics, missing_codes=missing_codes
    )
    dataset, indexer = cohort.open_dataset(betas, diagnostics, [site])
    dataset = dataset.select_samples(outcome.columns.index)
    if len(variables) == 1:
        hypothesis = build_hypothesis(dataset.design, cohort.sheet, outcome, [], diagnostics)
    else:
        hypothesis = build_interaction_hypothesis(
            dataset.design, outcome, variables, [], diagnostics
        )
    values = pd.Series(dataset.matrix.read(indexer.matrix_rows)[0], dataset.samples, name=site)
    groups = group_samples(variables, dataset.samples)
    return values, SitePlotter(hypothesis, groups, np.empty((len(values), 0)), len(variables) > 1)
