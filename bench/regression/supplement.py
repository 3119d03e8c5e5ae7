"""Rerun the simulations of the TCA paper's supplement and draw them."""

import argparse
import logging
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bench.regression import supplement_experiments as experiments
from bench.regression.supplement_data import SCENARIOS

CELL_TYPE_COUNTS = (3, 6)
FRACTION_CORRELATIONS = (0.5, 0.7, 0.9)
SAMPLE_SIZES = (250, 1000)
STRENGTHS = (0, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9)
PARAMETER_GRIDS = {"psi": (0, 0.25, 0.5, 1, 2), "tau": (0.01, 0.25, 0.5, 1, 2), "k": (2, 3, 6, 10)}
COLORS = {
    "TCA": "C0",
    "Permutation": "C1",
    "Regression": "C1",
    "CellDMC": "C2",
    "TCA, refitted": "C9",
}


def repeat_experiment(seeds: range, experiment, **settings) -> pd.DataFrame:
    return pd.concat(experiment(seed=seed, **settings).assign(seed=seed) for seed in seeds)


def create_figure(row_count: int, column_count: int):
    figure = Figure((3.4 * column_count, 2.8 * row_count), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False)


def draw_boxes(axes, table: pd.DataFrame, x: str, y: str, title: str = "") -> None:
    methods = table.groupby("method", sort=False)
    width = 0.8 / len(methods)
    for i, (method, part) in enumerate(methods):
        names, values = zip(*part.groupby(x, sort=False)[y], strict=True)
        axes.boxplot(
            values,
            positions=np.arange(len(names)) - 0.4 + (i + 0.5) * width,
            widths=0.8 * width,
            showfliers=False,
            patch_artist=True,
            boxprops={"facecolor": COLORS.get(method, "0.7")},
            medianprops={"color": "black"},
            label=method,
        )
    axes.set_xticks(range(len(names)), names)
    axes.set(xlabel=x, ylabel=y, title=title)
    axes.legend(fontsize="x-small")


def draw_lines(axes, table: pd.DataFrame, x: str, y: str, title: str = "") -> None:
    """Draw the median over data sets, and their range."""
    for method, part in table.groupby("method", sort=False):
        summary, color = (
            part.groupby(x)[y].agg(["min", "median", "max"]),
            COLORS.get(method, "0.5"),
        )
        axes.plot(summary["median"], color=color, label=method)
        axes.fill_between(summary.index, summary["min"], summary["max"], color=color, alpha=0.2)
    axes.set(xlabel=x, ylabel=y, title=title)
    axes.legend(fontsize="x-small")


def print_summary(title: str, summary) -> None:
    print(f"\n{title}\n{summary.to_string(float_format='{:.3g}'.format)}", flush=True)


def generate_fraction_figures(seeds: range):
    figure, panels = create_figure(2, 2)
    for k, row in zip(CELL_TYPE_COUNTS, panels, strict=True):
        table = repeat_experiment(
            seeds, experiments.run_fraction_experiment, k=k, correlations=FRACTION_CORRELATIONS
        )
        for axes, y in zip(row, ("correlation", "absolute error"), strict=True):
            draw_boxes(axes, table, "level", y, f"{k} cell types")
        print_summary(
            f"Fractions, k={k}", table.groupby(["level", "method"]).correlation.median().unstack()
        )
    yield 2, figure


def generate_tensor_figures(seeds: range):
    tables = {
        3: repeat_experiment(seeds, experiments.run_tensor_experiment, k=3),
        4: repeat_experiment(seeds, experiments.run_tensor_experiment, k=6),
    }
    for number, table in (
        tables | {15: repeat_experiment(seeds, experiments.run_general_experiment)}
    ).items():
        figure, (row,) = create_figure(1, 2)
        for axes, y in zip(row, ("correlation", "MSE"), strict=True):
            draw_boxes(axes, table, "cell type", y)
        print_summary(f"Figure {number}", table.groupby("method")[["correlation", "MSE"]].median())
        yield number, figure
    figure, panels = create_figure(2, len(PARAMETER_GRIDS))
    for (name, values), column in zip(PARAMETER_GRIDS.items(), panels.T, strict=True):
        table = pd.concat(
            repeat_experiment(seeds, experiments.run_general_experiment, **{name: value}).assign(
                **{name: value}
            )
            for value in values
        )
        medians = table.groupby(["method", name, "seed"], as_index=False).median()
        for axes, y in zip(column, ("correlation", "MSE"), strict=True):
            draw_lines(axes, medians, name, y)
    yield 16, figure


