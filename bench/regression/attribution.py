"""How often `marginal_conditional` names the affected cell type, in the one-type simulation.

python -m bench.regression.attribution [SEED_COUNT]

The fitted model is compared with the same model without its covariance between cell types, which
is zero in the simulation.
"""

import logging
import sys
from dataclasses import replace

import numpy as np
import pandas as pd

import jaxtca
from bench.regression.supplement_data import COVARIATES, simulate_phenotype_cohort

CELL_TYPE_COUNT = 6
STRENGTHS = np.repeat([0, 0.3, 0.45, 0.6, 0.75, 0.9], 120)


def score_sites(table: pd.DataFrame) -> pd.DataFrame:
    """Score each affected site's p-values against its true cell type."""
    p = table.filter(regex="^p_").to_numpy()
    is_true = np.arange(len(p))[:, None] % CELL_TYPE_COUNT == np.arange(CELL_TYPE_COUNT)
    scores = {
        "smallest p is right": p[is_true] == p.min(axis=1),
        "right type at 0.0001": p[is_true] < 1e-4,
        "wrong type at 0.0001": ((p < 1e-4) & ~is_true).any(axis=1),
    }
    return pd.DataFrame(scores, dtype=float)[STRENGTHS > 0]


def main(seed_count: int = 6) -> None:
    logging.disable(logging.WARNING)
    fitted_scores, independent_scores = [], []
    for seed in range(seed_count):
        cohort, betas, y, _ = simulate_phenotype_cohort(CELL_TYPE_COUNT, "III", STRENGTHS, seed)
        fitted = jaxtca.fit(betas, cohort.fractions, cohort.samples, **COVARIATES)
        independent = replace(fitted, common_sigma=0 * fitted.common_sigma)
        for scores, model in ((fitted_scores, fitted), (independent_scores, independent)):
            table = jaxtca.regress(model, betas, y, test="marginal_conditional", two_step=True)
            scores.append(score_sites(table))
    fitted_table, independent_table = pd.concat(fitted_scores), pd.concat(independent_scores)
    summary = {
        "fitted": fitted_table.mean(),
        "independent": independent_table.mean(),
        "paired se": (fitted_table - independent_table.to_numpy()).sem(),
    }
    print(pd.DataFrame(summary).round(4))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
