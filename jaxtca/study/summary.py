"""A study's summary statistics, which `meta` pools. A summary holds no data of any one sample.

It is a Parquet table with one row per site. Its provenance holds the format version, the column
names, the JSON form of a `SummaryHeader` and, from version 2, a checksum of those and the values.
It holds none of the study's notes or options.
"""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from jaxtca.association.associate import AssociationResult
from jaxtca.association.effect_columns import BULK_TERM, EffectQuantity, get_effect_columns
from jaxtca.association.effects import AlternativeTest, CellTypeEffects
from jaxtca.cell_type_calls.findings import ANNOTATION_COLUMNS
from jaxtca.confounders.hidden_factors import FactorSelection
from jaxtca.data.aliases import PathLike
from jaxtca.errors import InputError
from jaxtca.io.input_files import track_input_files
from jaxtca.io.source_file import SourceFile, resolve_source_file, translate_read_errors
from jaxtca.io.table_checksum import compute_table_checksum
from jaxtca.io.write.provenance import create_provenance
from jaxtca.io.write.tables import write_table
from jaxtca.linalg.packed import get_pair_indices
from jaxtca.messages import format_name_list
from jaxtca.study.disclosure import validate_effect_disclosure
from jaxtca.study.estimand import Estimand, classify_estimand
from jaxtca.study.file_names import OVERVIEW_FILE
from jaxtca.study.flags import has_multimodal_flag
from jaxtca.study.result import Study

SUMMARY_FILE_NAME = "summary.parquet"
# The Boolean column that marks multimodal sites.
MULTIMODAL_COLUMN = "gap"
_FORMAT_VERSION = 2
_CHECKSUM_KEY = "checksum"
_FACTORS_LABEL = "hidden factors"
_PROVENANCE_FUNCTION = "summary"
EXPECTED_PATH_ADVICE = f"Pass an output directory of ewas, or its {SUMMARY_FILE_NAME}."

# From a key in the file to the attribute that holds it. The keys are part of the format.
_CODING_ATTRIBUTES = {
    "name": "name",
    "reference": "reference",
    "columns": "columns",
    "codes": "codes",
    "sd": "std",
}
_CODING_KEY = "coding"
_HEADER_ATTRIBUTES = {
    "cell_types": "cell_types",
    "samples": "sample_count",
    "df": "residual_df",
    "bounded": "bounded",
    "adjusted_for": "adjusted_for",
    "inflation": "inflation",
    "design_effect": "design_effect",
    "likeness": "cell_type_correlation",
    "fraction_effects": "fraction_effects",
    "fraction_errors": "fraction_errors",
}
# The keys that format version 1 lacks.
_OPTIONAL_HEADER_ATTRIBUTES = {name: name for name in ("genome", "estimand", "alternatives")}


@dataclass(frozen=True)
class PhenotypeCoding:
    """The encoding of a phenotype as design columns.

    Attributes:
        name: The name of the phenotype.
        reference: The reference level, or None for a numeric phenotype.
        columns: The other levels, or the name of a numeric phenotype.
        codes: The values of a numeric phenotype that has exactly two, in ascending order.
        std: The standard deviation of a numeric phenotype.
    """

    name: str
    reference: str | None
    columns: list[str]
    codes: list[float] = field(default_factory=list)
    std: float = 0.0

    def get_column_names(self, quantity: EffectQuantity, term: str = BULK_TERM) -> list[str]:
        """Return the names of the result columns for a cell type or "bulk", one per level."""
        return get_effect_columns(quantity, term, self.columns)


