"""The cis window of variants around each site, and the tiles that cover those pairs."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxtca.engine.source import BlockSource
from jaxtca.engine.tiles import RowRanges, TileSource
from jaxtca.io.chromosomes import ChromosomeSet, get_chromosome_sort_key, match_chromosomes
from jaxtca.qtl.tile_scan import VARIANT_CHUNK_SIZE, VariantSpans

# A locus is chromosome index × stride + position. The stride exceeds any position plus any window,
# so no window spans two chromosomes.
_CHROMOSOME_STRIDE = 1 << 40
MAX_POSITION = _CHROMOSOME_STRIDE // 4
MISSING_LOCUS = -1


# A tile's dosages take at most 32 MB in float32, so one tile per core fits in any machine's memory.
_MAX_TILE_VALUES = 1 << 23
_SITES_PER_TILE_RANGE = (16, 512)


def encode_loci(
    sites: pd.DataFrame, variants: pd.DataFrame, contigs: ChromosomeSet, is_human: bool
) -> list[np.ndarray]:
    """Encode each row's `chromosome` and `position` as one integer, or as `MISSING_LOCUS`.

    Args:
        sites: The sites' coordinates.
        variants: The variants' coordinates, which get the same encoding.
        contigs: The chromosomes that the variants' file declares.
        is_human: As for `match_chromosomes`.
    """
    tables = sites, variants
    chromosomes = [pd.Categorical(table["chromosome"]) for table in tables]
    site_labels, variant_labels = (list(column.categories) for column in chromosomes)
    site_names, variant_names = match_chromosomes(
        ChromosomeSet(site_labels),
        contigs._replace(labels=[*variant_labels, *contigs.labels]),
        is_human=is_human,
    )
    category_names = site_names, variant_names[: len(variant_labels)]
    distinct_names = {name for names in category_names for name in names} - {""}
    all_names = pd.Index(sorted(distinct_names, key=get_chromosome_sort_key))
    loci = []
    for table, column, names in zip(tables, chromosomes, category_names, strict=True):
        indices = np.append(all_names.get_indexer(names), -1)[column.codes]
        positions = table["position"].to_numpy(np.int64, na_value=0)
        is_valid = (indices >= 0) & (positions > 0) & (positions <= MAX_POSITION)
        loci.append(np.where(is_valid, indices * _CHROMOSOME_STRIDE + positions, MISSING_LOCUS))
    return loci


@dataclass(frozen=True)
class CisWindows:
    """The sites that have a variant nearby, and those variants, both in genome order.

    Attributes:
        site_rows: Row indices in the betas.
        variant_rows: Row indices in the genotypes.
        start: The variants of site i are `variant_rows[start[i] : stop[i]]`.
        stop: See `start`.
    """

    site_rows: np.ndarray
    variant_rows: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        """The number of variants in each site's window."""
        return self.stop - self.start


def find_windows(site_loci: np.ndarray, variant_loci: np.ndarray, window_bp: int) -> CisWindows:
    """Find the pairs whose loci, from `encode_loci`, are at most `window_bp` apart."""
    site_rows = _argsort_known_loci(site_loci)
    variant_rows = _argsort_known_loci(variant_loci)
    sorted_loci = variant_loci[variant_rows]
    start = np.searchsorted(sorted_loci, site_loci[site_rows] - window_bp, side="left")
    stop = np.searchsorted(sorted_loci, site_loci[site_rows] + window_bp, side="right")
    return compact_windows(site_rows, variant_rows, start, stop)


def compact_windows(
    site_rows: np.ndarray, variant_rows: np.ndarray, start: np.ndarray, stop: np.ndarray
) -> CisWindows:
    """Build windows without the sites that have no variant and the variants that have no site."""
    has_variants = stop > start
    start = start[has_variants]
    stop = stop[has_variants]
    # The number of windows that cover a variant is the cumulative sum of starts minus stops.
    boundary_count = len(variant_rows) + 1
    coverage_changes = np.bincount(start, minlength=boundary_count)
    coverage_changes -= np.bincount(stop, minlength=boundary_count)
    is_covered = np.cumsum(coverage_changes)[:-1] > 0
    new_indices = np.concatenate([[0], np.cumsum(is_covered)])
    return CisWindows(
        site_rows[has_variants], variant_rows[is_covered], new_indices[start], new_indices[stop]
    )


