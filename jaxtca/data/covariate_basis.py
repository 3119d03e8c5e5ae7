"""An orthonormal basis of the covariates, and the detection of collinear columns."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

# A column is redundant if its residual on the earlier columns has less than this proportion of its
# norm. Files round fractions to about this precision.
_RANK_TOLERANCE = 1e-5
# A norm below this is rounding error.
ZERO_NORM_TOLERANCE = 1e-8
# The sd of a constant column relative to its mean, after rounding in float64 sums.
_CONSTANT_TOLERANCE = 1e-13
# A phenotype is collinear if its residual has less than this proportion of its sd, so that a copy
# of a covariate rounded to three digits counts.
MIN_RESIDUAL_PROPORTION = 1e-3
# A message names the columns whose coefficient is at least this proportion of the largest.
MIN_REPORTED_WEIGHT = 0.01
# Columns decomposed at a time. It affects only the speed.
_PANEL_COLUMN_COUNT = 64


@dataclass(frozen=True)
class CovariateBasis:
    """The QR decomposition of an intercept, which comes first, and standardised covariates.

    Attributes:
        vectors: Samples × columns, orthonormal (Q).
        r_factor: The coordinates of the columns in that basis (R).
        names: The linearly independent columns.
        dropped: The columns that are constant or collinear with earlier ones.
    """

    vectors: np.ndarray
    r_factor: np.ndarray
    names: pd.Index
    dropped: pd.Index

    def compute_residuals(self, values: np.ndarray) -> np.ndarray:
        """Return the least-squares residuals of `values`, which have a row for each sample."""
        return values - self.vectors @ (self.vectors.T @ values)

    def find_collinear_columns(self, phenotype: pd.DataFrame) -> list[str]:
        """Return the columns with which the phenotype is collinear, if it is.

        For a phenotype of several columns, which must be linearly independent, this tests the
        combination closest to the basis: the last singular vector of the residuals.
        """
        phenotype_basis = np.linalg.qr(standardize_columns(phenotype))[0]
        _, residual_proportions, combinations = np.linalg.svd(
            self.compute_residuals(phenotype_basis), full_matrices=False
        )
        if residual_proportions[-1] >= MIN_RESIDUAL_PROPORTION:
            return []
        closest_combination = phenotype_basis @ combinations[-1]
        weights = np.abs(np.linalg.solve(self.r_factor, self.vectors.T @ closest_combination))
        return list(self.names[weights > MIN_REPORTED_WEIGHT * weights.max()])


def build_covariate_basis(*tables: pd.DataFrame) -> CovariateBasis:
    """Decompose an intercept and the columns of `tables`, which have the same samples."""
    columns = np.column_stack([np.ones(len(tables[0])), *map(standardize_columns, tables)])
    names = pd.Index(["intercept", *(name for table in tables for name in table.columns)])
    is_independent = find_independent_columns(columns)
    vectors, r_factor = np.linalg.qr(columns[:, is_independent])
    return CovariateBasis(vectors, r_factor, names[is_independent], names[~is_independent])


def compute_mean_and_std(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and sd. A constant's sd is infinite, so that it scales to 0."""
    values = table.to_numpy(float)
    mean = values.mean(0)
    std = values.std(0)
    return mean, np.where(std > _CONSTANT_TOLERANCE * np.abs(mean), std, np.inf)


def standardize_columns(table: pd.DataFrame) -> np.ndarray:
    """Return the columns with mean 0 and sd 1; a constant column becomes 0."""
    mean, std = compute_mean_and_std(table)
    return (table.to_numpy(float) - mean) / std


def find_independent_columns(matrix: np.ndarray) -> np.ndarray:
    """Return the mask of the columns that are not linear combinations of earlier ones.

    The diagonal of R in a QR decomposition is the norm of each column's residual, but only up to
    the first redundant column. So the decomposition runs in panels, and restarts after each such
    column.
    """
    min_norms = np.maximum(_RANK_TOLERANCE * np.linalg.norm(matrix, axis=0), ZERO_NORM_TOLERANCE)
    is_independent = np.zeros(matrix.shape[1], bool)
    basis = np.zeros((min(matrix.shape), len(matrix)))
    for start in range(0, matrix.shape[1], _PANEL_COLUMN_COUNT):
        pending_columns = np.arange(start, min(start + _PANEL_COLUMN_COUNT, matrix.shape[1]))
        residuals = matrix[:, pending_columns]
        latest_vectors = basis[: is_independent.sum()]
        while len(pending_columns):
            for _ in range(2):  # Gram–Schmidt twice is as stable as Householder
                residuals = residuals - latest_vectors.T @ (latest_vectors @ residuals)
            is_candidate = np.linalg.norm(residuals, axis=0) > min_norms[pending_columns]
            pending_columns = pending_columns[is_candidate]
            residuals = residuals[:, is_candidate]

            q, r = np.linalg.qr(residuals)
            norms = np.abs(np.diag(r))
            accepted_count = np.cumprod(norms > min_norms[pending_columns[: len(norms)]]).sum()
            latest_vectors = q[:, :accepted_count].T
            basis[is_independent.sum() :][:accepted_count] = latest_vectors
            is_independent[pending_columns[:accepted_count]] = True
            # The column after the accepted ones, if any, is redundant.
            pending_columns = pending_columns[accepted_count + 1 :]
            residuals = residuals[:, accepted_count + 1 :]
    return is_independent
