"""False positive rates of `associate` at default settings, for phenotypes without effects."""

import argparse
import logging
from itertools import product
from unittest import mock

import numpy as np
import pandas as pd

import jaxtca
from bench.association.null_studies import (
    PHENOTYPE_KINDS,
    FittedCohort,
    draw_null_phenotype,
    fit_cohort,
)
from jaxtca.association import adjustment
from jaxtca.association.associate import compute_associations
from jaxtca.association.permutation_null import (
    compute_permuted_statistics,
    estimate_null_distributions,
)
from jaxtca.association.permutation_test import generate_null_phenotypes
from jaxtca.confounders.groupings import SampleClusters
from jaxtca.stats.p_value_combination import combine_p_values, recalibrate_p_values

# False positive rates divided by α, by test and α.
type RateRatios = dict[tuple[str, float], float]

ALPHAS = (0.05, 1e-3, 1e-4)
FAR_TAIL_ALPHAS = (1e-4, 1e-6)
PARTS = ("blood", "far", "hard")
HIT_TESTS = ("any", "bulk", "joint")
# The arguments of `fit_cohort`.
BLOOD_COHORTS = (("blood-658", None, None), ("blood-658", 100, None), ("blood-100", None, None))
HARD_COHORTS = (
    ("blood-658", 30, None),
    ("blood-100", 40, 1000),
    ("breast-tumours", 100, None),
    ("colon-tumours", None, 500),
    ("sorted-blood/mix-500", None, 500),
    ("simulated", 30, 1000),
    ("simulated", 300, 500),
)


def compute_rate_ratios(tables: list[pd.DataFrame], alphas: tuple[float, ...]) -> RateRatios:
    """Compute the false positive rates over `alphas`. The cell types' tests are pooled."""
    p_values = pd.concat([table.filter(regex="^p_") for table in tables]).dropna(subset="p_any")
    tests = {name: p_values.pop(f"p_{name}").to_numpy() for name in (*HIT_TESTS, "differ")}
    tests["by type"] = p_values.to_numpy()
    return {
        (test, alpha): (values < alpha).mean() / alpha
        for test, values in tests.items()
        for alpha in alphas
    }


def measure_false_positives(
    cohort: FittedCohort, kinds: tuple[str, ...], phenotype_count: int
) -> RateRatios:
    """Run `associate` on `phenotype_count` null phenotypes of each of `kinds`."""
    rng = np.random.default_rng([1, PHENOTYPE_KINDS.index(kinds[0])])
    betas = jaxtca.open_matrix(cohort.betas)
    phenotypes = (draw_null_phenotype(kind, cohort.model, rng) for kind in kinds * phenotype_count)
    tables = [jaxtca.associate(cohort.model, betas, y) for y in phenotypes]
    return compute_rate_ratios(tables, ALPHAS)


def print_table(title: str, table: pd.DataFrame, digits: int) -> None:
    print(f"\n{title}\n{table.round(digits).to_string()}", flush=True)


def measure_far_tail(
    cohort: FittedCohort, kind: str, phenotype_count: int, draw_count: int
) -> RateRatios:
    """Measure the rates at 1e-4 and 1e-6, which complete runs would take hours to resolve.

    Each of `phenotype_count` null phenotypes is analysed as usual. Its null distributions are then
    applied to new phenotypes that have the same relation to the covariates.
    """
    rng = np.random.default_rng([2, PHENOTYPE_KINDS.index(kind)])
    rejection_counts = np.zeros((len(HIT_TESTS), len(FAR_TAIL_ALPHAS)))
    test_count = 0
    for seed in range(phenotype_count):
        phenotype = draw_null_phenotype(kind, cohort.model, rng)
        with mock.patch.object(
            adjustment, "estimate_null_distributions", wraps=estimate_null_distributions
        ) as spy:
            (result,) = compute_associations(cohort.model, cohort.betas, [phenotype])
        null_fit, design = spy.call_args.args[:2]
        nulls = estimate_null_distributions(*spy.call_args.args)
        count = draw_count // phenotype_count // len(null_fit.coordinates)
        if kind == "confounded":
            generator = generate_null_phenotypes(result.hypothesis, SampleClusters(), count, seed)
            permuted = np.array(list(generator))
        else:
            y = result.hypothesis.phenotype.to_numpy()
            permuted = np.array([rng.permutation(y) for _ in range(count)])
        permuted -= permuted.mean(axis=1, keepdims=True)
        draws = compute_permuted_statistics(null_fit, design, permuted)
        test_count += draws.bulk.size
        # The combination can be in the far tail only if one of its three tests is in its tail.
        statistics = np.array([draws.bulk, draws.marginal, draws.joint]).reshape(3, -1)
        distributions = nulls.bulk, nulls.marginal, nulls.joint
        tail_starts = np.array([distribution.quantiles[-1] for distribution in distributions])
        extreme = statistics[:, (statistics > tail_starts[:, None]).any(axis=0)]
        bulk, marginal, joint = (
            distribution.compute_p_values(values)
            for distribution, values in zip(distributions, extreme, strict=True)
        )
        combined = combine_p_values(bulk, marginal, joint)
        combined = recalibrate_p_values(combined, nulls.combination_knots)
        for index, p_values in enumerate((combined, bulk, joint)):
            rejection_counts[index] += (p_values[:, None] < FAR_TAIL_ALPHAS).sum(axis=0)
    ratios = (rejection_counts / test_count / FAR_TAIL_ALPHAS).ravel()
    return dict(zip(product(HIT_TESTS, FAR_TAIL_ALPHAS), ratios, strict=True))


def measure_part(part: str, null_count: int, draw_count: int) -> pd.DataFrame:
    """Return one row of rate ratios for each cohort and kind of phenotype in `part`."""
    rows = {}
    for name, sample_count, site_count in HARD_COHORTS if part == "hard" else BLOOD_COHORTS:
        cohort = fit_cohort(name, sample_count, site_count)
        label = f"{name}, {len(cohort.model.fractions)}"
        match part:
            case "blood":
                for kind in PHENOTYPE_KINDS:
                    rows[label, kind] = measure_false_positives(cohort, (kind,), null_count)
            case "far":
                for kind in PHENOTYPE_KINDS:
                    rows[label, kind] = measure_far_tail(cohort, kind, 6, draw_count)
            case "hard":
                count = null_count // 10
                rows[label, "mixed"] = measure_false_positives(cohort, PHENOTYPE_KINDS, count)
            case _:
                raise ValueError(f"part must be one of {PARTS}, not {part!r}.")
    return pd.DataFrame(rows).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, metavar=" | ".join(PARTS))
    parser.add_argument("--nulls", type=int, default=100, help="phenotypes of each kind")
    parser.add_argument("--draws", type=int, default=20_000_000, help="tests for the far tail")
    arguments = parser.parse_args()
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    for part in arguments.parts:
        table = measure_part(part, arguments.nulls, arguments.draws)
        print_table(f"{part}: false positives over the nominal rate", table, 2)


if __name__ == "__main__":
    main()
