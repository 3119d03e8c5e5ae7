"""The saved form of a model. The keys in this module are the file format, and never change.

Format version 2 added the `covariance` column. Version 3 saves notes as diagnostic records instead
of plain text. Version 4 replaces that column by the table `common_sigma`.
"""

from typing import Any

import pandas as pd

from jaxtca.data.aliases import PathLike
from jaxtca.data.cohort import Cohort
from jaxtca.data.design import Design
from jaxtca.diagnostics import decode_diagnostic, encode_diagnostic
from jaxtca.errors import InputError
from jaxtca.io.write.archive import read_archive, write_archive
from jaxtca.tca.model_contents import ModelContents, build_gamma_columns
from jaxtca.tca.refit import FractionRefit

FORMAT_VERSION = 4
_ARCHIVE_KIND = "model"

# Each maps a key in the file to the attribute that holds its value.
_MODEL_MANIFEST_KEYS = {"tau": "tau", "method": "method", "provenance": "provenance"}
_COHORT_MANIFEST_KEYS = {
    "given_samples": "given_samples",
    "scale": "scale",
    "cell_terms": "cell_terms",
    "global_terms": "global_terms",
    "merged": "merged",
}
_PARAMETER_TABLE_KEYS = {
    "mu": "mu",
    "sigma": "sigma",
    "common_sigma": "common_sigma",
    "gamma": "gamma",
    "delta": "delta",
}
_SITE_COLUMN_KEYS = {"log_likelihood": "log_likelihood", "status": "status"}
_DESIGN_TABLE_KEYS = {
    "fractions": "fractions",
    "cell": "cell",
    "global": "global_",
    "acts_in": "acts_in",
}


def write_model_file(model: ModelContents, path: PathLike, overwrite: bool) -> None:
    """Write a model atomically, in the current format version."""
    cohort = model.cohort
    manifest = _get_saved_values(model, _MODEL_MANIFEST_KEYS)
    manifest |= _get_saved_values(cohort, _COHORT_MANIFEST_KEYS)
    manifest["notes"] = [encode_diagnostic(note) for note in model.notes]
    manifest["variables"] = cohort.design.variables
    manifest["gamma_covariates"] = list(model.gamma.columns.unique("covariate"))
    if model.refit is not None:
        manifest["refit"] = _encode_refit(model.refit)

    parameters = _get_saved_values(model, _PARAMETER_TABLE_KEYS)
    tables = {key: table.reset_index(drop=True) for key, table in parameters.items()}
    tables["gamma"].columns = [f"{name} in {cell_type}" for name, cell_type in model.gamma.columns]
    tables["sites"] = pd.DataFrame(_get_saved_values(model, _SITE_COLUMN_KEYS))
    tables |= _get_saved_values(cohort.design, _DESIGN_TABLE_KEYS)
    columns = {name: convert_for_parquet(column) for name, column in cohort.sheet.items()}
    tables["samples"] = pd.DataFrame(columns, cohort.sheet.index)
    write_archive(path, _ARCHIVE_KIND, FORMAT_VERSION, manifest, tables, overwrite=overwrite)


def read_model_file[M: ModelContents](path: PathLike, model_class: type[M]) -> M:
    """Read a model of any format version up to the current one.

    Raises:
        InputError: If the file is not a model, is incomplete, or has a newer version.
    """
    manifest, tables = read_archive(path, _ARCHIVE_KIND, FORMAT_VERSION)
    try:
        return model_class(**_decode_model(manifest, tables))
    except (KeyError, ValueError) as error:
        raise InputError(f"The saved model {path} is incomplete: {error}.") from error


def convert_for_parquet(column: pd.Series) -> pd.Series:
    """Convert what Parquet cannot store: categories that are not text, and mixed-type columns."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.rename_categories(str)
    if column.dtype == object and pd.api.types.infer_dtype(column).startswith(("mixed", "unknown")):
        inferred = column.infer_objects()
        return inferred if inferred.dtype != object else column.astype("string")
    return column


def _get_saved_values(record: object, attribute_names: dict[str, str]) -> dict[str, Any]:
    return {key: getattr(record, name) for key, name in attribute_names.items()}


def _get_attribute_values(saved: Any, attribute_names: dict[str, str]) -> dict[str, Any]:
    return {name: saved[key] for key, name in attribute_names.items()}


def _decode_model(manifest: dict[str, Any], tables: dict[str, pd.DataFrame]) -> dict[str, Any]:
    """Return the fields of `ModelContents`."""
    sites = tables["sites"]
    if manifest["version"] == 1:  # its cell types are independent
        sites["covariance"] = pd.Series(0.0, sites.index).where(sites["status"] == "ok")
    cell_types = tables["mu"].columns
    if manifest["version"] <= 3:  # all pairs of its cell types have the same covariance
        common_sigma = sites["covariance"].to_numpy() ** 0.5
        tables["common_sigma"] = pd.DataFrame(
            dict.fromkeys(cell_types, common_sigma), None, cell_types
        )
    tables["gamma"].columns = build_gamma_columns(manifest["gamma_covariates"], cell_types)
    # Parquet does not store the row count of a table without columns.
    parameters = {
        name: table.reindex(range(len(sites))).set_axis(sites.index)
        for name, table in _get_attribute_values(tables, _PARAMETER_TABLE_KEYS).items()
    }
    design_tables = _get_attribute_values(tables, _DESIGN_TABLE_KEYS)
    cohort = Cohort(
        design=Design(**design_tables, variables=manifest["variables"]),
        sheet=tables["samples"],
        sites=sites.index,
        **_get_attribute_values(manifest, _COHORT_MANIFEST_KEYS),
    )
    saved_refit = manifest.get("refit")
    return dict(
        **parameters,
        **_get_attribute_values(sites, _SITE_COLUMN_KEYS),
        **_get_attribute_values(manifest, _MODEL_MANIFEST_KEYS),
        notes=[decode_diagnostic(note) for note in manifest["notes"]],
        cohort=cohort,
        refit=None if saved_refit is None else _decode_refit(saved_refit, tables["fractions"]),
    )


def _encode_refit(refit: FractionRefit) -> dict[str, Any]:
    return {
        "converged": refit.converged.tolist(),
        "sites": refit.sites.tolist(),
        "objective": list(map(float, refit.objective)),
    }


def _decode_refit(saved: dict[str, Any], fractions: pd.DataFrame) -> FractionRefit:
    return FractionRefit(
        fractions=fractions,
        converged=pd.Series(saved["converged"], fractions.index, name="converged"),
        sites=pd.Index(saved["sites"], name="site"),
        objective=saved["objective"],
    )
