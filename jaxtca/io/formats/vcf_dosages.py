"""Compute the dosages of a VCF record from its GT, DS, HDS and GP fields."""

from functools import cache
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from jaxtca.errors import InputError
from jaxtca.io.detect.cell_values import parse_numbers
from jaxtca.io.genotypes import MAX_HAPLOID_DOSAGE

DOSAGE_FIELDS = ("DS", "HDS", "GP")
# Allele codes in cyvcf2's calls, which are padded to the record's largest ploidy.
_MISSING_ALLELE = -1
_PADDING_ALLELE = -2
_UNKNOWN_PLOIDY = 0


class DosageDecoder:
    """Converts consecutive records to dosages from 0 to 2, whatever each sample's ploidy.

    Attributes:
        ignored_count: The number of records whose DS does not have a value for each ALT allele.
        chromosomes_without_ploidy: Those with a record whose DS has no GT to give its scale.
    """

    def __init__(self, sample_count: int) -> None:
        self.ignored_count = 0
        self.chromosomes_without_ploidy: set[str] = set()
        self._chromosome = ""
        # Each sample's ploidy in its latest call. A missing call is "." or "./." at any ploidy.
        self._ploidies = np.full(sample_count, _UNKNOWN_PLOIDY)
        # Most writers give a haploid DS from 0 to 1, but some from 0 to 2.
        self._is_haploid_ds_doubled = False

    def decode_record(self, record: Any) -> np.ndarray:
        """Return ALT alleles × samples, from the first of DS, GT, HDS and GP that has a value.

        Raises:
            InputError: If the record has none of those fields.
        """
        if self._chromosome != record.CHROM:
            self._chromosome = record.CHROM
            self._ploidies[:] = _UNKNOWN_PLOIDY
        fields = record.FORMAT
        calls = self._read_calls(record) if "GT" in fields else None
        dosages = self._decode_allele_dosages(record) if "DS" in fields else None
        if calls is not None and _is_incomplete(dosages):
            dosages = _fill_missing(dosages, self._count_alleles(calls, len(record.ALT)))
        for name, decode in (("HDS", _decode_haplotype_dosages), ("GP", _decode_probabilities)):
            if name in fields and _is_incomplete(dosages):
                dosages = _fill_missing(dosages, decode(_read_field(record, name), len(record.ALT)))
        if dosages is None:
            raise InputError(
                f"The variant at {record.CHROM}:{record.POS} has the fields {':'.join(fields)}, "
                "but needs GT, GP, or DS with a value for each ALT allele. Call genotypes from "
                "likelihoods with bcftools call, or split the alleles with bcftools norm."
            )
        return dosages

    def _read_calls(self, record: Any) -> np.ndarray:
        """Return the allele codes as ploidy × samples, and update the samples' ploidies."""
        calls = np.ascontiguousarray(record.genotype.array()[:, :-1].T)  # the last is the phase
        if calls.min() >= 0:
            self._ploidies[:] = len(calls)
        else:
            ploidies = (calls != _PADDING_ALLELE).sum(axis=0)
            np.copyto(self._ploidies, ploidies, where=_is_called(calls))
        return calls

    def _count_alleles(self, calls: np.ndarray, allele_count: int) -> np.ndarray:
        alleles = np.arange(1, allele_count + 1)[:, None, None]
        counts = (calls == alleles).sum(axis=1, dtype=np.float32)
        if len(calls) == 2 and calls.min() >= 0:
            return counts
        return counts * np.where(_is_called(calls), 2 / np.maximum(self._ploidies, 1), np.nan)

    def _decode_allele_dosages(self, record: Any) -> np.ndarray | None:
        values = _read_field(record, "DS")
        if len(values) == len(record.ALT) + 1:  # Number=R starts with REF
            values = values[1:]
        if len(values) != len(record.ALT):
            self.ignored_count += not np.isnan(values).all()
            return None
        ploidies = self._ploidies
        if not ploidies.any():
            self.chromosomes_without_ploidy.add(record.CHROM)
        if (ploidies == 2).all():
            return values
        is_haploid = ploidies == 1
        self._is_haploid_ds_doubled |= bool((values[:, is_haploid] > MAX_HAPLOID_DOSAGE).any())
        is_scaled = (ploidies > 2) | (is_haploid & (not self._is_haploid_ds_doubled))
        return values * np.where(is_scaled, 2 / np.maximum(ploidies, 1), 1)


def _is_called(calls: np.ndarray) -> np.ndarray:
    return (calls[0] >= 0) & (calls != _MISSING_ALLELE).all(axis=0)


def _is_incomplete(dosages: np.ndarray | None) -> bool:
    return dosages is None or bool(np.isnan(dosages).any())


def _fill_missing(values: np.ndarray | None, fallback: np.ndarray | None) -> np.ndarray | None:
    if values is None or fallback is None:
        return fallback if values is None else values
    return np.where(np.isnan(values), fallback, values)


def _read_field(record: Any, name: str) -> np.ndarray:
    """Return a FORMAT field of any declared type as values × samples, with NaN for absent ones."""
    values = record.format(name)
    if values.dtype.kind == "i":
        # htslib reserves the most negative integers for missing values and padding.
        return np.where(values < 0, np.nan, values).T
    if values.dtype.kind == "f":
        return np.array(values.T)
    cells = [cell.split(",") for cell in values.tolist()]
    width = max(map(len, cells))
    padded = [item for cell in cells for item in (*cell, *[""] * (width - len(cell)))]
    return parse_numbers(padded).values.reshape(-1, width).T


def _decode_haplotype_dosages(values: np.ndarray, allele_count: int) -> np.ndarray | None:
    """Return twice the mean over the haplotypes that a sample has, at a biallelic record."""
    if allele_count != 1:
        return None
    with np.errstate(invalid="ignore"):
        return (2 * np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0))[None]


def _decode_probabilities(values: np.ndarray, allele_count: int) -> np.ndarray:
    """Return the expected dosages. The number of a sample's probabilities gives its ploidy."""
    # VCF 4.2 defines GP as phred-scaled. Imputation programs and VCF 4.3 use probabilities.
    if (values > MAX_HAPLOID_DOSAGE).any():
        values = 10 ** (-values / 10)
    value_counts = np.isfinite(values).sum(axis=0)
    dosages = np.full((allele_count, values.shape[1]), np.nan)
    for ploidy in (1, 2):
        genotype_dosages = _list_genotype_dosages(allele_count, ploidy)
        genotype_count = genotype_dosages.shape[1]
        if (has_ploidy := value_counts == genotype_count).any():
            probabilities = values[:genotype_count, has_ploidy]
            with np.errstate(invalid="ignore"):  # 0,0,0 is a missing call
                dosages[:, has_ploidy] = genotype_dosages @ (probabilities / probabilities.sum(0))
    return dosages


@cache
def _list_genotype_dosages(allele_count: int, ploidy: int) -> np.ndarray:
    """Return ALT alleles × genotypes, in VCF's order: 0/0, 0/1, 1/1, 0/2, 1/2, 2/2 and so on."""
    genotypes = combinations_with_replacement(range(allele_count + 1), ploidy)
    ordered = np.array(sorted(genotypes, key=lambda genotype: genotype[::-1]))
    return 2 * (ordered == np.arange(1, allele_count + 1)[:, None, None]).mean(axis=2)
