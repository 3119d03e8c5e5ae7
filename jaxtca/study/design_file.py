"""The file `design` of a study's directory: what the study holds besides its tables by site.

With it, `load_study` and `regions` estimate nothing again. Like the model, it describes single
samples. It is an archive of JSON and Parquet tables, without code. The keys in this module are the
file format: when an attribute is renamed, its key stays.

Each saved value is a JSON object whose one tag gives its type:

    {"json": value}                      a number, text, null, or a list or dict of those
    {"array": member, "shape": [...]}    a Parquet member with one column, in row-major order
    {"scalar": member}                   a NumPy scalar, saved as an array
    {"table": member}                    a DataFrame
    {"series": member, "name": name}     a Series
    {"tuple": [value, ...]}
    {"record": type, "fields": {key: value}}    one of the types of `_RECORD_FORMATS`
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxtca.association.associate import AssociationResult
from jaxtca.association.effects import CellTypeEffects
from jaxtca.association.hypothesis import AssociationHypothesis
from jaxtca.association.whitened_design import (
    BiasPrior,
    ErrorStrata,
    RandomIntercept,
    VarianceShrinkageWeights,
    WhitenedDesign,
)
from jaxtca.cell_type_calls.candidate_patterns import CandidatePatterns
from jaxtca.cell_type_calls.gibbs_sampler import PatternPosterior
from jaxtca.cell_type_calls.pattern_prior import PatternPrior
from jaxtca.confounders.groupings import SampleClusters, SampleGrouping
from jaxtca.confounders.hidden_factors import HiddenFactors
from jaxtca.data.alignment import align_table
from jaxtca.data.design import Design
from jaxtca.data.phenotype import Phenotype
from jaxtca.diagnostics import Diagnostics, decode_diagnostic, encode_diagnostic
from jaxtca.errors import InputError
from jaxtca.fractions.estimate import EstimatedFractions
from jaxtca.io.input_files import Provenance
from jaxtca.io.write.archive import read_archive, write_archive
from jaxtca.study.result import Study
from jaxtca.tca.model import Model
from jaxtca.tca.model_file import convert_for_parquet

FORMAT_VERSION = 1
_ARCHIVE_KIND = "study-design"
_VALUE_COLUMN = "value"

# The key maps are from a key in the file to the attribute that holds its value.
_STUDY_KEYS = {
    "name": "name",
    "cell_types": "cell_types",
    "levels": "levels",
    "fdr": "fdr",
    "patterns": "patterns",
    "prior": "prior",
    "groups": "groups",
    "composition": "composition",
    "factors": "factors",
    "factor_decisions": "factor_decisions",
    "factor_links": "factor_links",
    "cell_type_correlation": "cell_type_correlation",
    "sheet_columns": "sheet_columns",
}
# The entries of the table's `attrs` that its Parquet file does not keep.
_TABLE_STATISTICS = (
    "inflation",
    "cell_types",
    "clusters",
    "hidden_factors",
    "factor_decisions",
    "design_effect",
    "neighbor_sharing",
)


class _RecordFormat(NamedTuple):
    record_class: type
    attribute_names: dict[str, str]


_RECORD_FORMATS = {
    "phenotype": _RecordFormat(
        Phenotype,
        {
            "name": "name",
            "variable": "variable",
            "columns": "columns",
            "reference": "reference",
            "present": "present",
        },
    ),
    "design": _RecordFormat(
        Design,
        {
            "fractions": "fractions",
            "cell": "cell",
            "global": "global_",
            "acts_in": "acts_in",
            "variables": "variables",
        },
    ),
    "hypothesis": _RecordFormat(
        AssociationHypothesis,
        {"covariates": "covariate_design", "phenotype": "phenotype", "cell_types": "cell_types"},
    ),
    "grouping": _RecordFormat(
        SampleGrouping,
        {"name": "name", "codes": "codes", "origin": "origin", "correlation": "correlation"},
    ),
    "clusters": _RecordFormat(
        SampleClusters, {"groupings": "groupings", "near_identical": "near_identical"}
    ),
    "hidden_factors": _RecordFormat(HiddenFactors, {"values": "values", "decisions": "decisions"}),
    "random_intercept": _RecordFormat(
        RandomIntercept, {"codes": "codes", "sizes": "sizes", "variance_ratio": "variance_ratio"}
    ),
    "shrinkage_weights": _RecordFormat(
        VarianceShrinkageWeights,
        {"fractions": "fractions", "groups": "groups", "effects": "effects"},
    ),
    "bias_prior": _RecordFormat(
        BiasPrior, {"scale_variance": "scale_variance", "mixture_weights": "mixture_weights"}
    ),
    "error_strata": _RecordFormat(
        ErrorStrata,
        {
            "weights": "weights",
            "df": "df",
            "eigenvectors": "eigenvectors",
            "eigenvector_weights": "eigenvector_weights",
        },
    ),
    "whitened_design": _RecordFormat(
        WhitenedDesign,
        {
            "intercepts": "intercepts",
            "sample_weights": "sample_weights",
            "unwhitened_basis": "unwhitened_basis",
            "unwhitened_bulk_column": "unwhitened_bulk_column",
            "nuisance_basis": "nuisance_basis",
            "tested_basis": "tested_basis",
            "rank": "rank",
            "null_leverage_factor": "null_leverage_factor",
            "full_leverage_factor": "full_leverage_factor",
            "missing_weights": "missing_weights",
            "fraction_basis": "fraction_basis",
            "marginal_directions": "marginal_directions",
            "effect_transform": "effect_transform",
            "bulk_transform": "bulk_transform",
            "conditional_directions": "conditional_directions",
            "leverage_gram": "leverage_gram",
            "group_indicators": "group_indicators",
            "shrinkage_weights": "shrinkage_weights",
            "bias_prior": "bias_prior",
            "strata": "strata",
            "log_variance_uncertainty": "log_variance_uncertainty",
            "exact_missing": "exact_missing",
            "level_indicators": "level_indicators",
            "fraction_count": "fraction_count",
            "bounded": "bounded",
            "allow_missing": "allow_missing",
        },
    ),
    "candidate_patterns": _RecordFormat(
        CandidatePatterns,
        {
            "shape": "shape",
            "direction": "direction",
            "probability": "probability",
            "error_level": "error_level",
        },
    ),
    "pattern_posterior": _RecordFormat(
        PatternPosterior,
        {
            "responsibilities": "responsibilities",
            "mean_proportions": "mean_proportions",
            "class_weights": "class_weights",
            "class_patterns": "class_patterns",
        },
    ),
    "pattern_prior": _RecordFormat(
        PatternPrior, {"candidates": "candidates", "posterior": "posterior"}
    ),
}
_RECORD_TYPES = {record.record_class: name for name, record in _RECORD_FORMATS.items()}


def write_design_file(study: Study, check_effects: pd.Series, path: Path) -> None:
    """Write the design file. `check_effects` is the result of `compute_check_effects`."""
    phenotype = study.phenotype
    if isinstance(phenotype, pd.Series):
        # Only the fitted samples' values are saved, under the IDs that the model has.
        sample_ids = study.model.samples.index
        aligned = align_table(phenotype, sample_ids, "phenotype", Diagnostics(quiet=True))
        phenotype = aligned.iloc[:, 0].reindex(sample_ids).rename(study.name)
    values = {key: getattr(study, name) for key, name in _STUDY_KEYS.items()}
    association = study.association
    attrs = study.table.attrs
    values |= {
        "outcome": association.outcome,
        "hypothesis": association.hypothesis,
        "clusters": association.clusters,
        "hidden_factors": association.hidden_factors,
        "whitened_design": association.whitened_design,
        "phenotype": phenotype,
        "notes": [encode_diagnostic(note) for note in study.notes],
        "test_notes": [encode_diagnostic(note) for note in association.notes],
        "statistics": {key: attrs[key] for key in _TABLE_STATISTICS if key in attrs},
        "check_effects": check_effects,
    }
    if (fractions := study.estimated) is not None:
        values |= {
            "fractions": fractions,
            "fraction_fit": fractions.fit,
            "fraction_notes": [encode_diagnostic(note) for note in fractions.attrs["notes"]],
            "fraction_provenance": fractions.attrs["provenance"],
        }
    tables: dict[str, pd.DataFrame] = {}
    manifest = {"values": {key: _encode_value(value, key, tables) for key, value in values.items()}}
    write_archive(path, _ARCHIVE_KIND, FORMAT_VERSION, manifest, tables, overwrite=False)


def read_design_file(
    path: Path, table: pd.DataFrame, effects: CellTypeEffects, model: Model
) -> tuple[Study, pd.Series]:
    """Combine the design file with the directory's table, effects and model.

    Returns:
        The study without a dataset, and the check effects that were saved with it.

    Raises:
        InputError: If the file is damaged, or has a newer format version.
    """
    manifest, tables = read_archive(path, _ARCHIVE_KIND, FORMAT_VERSION)
    try:
        values = {key: _decode_value(saved, tables) for key, saved in manifest["values"].items()}
        return _build_study(values, table, effects, model), values["check_effects"]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The saved design {path} is incomplete: {error}.") from error


def _build_study(
    values: dict[str, Any], table: pd.DataFrame, effects: CellTypeEffects, model: Model
) -> Study:
    table.attrs |= values["statistics"]
    association = AssociationResult(
        table=table,
        effects=effects,
        outcome=values["outcome"],
        hypothesis=values["hypothesis"],
        clusters=values["clusters"],
        hidden_factors=values["hidden_factors"],
        alternatives={},
        whitened_design=values["whitened_design"],
        notes=[decode_diagnostic(note) for note in values["test_notes"]],
    )
    fractions = None
    if "fractions" in values:
        fractions = EstimatedFractions(values["fractions"])
        fractions.fit = values["fraction_fit"]
        fractions.attrs = {
            "notes": [decode_diagnostic(note) for note in values["fraction_notes"]],
            "provenance": Provenance(values["fraction_provenance"]),
        }
    return Study(
        table=table,
        model=model,
        phenotype=values["phenotype"],
        notes=[decode_diagnostic(note) for note in values["notes"]],
        estimated=fractions,
        _association=association,
        _dataset=None,
        **{name: values[key] for key, name in _STUDY_KEYS.items()},
    )


def _encode_value(value: Any, member: str, tables: dict[str, pd.DataFrame]) -> dict[str, Any]:
    """Return the JSON form of a value, and add its data to `tables` under the name `member`."""
    if record_type := _RECORD_TYPES.get(type(value)):
        fields = {
            key: _encode_value(getattr(value, name), f"{member}.{key}", tables)
            for key, name in _RECORD_FORMATS[record_type].attribute_names.items()
        }
        return {"record": record_type, "fields": fields}
    if isinstance(value, tuple):
        items = [
            _encode_value(item, f"{member}.{index}", tables) for index, item in enumerate(value)
        ]
        return {"tuple": items}
    if isinstance(value, pd.DataFrame):
        tables[member] = pd.DataFrame(value).copy(deep=False)
        tables[member].attrs = {}
        return {"table": member}
    if isinstance(value, pd.Series):
        tables[member] = pd.DataFrame({_VALUE_COLUMN: convert_for_parquet(value)})
        return {"series": member, "name": value.name}
    if hasattr(value, "shape") and not isinstance(value, str):
        tables[member] = pd.DataFrame({_VALUE_COLUMN: np.asarray(value).ravel()})
        if isinstance(value, np.generic):
            return {"scalar": member}
        return {"array": member, "shape": list(value.shape)}
    # Lists and dicts may contain NumPy scalars.
    return {"json": json.loads(json.dumps(value, default=lambda scalar: scalar.item()))}


def _decode_value(saved: dict[str, Any], tables: dict[str, pd.DataFrame]) -> Any:
    match saved:
        case {"record": "candidate_patterns", "fields": {"support": _}}:
            # The patterns of an earlier prior, which `update_saved_calls` replaces.
            return None
        case {"record": record_type, "fields": fields}:
            record_class, attribute_names = _RECORD_FORMATS[record_type]
            return record_class(
                **{
                    name: _decode_value(fields[key], tables)
                    for key, name in attribute_names.items()
                }
            )
        case {"tuple": items}:
            return tuple(_decode_value(item, tables) for item in items)
        case {"table": member}:
            return tables[member]
        case {"series": member, "name": name}:
            return tables[member][_VALUE_COLUMN].rename(name)
        case {"scalar": member}:
            return tables[member][_VALUE_COLUMN].to_numpy()[0]
        case {"array": member, "shape": shape}:
            return tables[member][_VALUE_COLUMN].to_numpy(copy=True).reshape(shape)
        case _:
            return saved["json"]
