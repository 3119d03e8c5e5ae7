"""Write a table that exceeds memory to one Parquet file, part by part."""

import os
from collections.abc import Callable, Iterator

import pandas as pd
import pyarrow.parquet as pq

from jaxtca.io.write.atomic import write_atomically
from jaxtca.io.write.resumable_files import ResumableFiles, WriteCheckpoint
from jaxtca.io.write.tables import write_table


def write_parquet_parts(
    path: str | os.PathLike[str],
    template: pd.DataFrame,
    stream_parts: Callable[[int], Iterator[tuple[int, pd.DataFrame]]],
    *,
    overwrite: bool,
    checkpoint: WriteCheckpoint | None,
) -> int:
    """Write each part as a row group, and return the total number of rows.

    Args:
        path: The output file.
        template: A table without rows, with the columns and `attrs` of the output.
        stream_parts: Given the number of completed sites, yields the remaining parts, each with
            the number of sites that are completed after it.
        overwrite: Whether to replace an existing file.
        checkpoint: In a resumable run, the checkpoint of this pass. A later call resumes from it.
    """
    with write_atomically(path, overwrite) as temporary_path:
        # A Parquet file cannot be appended to after a kill, so the parts are separate files first.
        work_directory = checkpoint.get_private_directory() if checkpoint else temporary_path.parent
        part_files = ResumableFiles(work_directory / "parts", checkpoint)
        for site_count, part in stream_parts(part_files.site_count):
            write_table(part, part_files.directory / f"{site_count:012d}.parquet", overwrite=True)
            part_files.commit_stage(site_count)

        write_table(template, temporary_path, overwrite=False)
        schema = pq.read_schema(temporary_path)
        string_names = [name for name, dtype in template.dtypes.items() if dtype == "string"]
        row_count = 0
        with pq.ParquetWriter(temporary_path, schema, use_dictionary=string_names) as writer:
            for part_path in sorted(part_files.directory.glob("*.parquet")):
                with pq.ParquetFile(part_path) as part_file:
                    writer.write_table(part_file.read())
                    row_count += part_file.metadata.num_rows
    return row_count
