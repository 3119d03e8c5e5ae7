"""The passes of `regress` over the sites."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxtca.engine import Engine, take_sites
from jaxtca.engine.source import BlockSource
from jaxtca.regression.block import RegressBlockResult, RegressInputs, regress_block
from jaxtca.regression.hypotheses import RegressHypotheses
from jaxtca.regression.phenotype import PhenotypeCorrelation
from jaxtca.regression.saddlepoint import PhenotypeDistribution, compute_saddlepoint_block
from jaxtca.tca.posterior import SampleDesignArrays, SiteParameters


@dataclass(frozen=True)
class RegressPassRunner:
    """The inputs that do not depend on the phenotype's values.

    Attributes:
        engine: Runs the block functions.
        matrix: The betas.
        rows: The indices of the tested sites in `matrix`.
        samples: The model's fractions and covariates.
        parameters: The model's parameters, for each of `rows`.
        hypotheses: The fits and tests.
        basis: Orthonormal columns that span the phenotype's covariates.
        factors: The trailing columns of `basis` that span the hidden factors.
        bounded: Whether the values are betas.
        needs_leverages: Whether the p-values are corrected for the phenotype's kurtosis.
    """

    engine: Engine
    matrix: BlockSource
    rows: np.ndarray
    samples: SampleDesignArrays
    parameters: SiteParameters
    hypotheses: RegressHypotheses
    basis: Float[np.ndarray, "n p"]
    factors: Float[np.ndarray, "n factors"]
    bounded: bool
    needs_leverages: bool

    def run_fits(
        self, y: np.ndarray, correlation: PhenotypeCorrelation, two_step: bool
    ) -> RegressBlockResult:
        """Fit and test the adjusted phenotype `y` at every site."""
        return self.engine.map(
            regress_block,
            self.matrix,
            self._build_inputs(y, correlation, two_step),
            self.parameters,
            rows=self.rows,
            bytes_per_site=self._estimate_site_bytes(),
            label="Regressing",
            variable_iterations=not two_step,
        )

    def run_saddlepoint(
        self, y: np.ndarray, distribution: PhenotypeDistribution, site_indices: np.ndarray
    ) -> Float[np.ndarray, "sites fits"]:
        """Compute each fit's saddlepoint statistic, at these indices into `rows`."""
        return self.engine.map(
            compute_saddlepoint_block,
            self.matrix,
            (self._build_inputs(y, PhenotypeCorrelation((), 1.0), True), distribution),
            take_sites(self.parameters, site_indices),
            rows=self.rows[site_indices],
            bytes_per_site=2 * self._estimate_site_bytes(),
            label="Correcting p-values",
            variable_iterations=True,
        )

    def _build_inputs(
        self, y: np.ndarray, correlation: PhenotypeCorrelation, two_step: bool
    ) -> RegressInputs:
        hypotheses = self.hypotheses
        tests = hypotheses.tests.values()
        return RegressInputs(
            samples=self.samples,
            phenotype=y / y.std(),
            basis=self.basis,
            factors=self.factors,
            correlations=correlation.components,
            effect_matrices=hypotheses.effect_matrices,
            alternative_indices=np.array([fits.alternative_index for fits in tests], np.int32),
            tested_masks=np.array([hypotheses.build_tested_mask(fits) for fits in tests]),
            reported_fit_count=1 + max(effect.fit_index for effect in hypotheses.effects.values()),
            min_sample_count=self.basis.shape[1] + hypotheses.required_df,
            bounded=self.bounded,
            two_step=two_step,
            needs_leverages=self.needs_leverages,
        )

    def _estimate_site_bytes(self) -> int:
        """Estimate the working memory of `regress_block` for one site, in float32."""
        sample_count, covariate_count = self.basis.shape
        cell_type_count = self.samples.fractions.shape[1]
        # With many covariates, `compute_gram` materialises a weighted copy of them for each site.
        arrays_per_sample = 2 * cell_type_count + (16 if covariate_count < 64 else covariate_count)
        return 4 * (sample_count * arrays_per_sample + covariate_count**2 * (cell_type_count + 6))
