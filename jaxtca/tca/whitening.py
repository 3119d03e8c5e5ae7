"""The whitened, orthonormal design that the fit uses, and the maps back to μ, γ and δ.

Each sample is divided by ‖w_i‖, which equalises the variances when all σ are equal, and the design
is then orthonormalised. The weighted problems are so well conditioned that conjugate gradients
solve them in a few matrix products, and float32 arithmetic handles only residuals.
"""

from typing import NamedTuple

import numpy as np

from jaxtca.data.covariate_basis import compute_mean_and_std
from jaxtca.data.design import Design
from jaxtca.linalg.dense import normalize_rows, orthonormalize_design
from jaxtca.tca.mean_model import WhitenedBasis


class CoefficientMaps(NamedTuple):
    """Matrices that map a site's coordinates on the basis to its coefficients.

    Attributes:
        mu, gamma, delta: For the covariates in their original units. The site's mean must be added
            to μ.
        groups: For standardised covariates: one matrix for each cell covariate's γ, then one for μ.
    """

    mu: np.ndarray
    gamma: np.ndarray
    delta: np.ndarray
    groups: list[np.ndarray]


def build_whitened_basis(
    design: Design, bounded: bool, constrain_mu: bool, allow_missing: bool
) -> tuple[WhitenedBasis, CoefficientMaps]:
    """Whiten and orthonormalise a full-rank `design`."""
    fractions = design.fractions.to_numpy()
    whitening = 1 / np.linalg.norm(fractions, axis=1)
    q, to_coefficients = orthonormalize_design(design.build_matrix() * whitening[:, None])
    ones = np.ones((len(fractions), 1))
    variance_design = (np.column_stack([fractions, ones]) * whitening[:, None]) ** 2
    maps = _build_coefficient_maps(to_coefficients, design)

    # Differences between the μ must be estimable. Their common level matters only for the bounds.
    *to_gammas, to_mu = maps.groups
    mu_contrasts = maps.mu if constrain_mu else np.diff(to_mu, axis=0)
    basis = WhitenedBasis(
        q=q,
        whitening=whitening,
        whitened_fractions=fractions * whitening[:, None],
        variance_design=variance_design,
        required_contrasts=normalize_rows(np.vstack([mu_contrasts, *to_gammas])),
        to_mu=maps.mu,
        bounded=bounded,
        constrain_mu=constrain_mu,
        allow_missing=allow_missing,
    )
    return basis, maps


def _build_coefficient_maps(to_coefficients: np.ndarray, design: Design) -> CoefficientMaps:
    """Undo the standardisation: γ = γ* / std, δ = δ* / std, μ = μ* − meanᵀ(γ, δ)."""
    acts_in = design.acts_in.to_numpy(bool)
    p = len(to_coefficients)
    boundaries = np.cumsum([acts_in.shape[1], *acts_in.sum(axis=1)], dtype=int)
    to_mu, *to_gammas, to_delta = np.split(to_coefficients, boundaries)
    cell_mean, cell_std = compute_mean_and_std(design.cell)
    global_mean, global_std = compute_mean_and_std(design.global_)

    gamma = np.zeros((*acts_in.shape, p))
    gamma[acts_in] = to_coefficients[boundaries[0] : boundaries[-1]]
    gamma /= cell_std[:, None, None]
    delta = to_delta / global_std[:, None]
    mu = to_mu - np.tensordot(cell_mean, gamma, 1) - global_mean @ delta
    return CoefficientMaps(mu, gamma.reshape(-1, p), delta, [*to_gammas, to_mu])