def _argsort_known_loci(loci: np.ndarray) -> np.ndarray:
    order = np.argsort(loci, kind="stable")
    return order[loci[order] != MISSING_LOCUS]


@dataclass(frozen=True)
class WindowTiling:
    """Tiles of one shape, each with consecutive sites and a range of their variants.

    Attributes:
        windows: The pairs that the tiles cover.
        first_site: For each tile, the index in `windows.site_rows` of its first site.
        first_variant: For each tile, the index in `windows.variant_rows` of its first variant.
        spans: Tiles × sites: each site's range of variants within the tile.
        variants_per_tile: The capacity of a tile, a multiple of `VARIANT_CHUNK_SIZE`.
    """

    windows: CisWindows
    first_site: np.ndarray
    first_variant: np.ndarray
    spans: VariantSpans
    variants_per_tile: int

    @property
    def sites_per_tile(self) -> int:
        """The number of sites in a tile, including padding."""
        return self.spans.start.shape[1]

    def build_source(self, betas: BlockSource, dosages: BlockSource, precision: str) -> TileSource:
        """Return the block source whose rows are the tiles: their betas, then their dosages."""
        site_rows = self.windows.site_rows
        variant_rows = self.windows.variant_rows
        site_stop = np.minimum(self.first_site + self.sites_per_tile, len(site_rows))
        variant_stop = self.first_variant + self.spans.stop.max(axis=1)
        return TileSource(
            RowRanges(betas, site_rows, self.first_site, site_stop, self.sites_per_tile),
            RowRanges(
                dosages, variant_rows, self.first_variant, variant_stop, self.variants_per_tile
            ),
            precision,
        )


def tile_windows(windows: CisWindows, sample_count: int, variant_overhead: int) -> WindowTiling:
    """Cover the pairs with tiles, whose shape minimises the work per pair.

    If S sites share each variant, a tile of B sites spans 1 + B/S windows. The work per pair is
    then (1 + B/S)(1 + variant_overhead/B), which is minimal at B = √(S × variant_overhead).

    Args:
        windows: The pairs to cover.
        sample_count: It limits the number of variants in a tile.
        variant_overhead: The fixed cost of a variant in a tile, in units of the cost of one pair.
    """
    site_count = len(windows.site_rows)
    sites_per_variant = windows.sizes.sum() / len(windows.variant_rows)
    optimal_size = min(np.sqrt(sites_per_variant * variant_overhead), site_count)
    sites_per_tile = 1 << round(np.log2(np.clip(optimal_size, *_SITES_PER_TILE_RANGE)))

    # The sites are split into groups, and each group's variants into as many tiles as they need.
    group_first_site = np.arange(0, site_count, sites_per_tile)
    group_start = np.minimum.reduceat(windows.start, group_first_site)
    group_sizes = np.maximum.reduceat(windows.stop, group_first_site) - group_start
    required_chunks = -(-int(group_sizes.max()) // VARIANT_CHUNK_SIZE)
    max_chunks = max(_MAX_TILE_VALUES // sample_count // VARIANT_CHUNK_SIZE, 1)
    variants_per_tile = min(required_chunks, max_chunks) * VARIANT_CHUNK_SIZE

    tile_counts = -(-group_sizes // variants_per_tile)
    first_site = np.repeat(group_first_site, tile_counts)
    group_first_tile = np.cumsum(tile_counts) - tile_counts
    index_in_group = np.arange(tile_counts.sum()) - np.repeat(group_first_tile, tile_counts)
    first_variant = np.repeat(group_start, tile_counts) + index_in_group * variants_per_tile
    site_indices = first_site[:, None] + np.arange(sites_per_tile)

    def clip_to_tiles(bounds: np.ndarray) -> np.ndarray:
        padded = np.append(bounds, np.zeros(sites_per_tile, bounds.dtype))
        offsets = padded[site_indices] - first_variant[:, None]
        return np.clip(offsets, 0, variants_per_tile).astype(np.int32)

    spans = VariantSpans(clip_to_tiles(windows.start), clip_to_tiles(windows.stop))
    return WindowTiling(windows, first_site, first_variant, spans, variants_per_tile)
