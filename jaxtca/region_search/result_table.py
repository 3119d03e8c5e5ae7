"""The table of regions: their coordinates, genes, mean effects and cell-type calls."""

import numpy as np
import pandas as pd

from jaxtca.association.effects import CellTypeEffects
from jaxtca.cell_type_calls.calls import call_cell_types
from jaxtca.engine import Engine
from jaxtca.region_search.inputs import RegionSearchInputs
from jaxtca.region_search.search import SignificantRegions
from jaxtca.region_search.windows import SiteWindows


def build_region_table(
    inputs: RegionSearchInputs,
    genome_order: np.ndarray,
    result: SignificantRegions,
    tests: np.ndarray,
    engine: Engine,
) -> pd.DataFrame:
    """Build the table that `regions` returns, with one row per region in ascending order of `p`.

    Args:
        inputs: The study that was searched.
        genome_order: The row indices of `inputs.table` that were searched, sorted by position.
        result: The regions, as ranges of `genome_order`.
        tests: The name of the test that found each region.
        engine: Computes the cell-type calls.
    """
    rows = genome_order[result.regions.build_site_mask(len(genome_order))]
    sites = inputs.table.iloc[rows]
    sizes = result.regions.sizes
    row_ranges = SiteWindows(np.cumsum(sizes) - sizes, np.cumsum(sizes))  # into `sites`
    positions = sites["position"].to_numpy(int)
    columns = {
        "chromosome": sites["chromosome"].to_numpy(str)[row_ranges.start],
        "start": positions[row_ranges.start],
        "end": positions[row_ranges.stop - 1],
        "n_sites": sizes,
    }
    if "gene" in sites:
        genes = sites["gene"].astype(object).fillna("").to_numpy()
        region_genes = [_join_unique_genes(genes[span]) for span in row_ranges.iter_slices()]
        columns["gene"] = np.array(region_genes, object)
    columns |= {"p": result.p_values, "p_adjusted": result.adjusted_p_values}
    columns["test"] = tests

    # With weights 1 / se, the mean effect is proportional to the sum of the sites' t statistics.
    effect_columns = inputs.coding.get_column_names("effect")
    se_columns = inputs.coding.get_column_names("se")
    site_effects = sites[effect_columns].to_numpy(float)
    site_se = sites[se_columns].to_numpy(float)
    inverse_se = 1 / site_se[:, :1]
    weights = inverse_se / np.repeat(_sum_by_region(row_ranges, inverse_se), sizes, axis=0)
    region_effects = _sum_by_region(row_ranges, weights * site_effects)
    region_se = result.se_ratios[:, None] * _sum_by_region(row_ranges, weights * site_se)
    columns.update(zip(effect_columns, region_effects.T, strict=True))
    columns.update(zip(se_columns, region_se.T, strict=True))

    # The sites' covariances are averaged in units of their bulk variance, and then scaled by the
    # region's bulk variance.
    estimates = _sum_by_region(row_ranges, weights[:, :, None] * inputs.effects.estimate[rows])
    relative_covariances = inverse_se**2 * inputs.effects.packed_covariance[rows]
    mean_covariance = _sum_by_region(row_ranges, relative_covariances) / sizes[:, None]
    calls = call_cell_types(
        CellTypeEffects(estimates, mean_covariance * region_se[:, :1] ** 2),
        np.ones(len(sizes), bool),
        inputs.association.hypothesis.cell_types,
        levels=inputs.coding.columns,
        fdr=inputs.fdr,
        engine=engine,
        test_count=len(genome_order),
        prior=inputs.prior,
    )
    columns |= calls.columns

    site_ids = sites.index.to_numpy(object)
    region_sites = [";".join(site_ids[span]) for span in row_ranges.iter_slices()]
    columns["sites"] = np.array(region_sites, object)
    coordinates = zip(columns["chromosome"], columns["start"], columns["end"], strict=True)
    names = [f"{chromosome}:{start}-{end}" for chromosome, start, end in coordinates]
    table = pd.DataFrame(columns, pd.Index(names, str, name="region"))
    return table.sort_values("p", kind="stable")


def _sum_by_region(row_ranges: SiteWindows, values: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, row_ranges.start, axis=0, dtype=float)


def _join_unique_genes(gene_lists: np.ndarray) -> str | None:
    """Merge ";"-separated lists of genes, keeping the first occurrence of each."""
    genes = dict.fromkeys(gene for text in gene_lists for gene in text.split(";") if gene)
    return ";".join(genes) or None
