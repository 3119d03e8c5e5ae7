import jax
import numpy as np
from scipy import stats

from jaxtca.screening.prng import draw_gamma, draw_uniform, fold_in

# Consecutive keys are the worst case for the hash.
KEYS = np.stack([np.arange(50_000), np.zeros(50_000)]).astype(np.uint32)


def test_uniforms_are_uniform_and_independent_across_values_sweeps_and_sites():
    @jax.jit
    def draw_streams(keys):
        first_keys, second_keys = fold_in(keys, 0), fold_in(keys, 1)
        return (
            draw_uniform(first_keys, (4,)),
            draw_uniform(second_keys, (4,)),
            draw_uniform(fold_in(first_keys, 0), (4,)),
        )

    uniforms = np.concatenate(draw_streams(KEYS))
    assert uniforms.min() > 0 and uniforms.max() < 1
    assert stats.kstest(uniforms.ravel(), "uniform").pvalue > 1e-3
    for other in (*uniforms[1:], np.roll(uniforms[0], 1)):
        counts = np.histogram2d(uniforms[0], other, 16, [[0, 1], [0, 1]])[0]
        assert stats.chisquare(counts.ravel()).pvalue > 1e-4


def test_gamma_draws_are_exact():
    shapes = np.array([0.1, 0.5, 1, 2.5, 40, 45, 1e6], np.float32)
    concentrations = np.repeat(shapes[:, None], KEYS.shape[1], 1)
    draws = np.float64(
        jax.jit(lambda keys, concentration: draw_gamma(fold_in(keys, 0), concentration))(
            KEYS, concentrations
        )
    )
    for shape, row in zip(shapes, draws, strict=True):
        assert stats.kstest(row, stats.gamma(shape).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(draws[4], draws[5])[0, 1]) < 0.03
