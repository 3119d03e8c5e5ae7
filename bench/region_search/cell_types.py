"""Regions whose effects cancel in the bulk, and the error rate with several cell types.

    python -m bench.region_search.cell_types null [--runs 100]
    python -m bench.region_search.cell_types power [--runs 10]

Each of six blood types has its own permutation of the samples of `saliva-chr22`, so the errors are
heavy-tailed, depend on the fractions, and have real correlations between neighbours.
"""

import argparse
import itertools
import logging

import numpy as np
import pandas as pd

import jaxtca
from bench.association.planted import read_blood_cohort
from bench.region_search.accuracy import (
    PHENOTYPE_GENERATORS,
    read_saliva_betas,
    read_saliva_sites,
    simulate_regions,
)

_PHENOTYPES_PER_CALL = 10
_EFFECT_IN_STANDARD_ERRORS = 4


def simulate_mixtures(seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the betas and the fractions of 100 samples without any effect."""
    rng = np.random.default_rng([seed, 2])
    saliva = read_saliva_betas()
    fractions = read_blood_cohort()[1].sample(saliva.shape[1], random_state=rng)
    cells = saliva.T.fillna(saliva.mean(axis=1)).to_numpy()
    values = sum(weights[:, None] * rng.permutation(cells) for weights in fractions.to_numpy().T)
    return pd.DataFrame(values, saliva.columns, saliva.index).T, fractions.set_axis(saliva.columns)


def measure_error_rate(run_count: int) -> None:
    tests = []
    for seeds in itertools.batched(range(run_count), _PHENOTYPES_PER_CALL):
        betas, fractions = simulate_mixtures(seeds[0])
        draw_phenotype = PHENOTYPE_GENERATORS["balanced"]
        phenotypes = {f"y{seed}": draw_phenotype(np.random.default_rng(seed)) for seed in seeds}
        sheet = pd.DataFrame(phenotypes, betas.columns)
        studies = jaxtca.ewas(
            betas, fractions, sheet, phenotype=list(phenotypes), site_table=read_saliva_sites()
        )
        tests += [set(jaxtca.regions(study)["test"]) for study in studies.values()]
    counts = {name: sum(name in found for found in tests) for name in ("bulk", "differ")}
    print(f"{sum(map(bool, tests))} of {run_count} runs report a region; by test: {counts}")


def measure_power(run_count: int) -> None:
    """Plant opposite effects in neutrophils and CD4 cells, whose sum in the bulk is 0."""
    results = []
    for seed in range(run_count):
        betas, fractions = simulate_mixtures(seed)
        _, y, rows = simulate_regions(seed)
        relative = fractions / fractions.mean()
        column = (relative["CD4."] - relative["Nue"]).to_numpy() * (y - y.mean())
        values = betas.to_numpy(copy=True)
        se = values[rows].std(axis=2, keepdims=True) / np.linalg.norm(column)
        values[rows] += _EFFECT_IN_STANDARD_ERRORS * se * column
        planted = pd.DataFrame(values.clip(0, 1), betas.index, betas.columns)
        study = jaxtca.ewas(planted, fractions, phenotype=y, site_table=read_saliva_sites())
        table = jaxtca.regions(study)
        masks = {"single hits": study.table["hit"].to_numpy()}
        for name, found in (("bulk regions", table[table["test"] == "bulk"]), ("regions", table)):
            masks[name] = betas.index.isin(";".join(found["sites"]).split(";"))
        results.append({name: mask[rows].any(axis=1).mean() for name, mask in masks.items()})
    print(pd.DataFrame(results).mean().round(3).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=("null", "power"))
    parser.add_argument("--runs", type=int)
    arguments = parser.parse_args()
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    if arguments.benchmark == "power":
        measure_power(arguments.runs or 10)
    else:
        measure_error_rate(arguments.runs or 100)


if __name__ == "__main__":
    main()
