"""The sections of a study's report on its samples: composition, dependence and the design."""

import pandas as pd

from jaxtca import plot
from jaxtca.association.effect_columns import append_level_suffixes, get_effect_columns
from jaxtca.plot.result_columns import format_estimate
from jaxtca.report.formatting import MISSING_CELL, format_count, format_probability
from jaxtca.report.page import ReportSection, compute_left_margin, render_figure
from jaxtca.study.result import MIN_REPORTED_FACTOR_R_SQUARED, Study

_MAX_VARIABLES_PER_FACTOR = 3
_MAX_LISTED_PAIRS = 50
# The number of colours in the palette. More groups are pooled in the box plot.
_MAX_PLOTTED_GROUPS = 8


def summarize_composition(study: Study) -> str:
    """Describe the fraction that is most significantly associated with the phenotype, if any is."""
    composition = study.composition
    if len(composition) == 1:
        return "The tissue was treated as one cell type, so composition is not adjusted for."
    if not (composition["q"] <= study.fdr).any():
        return ""
    cell_type = composition["p"].idxmin()
    groups = study.groups.cat.categories
    means = pd.Series([composition.at[cell_type, f"mean_{group}"] for group in groups], groups)
    extremes = " and ".join(
        f"{means[group]:.1%} where {study.name} is {group}"
        for group in (means.idxmax(), means.idxmin())
    )
    return f"Composition differs too, and is adjusted for: {cell_type} is {extremes}."


def build_composition_section(study: Study) -> ReportSection | None:
    """Return the section on the phenotype's effect on the fractions, or None for one cell type."""
    composition = study.composition
    if len(composition) == 1:
        return None
    groups = study.groups.cat.categories
    columns = {
        f"Mean: {group}": composition[f"mean_{group}"].map("{:.1%}".format) for group in groups
    }
    for heading, effect_column, se_column in zip(
        append_level_suffixes("Effect in percentage points ", study.levels),
        get_effect_columns("effect", None, study.levels),
        get_effect_columns("se", None, study.levels),
        strict=True,
    ):
        effects, errors = 100 * composition[effect_column], 100 * composition[se_column]
        columns[heading] = list(map(format_estimate, effects, errors))
    columns |= {name: composition[name].map(format_probability) for name in ("p", "q")}

    text = (
        f"Each type's fraction against {study.name}. The means are unadjusted, and the effects are "
        "adjusted for the covariates. The tests of sites adjust for the fractions."
    )
    if study.estimated is not None:
        correlations = study.estimated.fit["correlation"]
        text += (
            " They were estimated from a reference. The correlation between a sample's markers and "
            f"its estimated mixture has a median of {correlations.median():.3f}, and a minimum of "
            f"{correlations.min():.3f} ({correlations.idxmin()})."
        )
    if study.model.refit is not None:
        text += " They are shown after refitting."
    is_grouped = len(groups) <= _MAX_PLOTTED_GROUPS
    figure = render_figure(
        plot.fractions,
        study.model.fractions.loc[study.groups.index],
        study.groups if is_grouped else None,
        alt_text="Box plots of the cell fractions",
        column_span=2,
        height=1.1 + len(composition) * (0.12 + 0.13 * (len(groups) if is_grouped else 1)),
        left_margin=compute_left_margin(composition.index),
    )
    table = pd.DataFrame(columns).rename_axis("Cell type")
    return ReportSection("Composition", text, table=table, figures=[figure])


def build_dependence_section(study: Study) -> ReportSection:
    """Return the section on sample clusters, near-identical samples and latent factors."""
    title = "Related samples and hidden factors"
    r_squared = study.factor_links
    pairs = study.clusters.near_identical
    listed_pairs = "; ".join(" = ".join(pair) for pair in pairs[:_MAX_LISTED_PAIRS]) or "none"
    if len(pairs) > _MAX_LISTED_PAIRS:
        listed_pairs += f"; and {format_count(len(pairs) - _MAX_LISTED_PAIRS)} more pairs"
    facts = {
        "Clusters": str(study.clusters),
        "Hidden factors": str(r_squared.shape[1] or "none"),
        "Near-identical samples": listed_pairs,
    }
    text = (
        "The tests account for clusters of correlated samples, such as one person's or one chip's, "
        "and for hidden factors that affect many sites at once."
    )
    if r_squared.columns.empty:
        return ReportSection(title, text, facts)

    # The first row is the phenotype's.
    columns = {
        f"Explained by {study.name}": r_squared.iloc[0].map("{:.0%}".format),
        "By sample sheet columns": [
            _format_explanatory_variables(column) for _, column in r_squared.iloc[1:].items()
        ],
    }
    text += (
        " The table shows the proportion of each factor's variance that a variable explains. A "
        "factor that correlates with the phenotype would have caused false hits. One that "
        "correlates with a column of the sample sheet suggests that column as a covariate."
    )
    return ReportSection(title, text, facts, pd.DataFrame(columns).rename_axis("Factor"))


def _format_explanatory_variables(r_squared: pd.Series) -> str:
    largest = r_squared[r_squared >= MIN_REPORTED_FACTOR_R_SQUARED].nlargest(
        _MAX_VARIABLES_PER_FACTOR
    )
    return ", ".join(f"{name} {value:.0%}" for name, value in largest.items()) or MISSING_CELL


def build_precision_section(study: Study) -> ReportSection | None:
    """Return the section on the precision of each cell type's effect, or None for one cell type."""
    if len(study.cell_types) == 1:
        return None
    metadata = study.table.attrs
    rows = {
        name: {
            "Calls": format_count(study.table[f"called_{name}"].sum()),
            "Mean fraction": f"{statistics['mean_fraction']:.3f}",
            "Median standard error": f"{statistics['median_se']:#.2g}",
            "Effective samples": f"{statistics['effective_samples']:,.0f}",
            "Inflation λ": f"{metadata['inflation'][name]:.2f}",
        }
        for name, statistics in metadata["cell_types"].items()
    }
    table = pd.DataFrame.from_dict(rows, "index").rename_axis("Cell type")
    text = (
        "In a type with a large standard error, an absence of calls is weak evidence of no effect."
    )
    return ReportSection("Cell types", text, table=table)


def build_design_section(study: Study) -> ReportSection:
    """Return the section that lists the sites, samples, phenotype and covariates."""
    table = study.table
    cohort = study.model.cohort
    group_sizes = study.groups.value_counts(sort=False)
    groups = "; ".join(f"{name} ({format_count(size)})" for name, size in group_sizes.items())
    reference_level = table.attrs["provenance"]["options"]["reference_level"]
    contrast = "per unit" if reference_level is None else f"relative to {reference_level}"
    facts = {
        "Sites": f"{format_count(table['p_any'].count())} tested, of {format_count(len(table))}",
        "Samples": format_count(len(study.groups)),
        "Phenotype": f"{study.name}: {groups}. Effects are {contrast}.",
        "Cell types": ", ".join(study.cell_types),
        "Cell covariates": " + ".join(cohort.cell_terms) or "none",
        "Global covariates": " + ".join(cohort.global_terms) or "none",
        "Measurement noise": f"τ = {study.model.tau:.3g}",
    }
    return ReportSection("What was analysed", facts=facts)
