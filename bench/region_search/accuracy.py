"""The family-wise error rate and the power of `jaxtca.regions`, at its default settings.

    python -m bench.region_search.accuracy null [--runs 200] [--phenotype balanced]
    python -m bench.region_search.accuracy power [--runs 10]
    python -m bench.region_search.accuracy visits [--runs 100] [--phenotype between]

All use `saliva-chr22`. `visits` converts its 100 samples into 50 people with two visits each.
"""

import argparse
import itertools
import logging
from functools import cache

import numpy as np
import pandas as pd
from scipy import stats

import jaxtca
from bench.data import DATA_DIRECTORY, read_cohort
from jaxtca.region_search.search import search_regions
from jaxtca.region_search.windows import RSquaredNull, SiteWindows, find_runs

_FWER = 0.05
_MAX_GAP_BP = 500
_PHENOTYPES_PER_CALL = 10
PHENOTYPE_GENERATORS = {
    "balanced": lambda rng: 1.0 * (rng.permutation(100) < 50),
    "unbalanced": lambda rng: 1.0 * (rng.permutation(100) < 15),
    "skewed": lambda rng: rng.exponential(size=100),
    "three-levels": lambda rng: np.array([*"abc"])[rng.permutation(100) % 3],
    "between": lambda rng: np.repeat(1.0 * (rng.permutation(50) < 25), 2),
    "within": lambda rng: rng.permuted(np.tile([0.0, 1.0], (50, 1)), axis=1).ravel(),
}


@cache
def read_saliva_betas() -> pd.DataFrame:
    return read_cohort("saliva-chr22")[0]


@cache
def read_saliva_sites() -> pd.DataFrame:
    sites = pd.read_csv(DATA_DIRECTORY / "saliva-chr22/sites.csv.gz", index_col=0)
    return sites.loc[read_saliva_betas().index]


def find_saliva_runs() -> SiteWindows:
    positions = read_saliva_sites()["position"].to_numpy()
    return find_runs(np.zeros_like(positions), positions, _MAX_GAP_BP)


def simulate_two_visits(betas: pd.DataFrame) -> pd.DataFrame:
    """Simulate paired samples, whose intraclass correlation is from 0 to 0.9 by run of sites.

    The person's component keeps the run's real correlations. The visit's component has none.
    """
    rng = np.random.default_rng(0)
    run_starts = find_saliva_runs().start
    correlation = rng.uniform(0, 0.9, len(run_starts))[run_starts, None]
    means = np.nanmean(betas, axis=1, keepdims=True)
    centered = np.nan_to_num(betas.to_numpy() - means)
    person_effects = np.repeat(centered[:, :50], 2, axis=1)
    visit_effects = rng.permuted(centered, axis=1)
    values = (
        means + np.sqrt(correlation) * person_effects + np.sqrt(1 - correlation) * visit_effects
    )
    return pd.DataFrame(values.clip(0, 1), betas.index, betas.columns)


def measure_error_rate(
    betas: pd.DataFrame, phenotype_kind: str, run_count: int, person_ids: np.ndarray | None = None
) -> None:
    """Print how many random phenotypes yield a region. `person_ids` identifies repeated people."""
    draw_phenotype = PHENOTYPE_GENERATORS[phenotype_kind]
    has_region = []
    for seeds in itertools.batched(range(run_count), _PHENOTYPES_PER_CALL):
        phenotypes = {f"y{seed}": draw_phenotype(np.random.default_rng(seed)) for seed in seeds}
        sheet = pd.DataFrame(phenotypes, betas.columns)
        if person_ids is not None:
            sheet["person"] = person_ids
        studies = jaxtca.ewas(
            betas,
            "none",
            sheet,
            phenotype=list(phenotypes),
            site_table=read_saliva_sites(),
            clusters="auto" if person_ids is None else "person",
        )
        has_region += [len(jaxtca.regions(study)) > 0 for study in studies.values()]
    print(
        f"{phenotype_kind}: {sum(has_region)} of {run_count} runs report a region "
        f"({np.mean(has_region):.1%})"
    )


def simulate_regions(seed: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Add an effect of 3 standard errors to 50 regions, each of five sites within 400 bp.

    Returns:
        The betas, the phenotype, and the row indices as regions × sites.
    """
    rng = np.random.default_rng([seed, 1])
    betas = read_saliva_betas()
    positions = read_saliva_sites()["position"].to_numpy()
    starts: list[int] = []
    for start in rng.permutation(np.flatnonzero(positions[4:] - positions[:-4] <= 400)):
        if len(starts) < 50 and all(abs(positions[start] - positions[starts]) > 2000):
            starts.append(start)
    rows = np.array(starts)[:, None] + np.arange(5)
    y = PHENOTYPE_GENERATORS["balanced"](rng)
    values = betas.to_numpy(copy=True)
    se = np.nanstd(values, axis=1, ddof=1) / np.linalg.norm(y - y.mean())
    effects = 3 * se[rows] * rng.choice([-1, 1], (50, 1))
    values[rows] += effects[:, :, None] * (y - y.mean())
    return pd.DataFrame(values, betas.index, betas.columns), y, rows


def detect_by_least_squares(betas: pd.DataFrame, y: np.ndarray) -> dict[str, np.ndarray]:
    """Return the site masks that least squares finds: with Bonferroni, and with the search."""
    centered = np.nan_to_num(betas.sub(betas.mean(axis=1), axis=0))
    u = centered / np.linalg.norm(centered, axis=1, keepdims=True)
    r = u @ stats.zscore(y)[:, None] / np.sqrt(len(y))
    null = RSquaredNull(1, len(y) - 2)
    result = search_regions(
        r,
        find_saliva_runs(),
        lambda _: u.__getitem__,
        null,
        sample_count=len(y),
        fwer=_FWER,
        seed=0,
    )
    return {
        "single sites, least squares": null.compute_p_value(r[:, 0] ** 2) <= _FWER / len(r),
        "regions, least squares": result.regions.build_site_mask(len(r)),
    }


def measure_power(run_count: int) -> None:
    results = []
    for seed in range(run_count):
        betas, y, rows = simulate_regions(seed)
        study = jaxtca.ewas(betas, "none", phenotype=y, site_table=read_saliva_sites())
        region_sites = [sites.split(";") for sites in jaxtca.regions(study)["sites"]]
        masks = detect_by_least_squares(betas, y) | {
            "single sites, jaxtca": (study.table["p_bulk"] <= _FWER / len(betas)).to_numpy(),
            "regions, jaxtca": betas.index.isin([site for ids in region_sites for site in ids]),
        }
        result = {method: mask[rows].any(axis=1).mean() for method, mask in masks.items()}
        true_sites = set(betas.index[rows.ravel()])
        result["runs with a false region"] = any(map(true_sites.isdisjoint, region_sites))
        results.append(result)
    print(pd.DataFrame(results).astype(float).agg(["mean", "min", "max"]).T.round(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=("null", "power", "visits"))
    parser.add_argument("--runs", type=int)
    parser.add_argument("--phenotype", choices=PHENOTYPE_GENERATORS)
    arguments = parser.parse_args()
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    if arguments.benchmark == "power":
        measure_power(arguments.runs or 10)
    elif arguments.benchmark == "null":
        phenotype_kind = arguments.phenotype or "balanced"
        measure_error_rate(read_saliva_betas(), phenotype_kind, arguments.runs or 200)
    else:
        betas = simulate_two_visits(read_saliva_betas())
        phenotype_kind = arguments.phenotype or "between"
        measure_error_rate(betas, phenotype_kind, arguments.runs or 100, np.arange(100) // 2)


if __name__ == "__main__":
    main()
