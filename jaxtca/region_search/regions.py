"""`regions`: find runs of neighbouring sites that a phenotype changes together."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Unpack

import numpy as np
import pandas as pd

from jaxtca.data.aliases import BetasLike, PathLike
from jaxtca.data.result_metadata import build_result_metadata, redact_metadata
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine, EngineOptions
from jaxtca.errors import InputError
from jaxtca.io.genome_builds import Genome
from jaxtca.io.input_files import track_input_files
from jaxtca.messages import Parameter
from jaxtca.region_search.inputs import RegionSearchInputs, prepare_region_inputs
from jaxtca.region_search.region_tests import search_bulk_and_contrasts
from jaxtca.region_search.result_table import build_region_table
from jaxtca.region_search.search import SignificantRegions
from jaxtca.region_search.windows import count_windows, find_runs
from jaxtca.study.genome_neighbors import sort_sites_by_position
from jaxtca.study.result import Study


@dataclass(frozen=True)
class RegionSearchOptions:
    """The keywords of `regions` that specify the search. They are validated on construction."""

    max_gap: int
    fwer: float
    seed: int

    def __post_init__(self) -> None:
        if not (isinstance(self.max_gap, Integral) and self.max_gap > 0):
            raise InputError(
                Parameter("max_gap"), f" must be a whole number above 0, not {self.max_gap!r}."
            )
        if not (isinstance(self.fwer, Real) and 0 < self.fwer < 1):
            raise InputError(Parameter("fwer"), f" must be above 0 and below 1, not {self.fwer!r}.")
        if not (isinstance(self.seed, Integral) and self.seed >= 0):
            raise InputError(
                Parameter("seed"), f" must be a whole number of at least 0, not {self.seed!r}."
            )


@track_input_files
def regions(
    study: Study | PathLike,
    betas: BetasLike | None = None,
    *,
    max_gap: int = 500,
    fwer: float = 0.05,
    site_table: pd.DataFrame | PathLike | None = None,
    genome: Genome | None = None,
    keep_masked: bool = False,
    seed: int = 0,
    **options: Unpack[EngineOptions],
) -> pd.DataFrame:
    """Find the regions where the phenotype changes methylation, and call their cell types.

    A region has an effect on the bulk, or effects that differ between the cell types.

    Args:
        study: The result of `ewas`, or its output directory.
        betas: The matrix that `ewas` read. It is required with a directory.
        max_gap: The maximum distance in base pairs between neighbouring sites of a region.
        fwer: The probability of reporting any region if the phenotype has no effect.
        site_table: Positions and genes by site, if the study has none.
        genome: As for `ewas`.
        keep_masked: Also test the sites that `site_table` masks, which are otherwise left out.
        seed: The seed of the simulation that estimates the effective number of tests.
        **options: The keywords of `jaxtca.engine.Engine`, such as `precision` and `device`.

    Returns:
        One row per significant region, in ascending order of `p`.

    Raises:
        InputError: If an option is invalid, the sites have no positions, or `betas` are missing or
            do not reproduce the study's results.

    Example:
        >>> table = jaxtca.regions(study, site_table=site_table)
        >>> list(table)[:4]
        ['chromosome', 'start', 'end', 'n_sites']
    """
    search_options = RegionSearchOptions(max_gap, fwer, seed)
    inputs = prepare_region_inputs(study, betas, site_table, genome, keep_masked, **options)
    return find_regions(inputs, search_options, Engine(**options))


def find_regions_if_annotated(
    study: Study, **options: Unpack[EngineOptions]
) -> pd.DataFrame | None:
    """Return the regions at the default options, or None for a study without positions."""
    return regions(study, **options) if "position" in study.table else None


def find_regions(
    inputs: RegionSearchInputs, options: RegionSearchOptions, engine: Engine
) -> pd.DataFrame:
    """Return the table of `regions` for a study that is already open."""
    diagnostics = Diagnostics()
    genome_order = sort_sites_by_position(inputs.table, inputs.association)
    loci = inputs.table[["chromosome", "position"]].iloc[genome_order]
    chromosome_codes = pd.factorize(loci["chromosome"])[0]
    runs = find_runs(chromosome_codes, loci["position"].to_numpy(float), options.max_gap)
    window_count = int(count_windows(runs).sum())
    significant_regions = SignificantRegions.create_empty()
    tests = np.zeros(0, str)
    if window_count:
        significant_regions, tests = search_bulk_and_contrasts(
            inputs, genome_order, runs, engine, fwer=options.fwer, seed=options.seed
        )
    else:
        diagnostics.record_warning(
            "regions_no_neighbors",
            f"No two tested sites lie within {options.max_gap:,} base pairs of each other.",
        )
    table = build_region_table(inputs, genome_order, significant_regions, tests, engine)
    metadata = build_result_metadata(
        "regions",
        diagnostics,
        engine,
        phenotype=inputs.association.outcome.name,
        reference_level=inputs.association.outcome.reference,
        max_gap=options.max_gap,
        fwer=options.fwer,
        seed=options.seed,
        windows=window_count,
    )
    table.attrs |= redact_metadata(metadata)
    return table
