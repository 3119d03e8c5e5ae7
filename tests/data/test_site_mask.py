"""The mask of a site table, in the analyses other than `ewas`."""

import numpy as np
import pandas as pd
import pytest

import jaxtca

SITE_COUNT = 200


@pytest.fixture(scope="module")
def simulated():
    """Return the docstrings' cohort, whose programs are shared, with an effect at ten sites."""
    cohort = jaxtca.simulate(SITE_COUNT, 120, 3, affected=0)
    betas = cohort.betas.copy()
    betas.iloc[:10] = 0.5 * betas.iloc[:10] + 0.2 * cohort.samples["disease"].to_numpy(np.float32)
    rows = np.arange(SITE_COUNT)
    columns = {"chromosome": "1", "position": 1 + 200 * rows, "masked": rows < 5}
    return betas, cohort.fractions, cohort.samples, pd.DataFrame(columns, betas.index)


def test_meta_and_regions_skip_masked_sites(simulated):
    *inputs, site_table = simulated
    study = jaxtca.ewas(*inputs, phenotype="disease", cell_covariates="age")
    for keep_masked, first_row in ((False, 5), (True, 0)):
        options = {"site_table": site_table, "keep_masked": keep_masked}
        table = jaxtca.meta([study], **options).table
        assert list(np.flatnonzero(table["hit"][:10])) == list(range(first_row, 10))
        assert table["status"].eq("masked").sum() == first_row
        assert jaxtca.regions(study, **options)["start"].min() == 1 + 200 * first_row


def test_screen_skips_masked_sites(simulated):
    betas, _, samples, site_table = simulated
    options = {"samples": samples, "kernels": jaxtca.Kernels([0.2, 0.5, 0.8], 0.15, 1)}
    result = jaxtca.screen(betas, "disease", site_table=site_table, **options)
    assert result.table.index.equals(betas.index[5:])
    assert [note.item_count for note in result.notes if note.code == "sites_masked"] == [5]
    with pytest.raises(jaxtca.InputError, match=r"No site is left.*keep_masked=True"):
        jaxtca.screen(betas, "disease", site_table=site_table.assign(masked="TRUE"), **options)


def test_meqtl_skips_masked_sites(simulated):
    betas, fractions, _, site_table = simulated
    variants = site_table.drop(columns="masked").set_axis([f"rs{j}" for j in range(SITE_COUNT)])
    counts = np.random.default_rng(0).binomial(2, 0.3, betas.shape)
    dosages = pd.DataFrame(counts, variants.index, betas.columns)
    options = {"variant_table": variants, "window": 10_000, "permutations": 32}
    result = jaxtca.meqtl(betas, dosages, fractions, site_table=site_table, **options)
    assert result.table.index.equals(betas.index[5:])
    assert result.table["status"].eq("ok").all()
