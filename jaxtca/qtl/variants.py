"""Select the variants to test, and build the columns that describe them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.concurrency import map_threaded
from jaxtca.data.site_annotations import get_genome
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine
from jaxtca.errors import InputError
from jaxtca.io.genome_builds import HUMAN_BUILDS
from jaxtca.io.genotypes import DOSAGE_TOLERANCE, Dosages, Genotypes
from jaxtca.messages import Message, Parameter, format_name_list
from jaxtca.qtl.ploidy import double_haploid_dosages
from jaxtca.qtl.windows import MISSING_LOCUS, CisWindows, encode_loci, find_windows
from jaxtca.resources import get_core_count

# The customary limit on the variance of imputed dosages, relative to that of genotypes: the r² of
# MaCH (Li et al. 2010). An effect per allele is extrapolated from nearly constant dosages.
_MIN_RELATIVE_VARIANCE = 0.3
# This covers the C, the G after it, and the base before it, into which the type I probes of one
# strand extend.
MAX_ARTIFACT_DISTANCE_BP = 1
_CHUNK_VALUE_COUNT = 1 << 19


class _DosageStatistics(NamedTuple):
    """Statistics of each variant's non-missing dosages."""

    total: np.ndarray
    sum_of_squares: np.ndarray
    call_count: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray


@dataclass(frozen=True)
class TestedVariants:
    """The genotypes of the analysed samples, with the loci of the variants that are tested.

    Attributes:
        genotypes: All variants, including those that are not tested.
        frequencies: Each variant's effect allele frequency, or NaN if it is near no site.
        variant_loci: Each variant's locus, or `MISSING_LOCUS` if it is not tested.
        site_loci: Each site's locus, in the same encoding.
    """

    genotypes: Genotypes
    frequencies: np.ndarray
    variant_loci: np.ndarray
    site_loci: np.ndarray

    def find_windows(self, window_bp: int) -> CisWindows:
        """Find the tested variants within `window_bp` of each site."""
        return find_windows(self.site_loci, self.variant_loci, window_bp)

    def describe_pairs(self, site_rows: np.ndarray, variant_rows: np.ndarray) -> pd.DataFrame:
        """Build the variant columns of a result, for pairs of rows in the betas and genotypes."""
        variants = self.genotypes.variants.iloc[variant_rows].reset_index(drop=True)
        effect_alleles = _to_string_series(variants["effect_allele"])
        other_alleles = _to_string_series(variants["other_allele"])
        distances = self.variant_loci[variant_rows] - self.site_loci[site_rows]
        return pd.DataFrame(
            {
                "variant": _get_variant_names(variants),
                "variant_position": variants["position"].astype("Int64"),
                "distance": pd.array(distances, "Int64"),
                "effect_allele": effect_alleles.where(effect_alleles != ""),
                "other_allele": other_alleles.where(other_alleles != ""),
                "frequency": self.frequencies[variant_rows],
            }
        )


def _to_string_series(column: pd.Series) -> pd.Series:
    return pd.Series(column.to_numpy(object), column.index, "string")


def _get_variant_names(variants: pd.DataFrame) -> pd.Series:
    """Return the IDs, with CHROMOSOME:POSITION:OTHER:EFFECT for a variant whose ID is "."."""
    names = _to_string_series(variants["variant"])
    unnamed = variants[(names == ".").to_numpy(bool)]
    fields = unnamed[["chromosome", "position", "other_allele", "effect_allele"]].to_numpy(object)
    names.loc[unnamed.index] = [":".join(map(str, row)) for row in fields]
    return names


def select_variants(
    genotypes: Genotypes,
    site_annotations: pd.DataFrame,
    window_bp: int,
    min_maf: float,
    engine: Engine,
    diagnostics: Diagnostics,
) -> TestedVariants:
    """Select the variants within `window_bp` of a site whose MAF is at least `min_maf`.

    The minor allele frequency is that in the samples of `genotypes`. Variants whose dosages are
    nearly constant are excluded too.

    Raises:
        InputError: If no variant qualifies, or a dosage is outside [0, 2].
    """
    variants = genotypes.variants
    build = genotypes.build.name if genotypes.build else get_genome(site_annotations)
    is_human = build in HUMAN_BUILDS
    site_loci, variant_loci = encode_loci(site_annotations, variants, genotypes.contigs, is_human)
    if len(unlocated := variants["variant"][variant_loci == MISSING_LOCUS]):
        diagnostics.record_warning(
            "variants_without_position",
            f"Excluded {len(unlocated):,} variants without a position: "
            f"{format_name_list(unlocated, 3)}.",
            item_count=len(unlocated),
        )
    cis_rows = find_windows(site_loci, variant_loci, window_bp).variant_rows
    if not len(cis_rows):
        raise InputError(
            f"No variant is within {window_bp:,} bases of a site. The sites are on the chromosomes "
            f"{format_name_list(site_annotations['chromosome'].dropna().unique())}, and the "
            f"variants on {format_name_list(variants['chromosome'].dropna().unique())}."
        )

    genotypes = double_haploid_dosages(genotypes, cis_rows, is_human, diagnostics)
    statistics = _compute_dosage_statistics(genotypes.dosages, cis_rows, engine)
    _validate_dosage_range(statistics, variants["variant"], cis_rows)
    cis_frequencies = statistics.total / np.maximum(2 * statistics.call_count.astype(float), 1)
    maf = np.minimum(cis_frequencies, 1 - cis_frequencies)
    is_polymorphic = statistics.maximum > statistics.minimum
    is_selected = ((maf >= min_maf) | np.isclose(maf, min_maf)) & is_polymorphic
    sample_count = genotypes.dosages.shape[1]
    _report_frequency_filter(is_selected, min_maf, diagnostics)
    variances = statistics.sum_of_squares / np.maximum(statistics.call_count, 1)
    variances = variances - (2 * cis_frequencies) ** 2
    is_uninformative = is_selected & (variances < _MIN_RELATIVE_VARIANCE * 2 * maf * (1 - maf))
    is_selected &= ~is_uninformative
    _report_variance_filter(
        is_selected, variants["variant"].iloc[cis_rows[is_uninformative]], diagnostics
    )
    _report_missing_calls(statistics.call_count[is_selected], sample_count, diagnostics)

    frequencies = np.full(len(variants), np.nan)
    frequencies[cis_rows] = cis_frequencies
    tested_rows = cis_rows[is_selected]
    tested_loci = np.full(len(variants), MISSING_LOCUS)
    tested_loci[tested_rows] = variant_loci[tested_rows]
    return TestedVariants(genotypes, frequencies, tested_loci, site_loci)


