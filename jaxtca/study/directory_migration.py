"""Rebuild a study from a directory without a design file, as earlier releases wrote it.

The tables are read as they are. The pattern prior and the posterior effects are recomputed from the
saved effects. The design of the test is estimated again around the saved hidden factors, if the
betas are given.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from jaxtca.association.associate import AssociationResult, associate_dataset
from jaxtca.association.effect_columns import get_effect_columns
from jaxtca.association.effects import CellTypeEffects
from jaxtca.association.options import AssociationOptions
from jaxtca.association.prepared_test import parse_phenotype
from jaxtca.association.result_table import get_test_df
from jaxtca.cell_type_calls.calls import CellTypeCalls, call_cell_types
from jaxtca.confounders.groupings import SampleClusters
from jaxtca.confounders.hidden_factors import build_decision_table
from jaxtca.data.aliases import BetasLike
from jaxtca.data.dataset import MethylationDataset
from jaxtca.diagnostics import Diagnostic, Diagnostics, decode_diagnostic, redact_sample_ids
from jaxtca.engine import Engine
from jaxtca.fractions.estimate import EstimatedFractions
from jaxtca.io.input_files import Provenance
from jaxtca.io.source_file import resolve_source_file, translate_read_errors
from jaxtca.io.table_reader import read_table
from jaxtca.stats.genomic_inflation import compute_genomic_inflation
from jaxtca.study import file_names
from jaxtca.study.factor_links import compute_factor_links
from jaxtca.study.genome_neighbors import build_site_positions
from jaxtca.study.matrix_check import get_bulk_column, select_check_sites, validate_same_effects
from jaxtca.study.result import Study
from jaxtca.study.sample_groups import group_samples
from jaxtca.study.summary import StudySummary, SummaryHeader
from jaxtca.tca.model import Model


def migrate_study_directory(
    directory: Path,
    table: pd.DataFrame,
    summary: StudySummary,
    model: Model,
    betas: BetasLike | None,
    engine: Engine,
) -> Study:
    """Return the study of a directory whose table, summary and model have been read.

    Raises:
        InputError: If `betas` do not reproduce the saved results.
    """
    header = summary.header
    options = table.attrs["provenance"]["options"]
    effects = summary.read_effects()
    phenotype = options["asked"]["phenotype"]
    parsed = parse_phenotype(
        phenotype,
        model.samples,
        Diagnostics(quiet=True),
        reference=options["asked"]["reference_level"],
        missing_codes=options["missing_codes"],
    )

    factors = pd.DataFrame(index=parsed.outcome.columns.index)
    if (path := directory / file_names.FACTORS_FILE).exists():
        factors = read_table(path, ids=model.samples.index)
    association = dataset = None
    clusters = SampleClusters()
    if betas is not None:
        association, dataset = _estimate_design(table, effects, factors, model, betas, engine)
        factors, clusters = association.factors, association.clusters
    if "factor_dependent" not in table:
        # The direct and the total effect were not tested.
        table["q_direct"] = table["q_total"] = np.nan
        table["factor_dependent"] = False
    table.attrs |= {
        "inflation": _compute_inflation_by_test(table, header),
        "hidden_factors": factors.shape[1],
        "factor_decisions": {},
        "design_effect": header.design_effect,
    }

    cell_type_correlation = np.array(header.cell_type_correlation)
    calls = _repeat_calls(table, effects, header, association, dataset, engine)
    phenotype_columns = parsed.outcome.columns.loc[factors.index]
    return Study(
        table=table,
        patterns=read_csv_table(directory / file_names.PATTERNS_FILE),
        cell_types=header.cell_types,
        name=header.coding.name,
        levels=header.coding.columns,
        fdr=options["fdr"],
        prior=calls.prior,
        notes=_merge_notes(model.notes, table.attrs["notes"]),
        model=model,
        phenotype=phenotype,
        groups=group_samples(parsed.parts, factors.index),
        composition=read_csv_table(directory / file_names.COMPOSITION_FILE),
        factors=factors,
        factor_decisions=build_decision_table({}),
        factor_links=compute_factor_links(
            factors, header.coding.name, phenotype_columns, model.samples, clusters
        ),
        cell_type_correlation=cell_type_correlation,
        sheet_columns=list(model.samples.columns),
        estimated=_read_estimated_fractions(directory, model),
        _association=association,
        _dataset=dataset,
    )


def update_saved_calls(study: Study, header: SummaryHeader, engine: Engine) -> Study:
    """Replace the prior of a design file that predates the posterior effects, and add those."""
    if study.prior.candidates is not None:
        return study
    calls = _repeat_calls(study.table, study.association.effects, header, None, None, engine)
    return replace(study, prior=calls.prior)


def read_csv_table(path: Path, *text_columns: str) -> pd.DataFrame:
    """Read a table that `write_table` wrote. Its index and `text_columns` are read as text."""
    file = resolve_source_file(path)
    converters = dict.fromkeys((0, *text_columns), str)
    with translate_read_errors(file):
        table = pd.read_csv(file.path, converters=converters)
        return table.set_index(table.columns[0])


def _repeat_calls(
    table: pd.DataFrame,
    effects: CellTypeEffects,
    header: SummaryHeader,
    association: AssociationResult | None,
    dataset: MethylationDataset | None,
    engine: Engine,
) -> CellTypeCalls:
    """Call the saved hits again, and add the resulting columns that `table` lacks."""
    positions = None
    if association is not None and dataset is not None:
        positions = build_site_positions(association, dataset.matrix, engine)
    calls = call_cell_types(
        effects,
        table["hit"].to_numpy(),
        header.cell_types,
        levels=header.coding.columns,
        fdr=table.attrs["provenance"]["options"]["fdr"],
        engine=engine,
        cell_type_correlation=np.array(header.cell_type_correlation),
        design_effect=header.design_effect,
        positions=positions,
    )
    for name, column in calls.columns.items():
        if name not in table:
            table[name] = column
    return calls


def _estimate_design(
    table: pd.DataFrame,
    effects: CellTypeEffects,
    factors: pd.DataFrame,
    model: Model,
    betas: BetasLike,
    engine: Engine,
) -> tuple[AssociationResult, MethylationDataset]:
    """Test some sites again, check their effects, and return that design with the saved table."""
    options = table.attrs["provenance"]["options"]
    test_options = AssociationOptions(
        reference=options["asked"]["reference_level"],
        sites=select_check_sites(table),
        clusters=options["clusters"],
        saved_factors=factors,
        missing_codes=options["missing_codes"],
    )
    with Diagnostics(quiet=True) as diagnostics:
        dataset, _ = model.cohort.open_dataset(betas, diagnostics, table.index)
        (retest,) = associate_dataset(
            model, dataset, [options["asked"]["phenotype"]], test_options, engine, diagnostics
        )
    association = replace(retest, table=table, effects=effects)
    validate_same_effects(
        get_bulk_column(retest, "effect"),
        get_bulk_column(association, "effect"),
        get_bulk_column(association, "se"),
    )

    precision = retest.table.attrs["cell_types"]
    levels = list(map(str, retest.hypothesis.phenotype.columns))
    for cell_type, statistics in precision.items():
        # The median is over all sites, not only the retested ones.
        standard_errors = table[get_effect_columns("se", cell_type, levels)]
        statistics["median_se"] = float(standard_errors.median().max())
    table.attrs |= {"cell_types": precision, "clusters": retest.table.attrs["clusters"]}
    return association, dataset.select_samples(retest.hypothesis.phenotype.index)


def _compute_inflation_by_test(table: pd.DataFrame, header: SummaryHeader) -> dict[str, float]:
    type_count, level_count = len(header.cell_types), len(header.coding.columns)
    tests = ["any", "bulk", "joint", *header.cell_types] + ["differ"] * (type_count > 1)
    return {
        test: compute_genomic_inflation(
            table[f"p_{test}"].dropna().to_numpy(), get_test_df(test, type_count, level_count)
        )
        for test in tests
    }


def _merge_notes(model_notes: list[Diagnostic], redacted_notes: list[str]) -> list[Diagnostic]:
    """Return the model's notes, which have sample IDs, followed by the table's other notes."""
    known_notes = set(redact_sample_ids(model_notes))
    others = [decode_diagnostic(note) for note in redacted_notes if note not in known_notes]
    return [*model_notes, *others]


def _read_estimated_fractions(directory: Path, model: Model) -> EstimatedFractions | None:
    if not (path := directory / file_names.FRACTIONS_FILE).exists():
        return None
    sample_ids = model.samples.index
    fractions = EstimatedFractions(read_table(path, ids=sample_ids))
    fractions.fit = read_table(directory / file_names.FRACTION_FIT_FILE, ids=sample_ids)
    fractions.attrs = {"notes": [], "provenance": Provenance()}
    return fractions
