"""The results that the tests of plots and of reports display."""

import numpy as np
import pandas as pd
import pytest

import jaxtca


@pytest.fixture(scope="session")
def simulated():
    return jaxtca.simulate(250, 300, 3, affected=0.15, effect_size=0.25, seed=3)


@pytest.fixture(scope="session")
def study(simulated):
    """Return a study with one constant site, one without values and five without a position."""
    betas = simulated.betas.copy()
    betas.iloc[0], betas.iloc[1] = 0.5, np.nan
    rng = np.random.default_rng(0)
    annotations = {
        "chr": rng.choice(["chr1", "chr2", "chr10", "chrX"], len(betas)),
        "pos": rng.integers(1, 2 * 10**8, len(betas)),
        "gene": [f"GENE{index // 3}" for index in range(len(betas))],
    }
    return jaxtca.ewas(
        betas,
        simulated.fractions,
        simulated.samples,
        phenotype="disease",
        cell_covariates="age",
        global_covariates="sex + plate + smoking",
        site_table=pd.DataFrame(annotations, betas.index).iloc[:-5],
    )


@pytest.fixture(scope="session")
def betas_and_screen():
    """Return betas and their screen. The first four sites are 0.3 higher in group "b"."""
    rng = np.random.default_rng(0)
    groups = pd.Series(["a", "b"] * 40, [f"s{index}" for index in range(80)], name="arm")
    site_ids = [f"cg{index:05d}" for index in range(30)]
    betas = pd.DataFrame(rng.normal(0.3, 0.05, (30, 80)), site_ids, groups.index)
    betas.iloc[:4, 1::2] += 0.3
    kernels = jaxtca.Kernels([0.3, 0.6, 0.9], 0.05, 0.5)
    return betas, jaxtca.screen(betas, groups, kernels=kernels, permutation_check=True)
