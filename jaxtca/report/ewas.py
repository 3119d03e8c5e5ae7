"""The report of a study: the findings first, then the diagnostics and the methods."""

from dataclasses import replace

import pandas as pd

from jaxtca import plot
from jaxtca.data.aliases import PathLike
from jaxtca.data.site_mask import MASKED_LABEL
from jaxtca.errors import InputError
from jaxtca.io.input_files import track_input_files
from jaxtca.io.write.atomic import validate_output_path
from jaxtca.plot.result_columns import format_largest_effect
from jaxtca.plot.samples import SitePlotter
from jaxtca.region_search.regions import find_regions_if_annotated
from jaxtca.report import result_sections, sample_sections
from jaxtca.report.ewas_methods import build_methods_section
from jaxtca.report.hidden_factors import build_study_factor_section, summarize_dependence
from jaxtca.report.page import (
    ReportFigure,
    ReportSection,
    compute_left_margin,
    render_figure,
    write_page,
)
from jaxtca.report.quality_control import build_quality_control_sections, summarize_quality_control
from jaxtca.report.regions import build_regions_section
from jaxtca.study.flags import IMPOSSIBLE_EFFECT_FLAG, MULTIMODAL_FLAG
from jaxtca.study.result import Study

_SITE_FIGURE_HEIGHT_INCHES = 2.6
_FLAG_DESCRIPTIONS = {
    MULTIMODAL_FLAG: "The values are multimodal, as they are where a SNP lies under the probe.",
    MASKED_LABEL: "The probe is cross-reactive, or lies over a common SNP.",
    IMPOSSIBLE_EFFECT_FLAG: "The estimate exceeds the range of a beta, so a few samples or errors "
    "in the fractions drive it.",
}


@track_input_files
def ewas_report(
    study: Study, path: PathLike, *, regions: pd.DataFrame | None = None, overwrite: bool = False
) -> None:
    """Write the report of one phenotype's study as a self-contained HTML file.

    The report names some excluded samples and plots every sample's value at the top hits, so share
    it only as you would share the data.

    Args:
        study: The result of `ewas` for one phenotype.
        path: The HTML file to write.
        regions: The result of `jaxtca.regions`. By default, a study with positions is searched.
        overwrite: Replace an existing file.

    Raises:
        InputError: If `study` is not one study or was loaded without its betas, or if `path` exists
            and `overwrite` is false.

    Example:
        >>> jaxtca.report.ewas_report(study, "report.html")
    """
    if not isinstance(study, Study):
        raise InputError(
            f"study must be one Study from ewas, not a {type(study).__name__}. For several "
            "phenotypes, pass studies[name]."
        )
    validate_output_path(path, overwrite)
    table = study.table
    if regions is None:
        regions = find_regions_if_annotated(study)
    sections = [
        _build_top_sites_section(study),
        result_sections.build_pattern_section(study),
        sample_sections.build_composition_section(study),
        build_study_factor_section(study),
        None if regions is None else build_regions_section(table, regions),
        result_sections.build_manhattan_section(study),
        result_sections.build_volcano_section(study),
        result_sections.build_qq_section(study),
        *build_quality_control_sections(study.qc),
        sample_sections.build_dependence_section(study),
        sample_sections.build_precision_section(study),
        sample_sections.build_design_section(study),
        result_sections.build_exclusions_section(table, "p_any", study.notes),
        build_methods_section(study, regions),
    ]
    summaries = (
        summarize_quality_control(study.notes),
        result_sections.summarize_findings(study),
        summarize_dependence(table),
        sample_sections.summarize_composition(study),
    )
    write_page(
        path,
        overwrite=overwrite,
        title=f"{'Cell-type EWAS' if len(study.cell_types) > 1 else 'EWAS'} of {study.name}",
        summary=" ".join(filter(None, summaries)),
        sections=sections,
        provenance=table.attrs["provenance"],
    )


def _build_top_sites_section(study: Study) -> ReportSection:
    top_sites = result_sections.select_top_sites(study)
    section = result_sections.build_top_sites_section(study, top_sites)
    if top_sites.empty:
        return section
    matrix = study.dataset.matrix
    rows = matrix.sites.get_indexer(top_sites.index)
    values = pd.DataFrame(matrix.read(rows), top_sites.index, matrix.samples)
    is_interaction = ":" in study.name and study.name not in study.model.samples
    plotter = SitePlotter(
        study.association.hypothesis, study.groups, study.factors.to_numpy(), is_interaction
    )
    figures = [
        figure
        for site in top_sites.index
        for figure in _render_site_figures(study, plotter, values.loc[site])
    ]
    x_axis = f"against {study.name}" if plotter.is_continuous else "by group"
    text = f"{section.text} The first figure of each site shows its raw values {x_axis}."
    if len(study.cell_types) > 1:
        text += (
            " The second shows the adjusted values against the fraction of the most probable cell "
            "type: an effect in that type gives the groups' lines different slopes. The third "
            "shows each type's probability of an effect. Called types are red, and are labelled "
            "with their posterior effect ± its standard deviation."
        )
    present_flags = set(top_sites["flag"].dropna().str.split(";").explode())
    flag_items = [
        f"Flag “{flag}”: {description}"
        for flag, description in _FLAG_DESCRIPTIONS.items()
        if flag in present_flags
    ]
    return replace(section, text=text, items=flag_items, figures=figures)


def _render_site_figures(
    study: Study, plotter: SitePlotter, values: pd.Series
) -> list[ReportFigure]:
    site = str(values.name)
    row = study.table.loc[site]
    raw_figure = render_figure(
        plotter.draw_raw_values,
        values,
        alt_text=f"Raw values at {site}",
        caption="" if pd.isna(row["flag"]) else f"Flag: {row['flag'].replace(';', ', ')}",
        height=_SITE_FIGURE_HEIGHT_INCHES,
    )
    if len(study.cell_types) == 1:
        return [raw_figure]
    cell_type = max(study.cell_types, key=lambda name: (row[f"called_{name}"], row[f"prob_{name}"]))
    caption = f"{cell_type} is the most probable type, but is not called"
    if row[f"called_{cell_type}"]:
        effect = format_largest_effect(row, cell_type, study.levels, is_posterior=True)
        caption = f"Posterior effect in {cell_type}: {effect}"
    adjusted_figure = render_figure(
        plotter.draw_adjusted_values,
        values,
        cell_type,
        alt_text=f"Adjusted values at {site}",
        caption=caption,
        height=_SITE_FIGURE_HEIGHT_INCHES,
    )
    probability_figure = render_figure(
        plot.calls,
        study,
        site,
        alt_text=f"Probabilities at {site}",
        caption="" if pd.isna(row["pattern"]) else f"Pattern: {row['pattern']}",
        height=_SITE_FIGURE_HEIGHT_INCHES,
        left_margin=min(compute_left_margin(study.cell_types), 2),
    )
    return [raw_figure, adjusted_figure, probability_figure]
