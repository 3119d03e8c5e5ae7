"""The simulated inputs and the command lines of the reference outputs.

The inputs use NumPy alone, so no change to jaxtca can alter them. They come from `RandomState`,
whose stream NumPy keeps fixed across releases. All commands share one matrix shape and nearly one
design, because XLA compilation takes most of the run time.
"""

import csv
import io
import shlex
from collections.abc import Iterable, Sequence
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np

EXPECTED_ARCHIVE = Path(__file__).with_name("expected.tar.xz")
RELEASED_FILES = Path(__file__).with_name("released_files")

SITE_COUNT = 160
SAMPLE_COUNT = 144
VARIANT_COUNT = 40
SAMPLES_PER_CHIP = 12
CELL_TYPES = ("Gran", "CD4T", "Mono")
SITE_IDS = [f"cg{index:08d}" for index in range(SITE_COUNT)]

# Indices of the sites with each kind of simulated signal.
ALL_TYPE_EFFECT_SITES = slice(10, 18)  # adjacent, so they form a region
GRAN_EFFECT_SITES = slice(40, 50)
MEQTL_SITES = slice(84, 96)
MARKER_SITES = slice(120, 160)
MULTIMODAL_SITE = 30
FAILED_SAMPLE = 5
MISSING_AGE_SAMPLE = 20

_COHORT_A = "a/betas.csv --fractions a/fractions.csv --samples a/samples.csv"
_COHORT_B = "b/betas.csv --fractions b/fractions.csv --samples b/samples.csv"
_DESIGN = "--cell-covariates age --global-covariates sex --missing-codes age=-9"
_SCREEN = "screen a/betas.csv --samples a/samples.csv --groups disease"

# By case name, in execution order. A case writes under the directory `out/NAME`.
COMMANDS = {
    "simulate": "simulate --sites 12 --samples 10 --cell-types 3 --missing 0.05 --seed 4 "
    "--format csv --out {out}/cohort",
    "convert": "convert a/betas.csv --samples a/samples.csv --out {out}/betas.zarr",
    "fractions": "fractions a/betas.csv --reference panel.csv --out {out}/fractions.csv "
    "--fit {out}/fit.csv",
    "fractions_projection": "fractions a/betas.csv --reference panel.csv --method projection "
    "--out {out}/fractions.csv",
    "refactor": "refactor a/betas.csv --n-components 2 --n-sites 40 --samples a/samples.csv "
    "--covariates sex --out {out}/components.csv --ranking {out}/ranking.csv",
    "fit": f"fit {_COHORT_A} {_DESIGN} --out {{out}}/model",
    "fit_ml": f"fit {_COHORT_A} {_DESIGN} --method ml --out {{out}}/model",
    "tensor": "tensor out/fit/model a/betas.csv --sites cg00000041 cg00000003 cg00000130 --sd "
    "--covariance --out {out}/tensor.zarr",
    "tensor_text": "tensor out/fit/model a/betas.csv --sites cg00000041 cg00000003 cg00000130 "
    "--sd --out {out}/tensor",
    "associate": "associate out/fit/model a/betas.csv --phenotype disease --clusters none "
    "--hidden-factors 1 --permutations 2 --out {out}/tests.parquet",
    "regress": "regress out/fit/model a/betas.csv --phenotype bmi --out {out}/tests.parquet",
    "ewas": f"ewas {_COHORT_A} {_DESIGN} --phenotype disease --site-table sites.csv "
    "--out {out}/study",
    "ewas_cohort_b": f"ewas {_COHORT_B} {_DESIGN} --phenotype disease --out {{out}}/replication",
    "ewas_phenotypes": f"ewas a/betas.csv --reference panel.csv --samples a/samples.csv {_DESIGN} "
    "--phenotype bmi --phenotype smoking --reference-level never --out {out}/studies",
    "regions": "regions out/ewas/study a/betas.csv --max-gap 1000 --out {out}/regions",
    "meta": "meta out/ewas/study out/ewas_cohort_b/replication/summary.parquet --out {out}/pooled",
    "meqtl": f"meqtl {_COHORT_A} {_DESIGN} --genotypes dosages.csv --variant-table variants.csv "
    "--site-table sites.csv --window 20000 --out {out}/meqtls",
    "screen": f"{_SCREEN} --kernels kernels.csv --out {{out}}/screen",
    "screen_adjusted": f"{_SCREEN} --kernels kernels.csv --covariates sex --fractions "
    "a/fractions.csv --site-table sites.csv --spatial --out {out}/screen",
    "demo": "demo",
}


