"""The Parquet file of all site–variant pairs below a p-value threshold."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxtca.data.aliases import PathLike
from jaxtca.errors import InputError
from jaxtca.io.write.atomic import validate_output_path
from jaxtca.io.write.parquet_parts import write_parquet_parts
from jaxtca.messages import Parameter
from jaxtca.qtl.scanner import PairScanner
from jaxtca.qtl.windows import CisWindows


def validate_pairs_path(pairs: PathLike, overwrite: bool) -> Path:
    """Return the path of the pairs file, after checking that it may be written."""
    if not str(pairs).lower().endswith(".parquet"):
        raise InputError(
            Parameter("pairs"), f" must name a file that ends in .parquet, not {str(pairs)!r}."
        )
    return validate_output_path(pairs, overwrite)


def write_pairs(
    scanner: PairScanner,
    windows: CisWindows,
    threshold: float,
    attrs: Mapping[Any, Any],
    path: Path,
    overwrite: bool,
) -> None:
    """Scan `windows` a second time, and write the pairs with `p_nominal` ≤ `threshold`.

    Args:
        scanner: The scanner of the first pass.
        windows: Only the ranges in which the first pass found such pairs.
        threshold: The largest nominal p-value to write.
        attrs: The notes and provenance for the file's metadata.
        path: The file to write.
        overwrite: Whether an existing file may be replaced.
    """
    has_pairs = len(windows.site_rows) > 0

    def iter_parts(completed_tile_count: int) -> Iterator[tuple[int, pd.DataFrame]]:
        if has_pairs:
            yield from scanner.iter_pair_tables(windows, threshold, completed_tile_count)

    no_rows = np.empty(0, int)
    empty_table = scanner.build_pair_table(no_rows, no_rows, np.empty(0))
    empty_table.attrs = attrs
    checkpoint = scanner.open_pairs_checkpoint(windows, threshold) if has_pairs else None
    write_parquet_parts(path, empty_table, iter_parts, overwrite=overwrite, checkpoint=checkpoint)
