"""Latent factors that do not absorb the effects of cis variants."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from jaxtca.confounders.latent_factors import LatentFactorCount, estimate_latent_factors
from jaxtca.data.design import Design
from jaxtca.linalg.dense import compute_orthonormal_basis, normalize_rows, project_out

_FAMILYWISE_ALPHA = 0.05


def estimate_non_genetic_factors(
    values: np.ndarray,
    dosages: np.ndarray,
    is_cis: np.ndarray,
    design: Design,
    factor_count: LatentFactorCount,
) -> pd.DataFrame:
    """Estimate latent factors, after regressing each site on its most significant cis variant.

    In a study of one region, a variant can affect enough sites to be estimated as a factor.
    Adjusting for that factor would remove the variant's effect.

    Args:
        values: A random subsample of sites × samples.
        dosages: A subsample of variants × samples.
        is_cis: Those sites × those variants: whether the variant is in the site's window.
        design: The fractions and covariates.
        factor_count: The number of factors, or "auto".

    Returns:
        Samples × factors.
    """
    basis = compute_orthonormal_basis(design.build_matrix())
    site_residuals = _residualize_rows(values, basis)
    variant_residuals = _residualize_rows(dosages, basis)
    correlations = normalize_rows(site_residuals) @ normalize_rows(variant_residuals).T
    cis_correlations = np.abs(correlations) * is_cis
    # The critical value of Fisher's z test, Bonferroni-corrected over all cis pairs.
    residual_df = len(basis) - basis.shape[1]
    critical_z = -ndtri(_FAMILYWISE_ALPHA / 2 / max(is_cis.sum(), 1))
    critical_correlation = np.tanh(critical_z / np.sqrt(residual_df - 2))

    values = values.astype(float)
    fractions = design.fractions.to_numpy()
    for site in np.flatnonzero(cis_correlations.max(axis=1) > critical_correlation):
        g = _center_rows(dosages[cis_correlations[site].argmax()][None])
        tested_columns = project_out(g.T * fractions, basis)
        values[site] -= tested_columns @ np.linalg.lstsq(tested_columns, site_residuals[site])[0]
    factors = estimate_latent_factors(values, basis, factor_count)
    names = [f"factor_{index + 1}" for index in range(factors.shape[1])]
    return pd.DataFrame(factors, design.fractions.index, names)


def _center_rows(rows: np.ndarray) -> np.ndarray:
    """Subtract each row's mean, and set missing values to 0."""
    masked = np.ma.masked_invalid(rows.astype(float))
    return (masked - masked.mean(axis=1, keepdims=True)).filled(0)


def _residualize_rows(rows: np.ndarray, basis: np.ndarray) -> np.ndarray:
    return project_out(_center_rows(rows).T, basis).T
