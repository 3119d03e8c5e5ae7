"""`associate` at default settings on correlated samples: people, chips and latent factors."""

import argparse
import logging
import time

import numpy as np
import pandas as pd
from scipy import stats

import jaxtca
from bench.association.calibration import ALPHAS, compute_rate_ratios, print_table
from bench.association.null_studies import fit_cohort
from bench.association.planted import COVARIATES, PATTERNS, PlantedStudy, simulate_planted_study
from bench.confounders.studies import (
    CLUSTERED_PHENOTYPES,
    RelatedStudy,
    draw_clustered_phenotype,
    read_blood_chips,
    simulate_sibships,
    simulate_two_visits,
)

PARTS = ("level", "factor", "pairs", "cost")


def fit_study(
    study: PlantedStudy | RelatedStudy, sheet: pd.DataFrame | None = None
) -> jaxtca.Model:
    """Fit `study` with age and sex, and with `sheet` instead of its own if one is given."""
    sheet = study.samples if sheet is None else sheet
    return jaxtca.fit(study.betas, study.fractions, sheet, global_covariates=COVARIATES)


def measure_false_positives(seed_count: int) -> pd.DataFrame:
    """Measure false positive rates over α, with and without a column for the person."""
    tables: dict[tuple[str, str], list[pd.DataFrame]] = {}
    simulators = {"two visits": simulate_two_visits, "sibships of 1-5": simulate_sibships}
    for name, simulate_study in simulators.items():
        for seed in range(seed_count):
            study = simulate_study(seed, copies=20, factors=seed % 2 == 1)
            for variant, dropped in (("named", []), ("unnamed", ["person"])):
                model = fit_study(study, study.samples.drop(columns=dropped))
                results = jaxtca.associate(model, study.betas, CLUSTERED_PHENOTYPES)
                for kind, table in results.items():
                    tables.setdefault((f"{name}, {variant}", kind), []).append(table)
    blood = fit_cohort("blood-658")
    chips = read_blood_chips()
    rng = np.random.default_rng(0)
    tables["blood-658", "by chip"] = [
        jaxtca.associate(blood.model, blood.betas, draw_clustered_phenotype("between", chips, rng))
        for _ in range(20 * seed_count)
    ]
    ratios = {key: compute_rate_ratios(runs, ALPHAS[:2]) for key, runs in tables.items()}
    return pd.DataFrame(ratios).T


def add_latent_factor(study: PlantedStudy, seed: int) -> PlantedStudy:
    """Add a factor that has a correlation of 0.3 with the phenotype, and affects 30% of sites."""
    rng = np.random.default_rng([seed, 1])
    y = stats.zscore(study.samples["y"].to_numpy())
    noise = rng.normal(size=len(y))
    factor = 0.3 * y + np.sqrt(1 - 0.3**2) * stats.zscore(noise - y * (y @ noise) / len(y))
    values = study.betas.to_numpy()
    basis = np.linalg.qr(np.hstack([study.fractions, study.samples])).Q
    std = (values - values @ basis @ basis.T).std(axis=1)
    loadings = 0.7 * std * rng.normal(size=len(std)) * (rng.random(len(std)) < 0.3)
    return study._replace(betas=study.betas + np.outer(loadings, factor))


def count_hits(study: PlantedStudy, **options) -> np.ndarray:
    """Count the true and the false hits at an FDR of 0.05."""
    is_hit = jaxtca.associate(fit_study(study), study.betas, "y", **options)["q_any"] <= 0.05
    has_effect = study.effects.any(axis=1)
    return np.array([is_hit[has_effect].sum(), is_hit[~has_effect].sum()])


