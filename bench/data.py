"""The real cohorts: in $JAXTCA_DATA, or in `shared/data` beside the checkout."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

DATA_DIRECTORY = Path(
    os.environ.get("JAXTCA_DATA") or Path(__file__).resolve().parents[2] / "shared/data"
)


def read_cohort(name: str) -> tuple[pd.DataFrame | None, ...]:
    """Read a data set's betas, fractions and sample sheet, with None for one that it lacks."""
    files = (
        DATA_DIRECTORY / name / file for file in ("betas.csv.gz", "fractions.csv", "samples.csv")
    )
    return tuple(pd.read_csv(f, index_col=0) if f.exists() else None for f in files)


def read_sorted_blood(name: str) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
    """Read bulk samples mixed from sorted cells: betas, fractions and the true tensor."""
    betas, fractions, _ = read_cohort(f"sorted-blood/{name}")
    cells = pd.read_csv(DATA_DIRECTORY / "sorted-blood/sorted.csv.gz", index_col=0).loc[betas.index]
    sources = pd.read_csv(DATA_DIRECTORY / "sorted-blood" / name / "sources.csv", index_col=0)
    return betas, fractions, np.stack([cells[sources[h]] for h in fractions.columns], axis=2)


def repeat_sites(betas: pd.DataFrame, sites: int) -> pd.DataFrame:
    """Repeat the sites cyclically to `sites` rows, under new IDs."""
    values = np.resize(betas.to_numpy(), (sites, betas.shape[1]))
    return pd.DataFrame(values, [f"cg{j:08d}" for j in range(sites)], betas.columns, copy=False)
