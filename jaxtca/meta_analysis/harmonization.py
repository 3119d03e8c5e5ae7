"""Map the cohorts' cell types and phenotype codings to common ones, or reject the difference."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from numbers import Real
from typing import NamedTuple

import numpy as np

from jaxtca.data.aliases import CellTypes
from jaxtca.data.fraction_table import WHOLE_TISSUE
from jaxtca.errors import InputError
from jaxtca.messages import Message, Parameter, format_name_list
from jaxtca.study.summary import PhenotypeCoding, SummaryHeader

# Maps a cohort to a dict from its levels or numeric codes to the pooled levels.
type Recoding = Mapping[str, Mapping[str | float, str]]

# The standard deviations of years, decades, months and z-scores differ by more than this ratio.
# Those of most cohorts that use the same unit do not.
MAX_SD_RATIO = 4

_MERGE_ADVICE = Message(
    "Rename or merge them with ", Parameter("merge_cell_types", {"NAME": ["TYPE", "TYPE"]}), "."
)
_RECODE_ADVICE = Message(
    "Map a cohort's levels, or its two codes, to those of the other cohorts with ",
    Parameter("recode"),
    ".",
)


class HarmonizedCellTypes(NamedTuple):
    """The pooled cell types, and for each cohort the indicator matrix of its types × those."""

    names: list[str]
    mappings: dict[str, np.ndarray]


class HarmonizedCoding(NamedTuple):
    """The pooled coding, and for each cohort the matrix from the pooled effects to its own."""

    coding: PhenotypeCoding
    mappings: dict[str, np.ndarray]


def harmonize_cell_types(
    headers: Mapping[str, SummaryHeader], merge_cell_types: CellTypes
) -> HarmonizedCellTypes:
    """Rename each cohort's cell types. Types that get the same name share one pooled effect.

    An external table maps to no cell type, unless there is only one.

    Raises:
        InputError: If `merge_cell_types` is inconsistent, or the renamed types still differ.
    """
    cell_types = {name: header.cell_types for name, header in _exclude_external(headers).items()}
    new_names: dict[str, str] = {}
    for new_name, old_names in merge_cell_types.items():
        for old_name in [old_names] if isinstance(old_names, str) else old_names:
            if new_names.setdefault(old_name, new_name) != new_name:
                raise InputError(
                    Parameter("merge_cell_types"), f" assigns {old_name!r} to two cell types."
                )
    known_names = dict.fromkeys(name for names in cell_types.values() for name in names)
    _validate_known_names(new_names, known_names, "merge_cell_types", "cell types")
    renamed = {
        cohort: [new_names.get(name, name) for name in names]
        for cohort, names in cell_types.items()
    }
    pooled_names = [WHOLE_TISSUE]
    if renamed:
        pooled_names = _require_same_names(renamed, "cell types", _MERGE_ADVICE)
    external_mapping = np.full((1, len(pooled_names)), float(len(pooled_names) == 1))
    mappings = dict.fromkeys(headers, external_mapping) | {
        cohort: _build_indicator_matrix(names, pooled_names) for cohort, names in renamed.items()
    }
    return HarmonizedCellTypes(pooled_names, mappings)


def harmonize_codings(
    headers: Mapping[str, SummaryHeader],
    *,
    phenotype: str | None,
    reference_level: str | None,
    recode: Recoding,
    units: Mapping[str, float],
) -> HarmonizedCoding:
    """Find one coding of the phenotype for all cohorts. The keywords are those of `meta`.

    An external table is taken to have the pooled coding, times its unit.

    Raises:
        InputError: If the names, levels, reference levels or units differ, and the keywords do not
            resolve the difference.
    """
    codings = {name: header.coding for name, header in _exclude_external(headers).items()}
    _validate_known_names(recode, codings, "recode", "cohorts from ewas")
    _validate_known_names(units, headers, "units", "cohorts")
    _validate_units(units)
    if codings:
        own_units = {name: unit for name, unit in units.items() if name in codings}
        coding, mappings = _harmonize_stated_codings(
            codings, phenotype, reference_level, recode, own_units
        )
    else:
        name = phenotype or "phenotype"
        coding, mappings = PhenotypeCoding(name, reference_level, [name]), {}
    for name in (name for name in headers if name not in codings):
        if len(coding.columns) > 1:
            raise InputError(
                f"The table of {name!r} has one effect per site, but {coding.name!r} has "
                f"{len(coding.columns) + 1} levels. Merge them into two with ",
                Parameter("recode"),
                ".",
            )
        mappings[name] = np.array([[float(units.get(name, 1))]])
    return HarmonizedCoding(coding, mappings)


def _exclude_external(headers: Mapping[str, SummaryHeader]) -> dict[str, SummaryHeader]:
    return {name: header for name, header in headers.items() if not header.is_external}


def _validate_units(units: Mapping[str, float]) -> None:
    for cohort, unit in units.items():
        if not (isinstance(unit, Real) and np.isfinite(unit) and unit != 0):
            raise InputError(
                "In ",
                Parameter("units"),
                f", the unit of {cohort!r} must be a finite number other than 0, not {unit!r}.",
            )


def _harmonize_stated_codings(
    codings: Mapping[str, PhenotypeCoding],
    phenotype: str | None,
    reference_level: str | None,
    recode: Recoding,
    units: Mapping[str, float],
) -> HarmonizedCoding:
    names = {cohort: coding.name for cohort, coding in codings.items()}
    if phenotype is None and len({name.casefold() for name in names.values()}) > 1:
        raise InputError(
            f"The cohorts tested different phenotypes: {_format_cohorts_by_value(names)}. If these "
            "are the same variable, name it with ",
            Parameter("phenotype", "NAME"),
            ".",
        )
    name = phenotype or next(iter(names.values()))
    all_numeric = all(coding.reference is None for coding in codings.values())
    code_pairs = {tuple(coding.codes) for coding in codings.values()}
    # Two groups coded as 0 and 1 in one cohort, and as 1 and 2 in another, are treated as levels.
    has_different_codes = len(code_pairs) > 1 and () not in code_pairs
    if all_numeric and not recode and (units or not has_different_codes):
        if reference_level is not None:
            raise InputError(
                f"{name!r} is numeric, so ", Parameter("reference_level"), " does not apply."
            )
        return _harmonize_units(codings, name, units)
    if units:
        raise InputError(
            Parameter("units"),
            f" applies to a numeric phenotype, but {name!r} has levels. Use ",
            Parameter("recode"),
            ".",
        )
    return _harmonize_levels(codings, name, reference_level, recode)


def _harmonize_units(
    codings: Mapping[str, PhenotypeCoding], name: str, units: Mapping[str, float]
) -> HarmonizedCoding:
    stds = {cohort: coding.std for cohort, coding in codings.items()}
    min_cohort = min(stds, key=stds.__getitem__)
    max_cohort = max(stds, key=stds.__getitem__)
    if not units and stds[max_cohort] > MAX_SD_RATIO * stds[min_cohort]:
        raise InputError(
            f"{name!r} may be in different units: its standard deviation is {stds[max_cohort]:.3g} "
            f"in {max_cohort!r} and {stds[min_cohort]:.3g} in {min_cohort!r}. Specify a cohort's "
            "unit in pooled units, such as 1/12 for months to years, or 1 if the units agree: ",
            Parameter("units", {max_cohort: 1}),
            ".",
        )
    mappings = {cohort: np.array([[float(units.get(cohort, 1))]]) for cohort in codings}
    return HarmonizedCoding(PhenotypeCoding(name, None, [name]), mappings)


def _harmonize_levels(
    codings: Mapping[str, PhenotypeCoding], name: str, reference: str | None, recode: Recoding
) -> HarmonizedCoding:
    cohort_levels = {}  # each list starts with the cohort's reference level
    for cohort, coding in codings.items():
        recoded = _recode_levels(cohort, coding, recode.get(cohort, {}))
        cohort_levels[cohort] = [str(recoded.reference), *recoded.columns]
    pooled_levels = _require_same_names(cohort_levels, f"levels of {name!r}", _RECODE_ADVICE)
    references = {cohort: levels[0] for cohort, levels in cohort_levels.items()}
    if reference is None and len(set(references.values())) > 1:
        raise InputError(
            f"The cohorts' reference levels differ: {_format_cohorts_by_value(references)}. Choose "
            "one with ",
            Parameter("reference_level", "LEVEL"),
            ".",
        )
    reference = pooled_levels[0] if reference is None else str(reference)
    _validate_known_names([reference], pooled_levels, "reference_level", f"levels of {name!r}")
    columns = [level for level in pooled_levels if level != reference]
    if not columns:
        raise InputError(Parameter("recode"), f" leaves {name!r} with one level.")
    mappings = {}
    for cohort, levels in cohort_levels.items():
        indicators = _build_indicator_matrix(levels, columns)
        codes = codings[cohort].codes
        # The effect of a numeric phenotype is per unit, not per difference between its two codes.
        code_difference = codes[1] - codes[0] if codes else 1
        mappings[cohort] = (indicators[1:] - indicators[0]) / code_difference
    return HarmonizedCoding(PhenotypeCoding(name, reference, columns), mappings)


def _recode_levels(
    cohort: str, coding: PhenotypeCoding, recode: Mapping[str | float, str]
) -> PhenotypeCoding:
    """Rename the levels of `coding`. The two codes of a numeric phenotype count as its levels."""
    if coding.reference is not None:
        levels = [coding.reference, *coding.columns]
    elif coding.codes:
        levels = list(map(_format_level, coding.codes))
    else:
        raise InputError(
            f"{coding.name!r} is numeric with more than two values in {cohort!r}, so it cannot be "
            "pooled as levels. Run ewas with the same coding in all cohorts."
        )
    new_names = {_format_level(old): str(new) for old, new in recode.items()}
    _validate_known_names(new_names, levels, "recode", f"levels of {cohort!r}")
    reference, *columns = (new_names.get(level, level) for level in levels)
    return replace(coding, reference=reference, columns=columns)


def _format_level(level: str | float) -> str:
    return level if isinstance(level, str) else f"{level:.15g}"


def _require_same_names(
    names_by_cohort: Mapping[str, list[str]], description: str, advice: Message
) -> list[str]:
    """Return the first cohort's distinct names, after checking that every cohort has that set."""
    (first_cohort, expected), *others = names_by_cohort.items()
    for cohort, actual in others:
        exclusive_names = {
            first_cohort: [name for name in dict.fromkeys(expected) if name not in actual],
            cohort: [name for name in dict.fromkeys(actual) if name not in expected],
        }
        differences = [
            f"only {owner!r} has {format_name_list(names, 20)}"
            for owner, names in exclusive_names.items()
            if names
        ]
        if differences:
            raise InputError(
                f"The {description} differ between {first_cohort!r} and {cohort!r}: "
                f"{', and '.join(differences)}. ",
                advice,
            )
    return list(dict.fromkeys(expected))


def _validate_known_names(
    requested: Collection[str], known: Collection[str], parameter_name: str, description: str
) -> None:
    if unknown := [name for name in requested if name not in known]:
        raise InputError(
            Parameter(parameter_name),
            f" names {format_name_list(unknown)}, but the {description} are "
            f"{format_name_list(known, 30)}.",
        )


def _build_indicator_matrix(row_names: list[str], column_names: list[str]) -> np.ndarray:
    return np.array([[row == column for column in column_names] for row in row_names], float)


def _format_cohorts_by_value(values_by_cohort: Mapping[str, str]) -> str:
    """Group the cohorts by value, as in `'case' in 'a', 'b'; 'control' in 'c'`."""
    cohorts_by_value: dict[str, list[str]] = {}
    for cohort, value in values_by_cohort.items():
        cohorts_by_value.setdefault(value, []).append(cohort)
    return "; ".join(
        f"{value!r} in {format_name_list(cohorts, 3)}"
        for value, cohorts in cohorts_by_value.items()
    )