def measure_factor_adjustment(seed_count: int) -> pd.DataFrame:
    """Measure true and false hits with a confounding factor, with dense effects, and with both."""
    runs = []
    for seed in range(seed_count):
        pattern = PATTERNS[seed % len(PATTERNS)]
        unconfounded = simulate_planted_study(pattern, seed)
        confounded = add_latent_factor(unconfounded, seed)
        dense = simulate_planted_study(pattern, seed, planted=6000)
        runs.append(
            {
                "no factor": count_hits(unconfounded),
                "factor": count_hits(confounded),
                "factor, hidden_factors=0": count_hits(confounded, hidden_factors=0),
                "30% of sites": count_hits(dense),
                "30% of sites, hidden_factors=0": count_hits(dense, hidden_factors=0),
                "30% of sites and factor": count_hits(add_latent_factor(dense, seed)),
            }
        )
    rows = {}
    for case in runs[0]:
        true_counts, false_counts = np.array([run[case] for run in runs]).T
        hit_counts = true_counts + false_counts
        rows[case] = {
            "true hits": true_counts.mean(),
            "false discovery proportion": false_counts.sum() / hit_counts.sum(),
            "in the worst study": (false_counts / hit_counts).max(),
        }
    return pd.DataFrame(rows).T


def measure_paired_power(seed_count: int) -> pd.DataFrame:
    """Measure power at p < 1e-4 for within-pair effects of 3 to 6 errors, at 5% of sites."""
    powers: dict[tuple[int, str], list[float]] = {}
    for person_count in (60, 150):
        for seed in range(seed_count):
            rng = np.random.default_rng([seed, 2])
            study = simulate_two_visits(seed, person_count, copies=20)
            y = study.samples["within"].to_numpy()
            people = pd.get_dummies(study.samples["person"], dtype=float)
            nuisance = np.hstack([people, study.fractions.iloc[:, 1:], study.samples[COVARIATES]])
            q, r_factor = np.linalg.qr(np.column_stack([nuisance, y]))
            values = study.betas.to_numpy()
            df = len(y) - q.shape[1]
            std = np.sqrt(np.square(values - values @ q @ q.T).sum(axis=1) / df)
            has_effect = rng.random(len(std)) < 0.05
            z_scores = has_effect * rng.choice([-1, 1], len(std)) * rng.uniform(3, 6, len(std))
            betas = study.betas + np.outer(z_scores * std / abs(r_factor[-1, -1]), y - y.mean())

            table = jaxtca.associate(fit_study(study._replace(betas=betas)), betas, "within")
            p_values = {
                "paired least squares": stats.f.sf((betas.to_numpy() @ q[:, -1] / std) ** 2, 1, df),
                "p_bulk": table["p_bulk"],
                "p_any": table["p_any"],
            }
            for method, column in p_values.items():
                power = (column[has_effect] < 1e-4).mean()
                powers.setdefault((person_count, method), []).append(power)
    return pd.Series({key: np.mean(values) for key, values in powers.items()}).unstack()


def measure_chip_cost(site_count: int) -> pd.DataFrame:
    """Measure the seconds of a first and a second call, for 2,000 samples on 250 chips."""
    cohort = jaxtca.simulate(site_count, 2000)
    rng = np.random.default_rng(0)
    chips = rng.permutation(2000) // 8
    betas = cohort.betas + rng.normal(0, 0.005, (site_count, 250)).astype("float32")[:, chips]
    sheet = cohort.samples.assign(chip=[f"chip{chip}" for chip in chips])
    rows = {}
    for case, covariates, clusters in (
        ("no chips", "sex", None),
        ("as a covariate", "sex + chip", None),
        ("as clusters", "sex", "chip"),
    ):
        model = jaxtca.fit(betas, cohort.fractions, sheet, global_covariates=covariates)
        rows[case] = {}
        for call in ("first", "second"):
            start = time.perf_counter()
            jaxtca.associate(model, betas, "disease", clusters=clusters)
            rows[case][call] = time.perf_counter() - start
    return pd.DataFrame(rows).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, metavar=" | ".join(PARTS))
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--sites", type=int, default=50_000, help="for the part 'cost'")
    arguments = parser.parse_args()
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    measurements = {
        "level": lambda: measure_false_positives(arguments.seeds),
        "factor": lambda: measure_factor_adjustment(arguments.seeds),
        "pairs": lambda: measure_paired_power(arguments.seeds),
        "cost": lambda: measure_chip_cost(arguments.sites),
    }
    for part in arguments.parts:
        print_table(part, measurements[part](), 3)


if __name__ == "__main__":
    main()
