"""`meta`: pool the studies of several cohorts into one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Unpack, get_args

import numpy as np
import pandas as pd

from jaxtca.cell_type_calls.findings import add_call_columns, validate_fdr
from jaxtca.data.aliases import CellTypes, PathLike
from jaxtca.data.result_metadata import build_result_metadata, redact_metadata
from jaxtca.data.site_annotations import get_genome, read_site_annotations
from jaxtca.data.site_mask import select_unmasked_sites
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine, EngineOptions
from jaxtca.errors import InputError
from jaxtca.io.genome_builds import Genome, validate_genome
from jaxtca.io.input_files import track_input_files
from jaxtca.messages import Parameter, format_name_list
from jaxtca.meta_analysis.composition import pool_composition_effects
from jaxtca.meta_analysis.fixed_effects import EffectMapping
from jaxtca.meta_analysis.harmonization import Recoding, harmonize_cell_types, harmonize_codings
from jaxtca.meta_analysis.overlap import OverlapMode
from jaxtca.meta_analysis.pooled_tests import PoolingOptions, pool_tests
from jaxtca.meta_analysis.pooling import AlignedCohort, CohortPool
from jaxtca.meta_analysis.result import MetaAnalysisResult
from jaxtca.meta_analysis.result_table import build_cohort_table
from jaxtca.meta_analysis.site_matching import match_sites
from jaxtca.meta_analysis.summaries import StudiesLike, open_summaries
from jaxtca.study.flags import MULTIMODAL_FLAG
from jaxtca.study.summary import PhenotypeCoding, SummaryHeader


@track_input_files
def meta(
    studies: StudiesLike,
    *,
    fdr: float = 0.05,
    merge_cell_types: CellTypes | None = None,
    phenotype: str | None = None,
    reference_level: str | None = None,
    recode: Recoding | None = None,
    units: Mapping[str, float] | None = None,
    random_effects: bool = False,
    overlap: OverlapMode = "auto",
    site_table: pd.DataFrame | PathLike | None = None,
    genome: Genome | None = None,
    keep_masked: bool = False,
    **options: Unpack[EngineOptions],
) -> MetaAnalysisResult:
    """Pool the studies of several cohorts, by default with a fixed-effect model.

    Sites are matched by ID, and each is pooled over the cohorts that tested it. Hits and cell-type
    calls are then computed from the pooled effects, as in `ewas`. Where hidden factors correlate
    with the phenotype, the cohorts' direct effects and their total effects are pooled separately.

    Args:
        studies: Results of `ewas`, its output directories, or their `summary.parquet` files.
            Another study's table of `site`, `effect`, `se` and `n`, as a file or a DataFrame, is
            pooled into the bulk columns. The keys of a dict name the cohorts. In a list, a path
            gives its base name, and the others are named "cohort 1", "cohort 2" and so on.
        fdr: The false discovery rate of the hits, and that of the calls.
        merge_cell_types: Maps a pooled cell type to the cohorts' other names for it, or to the
            cell types that it combines.
        phenotype: The name of the pooled phenotype, if the cohorts name it differently.
        reference_level: The reference level, if the cohorts' reference levels differ.
        recode: Maps a cohort to a dict from its levels, or its two numeric codes, to the other
            cohorts' names for them.
        units: Maps a cohort to its unit of a numeric phenotype, in pooled units: 1 / 12 for a
            cohort that records months where the others record years. For another study's table,
            it is the effect that equals a pooled effect of 1: 100 for percentages, or -1 for the
            opposite reference level.
        random_effects: Whether the cohorts' true bulk effects may differ. The bulk columns then
            describe their mean, `tau2` is their variance, and `p_any` equals `p_bulk`.
        overlap: "auto" estimates the correlation of cohorts that share samples, corrects for a
            small one, and rejects a large one. "allow" corrects for any, and "none" declares the
            cohorts independent.
        site_table: An Illumina manifest or a table of positions and genes, to use instead of the
            cohorts' annotations.
        genome: The build of the positions, "hg19" or "hg38". By default, that of the cohorts.
        keep_masked: Also test the sites that `site_table` masks, which are otherwise left out.
        **options: Execution options; see `jaxtca.engine.Engine`. Pooling always uses float64.

    Returns:
        The pooled tests, calls and heterogeneity statistics.

    Raises:
        InputError: If a summary is unreadable or damaged, two cohorts share many samples, a cohort
            shares no site with the preceding ones, or the cohorts' scales, cell types or phenotypes
            differ in a way that the options do not resolve.

    Example:
        >>> other = jaxtca.simulate(200, 120, 3, seed=1)
        >>> other_study = jaxtca.ewas(
        ...     other.betas, other.fractions, other.samples, phenotype="disease"
        ... )
        >>> pooled = jaxtca.meta({"leeds": study, "york": other_study})
        >>> pooled.cohorts["samples"].to_dict()
        {'leeds': 120, 'york': 120}
    """
    validate_fdr(fdr)
    validate_genome(genome)
    if overlap not in get_args(OverlapMode.__value__):
        raise InputError(
            Parameter("overlap"), f" must be 'auto', 'allow' or 'none', not {overlap!r}."
        )
    engine = Engine(**options)
    diagnostics = Diagnostics()
    mappings = {"merge_cell_types": merge_cell_types, "recode": recode, "units": units}
    for name, value in mappings.items():
        if not isinstance(value, Mapping | None):
            raise InputError(Parameter(name), f" must be a dict, not {value!r}.")

    summaries = open_summaries(studies)
    headers = {name: summary.header for name, summary in summaries.items()}
    cell_types, cell_type_mappings = harmonize_cell_types(headers, merge_cell_types or {})
    coding, level_mappings = harmonize_codings(
        headers,
        phenotype=phenotype,
        reference_level=reference_level,
        recode=recode or {},
        units=units or {},
    )
    _report_external_tables(headers, coding, diagnostics)
    sites = match_sites(summaries, genome if site_table is None else None, diagnostics)
    annotations, build = sites.table.drop(columns="status"), sites.genome
    if site_table is not None:
        annotations = read_site_annotations(
            site_table, annotations.index, diagnostics, genome, build
        )
        build = get_genome(annotations)
        sites = sites.mask_sites(~select_unmasked_sites(annotations, keep_masked, diagnostics))

    cohorts = {
        name: AlignedCohort(
            summary,
            sites.row_mappings[name],
            EffectMapping(cell_type_mappings[name], level_mappings[name]),
        )
        for name, summary in summaries.items()
    }
    float64_engine = replace(engine, precision="float64")
    pooling = CohortPool(cohorts, len(annotations), cell_types, coding, float64_engine)
    pooling_options = PoolingOptions(
        fdr=fdr,
        random_effects=random_effects,
        overlap=overlap,
        confirmed_cohorts={*(units or {}), *(recode or {})},
    )
    pooling, pooled, table, overlaps = pool_tests(
        pooling, annotations.assign(status=sites.table["status"]), pooling_options, diagnostics
    )
    design_effect = float(
        np.mean([headers[name].design_effect for name in pooling.get_by_type_cohorts()])
    )
    calls = add_call_columns(
        table,
        pooled.effects,
        cell_types,
        levels=coding.columns,
        fdr=fdr,
        engine=engine,
        cell_type_correlation=pooling.compute_cell_type_correlation(),
        design_effect=design_effect,
    )
    table["flag"] = pd.Series(MULTIMODAL_FLAG, table.index).where(pooled.is_multimodal)
    table.attrs["design_effect"] = design_effect
    metadata = build_result_metadata(
        "meta",
        diagnostics,
        float64_engine,
        cohorts=list(summaries),
        phenotype=coding.name,
        reference_level=coding.reference,
        fdr=fdr,
        random_effects=random_effects,
        overlap=overlap,
        genome=build,
        **mappings,
    )
    table.attrs |= redact_metadata(metadata)
    return MetaAnalysisResult(
        table=table,
        patterns=calls.patterns,
        cell_types=cell_types,
        name=coding.name,
        levels=coding.columns,
        fdr=fdr,
        prior=calls.prior,
        notes=list(diagnostics),
        cohorts=build_cohort_table(cohorts),
        composition=pool_composition_effects(pooling, overlaps),
        pooling=pooling,
    )


def _report_external_tables(
    headers: Mapping[str, SummaryHeader], coding: PhenotypeCoding, diagnostics: Diagnostics
) -> None:
    """State how the tables are interpreted, if other cohorts define the coding."""
    names = [name for name, header in headers.items() if header.is_external]
    if 0 < len(names) < len(headers):
        contrast = f"per unit of {coding.name!r}"
        if coding.reference is not None:
            contrast = f"of {coding.columns[0]!r} relative to {coding.reference!r}"
        diagnostics.record_warning(
            "cohorts_bulk_only",
            f"The effects of {format_name_list(names)} were pooled as bulk effects {contrast}. "
            "They do not contribute to the estimates by cell type.",
            item_count=len(names),
        )
