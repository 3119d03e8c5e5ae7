"""Identity and contamination, from the betas of the genotyping probes.

Those are near 0, 0.5 or 1 in a pure sample. The arguments are samples × probes, NaN if undetected.
"""

import numpy as np

# Siblings agree at about 60% of common SNPs, so at 90% of 59 with a probability below 1e-6.
_MIN_CONCORDANCE = 0.9
_MIN_SNP_COUNT = 20
# Animals of an inbred strain have the same genotype, but no heterozygous SNP.
_MIN_SHARED_HETEROZYGOUS_COUNT = 5
_BLOCK_SAMPLE_COUNT = 256
# Up to this distance from 0 or 1, a beta is that of a homozygous SNP with foreign DNA.
_MAX_HOMOZYGOUS_DISTANCE = 1 / 3
_MIN_BASELINE_SAMPLES = 3
# A bound on f − b, which is 0 if all samples are of one person or strain.
_MIN_FOREIGN_RANGE = 0.25


def find_first_identical(snp_betas: np.ndarray) -> np.ndarray:
    """Return, for each sample, the index of the first with the same genotype, or else its own."""
    genotypes = np.rint(2 * snp_betas)
    indicators = [(genotypes == genotype).astype(np.float32) for genotype in range(3)]
    is_called = np.isfinite(genotypes).astype(np.float32)
    first_indices = np.arange(len(snp_betas))
    for start in range(0, len(snp_betas), _BLOCK_SAMPLE_COUNT):
        rows = slice(start, start + _BLOCK_SAMPLE_COUNT)
        matches = [indicator[rows] @ indicator[: rows.stop].T for indicator in indicators]
        snp_counts = is_called[rows] @ is_called[: rows.stop].T
        is_identical = (
            (snp_counts >= _MIN_SNP_COUNT)
            & (sum(matches) >= _MIN_CONCORDANCE * snp_counts)
            & (matches[1] >= _MIN_SHARED_HETEROZYGOUS_COUNT)
        )
        for index in np.flatnonzero(is_identical.any(axis=1)):
            first_indices[start + index] = first_indices[is_identical[index].argmax()]
    return first_indices


def estimate_contamination(snp_betas: np.ndarray) -> np.ndarray:
    """Estimate each sample's proportion of foreign DNA; NaN with too few SNPs or samples.

    A proportion c of foreign DNA moves a homozygous SNP from the distance b from 0 or 1 to
    b + c (f − b). The cohort's median distance estimates b, and its mean beta at that SNP gives f.
    """
    contamination = np.full(len(snp_betas), np.nan)
    alleles = np.rint(snp_betas)
    is_homozygous = np.abs(snp_betas - alleles) < _MAX_HOMOZYGOUS_DISTANCE
    is_called = np.isfinite(snp_betas)
    is_assessed = (is_called.sum(axis=1) >= _MIN_SNP_COUNT) & is_homozygous.any(axis=1)
    if is_assessed.sum() < _MIN_BASELINE_SAMPLES:
        return contamination
    cohort_means = np.nansum(snp_betas, axis=0) / np.maximum(is_called.sum(axis=0), 1)
    distances, foreign_distances = (
        np.mean(np.abs(betas - alleles)[is_assessed], axis=1, where=is_homozygous[is_assessed])
        for betas in (snp_betas, cohort_means)
    )
    baseline = np.median(distances)
    ranges = np.maximum(foreign_distances - baseline, _MIN_FOREIGN_RANGE)
    contamination[is_assessed] = np.maximum(distances - baseline, 0) / ranges
    return contamination
