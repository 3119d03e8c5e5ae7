"""Estimation of a test's nuisance parameters from a subsample of sites.

They are estimated in this order: the random intercepts of the sample clusters, the sample weights,
the latent factors, the heterogeneity of variances between sites, and the null distributions.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxtca.association.heteroscedasticity import (
    VarianceHeterogeneity,
    compute_log_variance_uncertainty,
    estimate_variance_heterogeneity,
)
from jaxtca.association.hypothesis import AssociationHypothesis
from jaxtca.association.location_bias import NO_BIAS_PRIOR, estimate_bias_prior
from jaxtca.association.permutation_null import NullDistributions, estimate_null_distributions
from jaxtca.association.random_intercepts import (
    compute_error_strata,
    select_random_intercepts,
    unwhiten_columns,
    whiten_columns,
)
from jaxtca.association.tested_basis import build_tested_basis
from jaxtca.association.whitened_design import (
    BiasPrior,
    PhenotypeTerms,
    RandomIntercept,
    WhitenedDesign,
    build_padding_columns,
)
from jaxtca.confounders.groupings import SampleClusters
from jaxtca.confounders.hidden_factors import HiddenFactors, decide_hidden_factors
from jaxtca.confounders.latent_factors import LatentFactorCount, estimate_protected_factors
from jaxtca.confounders.sample_weights import estimate_sample_weights
from jaxtca.confounders.site_subsample import (
    EffectAdjustedSubsample,
    SiteSubsample,
    compute_leverage_factor,
    fit_subsample,
    prepare_subsample,
    remove_significant_effects,
)
from jaxtca.errors import InputError
from jaxtca.linalg.dense import orthonormalize_columns, project_out

# Up to this mean leverage of the covariates, which is five samples per column, missing values
# interact so little through them that the approximation in `information.py` holds.
_MAX_APPROXIMATED_LEVERAGE = 0.2


@dataclass(frozen=True)
class NuisanceAdjustment:
    """The whitening transformation and the nuisance columns, and the bases derived from them.

    A permutation of the phenotype leaves all fields unchanged. The bases are cached, and
    `dataclasses.replace` returns an instance with an empty cache.

    Attributes:
        hypothesis: The observed phenotype and its design.
        nuisance_columns: The columns to adjust for, before whitening: the fractions first, and
            the latent factors last.
        sample_weights: The reciprocal of each sample's relative sd.
        intercepts: The random intercepts, one for each grouping.
    """

    hypothesis: AssociationHypothesis
    nuisance_columns: Float[np.ndarray, "n p"]
    sample_weights: Float[np.ndarray, " n"]
    intercepts: tuple[RandomIntercept, ...] = ()

    def apply_whitening(self, columns: np.ndarray) -> np.ndarray:
        """Decorrelate `columns` within clusters, and weight the samples."""
        return self.sample_weights[:, None] * whiten_columns(columns, self.intercepts)

    def invert_whitening(self, columns: np.ndarray) -> np.ndarray:
        """Apply the inverse of `apply_whitening`."""
        return unwhiten_columns(columns / self.sample_weights[:, None], self.intercepts)

    @cached_property
    def nuisance_basis(self) -> Float[np.ndarray, "n p"]:
        """An orthonormal basis of the whitened nuisance columns."""
        return orthonormalize_columns(self.apply_whitening(self.nuisance_columns))

    @cached_property
    def fraction_basis(self) -> Float[np.ndarray, "n k"]:
        """U, an orthonormal basis of the weighted tested fractions that starts with their sum."""
        fractions = self.hypothesis.tested_fractions.to_numpy()
        columns = np.column_stack([fractions.sum(axis=1), fractions[:, 1:]])
        return orthonormalize_columns(self.sample_weights[:, None] * columns)

    @cached_property
    def tested_basis(self) -> Float[np.ndarray, "n m"]:
        """Z for the observed phenotype."""
        return self.compute_tested_basis(self.hypothesis.phenotype.to_numpy())

    @property
    def full_basis(self) -> Float[np.ndarray, "n p+m"]:
        """The columns of `nuisance_basis`, then those of `tested_basis`."""
        return np.hstack([self.nuisance_basis, self.tested_basis])

    def compute_tested_basis(self, phenotype: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n m"]:
        """Compute Z for the observed `phenotype` or a permutation of it."""
        y = _orthonormalize_centered(phenotype)
        fractions = self.fraction_basis / self.sample_weights[:, None]
        products = self.apply_whitening((fractions[:, :, None] * y[:, None]).reshape(len(y), -1))
        return build_tested_basis(project_out(products, self.nuisance_basis), y.shape[1])


class NuisanceEstimates(NamedTuple):
    """Everything that is estimated for one hypothesis before the sites are tested.

    Attributes:
        adjustment: The whitening transformation and the nuisance columns.
        variance_heterogeneity: How much the sites differ in their variances.
        factors: Samples × the latent factors that are adjusted for, each with sd 1.
        whitened_design: The input of the block functions.
        null_distributions: The distributions of the score statistics without an effect.
    """

    adjustment: NuisanceAdjustment
    variance_heterogeneity: VarianceHeterogeneity
    factors: pd.DataFrame
    whitened_design: WhitenedDesign
    null_distributions: NullDistributions

    def build_permuted_terms(self, phenotype: Float[np.ndarray, "n d"]) -> PhenotypeTerms:
        """Build the fields of `whitened_design` that differ for a permuted `phenotype`."""
        tested_basis = self.adjustment.compute_tested_basis(phenotype)
        return _build_phenotype_terms(
            self.adjustment, self.variance_heterogeneity, phenotype, tested_basis
        )


class NuisanceEstimator:
    """Estimates the parameters that all sites share in the test of one hypothesis.

    The constructor runs the steps that do not depend on which latent factors are adjusted for.

    Args:
        values: A random subsample of sites, NaN where missing.
        hypothesis: The phenotype and its design, for the samples of `values`.
        clusters: The groupings that get a random intercept.
        bounded: Whether `values` are betas.

    Raises:
        InputError: If no site is usable.
    """

    def __init__(
        self,
        values: Float[np.ndarray, "sites n"],
        hypothesis: AssociationHypothesis,
        clusters: SampleClusters,
        bounded: bool,
    ) -> None:
        n, d = hypothesis.phenotype.shape
        adjustment = NuisanceAdjustment(hypothesis, hypothesis.build_nuisance_columns(), np.ones(n))
        subsample = prepare_subsample(values, adjustment.nuisance_basis)
        if not len(subsample.values):
            raise InputError("No site can be tested: all are constant, or have too few values.")

        if clusters:
            basis = adjustment.full_basis
            scores = fit_subsample(subsample, basis).compute_psi()
            m = adjustment.tested_basis.shape[1]
            intercepts = select_random_intercepts(clusters, scores, basis, m, d)
            adjustment = replace(adjustment, intercepts=intercepts)
            whitened = adjustment.apply_whitening(subsample.values.T).T
            subsample = subsample._replace(values=whitened.astype(np.float32, order="C"))

        self._bounded = bounded
        self._without_effects: EffectAdjustedSubsample = remove_significant_effects(
            subsample, adjustment.nuisance_basis, adjustment.tested_basis
        )
        # The weights come before the factors, or each noisy sample would be detected as a factor.
        self._adjustment, self._weighted = _add_sample_weights(
            adjustment, self._without_effects.subsample
        )

    def find_hidden_factors(
        self, factor_count: LatentFactorCount, sheet: pd.DataFrame
    ) -> HiddenFactors:
        """Estimate the latent factors, and decide on them with the records of `sheet`.

        Raises:
            InputError: If `factor_count` is too large.
        """
        adjustment = self._adjustment
        phenotype = adjustment.hypothesis.phenotype.to_numpy()
        latent_factors = estimate_protected_factors(
            self._without_effects.apply_weights(adjustment.sample_weights),
            adjustment.nuisance_basis,
            adjustment.tested_basis,
            phenotype.shape[1],
            factor_count,
        )
        return decide_hidden_factors(
            latent_factors.transform_samples(adjustment.invert_whitening),
            phenotype,
            adjustment.nuisance_columns,
            sheet,
            adjust_all=factor_count != "auto",
        )

    def estimate_parameters(
        self, factors: pd.DataFrame, correct_bias: bool = True
    ) -> NuisanceEstimates:
        """Estimate the remaining parameters for a test that adjusts for `factors`.

        Without `correct_bias`, the effects are those of the robust fit; see `location_bias`.

        Raises:
            InputError: If the design leaves no degrees of freedom between the clusters.
        """
        adjustment, weighted = self._adjustment, self._weighted
        phenotype = adjustment.hypothesis.phenotype.to_numpy()
        n, d = phenotype.shape
        if factors.size:
            columns = np.hstack([adjustment.nuisance_columns, factors])
            adjustment = replace(adjustment, nuisance_columns=columns, sample_weights=np.ones(n))
            adjustment, weighted = _add_sample_weights(adjustment, self._without_effects.subsample)

        null_fit = fit_subsample(weighted, adjustment.nuisance_basis)
        full_fit = fit_subsample(weighted, adjustment.full_basis)
        heterogeneity = estimate_variance_heterogeneity(
            null_fit, full_fit, adjustment.fraction_basis, adjustment.tested_basis, d
        )
        bias_prior = NO_BIAS_PRIOR
        if correct_bias:
            group_weight = heterogeneity.shrinkage_weights.groups
            bias_prior = estimate_bias_prior(full_fit, adjustment.tested_basis[:, :d], group_weight)
        design = _build_whitened_design(adjustment, heterogeneity, bias_prior, self._bounded)
        id_order = np.argsort(adjustment.hypothesis.phenotype.index.to_numpy(str))
        null_distributions = estimate_null_distributions(
            null_fit, design, _orthonormalize_centered(phenotype), id_order
        )
        return NuisanceEstimates(adjustment, heterogeneity, factors, design, null_distributions)


def _add_sample_weights(
    unweighted: NuisanceAdjustment, subsample: SiteSubsample
) -> tuple[NuisanceAdjustment, SiteSubsample]:
    """Estimate the sample weights, and apply them to both arguments."""
    weights = estimate_sample_weights(subsample, unweighted.nuisance_basis, unweighted.tested_basis)
    return replace(unweighted, sample_weights=weights), subsample.apply_weights(weights)


def _build_phenotype_terms(
    adjustment: NuisanceAdjustment,
    heterogeneity: VarianceHeterogeneity,
    phenotype: Float[np.ndarray, "n d"],
    tested_basis: Float[np.ndarray, "n m"],
) -> PhenotypeTerms:
    """Build the terms for `phenotype`, with effects per sd of each of its columns."""
    m = tested_basis.shape[1]
    d = phenotype.shape[1]
    # Z is orthogonal to the nuisance columns, so ZᵀX maps effects to coordinates.
    tested_columns = adjustment.hypothesis.build_tested_columns(phenotype / phenotype.std(axis=0))
    to_coordinates = tested_basis.T @ adjustment.apply_whitening(tested_columns)
    effect_transform = np.linalg.inv(to_coordinates)
    basis = np.hstack([adjustment.nuisance_basis, tested_basis])
    leverage_factor = compute_leverage_factor(basis)
    return PhenotypeTerms(
        unwhitened_bulk_column=adjustment.invert_whitening(tested_basis[:, :1])[:, 0],
        tested_basis=tested_basis,
        full_leverage_factor=leverage_factor,
        effect_transform=effect_transform,
        bulk_transform=np.linalg.inv(to_coordinates[:d].reshape(d, -1, d).sum(axis=1)),
        conditional_directions=orthonormalize_columns(effect_transform.reshape(-1, d, m).mT).mT,
        leverage_gram=(tested_basis.T * (1 - leverage_factor**2)) @ tested_basis,
        strata=compute_error_strata(adjustment.intercepts, adjustment.sample_weights, basis, m, d),
        log_variance_uncertainty=compute_log_variance_uncertainty(
            heterogeneity, tested_basis, effect_transform, leverage_factor, d
        ),
    )


def _build_whitened_design(
    adjustment: NuisanceAdjustment,
    heterogeneity: VarianceHeterogeneity,
    bias_prior: BiasPrior,
    bounded: bool,
) -> WhitenedDesign:
    hypothesis = adjustment.hypothesis
    terms = _build_phenotype_terms(
        adjustment, heterogeneity, hypothesis.phenotype.to_numpy(), adjustment.tested_basis
    )
    nuisance_basis = adjustment.nuisance_basis
    n, p = nuisance_basis.shape
    padding = build_padding_columns(nuisance_basis)
    unwhitened_basis = np.zeros((n, 0))
    if adjustment.intercepts:
        unwhitened_basis = np.hstack([orthonormalize_columns(adjustment.nuisance_columns), padding])

    fractions = adjustment.sample_weights[:, None] * hypothesis.tested_fractions.to_numpy()
    directions = fractions.T @ adjustment.fraction_basis
    fraction_count = hypothesis.covariate_design.fractions.shape[1]
    one_minus_leverage = compute_leverage_factor(nuisance_basis[:, fraction_count:]) ** 2
    exact_missing = bool(1 - one_minus_leverage.mean() > _MAX_APPROXIMATED_LEVERAGE)
    return WhitenedDesign(
        intercepts=adjustment.intercepts,
        sample_weights=adjustment.sample_weights,
        unwhitened_basis=unwhitened_basis,
        nuisance_basis=np.hstack([nuisance_basis, padding]),
        rank=np.asarray(float(p + terms.tested_basis.shape[1])),
        null_leverage_factor=compute_leverage_factor(nuisance_basis),
        missing_weights=1 - 1 / one_minus_leverage,
        fraction_basis=adjustment.fraction_basis,
        marginal_directions=directions / np.linalg.norm(directions, axis=1, keepdims=True),
        group_indicators=hypothesis.build_group_indicators(),
        shrinkage_weights=heterogeneity.shrinkage_weights,
        bias_prior=bias_prior,
        exact_missing=exact_missing,
        level_indicators=_build_level_indicators(hypothesis) if exact_missing else np.ones((n, 1)),
        fraction_count=fraction_count,
        bounded=bounded,
        **terms._asdict(),
    )


def _build_level_indicators(hypothesis: AssociationHypothesis) -> Float[np.ndarray, "n levels"]:
    """Build indicators of the largest categorical covariate, or a column of 1 if there is none."""
    covariates = hypothesis.covariate_design.find_categorical_covariates()
    if not covariates:
        return np.ones((len(hypothesis.phenotype), 1))
    codes = np.unique(covariates[0].codes, return_inverse=True)[1]
    return np.eye(codes.max() + 1)[codes]


def _orthonormalize_centered(columns: np.ndarray) -> np.ndarray:
    return orthonormalize_columns(columns - columns.mean(axis=0))
