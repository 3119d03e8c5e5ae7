"""Run the block functions of the calls over some of a study's sites."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, PyTree

from jaxtca.association.effects import CellTypeEffects
from jaxtca.cell_type_calls.candidate_patterns import CandidatePatterns
from jaxtca.cell_type_calls.neighbor_model import (
    NeighborChain,
    NeighborWindows,
    PooledEvidence,
    pool_neighbor_evidence,
)
from jaxtca.cell_type_calls.site_posterior import (
    PatternShapes,
    SitePosterior,
    compute_posterior_from_odds,
    compute_posterior_from_probabilities,
)
from jaxtca.engine import Engine

# In sites × patterns. Full compiler optimisation takes 0.5 s longer, and saves 6 ns on each.
_FULL_OPTIMIZATION_THRESHOLD = 1 << 26
# Hits are few, so a larger block would be mostly padding.
_MAX_HITS_PER_BLOCK = 256


class PatternPasses:
    """The passes over the `effects` for one list of `candidates`. Rows index the `effects`."""

    def __init__(
        self, effects: CellTypeEffects, candidates: CandidatePatterns, engine: Engine
    ) -> None:
        self.effects = effects
        self.candidates = candidates
        # The work is small, so it is never sent to a Dask cluster.
        self._engine = replace(engine, client=None, device=None) if engine.client else engine
        self._shapes = PatternShapes(candidates.shape, candidates.direction)

    def compute_log_bayes_factors(
        self, rows: np.ndarray, estimates: np.ndarray | None = None
    ) -> Float[np.ndarray, "rows patterns"]:
        """Compute each pattern's log Bayes factor, for the rows' own or for other `estimates`."""
        estimates = self.effects.estimate[rows] if estimates is None else estimates
        by_site = estimates, np.zeros((len(rows), len(self._shapes.shape) + 1), np.float32)
        _, log_factors = self._map_hits(
            compute_posterior_from_probabilities, rows, self._shapes, by_site
        )
        return np.nan_to_num(log_factors.astype(float))

    def average_patterns(
        self, rows: np.ndarray, probabilities: Float[np.ndarray, "rows patterns"]
    ) -> SitePosterior:
        """Compute the posterior of the effects from the patterns' posterior `probabilities`."""
        by_site = self.effects.estimate[rows], probabilities
        return self._map_hits(compute_posterior_from_probabilities, rows, self._shapes, by_site)[0]

    def apply_prior(
        self, rows: np.ndarray, log_odds: Float[np.ndarray, " patterns"]
    ) -> SitePosterior:
        """Compute the posterior of the effects from the patterns' prior `log_odds`."""
        return self._map(
            compute_posterior_from_odds,
            rows,
            (self._shapes, log_odds),
            self.effects.estimate[rows],
            full_optimization=len(rows) * len(log_odds) > _FULL_OPTIMIZATION_THRESHOLD,
        )

    def pool_neighbors(
        self, rows: np.ndarray, chain: NeighborChain, windows: NeighborWindows
    ) -> PooledEvidence:
        """Compute the evidence of each row's window."""
        window_size = windows.estimates.shape[1]
        return self._map_hits(pool_neighbor_evidence, rows, chain, windows, window_size)

    def _map_hits(
        self,
        function: Callable[..., PyTree],
        rows: np.ndarray,
        shared: PyTree,
        by_site: PyTree,
        window_size: int = 1,
    ) -> Any:
        return self._map(
            function, rows, shared, by_site, window_size, max_site_count=_MAX_HITS_PER_BLOCK
        )

    def _map(
        self,
        function: Callable[..., PyTree],
        rows: np.ndarray,
        shared: PyTree,
        by_site: PyTree,
        window_size: int = 1,
        **options: Any,
    ) -> Any:
        _, type_count, column_count = self.effects.estimate.shape
        value_count = column_count**2 * (len(self._shapes.shape) + type_count**2)
        return self._engine.map(
            function,
            _CovarianceSource(self.effects.packed_covariance),
            shared,
            by_site,
            rows=rows,
            bytes_per_site=24 * window_size * value_count,
            label="Naming cell types",
            **options,
        )


@dataclass
class _CovarianceSource:
    """The packed covariances, as a `BlockSource` for the engine."""

    packed_covariance: np.ndarray
    portable: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.packed_covariance.shape[0], self.packed_covariance.shape[1]

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.packed_covariance[rows]

    def fingerprint(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.packed_covariance).data).hexdigest()
