"""Robust regression of one response on the host, by iteratively reweighted least squares."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class IrlsFit(NamedTuple):
    """The last weighted least-squares fit of `fit_irls`.

    Attributes:
        coefficients: The minimum-norm solution of the weighted normal equations.
        residuals: The response minus the fit.
        weights: The weights W of that fit, computed from the previous residuals.
        information: XᵀW X.
    """

    coefficients: Float[np.ndarray, " p"]
    residuals: Float[np.ndarray, " n"]
    weights: Float[np.ndarray, " n"]
    information: Float[np.ndarray, "p p"]


def fit_irls(
    design: Float[np.ndarray, "n p"],
    response: Float[np.ndarray, " n"],
    compute_weights: Callable[[np.ndarray], np.ndarray],
    initial_residuals: Float[np.ndarray, " n"],
    iteration_count: int,
) -> IrlsFit:
    """Regress `response` on `design` with a fixed number of reweighting iterations.

    Args:
        design: X, which may be rank-deficient.
        response: The values to fit.
        compute_weights: Maps residuals r to the weights ψ(r) / r, which defines the M-estimator.
        initial_residuals: The residuals of the starting fit.
        iteration_count: At least 1.
    """
    residuals = initial_residuals
    for _ in range(iteration_count):
        weights = compute_weights(residuals)
        weighted_design = design.T * weights
        information = weighted_design @ design
        coefficients = np.linalg.lstsq(information, weighted_design @ response)[0]
        residuals = response - design @ coefficients
    return IrlsFit(coefficients, residuals, weights, information)
