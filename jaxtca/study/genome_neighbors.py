"""A study's sites in genome order, and the correlations of neighbouring sites' errors."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxtca.association.associate import AssociationResult
from jaxtca.association.effect_columns import BULK_TERM, get_effect_columns
from jaxtca.association.whitened_design import WhitenedDesign
from jaxtca.cell_type_calls.findings import find_matrix_rows
from jaxtca.cell_type_calls.neighbors import SitePositions
from jaxtca.engine import Engine
from jaxtca.io.matrix import Matrix
from jaxtca.io.storage.spool import MatrixSpool
from jaxtca.linalg.dense import normalize_rows
from jaxtca.study.null_scores import compute_unit_scores_block

_CHUNK_VALUE_COUNT = 1 << 20

# Maps site indices to those sites' unit-length scores, as sites × samples.
type ScoreReader = Callable[[np.ndarray], np.ndarray]


def build_site_positions(
    association: AssociationResult, matrix: Matrix, engine: Engine
) -> SitePositions | None:
    """Describe the sites' neighbours for the calls. The result is None without positions.

    Args:
        association: The tests, whose table includes the sites' annotations.
        matrix: The betas of the samples that were tested.
        engine: Computes the scores.
    """
    table = association.table
    if "position" not in table:
        return None
    genome_order = sort_sites_by_position(table, association)
    loci = table[["chromosome", "position"]].iloc[genome_order]
    gaps = np.diff(loci["position"].to_numpy(float), prepend=-np.inf)
    gaps[np.diff(pd.factorize(loci["chromosome"])[0], prepend=-1) != 0] = np.inf
    # The evidence on a pattern lies in the contrasts between the cell types.
    design = select_contrast_stratum(association.whitened_design)
    tested_basis = np.asarray(design.tested_basis, np.float32)

    def compute_error_correlations(sites: np.ndarray, lag_count: int) -> np.ndarray:
        matrix_rows = find_matrix_rows(matrix, table, genome_order)
        read_scores = load_scores(matrix, matrix_rows, sites, design, engine)

        def read_residual_scores(indices: np.ndarray) -> np.ndarray:
            """Remove the phenotype's effects, which would add to the correlations."""
            scores = np.array(read_scores(indices))
            by_sample = scores[:, : len(tested_basis)]
            by_sample -= by_sample @ tested_basis @ tested_basis.T
            return normalize_rows(scores)

        return compute_lag_correlations(sites, read_residual_scores, lag_count, matrix.shape[1])

    return SitePositions(genome_order, gaps, compute_error_correlations)


def sort_sites_by_position(table: pd.DataFrame, association: AssociationResult) -> np.ndarray:
    """Return the rows of `table` that have a test and a position, in genome order.

    Of replicate probes at one position, only the one with the smallest standard error is kept.
    """
    chromosomes = pd.factorize(table["chromosome"].astype("category"), sort=True)[0]
    positions = table["position"].to_numpy(float, na_value=np.nan)
    levels = list(map(str, association.hypothesis.phenotype.columns))
    standard_errors = table[get_effect_columns("se", BULK_TERM, levels)[0]].to_numpy()
    rows = np.flatnonzero((chromosomes >= 0) & np.isfinite(positions + table["p_bulk"].to_numpy()))
    rows = rows[np.lexsort((standard_errors[rows], positions[rows], chromosomes[rows]))]
    is_new_locus = np.ones(len(rows), bool)
    is_new_locus[1:] = (np.diff(positions[rows]) != 0) | (np.diff(chromosomes[rows]) != 0)
    return rows[is_new_locus]


def select_contrast_stratum(design: WhitenedDesign) -> WhitenedDesign:
    """Return the design whose scores are correlated as the contrasts between cell types are."""
    return design._replace(strata=design.strata._replace(weights=design.strata.weights[::-1]))


def load_scores(
    matrix: Matrix,
    matrix_rows: np.ndarray,
    required_sites: np.ndarray,
    design: WhitenedDesign,
    engine: Engine,
) -> ScoreReader:
    """Compute the null scores of some sites, and return their reader.

    The scores are computed in the matrix's order, which is sequential on disk, and are spooled for
    random access.

    Args:
        matrix: The betas of the samples that were tested.
        matrix_rows: The row of each site, in genome order. The reader takes indices into this.
        required_sites: A mask or indices of the sites that will be read.
        design: The design of the test.
        engine: Computes the scores.
    """
    sorted_rows = np.sort(matrix_rows[required_sites])
    sample_count = matrix.shape[1]
    blocks = engine.stream(
        compute_unit_scores_block,
        matrix,
        design,
        rows=sorted_rows,
        bytes_per_site=4 * 8 * sample_count,
        label="Correlating neighbours",
    )
    spool = MatrixSpool([(scores for _, scores in blocks)], len(sorted_rows) * sample_count)
    spool_rows = np.searchsorted(sorted_rows, matrix_rows)
    return lambda sites: spool.read(spool_rows[sites])


def compute_lag_correlations(
    sites: np.ndarray, read_scores: ScoreReader, lag_count: int, sample_count: int
) -> Float[np.ndarray, "sites lags"]:
    """Correlate the j-th of `sites` with the (j − lag)-th, in element [j, lag]. Lag 0 holds 0."""
    correlations = np.zeros((len(sites), lag_count), np.float32)
    chunk_size = max(_CHUNK_VALUE_COUNT // sample_count, lag_count)
    for chunk_start in range(0, len(sites), chunk_size):
        first = max(chunk_start - lag_count + 1, 0)
        u = read_scores(sites[first : chunk_start + chunk_size])
        for lag in range(1, min(lag_count, len(u))):
            correlations[first + lag : first + len(u), lag] = np.vecdot(u[lag:], u[:-lag])
    return correlations
