"""`jaxtca simulate`."""

from typing import Literal

import jaxtca
from jaxtca.cli import flags
from jaxtca.cli.contexts import reserve_output
from jaxtca.io.write.result_kinds import ResultKind


def run_simulate(
    *,
    sites: flags.IntegerFlag = 2000,
    samples: flags.IntegerFlag = 500,
    cell_types: flags.IntegerFlag = 6,
    missing: flags.NumberFlag = 0,
    format: flags.ChoiceFlag[Literal["parquet", "csv", "tsv", "csv.gz", "tsv.gz"]] = "parquet",
    seed: flags.SeedFlag = 0,
    output: flags.OutputFlags,
) -> None:
    """Write a simulated blood cohort and its true parameters.

    --out is a directory for the betas, the fractions, the sample sheet and the true parameters.

    Args:
        sites: The number of sites.
        samples: The number of samples.
        cell_types: The number of cell types.
        missing: The proportion of betas that are missing.
        format: The file format of the betas and the true parameters.
    """
    import pandas as pd

    from jaxtca.io.write.atomic import write_atomically
    from jaxtca.io.write.provenance import create_provenance
    from jaxtca.io.write.tables import write_table

    settings = {
        "n_sites": sites,
        "n_samples": samples,
        "n_cell_types": cell_types,
        "missing": missing,
        "seed": seed,
    }
    with (
        reserve_output(output, ResultKind.SIMULATE, []) as path,
        write_atomically(path, output.overwrite) as directory,
    ):
        cohort = jaxtca.simulate(**settings)
        parameters = {"mu_": cohort.mu, "sigma_": cohort.sigma, "effect_": cohort.effects}
        truth = pd.concat([table.add_prefix(name) for name, table in parameters.items()], axis=1)
        truth.attrs["provenance"] = create_provenance("simulate", tau=cohort.tau, **settings)
        tables = {
            f"betas.{format}": cohort.betas,
            "fractions.csv": cohort.fractions,
            "samples.csv": cohort.samples,
            f"truth.{format}": truth,
        }
        for file_name, table in tables.items():
            write_table(table, directory / file_name, overwrite=False)
    print(f"{cohort}\nWritten to {output.out}")
