"""The engine passes over site–variant pairs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxtca.engine import Engine, tree
from jaxtca.engine.checkpoints import Checkpoint
from jaxtca.engine.tiles import RowRanges, TileSource
from jaxtca.io.matrix import Matrix
from jaxtca.qtl.cross_products import PairCrossProducts, compute_cross_products
from jaxtca.qtl.multiple_testing import CorrectedSiteTests, correct_site_p_values
from jaxtca.qtl.normal_scores import build_rank_transform
from jaxtca.qtl.pair_regression import solve_pair_regressions
from jaxtca.qtl.pair_statistic import (
    compute_critical_statistic,
    compute_p_value,
    compute_r_squared_thresholds,
    tabulate_statistics,
)
from jaxtca.qtl.tile_scan import (
    VARIANT_CHUNK_SIZE,
    QTLNullModel,
    ScanParameters,
    compute_pair_statistics,
    find_lead_variants,
)
from jaxtca.qtl.variants import MAX_ARTIFACT_DISTANCE_BP, TestedVariants
from jaxtca.qtl.windows import CisWindows, WindowTiling, tile_windows

# A permutation costs as much as one more site per tile. The minimum estimates a site's p-value to
# within 13%. A small study gets more, up to `_MAX_PERMUTED_PAIRS`, which take about one second.
_DEFAULT_PERMUTATION_RANGE = (64, 1024)
_MAX_PERMUTED_PAIRS = 1 << 24
# Reading and centring a variant takes about as long as testing this many sites against it.
_VARIANT_READ_COST = 32
# The number of pairs that are fitted and written together. An interrupted run repeats no more.
_PAIRS_PER_PART = 1 << 17


def choose_permutation_count(windows: CisWindows) -> int:
    """Return the default number of permutations: a power of two that fits the work budget.

    Each permutation is tested against every variant, and then reduced to a maximum for every site.
    """
    work_per_permutation = len(windows.variant_rows) + len(windows.site_rows)
    count = np.clip(_MAX_PERMUTED_PAIRS // work_per_permutation, *_DEFAULT_PERMUTATION_RANGE)
    return 1 << int(np.log2(count))


def build_scan_parameters(
    null_model: QTLNullModel,
    sample_ids: pd.Index,
    permutation_count: int,
    pairs_threshold: float,
    seed: int,
) -> ScanParameters:
    """Draw the permutations, and tabulate the test statistics.

    Random orders are drawn for the samples sorted by ID, so the order of the input has no effect.
    """
    rng = np.random.default_rng(seed % 2**64)
    id_order = np.argsort(sample_ids.to_numpy(str))
    fractions = null_model.fraction_basis @ null_model.fraction_r_factor
    transform = build_rank_transform(id_order, fractions, rng)
    permuted_scores = np.empty((permutation_count, len(sample_ids)))
    repeated_scores = np.tile(transform.scores, (permutation_count, 1))
    permuted_scores[:, id_order] = rng.permuted(repeated_scores, axis=1)
    residual_df = len(sample_ids) - null_model.basis.shape[1]
    statistic_table = tabulate_statistics(residual_df, fractions.shape[1])
    report_thresholds = compute_r_squared_thresholds(statistic_table, pairs_threshold)
    return ScanParameters(
        null_model, transform, permuted_scores, statistic_table, report_thresholds
    )


class _TilePass(NamedTuple):
    """The arguments of an engine pass whose rows are tiles."""

    tiling: WindowTiling
    source: TileSource
    engine: Engine
    bytes_per_tile: int


@dataclass(frozen=True)
class PairScanner:
    """The betas and genotypes of the same samples, with the parameters that all pairs share."""

    betas: Matrix
    variants: TestedVariants
    cell_types: list[str]
    parameters: ScanParameters
    engine: Engine

    def scan_windows(self, windows: CisWindows) -> CorrectedSiteTests:
        """Find each site's lead variant, and compute its corrected p-value."""
        permutation_count = len(self.parameters.permuted_scores)
        tiling, source, engine, bytes_per_tile = self._plan_tile_pass(windows, permutation_count)
        maxima = engine.map(
            find_lead_variants,
            source,
            self.parameters,
            tiling.spans,
            full_optimization=True,
            bytes_per_site=bytes_per_tile,
            label="Testing variants",
            unit="tiles",
        )
        return correct_site_p_values(maxima, tiling, permutation_count)

    def compute_cross_products(
        self, site_rows: np.ndarray, variant_rows: np.ndarray
    ) -> PairCrossProducts:
        """Compute the cross products of pairs of rows in the betas and the genotypes."""
        source, options = self._plan_pair_pass(site_rows, variant_rows)
        null_model = self.parameters.null_model
        return self.engine.map(compute_cross_products, source, null_model, **options)

    def open_pairs_checkpoint(self, windows: CisWindows, threshold: float) -> Checkpoint | None:
        """Open the checkpoint for the parts of `iter_pair_tables`, or None outside `resumable`."""
        tiling, source, _, _ = self._plan_tile_pass(windows)
        settings = threshold, self.cell_types
        return self.engine.open_checkpoint(
            compute_pair_statistics, source, self.parameters, tiling.spans, settings
        )

    def iter_pair_tables(
        self, windows: CisWindows, threshold: float, completed_tile_count: int
    ) -> Iterator[tuple[int, pd.DataFrame]]:
        """Yield the pairs whose nominal p-value is at most `threshold`, in parts.

        The first `completed_tile_count` tiles are skipped. Each part is yielded with the number of
        tiles that are complete once it is written.
        """
        tiling, source, engine, bytes_per_tile = self._plan_tile_pass(windows)
        tile_rows = np.arange(completed_tile_count, source.shape[0])
        if not len(tile_rows):
            return
        blocks = engine.stream(
            compute_pair_statistics,
            source,
            self.parameters,
            tree.map(lambda bounds: bounds[tile_rows], tiling.spans),
            rows=tile_rows,
            bytes_per_site=bytes_per_tile,
            label="Listing pairs",
            unit="tiles",
        )
        critical_statistic = compute_critical_statistic(threshold)
        pending = []
        pending_count = 0
        for block_slice, statistics in blocks:
            tile_offsets, site_offsets, variant_offsets = np.nonzero(
                statistics.mT > critical_statistic
            )
            tiles = tile_rows[block_slice][tile_offsets]
            site_rows = windows.site_rows[tiling.first_site[tiles] + site_offsets]
            variant_rows = windows.variant_rows[tiling.first_variant[tiles] + variant_offsets]
            pair_statistics = statistics[tile_offsets, variant_offsets, site_offsets]
            pending.append((site_rows, variant_rows, pair_statistics))
            pending_count += len(site_rows)
            if pending_count >= _PAIRS_PER_PART or block_slice.stop == len(tile_rows):
                table = self.build_pair_table(*map(np.concatenate, zip(*pending, strict=True)))
                yield completed_tile_count + block_slice.stop, table
                pending = []
                pending_count = 0

    def build_pair_table(
        self, site_rows: np.ndarray, variant_rows: np.ndarray, statistics: np.ndarray
    ) -> pd.DataFrame:
        """Build the rows of the pairs file for these pairs, of which there may be none."""
        null_model = self.parameters.null_model
        blocks = [PairCrossProducts.create_empty(len(self.cell_types), self.engine.precision)]
        if len(site_rows):
            source, options = self._plan_pair_pass(site_rows, variant_rows)
            engine = replace(self.engine, progress=False)
            stream = engine.stream(compute_cross_products, source, null_model, **options)
            blocks += [block for _, block in stream]
        cross_products = PairCrossProducts(*map(np.concatenate, zip(*blocks, strict=True)))
        table = self.variants.describe_pairs(site_rows, variant_rows)
        table.insert(0, "site", pd.array(self.betas.sites[site_rows], "string"))
        return table.assign(
            probe_artefact=table["distance"].abs().to_numpy(int) <= MAX_ARTIFACT_DISTANCE_BP,
            n=cross_products.sample_counts.astype(int),
            p_nominal=compute_p_value(statistics),
            **solve_pair_regressions(cross_products, null_model).build_columns(self.cell_types),
        )

    def _plan_tile_pass(self, windows: CisWindows, permutation_count: int = 0) -> _TilePass:
        sample_count, column_count = self.parameters.null_model.basis.shape
        variant_overhead = permutation_count + column_count + _VARIANT_READ_COST
        tiling = tile_windows(windows, sample_count, variant_overhead)
        engine = self.engine
        source = tiling.build_source(self.betas, self.variants.genotypes.dosages, engine.precision)
        if engine.block_size is not None:
            # The user's block size counts sites, and the rows of this pass are tiles.
            engine = replace(engine, block_size=-(-engine.block_size // tiling.sites_per_tile))
        score_columns = len(self.cell_types) * (tiling.sites_per_tile + permutation_count)
        value_count = (
            source.shape[1]
            + score_columns * (sample_count + 4 * VARIANT_CHUNK_SIZE)
            + tiling.sites_per_tile * tiling.variants_per_tile
        )
        return _TilePass(tiling, source, engine, bytes_per_tile=4 * value_count)

    def _plan_pair_pass(
        self, site_rows: np.ndarray, variant_rows: np.ndarray
    ) -> tuple[TileSource, dict[str, Any]]:
        """Return the source whose rows are these pairs, and the keywords of a pass over it."""
        source = TileSource(
            RowRanges.from_single_rows(self.betas, site_rows),
            RowRanges.from_single_rows(self.variants.genotypes.dosages, variant_rows),
            self.engine.precision,
        )
        bytes_per_pair = 16 * (len(self.cell_types) + 1) * self.betas.shape[1]
        options = {"bytes_per_site": bytes_per_pair, "label": "Estimating effects", "unit": "pairs"}
        return source, options
