"""Power and coverage of the cell-type and joint tests, compared with least squares and R TCA."""

import argparse
import logging

import numpy as np
import pandas as pd

import jaxtca
from bench import peer
from bench.association.calibration import print_table
from bench.association.null_studies import (
    PHENOTYPE_KINDS,
    FittedCohort,
    build_effect_cases,
    draw_null_phenotype,
    fit_cohort,
    fit_least_squares,
    get_type_columns,
)

FALSE_POSITIVE_RATE = 0.01
R_TEST_CODE = f"""
fit <- {peer.TCA_CALL.format("")}
keep("p", cbind(fit$gammas_hat_pvals[, paste0(colnames(W), ".y")], fit$gammas_hat_pvals.joint))
"""


def run_r_tca(betas: pd.DataFrame, model: jaxtca.Model, y: pd.Series) -> np.ndarray:
    """Return R TCA's p-values: one column for each cell type, then the joint test."""
    tables = {"W": model.fractions, "C1": y.to_frame(), "C2": model.design.global_}
    return peer.run_r(R_TEST_CODE, X=betas, **tables)["p"].to_numpy()


def measure_power(
    cohort: FittedCohort, kind: str, phenotype_count: int, with_r: bool
) -> pd.DataFrame:
    """Measure power at an equal false positive rate, and the bias and coverage of the effects.

    For each phenotype, each of 500 random sites gets one case of `build_effect_cases`, or no effect
    with probability 1/3. The result has one row for each case.
    """
    rng = np.random.default_rng(2)
    model = cohort.model
    type_count = model.fractions.shape[1]
    p_value_runs: dict[str, list[np.ndarray]] = {"jaxtca": [], "least squares": [], "R TCA": []}
    runs = []
    for _ in range(phenotype_count):
        y = draw_null_phenotype(kind, model, rng)
        betas = cohort.betas.sample(500, random_state=rng)
        design = cohort.build_design(y)
        _, residual_std, precision = fit_least_squares(betas.to_numpy(), design, type_count)
        cases = build_effect_cases(model.fractions, precision)
        case_codes = rng.integers(len(cases) * 3 // 2, size=len(betas)).clip(max=len(cases))
        case_effects = np.array([*(effect for effect, _ in cases.values()), np.zeros(type_count)])
        truth = case_effects[case_codes] * (residual_std * rng.choice([-1, 1], len(betas)))[:, None]
        betas += truth @ (model.fractions.to_numpy() * (y - y.mean()).to_numpy()[:, None]).T
        table = jaxtca.associate(model, betas, y)
        p_value_runs["jaxtca"].append(get_type_columns(table, "p", model))
        least_squares = fit_least_squares(betas.to_numpy(), design, type_count)
        p_value_runs["least squares"].append(least_squares.p_values)
        if with_r:
            p_value_runs["R TCA"].append(run_r_tca(betas, model, y))
        effect, se = (get_type_columns(table, quantity, model) for quantity in ("effect", "se"))
        runs.append((case_codes, truth, effect, se))

    case_codes, truth, effect, se = map(np.concatenate, zip(*runs, strict=True))
    p_values = {method: np.concatenate(arrays) for method, arrays in p_value_runs.items() if arrays}
    is_null = case_codes == len(cases)
    rows = {}
    for code, (case, (_, test_index)) in enumerate(cases.items()):
        is_case = case_codes == code
        null_columns = slice(type_count) if test_index < type_count else type_count
        row = {}
        for method, values in p_values.items():
            threshold = np.quantile(values[is_null][:, null_columns], FALSE_POSITIVE_RATE)
            row[method] = (values[is_case, test_index] < threshold).mean()
        row["of the best"] = row["jaxtca"] / max(list(row.values())[1:])
        true_z = truth[is_case] / se[is_case]
        row["estimate / truth"] = (effect[is_case] / se[is_case] * true_z).sum() / (true_z**2).sum()
        row["coverage"] = (np.abs(effect - truth) < 1.96 * se)[is_case].mean()
        rows[case] = row
    summary = pd.DataFrame(rows).T
    summary.loc["mean"] = summary.mean()
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--phenotypes", type=int, default=20)
    parser.add_argument("--kind", choices=PHENOTYPE_KINDS, default="balanced")
    parser.add_argument("--no-r", action="store_true", help="do not run R TCA")
    arguments = parser.parse_args()
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    for name in ("blood-658", "blood-100"):
        cohort = fit_cohort(name)
        table = measure_power(cohort, arguments.kind, arguments.phenotypes, not arguments.no_r)
        print_table(f"{name}: power at a false positive rate of {FALSE_POSITIVE_RATE}", table, 3)


if __name__ == "__main__":
    main()
