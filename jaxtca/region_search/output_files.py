"""Write regions as a CSV table, and as BED for genome browsers."""

from pathlib import Path

import numpy as np
import pandas as pd

from jaxtca.data.aliases import PathLike
from jaxtca.io.input_files import track_input_files
from jaxtca.io.write.atomic import write_atomically
from jaxtca.io.write.tables import write_table

_MAX_BED_SCORE = 1000  # the limit of the BED format


def write_regions(regions: pd.DataFrame, output_directory: Path) -> None:
    """Write `regions.csv` and `regions.bed` into `output_directory`."""
    write_table(regions, output_directory / "regions.csv", overwrite=False)
    write_bed(regions, output_directory / "regions.bed")


@track_input_files
def write_bed(regions: pd.DataFrame, path: PathLike, *, overwrite: bool = False) -> None:
    """Write regions as a six-column BED file, in genome order.

    The regions count from 1, so each BED start, which counts from 0, is one less. The
    score is −10 log₁₀ `p_adjusted`, and at most 1000.

    Args:
        regions: The table that `regions` returns.
        path: The file to write.
        overwrite: Whether an existing file may be replaced.

    Raises:
        InputError: If `path` exists and may not be replaced.

    Example:
        >>> regions = jaxtca.regions(study, site_table=site_table)
        >>> jaxtca.write_bed(regions, "regions.bed")
    """
    rows = regions.sort_values(["chromosome", "start"])
    scores = -10 * np.log10(rows["p_adjusted"].clip(np.finfo(float).tiny))
    fields = {
        "chrom": rows["chromosome"],
        "start": rows["start"] - 1,
        "end": rows["end"],
        "name": rows.index,
        "score": scores.clip(0, _MAX_BED_SCORE).round().astype(int),
        "strand": ".",
    }
    # BED has no quoting, and many readers split at any whitespace. A leading =, +, @ or - would
    # start a formula in a spreadsheet.
    bed = pd.DataFrame(fields).astype(str).replace(r'[\s"]|^[=+@-]', "_", regex=True)
    with write_atomically(path, overwrite) as temporary_path:
        bed.to_csv(temporary_path, sep="\t", header=False, index=False, lineterminator="\n")
