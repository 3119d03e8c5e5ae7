"""Correct a cohort's arrays in resumable stages, and read the stages back by site.

Which arrays failed is known only after the last one, and the output is chunked by site. So each
stage's betas are first written to a file of their own, as sites × its arrays.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.engine import Engine
from jaxtca.errors import InputError
from jaxtca.io.matrix import Matrix
from jaxtca.io.storage.raw_arrays import find_row_runs, read_row_runs
from jaxtca.io.write.resumable_files import ResumableFiles
from jaxtca.preprocessing.array_metrics import ArrayMetrics, MetricProbes
from jaxtca.preprocessing.array_source import ArraySource
from jaxtca.preprocessing.correction import CorrectedArray, ProbeDesign, correct_arrays
from jaxtca.preprocessing.idat_files import parse_chip_and_position

# The arrays of a stage. For EPIC v2, they take 60 MB.
STAGE_SIZE = 16
# A thread holds about 100 MB for an EPIC v2 array, so memory would otherwise grow with the cores.
_MAX_THREAD_COUNT = 8
_WORKING_BYTES_PER_VALUE = 20
# The agreement is near 1 for a good array, 0.5 for noise, and near 0 if the files are swapped.
_MAX_SWAPPED_AGREEMENT = 0.25


class ArraySummaries(NamedTuple):
    """What quality control needs of each array. The first axis is the arrays.

    Attributes:
        metrics: The fields of `ArrayMetrics`.
        snp_betas: At the genotyping probes, NaN where undetected.
        controls: Arrays × channels × control probes.
        labels: The chip and the position that the files record.
    """

    metrics: np.ndarray
    snp_betas: np.ndarray
    controls: np.ndarray
    labels: np.ndarray


def write_stages(
    source: ArraySource, probes: MetricProbes, is_raw: bool, files: ResumableFiles, engine: Engine
) -> ArraySummaries:
    """Process the arrays that `files` lacks, and return the summaries of all.

    Raises:
        InputError: If a file is damaged, or an array's channels are swapped.
    """
    array_count = len(source.pairs)
    remaining_rows = range(files.site_count, array_count)
    arrays = _stream_arrays(source, remaining_rows, engine)
    for rows in batched(remaining_rows, STAGE_SIZE):
        betas = np.empty((len(rows), len(source.manifest.sites)), np.float32)
        summaries = []
        for index, row in enumerate(rows):
            array = next(arrays)
            if array.channel_agreement < _MAX_SWAPPED_AGREEMENT:
                pair = source.pairs[row]
                raise InputError(
                    f"The channels of {pair.green} and {pair.red} are swapped: "
                    f"{1 - array.channel_agreement:.0%} of the type I probes are brighter in the "
                    "wrong file. Exchange the files' names."
                )
            chip, position, controls = source.records.pop(row)
            betas[index] = array.raw_betas if is_raw else array.betas
            metrics = probes.compute_metrics(array, controls)
            summaries.append((metrics, array.betas[probes.snp_rows], controls, (chip, position)))
        path = _get_stage_path(files.directory, rows[0])
        path.write_bytes(np.ascontiguousarray(betas.T).data)
        np.savez(path.with_suffix(".npz"), *map(np.array, zip(*summaries, strict=True)))
        files.commit_stage(rows[-1] + 1)
    stages = [_read_summaries(files.directory, row) for row in range(0, array_count, STAGE_SIZE)]
    return ArraySummaries(*map(np.concatenate, zip(*stages, strict=True)))


def build_metrics_table(summaries: ArraySummaries, samples: pd.Index) -> pd.DataFrame:
    """Return each array's metrics, and its chip and position: from its ID, or else its files."""
    rows = [
        parse_chip_and_position(sample) or recorded
        for sample, recorded in zip(samples, summaries.labels.tolist(), strict=True)
    ]
    labels = pd.DataFrame(rows, samples, ["chip", "position"])
    metrics = pd.DataFrame(summaries.metrics, samples, list(ArrayMetrics._fields))
    return labels.mask(labels == "").join(metrics)


class StagedMatrix(Matrix):
    """The betas in the stages of `directory`, for those of `samples` where `is_kept` is true."""

    def __init__(
        self, directory: Path, sites: pd.Index, samples: pd.Index, is_kept: np.ndarray
    ) -> None:
        self.sites = sites
        self.samples = samples[is_kept]
        self._directory = directory
        self._is_kept = is_kept

    def read(self, rows: np.ndarray) -> np.ndarray:
        runs = find_row_runs(rows)
        blocks = []
        for start in range(0, len(self._is_kept), STAGE_SIZE):
            is_kept = self._is_kept[start : start + STAGE_SIZE]
            block = np.empty((len(rows), len(is_kept)), np.float32)
            with _get_stage_path(self._directory, start).open("rb", buffering=0) as stream:
                read_row_runs(stream, 0, runs, block)
            blocks.append(block if is_kept.all() else block[:, is_kept])
        return np.hstack(blocks)


def _stream_arrays(source: ArraySource, rows: range, engine: Engine) -> Iterator[CorrectedArray]:
    # `block_size` counts sites, and the files may not be visible to a cluster's workers.
    device = "cpu" if engine.client else engine.device
    local_engine = replace(engine, block_size=None, client=None, device=device)
    manifest = source.manifest
    for block in local_engine.stream(
        correct_arrays,
        source,
        ProbeDesign(manifest.type_one_rows.astype(np.int32), manifest.is_red),
        rows=np.array(rows),
        bytes_per_site=_WORKING_BYTES_PER_VALUE * source.shape[1],
        label="Preprocessing",
        unit="arrays",
        max_thread_count=_MAX_THREAD_COUNT,
    ):
        for index in range(block.sites.stop - block.sites.start):
            yield CorrectedArray(*(leaf[index] for leaf in block.arrays))


def _get_stage_path(directory: Path, first_row: int) -> Path:
    return directory / f"{first_row}.betas"


def _read_summaries(directory: Path, first_row: int) -> list[np.ndarray]:
    with np.load(_get_stage_path(directory, first_row).with_suffix(".npz")) as archive:
        return list(archive.values())
