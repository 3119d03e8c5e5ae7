"""Every program that any test sends through the engine must also suit a GPU.

`tests/conftest.py` imports the fixture, so a new analysis is covered by its own tests.
"""

import math
import re
from collections import defaultdict

import equinox as eqx
import jax
import jax.extend
import numpy as np
import pytest

from jaxtca.engine import engine, runner

# A function is checked for this many structures of its input, such as with and without clusters.
MAX_VARIANTS = 3
checked_structures = defaultdict(set)


def list_primitives(jaxpr):
    for step in jaxpr.eqns:
        yield step.primitive.name
        for inner in jax.extend.core.jaxprs_in_params(step.params):
            yield from list_primitives(inner)


def check_for_gpu(program, *inputs):
    """Assert that a program lowers for CUDA, without host callbacks or input-sized float64."""
    primitive_names = list_primitives(program.trace(*inputs).jaxpr.jaxpr)
    assert not any("callback" in name or "debug" in name for name in primitive_names), (
        "a host callback"
    )
    module = jax.export.export(program, platforms=["cuda"])(*inputs).mlir_module()
    shapes = re.findall(r"tensor<((?:\d+x)+)f64>", module)
    max_float64_size = max(
        (math.prod(map(int, shape[:-1].split("x"))) for shape in shapes), default=0
    )
    assert max_float64_size < max(np.size(leaf) for leaf in jax.tree.leaves(inputs)), (
        "float64 in the bulk"
    )


def is_new(function, inputs):
    if jax.config.jax_enable_x64 or not function.__module__.startswith("jaxtca."):
        return False
    seen = checked_structures[function]
    variant = jax.tree.structure(inputs)
    if variant in seen or len(seen) >= MAX_VARIANTS:
        return False
    seen.add(variant)
    return True


class CheckedProgram:
    """A block program that is checked when it first runs."""

    def __init__(self, function, program):
        self.function = function
        self.program = program
        self.trace = program.trace

    def __call__(self, *inputs):
        if is_new(self.function, inputs):
            check_for_gpu(self.program, *inputs)
        return self.program(*inputs)


@pytest.fixture(scope="session", autouse=True)
def every_program_lowers_for_cuda():
    program = runner._build_program
    compiled = engine._compile_function

    def build_checked_program(function, *options):
        return CheckedProgram(function, program(function, *options))

    def compile_checked_function(function):
        def call_function(*inputs):
            if is_new(function, inputs):
                arrays, static = eqx.partition(inputs, eqx.is_array)
                check_for_gpu(jax.jit(lambda a: function(*eqx.combine(a, static))), arrays)
            return compiled(function)(*inputs)

        return call_function

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "_build_program", build_checked_program)
        patch.setattr(engine, "_compile_function", compile_checked_function)
        yield
