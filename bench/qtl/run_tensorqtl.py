"""Run tensorqtl on a study that `bench.qtl.peer` wrote. This script runs in tensorqtl's Python.

python run_tensorqtl.py DIRECTORY bulk | by-type | timed
"""

import sys
import time
from pathlib import Path

import pandas as pd
from tensorqtl import cis

directory = Path(sys.argv[1])
task = sys.argv[2]
tables = {path.stem: pd.read_parquet(path) for path in directory.glob("*.parquet")}
fractions = tables["fractions"]
variants = tables["variants"].set_axis(["chrom", "pos"], axis=1)
sites = tables["sites"].set_axis(["chr", "pos"], axis=1).sort_values(["chr", "pos"])
inputs = (tables["dosages"], variants, tables["betas"].loc[sites.index], sites)


def build_covariates(excluded_types: list[str]) -> pd.DataFrame:
    """Omit what tensorqtl adds itself: an intercept, and the main effect of an interaction."""
    remaining_fractions = fractions.drop(columns=excluded_types)
    return pd.concat([remaining_fractions.iloc[:, :-1], tables["samples"]], axis=1)


def map_interaction(cell_type: str, run_eigenmt: bool) -> pd.DataFrame:
    return cis.map_nominal(
        *inputs,
        prefix="run",
        covariates_df=build_covariates([cell_type]),
        interaction_df=fractions[[cell_type]],
        maf_threshold=0.05,
        run_eigenmt=run_eigenmt,
        output_dir=str(directory),
        write_top=False,
        write_stats=False,
        verbose=False,
    )


if task == "bulk":
    table = cis.map_cis(*inputs, build_covariates([]), maf_threshold=0.05, seed=1, verbose=False)
    result = table[["pval_beta"]]
elif task == "by-type":
    result = pd.DataFrame({name: map_interaction(name, True)["pval_adj_bh"] for name in fractions})
else:
    start_time = time.perf_counter()
    map_interaction(fractions.columns[0], False)
    result = pd.DataFrame({"seconds": [time.perf_counter() - start_time]})
result.to_csv(directory / "result.csv")
