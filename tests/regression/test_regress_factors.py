"""`regress` beside a batch that correlates with the phenotype."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca.diagnostics import Diagnostics


@pytest.fixture(scope="module")
def batched(study):
    """Move 30% of the sites with a recorded batch that correlates 0.5 with the phenotype."""
    rng = np.random.default_rng(0)
    batch = 1.0 * (0.63 * study.y + 0.78 * rng.normal(size=200) > 0)
    loadings = (rng.random(256) < 0.3) * rng.normal(0, 0.07, 256)
    betas = (study.betas + np.outer(loadings, batch - 0.5)).clip(0, 1)
    betas.iloc[np.flatnonzero(loadings)[:10], ::5] = np.nan
    sheet = pd.DataFrame({"prepared": batch})
    model = study.fit(betas=betas)

    def regress(**options):
        options = {"samples": sheet, "two_step": True, "clusters": None} | options
        return jaxtca.regress(model, betas, study.y, **options)

    return SimpleNamespace(regress=regress, table=regress(), is_moved=loadings != 0)


def test_batch_causes_no_false_hits_and_true_hits_remain(batched):
    is_hit = batched.table.q_joint < 0.05
    is_unadjusted_hit = batched.regress(hidden_factors=0).q_joint < 0.05
    is_known_batch_hit = batched.regress(hidden_factors=0, covariates="prepared").q_joint < 0.05
    assert is_unadjusted_hit[:200].sum() > 25
    assert is_hit[:200].sum() <= 0.1 * is_hit.sum()
    assert is_hit[200:].sum() >= is_known_batch_hit[200:].sum() - 2 > 20


def test_sites_that_depend_on_the_batch_are_marked(batched):
    with Diagnostics() as diagnostics:
        table = batched.regress()
    assert table.attrs["hidden_factors"] == 1
    assert table.attrs["factor_decisions"]["factor_1"]["adjusted"]
    np.testing.assert_array_equal(table.q_direct, table.q_joint)
    assert table.factor_dependent[:200][batched.is_moved[:200]].sum() > 25
    assert "factors_follow_phenotype" in [diagnostic.code for diagnostic in diagnostics]


def test_factors_do_not_depend_on_the_tested_sites(batched):
    sites = batched.table.index[batched.is_moved][:20]
    np.testing.assert_allclose(
        batched.regress(sites=sites).p_joint, batched.table.p_joint[sites], rtol=1e-3
    )
