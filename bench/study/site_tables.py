"""Simulated site IDs and site tables, with the density of a methylation array."""

import numpy as np
import pandas as pd


def build_site_ids(site_count: int) -> pd.Index:
    return pd.Index([f"cg{j:08d}" for j in range(site_count)], name="site")


def simulate_site_table(site_ids: pd.Index) -> pd.DataFrame:
    """Simulate positions in random order, with 55% of neighbours under 300 bp apart."""
    rng = np.random.default_rng(0)
    site_count = len(site_ids)
    distances_bp = np.where(rng.random(site_count) < 0.55, rng.integers(2, 300, site_count), 5000)
    ranks = rng.permutation(site_count)
    columns = {
        "chromosome": pd.Categorical((1 + ranks * 22 // site_count).astype(str)),
        "position": pd.array(np.cumsum(distances_bp)[ranks], "Int64"),
        "gene": pd.Categorical(np.char.add("G", (ranks // 30).astype(str))),
    }
    return pd.DataFrame(columns, site_ids)
