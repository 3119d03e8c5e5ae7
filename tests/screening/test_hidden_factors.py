"""`screen` beside an unrecorded batch, and with groups that follow detected chips."""

import numpy as np
import pandas as pd

import jaxtca

KERNELS = jaxtca.Kernels([0.42, 0.5, 0.58], 0.035, 1)
SAMPLE_COUNT = 192
SITE_COUNT = 400
SAMPLE_IDS = [f"{200_000_000_000 + i // 8}_R0{i % 8 + 1}C01" for i in range(SAMPLE_COUNT)]


def run_screen(deviations, groups, **options):
    betas = pd.DataFrame(0.5 + 0.04 * deviations, columns=SAMPLE_IDS).rename(index="cg{}".format)
    return jaxtca.screen(betas, pd.Series(groups, SAMPLE_IDS), kernels=KERNELS, **options)


def test_unrecorded_batch_gives_few_false_hits():
    rng = np.random.default_rng(0)
    groups = np.arange(SAMPLE_COUNT) % 2
    batch = np.where(rng.random(SAMPLE_COUNT) < 0.25, 1 - groups, groups)
    loadings = 1.5 * rng.normal(size=SITE_COUNT) * (rng.random(SITE_COUNT) < 0.3)
    has_effect = np.arange(SITE_COUNT) < 30
    deviations = rng.normal(size=(SITE_COUNT, SAMPLE_COUNT)) + np.outer(loadings, batch - 0.5)
    result = run_screen(deviations + np.outer(1.2 * has_effect, groups - 0.5), groups)
    table = result.table
    is_hit = table["q_value"] <= 0.05
    assert is_hit[has_effect].mean() >= 0.85
    assert is_hit[~has_effect].sum() <= 0.1 * is_hit.sum()
    assert table["factor_dependent"][~has_effect].sum() > 10
    assert list(result.factor_decisions["decision"]) == ["confounder"]
    assert len(result.reported_sites()) == (is_hit | table["factor_dependent"]).sum()


def test_detected_chips_are_discounted():
    rng = np.random.default_rng(0)
    chips = np.arange(SAMPLE_COUNT) // 8
    deviations = rng.normal(size=(SITE_COUNT, SAMPLE_COUNT))
    deviations += 0.45 * rng.normal(size=(SITE_COUNT, chips.max() + 1))[:, chips]
    result = run_screen(deviations, chips % 2, hidden_factors=0)
    assert result.table["design_effect"].median() > 1.5
    assert result.hits().empty
