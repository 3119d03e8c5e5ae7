"""The section on the hidden factors that correlate with the phenotype, each as a finding."""

from typing import Any

import numpy as np
import pandas as pd

from jaxtca.confounders.factor_dependence import format_dependence_counts
from jaxtca.linalg.dense import compute_orthonormal_basis, normalize_rows, project_out
from jaxtca.report.formatting import MISSING_CELL, format_count, format_probability
from jaxtca.report.page import ReportSection
from jaxtca.study.result import Study

# The strongest factor-dependent sites are read again, to assign each to a factor.
_MAX_ASSIGNED_SITES = 1000
_MAX_LISTED_SITES = 5
_DECISION_LABELS = {
    "confounder": "confounder",
    "effect": "effect of the phenotype",
    "undecided": "undecided",
}


def summarize_dependence(table: pd.DataFrame) -> str:
    """Count the factor-dependent sites of a study's table, or return "" if there are none."""
    if not table["factor_dependent"].any():
        return ""
    counts = format_dependence_counts(table["factor_dependent"], table["hit"])
    return (
        "Factor-dependent sites, which are significant only without the hidden factors that "
        f"correlate with the phenotype: {counts}."
    )


def build_study_factor_section(study: Study) -> ReportSection | None:
    """Return the section for a study, with the sites that follow each factor."""
    if study.factor_decisions.empty:
        return None
    return build_factor_section(study.factor_decisions, study.name, _list_sites_by_factor(study))


def build_factor_section(
    decisions: pd.DataFrame, phenotype_name: str, site_lists: dict[str, str] | None = None
) -> ReportSection | None:
    """Return the section on the factors of `decisions`, or None if there are none."""
    if decisions.empty:
        return None
    columns: dict[str, Any] = {
        "Decision": [
            f"{_DECISION_LABELS[decision]}, {'adjusted for' if adjusted else 'not adjusted for'}"
            for decision, adjusted in zip(decisions["decision"], decisions["adjusted"], strict=True)
        ],
        f"Correlation with {phenotype_name}": decisions["correlation"].map("{:.2f}".format),
        "p": decisions["p"].map(format_probability),
        "Sites moved": decisions["site_proportion"].map("{:.0%}".format),
        "Within batches": [_describe_batch_fit(row) for _, row in decisions.iterrows()],
        "Evidence": [_describe_evidence(row) for _, row in decisions.iterrows()],
    }
    if site_lists is not None:
        columns["Factor-dependent sites"] = [
            site_lists.get(name, MISSING_CELL) for name in decisions.index
        ]
    text = (
        "These patterns of variation are shared by many sites, and correlate with "
        f"{phenotype_name}. Each is either a confounder, such as a batch, or the phenotype's own "
        "effect, which varies between people. A batch cannot follow the phenotype among samples "
        "that were processed together, so its relative slope within batches is near 0, and an "
        "effect's is near 1. Handling before the chip can still pass for an effect. The column "
        "q_direct adjusts for all of these factors, and q_total for none."
    )
    table = pd.DataFrame(columns, decisions.index).rename_axis("Factor")
    return ReportSection(f"Hidden factors that follow {phenotype_name}", text, table=table)


def _describe_batch_fit(decision: pd.Series) -> str:
    if not decision["batch"]:
        return "no batches are recorded"
    slope = "the phenotype does not vary"
    if pd.notna(decision["slope_ratio"]):
        slope = f"slope {decision['slope_ratio']:.2f} ± {decision['slope_ratio_se']:.2f}"
    return f"{decision['batch']}: {slope}; explains {decision['batch_r_squared']:.0%}"


def _describe_evidence(decision: pd.Series) -> str:
    descriptions = {
        "explained_by_record": f"{decision['record']} explains "
        f"{decision['record_r_squared']:.0%} of it, given the phenotype",
        "discrete_groups": "it divides the samples into two groups that cross the phenotype",
        "follows_within_batches": f"it follows the phenotype within {decision['batch']}",
        "few_sites": "it moves too few sites for a batch",
        "no_evidence": "it moves many sites, and no record shows its cause",
        "weak_correlation": "its correlation is too weak to tell from chance or from handling",
    }
    return descriptions[decision["reason"]]


def _list_sites_by_factor(study: Study) -> dict[str, str]:
    """Assign the strongest factor-dependent sites to the factor that their residuals follow."""
    table = study.table
    sites = table["q_total"][table["factor_dependent"]].nsmallest(_MAX_ASSIGNED_SITES).index
    if sites.empty:
        return {}
    hypothesis = study.association.hypothesis
    names = study.factor_decisions.index
    design = np.hstack([hypothesis.covariate_design.build_matrix(), hypothesis.phenotype])
    basis = compute_orthonormal_basis(design)
    matrix = study.dataset.matrix
    values = matrix.read_scattered(matrix.sites.get_indexer(sites)).astype(float)
    values = np.nan_to_num(values - np.nanmean(values, axis=1, keepdims=True), posinf=0, neginf=0)
    factors = project_out(study.association.hidden_factors.values[names].to_numpy(), basis)
    assigned_factors = names[np.abs(values @ normalize_rows(factors.T).T).argmax(axis=1)]
    total = table["factor_dependent"].sum()
    suffix = "" if total == len(sites) else f" of the top {format_count(len(sites))}"
    site_lists = {}
    for name in assigned_factors.unique():
        members = sites[assigned_factors == name]
        listed = ", ".join(map(str, members[:_MAX_LISTED_SITES]))
        ellipsis = ", …" * (len(members) > _MAX_LISTED_SITES)
        site_lists[name] = f"{format_count(len(members))}{suffix}: {listed}{ellipsis}"
    return site_lists
