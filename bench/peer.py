"""Run R TCA as a black box: one process on each core, each on its own chunk of the sites.

Install it with `micromamba create -p ./r -c conda-forge r-tca`, and put its Rscript on PATH or
in $RSCRIPT.
"""

import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import jaxtca
from jaxtca.resources import get_core_count

CORE_COUNT = get_core_count()
TCA_CALL = "tca(X, W, C1 = C1, C2 = C2, verbose = FALSE, log_file = NULL{})"

_PRELUDE = """
suppressMessages(library(TCA))
C1 <- NULL; C2 <- NULL
for (f in list.files("in")) {
  assign(f, as.matrix(read.csv(file.path("in", f), row.names = 1, check.names = FALSE)))
}
keep <- function(name, value) write.csv(value, file.path("out", name))
timed <- function(name, code) keep(name, system.time(code)[["elapsed"]])
"""


def run_r(code: str, **tables: pd.DataFrame | None) -> dict[str, pd.DataFrame]:
    """Run R code on one core, with each table as a matrix of that name.

    The code returns results with `keep("name", value)` and `timed("name", expression)`.
    """
    rscript = os.environ.get("RSCRIPT") or shutil.which("Rscript")
    if not rscript:
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "in").mkdir()
        (directory / "out").mkdir()
        for key, table in tables.items():
            if table is not None and table.size:
                table.to_csv(directory / "in" / key)
        (directory / "run.R").write_text(_PRELUDE + code)
        one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        process = subprocess.run(
            [rscript, "run.R"], cwd=directory, env=one_thread, capture_output=True, text=True
        )
        if process.returncode:
            raise RuntimeError(f"R failed:\n{process.stderr[-2000:]}")
        return {f.name: pd.read_csv(f, index_col=0) for f in (directory / "out").iterdir()}


def measure_r_rates(code: str, X: pd.DataFrame, **tables: pd.DataFrame | None) -> dict[str, float]:
    """Return sites a second over all cores for each `timed` step, without start-up or reading."""
    site_chunks = [X.iloc[rows] for rows in np.array_split(np.arange(len(X)), CORE_COUNT)]
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        results = list(pool.map(lambda chunk: run_r(code, X=chunk, **tables), site_chunks))
    return {
        step: sum(len(x) / r[step].iloc[0, 0] for x, r in zip(site_chunks, results, strict=True))
        for step in results[0]
    }


def measure_standard_rate(sites_per_core: int = 1000) -> float:
    """Return sites a second of R's default `tca`, which also tests, on the standard workload."""
    cohort = jaxtca.simulate(sites_per_core * CORE_COUNT)
    return measure_r_rates(f'timed("fit", {TCA_CALL.format("")})', **build_standard_inputs(cohort))[
        "fit"
    ]


def build_standard_inputs(cohort) -> dict[str, pd.DataFrame]:
    """Return a simulated cohort as R's X, W, C1 and C2."""
    C1 = cohort.samples[["disease", "age"]]
    C2 = pd.get_dummies(cohort.samples.drop(columns=C1.columns), drop_first=True, dtype=float)
    return {"X": cohort.betas, "W": cohort.fractions, "C1": C1, "C2": C2}
