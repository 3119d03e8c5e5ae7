import numpy as np
import pytest

from jaxtca.stats.quadrature import compute_lobatto_quadrature


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(0).lognormal(size=300),
        np.repeat([0.0, 1.0, 2.0], [280, 17, 3]),
        np.repeat([-1.0, 4.0], [40, 10]),
    ],
)
def test_range_and_seven_moments_are_reproduced(values):
    nodes, weights = compute_lobatto_quadrature(values, 5)
    np.testing.assert_allclose(nodes[[0, -1]], [values.min(), values.max()], atol=1e-12)
    powers = np.arange(8)[:, None]
    np.testing.assert_allclose(
        nodes**powers @ weights, (values**powers).mean(axis=1), rtol=1e-6, atol=1e-9
    )