def run_case(name: str, working_directory: Path) -> Path:
    """Run the command of case `name` on the inputs in `working_directory`.

    Returns:
        The case's output directory. `demo` writes no file, so its standard output is stored there.
    """
    from jaxtca.cli import main

    output_directory = working_directory / "out" / name
    output_directory.mkdir(parents=True)
    with (
        chdir(working_directory),
        redirect_stdout(io.StringIO()) as stdout,
        # Reports are built, but their figures are not rasterised: that would take 30% of the time.
        patch("matplotlib.backends.backend_agg.FigureCanvasAgg.print_png"),
    ):
        exit_status = main(shlex.split(COMMANDS[name].format(out=f"out/{name}")))
    assert exit_status == 0, f"case {name!r} exited with status {exit_status}"
    if name == "demo":
        (output_directory / "stdout.txt").write_text(stdout.getvalue(), "utf-8")
    return output_directory


def make_sample_ids(cohort: str) -> list[str]:
    """Return Illumina barcodes, `CHIP_R01C01`, for cohort "a" or "b"."""
    first_chip = {"a": 200_100_000_001, "b": 200_200_000_001}[cohort]
    positions = (divmod(index, SAMPLES_PER_CHIP) for index in range(SAMPLE_COUNT))
    return [
        f"{first_chip + chip}_R{well % 6 + 1:02d}C{well // 6 + 1:02d}" for chip, well in positions
    ]


