"""The throughput of `jaxtca meqtl` from files with cold caches, and of one tensorqtl interaction.

    python -m bench.qtl.speed            # 25, 50 and 100 million pairs, and tensorqtl
    python -m bench.qtl.speed --sparse   # 100 million pairs over 5 million variants on disk

There are 500 samples, 6 cell types, 2 cell covariates and 5 global covariates. With a variant every
1,000 bases, each site has 2,000. Sites are as dense as on the EPIC array, or with `--sparse` are
distributed over all the variants.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from bench.process import measure_command
from bench.qtl.peer import run_tensorqtl
from bench.qtl.studies import GenotypedStudy, build_position_table

SAMPLE_COUNT = 500
CELL_TYPE_COUNT = 6
VARIANT_SPACING_BP = 1000
WINDOW_BP = 1_000_000
EPIC_SITE_SPACING_BP = 3500
# tensorqtl tests one site at a time, so its throughput does not depend on the number of sites.
PEER_SITE_COUNT = 1000
# These variants repeat along the file, since the run time does not depend on their values.
DISTINCT_VARIANT_COUNT = 9973
SPARSE_CHROMOSOME_COUNT = 20


def simulate_study(site_count: int, site_spacing_bp: int, chromosome_count: int) -> GenotypedStudy:
    """Simulate the distinct variants, and sites of which every tenth has a cis effect."""
    rng = np.random.default_rng(0)
    sample_ids = [f"s{j}" for j in range(SAMPLE_COUNT)]
    fraction_values = rng.dirichlet([20, 5, 4, 3, 2, 2], SAMPLE_COUNT)
    fractions = pd.DataFrame(fraction_values, sample_ids, list("ABCDEF"))
    sheet = pd.DataFrame(rng.normal(size=(SAMPLE_COUNT, 7)), sample_ids).add_prefix("x")
    frequencies = rng.uniform(0.1, 0.9, (DISTINCT_VARIANT_COUNT, 1))
    dosages = rng.binomial(2, frequencies, (DISTINCT_VARIANT_COUNT, SAMPLE_COUNT)).astype(np.int8)
    variant_indices = np.arange(DISTINCT_VARIANT_COUNT)
    variants = build_position_table(
        [f"rs{j}" for j in variant_indices], VARIANT_SPACING_BP * (variant_indices + 1)
    )

    sites_per_chromosome = site_count // chromosome_count
    offsets = site_spacing_bp * np.arange(sites_per_chromosome) + VARIANT_SPACING_BP // 2
    positions = np.tile(WINDOW_BP + offsets, chromosome_count)
    chromosomes = np.repeat(np.arange(1, chromosome_count + 1).astype(str), sites_per_chromosome)
    means = rng.uniform(0.2, 0.8, (site_count, CELL_TYPE_COUNT))
    values = (means @ fraction_values.T).astype(np.float32)
    values += 0.02 * rng.standard_normal(values.shape, np.float32)
    causal_rows = positions[::10] // VARIANT_SPACING_BP % DISTINCT_VARIANT_COUNT
    values[::10] += 0.03 * dosages[causal_rows] * fraction_values[:, 0]
    site_ids = pd.Index([f"cg{j:08d}" for j in range(site_count)], name="site")
    return GenotypedStudy(
        betas=pd.DataFrame(values, site_ids, sample_ids),
        dosages=pd.DataFrame(dosages, variants.index, sample_ids),
        fractions=fractions,
        samples=sheet,
        sites=build_position_table(site_ids, positions, chromosomes),
        variants=variants,
    )


def write_study(study: GenotypedStudy, directory: Path) -> None:
    """Write the inputs. The variants extend one window beyond each chromosome's last site."""
    from bed_reader import to_bed

    study.betas.to_parquet(directory / "betas.parquet", row_group_size=4096)
    for name in ("fractions", "samples", "sites"):
        getattr(study, name).to_csv(directory / f"{name}.csv")
    bed = directory / "genotypes.bed"
    to_bed(bed, study.dosages.to_numpy(copy=True).T, properties={"iid": study.dosages.columns})
    content = bed.read_bytes()
    packed_rows = np.frombuffer(content, np.uint8, offset=3).reshape(DISTINCT_VARIANT_COUNT, -1)
    variant_count = (study.sites["position"].max() + WINDOW_BP) // VARIANT_SPACING_BP
    with bed.open("wb") as bed_file, bed.with_suffix(".bim").open("w") as bim_file:
        bed_file.write(content[:3])
        for chromosome in study.sites["chromosome"].unique():
            bed_file.write(packed_rows[np.arange(variant_count) % DISTINCT_VARIANT_COUNT].tobytes())
            bim_file.writelines(
                f"{chromosome}\trs{chromosome}_{j}\t0\t{VARIANT_SPACING_BP * (j + 1)}\tA\tG\n"
                for j in range(variant_count)
            )


def measure_throughput(study: GenotypedStudy) -> float:
    """Run the command on `study`, print its cost, and return the pairs tested per second."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_study(study, directory)
        cost = measure_command(
            "meqtl",
            directory / "betas.parquet",
            f"--genotypes={directory / 'genotypes.bed'}",
            f"--fractions={directory / 'fractions.csv'}",
            f"--samples={directory / 'samples.csv'}",
            f"--site-table={directory / 'sites.csv'}",
            "--cell-covariates=x0 + x1",
            "--global-covariates=x2 + x3 + x4 + x5 + x6",
            f"--out={directory / 'out'}",
        )
        table = pd.read_parquet(directory / "out/meqtls.parquet")
        with (directory / "genotypes.bim").open() as lines:
            variant_count = sum(1 for _ in lines)
    pair_count = table["variants"].sum()
    pairs_per_second = pair_count / cost.seconds
    print(
        f"jaxtca meqtl: {pair_count:,} pairs, {variant_count:,} variants, {table['hit'].sum():,} "
        f"hits: {cost.seconds:.1f} s, {pairs_per_second:,.0f} pairs/s, {cost.gigabytes:.2f} GB"
    )
    return pairs_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sparse", action="store_true")
    if parser.parse_args().sparse:
        measure_throughput(simulate_study(50_000, 100_000, SPARSE_CHROMOSOME_COUNT))
        return
    rates = [
        measure_throughput(simulate_study(site_count, EPIC_SITE_SPACING_BP, 2))
        for site_count in (12_500, 25_000, 50_000)
    ]
    peer_study = simulate_study(PEER_SITE_COUNT, EPIC_SITE_SPACING_BP, 1)
    peer_seconds = run_tensorqtl(peer_study, "timed")["seconds"].iloc[0]
    peer_rate = PEER_SITE_COUNT * 2 * WINDOW_BP / VARIANT_SPACING_BP / peer_seconds
    print(f"tensorqtl, one interaction, from memory: {peer_rate:,.0f} pairs/s")
    print(f"All types together, on 100 million pairs: {rates[-1] / peer_rate:.0f} times that")


if __name__ == "__main__":
    main()
