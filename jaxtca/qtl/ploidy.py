"""Double the dosages of haploid samples, in genotypes that do not state their ploidy.

PLINK, and a VCF with GT, give a hemizygous carrier the dosage 2. A VCF with only DS, or a matrix
that was extracted from one, gives 1, which would halve the dosages of males on chromosome X.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.io.chromosomes import ChromosomeSet, match_chromosomes
from jaxtca.io.genotypes import MAX_HAPLOID_DOSAGE, Dosages, Genotypes

# The end of PAR1 and the start of PAR2 on X, in hg19 and in hg38. They delimit five segments: the
# outer two are pseudoautosomal in both builds, and the middle one in neither.
_PAR_BOUNDARIES = (2_699_521, 2_781_480, 154_931_044, 155_701_383)
_PAR_SEGMENTS = (0, 4)
_CORE_SEGMENT = 2
_MAX_INSPECTED_VARIANTS = 2000
# The proportion of samples whose ploidy may be undecided or wrong.
_MAX_ERROR_RATE = 0.05
# A haploid sample exceeds 1 only in a pseudoautosomal region, which is under a tenth of X.
_MAX_RELATIVE_EXCESS_COUNT = 0.1
# The mean of χ² statistics with one degree of freedom exceeds this with probability below 0.05,
# even if they are perfectly correlated.
_MAX_MEAN_CHI_SQUARE = 4
# Diploid samples would show at least this many homozygotes with probability 1 − e⁻¹⁰.
_MIN_EXPECTED_HOMOZYGOTES = 10


def double_haploid_dosages(
    genotypes: Genotypes, cis_rows: np.ndarray, is_human: bool, diagnostics: Diagnostics
) -> Genotypes:
    """Return genotypes whose haploid dosages on X, Y and M range from 0 to 2.

    Only the chromosomes in `genotypes.chromosomes_without_ploidy` with `cis_rows` are inspected.

    Raises:
        InputError: If a VCF's dosages on X do not show which samples are haploid.
    """
    labels = list(genotypes.chromosomes_without_ploidy)
    if not labels:
        return genotypes
    contigs = genotypes.contigs
    (names,) = match_chromosomes(
        ChromosomeSet([*labels, *contigs.labels], contigs.is_literal), is_human=is_human
    )
    variants = genotypes.variants
    for label, name in zip(labels, names, strict=False):
        if name not in ("X", "Y", "M"):
            continue
        is_on_chromosome = (variants["chromosome"] == label).to_numpy()
        if not is_on_chromosome[cis_rows].any():
            continue
        rows = np.flatnonzero(is_on_chromosome)
        if name == "X":
            rows, is_haploid = _find_haploid_region(genotypes, rows)
        else:
            has_excess = (_read_evenly(genotypes.dosages, rows) > MAX_HAPLOID_DOSAGE).any()
            is_haploid = np.full(genotypes.dosages.shape[1], not has_excess)
        if is_haploid.any():
            diagnostics.record_warning(
                "haploid_dosages_doubled",
                f"Doubled the dosages on chromosome {label} of {is_haploid.sum():,} samples that "
                "are haploid there, as their dosages do not exceed 1.",
                item_count=int(is_haploid.sum()),
            )
            dosages = _DoubledDosages(genotypes.dosages, rows, is_haploid)
            genotypes = replace(genotypes, dosages=dosages)
    return genotypes


def _find_haploid_region(genotypes: Genotypes, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return those `rows` of X that are not pseudoautosomal, and a mask of the haploid samples."""
    positions = genotypes.variants["position"].to_numpy()[rows]
    segments = np.searchsorted(_PAR_BOUNDARIES, positions, side="right")
    main_segment = _CORE_SEGMENT if _CORE_SEGMENT in segments else np.bincount(segments).argmax()
    is_haploid = _classify_samples(_read_evenly(genotypes.dosages, rows[segments == main_segment]))
    if is_haploid is None:
        # A matrix is defined to range from 0 to 2, but the DS of a VCF is not.
        if genotypes.is_vcf and main_segment not in _PAR_SEGMENTS:
            raise InputError(
                "The variants on chromosome X have DS but no GT, and are too few to show which "
                "samples are haploid. Keep GT in the VCF, or pass the whole chromosome, or pass a "
                "matrix of dosages in which males range from 0 to 2."
            )
        return rows, np.zeros(genotypes.dosages.shape[1], bool)
    is_hemizygous = segments == main_segment
    for segment in set(np.unique(segments)) - {main_segment, *_PAR_SEGMENTS}:
        values = _read_evenly(genotypes.dosages, rows[segments == segment])
        if not (values[:, is_haploid] > MAX_HAPLOID_DOSAGE).any():
            is_hemizygous |= segments == segment
    return rows[is_hemizygous], is_haploid


