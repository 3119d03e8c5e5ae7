"""Check that a matrix is the one that a saved study analysed, by the effects at random sites."""

import numpy as np
import pandas as pd

from jaxtca.association.associate import AssociationResult
from jaxtca.association.effect_columns import BULK_TERM, EffectQuantity, get_effect_columns
from jaxtca.data.dataset import MethylationDataset
from jaxtca.data.lookup import find_sites
from jaxtca.engine import select_random_sites
from jaxtca.errors import InputError
from jaxtca.linalg.dense import compute_orthonormal_basis, project_out

_CHECK_SITE_COUNT = 200
# Rounding betas to three decimals changes an effect by fewer standard errors than this.
_MAX_STANDARDIZED_DIFFERENCE = 0.05


def select_check_sites(table: pd.DataFrame) -> pd.Index:
    """Return the IDs of random tested sites of a study's table."""
    tested_rows = np.flatnonzero(table["p_bulk"].notna())
    return table.index[select_random_sites(table.index, _CHECK_SITE_COUNT, among=tested_rows)]


def get_bulk_column(association: AssociationResult, quantity: EffectQuantity) -> pd.Series:
    """Return, by site, the bulk "effect" or "se" of the phenotype's first column."""
    levels = list(map(str, association.hypothesis.phenotype.columns))
    return association.table[get_effect_columns(quantity, BULK_TERM, levels)[0]]


def compute_check_effects(dataset: MethylationDataset, association: AssociationResult) -> pd.Series:
    """Return the least-squares effect of the phenotype's first column at the check sites.

    It is a checksum that tolerates rounding, and needs neither a robust fit nor nuisance
    parameters. A missing value is replaced by its site's mean. `dataset` has the tested samples.
    """
    site_ids = select_check_sites(association.table)
    if site_ids.empty:
        return pd.Series(index=site_ids, dtype=float)
    values = dataset.matrix.read_scattered(find_sites(site_ids, dataset.sites, "the betas"))
    is_observed = np.isfinite(values)
    values = np.where(is_observed, values, 0).astype(float)
    means = values.sum(axis=1, keepdims=True) / np.maximum(
        is_observed.sum(axis=1, keepdims=True), 1
    )
    hypothesis = association.hypothesis
    basis = compute_orthonormal_basis(hypothesis.covariate_design.build_matrix())
    phenotype = project_out(hypothesis.phenotype.to_numpy(float)[:, :1], basis)[:, 0]
    effects = ((values - means) * is_observed) @ phenotype / (phenotype @ phenotype)
    return pd.Series(effects, site_ids)


def validate_same_effects(
    actual: pd.Series, expected: pd.Series, standard_errors: pd.Series
) -> None:
    """Raise `InputError` if the effects differ at the median site by more than rounding can."""
    differences = (actual - expected.reindex(actual.index)).abs()
    median = (differences / standard_errors.reindex(actual.index)).median()
    if median > _MAX_STANDARDIZED_DIFFERENCE:
        raise InputError(
            f"These betas do not reproduce the saved results: the effects differ by {median:.2g} "
            "standard errors at the median site. Pass the matrix that ewas read."
        )
