"""The false and true hits of `regress` beside a batch or a variable response, at FDR 0.05.

python -m bench.regression.batches [FIRST_SEED] [SEED_COUNT]
"""

import logging
import sys
from functools import partial

import pandas as pd

import jaxtca
from bench.association.planted import PlantedStudy
from bench.confounders.real_effects import simulate_strong_batch, simulate_variable_response

STUDIES = {
    **{
        f"batch {correlation}, {record}": partial(
            simulate_strong_batch, correlation=correlation, record=record
        )
        for correlation in (0.3, 0.5)
        for record in ("chips", "none", "sheet")
    },
    "variable response": partial(
        simulate_variable_response, proportion=0.05, misreported=False, chips=True
    ),
}


def fit_study(study: PlantedStudy) -> jaxtca.Model:
    """Fit the model with the study's covariates, but without its phenotype or batch."""
    covariates = list(study.samples.columns.drop(["y", "prepared"], errors="ignore"))
    return jaxtca.fit(study.betas, study.fractions, study.samples, global_covariates=covariates)


def count_hits(study: PlantedStudy, table: pd.DataFrame) -> dict[str, int]:
    is_true, is_hit = study.effects.any(axis=1), table["q_joint"] < 0.05
    return {
        "true sites": is_true.sum(),
        "true hits": (is_hit & is_true).sum(),
        "false hits": (is_hit & ~is_true).sum(),
    }


def main(first_seed: int = 100, seed_count: int = 3) -> None:
    logging.disable(logging.WARNING)
    for name, simulate_study in STUDIES.items():
        rows = []
        for seed in range(first_seed, first_seed + seed_count):
            study = simulate_study(seed)
            model = fit_study(study)
            for factors in ("auto", 0):
                table = jaxtca.regress(model, study.betas, "y", hidden_factors=factors)
                rows.append({"hidden_factors": str(factors)} | count_hits(study, table))
        totals = pd.DataFrame(rows).groupby("hidden_factors", sort=False).sum()
        print(f"\n{name}\n{totals}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
