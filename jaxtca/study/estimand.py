"""Which quantity a study's reported effects estimate, given its decisions on hidden factors."""

from typing import Literal

from jaxtca.study.result import Study

type Estimand = Literal["direct", "total"]


def classify_estimand(study: Study) -> Estimand | None:
    """Return "total" or "direct", or None if no factor may carry an effect of the phenotype.

    The effect is total if a factor was left unadjusted as an effect of the phenotype. It is direct
    if a factor was adjusted for that may be one. Adjusting for a technical batch is neutral.
    """
    decisions = study.factor_decisions
    if study.table["q_total"].isna().all():  # an earlier release made no decisions
        return "direct" if study.factors.shape[1] else None
    if not decisions["adjusted"].all():
        return "total"
    decision, reason = decisions["decision"], decisions["reason"]
    may_be_effect = (
        (decision == "effect")
        | ((decision == "undecided") & (reason != "weak_correlation"))
        | ((reason == "explained_by_record") & ~decisions["record_is_technical"])
    )
    return "direct" if may_be_effect.any() else None
