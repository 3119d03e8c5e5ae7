"""The standard workload and its variations, beside R TCA on the same cores.

    python -m bench.speed [--sites 200000] [--method shrunk] [--cold-only] [CASE ...]

jaxtca starts in a fresh process with the betas in memory and nothing compiled. "Cold" is the first
fit and test, "with imports" adds loading JAX and the rest, and "warm" is the second. The tensor
is compiled both times: first in new memory, then in memory that the machine has just had in use.
"""

import argparse
import logging
from types import SimpleNamespace

import numpy as np

import jaxtca
from bench import peer
from bench.data import read_cohort, repeat_sites
from bench.process import MODEL, run_in_new_process, time_call

CASES = {
    "standard": {},
    "blood-658": {"real": True},
    "60-samples": {"n_samples": 60},
    "5000-samples": {"n_samples": 5000},
    "2-types": {"n_cell_types": 2},
    "12-types": {"n_cell_types": 12},
    "30-covariates": {"covariates": 25},
    "5%-missing": {"missing": 0.05},
}
_TENSOR_VALUES = 600_000_000
_R = f"""
timed("fit", fit <- {peer.TCA_CALL.format("")})
timed("tensor", tensor(X, fit, verbose = FALSE, log_file = NULL))
"""


def build_blood_workload(sites):
    """Return the arthritis cohort, with its sites repeated."""
    betas, fractions, samples = read_cohort("blood-658")
    betas = repeat_sites(betas.astype(np.float32), sites)
    other_columns = " + ".join(samples.columns.drop(["disease", "age"]))
    cohort = SimpleNamespace(betas=betas, fractions=fractions, samples=samples)
    return cohort, MODEL | {"global_covariates": other_columns}


def build_workload(sites, covariates=0, real=False, **changes):
    """Return a cohort with five global covariates and `covariates` more, and its formulas."""
    if real:
        return build_blood_workload(sites)
    cohort, rng = jaxtca.simulate(sites, **changes), np.random.default_rng(0)
    for j in range(covariates):
        cohort.samples[f"x{j}"] = rng.normal(size=len(cohort.samples))
    extra = "".join(f" + x{j}" for j in range(covariates))
    return cohort, MODEL | {"global_covariates": MODEL["global_covariates"] + extra}


def fit_and_test(cohort, formulas, **options):
    method = {"method": options.pop("method", "shrunk")}
    model = jaxtca.fit(
        cohort.betas, cohort.fractions, cohort.samples, **formulas, **method, **options
    )
    jaxtca.associate(model, cohort.betas, "disease", **options)
    return model


def measure_jaxtca(sites, method, changes, cold_only):
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    cohort, formulas = build_workload(sites, **changes)
    imports, _ = time_call(lambda: (jaxtca.fit, jaxtca.associate))
    cold, model = time_call(fit_and_test, cohort, formulas, method=method, progress=False)
    rates = {"cold": sites / cold, "with imports": sites / (cold + imports)}
    if cold_only:
        return rates
    warm, _ = time_call(fit_and_test, cohort, formulas, method=method, progress=False)
    tensor_betas = cohort.betas.iloc[: _TENSOR_VALUES // cohort.fractions.size]

    def measure_tensor_rate():
        return (
            len(tensor_betas)
            / time_call(lambda: jaxtca.tensor(model, tensor_betas, progress=False).shape)[0]
        )

    rates |= {"warm": sites / warm, "tensor": measure_tensor_rate()}
    # A virtual machine's host may take longer to supply new pages than jaxtca takes to fill them.
    clear_compiled_programs()
    np.ones((len(tensor_betas), cohort.fractions.size), np.float32)
    rates["pages supplied"] = measure_tensor_rate()
    return rates | (
        {} if changes else {"products": measure_product_rates(cohort, formulas, method, warm)}
    )


def clear_compiled_programs():
    import jax

    jax.clear_caches()


def measure_product_rates(cohort, formulas, method, warm):
    """Return the GFLOP/s of the workload's matrix products, and of one large float32 product.

    They are counted in the traced programs. A loop of unknown length counts once and a branch
    counts as its cheaper side, so this is a lower bound.
    """
    import jax.extend

    from jaxtca.engine.runner import BlockRunner

    def count_flops(jaxpr):
        total = 0
        for step in jaxpr.eqns:
            inner = [count_flops(j) for j in jax.extend.core.jaxprs_in_params(step.params)]
            total += (
                min(inner)
                if step.primitive.name == "cond"
                else sum(inner) * step.params.get("length", 1)
            )
            if step.primitive.name == "dot_general":
                contracted_sizes = [
                    step.invars[0].aval.shape[i] for i in step.params["dimension_numbers"][0][0]
                ]
                total += 2 * step.outvars[0].aval.size * int(np.prod(contracted_sizes))
        return total

    run_block, flops_by_runner, flop_counts = BlockRunner._run_block, {}, []

    def run_counted_block(self, values, by_site, count):
        if self not in flops_by_runner:
            flops_by_runner[self] = count_flops(
                self._program.trace(values, self._arrays, by_site).jaxpr
            )
        flop_counts.append(flops_by_runner[self])
        return run_block(self, values, by_site, count)

    BlockRunner._run_block = run_counted_block
    fit_and_test(cohort, formulas, method=method, progress=False)
    square, multiply = jax.numpy.ones((4096, 4096)), jax.jit(lambda a: a @ a)
    best = min(time_call(lambda: multiply(square).block_until_ready())[0] for _ in range(4))
    return sum(flop_counts) / warm / 1e9, 2 * 4096**3 / best / 1e9


def format_ratio(rate, r_rate):
    return f"{rate:,.0f} ({rate / r_rate:,.0f}×)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=", ".join(CASES).replace("%", "%%")
    )
    parser.add_argument("--sites", type=int, default=200_000)
    parser.add_argument("--method", default="shrunk")
    parser.add_argument("--cold-only", action="store_true", help="skip the warm run and tensor")
    arguments = parser.parse_args()
    print(f"Sites a second on {peer.CORE_COUNT} cores, and the ratio to R")
    names = "R fit", "cold", "with imports", "warm", "R tensor", "tensor", "pages supplied"
    names = names[:3] if arguments.cold_only else names
    print(" " * 14, *(f"{name:>17}" for name in names))
    for case in arguments.cases or CASES:
        changes = CASES[case]
        r_site_count = peer.CORE_COUNT * min(1000, 1_000_000 // changes.get("n_samples", 500))
        cohort, _ = build_workload(r_site_count, **changes | {"missing": 0})
        r = peer.measure_r_rates(_R, **peer.build_standard_inputs(cohort))
        rates = run_in_new_process(
            measure_jaxtca, arguments.sites, arguments.method, changes, arguments.cold_only
        )
        cells = [f"{r['fit']:,.0f}", *(format_ratio(rates[name], r["fit"]) for name in names[1:4])]
        if not arguments.cold_only:
            cells += [
                f"{r['tensor']:,.0f}",
                *(format_ratio(rates[name], r["tensor"]) for name in names[5:]),
            ]
        print(f"{case:14}", *(f"{cell:>17}" for cell in cells), flush=True)
        if "products" in rates:
            achieved, peak = rates["products"]
            print(
                f"  matrix products: {achieved:.0f} of {peak:.0f} GFLOP/s ({achieved / peak:.0%})"
            )


if __name__ == "__main__":
    main()
