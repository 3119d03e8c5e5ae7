"""Each pair's statistics against a dense float64 regression, on the real study with NaNs added.

python -m bench.qtl.exactness
"""

import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from bench.qtl.studies import GenotypedStudy, load_real_study
from jaxtca.qtl.normal_scores import CLIP_ITERATIONS, CLIP_THRESHOLD

RANDOM_PAIR_COUNT = 3000
TOP_PAIR_COUNT = 200


def compute_residual_ss(design: np.ndarray, y: np.ndarray) -> float:
    return float(np.sum((y - design @ np.linalg.lstsq(design, y)[0]) ** 2))


def compute_f_test(reduced: np.ndarray, full: np.ndarray, y: np.ndarray) -> float:
    """Return the p-value of the F test of two nested designs."""
    numerator_df = full.shape[1] - reduced.shape[1]
    residual_df = len(y) - full.shape[1]
    residual_ss = compute_residual_ss(full, y)
    explained_ss = compute_residual_ss(reduced, y) - residual_ss
    statistic = explained_ss / numerator_df / (residual_ss / residual_df)
    return stats.f.sf(statistic, numerator_df, residual_df)


def compute_dense_scores(y: np.ndarray, null_design: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Compute the normal scores of a site without missing values, as the manual defines them."""

    def compute_fitted(design, values):
        return design @ np.linalg.lstsq(design, values, rcond=1e-9)[0]

    residuals = clipped = y - y.mean()
    for _ in range(CLIP_ITERATIONS):
        limit = CLIP_THRESHOLD * np.sqrt(np.mean(clipped**2))
        clipped = residuals.clip(-limit, limit)
        step = compute_fitted(null_design, clipped)
        residuals, clipped = residuals - step, clipped - step
    magnitudes = np.minimum(np.abs(residuals) / np.sqrt(np.mean(clipped**2)), CLIP_THRESHOLD)
    deviations = magnitudes / magnitudes.mean() - 1
    regressors = np.hstack([w, w**2])
    regressors -= regressors.mean(0)
    log_std = compute_fitted(regressors, deviations)
    null_squared_norm = np.linalg.matrix_rank(regressors, tol=1e-9) * np.mean(deviations**2)
    shrinkage_weight = max(1 - null_squared_norm / (log_std @ log_std), 0)
    standardized = residuals / np.exp(shrinkage_weight * log_std)
    return stats.norm.ppf(stats.rankdata(standardized) / (len(y) + 1))


def fit_dense_pair(
    y: np.ndarray, g: np.ndarray, null_design: np.ndarray, fractions: pd.DataFrame
) -> dict[str, float]:
    """Compute one pair's result columns. `p_nominal` is omitted if `y` has missing values."""
    g = np.where(np.isnan(g), np.nanmean(g), g)
    is_observed = ~np.isnan(y)
    y, g, null_design, w = (
        array[is_observed] for array in (y, g, null_design, fractions.to_numpy())
    )
    bulk_design = np.column_stack([null_design, g])
    joint_design = np.hstack([null_design, g[:, None] * w])
    columns = {
        "n": len(y),
        "p_bulk": compute_f_test(null_design, bulk_design, y),
        "p_joint": compute_f_test(null_design, joint_design, y),
        "p_differ": compute_f_test(bulk_design, joint_design, y),
    }
    for design, terms in ((bulk_design, ["bulk"]), (joint_design, list(fractions))):
        pseudoinverse = np.linalg.pinv(design)[-len(terms) :]
        variance = compute_residual_ss(design, y) / (len(y) - design.shape[1])
        for term, row in zip(terms, pseudoinverse, strict=True):
            columns[f"effect_{term}"] = row @ y
            columns[f"se_{term}"] = np.sqrt(variance * row @ row)
    if is_observed.all():
        scores = compute_dense_scores(y, null_design, w)
        marginal = min(
            compute_f_test(null_design, np.column_stack([null_design, g * fraction]), scores)
            for fraction in w.T
        )
        bulk = compute_f_test(null_design, bulk_design, scores)
        joint = compute_f_test(null_design, joint_design, scores)
        test_weights = [1 / 2, 1 / 4 / w.shape[1], 1 / 4]
        hazards = -np.log1p(-np.array([bulk, marginal, joint])) / test_weights
        columns["p_nominal"] = -np.expm1(-hazards.min())
    return columns


def compute_errors(
    study: GenotypedStudy, pairs: pd.DataFrame, factors: pd.DataFrame
) -> pd.DataFrame:
    """Return absolute errors by pair: of effects in standard errors, of the rest as log ratios."""
    null_design = np.hstack([study.fractions, study.samples, factors])
    rows = [
        fit_dense_pair(
            study.betas.loc[site].to_numpy(float),
            study.dosages.loc[variant].to_numpy(float),
            null_design,
            study.fractions,
        )
        for site, variant in zip(pairs["site"], pairs["variant"], strict=True)
    ]
    expected = pd.DataFrame(rows, pairs.index)
    se_columns = {f"effect_{term}": f"se_{term}" for term in ("bulk", *study.fractions)}
    errors = {
        name: (pairs[name] - column) / expected[se_columns[name]]
        if name in se_columns
        else np.log(pairs[name] / column)
        for name, column in expected.items()
    }
    return pd.DataFrame(errors).abs()


def add_missing_values(study: GenotypedStudy, rng: np.random.Generator) -> GenotypedStudy:
    """Mask 2% of the genotype calls, and 10% of the betas at a quarter of the sites."""
    beta_mask = (rng.random(study.betas.shape) < 0.1) & (rng.random((len(study.betas), 1)) < 0.25)
    call_mask = rng.random(study.dosages.shape) < 0.02
    return study._replace(betas=study.betas.mask(beta_mask), dosages=study.dosages.mask(call_mask))


def main() -> None:
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    study = add_missing_values(load_real_study(), np.random.default_rng(0))
    for precision in ("float64", "float32"):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "pairs.parquet")
            result = study.run_meqtl(pairs=path, pairs_threshold=0.05, precision=precision)
            pairs = pd.read_parquet(path)
        random_pairs = pairs.sample(RANDOM_PAIR_COUNT, random_state=0)
        top_pairs = pairs.nsmallest(TOP_PAIR_COUNT, "p_nominal")
        checked_pairs = pd.concat([random_pairs, top_pairs], ignore_index=True)
        errors = compute_errors(study, checked_pairs, result.factors)
        singular_count = checked_pairs["p_joint"].isna().sum()
        print(f"{precision}: {len(checked_pairs):,} pairs, {singular_count} with no joint test")
        print(errors.quantile([0.5, 0.99, 1]).T.to_string(float_format="{:.1e}".format))


if __name__ == "__main__":
    main()