def write_inputs(directory: Path) -> None:
    """Write two cohorts, and the panel, annotations, genotypes and kernels that they share."""
    rng = np.random.RandomState(22)
    mu = rng.uniform(0.2, 0.8, (SITE_COUNT, 1)) + rng.normal(0, 0.04, (SITE_COUNT, 3))
    mu[MARKER_SITES] = rng.uniform(0.1, 0.9, mu[MARKER_SITES].shape)
    panel = dict(zip(CELL_TYPES, mu[MARKER_SITES].T, strict=True))
    _write_table(directory / "panel.csv", "site", SITE_IDS[MARKER_SITES], panel)

    # Runs of 10 sites, 200 bp apart, on two chromosomes.
    indices = np.arange(SITE_COUNT)
    chromosomes = np.where(indices < SITE_COUNT // 2, "chr1", "chr2")
    positions = 10_000 + 15_000 * (indices % 80 // 10) + 200 * (indices % 10)
    genes = [f"GENE{index // 10}" for index in indices]
    annotations = {"chromosome": chromosomes, "position": positions, "gene": genes}
    _write_table(directory / "sites.csv", "site", SITE_IDS, annotations)

    variant_ids = [f"rs{index + 1}" for index in range(VARIANT_COUNT)]
    variants = {"chromosome": chromosomes[::4], "position": positions[::4] + 50}
    _write_table(directory / "variants.csv", "variant", variant_ids, variants)
    allele_frequencies = rng.uniform(0.2, 0.5, (VARIANT_COUNT, 1))
    dosages = rng.binomial(2, allele_frequencies, (VARIANT_COUNT, SAMPLE_COUNT))
    by_sample = dict(zip(make_sample_ids("a"), dosages.T, strict=True))
    _write_table(directory / "dosages.csv", "variant", variant_ids, by_sample)

    kernels = {"mean": np.linspace(0.15, 0.85, 6), "sd": [0.06] * 6, "alpha": [0.4] * 6}
    _write_table(directory / "kernels.csv", "kernel", range(6), kernels)

    for cohort in "ab":
        _write_cohort(directory / cohort, make_sample_ids(cohort), mu, dosages, rng)


def _write_cohort(
    directory: Path,
    sample_ids: list[str],
    mu: np.ndarray,
    dosages: np.ndarray,
    rng: np.random.RandomState,
) -> None:
    """Write betas with chip effects, an unrecorded batch, missing values and a failed sample."""
    fractions = rng.dirichlet([6, 3, 2], SAMPLE_COUNT)
    disease = rng.binomial(1, 0.5, SAMPLE_COUNT)
    sex = rng.binomial(1, 0.5, SAMPLE_COUNT)
    smoking = rng.choice(["never", "former", "current"], SAMPLE_COUNT)
    age = rng.randint(25, 75, SAMPLE_COUNT)
    bmi = rng.normal(26, 4, SAMPLE_COUNT)

    # Sites × samples × cell types.
    tensor = mu[:, None] + rng.normal(0, 0.03, (SITE_COUNT, SAMPLE_COUNT, 3))
    tensor += rng.normal(0, 4e-4, (SITE_COUNT, 1, 3)) * (age - 50)[None, :, None]
    tensor[ALL_TYPE_EFFECT_SITES] += 0.06 * disease[:, None]
    tensor[GRAN_EFFECT_SITES, :, 0] += 0.15 * disease
    tensor[60:66, :, 0] += 0.015 * (bmi - 26)
    tensor[70:76] -= 0.07 * (smoking == "current")[:, None]
    nearest_dosages = np.repeat(dosages, 4, axis=0)[MEQTL_SITES]
    tensor[MEQTL_SITES, :, 0] += 0.1 * (nearest_dosages - 1)

    betas = (tensor * fractions).sum(axis=2) + rng.normal(0, 0.01, (SITE_COUNT, SAMPLE_COUNT))
    betas += rng.normal(0, 0.005, (SITE_COUNT, 1)) * sex
    chip_effects = rng.normal(0, 0.008, (SITE_COUNT, SAMPLE_COUNT // SAMPLES_PER_CHIP))
    betas += np.repeat(chip_effects, SAMPLES_PER_CHIP, axis=1)
    batch_loadings = rng.normal(0, 0.03, (SITE_COUNT, 1)) * (rng.rand(SITE_COUNT, 1) < 0.5)
    betas += batch_loadings * rng.binomial(1, 0.5, SAMPLE_COUNT)
    betas[MULTIMODAL_SITE] = 0.1 + 0.2 * betas[MULTIMODAL_SITE] + 0.3 * dosages[0]
    betas[:, FAILED_SAMPLE] = rng.normal(0.5, 0.002, SITE_COUNT)
    betas = betas.clip(0.001, 0.999)
    betas[0] = 0.5  # constant
    betas[1, 4:] = np.nan  # too few observations
    betas[2:60][rng.rand(58, SAMPLE_COUNT) < 0.02] = np.nan

    age[MISSING_AGE_SAMPLE] = -9
    sample_sheet = {
        "disease": np.where(disease, "case", "control"),
        "sex": np.where(sex, "M", "F"),
        "age": age,
        "bmi": bmi,
        "smoking": smoking,
    }
    directory.mkdir()
    by_sample = dict(zip(sample_ids, betas.T, strict=True))
    by_cell_type = dict(zip(CELL_TYPES, fractions.T, strict=True))
    _write_table(directory / "betas.csv", "site", SITE_IDS, by_sample)
    _write_table(directory / "fractions.csv", "sample", sample_ids, by_cell_type)
    _write_table(directory / "samples.csv", "sample", sample_ids, sample_sheet)


def _write_table(
    path: Path, index_name: str, index: Iterable, columns: dict[str, Sequence]
) -> None:
    """Write CSV with floats rounded to 4 decimals, which removes differences between CPUs."""
    with path.open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow([index_name, *columns])
        for row in zip(index, *columns.values(), strict=True):
            writer.writerow(f"{cell:.4f}" if isinstance(cell, float) else cell for cell in row)
