"""The patterns that an effect may have. Each is a direction in the space of cell types."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxtca.cell_type_calls.support_prior import list_supports

# The sd of a fraction's error, from none to that of a poor reference-based estimate.
FRACTION_ERROR_STDS = (0.0, 0.012, 0.022, 0.04)
# Every contrast of the measured fractions is assumed to have at least this proportion of true
# variance. With less, the effects that it implies would be arbitrarily large.
_MIN_RELIABILITY = 0.1
# With the single types at 0° and 90°, these cover the plane of a pair in steps of 30°.
_PAIR_ANGLES = np.radians([30, 60, 120, 150])
# The probability that two types have equal effects. The angles share the remainder equally.
_EQUAL_PAIR_PROBABILITY = 1 / 3


class PatternFamily(IntEnum):
    """Families of patterns. Observing one pattern makes the others of its family more probable."""

    SINGLE = 0
    """An effect in one cell type."""
    PAIR = 1
    """Effects in two cell types, which may have unequal sizes or opposite signs."""
    GROUP = 2
    """Equal effects in three or more cell types."""
    UNCONSTRAINED = 3
    """No fixed direction: each cell type independently has an effect or none."""


class CandidatePatterns(NamedTuple):
    """Every pattern except the unconstrained one, at every level of error in the fractions.

    Attributes:
        shape: The true effects, up to a factor.
        direction: The effects that would be estimated, up to the same factor.
        probability: The prior probability of the shape. These sum to 1 at each error level.
        error_level: An index into `FRACTION_ERROR_STDS`.
    """

    shape: Float[np.ndarray, "patterns types"]
    direction: Float[np.ndarray, "patterns types"]
    probability: Float[np.ndarray, " patterns"]
    error_level: Int[np.ndarray, " patterns"]

    @property
    def support(self) -> Bool[np.ndarray, "patterns types"]:
        """The cell types that have a true effect."""
        return self.shape != 0

    @property
    def family(self) -> Int[np.ndarray, " patterns"]:
        """Each pattern's `PatternFamily`."""
        return np.minimum(self.support.sum(axis=1) - 1, PatternFamily.GROUP)


def build_candidate_patterns(
    moments: Float[np.ndarray, "types types"],
    cell_type_correlation: Float[np.ndarray, "types types"] | None,
    probable_supports: Bool[np.ndarray, "draws types"] | None = None,
) -> CandidatePatterns:
    """Build the patterns for measured fractions w whose second `moments` are E[wwᵀ].

    The other arguments are those of `list_supports`.
    """
    supports, probabilities = list_supports(len(moments), cell_type_correlation, probable_supports)
    is_pair = supports.sum(axis=1) == 2
    pair_indicators = np.eye(len(moments))[supports[is_pair].nonzero()[1].reshape(-1, 2)]
    ratios = np.column_stack([np.cos(_PAIR_ANGLES), np.sin(_PAIR_ANGLES)])
    shapes = np.vstack([supports, *(ratio @ pair_indicators for ratio in ratios)])
    angle_probabilities = probabilities[is_pair] * (1 - _EQUAL_PAIR_PROBABILITY) / len(ratios)
    probabilities[is_pair] *= _EQUAL_PAIR_PROBABILITY
    probabilities = np.append(probabilities, np.tile(angle_probabilities, len(ratios)))

    level_count = len(FRACTION_ERROR_STDS)
    attenuations = [compute_attenuation_matrix(moments, std) for std in FRACTION_ERROR_STDS]
    return CandidatePatterns(
        shape=np.tile(shapes, (level_count, 1)),
        direction=np.vstack([shapes @ attenuation.T for attenuation in attenuations]),
        probability=np.tile(probabilities, level_count),
        error_level=np.repeat(np.arange(level_count), len(shapes)),
    )


def compute_attenuation_matrix(
    moments: Float[np.ndarray, "types types"], error_std: float
) -> Float[np.ndarray, "types types"]:
    """Compute the matrix that maps true effects to those estimated from fractions with errors.

    Regression on the measured fractions w estimates I − M⁻¹N times the true effects, where
    M = E[wwᵀ] are their `moments`, and N those of their errors. The errors are independent, with
    the smaller of `error_std` and the fraction's total sd, and the fractions are then rescaled to
    sum to 1. An effect that is equal in all cell types is unchanged.
    """
    mean = moments.sum(axis=1)
    identity = np.eye(len(mean))
    error_variances = np.clip(np.diag(moments) - mean**2, 0, error_std**2)
    rescaling = identity - mean[:, None]
    error_moments = rescaling * error_variances @ rescaling.T
    root = np.linalg.cholesky(moments + np.finfo(np.float32).eps * identity)
    whitener = np.linalg.inv(root)
    error_proportions, axes = np.linalg.eigh(whitener @ error_moments @ whitener.T)
    reliabilities = np.maximum(1 - error_proportions, _MIN_RELIABILITY)
    return whitener.T @ (axes * reliabilities) @ axes.T @ root.T


def compute_cell_type_correlation(
    means: Float[np.ndarray, "sites types"],
) -> Float[np.ndarray, "types types"]:
    """Correlate, over sites, the cell types' deviations from each site's average of `means`."""
    means = means[np.isfinite(means).all(axis=1)].astype(float)
    deviations = means - means.mean(axis=1, keepdims=True)
    deviations -= deviations.sum(axis=0) / max(len(means), 1)
    deviations /= np.linalg.norm(deviations, axis=0).clip(np.finfo(float).tiny)
    return deviations.T @ deviations
