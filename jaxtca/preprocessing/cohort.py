"""`IdatCohort`: the arrays to process, found, joined to the sample sheet and validated."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from jaxtca.concurrency import map_on_io_threads
from jaxtca.data.aliases import PathLike, TableLike
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.io.formats.idat import read_idat
from jaxtca.io.input_files import register_input_file
from jaxtca.preprocessing.idat_files import (
    IdatPair,
    build_pair,
    find_idat_files,
    parse_chip_and_position,
)
from jaxtca.preprocessing.manifest import ArrayManifest
from jaxtca.preprocessing.platform_inference import resolve_manifest
from jaxtca.preprocessing.sample_keys import SAMPLE_SHEET, ArrayTable, record_unmatched_samples


class IdatCohort(NamedTuple):
    """The arrays to process.

    Attributes:
        pairs: Their files, in ascending order of sample ID.
        manifest: Their platform's probes.
        sheet: Their rows of the sample sheet, which has no columns if none was given.
    """

    pairs: list[IdatPair]
    manifest: ArrayManifest
    sheet: pd.DataFrame


def open_idat_cohort(
    directory: PathLike, samples: TableLike | None, platform: PathLike, diagnostics: Diagnostics
) -> IdatCohort:
    """Find the arrays below `directory` that `samples` lists, or all, and their platform.

    Raises:
        InputError: If there is none, a file is missing or damaged, or the platform is not one.
    """
    paths_by_sample = find_idat_files(Path(directory).expanduser())
    all_samples = pd.Index(list(paths_by_sample), name="sample")
    sheet = pd.DataFrame(index=all_samples)
    if samples is not None:
        sheet, unused_ids = _join_sheet(ArrayTable(samples, SAMPLE_SHEET), paths_by_sample)
        record_unmatched_samples(all_samples, sheet.index, unused_ids, diagnostics)
    pairs = [build_pair(sample, paths_by_sample[sample]) for sample in sheet.index]
    manifest = resolve_manifest(platform, pairs)
    for pair in pairs:
        for path in pair.paths:
            register_input_file(path)
    return IdatCohort(pairs, manifest, sheet)


def _join_sheet(
    table: ArrayTable, paths_by_sample: dict[str, list[Path]]
) -> tuple[pd.DataFrame, pd.Index]:
    """Join by the files' names and, if rows remain, by the barcodes that the files record."""
    keys = {sample: [path.name for path in paths] for sample, paths in paths_by_sample.items()}
    unnamed = [sample for sample in keys if parse_chip_and_position(sample) is None]
    try:
        sheet, unused_ids = table.join_samples(keys)
        if unused_ids.empty:
            return sheet, unused_ids
        unnamed = [sample for sample in unnamed if sample not in sheet.index]
    except InputError:
        if not unnamed:
            raise

    def read_barcode(sample: str) -> str:
        channel = read_idat(paths_by_sample[sample][0])
        return f"{channel.barcode}_{channel.position}"

    for sample, barcode in zip(unnamed, map_on_io_threads(read_barcode, unnamed), strict=True):
        keys[sample].append(barcode)
    return table.join_samples(keys)
