"""Build a `Study` from one phenotype's tests: add calls, flags, composition and metadata."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.association.associate import AssociationResult
from jaxtca.cell_type_calls.candidate_patterns import compute_cell_type_correlation
from jaxtca.cell_type_calls.findings import add_call_columns
from jaxtca.confounders.factor_dependence import find_factor_dependent
from jaxtca.data.dataset import MethylationDataset
from jaxtca.data.result_metadata import ResultMetadata, build_result_metadata, redact_metadata
from jaxtca.engine import Engine
from jaxtca.fractions.estimate import EstimatedFractions
from jaxtca.study.composition import compute_composition_effects
from jaxtca.study.design_effect import estimate_design_effect
from jaxtca.study.factor_links import compute_factor_links
from jaxtca.study.flags import flag_sites
from jaxtca.study.genome_neighbors import build_site_positions
from jaxtca.study.phenotypes import StudyPhenotype
from jaxtca.study.result import Study
from jaxtca.study.sample_groups import group_samples
from jaxtca.tca.model import Model


class StudyContext(NamedTuple):
    """What the phenotypes of one call of `ewas` share.

    Attributes:
        dataset: The analysed sites and samples, with the model's design.
        model: The fit.
        estimated_fractions: The fractions, if they were estimated from a reference.
        component_names: The ReFACTor components among the global covariates.
        fdr: The false discovery rate of the hits and calls.
        engine: Computes the calls.
        provenance_options: The options of `ewas` that the provenance records.
    """

    dataset: MethylationDataset
    model: Model
    estimated_fractions: EstimatedFractions | None
    component_names: list[str]
    fdr: float
    engine: Engine
    provenance_options: dict[str, object]


def assemble_study(
    phenotype: StudyPhenotype, association: AssociationResult, context: StudyContext
) -> Study:
    """Return the study of one phenotype. Its columns are added to `association.table` in place."""
    model = context.model
    table = association.table
    cell_types = list(model.cohort.cell_types)
    hypothesis = association.hypothesis
    dataset = context.dataset.select_samples(hypothesis.phenotype.index)
    levels = list(map(str, hypothesis.phenotype.columns))
    if dataset.site_annotations is not None:
        annotations = dataset.site_annotations.reindex(table.index)
        for index, (name, column) in enumerate(annotations.items()):
            table.insert(index, name, column.array)

    table["factor_dependent"] = find_factor_dependent(
        table["q_direct"], table["q_total"], context.fdr
    )
    cell_type_correlation = _estimate_cell_type_correlation(model)
    design_effect = estimate_design_effect(association, dataset.matrix, context.fdr)
    calls = add_call_columns(
        table,
        association.effects,
        cell_types,
        levels=levels,
        fdr=context.fdr,
        engine=context.engine,
        cell_type_correlation=cell_type_correlation,
        design_effect=design_effect,
        positions=build_site_positions(association, dataset.matrix, context.engine),
    )
    if calls.sharing is not None:
        table.attrs["neighbor_sharing"] = calls.sharing._asdict()
    table.attrs["design_effect"] = design_effect
    table["flag"] = pd.Series(index=table.index, dtype=str)
    if dataset.bounded:
        table["flag"] = flag_sites(association, dataset.matrix, cell_types)
    metadata = _build_study_metadata(phenotype, association, context)
    table.attrs |= redact_metadata(metadata)

    groups = group_samples(phenotype.parsed.parts, hypothesis.phenotype.index)
    design = hypothesis.covariate_design
    # ReFACTor components are proxies of composition, so adjusting for them would remove its change.
    global_covariates = design.global_.drop(columns=context.component_names, errors="ignore")
    covariates = pd.concat([design.cell, global_covariates], axis=1)
    clusters = association.clusters
    cluster_columns = [
        grouping.name for grouping in clusters.groupings if grouping.origin in ("given", "sheet")
    ]
    records = association.hidden_factors.decisions[["record", "batch"]].to_numpy().ravel()
    record_columns = model.samples.columns.intersection(records).difference(cluster_columns)
    name = association.outcome.name
    return Study(
        table=table,
        patterns=calls.patterns,
        cell_types=cell_types,
        name=name,
        levels=levels,
        fdr=context.fdr,
        prior=calls.prior,
        notes=metadata["notes"],
        model=model,
        phenotype=phenotype.source,
        groups=groups,
        composition=compute_composition_effects(
            design.fractions, hypothesis.phenotype, covariates, groups, clusters
        ),
        factors=association.factors,
        factor_decisions=association.hidden_factors.decisions,
        factor_links=compute_factor_links(
            association.factors, name, hypothesis.phenotype, model.samples, clusters
        ),
        cell_type_correlation=cell_type_correlation,
        sheet_columns=[*phenotype.parsed.variables, *cluster_columns, *record_columns],
        estimated=context.estimated_fractions,
        _association=association,
        _dataset=context.dataset,
    )


def _build_study_metadata(
    phenotype: StudyPhenotype, association: AssociationResult, context: StudyContext
) -> ResultMetadata:
    test_options = association.table.attrs["provenance"]["options"]
    return build_result_metadata(
        "ewas",
        [*context.model.notes, *association.notes],
        context.engine,
        phenotype=test_options["phenotype"],
        reference_level=test_options["reference"],
        asked={
            "phenotype": phenotype.source if isinstance(phenotype.source, str) else None,
            "reference_level": phenotype.parsed.parts[0].reference,
        },
        **{name: test_options[name] for name in ("clusters", "hidden_factors", "seed")},
        **context.provenance_options,
        fit=context.model.provenance["options"],
    )


def _estimate_cell_type_correlation(model: Model) -> np.ndarray:
    """Correlate the cell types' means at the average covariates, not `mu`, which is at zero."""
    means = model.compute_mean_methylation(np.flatnonzero(model.status.eq("ok")))
    return compute_cell_type_correlation(np.clip(means, 0, 1) if model.cohort.bounded else means)
