"""Every public function and command, small and large, cold and warm, beside R where R has it.

    python -m bench.functions [NAME ...]

Python, cold: the first call in a fresh process, with imports and compilation, on data in memory.
Warm: the second call. Command, cold: a whole process from Parquet to its output, with no cache.
Warm: the same with its compilation cache. R's times are scaled from its rate on fewer sites.
"""

import argparse
import logging
import tempfile
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

import jaxtca
from bench import peer
from bench.process import MODEL, MODEL_FLAGS, measure_command, run_in_new_process, time_call
from bench.qtl.studies import build_position_table
from bench.scale import simulate_cohort
from bench.screening.data import NINE_KERNELS

SIZES = (1000, 100), (50_000, 500)
# The screen costs a hundred times as much for each site.
SCREEN_SITE_DIVISOR = 10
# Half of the sites have a neighbour within a region's maximum distance, and each has 200 variants.
SITE_DISTANCES_BP = (100, 5000)
VARIANT_DISTANCE_BP = 10_000

_R = f"""
timed("fit", fit <- {peer.TCA_CALL.format("")})
timed("tensor", tensor(X, fit, verbose = FALSE, log_file = NULL))
some <- 1:(nrow(X) / 10); few <- tcasub(fit, rownames(X)[some], verbose = FALSE, log_file = NULL)
keep("regress", 10 * system.time(tcareg(X[some, ], few, y, C3 = cbind(C1, C2), test = "joint",
    fast_mode = FALSE, verbose = FALSE, log_file = NULL))[["elapsed"]])
"""

_STUDY = (
    "{}/betas.parquet",
    "--fractions={}/fractions.csv",
    "--samples={}/samples.csv",
    *MODEL_FLAGS,
)
# By name: the Python call, and the command with {} for the cohort's directory.
CASES = {
    "fit": (
        lambda c: jaxtca.fit(c.betas, c.fractions, c.samples, **MODEL),
        ("fit", *_STUDY),
    ),
    "fit, ml": (
        lambda c: jaxtca.fit(c.betas, c.fractions, c.samples, method="ml", **MODEL),
        ("fit", *_STUDY, "--method=ml"),
    ),
    "associate": (
        lambda c: jaxtca.associate(c.model, c.betas, "disease"),
        ("associate", "{}/model", "{}/betas.parquet", "--phenotype=disease"),
    ),
    "tensor": (
        lambda c: jaxtca.tensor(c.model, c.betas),
        ("tensor", "{}/model", "{}/betas.parquet", "--format=zarr"),
    ),
    "regress": (
        lambda c: jaxtca.regress(c.model, c.betas, "y"),
        ("regress", "{}/model", "{}/betas.parquet", "--phenotype=y"),
    ),
    "refactor": (
        lambda c: jaxtca.refactor(c.betas, 6),
        ("refactor", "{}/betas.parquet", "--n-components=6"),
    ),
    "estimate_fractions": (
        lambda c: jaxtca.estimate_fractions(c.betas, c.directory / "panel.csv"),
        ("fractions", "{}/betas.parquet", "--reference={}/panel.csv"),
    ),
    "ewas": (
        lambda c: jaxtca.ewas(c.betas, c.fractions, c.samples, phenotype="disease", **MODEL),
        ("ewas", *_STUDY, "--phenotype=disease"),
    ),
    "regions": (
        lambda c: jaxtca.regions(c.directory / "study", c.betas),
        ("regions", "{}/study", "{}/betas.parquet"),
    ),
    "meta": (
        lambda c: jaxtca.meta([c.directory / "study", c.directory / "other/study"]),
        ("meta", "{}/study", "{}/other/study"),
    ),
    "meqtl": (
        lambda c: jaxtca.meqtl(
            c.betas,
            c.directory / "dosages.parquet",
            c.fractions,
            c.samples,
            site_table=c.directory / "sites.csv",
            variant_table=c.directory / "variants.csv",
            **MODEL,
        ),
        (
            *("meqtl", *_STUDY, "--genotypes={}/dosages.parquet"),
            *("--site-table={}/sites.csv", "--variant-table={}/variants.csv"),
        ),
    ),
    "fit_kernels": (lambda c: jaxtca.fit_kernels(c.betas), None),
    "screen": (
        lambda c: jaxtca.screen(
            c.directory / "tenth.parquet", c.samples["disease"], kernels=c.directory / "kernels"
        ),
        (
            "screen",
            "{}/tenth.parquet",
            "--samples={}/samples.csv",
            "--groups=disease",
            "--kernels={}/kernels",
        ),
    ),
    "open_matrix, convert": (
        lambda c: jaxtca.open_matrix(c.directory / "betas.parquet"),
        ("convert", "{}/betas.parquet"),
    ),
    "save and load": (
        lambda c: (
            c.model.save(c.directory / "copy", overwrite=True),
            jaxtca.load(c.directory / "copy"),
        ),
        None,
    ),
    "simulate": (
        lambda c: jaxtca.simulate(*c.betas.shape),
        ("simulate", "--sites={sites}", "--samples={samples}"),
    ),
}


