"""A small genotyped study. `python -m tests.qtl.small_study PATH` saves its `meqtl` table."""

import sys

import numpy as np
import pandas as pd
import pytest

from bench.qtl.studies import GenotypedStudy, build_position_table

WINDOW_BP = 150_000
CELL_TYPES = ["Neu", "CD4", "B"]


def simulate_small_study(seed=0, sample_count=120):
    """Simulate 48 sites and 900 variants on two chromosomes, with CD4 effects at 12 sites."""
    rng = np.random.default_rng(seed)
    sample_ids = [f"p{j}" for j in range(sample_count)]
    fractions = pd.DataFrame(rng.dirichlet([3, 2, 2], sample_count), sample_ids, CELL_TYPES)
    sheet = pd.DataFrame({"age": rng.uniform(20, 70, sample_count)}, sample_ids)
    # Linkage disequilibrium: each haplotype's liability is an AR(1) process along the chromosome.
    liability = rng.normal(size=(900, 2, sample_count))
    for j in range(1, 900):
        liability[j] = 0.8 * liability[j - 1] + 0.6 * liability[j]
    dosages = (liability < rng.uniform(-0.8, 0.8, (900, 1, 1))).sum(axis=1)
    variants = build_position_table(
        [f"rs{j + 100}" for j in range(900)],
        np.tile(1000 * np.arange(1, 451), 2),
        np.repeat(["1", "X"], 450),
    ).assign(effect_allele="T", other_allele="C")
    causal_rows = rng.permutation(900)[:48]
    sites = build_position_table(
        [f"cg{j:08d}" for j in range(48)],
        variants["position"].to_numpy()[causal_rows] + 400,
        "chr" + variants["chromosome"].to_numpy(object)[causal_rows],
    )
    effects = np.zeros((48, 3))
    effects[:12, 1] = 0.15
    values = rng.uniform(0.3, 0.6, (48, 3)) @ fractions.T.to_numpy()
    values += (effects @ fractions.T.to_numpy()) * dosages[causal_rows]
    values += rng.normal(0, 0.02, values.shape)
    return GenotypedStudy(
        betas=pd.DataFrame(values, sites.index, sample_ids),
        dosages=pd.DataFrame(dosages, variants.index, sample_ids),
        fractions=fractions,
        samples=sheet,
        sites=sites.assign(causal_variant=variants.index[causal_rows]),
        variants=variants,
        effects=pd.DataFrame(effects, sites.index, CELL_TYPES),
    )


def write_plink(path, dosages, variants):
    """Write a .bed file and its .bim and .fam, or skip the test if bed-reader is absent."""
    bed_reader = pytest.importorskip("bed_reader")
    properties = {
        "iid": dosages.columns,
        "sid": variants.index,
        "chromosome": variants["chromosome"],
        "bp_position": variants["position"],
        "allele_1": variants["effect_allele"],
        "allele_2": variants["other_allele"],
    }
    values = dosages.to_numpy(float, copy=True).T  # the writer rejects a read-only array
    bed_reader.to_bed(path, values, {name: list(column) for name, column in properties.items()})


def run_meqtl(study, **options):
    """Run `meqtl` with defaults that fix the tile shape, so that the scan compiles once."""
    defaults = {"window": WINDOW_BP, "permutations": 256, "hidden_factors": 0}
    return study.run_meqtl(**defaults | options)


if __name__ == "__main__":
    run_meqtl(simulate_small_study()).table.to_parquet(sys.argv[1])
