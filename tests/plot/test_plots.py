"""Each plot draws the values of its result."""

import io
from dataclasses import replace

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import same_color
from matplotlib.figure import Figure
from scipy import stats

from jaxtca import InputError, Kernels, plot
from jaxtca.plot.style import RED, draw_thinned_points, escape_label


@pytest.fixture
def ax():
    """Yield axes, and render them after the test, so that invalid text or data raises or warns."""
    figure = Figure((3, 2), dpi=50)
    yield figure.add_subplot()
    figure.savefig(io.BytesIO(), format="raw")


def get_marker_positions(ax, color=None):
    """Return the coordinates of the markers, optionally only of those in `color`."""
    lines = [line for line in ax.lines if line.get_marker() == "o"]
    return np.vstack(
        [line.get_xydata() for line in lines if not color or same_color(line.get_color(), color)]
    )


def test_qq_draws_the_order_statistics_and_their_inflation(ax):
    z = 1.5**0.5 * stats.norm.isf((np.arange(999) + 0.5) / 1998)
    p = 2 * stats.norm.sf(z)
    assert plot.qq(pd.DataFrame({"p_B": [*p[::-1], np.nan]}), "B", ax=ax) is ax
    np.testing.assert_allclose(
        10 ** -get_marker_positions(ax), np.c_[2 * stats.norm.sf(z / 1.5**0.5), p]
    )
    assert ax.texts[0].get_text() == "λ = 1.50"


def test_manhattan_sorts_chromosomes_in_karyotype_order(ax):
    table = pd.DataFrame(
        {
            "chromosome": ["chrX", "chr10", "2", "chr2", "chrM", None],
            "position": [50, 70, 90, 10, 30, 5],
            "p_joint": [1e-4, 1e-3, 1e-2, 1e-1, 0, 0.5],
            "q_joint": [0.01, 1, 1, 1, 0, 1],
        }
    )
    plot.manhattan(table, ax=ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["2", "10", "X", "M"]
    y_values = get_marker_positions(ax)[np.argsort(get_marker_positions(ax)[:, 0]), 1]
    np.testing.assert_allclose(y_values, [1, 2, 3, 4, 307.65], atol=0.01)
    assert len(get_marker_positions(ax, RED)) == 2
    lines = [line.get_ydata()[0] for line in ax.lines if line.get_marker() != "o"]
    np.testing.assert_allclose(lines, [-np.log10(9e-8), 4])
    assert [text.get_text() for text in ax.texts] == ["4", "0"]


def test_volcano_marks_the_calls(study, ax):
    plot.volcano(study.table, "Neu", ax=ax)
    called = study.table[study.table["called_Neu"]]
    np.testing.assert_allclose(
        get_marker_positions(ax, RED),
        np.c_[called["posterior_effect_Neu"], -np.log10(called["p_Neu"])],
    )
    assert len(get_marker_positions(ax)) == study.table["p_Neu"].count()


def test_volcano_selects_the_level_with_the_largest_effect(ax):
    effects = {"effect_B[x]": [1, -3], "effect_B[y]": [-2, 1], "effect_B2[x]": 9}
    plot.volcano(pd.DataFrame(effects | {"p_B": 0.1, "q_B": 1}), "B", ax=ax)
    assert list(get_marker_positions(ax)[:, 0]) == [-2, -3]


def test_thinning_keeps_every_isolated_point(ax):
    x, y = np.random.default_rng(0).random((2, 300_000))
    y[:20] = np.arange(20) + 10
    draw_thinned_points(ax, x, y, RED)
    assert len(get_marker_positions(ax)) < 30_000
    assert sorted(get_marker_positions(ax)[get_marker_positions(ax)[:, 1] > 1, 1]) == list(y[:20])


def test_fractions_draws_each_median(simulated, ax):
    plot.fractions(simulated.fractions, ax=ax)
    medians = [line.get_xdata()[0] for line in ax.lines if line.get_linewidth() == 2]
    np.testing.assert_allclose(medians, simulated.fractions.median())
    assert [label.get_text() for label in ax.get_yticklabels()] == list(simulated.fractions)


def test_site_slopes_differ_by_the_effect(study, simulated, ax):
    site = simulated.effects["CD4T"][2:].abs().idxmax()
    plot.site(study.model, simulated.betas, "disease", site, "CD4T", ax=ax)
    line_vectors = [
        np.diff(line.get_xydata(), axis=0)[0] for line in ax.lines if line.get_marker() != "o"
    ]
    control, case = (rise / run for run, rise in line_vectors)
    assert case - control == pytest.approx(simulated.effects.at[site, "CD4T"], abs=0.1)
    assert len(get_marker_positions(ax)) == 300


@pytest.mark.parametrize("phenotype", ["age", "smoking"])
def test_site_groups_samples_by_tertile_or_level(study, simulated, ax, phenotype):
    plot.site(study.model, simulated.betas, phenotype, simulated.betas.index[5], "Neu", ax=ax)
    sizes = [len(line.get_xdata()) for line in ax.lines if line.get_marker() == "o"]
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    if phenotype == "age":
        np.testing.assert_allclose(sizes, [100] * 3, atol=15)
    else:
        assert dict(zip(names, sizes, strict=True)) == dict(
            simulated.samples[phenotype].value_counts()
        )


def test_raw_draws_unadjusted_values(study, simulated, ax):
    site = simulated.betas.index[5]
    plot.raw(study.model, simulated.betas, "disease:sex", site, ax=ax)
    np.testing.assert_allclose(
        np.sort(get_marker_positions(ax)[:, 1]), np.sort(simulated.betas.loc[site])
    )
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0, F", "0, M", "1, F", "1, M"]


def test_raw_draws_a_continuous_phenotype_as_a_scatter_plot(study, simulated, ax):
    site, age = simulated.betas.index[5], simulated.samples["age"]
    plot.raw(study.model, simulated.betas, "age", site, ax=ax)
    np.testing.assert_allclose(get_marker_positions(ax), np.c_[age, simulated.betas.loc[site]])
    x, y = ax.lines[-1].get_data()
    np.testing.assert_allclose(y, np.polyval(np.polyfit(age, simulated.betas.loc[site], 1), x))
    ax.clear()
    plot.raw(study.model, simulated.betas, "age:sex", site, ax=ax)
    assert len(ax.get_xticklabels()) == 6


def test_patterns_and_calls(study, ax):
    plot.patterns(study, ax=ax)
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], study.patterns["share"])
    ax.clear()
    top_hit = study.hits().iloc[0]
    plot.calls(study, top_hit.name, ax=ax)
    is_red = [same_color(bar.get_facecolor(), RED) for bar in ax.patches]
    assert list(np.array(study.cell_types)[is_red]) == top_hit["cell_types"].split(";")
    drawn_effects = [list(map(float, text.get_text().split("±"))) for text in ax.texts]
    expected = [
        top_hit[[f"posterior_effect_{name}", f"posterior_sd_{name}"]].astype(float)
        for name in top_hit["cell_types"].split(";")
    ]
    np.testing.assert_allclose(drawn_effects, expected, rtol=0.05)


