import numpy as np
import pandas as pd
import pytest

import jaxtca


@pytest.fixture(scope="session")
def simulated():
    return jaxtca.simulate(250, 300, 3, affected=0.15, effect_size=0.25, seed=3)


@pytest.fixture(scope="session")
def site_table(simulated):
    sites, rng = simulated.betas.index, np.random.default_rng(0)
    columns = {
        "chr": rng.choice(["chr1", "chr2", "chr10", "chrX"], len(sites)),
        "pos": rng.integers(1, 2 * 10**8, len(sites)),
        "gene": [f"GENE{index // 3}" for index in range(len(sites))],
        "Relation_to_UCSC_CpG_Island": rng.choice(["Island", "N_Shore"], len(sites)),
        "UCSC_RefGene_Group": rng.choice(["Body", "TSS200"], len(sites)),
    }
    return pd.DataFrame(columns, sites)


@pytest.fixture(scope="session")
def study(simulated, site_table):
    """Return a study with one constant site, one missing site, and five without annotations."""
    betas = simulated.betas.copy()
    betas.iloc[0], betas.iloc[1] = 0.5, np.nan
    return jaxtca.ewas(
        betas,
        simulated.fractions,
        simulated.samples,
        phenotype="disease",
        cell_covariates="age",
        global_covariates="sex + plate + smoking",
        site_table=site_table.iloc[:-5],
    )
