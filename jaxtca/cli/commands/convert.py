"""`jaxtca convert`."""

import logging

import jaxtca
from jaxtca.cli import flags
from jaxtca.cli.contexts import reserve_output
from jaxtca.io.write.result_kinds import ResultKind


def run_convert(
    betas: flags.BetasArgument,
    /,
    *,
    samples: flags.OptionalTableFlag = None,
    output: flags.OutputFlags,
) -> None:
    """Copy a matrix into a Zarr store, which later commands read fastest.

    --out is the store, such as betas.zarr.

    Args:
        samples: A table of samples, whose IDs determine the matrix's orientation.
    """
    from jaxtca.io.table_reader import read_table
    from jaxtca.io.write.matrix_store import write_matrix_store

    with reserve_output(output, ResultKind.CONVERT, [betas, samples]) as path:
        sample_ids = None if samples is None else read_table(samples).index
        matrix = jaxtca.open_matrix(betas, samples=sample_ids)
        write_matrix_store(matrix, path, overwrite=output.overwrite)
    site_count, sample_count = matrix.shape
    logging.getLogger("jaxtca").info(
        f"Wrote {site_count:,} sites × {sample_count:,} samples to {output.out}."
    )
