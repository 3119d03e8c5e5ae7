"""The two searches for regions: for an effect on the bulk, and for effects that differ by type."""

import numpy as np

from jaxtca.association.whitened_design import WhitenedDesign
from jaxtca.engine import Engine
from jaxtca.linalg.dense import normalize_rows
from jaxtca.region_search.inputs import RegionSearchInputs
from jaxtca.region_search.search import SignificantRegions, search_regions
from jaxtca.region_search.windows import RSquaredNull, SiteWindows
from jaxtca.study.genome_neighbors import load_scores, select_contrast_stratum

# The contrasts' part of the family-wise error rate. Most effects reach the bulk, and losing this
# part raises the z-score that its windows need by only about 0.05.
_CONTRAST_ALPHA_PROPORTION = 0.2


def search_bulk_and_contrasts(
    inputs: RegionSearchInputs,
    genome_order: np.ndarray,
    runs: SiteWindows,
    engine: Engine,
    *,
    fwer: float,
    seed: int,
) -> tuple[SignificantRegions, np.ndarray]:
    """Find the regions of the bulk test, and any others that the contrasts between types show.

    The two searches divide `fwer` by a weighted Bonferroni correction.

    Returns:
        The disjoint regions in genome order, and each one's test: "bulk" or "differ".
    """
    association = inputs.association
    design = association.whitened_design
    phenotype_std = association.hypothesis.phenotype.to_numpy().std(axis=0)
    column_count = len(phenotype_std)

    def search(
        test: str, coordinates: np.ndarray, design: WhitenedDesign, df: float, proportion: float
    ) -> SignificantRegions:
        """Give each site's r the direction of its `coordinates`, and the length of its p-value."""
        null = RSquaredNull(coordinates.shape[1], df)
        r_squared = null.compute_r_squared(inputs.table[f"p_{test}"].to_numpy(float)[genome_order])
        matrix_rows = inputs.rows[genome_order]
        result = search_regions(
            np.sqrt(r_squared)[:, None] * normalize_rows(coordinates),
            runs,
            lambda sites: load_scores(inputs.matrix, matrix_rows, sites, design, engine),
            null,
            sample_count=inputs.matrix.shape[1],
            fwer=proportion * fwer,
            seed=seed,
        )
        return result._replace(adjusted_p_values=result.adjusted_p_values / proportion)

    bulk_effects = inputs.table[inputs.coding.get_column_names("effect")].to_numpy(float)
    standardized_effects = bulk_effects[genome_order] * phenotype_std
    coordinates = standardized_effects @ np.linalg.inv(design.bulk_transform).T
    bulk_df, contrast_df = map(float, design.strata.df)
    if len(design.effect_transform) == column_count:
        bulk = search("bulk", coordinates, design, bulk_df, 1)
        return bulk, np.full(len(bulk.p_values), "bulk")
    bulk = search("bulk", coordinates, design, bulk_df, 1 - _CONTRAST_ALPHA_PROPORTION)

    effects = (inputs.effects.estimate[genome_order] * phenotype_std).reshape(len(genome_order), -1)
    contrasts = search(
        "differ",
        effects @ np.linalg.inv(design.effect_transform)[column_count:].T,
        select_contrast_stratum(design),
        contrast_df,
        _CONTRAST_ALPHA_PROPORTION,
    )
    is_new = contrasts.regions.sum_values(bulk.regions.build_site_mask(len(genome_order))) == 0
    return _combine_regions(bulk, contrasts, is_new)


def _combine_regions(
    bulk: SignificantRegions, contrasts: SignificantRegions, is_new: np.ndarray
) -> tuple[SignificantRegions, np.ndarray]:
    """Merge the `bulk` regions with those of `contrasts` that are new, in genome order."""
    order = np.argsort(np.append(bulk.regions.start, contrasts.regions.start[is_new]))

    def merge(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.append(first, second[is_new])[order]

    regions = SiteWindows(*map(merge, bulk.regions, contrasts.regions))
    statistics = map(merge, bulk[1:], contrasts[1:])
    tests = np.where(order < len(bulk.p_values), "bulk", "differ")
    return SignificantRegions(regions, *statistics), tests