def test_kernels_and_their_choice(ax):
    kernels = Kernels([0.9, 0.1], [0.2, 0.05], 1)
    plot.kernels(kernels, ax=ax)
    x, y = ax.lines[1].get_data()
    np.testing.assert_allclose(y, stats.truncnorm.pdf(x, -4.5, 0.5, 0.9, 0.2), rtol=1e-6)
    with pytest.raises(InputError, match="held_out"):
        plot.kernel_choice(kernels, ax=ax)
    ax.clear()
    kernels.held_out = pd.DataFrame({"log_density": [1.0, 1.1], "se": [0.1, 0]}, [2, 3])
    plot.kernel_choice(kernels, ax=ax)
    assert get_marker_positions(ax).tolist() == [[2, 1.0], [3, 1.1]]


def test_fitted_densities_match_the_histograms(betas_and_screen, ax):
    betas, result = betas_and_screen
    plot.densities(result, betas.iloc[::-1, ::-1], "cg00000", ax=ax)
    for line, bars, mode in zip(ax.lines, ax.patches, (0.3, 0.6), strict=True):
        y_values, edges, _ = bars.get_data()
        assert y_values @ np.diff(edges) == pytest.approx(1)
        assert edges[y_values.argmax()] == pytest.approx(mode, abs=0.08)
        assert line.get_xdata()[line.get_ydata().argmax()] == pytest.approx(mode, abs=0.01)


def test_screen_volcano_and_probabilities(betas_and_screen, ax):
    _, result = betas_and_screen
    plot.volcano(result, ax=ax)
    np.testing.assert_allclose(get_marker_positions(ax, RED)[:4, 0], 0.3, atol=0.03)
    assert (get_marker_positions(ax, RED)[:4, 1] > 10).all()
    ax.clear()
    plot.probabilities(result, ax=ax)
    assert [bars.get_data().values[0] for bars in ax.patches] == [4, 0]


@pytest.mark.parametrize("name", [r"$\bad{$", r"\$a$", "_x", "a\nb\0", "$" * 99])
def test_names_are_not_parsed_as_mathtext(betas_and_screen, ax, name):
    betas, result = betas_and_screen
    weights = result.weights.rename(columns={"a": name}, level="group")
    renamed = replace(
        result, groups=result.groups.cat.rename_categories({"a": name}), weights=weights
    )
    plot.densities(renamed, betas, "cg00000", ax=ax)
    assert ax.get_legend().get_texts()[0].get_text() == escape_label(name)
    assert not matplotlib.cbook.is_math_text(escape_label(name))


def test_new_figure_is_created_without_axes(study):
    from matplotlib import pyplot

    with pyplot.ioff():
        figure = plot.qq(study.table).figure
    assert pyplot.fignum_exists(figure.number)
    pyplot.close(figure)


def test_invalid_arguments_raise_input_error(study, ax):
    with pytest.raises(InputError, match=r"no test 'B'\. It has 'any', 'bulk'"):
        plot.qq(study.table, "B", ax=ax)
    with pytest.raises(InputError, match="cell_type"):
        plot.volcano(study.table, ax=ax)
    with pytest.raises(InputError, match=r"study\.table"):
        plot.manhattan(study, ax=ax)
