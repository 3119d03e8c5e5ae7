"""The plot of a site's methylation by the genotype of its lead variant."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxtca.plot.style import BLUE, RED, add_legend, escape_label, prepare_axes
from jaxtca.qtl.result import MeQTLResult

# Both are in units of dosage.
_MAX_JITTER = 0.16
_STRATUM_OFFSET = 0.2


def genotype(result: MeQTLResult, site: str, *, ax: Axes | None = None) -> Axes:
    """Plot a site's raw values by the dosage of its lead variant, with each genotype's mean.

    If the variant is called in only some cell types, the samples are split at the median of those
    types' total fraction. The effect is then larger in the upper half.

    Args:
        result: The result of `meqtl`.
        site: The ID of a site that has a lead variant.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If `site` is not exactly one site that was tested.

    Example:
        >>> ax = jaxtca.plot.genotype(result, result.hits().index[0])  # doctest: +SKIP
    """
    samples = result.by_genotype(site)
    row = result.table.loc[site]
    allele = "the counted allele" if pd.isna(row["effect_allele"]) else row["effect_allele"]
    x_label = f"Copies of {escape_label(allele)} at {escape_label(row['variant'])}"
    ax = prepare_axes(ax, x_label, "Methylation", escape_label(site))

    called_types = [name for name in result.cell_types if row[f"called_{name}"]]
    if 0 < len(called_types) < len(result.cell_types):
        fraction = result.fractions[called_types].sum(axis=1)
        is_high = fraction > fraction.median()
        lines = [
            _draw_stratum(samples[~is_high], -_STRATUM_OFFSET, BLUE, ax),
            _draw_stratum(samples[is_high], _STRATUM_OFFSET, RED, ax),
        ]
        add_legend(ax, lines, [f"{half} {' + '.join(called_types)}" for half in ("low", "high")])
    else:
        _draw_stratum(samples, 0, BLUE, ax)
    ax.set(xticks=[0, 1, 2], xlim=(-0.5, 2.5))
    return ax


def _draw_stratum(samples: pd.DataFrame, offset: float, color: str, ax: Axes) -> Line2D:
    """Draw the samples, and return the line through their means by genotype."""
    samples = samples.dropna()
    jitter = np.random.default_rng(0).uniform(-_MAX_JITTER, _MAX_JITTER, len(samples))
    x = samples["dosage"] + offset + jitter
    ax.plot(x, samples["value"], "o", color=color, markersize=3, markeredgewidth=0, alpha=0.5)
    means = samples["value"].groupby(samples["dosage"].round()).mean()
    return ax.plot(means.index + offset, means, "-_", color=color, markersize=16)[0]