@dataclass(frozen=True)
class SummaryHeader:
    """The study-level statistics of a summary.

    Attributes:
        coding: The encoding of the phenotype.
        cell_types: The names of the cell types, in the order of the effect columns.
        sample_count: The number of samples that were tested.
        residual_df: The degrees of freedom of a site's variance.
        bounded: Whether the values were betas.
        adjusted_for: Labels of the covariates, groupings and hidden factors, for display.
        inflation: The genomic inflation factor of the bulk test.
        design_effect: The number of hits that count as one, because their errors are correlated.
        cell_type_correlation: The correlation over sites of the cell types' mean methylation.
        fraction_effects: The phenotype's effects on the fractions, as cell types × levels.
        fraction_errors: The standard errors of `fraction_effects`.
        genome: The build of the positions, if it is known.
        estimand: What the reported effects estimate, as `classify_estimand` defines it.
        alternatives: The tests, of the "direct" or the "total" effect, that differ from the
            reported one. Their columns have that name as a prefix.
        is_external: Whether this describes another program's table of bulk effects, which states
            neither its phenotype's coding nor its scale.
    """

    coding: PhenotypeCoding
    cell_types: list[str]
    sample_count: int
    residual_df: float
    bounded: bool
    adjusted_for: list[str]
    inflation: float
    design_effect: float
    cell_type_correlation: list[list[float]]
    fraction_effects: list[list[float]]
    fraction_errors: list[list[float]]
    genome: str | None = None
    estimand: Estimand | None = None
    alternatives: list[FactorSelection] = field(default_factory=list)
    is_external: bool = False

    @property
    def effect_columns(self) -> list[str]:
        """The columns of the effects, ordered by cell type and then by level."""
        return get_effect_columns("effect", self.cell_types, self.coding.columns)

    @property
    def covariance_columns(self) -> list[str]:
        """The columns of the upper triangle of the effects' covariance, row by row."""
        rows, columns = get_pair_indices(len(self.effect_columns))
        return [f"cov_{row + 1}_{column + 1}" for row, column in zip(rows, columns, strict=True)]

    @property
    def bulk_columns(self) -> list[str]:
        """The columns of the bulk effects and their standard errors."""
        return [*self.coding.get_column_names("effect"), *self.coding.get_column_names("se")]

    @property
    def statistic_columns(self) -> list[str]:
        """The numeric and Boolean columns other than the cell types' effects and covariance."""
        return ["n", *self.bulk_columns, "p_bulk", "p_differ", MULTIMODAL_COLUMN]

    @property
    def alternative_columns(self) -> list[str]:
        """The columns of `AlternativeTest.table`."""
        return ["p_any", "p_bulk", "p_differ", *self.bulk_columns]


class StudySummary(NamedTuple):
    """An open summary, whose columns are read on demand.

    Attributes:
        header: The study-level statistics.
        columns: The names of the columns other than "site", which holds the site IDs.
        read: Returns the requested columns, with a default index.
    """

    header: SummaryHeader
    columns: list[str]
    read: Callable[[list[str]], pd.DataFrame]

    def read_effects(self) -> CellTypeEffects:
        """Read every site's effects by cell type and level, with their covariance."""
        header = self.header
        estimates = self.read(header.effect_columns).to_numpy()
        shape = len(estimates), len(header.cell_types), len(header.coding.columns)
        packed_covariance = self.read(header.covariance_columns).to_numpy()
        return CellTypeEffects(estimates.reshape(shape), packed_covariance)

    def select_test(self, selection: FactorSelection) -> Self:
        """Return a view in which the columns of an alternative test replace the reported ones."""
        if selection not in self.header.alternatives:
            return self

        def read_columns(columns: list[str]) -> pd.DataFrame:
            prefixed = {name: f"{selection}_{name}" for name in columns}
            stored = {new if new in self.columns else name: name for name, new in prefixed.items()}
            return self.read(list(stored)).rename(columns=stored)

        return self._replace(read=read_columns)

    def read_alternatives(self, sites: pd.Index) -> dict[FactorSelection, AlternativeTest]:
        """Read `AssociationResult.alternatives`, and index its tables by `sites`."""
        views = {selection: self.select_test(selection) for selection in self.header.alternatives}
        columns = self.header.alternative_columns
        return {
            selection: AlternativeTest(view.read(columns).set_axis(sites), view.read_effects())
            for selection, view in views.items()
        }