class CohortFiles:
    """A simulated cohort's files, in memory. The model is read when it is first used."""

    def __init__(self, directory):
        self.directory = directory
        self.betas = pd.read_parquet(directory / "betas.parquet").set_index("site").copy()
        self.fractions = pd.read_csv(directory / "fractions.csv", index_col=0)
        self.samples = pd.read_csv(directory / "samples.csv", index_col=0)

    @cached_property
    def model(self):
        return jaxtca.load(self.directory / "model")


def write_genome(cohort):
    rng = np.random.default_rng(0)
    positions = np.cumsum(rng.choice(SITE_DISTANCES_BP, len(cohort.betas)))
    build_position_table(cohort.betas.index, positions).to_csv(cohort.directory / "sites.csv")
    positions = np.arange(1, positions[-1], VARIANT_DISTANCE_BP)
    variants = build_position_table([f"rs{j}" for j in range(len(positions))], positions)
    variants.to_csv(cohort.directory / "variants.csv")
    dosages = rng.binomial(2, 0.3, (len(variants), len(cohort.samples))).astype(np.float32)
    table = pd.DataFrame(dosages, variants.index, cohort.samples.index)
    table.to_parquet(cohort.directory / "dosages.parquet")


def write_studies(directory, sites, samples):
    """Write the study of this cohort, and that of another to pool with it."""
    other = directory / "other"
    measure_command(
        "simulate", f"--sites={sites}", f"--samples={samples}", "--seed=1", f"--out={other}"
    )
    for cohort_directory in (directory, other):
        options = (
            "--phenotype=disease",
            f"--site-table={directory}/sites.csv",
            f"--out={cohort_directory}/study",
        )
        measure_command("ewas", *(word.format(cohort_directory) for word in _STUDY), *options)


def prepare_inputs(scratch, sites, samples):
    directory = simulate_cohort(scratch, sites, samples).parent
    cohort = CohortFiles(directory)
    cohort.samples["y"] = np.random.default_rng(0).normal(0, 0.1, samples)
    jaxtca.fit(cohort.betas, cohort.fractions, cohort.samples, **MODEL).save(directory / "model")
    means = jaxtca.simulate(sites, samples).mu.clip(0, 1)
    means.loc[means.std(axis=1).nlargest(300).index].to_csv(directory / "panel.csv")
    cohort.betas.iloc[: sites // SCREEN_SITE_DIVISOR].to_parquet(directory / "tenth.parquet")
    NINE_KERNELS.save(directory / "kernels")
    write_genome(cohort)
    write_studies(directory, sites, samples)
    r_cohort = jaxtca.simulate(500 * peer.CORE_COUNT, samples)
    rates = peer.measure_r_rates(
        _R, **peer.build_standard_inputs(r_cohort), y=cohort.samples[["y"]]
    )
    return directory, {name: sites / rate for name, rate in rates.items()}


def time_in_python(name, directory):
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    cohort = CohortFiles(directory)
    return [time_call(CASES[name][0], cohort)[0] for _ in range(2)]


def time_command(arguments, directory, sites, samples):
    arguments = [word.format(directory, sites=sites, samples=samples) for word in arguments]
    with tempfile.TemporaryDirectory() as out:
        return [
            measure_command(*arguments, f"--out={out}/{run}.parquet", cache=f"{out}/cache").seconds
            for run in ("cold", "warm")
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="; ".join(CASES))
    names = parser.parse_args().names or CASES
    print("Seconds, cold / warm. For each size: Python, the command, and R.", SIZES)
    with tempfile.TemporaryDirectory() as scratch:
        prepared = [prepare_inputs(Path(scratch), *size) for size in SIZES]
        for name in names:
            cells, arguments = [f"`{name}`"], CASES[name][1]
            for size, (directory, r) in zip(SIZES, prepared, strict=True):
                python = run_in_new_process(time_in_python, name, directory)
                shell = time_command(arguments, directory, *size) if arguments else []
                cells += [" / ".join(f"{s:.2f}" for s in times) for times in (python, shell)]
                cells.append(f"{r[name]:.1f}" if name in r else "")
            print("|", " | ".join(cells), "|", flush=True)
    print(f"jaxtca --help: {min(measure_command('--help').seconds for _ in range(3)):.2f} s")
    print(f"jaxtca demo: {measure_command('demo').seconds:.1f} s")


if __name__ == "__main__":
    main()
