"""Reject a phenotype whose effects would disclose one person's methylation.

A level's effect is the mean of its samples' residuals, less that of the reference. Over sites, it
correlates about n^(-1/2) with each of the level's n samples, and summaries leave the laboratory.
"""

import numpy as np
import pandas as pd

from jaxtca.association.hypothesis import AssociationHypothesis
from jaxtca.association.prepared_test import ParsedPhenotype
from jaxtca.data.covariate_basis import standardize_columns
from jaxtca.errors import InputError
from jaxtca.linalg.dense import compute_orthonormal_basis
from jaxtca.messages import Parameter
from jaxtca.study.sample_groups import group_samples

# The usual minimum cell count of statistical disclosure control.
MIN_GROUP_SIZE = 5
# A combination of the effects in k cell types can cancel k − 1 of a group's samples. At least this
# many must remain, so that none of them can subtract their own values to obtain another's.
_MIN_UNCANCELLED_COUNT = 3
# The dominance rule of statistical disclosure control: the largest proportion of an effect's
# variance that one sample may contribute.
_MAX_LEVERAGE = 0.8
_UNSHARED_ADVICE = "For results that will not be shared, use fit and associate instead of ewas."


def validate_phenotype_disclosure(phenotype: ParsedPhenotype) -> None:
    """Check the group sizes in the sample sheet, before the fit.

    Raises:
        InputError: If a level, or a combination of an interaction's levels, is too small.
    """
    outcome = phenotype.outcome
    if all(_has_levels(part.columns) for part in phenotype.parts):
        sizes = group_samples(phenotype.parts, outcome.columns.index).value_counts()
        _validate_group_sizes(outcome.name, sizes, MIN_GROUP_SIZE)


def validate_effect_disclosure(
    name: str, hypothesis: AssociationHypothesis, groups: pd.Series
) -> None:
    """Check the samples that were tested, given the cell types and the covariates.

    Args:
        name: The name of the phenotype.
        hypothesis: Its columns and the design.
        groups: The result of `group_samples` for those samples.

    Raises:
        InputError: If a group is too small, or one sample determines a bulk effect.
    """
    columns = hypothesis.phenotype
    if _has_levels(columns):
        sizes = groups.value_counts()
    else:
        # An exposure that is zero in most samples is estimated from the others.
        mode_count = min(column.value_counts().max() for _, column in columns.items())
        sizes = pd.Series({"other than the most frequent value": len(columns) - mode_count})
    min_size = max(MIN_GROUP_SIZE, len(hypothesis.cell_types) - 1 + _MIN_UNCANCELLED_COUNT)
    _validate_group_sizes(name, sizes, min_size)

    basis = hypothesis.covariate_design.build_basis(interactions=True)
    residuals = basis.compute_residuals(standardize_columns(columns))
    leverage = np.square(compute_orthonormal_basis(residuals)).sum(axis=1)
    if leverage.max() > _MAX_LEVERAGE:
        raise InputError(
            f"Given the covariates, the sample {columns.index[leverage.argmax()]!r} contributes "
            f"{leverage.max():.0%} of the variance of {name!r}, so the shareable effects would "
            "disclose its methylation. Transform the phenotype, or exclude that sample. "
            + _UNSHARED_ADVICE
        )


def _has_levels(columns: pd.DataFrame) -> bool:
    """Return whether the columns fit one mean per group, as for levels or two numeric codes."""
    return len(columns.drop_duplicates()) <= columns.shape[1] + 1


def _validate_group_sizes(name: str, sizes: pd.Series, min_size: int) -> None:
    if sizes.min() < min_size:
        raise InputError(
            f"The group {sizes.idxmin()!r} of {name!r} has too few samples to hide a person in the "
            f"shareable effects: {sizes.min()}, where {min_size} are required. Merge it with "
            "another group, or exclude its samples with ",
            Parameter("subset"),
            " or ",
            Parameter("missing_codes"),
            f". {_UNSHARED_ADVICE}",
        )
