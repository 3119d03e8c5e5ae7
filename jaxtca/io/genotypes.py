"""`Genotypes`: variants, samples and dosages, independent of the file format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxtca.diagnostics import Diagnostic
from jaxtca.errors import InputError
from jaxtca.io.chromosomes import ChromosomeSet, normalize_chromosome
from jaxtca.io.genome_builds import BuildEvidence
from jaxtca.io.matrix import as_slice, gather_rows

# Imputed dosages are rounded to two or three decimals, so they can lie just outside their range.
DOSAGE_TOLERANCE = 0.011
MAX_HAPLOID_DOSAGE = 1 + DOSAGE_TOLERANCE
NO_CONTIGS = ChromosomeSet(())
_CATEGORY_TYPE = pa.dictionary(pa.int32(), pa.large_string())
VARIANT_SCHEMA = pa.schema(
    {
        "variant": pa.large_string(),
        "chromosome": _CATEGORY_TYPE,
        "position": pa.int64(),
        "effect_allele": _CATEGORY_TYPE,
        "other_allele": _CATEGORY_TYPE,
    }
)


class Dosages(Protocol):
    """Variants × samples: copies of the effect allele, with NaN for a missing call.

    The members have the same meaning as those of `Matrix`.
    """

    portable: bool

    @property
    def shape(self) -> tuple[int, int]: ...

    def read(self, rows: np.ndarray) -> np.ndarray: ...

    def fingerprint(self) -> str: ...


@dataclass(frozen=True, repr=False)
class Genotypes:
    """Dosages with their variant and sample labels.

    Attributes:
        dosages: The values, which are read on demand.
        variants: The columns of `VARIANT_SCHEMA`, with position 0 if it is unknown. The index is
            the row number in `dosages`, because variant IDs are not unique in real files.
        samples: Unique string IDs, or None for an unlabelled array.
        notes: What was dropped or ignored on opening.
        contigs: The chromosomes that the file declares, and whether their names are literal.
        build: The genome build of the positions, if it is known.
        chromosomes_without_ploidy: Those on which a haploid carrier may have the dosage 1, not 2.
        is_vcf: Whether the dosages are from a VCF file.
    """

    dosages: Dosages
    variants: pd.DataFrame
    samples: pd.Index | None
    notes: tuple[Diagnostic, ...] = ()
    contigs: ChromosomeSet = NO_CONTIGS
    build: BuildEvidence | None = None
    chromosomes_without_ploidy: tuple[str, ...] = ()
    is_vcf: bool = False

    def select_samples(self, columns: np.ndarray, ids: pd.Index) -> "Genotypes":
        """Return a view of the samples at the indices `columns`, relabelled with `ids`."""
        return replace(self, dosages=_DosageColumnView(self.dosages, columns), samples=ids)


def build_variant_batch(*columns: object) -> pa.Table:
    """Build a table with `VARIANT_SCHEMA` from its `columns`, in that order."""
    value_types = [getattr(field.type, "value_type", field.type) for field in VARIANT_SCHEMA]
    arrays = [
        pa.array(column).cast(value_type)
        for column, value_type in zip(columns, value_types, strict=True)
    ]
    return pa.table(arrays, names=VARIANT_SCHEMA.names).cast(VARIANT_SCHEMA)


def build_variant_frame(batches: Sequence[pa.Table]) -> pd.DataFrame:
    """Concatenate tables with `VARIANT_SCHEMA` into a DataFrame."""
    # Arrow strings take a fifth of the memory of Python strings, for millions of IDs.
    dtypes = {pa.large_string(): pd.StringDtype("pyarrow")}
    table = pa.concat_tables([VARIANT_SCHEMA.empty_table(), *batches])
    return table.to_pandas(types_mapper=dtypes.get)


def concatenate_genotypes(parts: Sequence[Genotypes], names: Sequence[str]) -> Genotypes:
    """Concatenate the variants of the files called `names`, such as one for each chromosome.

    A variant that an earlier file has too is excluded, as where imputed chunks overlap.

    Raises:
        InputError: If the files' samples or builds differ, or a file only repeats earlier ones.
    """
    samples = parts[0].samples
    if samples is None or not all(samples.equals(part.samples) for part in parts):
        raise InputError("The genotype files must have the same samples, in the same order.")
    files_by_build = {
        part.build.name: name for part, name in zip(parts, names, strict=True) if part.build
    }
    if len(files_by_build) > 1:
        builds = "; ".join(f"{name} is in {build}" for build, name in files_by_build.items())
        raise InputError(f"The genotype files must be in one genome build, but {builds}.")
    tables = [pa.Table.from_pandas(part.variants, VARIANT_SCHEMA) for part in parts]
    variants = build_variant_frame([table.replace_schema_metadata() for table in tables])
    file_indices = np.repeat(np.arange(len(parts)), list(map(len, tables)))
    is_repeated = _find_repeated_variants(variants, file_indices)
    notes = [note for part in parts for note in part.notes]
    if repeated_count := int(is_repeated.sum()):
        if len(redundant := np.setdiff1d(file_indices, file_indices[~is_repeated])):
            raise InputError(
                f"The genotypes are given twice: the files before {names[redundant[0]]} have all "
                "its variants."
            )
        text = f"Excluded {repeated_count:,} variants that an earlier genotype file has too."
        notes.append(Diagnostic("variants_repeated", text, item_count=repeated_count))
    return Genotypes(
        dosages=_ConcatenatedDosages(
            [part.dosages for part in parts], np.flatnonzero(~is_repeated)
        ),
        variants=variants[~is_repeated].reset_index(drop=True),
        samples=samples,
        notes=tuple(notes),
        contigs=ChromosomeSet(
            {label for part in parts for label in part.contigs.labels},
            all(part.contigs.is_literal for part in parts),
        ),
        build=next((part.build for part in parts if part.build), None),
        chromosomes_without_ploidy=tuple(
            dict.fromkeys(label for part in parts for label in part.chromosomes_without_ploidy)
        ),
        is_vcf=any(part.is_vcf for part in parts),
    )


def _find_repeated_variants(variants: pd.DataFrame, file_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the variants whose locus and pair of alleles are in an earlier file."""
    chromosomes = variants["chromosome"].map(normalize_chromosome).astype("category")
    keys = pd.DataFrame({"chromosome": chromosomes.cat.codes, "position": variants["position"]})
    keys = keys[keys.duplicated(keep=False) & (keys["position"] > 0)]
    candidates = variants.loc[keys.index]
    alleles = np.sort(candidates[["effect_allele", "other_allele"]].to_numpy(object), axis=1)
    # Variants without alleles are identified by their IDs.
    keys = keys.assign(
        first=np.where(alleles[:, 1] == "", candidates["variant"].to_numpy(object), alleles[:, 0]),
        second=alleles[:, 1],
    )
    files = pd.Series(file_indices[keys.index], keys.index)
    first_files = files.groupby([keys[name] for name in keys]).transform("min")
    return (files > first_files).reindex(variants.index, fill_value=False).to_numpy(bool)


class _DosageColumnView:
    def __init__(self, base: Dosages, columns: np.ndarray) -> None:
        self._base = base
        self._columns = columns
        self.portable = base.portable

    @property
    def shape(self) -> tuple[int, int]:
        return self._base.shape[0], len(self._columns)

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._base.read(rows)[:, as_slice(self._columns)]

    def fingerprint(self) -> str:
        return f"{self._base.fingerprint()} {self._columns.tolist()}"


class _ConcatenatedDosages:
    def __init__(self, parts: Sequence[Dosages], rows: np.ndarray) -> None:
        self._parts = parts
        self._rows = rows
        self._row_boundaries = np.cumsum([0, *(part.shape[0] for part in parts)])
        self.portable = all(part.portable for part in parts)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self._rows), self._parts[0].shape[1]

    def read(self, rows: np.ndarray) -> np.ndarray:
        return gather_rows(
            self._rows[rows],
            self._row_boundaries,
            lambda part_index, part_rows: self._parts[part_index].read(part_rows),
            np.empty((len(rows), self.shape[1])),
        )

    def fingerprint(self) -> str:
        return " ".join(part.fingerprint() for part in self._parts)
