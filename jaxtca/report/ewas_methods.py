"""The methods paragraph of a study, written from what its result records."""

import pandas as pd

from jaxtca.report.formatting import format_count
from jaxtca.report.methods import MethodsParagraph, Publication
from jaxtca.report.page import ReportSection
from jaxtca.study.result import Study

_DECONVOLUTION_METHODS = {
    "robust": ("robust regression", Publication.ROBUST_DECONVOLUTION),
    "projection": ("constrained projection", Publication.CONSTRAINED_PROJECTION),
}


def build_methods_section(study: Study, regions: pd.DataFrame | None) -> ReportSection:
    paragraph = MethodsParagraph()
    version = study.table.attrs["provenance"]["versions"]["jaxtca"]
    paragraph.add_text(f"The analysis used jaxtca {version}.")
    _describe_preprocessing(study, paragraph)
    _describe_model(study, paragraph)
    _describe_tests(study, paragraph)
    if regions is not None:
        paragraph.add_text(
            "Regions were found by a scan of windows of neighbouring sites, allowing for their "
            "correlated errors, at a family-wise error rate of "
            f"{regions.attrs['provenance']['options']['fwer']:g}."
        )
    return paragraph.build_section()


def _describe_preprocessing(study: Study, paragraph: MethodsParagraph) -> None:
    if study.qc is not None:
        paragraph.add_text(
            "The arrays were corrected for dye bias, and for background by noob "
            f"{paragraph.cite_publication(Publication.NOOB)}. Undetected probes were identified by "
            f"pOOBAH {paragraph.cite_publication(Publication.POOBAH)}."
        )
    if any(note.code == "sites_masked" for note in study.notes):
        citation = paragraph.cite_publication(Publication.PROBE_ANNOTATION)
        paragraph.add_text(
            "Probes that the site table masks as cross-reactive or affected by a SNP "
            f"{citation} were not tested."
        )


def _describe_model(study: Study, paragraph: MethodsParagraph) -> None:
    options = study.table.attrs["provenance"]["options"]
    cohort = study.model.cohort
    cell_types = study.cell_types
    if cohort.scale == "m":
        paragraph.add_text("M-values were converted to betas.")
    if deconvolution := options["fractions"]:
        method, publication = _DECONVOLUTION_METHODS[deconvolution["method"]]
        credit = deconvolution["credit"]
        panel = f"the panel of {credit}" if credit else "a reference"
        paragraph.add_text(
            f"Cell fractions were estimated by {method} {paragraph.cite_publication(publication)} "
            f"on {format_count(deconvolution['n_markers'])} markers of {panel}."
        )
    for name, members in cohort.merged.items():
        paragraph.add_text(f"The fractions of {' and '.join(members)} were merged as {name}.")
    if options["fit"]["refit_fractions"]:
        paragraph.add_text("The fractions were refitted to the data.")
    if len(cell_types) > 1:
        estimator = "by maximum likelihood"
        if study.model.method == "shrunk":
            citation = paragraph.cite_publication(Publication.EXTREME_DECONVOLUTION)
            estimator = f"with priors estimated across sites {citation}"
        paragraph.add_text(
            f"Methylation in {len(cell_types)} cell types ({', '.join(cell_types)}) was modelled "
            f"by Tensor Composition Analysis {paragraph.cite_publication(Publication.TCA)}, fitted "
            f"{estimator}."
        )
    for scope, terms in (
        ("in cell types", cohort.cell_terms),
        ("on the bulk", cohort.global_terms),
    ):
        if terms:
            paragraph.add_text(f"The covariates acting {scope} were {' + '.join(terms)}.")
    if component_count := options["refactor_components"]:
        citation = paragraph.cite_publication(Publication.REFACTOR)
        paragraph.add_text(f"These include {component_count} from ReFACTor {citation}.")


def _describe_tests(study: Study, paragraph: MethodsParagraph) -> None:
    site_count = format_count(study.table["p_any"].count())
    subject = (
        f"At each of {site_count} sites, {study.name} was tested by robust regression "
        f"{paragraph.cite_publication(Publication.ROBUST_REGRESSION)}"
    )
    is_mixture = len(study.cell_types) > 1
    if is_mixture:
        paragraph.add_text(
            f"{subject} on its products with the fractions, adjusted for the fractions and the "
            "other covariates. The tests of a bulk effect, of an effect in each type alone and of "
            "all types jointly were calibrated by permutation, and combined by the Cauchy method "
            f"{paragraph.cite_publication(Publication.CAUCHY_COMBINATION)}."
        )
    else:
        paragraph.add_text(f"{subject}, without adjustment for cell composition.")
    if study.clusters:
        names = " and ".join(grouping.name for grouping in study.clusters.groupings)
        paragraph.add_text(
            f"The tests accounted for correlation between samples within {names} by random "
            f"intercepts {paragraph.cite_publication(Publication.RANDOM_INTERCEPTS)}."
        )
    if factor_count := study.factors.shape[1]:
        paragraph.add_text(
            f"The tests were also adjusted for {factor_count} hidden "
            f"factor{'s' * (factor_count > 1)}, estimated from the residuals so as to preserve the "
            "phenotype's own effects "
            f"{paragraph.cite_publication(Publication.CONFOUNDER_ADJUSTMENT)}."
        )
    paragraph.describe_hits(study.fdr)
    if is_mixture:
        paragraph.describe_calls(study.fdr, "neighbor_sharing" in study.table.attrs)
