"""Detect which analysis wrote a path, so that no analysis replaces the result of another."""

import json
import os
import zipfile
from enum import StrEnum
from pathlib import Path


class ResultKind(StrEnum):
    """What an output holds. A file's value is its provenance's function or its archive's format."""

    MODEL = "jaxtca-model"
    KERNELS = "jaxtca-kernels"
    ASSOCIATE = "associate"
    REGRESS = "regress"
    FRACTIONS = "estimate_fractions"
    REFACTOR = "refactor"
    TENSOR = "tensor"
    CONVERT = "convert"
    EWAS = "ewas"
    META = "meta"
    MEQTL = "meqtl"
    SCREEN = "screen"
    REGIONS = "regions"
    SIMULATE = "simulate"
    PREPROCESS = "preprocess_idats"


# The first entry that a directory contains determines its kind. The order matters where users name
# entries: phenotypes name subdirectories, cell types tables, and sheet columns Zarr arrays.
_DIRECTORY_MARKERS = {
    "phenotypes.csv": ResultKind.EWAS,
    "tensor.json": ResultKind.TENSOR,
    "betas": ResultKind.CONVERT,
    "mean": ResultKind.TENSOR,
    "model": ResultKind.EWAS,
    "cohorts.csv": ResultKind.META,
    "meqtls.parquet": ResultKind.MEQTL,
    "screen.parquet": ResultKind.SCREEN,
    "regions.csv": ResultKind.REGIONS,
    "qc.csv": ResultKind.PREPROCESS,
    "samples.csv": ResultKind.SIMULATE,
}


def detect_result_kind(path: Path) -> ResultKind | None:
    """Return the kind of the result at `path`, or None if jaxtca did not write one there."""
    if path.is_dir():
        names = set(os.listdir(path))
        return next((kind for name, kind in _DIRECTORY_MARKERS.items() if name in names), None)
    try:
        return ResultKind(_read_kind_label(path))
    except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile):
        return None


def _read_kind_label(path: Path) -> str:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("manifest.json"))["format"]
    if path.name.lower().endswith(".parquet"):
        from pyarrow.parquet import read_schema

        metadata = read_schema(path).metadata[b"PANDAS_ATTRS"]
    else:
        metadata = Path(f"{path}.json").read_bytes()
    return json.loads(metadata)["provenance"]["function"]
