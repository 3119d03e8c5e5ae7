"""Comparison of output files with their references, independent of jaxtca's own readers.

Tolerances are several times the differences measured between CPU instruction sets and between
JAX 0.11 and 0.12. Those of Monte Carlo estimates also cover a change of seed.
"""

import io
import json
import re
import zipfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr


class Tolerance(NamedTuple):
    """Allows `absolute + relative * (|expected| + median |expected|)`.

    With `is_logarithmic`, both values are replaced by their natural logarithms first.
    """

    relative: float
    absolute: float = 0.0
    is_logarithmic: bool = False


ROUNDING = Tolerance(1e-3, 1e-9)
NOT_COMPARED = Tolerance(0, np.inf)

# By patterns of "FILE:COLUMN". The first match applies, and `ROUNDING` is the default.
TOLERANCES = {
    # The screen's particle Gibbs sampler.
    "screen*:mcse*": NOT_COMPARED,
    "screen*:sweeps": NOT_COMPARED,
    "screen*:log_bayes_factor": Tolerance(0.01, 0.5),
    "screen*:prob_equal": Tolerance(0, 0.12),
    "screen*:q_value": Tolerance(0, 0.12),
    "screen*:q_direct": Tolerance(0, 0.12),
    "screen*:q_total": Tolerance(0, 0.12),
    "screen*:distance": Tolerance(0, 0.05),
    "screen*/weights.parquet:*": Tolerance(0, 0.08),
    # The Gibbs sampler of cell-type patterns.
    "*:prob_*": Tolerance(0, 0.12),
    "*:posterior_*": Tolerance(0.25),
    "*/patterns.csv:hits": Tolerance(0, 1),
    "*/patterns.csv:*": Tolerance(0, 0.12),
    # P-values. Those of a permutation test move in steps when two statistics change order.
    "*:perm_p_*": Tolerance(1e-3, 0.02, is_logarithmic=True),
    "*:[pq]_*": Tolerance(1e-3, 0.01, is_logarithmic=True),
    "*:[pq]": Tolerance(1e-3, 0.01, is_logarithmic=True),
}
# Thresholded Monte Carlo estimates, which may differ in one row.
CALL_COLUMNS = ("called_*", "pattern", "cell_types", "informative")
# Eigenvectors, whose sign is arbitrary.
SIGN_INVARIANT_COLUMNS = ("factor_*",)
# Near ties may change the order of a sorted table.
MAX_ROW_DISPLACEMENT = 2
_SAMPLE_ID = re.compile(r"\d{12}_R\d\dC\d\d")


def list_outputs(directory: Path) -> set[str]:
    """Return the relative paths of the files. A Zarr store counts as one file."""
    files = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {re.sub(r"(?<=\.zarr)/.*", "", path.as_posix()) for path in files}


def compare_files(actual: Path, expected: Path, label: str) -> Iterator[str]:
    """Yield a description of each difference. `label` selects the tolerances."""
    if expected.suffix == ".html":
        if "</html>" not in actual.read_text("utf-8"):
            yield f"{label}: the report is incomplete"
    elif expected.suffix == ".zarr":
        yield from _compare_stores(actual, expected, label)
    elif expected.suffix == ".json":
        records = (json.loads(path.read_bytes()) for path in (actual, expected))
        yield from compare_metadata(*records, label)
    elif expected.suffix == ".txt":
        # The proportions of patterns are Monte Carlo estimates, which `patterns.csv` has too.
        texts = (re.sub(r"patterns: .*", "", p.read_text("utf-8")) for p in (actual, expected))
        numbers = (re.findall(r"\d+(?:\.\d+)?", text) for text in texts)
        yield from _compare_printed_numbers(*numbers, label)
    elif expected.name == "patterns.csv":
        # Rows are sorted by a Monte Carlo estimate, and a group's row is listed only above 5%.
        tables = [read_table(path).set_index("pattern") for path in (actual, expected)]
        rows = tables[1].index[tables[1].index.isin(tables[0].index) | (tables[1]["share"] > 0.2)]
        yield from compare_tables(*(table.reindex(rows).reset_index() for table in tables), label)
    elif zipfile.is_zipfile(expected):
        yield from _compare_archives(actual, expected, label)
    elif expected.name != ".jaxtca":  # the list of a directory's files, which the caller compares
        yield from compare_tables(read_table(actual), read_table(expected), label)


def read_table(path: Path) -> pd.DataFrame:
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    separator = "," if path.suffix == ".csv" else "\t"
    return pd.read_csv(path, sep=separator, header=None if path.suffix == ".bed" else 0)


def compare_tables(actual: pd.DataFrame, expected: pd.DataFrame, label: str) -> Iterator[str]:
    """Compare the metadata, the column names and order, the rows and the values."""
    yield from compare_metadata(actual.attrs, expected.attrs, label)
    if list(actual.columns) != list(expected.columns) or actual.shape != expected.shape:
        yield (
            f"{label}: {len(actual)} rows of {list(actual.columns)}, "
            f"expected {len(expected)} rows of {list(expected.columns)}"
        )
        return
    if expected.empty:
        return
    if not actual.index.equals(expected.index):
        yield f"{label}: the index differs"
        return
    row_ids = expected.iloc[:, 0]
    if row_ids.is_unique and pd.api.types.is_string_dtype(row_ids):
        row_order = pd.Index(actual.iloc[:, 0]).get_indexer(row_ids)
        displacement = np.abs(row_order - np.arange(len(row_order))).max()
        if (row_order < 0).any() or displacement > MAX_ROW_DISPLACEMENT:
            yield f"{label}: the rows or their order differ"
            return
        actual = actual.iloc[row_order]
    for name in expected.columns:
        yield from _compare_columns(actual[name], expected[name], f"{label}:{name}")


