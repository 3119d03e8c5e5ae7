"""The state of a refit: the fractions and the sites' parameters, which are updated alternately."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.data.covariate_basis import standardize_columns
from jaxtca.data.design import Design
from jaxtca.engine import Engine
from jaxtca.fractions.refactor_block import RefactorInputs, normalize_residuals
from jaxtca.io.matrix import ArrayMatrix
from jaxtca.linalg.dense import orthonormalize_design
from jaxtca.optimize import loop
from jaxtca.tca.posterior import SampleDesignArrays, SiteParameters
from jaxtca.tca.refit_initialization import estimate_expansion_matrix, initialize_refit
from jaxtca.tca.refit_steps import (
    FRACTION_SOLVER,
    SiteUpdateInputs,
    compute_fraction_loss,
    has_converged,
    project_onto_simplex,
    restrict_to_simplex,
    update_site_parameters,
)

# The maximum proportion of the residual degrees of freedom that latent factors may use.
_MAX_FACTOR_DF_PROPORTION = 0.25


class RefitProgress(NamedTuple):
    """The value of the objective, and by sample whether its fractions are optimal."""

    objective: float
    converged: np.ndarray


class RefitOptimizer:
    """Block coordinate descent on the penalised likelihood of the sites in `matrix`.

    `covariate_basis` is an orthonormal basis of the intercept and the covariates of `design`.

    Attributes:
        fractions: The current estimate, as samples × cell types.
        prior_mean, prior_precision: The normal penalty on each sample's fractions.
        parameters: The current estimates for the sites.
    """

    def __init__(
        self,
        engine: Engine,
        matrix: ArrayMatrix,
        design: Design,
        covariate_basis: np.ndarray,
        tau: float | None,
        bounded: bool,
    ) -> None:
        self.engine = engine
        self.matrix = matrix
        input_fractions = design.fractions.to_numpy()
        n, k = input_fractions.shape
        self.bytes_per_site = 4 * n * (6 + 2 * k)

        inputs = RefactorInputs(covariate_basis, np.zeros(()), None)
        z = engine.call(normalize_residuals, matrix.values, inputs).z
        max_factor_count = int(_MAX_FACTOR_DF_PROPORTION * (n - design.build_matrix().shape[1]))
        initial = initialize_refit(z, input_fractions, covariate_basis, max_factor_count)
        expansion = np.eye(k)
        if bounded and initial.is_fully_identified:
            expansion = estimate_expansion_matrix(
                matrix.values, z, initial.fractions, covariate_basis
            )
        inverse_expansion = np.linalg.pinv(expansion)
        self.prior_mean = input_fractions @ expansion
        self.prior_precision = inverse_expansion @ initial.prior_precision @ inverse_expansion.T
        expanded = initial.fractions @ expansion
        self.fractions = engine.call(project_onto_simplex, expanded.T).T.astype(float)
        global_covariates = pd.DataFrame(np.hstack([design.global_, initial.factors]))
        self.design = replace(design, global_=global_covariates)
        self.cell_covariates = standardize_columns(design.cell)
        self.global_covariates = standardize_columns(global_covariates)

        site_count = len(matrix.values)
        site_std = np.nanstd(matrix.values, axis=1, keepdims=True)
        self.parameters = SiteParameters(
            mu=np.tile(np.nanmean(matrix.values, axis=1, keepdims=True), k),
            sigma=np.tile(site_std, k),
            gamma=np.zeros((site_count, self.cell_covariates.shape[1], k)),
            delta=np.zeros((site_count, global_covariates.shape[1])),
            common_sigma=np.zeros((site_count, k)),
        )
        self.tau = float(site_std.min())
        # τ needs a positive lower bound, or the fractions could fit a few sites exactly.
        low_residual_std = float(np.quantile(self.update_sites(), 0.1))
        self.tau = max(float(tau or 0), low_residual_std / 2)
        self.update_sites()

    def update_sites(self) -> np.ndarray:
        """Update the sites' parameters, and return their residual standard deviations."""
        design = replace(self.design, fractions=pd.DataFrame(self.fractions))
        q, to_free_coefficients = orthonormalize_design(design.build_matrix())
        # A γ that `limit_to` excludes is fixed at zero.
        is_free = np.r_[
            np.ones(self.fractions.shape[1], bool),
            design.acts_in.to_numpy(bool).ravel(),
            np.ones(self.global_covariates.shape[1], bool),
        ]
        to_coefficients = np.eye(len(is_free))[:, is_free] @ to_free_coefficients
        update = self.engine.map(
            update_site_parameters,
            self.matrix,
            SiteUpdateInputs(self._build_sample_arrays(self.fractions), q, to_coefficients),
            self.parameters,
            bytes_per_site=self.bytes_per_site,
            label="Refitting",
        )
        self.parameters = update.parameters
        return update.residual_std

    def update_fractions(self, max_steps: int) -> RefitProgress:
        """Update the fractions by at most `max_steps` scoring steps."""
        state = loop.init_state(FRACTION_SOLVER, self.fractions.T)
        # A step is accepted only at the next evaluation, so there is one more of those.
        state = loop.minimize_on_host(
            FRACTION_SOLVER, self._evaluate_loss, state, max_steps + 1, self.engine.call
        )
        best = state.optimizer_state
        self.fractions = best.parameters.T.astype(float)
        return RefitProgress(float(best.value.sum(dtype=float)), has_converged(best))

    def _build_sample_arrays(self, fractions: np.ndarray) -> SampleDesignArrays:
        return SampleDesignArrays(
            fractions, self.cell_covariates, self.global_covariates, np.asarray(self.tau)
        )

    def _evaluate_loss(self, state: loop.SolverState) -> loop.LossEvaluation:
        """Add ½ (w − prior_mean)ᵀ prior_precision (w − prior_mean) to each sample's loss."""
        fractions = state.parameters.T.astype(float)
        loss = self.engine.sum(
            compute_fraction_loss,
            self.matrix,
            self._build_sample_arrays(fractions),
            self.parameters,
            bytes_per_site=self.bytes_per_site,
            label="Refitting",
        )
        deviation = fractions - self.prior_mean
        penalty_gradient = deviation @ self.prior_precision
        penalized_loss = loop.LossEvaluation(
            value=loss.value + (penalty_gradient * deviation).sum(1) / 2,
            gradient=loss.gradient + penalty_gradient.T,
            curvature=loss.curvature + self.prior_precision[:, :, None],
        )
        return restrict_to_simplex(penalized_loss, fractions.T)