def _compute_dosage_statistics(
    dosages: Dosages, rows: np.ndarray, engine: Engine
) -> _DosageStatistics:
    """Reduce the dosages on the host, which is faster than transferring them to a device."""
    chunk_size = max(_CHUNK_VALUE_COUNT // dosages.shape[1], 1)
    statistics = _DosageStatistics(*np.empty((5, len(rows)), np.float32))

    def reduce_chunk(start: int) -> int:
        chunk = slice(start, start + chunk_size)
        values = dosages.read(rows[chunk])
        is_missing = np.isnan(values)
        observed = np.where(is_missing, 0, values)
        statistics.total[chunk] = observed.sum(axis=1)
        statistics.sum_of_squares[chunk] = np.vecdot(observed, observed)
        statistics.call_count[chunk] = values.shape[1] - is_missing.sum(axis=1, dtype=np.int32)
        statistics.minimum[chunk] = np.fmin.reduce(values, axis=1)
        statistics.maximum[chunk] = np.fmax.reduce(values, axis=1)
        return len(values)

    starts = range(0, len(rows), chunk_size)
    with engine.create_progress_bar("Counting alleles", len(rows), "variants") as progress_bar:
        for variant_count in map_threaded(reduce_chunk, starts, get_core_count()):
            progress_bar.update(variant_count)
    return statistics


def _validate_dosage_range(
    statistics: _DosageStatistics, names: pd.Series, rows: np.ndarray
) -> None:
    minimum = statistics.minimum
    maximum = statistics.maximum
    is_invalid = (minimum < -DOSAGE_TOLERANCE) | (maximum > 2 + DOSAGE_TOLERANCE)
    if is_invalid.any():
        raise InputError(
            "Dosages must lie between 0 and 2, but those of "
            f"{format_name_list(names.iloc[rows[is_invalid]], 3)} range from "
            f"{minimum[is_invalid].min():g} to {maximum[is_invalid].max():g}. "
            + _describe_dosage_codes(np.nanmin(minimum), np.nanmax(maximum))
        )


def _describe_dosage_codes(minimum: float, maximum: float) -> str:
    """Return advice for dosages that have this range over all variants."""
    if (minimum, maximum) == (1, 3):
        return "They look like the codes 1, 2 and 3: subtract 1."
    if (minimum, maximum) == (-1, 1):
        return "They look like the codes -1, 0 and 1: add 1."
    advice = "If that is a code for a missing call, replace it with NA."
    if maximum == 3:
        advice += " If instead the genotypes are 1, 2 and 3, replace the other code and subtract 1."
    return advice


def _report_frequency_filter(
    is_selected: np.ndarray, min_maf: float, diagnostics: Diagnostics
) -> None:
    """Record the excluded variants, or raise if no variant is selected."""
    reason = Message(
        "are monomorphic or have a minor allele frequency below ", Parameter("min_maf", min_maf)
    )
    if not is_selected.any():
        raise InputError(f"All {len(is_selected):,} variants near the sites ", reason, ".")
    if excluded_count := int(np.count_nonzero(~is_selected)):
        diagnostics.record_warning(
            "variants_below_min_maf",
            f"Excluded {excluded_count:,} of {len(is_selected):,} variants that ",
            reason,
            ".",
            item_count=excluded_count,
        )


def _report_variance_filter(
    is_selected: np.ndarray, excluded_ids: pd.Series, diagnostics: Diagnostics
) -> None:
    """Record the variants with nearly constant dosages, or raise if no variant remains."""
    description = (
        f"{len(excluded_ids):,} variants whose dosages are nearly constant, with an imputation r² "
        f"below {_MIN_RELATIVE_VARIANCE}: {format_name_list(excluded_ids, 3)}."
    )
    if not is_selected.any():
        raise InputError(f"No variant is left to test after excluding {description}")
    if len(excluded_ids):
        diagnostics.record_warning(
            "variants_nearly_constant", f"Excluded {description}", item_count=len(excluded_ids)
        )


def _report_missing_calls(
    call_counts: np.ndarray, sample_count: int, diagnostics: Diagnostics
) -> None:
    if missing_count := int((sample_count - call_counts).sum(dtype=float)):
        proportion = missing_count / (sample_count * len(call_counts))
        diagnostics.record_warning(
            "genotype_calls_imputed",
            f"Imputed {missing_count:,} missing calls ({proportion:.2%}) by their variant's mean "
            "dosage.",
            item_count=missing_count,
        )
