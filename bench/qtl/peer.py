"""Run tensorqtl in a separate environment, whose interpreter is $TENSORQTL_PYTHON.

That environment needs torch, pandas-plink, qtl, Pgenlib, pyarrow and pandas below 3.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import pandas as pd

from bench.qtl.studies import GenotypedStudy


def run_tensorqtl(study: GenotypedStudy, task: str) -> pd.DataFrame:
    """Run one of the tasks of `run_tensorqtl.py` on `study`, and return its table."""
    interpreter = os.environ.get("TENSORQTL_PYTHON")
    if not interpreter:
        raise SystemExit("Set TENSORQTL_PYTHON to a Python interpreter that has tensorqtl.")
    with tempfile.TemporaryDirectory() as directory:
        for name in ("betas", "dosages", "fractions", "samples", "sites", "variants"):
            getattr(study, name).to_parquet(Path(directory, f"{name}.parquet"))
        script = Path(__file__).with_name("run_tensorqtl.py")
        # Without thread limits it uses all cores, as jaxtca does.
        environment = {
            name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")
        }
        command = [interpreter, script, directory, task]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        if process.returncode:
            raise SystemExit(f"tensorqtl failed:\n{process.stderr}")
        return pd.read_csv(Path(directory, "result.csv"), index_col=0)
