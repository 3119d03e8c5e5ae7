"""Generalised linear models of one response on the host, with ridge penalties from the data."""

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit, logit

# A prior variance that tends to zero converges only linearly, and is negligible by then.
_ITERATION_COUNT = 40
# Newton's method overshoots where the mean is near zero, so no step changes a predictor by more.
_MAX_PREDICTOR_STEP = 2.0
# The prior variance of a standardised column's coefficient. The upper bound keeps the fit finite
# if the columns separate the levels of a binary response.
_MIN_PRIOR_VARIANCE = 1e-8
_MAX_PRIOR_VARIANCE = 4.0


class RidgeGlmFit(NamedTuple):
    """The linear predictor, and the effective number of coefficients with the intercept."""

    predictor: Float[np.ndarray, " n"]
    effective_df: float


def fit_ridge_glm(
    response: Float[np.ndarray, " n"],
    columns: Float[np.ndarray, "n p"],
    group_codes: Int[np.ndarray, " p"],
    family: Literal["binomial", "quasi_poisson"],
) -> RidgeGlmFit:
    """Fit an intercept and normal coefficients, with one prior variance for each group of columns.

    The variances are estimated by Schall's (1991) iteration, so a group that does not predict the
    response is shrunk to zero.

    Args:
        response: Non-constant values: 0 or 1 for "binomial", and non-negative for "quasi_poisson".
        columns: Predictors with mean 0 and variance 1.
        group_codes: The group of each column.
        family: The distribution, with its canonical link.
    """
    is_binomial = family == "binomial"
    design = np.column_stack([np.ones(len(response)), columns])
    codes = np.unique(group_codes, return_inverse=True)[1]
    coefficients = np.zeros(design.shape[1])
    coefficients[0] = logit(response.mean()) if is_binomial else np.log(response.mean())
    prior_variances = 1 / np.bincount(codes)
    for _ in range(_ITERATION_COUNT):
        predictor = design @ coefficients
        mean = expit(predictor) if is_binomial else np.exp(predictor)
        variance = mean * (1 - mean) if is_binomial else mean
        dispersion = 1 if is_binomial else np.square(response - mean).sum() / variance.sum()
        penalty = np.r_[0, dispersion / prior_variances[codes]]
        information = (design.T * variance) @ design
        inverse = np.linalg.inv(information + np.diag(penalty))
        step = inverse @ (design.T @ (response - mean) - penalty * coefficients)
        coefficients += step / max(np.abs(design @ step).max() / _MAX_PREDICTOR_STEP, 1)
        column_df = (inverse * information).sum(axis=1)
        sum_squares = np.bincount(codes, coefficients[1:] ** 2)
        prior_variances = np.clip(
            sum_squares / np.bincount(codes, column_df[1:]),
            _MIN_PRIOR_VARIANCE,
            _MAX_PRIOR_VARIANCE,
        )
    return RidgeGlmFit(design @ coefficients, float(column_df.sum()))