def compare_metadata(actual: Any, expected: Any, label: str) -> Iterator[str]:
    """Compare JSON values. Keys may be added; versions and the wording of notes may differ."""
    if label.endswith((".versions", ".checksum")):  # a checksum changes with any rounding error
        return
    if label.endswith(".notes"):
        sample_ids = [set(_SAMPLE_ID.findall(json.dumps(notes))) for notes in (actual, expected)]
        if sample_ids[0] != sample_ids[1]:
            yield f"{label}: names the samples {sample_ids[0]}, expected {sample_ids[1]}"
    elif isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected:
            if key in actual:
                yield from compare_metadata(actual[key], expected[key], f"{label}.{key}")
            else:
                yield f"{label}: the key {key!r} is missing"
    elif isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        for index, items in enumerate(zip(actual, expected, strict=True)):
            yield from compare_metadata(*items, f"{label}[{index}]")
    elif isinstance(expected, float) and isinstance(actual, float | int):
        if not np.isclose(actual, expected, rtol=2e-3, atol=1e-5, equal_nan=True):
            yield f"{label}: {actual}, expected {expected}"
    elif actual != expected:
        yield f"{label}: {actual!r}, expected {expected!r}"


def _compare_columns(actual: pd.Series, expected: pd.Series, label: str) -> Iterator[str]:
    name = str(expected.name)
    if actual.dtype.kind in "fiu" and expected.dtype.kind in "fiu":
        arrays = [column.to_numpy(float, na_value=np.nan) for column in (actual, expected)]
        if _matches_any(name, SIGN_INVARIANT_COLUMNS):
            arrays[0] = arrays[0] * np.sign(arrays[0] @ arrays[1])
        is_integer = actual.dtype.kind != "f" and expected.dtype.kind != "f"
        yield from _compare_arrays(*arrays, label, Tolerance(0) if is_integer else ROUNDING)
        return
    texts = [column.astype("string").fillna("").to_numpy() for column in (actual, expected)]
    rows = np.flatnonzero(texts[0] != texts[1])
    if len(rows) > (1 if _matches_any(name, CALL_COLUMNS) else 0):
        yield f"{label}: {texts[0][rows[:3]]} in rows {rows[:3]}, expected {texts[1][rows[:3]]}"


def _compare_arrays(
    actual: np.ndarray, expected: np.ndarray, label: str, default: Tolerance = ROUNDING
) -> Iterator[str]:
    is_finite = np.isfinite(expected)
    if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        yield f"{label}: missing values differ"
    if not is_finite.any():
        return
    actual, expected = actual[is_finite], expected[is_finite]
    matches = (value for pattern, value in TOLERANCES.items() if fnmatchcase(label, pattern))
    tolerance = next(matches, default)
    if tolerance.is_logarithmic:
        actual, expected = (np.log(values.clip(1e-300)) for values in (actual, expected))
    magnitude = np.abs(expected) + np.median(np.abs(expected))
    allowed = tolerance.absolute + tolerance.relative * magnitude
    errors = np.abs(actual - expected)
    if not (errors <= allowed).all():
        worst = np.argmax(errors - allowed)
        yield (
            f"{label}: {np.sum(~(errors <= allowed))} values exceed {tolerance}, "
            f"such as {actual[worst]:.7g} for {expected[worst]:.7g}"
        )


def _compare_printed_numbers(actual: list[str], expected: list[str], label: str) -> Iterator[str]:
    """Allow two units of the last printed digit, since counts of calls are Monte Carlo results."""
    if len(actual) != len(expected) or any(
        abs(float(value) - float(reference)) > 2.5 * 10 ** -len(reference.partition(".")[2])
        for value, reference in zip(actual, expected, strict=True)
    ):
        yield f"{label}: prints {actual}, expected {expected}"


def _compare_archives(actual: Path, expected: Path, label: str) -> Iterator[str]:
    """Compare a saved model or saved kernels: a ZIP file of `manifest.json` and tables."""
    with zipfile.ZipFile(actual) as actual_zip, zipfile.ZipFile(expected) as expected_zip:
        for name in expected_zip.namelist():
            if name not in actual_zip.namelist():
                yield f"{label}: {name} is missing"
                continue
            contents = actual_zip.read(name), expected_zip.read(name)
            if name == "manifest.json":
                manifests = [json.loads(content) for content in contents]
                # A later format version may add keys.
                manifests[1]["version"] = max(manifest["version"] for manifest in manifests)
                yield from compare_metadata(*manifests, f"{label}/{name}")
            else:
                tables = (pd.read_parquet(io.BytesIO(content)) for content in contents)
                yield from compare_tables(*tables, f"{label}/{name}")


def _compare_stores(actual: Path, expected: Path, label: str) -> Iterator[str]:
    stores = [xr.open_zarr(path, chunks=None) for path in (actual, expected)]
    yield from compare_metadata(stores[0].attrs, stores[1].attrs, label)
    layouts = [{name: dict(v.sizes) for name, v in store.variables.items()} for store in stores]
    if layouts[0] != layouts[1]:
        yield f"{label}: has the variables {layouts[0]}, expected {layouts[1]}"
        return
    for name in layouts[1]:
        arrays = [store[name].to_numpy() for store in stores]
        if arrays[1].dtype.kind == "f":
            yield from _compare_arrays(*arrays, f"{label}:{name}")
        elif not np.array_equal(*arrays):
            yield f"{label}:{name}: the labels differ"


def _matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
