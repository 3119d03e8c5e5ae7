"""The CPU time of the screen's block program with each of `jax.random`'s implementations.

The baseline is the fused hash of `jaxtca.screening.prng`. Every variant makes one bulk draw per
chain and sweep from that chain's own key, so that a site's draws do not depend on its position in
the block. Under `vmap`, `rbg` and `unsafe_rbg` use only the first key of the batch, so they loop
over the chains instead. The programs are compiled first, then timed in turn by process CPU time.

The exit status is nonzero if the screen's implementation costs over 20% more than the baseline.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from bench.screening.data import NINE_KERNELS, simulate_from_kernels
from jaxtca.engine.devices import get_compiler_options
from jaxtca.screening import mcmc, prng
from jaxtca.screening.block import KEY_IMPLEMENTATION, SiteRandomStreams, screen_block
from jaxtca.screening.design import ScreenDesign

BASELINE = "hash"
ALTERNATIVES = ("threefry4x32", "philox2x32", "philox4x32", "rbg", "unsafe_rbg")
MAX_COST_RATIO = 1.2


def draw_variant_uniforms(name: str, keys: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Replace `mcmc.draw_chain_uniforms` with the baseline or another implementation.

    The two words of each key are repeated or truncated to fit, and advanced by the hash.
    """
    words = jax.random.key_data(keys).T
    next_keys = jax.random.wrap_key_data(prng.fold_in(words, 0).T, impl=KEY_IMPLEMENTATION)
    if name == BASELINE:
        return next_keys, prng.draw_uniform(words, (count,))
    word_count = jax.random.key_data(jax.random.key(0, impl=name)).size
    variant_keys = jax.random.wrap_key_data(jnp.tile(words, (2, 1))[:word_count].T, impl=name)

    def draw_chain(key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, (count,), minval=2.0**-24)

    if "rbg" in name:
        return next_keys, jax.lax.map(draw_chain, variant_keys).T
    return next_keys, jax.vmap(draw_chain, out_axes=-1)(variant_keys)


def compile_block_program(name: str, site_count: int, sweep_count: int) -> Callable[[], object]:
    """Compile the block function as the engine does, and return a call that waits for it."""
    rng = np.random.default_rng(0)
    simulated = simulate_from_kernels(NINE_KERNELS, [250, 250], rng.random(site_count) < 0.8, rng)
    design = ScreenDesign(None, simulated.groups.astype(np.int32), None, None, [], ())
    inputs = design.build_inputs(NINE_KERNELS)._replace(sweep_count=np.array(sweep_count, np.int32))
    arrays, static = eqx.partition(inputs, eqx.is_array)
    keys = rng.integers(2**32, size=(site_count, 2), dtype=np.uint32)
    streams = SiteRandomStreams(keys, np.zeros(site_count, np.int32))
    arguments = jax.device_put((simulated.values, arrays, streams))
    program = jax.jit(
        lambda values, arrays, streams: screen_block(values, eqx.combine(arrays, static), streams),
        compiler_options=get_compiler_options(jax.devices()[0], True),
    )
    patch = mock.patch.object(mcmc, "draw_chain_uniforms", partial(draw_variant_uniforms, name))
    with nullcontext() if name == KEY_IMPLEMENTATION else patch:
        compiled = program.lower(*arguments).compile()
    return lambda: jax.block_until_ready(compiled(*arguments))


def measure_cpu_seconds(run_program: Callable[[], object], call_count: int) -> float:
    """Return the process CPU time per call."""
    start = time.process_time()
    for _ in range(call_count):
        run_program()
    return (time.process_time() - start) / call_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--alternatives", nargs="*", choices=ALTERNATIVES, default=list(ALTERNATIVES)
    )
    parser.add_argument("--sites", type=int, default=32, help="the block size")
    parser.add_argument("--sweeps", type=int, default=8, help="a multiple of 8")
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()
    programs = {
        name: compile_block_program(name, arguments.sites, arguments.sweeps)
        for name in (BASELINE, KEY_IMPLEMENTATION, *arguments.alternatives)
    }
    for run_program in programs.values():
        run_program()
    seconds = np.array(
        [
            [measure_cpu_seconds(run_program, 3) for run_program in programs.values()]
            for _ in range(arguments.repeats)
        ]
    )
    quartiles = np.quantile(seconds / seconds[:, :1], [0.25, 0.5, 0.75], axis=0)
    print("generator      CPU ms  ratio  quartiles")
    for name, median, (lower, ratio, upper) in zip(
        programs, np.median(seconds, 0), quartiles.T, strict=True
    ):
        print(f"{name:14}{1000 * median:7.1f}{ratio:7.2f}  {lower:.2f}–{upper:.2f}")
    cost_ratio = quartiles[1, 1]
    raise SystemExit(0 if cost_ratio <= MAX_COST_RATIO else "A result misses its target.")