def generate_effect_figures(seeds: range):
    for number, k in zip((5, 6), CELL_TYPE_COUNTS, strict=True):
        figure, panels = create_figure(k + 1, len(SAMPLE_SIZES))
        for n, column in zip(SAMPLE_SIZES, panels.T, strict=True):
            effects = repeat_experiment(
                seeds[:1], experiments.run_effect_experiment, k=k, n=n
            ).groupby("effect", sort=False)
            for axes, (name, part) in zip(column, effects, strict=True):
                axes.scatter(part.true, part.estimated, s=8)
                axes.axline((0, 0), slope=1, color="0.5")
                title = f"{name}, n = {n}: r = {part.true.corr(part.estimated):.2f}"
                axes.set(xlabel="true effect", ylabel="estimated effect", title=title)
        yield number, figure


def generate_power_figures(seeds: range):
    def draw_power(power_axes, null_axes, table: pd.DataFrame, title: str) -> None:
        rates = table.groupby(["method", "strength", "seed"], as_index=False, sort=False)
        rates = rates.agg(
            power=("significant", "mean"), **{"proportion with p < 0.05": ("nominal", "mean")}
        )
        draw_lines(power_axes, rates, "strength", "power", title)
        draw_boxes(
            null_axes, rates[rates.strength == 0], "strength", "proportion with p < 0.05", title
        )
        null_axes.axhline(0.05, color="0.5", linestyle=":")

    figures = {
        7: create_figure(2, 3),
        8: create_figure(2, 3),
        9: create_figure(3, 3),
        10: create_figure(3, 3),
    }
    by_type, tables = zip(figures[9][1].flat, figures[10][1].flat, strict=True), {}
    for i, k in enumerate(CELL_TYPE_COUNTS):
        for j, (scenario, description) in enumerate(SCENARIOS.items()):
            table = repeat_experiment(
                seeds, experiments.run_power_experiment, k=k, scenario=scenario, strengths=STRENGTHS
            )
            draw_power(
                figures[7][1][i, j],
                figures[8][1][i, j],
                table,
                f"{k} types, {scenario}: {description}",
            )
            tables[k, scenario] = table
        for name, part in tables[k, "III"].groupby("cell type", sort=False):
            draw_power(*next(by_type), part, f"{name}, of {k} types")
    combined = pd.concat(tables, names=["k", "scenario"])
    for title, part, y in (
        ("Power, averaged over strengths", combined[combined.strength > 0], "significant"),
        ("Null sites with p < 0.05", combined[combined.strength == 0], "nominal"),
    ):
        print_summary(title, part.groupby(["k", "scenario", "method"])[y].mean().unstack())
    yield from ((number, figure) for number, (figure, _) in figures.items())


FIGURE_GENERATORS = {
    "fractions": generate_fraction_figures,
    "tensor": generate_tensor_figures,
    "effects": generate_effect_figures,
    "power": generate_power_figures,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the directory for the figures")
    parser.add_argument("--repeats", type=int, default=10, help="data sets for each setting")
    parser.add_argument("--only", nargs="+", choices=FIGURE_GENERATORS, help="default: all")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for part in arguments.only or FIGURE_GENERATORS:
        for number, figure in FIGURE_GENERATORS[part](range(arguments.repeats)):
            figure.savefig(arguments.out / f"figure-{number:02}.png", dpi=110)


if __name__ == "__main__":
    main()