@track_input_files
def write_summary(study: Study, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a study's summary statistics, so that `meta` can pool them at another institution.

    The file holds no sample ID, methylation value, note or path.

    Args:
        study: The result of `ewas` for one phenotype.
        path: The file to write. Its name must end in `.parquet`.
        overwrite: Whether an existing file may be replaced.

    Raises:
        InputError: If `study` is not a single study, its effects would disclose one person's
            methylation, or `path` has another extension or may not be replaced.

    Example:
        >>> jaxtca.write_summary(study, "leeds.parquet")
        >>> "effect_bulk" in pd.read_parquet("leeds.parquet")
        True
    """
    if not isinstance(study, Study):
        raise InputError(
            f"A summary describes one study from ewas, not a {type(study).__name__}. Of several "
            "phenotypes, pass studies[name]."
        )
    if not str(path).endswith(".parquet"):
        raise InputError(f"The file name of a summary must end in .parquet, not {str(path)!r}.")
    write_table(build_summary_table(study), path, overwrite=overwrite)


def build_summary_table(study: Study) -> pd.DataFrame:
    """Build the table that is saved as `summary.parquet`, with the header in its provenance."""
    validate_effect_disclosure(study.name, study.association.hypothesis, study.groups)
    table = study.table.copy(deep=False)
    table[MULTIMODAL_COLUMN] = has_multimodal_flag(table["flag"])
    header = _build_header(study)

    columns = {name: table[name].array for name in ANNOTATION_COLUMNS if name in table}
    columns |= {name: table[name].array for name in ("status", *header.statistic_columns)}
    columns |= _build_effect_columns(header, study.association.effects)
    for selection, test in study.association.alternatives.items():
        test_columns = {name: test.table[name].array for name in header.alternative_columns}
        test_columns |= _build_effect_columns(header, test.effects)
        columns |= {f"{selection}_{name}": column for name, column in test_columns.items()}
    summary = pd.DataFrame(columns, table.index.rename("site"), copy=False)
    provenance = create_provenance(_PROVENANCE_FUNCTION)
    provenance.update(version=_FORMAT_VERSION, header=_encode_header(header))
    summary.attrs["provenance"] = provenance
    return add_checksum(summary)


def add_checksum(table: pd.DataFrame) -> pd.DataFrame:
    """Return a summary table whose provenance has the names and the checksum of its columns."""
    table = table.copy(deep=False)
    provenance = deepcopy(table.attrs["provenance"])
    provenance["columns"] = list(table.columns)
    columns = [table.index, *(column for _, column in table.items())]
    provenance[_CHECKSUM_KEY] = _compute_checksum(provenance, columns)
    table.attrs = {"provenance": provenance}
    return table


def get_phenotype_coding(association: AssociationResult) -> PhenotypeCoding:
    """Return the encoding of the phenotype that `association` tested."""
    outcome = association.outcome
    phenotype = association.hypothesis.phenotype
    columns = list(map(str, phenotype.columns))
    if outcome.reference is not None:
        return PhenotypeCoding(outcome.name, outcome.reference, columns)
    distinct_values = np.unique(phenotype)
    codes = distinct_values.tolist() if len(distinct_values) == 2 else []
    return PhenotypeCoding(outcome.name, None, columns, codes, float(phenotype.iloc[:, 0].std()))


def wrap_summary_table(table: pd.DataFrame) -> StudySummary:
    """Wrap a table from `build_summary_table` in a `StudySummary`."""
    return wrap_summary_columns(_parse_header(table.attrs["provenance"]), table)


def wrap_summary_columns(header: SummaryHeader, table: pd.DataFrame) -> StudySummary:
    """Wrap a summary's columns, indexed by "site", in a `StudySummary`."""

    def read_columns(columns: list[str]) -> pd.DataFrame:
        selected = table[[name for name in columns if name != "site"]]
        return selected.reset_index(drop="site" not in columns)

    return StudySummary(header, list(table.columns), read_columns)


def is_summary_path(path: PathLike) -> bool:
    """Return whether `path` is a directory, or a file whose metadata declares it a summary."""
    return Path(path).expanduser().is_dir() or _is_summary(
        _read_provenance(resolve_source_file(path))
    )


def open_summary(path: PathLike) -> StudySummary:
    """Open the summary at `path`, or the one in that output directory of `ewas`.

    Raises:
        InputError: If there is no summary, it is damaged, or its format version is newer than
            this release's.
    """
    path = Path(path).expanduser()
    validate_single_phenotype(path)
    if path.is_dir() and not (path / SUMMARY_FILE_NAME).exists():
        raise InputError(
            f"{path} has no {SUMMARY_FILE_NAME}. Pass a directory that `jaxtca ewas` wrote. "
            "Version 0.1 wrote no summary, so rerun a study of that version."
        )
    file = resolve_source_file(path / SUMMARY_FILE_NAME if path.is_dir() else path)
    read_columns = partial(_read_columns, file)
    provenance = _read_provenance(file)
    with translate_read_errors(file):
        if not _is_summary(provenance):
            raise InputError(f"{path} is not a summary. {EXPECTED_PATH_ADVICE}")
        summary = StudySummary(_parse_header(provenance), provenance["columns"], read_columns)
        if provenance["version"] != 1 or _CHECKSUM_KEY in provenance:
            # One column is in memory at a time.
            columns = (read_columns([name])[name] for name in ("site", *summary.columns))
            if _compute_checksum(provenance, columns) != provenance.get(_CHECKSUM_KEY):
                raise InputError(
                    "The summary does not match its checksum, so it was damaged or edited after "
                    "ewas wrote it. Obtain a new copy."
                )
    return summary


def validate_single_phenotype(directory: Path) -> None:
    """Raise `InputError` if `directory` is the output of `ewas` for several phenotypes."""
    if (directory / OVERVIEW_FILE).is_file():
        subdirectories = sorted(path.parent for path in directory.glob(f"*/{SUMMARY_FILE_NAME}"))
        raise InputError(
            f"{directory} holds the studies of several phenotypes. Pass one of its "
            f"subdirectories: {format_name_list(subdirectories)}."
        )


def _build_effect_columns(header: SummaryHeader, effects: CellTypeEffects) -> dict[str, Any]:
    estimates = effects.estimate.reshape(len(effects.estimate), -1)
    names = [*header.effect_columns, *header.covariance_columns]
    return dict(zip(names, [*estimates.T, *effects.packed_covariance.T], strict=True))


def _read_columns(file: SourceFile, columns: list[str]) -> pd.DataFrame:
    with translate_read_errors(file):
        return pd.read_parquet(file.path, columns=columns, use_threads=False)


def _read_provenance(file: SourceFile) -> Any:
    return _read_columns(file, []).attrs.get("provenance") if file.format == "parquet" else None


def _is_summary(provenance: object) -> bool:
    return isinstance(provenance, dict) and provenance.get("function") == _PROVENANCE_FUNCTION


def _build_header(study: Study) -> SummaryHeader:
    cohort = study.model.cohort
    adjusted_for = [*cohort.cell_terms, *cohort.global_terms]
    adjusted_for += [f"clusters ({grouping.name})" for grouping in study.clusters.groupings]
    if factor_count := study.factors.shape[1]:
        adjusted_for.append(f"{_FACTORS_LABEL} ({factor_count})")

    def get_composition_values(quantity: EffectQuantity) -> list[list[float]]:
        columns = get_effect_columns(quantity, None, study.levels)
        return study.composition[columns].to_numpy().tolist()

    return SummaryHeader(
        coding=get_phenotype_coding(study.association),
        cell_types=study.cell_types,
        sample_count=len(study.groups),
        residual_df=float(study.association.whitened_design.strata.df[0]),
        bounded=cohort.bounded,
        adjusted_for=adjusted_for,
        inflation=study.table.attrs["inflation"]["bulk"],
        design_effect=study.table.attrs["design_effect"],
        cell_type_correlation=study.cell_type_correlation.tolist(),
        fraction_effects=get_composition_values("effect"),
        fraction_errors=get_composition_values("se"),
        genome=study.table.attrs["provenance"]["options"].get("genome"),
        estimand=classify_estimand(study),
        alternatives=list(study.association.alternatives),
    )


def _compute_checksum(
    provenance: Mapping[str, Any], columns: Iterable[pd.Series | pd.Index]
) -> str:
    metadata = {key: provenance[key] for key in ("version", "header", "columns")}
    return compute_table_checksum(metadata, columns)


def _encode_header(header: SummaryHeader) -> dict[str, Any]:
    coding = {key: getattr(header.coding, name) for key, name in _CODING_ATTRIBUTES.items()}
    attributes = _HEADER_ATTRIBUTES | _OPTIONAL_HEADER_ATTRIBUTES
    fields = {key: getattr(header, name) for key, name in attributes.items()}
    return {_CODING_KEY: coding, **fields}


def _parse_header(provenance: Mapping[str, Any]) -> SummaryHeader:
    if provenance["version"] > _FORMAT_VERSION:
        raise InputError(
            f"The summary has format version {provenance['version']}, and this jaxtca reads up to "
            f"{_FORMAT_VERSION}. Upgrade jaxtca."
        )
    saved = provenance["header"]
    coding = {name: saved[_CODING_KEY][key] for key, name in _CODING_ATTRIBUTES.items()}
    fields = {name: saved[key] for key, name in _HEADER_ATTRIBUTES.items()}
    fields |= {
        name: saved[key] for key, name in _OPTIONAL_HEADER_ATTRIBUTES.items() if key in saved
    }
    if "estimand" not in saved:
        # Version 1 has one test, whose hidden factors may have removed effects of the phenotype.
        labels = saved["adjusted_for"]
        has_factors = any(label.startswith(f"{_FACTORS_LABEL} (") for label in labels)
        fields["estimand"] = "direct" if has_factors else None
    return SummaryHeader(coding=PhenotypeCoding(**coding), **fields)
