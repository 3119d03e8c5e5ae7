"""The design effect of a study's hits, whose errors can be correlated across sites."""

import numpy as np

from jaxtca.association.associate import AssociationResult
from jaxtca.cell_type_calls.calls import MAX_TRAINING_HITS, subsample_evenly
from jaxtca.cell_type_calls.findings import find_matrix_rows, find_strongest_rows, get_bulk_values
from jaxtca.io.matrix import Matrix
from jaxtca.linalg.dense import compute_orthonormal_basis, normalize_rows, project_out


def estimate_design_effect(result: AssociationResult, matrix: Matrix, fdr: float) -> float:
    """Estimate how many hits carry as much information on their pattern as one independent hit.

    A hit's error e changes the log likelihood ratio of two patterns by z·e, where z is its
    z-score. For hits whose residuals have the correlation matrix R, the variance of the sum is
    zᵀRz instead of zᵀz. The design effect is the ratio of the two, and at least 1.

    Args:
        result: The tests of one phenotype.
        matrix: The betas of the samples that were tested.
        fdr: The threshold on `q_any` that defines the hits.
    """
    table = result.table
    hit_rows = find_strongest_rows(table, int((table["q_any"] <= fdr).sum()))
    if len(hit_rows) < 2:
        return 1.0
    rows = np.sort(subsample_evenly(hit_rows, MAX_TRAINING_HITS))
    hypothesis = result.hypothesis
    levels = list(map(str, hypothesis.phenotype.columns))
    effects = get_bulk_values(table, rows, "effect", levels)
    z_scores = effects / get_bulk_values(table, rows, "se", levels)

    covariates = hypothesis.covariate_design.build_matrix()
    tested_columns = hypothesis.build_tested_columns(hypothesis.phenotype.to_numpy())
    basis = compute_orthonormal_basis(np.hstack([covariates, result.factors, tested_columns]))
    values = matrix.read(find_matrix_rows(matrix, table, rows)).astype(float)
    is_observed = np.isfinite(values)
    values = np.where(is_observed, values - np.nanmean(values, axis=1, keepdims=True), 0)
    residuals = normalize_rows(project_out(values.T, basis).T * is_observed)
    return float(np.fmax(np.square(z_scores.T @ residuals).sum() / np.square(z_scores).sum(), 1))
