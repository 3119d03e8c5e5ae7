"""The file format of saved objects: a ZIP file of `manifest.json` and Parquet tables.

Unlike a pickle, it cannot contain code.
"""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from jaxtca.errors import InputError
from jaxtca.io.input_files import Provenance, register_input_file
from jaxtca.io.write.atomic import write_atomically
from jaxtca.io.write.result_kinds import detect_result_kind


def write_archive(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    fields: Mapping[str, object],
    tables: Mapping[str, pd.DataFrame],
    *,
    overwrite: bool,
) -> None:
    """Write an archive atomically.

    Args:
        path: The output file.
        kind: The type of the object, such as "model".
        version: The format version of that kind.
        fields: JSON values for the manifest.
        tables: Each is stored as NAME.parquet, with its index.
        overwrite: Whether to replace an existing file.
    """
    manifest = {"format": f"jaxtca-{kind}", "version": version, **fields}
    # An object that was loaded may be saved to the same path, which migrates the file.
    is_same_kind = detect_result_kind(Path(path).expanduser()) == manifest["format"]
    with (
        write_atomically(path, overwrite, may_replace_input=is_same_kind) as temporary_path,
        zipfile.ZipFile(temporary_path, "w") as archive,
    ):
        archive.writestr("manifest.json", json.dumps(manifest, indent=1))
        for name, table in tables.items():
            with archive.open(f"{name}.parquet", "w", force_zip64=True) as member:
                # Dictionary encoding is slow for floats, but preserves the order of categories.
                categorical_names = list(table.select_dtypes("category").columns)
                arrow_table = pa.Table.from_pandas(table)
                pq.write_table(arrow_table, member, use_dictionary=categorical_names)


def read_archive(
    path: str | os.PathLike[str], kind: str, version: int
) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """Return the manifest and the tables of an archive, and register it as an input file.

    Raises:
        InputError: If the file is unreadable, of another `kind`, or newer than `version`.
    """
    expanded_path = Path(path).expanduser()
    try:
        with zipfile.ZipFile(expanded_path) as archive:
            register_input_file(expanded_path)
            manifest = json.loads(archive.read("manifest.json"))
            if manifest["format"] != f"jaxtca-{kind}":
                raise ValueError(f"it is a {manifest['format']} file")
            if manifest["version"] > version:
                raise ValueError(
                    f"it has format version {manifest['version']}, and this jaxtca reads up to "
                    f"{version}; upgrade jaxtca"
                )
            tables = {
                name.removesuffix(".parquet"): pd.read_parquet(pa.BufferReader(archive.read(name)))
                for name in archive.namelist()
                if name.endswith(".parquet")
            }
    except (OSError, zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path} as a saved jaxtca {kind}: {error}.") from error
    manifest["provenance"] = Provenance(manifest.get("provenance"))
    return manifest, tables
