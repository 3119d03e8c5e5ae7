"""`jaxtca demo`."""

import jaxtca
from jaxtca.cli import flags


def run_demo(*, seed: flags.SeedFlag = 0) -> None:
    """Analyse a simulated cohort, and compare the result with the truth."""
    import pandas as pd

    cohort = jaxtca.simulate(seed=seed)
    print(cohort)
    study = jaxtca.ewas(
        cohort.betas,
        cohort.fractions,
        cohort.samples,
        phenotype="disease",
        cell_covariates="disease + age",
        global_covariates="sex + plate + smoking",
    )
    print(study)
    has_effect = cohort.effects != 0
    is_affected = has_effect.any(axis=1)
    is_hit = study.table["hit"]
    print(
        f"\nThere are {is_hit.sum()} hits at a false discovery rate of {study.fdr:.0%}: "
        f"{(is_hit & is_affected).sum()} of the {is_affected.sum()} true ones, "
        f"and {(is_hit & ~is_affected).sum()} false."
    )

    cell_types = has_effect.columns
    is_called = study.table[[f"called_{name}" for name in cell_types]].set_axis(cell_types, axis=1)
    columns = {
        "fraction": cohort.fractions.mean(),
        "true effects": has_effect.sum(),
        "true calls": (is_called & has_effect).sum(),
        "false calls": (is_called & ~has_effect).sum(),
    }
    estimates = {
        "tensor RMSE": jaxtca.tensor(study.model, cohort.betas),
        "bulk RMSE": cohort.betas.to_numpy()[:, :, None],
    }
    for name, estimate in estimates.items():
        squared_errors = (cohort.tensor - estimate) ** 2
        columns[name] = squared_errors.mean(["site", "sample"]).to_pandas() ** 0.5
    print(f"\n{pd.DataFrame(columns).round(3).to_string(index_names=False)}")
    print("\nRMSE: root mean square error against each sample's true methylation in the cell type.")
