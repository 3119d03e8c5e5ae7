"""The whitening and the variance estimator for clustered samples, against dense formulas."""

import numpy as np
import pytest

from jaxtca.association.random_intercepts import (
    compute_error_strata,
    unwhiten_columns,
    whiten_columns,
)
from jaxtca.association.whitened_design import RandomIntercept

IDENTITY = np.eye(60)


def draw_crossed_intercepts(rng):
    people = np.arange(60) // 3
    chips = rng.permutation(60) // 10
    return tuple(
        RandomIntercept(codes, np.bincount(codes).astype(float), np.asarray(ratio))
        for codes, ratio in ((people, 1.5), (chips, 0.2))
    )


def build_same_group_matrix(intercept):
    return 1.0 * (intercept.codes[:, None] == intercept.codes)


def test_whitening_is_inverse_square_root_of_covariance():
    intercepts = draw_crossed_intercepts(np.random.default_rng(0))
    covariance = IDENTITY + 1.5 * build_same_group_matrix(intercepts[0])
    whitening = whiten_columns(IDENTITY, intercepts[:1])
    np.testing.assert_allclose(whitening @ covariance @ whitening, IDENTITY, atol=1e-12)
    round_trip = unwhiten_columns(whiten_columns(IDENTITY, intercepts), intercepts)
    np.testing.assert_allclose(round_trip, IDENTITY, atol=1e-12)


@pytest.mark.parametrize("components", [(1, 0, 0), (1, 9, 0), (0.2, 1, 3)])
def test_score_variance_is_unbiased_for_any_variance_components(components):
    rng = np.random.default_rng(1)
    intercepts = draw_crossed_intercepts(rng)
    sample_weights = rng.uniform(0.7, 1.3, 60)
    whitening = sample_weights[:, None] * whiten_columns(IDENTITY, intercepts)
    phenotype = rng.normal(size=20)[intercepts[0].codes]
    design = np.column_stack([np.ones(60), rng.normal(size=60), phenotype])
    basis = np.linalg.qr(whitening @ design).Q
    kernels = [IDENTITY, *map(build_same_group_matrix, intercepts)]
    covariance = whitening @ np.tensordot(components, kernels, 1) @ whitening.T
    projection = IDENTITY - basis @ basis.T
    residual_covariance = projection @ covariance @ projection
    expected_forms = [np.trace(kernel / kernel.sum(1) @ residual_covariance) for kernel in kernels]

    strata = compute_error_strata(intercepts, sample_weights, basis, 1, 1)
    expected_variance = basis[:, -1] @ covariance @ basis[:, -1]
    assert strata.weights[0] @ expected_forms / 57 == pytest.approx(expected_variance)
    assert 14 < strata.df[0] < 24  # about the number of people minus the number of columns