def _read_evenly(dosages: Dosages, rows: np.ndarray) -> np.ndarray:
    return dosages.read(rows[:: -(-len(rows) // _MAX_INSPECTED_VARIANTS)])


def _classify_samples(values: np.ndarray) -> np.ndarray | None:
    """Return a mask of the haploid columns of variants × samples, or None if that is undecided.

    A sample is haploid if it has no dosage above 1, although a diploid one nearly always would.
    """
    excess_counts = (values > MAX_HAPLOID_DOSAGE).sum(axis=0)
    is_bounded = excess_counts <= _MAX_RELATIVE_EXCESS_COUNT * np.quantile(excess_counts, 0.9)
    if not is_bounded.any():
        return is_bounded
    bounded_means = pd.DataFrame(values[:, is_bounded]).mean(axis=1).to_numpy()
    if is_bounded.all():
        homozygote_count = len(is_bounded) * np.nansum((bounded_means / 2) ** 2)
        return is_bounded if homozygote_count > _MIN_EXPECTED_HOMOZYGOTES else None

    bounded_count, other_count = is_bounded.sum(), (~is_bounded).sum()
    error_count = other_count * _estimate_zero_probability(excess_counts[~is_bounded])
    # Linkage disequilibrium also divides diploid samples, but into groups whose allele frequencies
    # differ. Those of males and females agree.
    other_frequencies = pd.DataFrame(values[:, ~is_bounded]).mean(axis=1).to_numpy() / 2
    frequencies = np.average(
        [bounded_means, other_frequencies], 0, [bounded_count, 2 * other_count]
    )
    variances = frequencies * (1 - frequencies) * (1 / bounded_count + 1 / (2 * other_count))
    is_variable = variances > 0
    chi_squares = (bounded_means - other_frequencies)[is_variable] ** 2 / variances[is_variable]
    is_consistent = chi_squares.sum() < _MAX_MEAN_CHI_SQUARE * len(chi_squares)
    if is_consistent and error_count < _MAX_ERROR_RATE * bounded_count:
        return is_bounded
    return np.zeros_like(is_bounded) if is_bounded.mean() <= _MAX_ERROR_RATE else None


def _estimate_zero_probability(counts: np.ndarray) -> float:
    """Return P(0) of the negative binomial or Poisson distribution with the moments of `counts`."""
    mean, variance = counts.mean(), counts.var()
    if variance <= mean:
        return float(np.exp(-mean))
    return float((mean / variance) ** (mean**2 / (variance - mean)))


class _DoubledDosages:
    """A view that doubles some samples at some rows, except where one of them exceeds 1."""

    def __init__(self, base: Dosages, rows: np.ndarray, is_haploid: np.ndarray) -> None:
        self._base = base
        self._is_doubled_row = np.isin(np.arange(base.shape[0]), rows)
        self._is_haploid = is_haploid
        self.portable = base.portable
        self.shape = base.shape

    def read(self, rows: np.ndarray) -> np.ndarray:
        values = self._base.read(rows)
        is_doubled = self._is_doubled_row[rows]
        if not is_doubled.any():
            return values
        is_doubled &= ~(values[:, self._is_haploid] > MAX_HAPLOID_DOSAGE).any(axis=1)
        return np.where(is_doubled[:, None] & self._is_haploid, np.minimum(2 * values, 2), values)

    def fingerprint(self) -> str:
        return f"{self._base.fingerprint()} {np.flatnonzero(self._is_haploid).tolist()}"
