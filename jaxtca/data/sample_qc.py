"""Detect samples whose measurement has failed.

A tumour or a sample of another tissue differs from the cohort, but its methylation profile still
correlates with those of other samples. A failed array is constant, noise, or on another scale.
"""

import numpy as np
from scipy.special import ndtri

from jaxtca.data.aliases import Scale
from jaxtca.data.covariate_basis import ZERO_NORM_TOLERANCE
from jaxtca.data.scale import MIN_OBSERVED_SITES, convert_values, find_off_scale_outliers
from jaxtca.stats.beta_range import MAX_BETA, MIN_BETA

# The probability that any sample of a cohort without failures exceeds the critical z-score.
_FAMILYWISE_ALPHA = 1e-3
# A sample is flat if its standard deviation over sites is below this multiple of the median one.
_MIN_RELATIVE_STD = 0.1
# A larger proportion is a subgroup, in which case the median profile does not represent the cohort.
_MAX_FAILED_PROPORTION = 0.25


def find_failed_samples(values: np.ndarray, scale: Scale) -> np.ndarray:
    """Return a mask of the samples that are flat, noise or on another scale.

    Args:
        values: A subsample of sites × samples, as stored, with NaN for missing values.
        scale: "beta", "m" or "percent".
    """
    is_failed = find_off_scale_outliers(values, scale)
    betas = convert_values(values, scale)
    # A single out-of-range value is a fault of its site, and must not mask the sample's profile.
    betas = np.where((betas > MIN_BETA) & (betas < MAX_BETA), betas, np.nan)
    is_failed[~is_failed] = _find_flat_or_noise_samples(betas[:, ~is_failed])
    return is_failed


def _find_flat_or_noise_samples(betas: np.ndarray) -> np.ndarray:
    """Return a mask of the samples without a methylation profile.

    Correlations r over m sites are compared as z = artanh(r) √(m − 3), which has unit variance.
    A sample is noise if its correlation with the median profile is below half the median such
    correlation, significantly so, and it correlates significantly with no other sample.
    """
    is_failed = np.zeros(betas.shape[1], bool)
    is_assessed = np.isfinite(betas).sum(axis=0) >= MIN_OBSERVED_SITES
    if is_assessed.sum() < 3:
        return is_failed
    betas = betas[:, is_assessed]
    betas = betas[np.isfinite(betas).any(axis=1)]
    is_observed = np.isfinite(betas)
    site_counts = is_observed.sum(axis=0)
    centered = _center_columns(betas, is_observed)
    std = np.sqrt((centered**2).sum(axis=0) / site_counts)
    is_flat = std < _MIN_RELATIVE_STD * np.median(std)

    site_medians = (np.median if is_observed.all() else np.nanmedian)(betas, axis=1)
    profile = _center_columns(np.broadcast_to(site_medians[:, None], betas.shape), is_observed)
    normalized = _normalize_columns(centered)
    correlations = np.abs((normalized * _normalize_columns(profile)).sum(axis=0))
    median_correlation = np.median(correlations)
    critical_z = -ndtri(_FAMILYWISE_ALPHA / (2 * len(site_counts)))
    median_z = _compute_fisher_z(median_correlation, site_counts)
    z_deficits = median_z - _compute_fisher_z(correlations, site_counts)
    is_noise = (correlations < median_correlation / 2) & (z_deficits > critical_z)

    candidates = np.flatnonzero(is_noise)
    pair_correlations = np.abs(normalized[:, candidates].T @ normalized)
    pair_correlations[np.arange(len(candidates)), candidates] = 0
    max_pair_z = _compute_fisher_z(pair_correlations.max(axis=1), site_counts[candidates])
    is_noise[candidates] = max_pair_z < critical_z
    if (is_flat | is_noise).mean() <= _MAX_FAILED_PROPORTION:
        is_failed[is_assessed] = is_flat | is_noise
    return is_failed


def _center_columns(values: np.ndarray, is_observed: np.ndarray) -> np.ndarray:
    means = np.mean(values, axis=0, where=is_observed, dtype=float)
    return np.where(is_observed, values - means, 0)


def _normalize_columns(columns: np.ndarray) -> np.ndarray:
    return columns / np.maximum(np.linalg.norm(columns, axis=0), ZERO_NORM_TOLERANCE)


def _compute_fisher_z(correlation: np.ndarray, site_counts: np.ndarray) -> np.ndarray:
    return np.arctanh(np.minimum(correlation, 1 - ZERO_NORM_TOLERANCE)) * np.sqrt(site_counts - 3)
