"""The decision on a latent factor that correlates with the phenotype: a confounder, or its effect.

The betas alone cannot decide, because a batch and an effect that varies between people are the same
model. Three other kinds of evidence can:

- A batch cannot follow the phenotype among samples that were processed together.
- Processing changes a large proportion of the sites, and divides the samples into discrete groups.
- A recorded variable can explain the factor, and with it the factor's relation to the phenotype.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import starmap
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import chdtri, fdtrc

from jaxtca.confounders.groupings import build_membership_matrix
from jaxtca.confounders.latent_factors import CorrelatedFactor, LatentFactors
from jaxtca.confounders.sample_records import SampleRecord
from jaxtca.linalg.dense import compute_orthonormal_basis, project_out

type FactorDecision = Literal["confounder", "effect", "undecided"]
type DecisionReason = Literal[
    "explained_by_record",
    "discrete_groups",
    "follows_within_batches",
    "few_sites",
    "no_evidence",
    "weak_correlation",
]

# A likelihood ratio of 20 is strong evidence on the scale of Kass and Raftery (1995).
_STRONG_LOG_LIKELIHOOD_RATIO = float(np.log(20))
# The probability that any unrelated record appears to explain part of a factor, and that equal
# variances appear unequal.
_RECORD_ALPHA = 1e-3
# Batch effects are widespread over the features of an array (Leek et al. 2010), and few exposures
# change more than 5% of the sites. The limit adds four standard errors for 2,000 sites.
_MAX_SPARSE_SITE_PROPORTION = 0.07
# The best split in two explains 2 / π of the variance of normal scores, and 3 / 4 of uniform ones.
_MIN_DISCRETE_R_SQUARED = 0.8
# Handling before the chip follows the phenotype within chips, as an effect does. It seldom follows
# it closely, since the phenotype would then have dictated the handling, so the dense factors that
# pass as effects must together exceed this R², a correlation of 0.35. The value is a judgement:
# age in blood reaches 0.4 to 0.55.
_MAX_WEAK_R_SQUARED = 1 / 8
# A group crosses the phenotype if it has this proportion of the samples, and of the phenotype's
# variance. That excludes a few outliers, and responders, who are all cases.
_MIN_CROSSING_PROPORTION = 0.1
_ROUNDING_TOLERANCE = 1e-8


class StratifiedFit(NamedTuple):
    """The regression of a factor on the phenotype, within the strata of one record.

    Attributes:
        record: The strata.
        slope_ratio: The slope within strata over the slope in all samples: about 1 for an effect
            of the phenotype, and 0 for a batch that is constant within strata. NaN if the phenotype
            does not vary within them.
        standard_error: The standard error of `slope_ratio`.
        partial_r_squared: The adjusted proportion of the factor's variance, given the phenotype and
            the covariates, that the record explains.
        p_value: The F test of `partial_r_squared`.
        information: The proportion of the phenotype's variation that lies within the strata.
    """

    record: SampleRecord
    slope_ratio: float
    standard_error: float
    partial_r_squared: float
    p_value: float
    information: float

    @property
    def log_likelihood_ratio(self) -> float:
        """The evidence for a `slope_ratio` of 1 against 0. It is 0 without an estimate."""
        return float(np.nan_to_num((self.slope_ratio - 0.5) / self.standard_error**2))


class FactorEvidence(NamedTuple):
    """The decision on one factor.

    Attributes:
        decision: Only an "effect" is not adjusted for.
        reason: The evidence that determined `decision`.
        batch_fit: The fit within the most informative record of batches, if there is any.
        explaining_fit: The fit within the record that explains the factor, if one does.
        correlation: The size of the factor's partial correlation with the phenotype.
        has_unequal_variances: Whether the factor's variance follows the phenotype too.
        phenotype_fit: The part of the factor that the phenotype predicts.
    """

    decision: FactorDecision
    reason: DecisionReason
    batch_fit: StratifiedFit | None
    explaining_fit: StratifiedFit | None
    correlation: float
    has_unequal_variances: bool
    phenotype_fit: Float[np.ndarray, " n"]

    def compute_slope_correction(self) -> Float[np.ndarray, " n"]:
        """Compute the term to add to a confounder whose slope on the phenotype is underestimated.

        That happens with few samples. Within the strata that explain the confounder, its slope is
        then negative instead of zero. The correction is shrunk by the estimate's variance.
        """
        fit = self.explaining_fit
        if fit is None or not fit.slope_ratio < -fit.standard_error:
            return np.zeros_like(self.phenotype_fit)
        return (fit.standard_error**2 / fit.slope_ratio - fit.slope_ratio) * self.phenotype_fit


def decide_factors(
    factors: LatentFactors,
    phenotype: Float[np.ndarray, "n d"],
    nuisance_basis: Float[np.ndarray, "n p"],
    records: Sequence[SampleRecord],
) -> list[FactorEvidence]:
    """Decide whether each of `factors.correlated` is a confounder or an effect of the phenotype.

    Args:
        factors: The factors, not whitened.
        phenotype: The phenotype's columns.
        nuisance_basis: An orthonormal basis of the fractions and covariates.
        records: The strata to compare the samples within.
    """
    pairs = [
        (
            factor,
            _decide_alone(
                factors.values[:, factor.column], factor, phenotype, nuisance_basis, records
            ),
        )
        for factor in factors.correlated
    ]
    following = [
        evidence
        for factor, evidence in pairs
        if factor.is_significant and evidence.decision == "effect" and _is_dense(factor)
    ]
    # A response that differs between cases has a larger variance among them, unlike handling.
    strongest = pairs[0][1]
    is_variable_response = strongest.has_unequal_variances and any(
        evidence is strongest for evidence in following
    )
    r_squared = sum(evidence.correlation**2 for evidence in following)
    has_dense_effect = is_variable_response or r_squared > _MAX_WEAK_R_SQUARED

    def revise(factor: CorrelatedFactor, evidence: FactorEvidence) -> FactorEvidence:
        if evidence.decision == "confounder":
            return evidence
        batch_fit = evidence.batch_fit
        if has_dense_effect and batch_fit and batch_fit.log_likelihood_ratio > 0:
            # An effect seldom forms exactly one factor, so weaker evidence suffices for the rest.
            return evidence._replace(decision="effect", reason="follows_within_batches")
        if factor.is_significant and not _is_dense(factor):
            is_shown = evidence.decision == "effect"
            return (
                evidence if is_shown else evidence._replace(decision="effect", reason="few_sites")
            )
        is_weak = not factor.is_significant or evidence.decision == "effect"
        reason: DecisionReason = "weak_correlation" if is_weak else "no_evidence"
        return evidence._replace(decision="undecided", reason=reason)

    return list(starmap(revise, pairs))


def _decide_alone(
    scores: Float[np.ndarray, " n"],
    correlated: CorrelatedFactor,
    phenotype: Float[np.ndarray, "n d"],
    nuisance_basis: Float[np.ndarray, "n p"],
    records: Sequence[SampleRecord],
) -> FactorEvidence:
    """Collect the evidence on one factor, and decide by its records and its modes."""
    factor = project_out(scores, nuisance_basis)
    phenotype_fit = project_out(correlated.phenotype_fit, nuisance_basis)
    phenotype_fit = phenotype_fit * (phenotype_fit @ factor) / (phenotype_fit @ phenotype_fit)
    fits = [fit_within_strata(factor, phenotype_fit, nuisance_basis, record) for record in records]
    # The finest batches are the strictest test, but may hold too little variation of the phenotype.
    batch_fit = max(
        (fit for fit in fits if fit.record.is_batch),
        key=lambda fit: (_follows_phenotype(fit), fit.record.codes.max()),
        default=None,
    )
    correlation = float(np.linalg.norm(phenotype_fit) / np.linalg.norm(factor))
    # A close relation at few sites is typical of an exposure. A clinical column or a pair of modes
    # that explains it is then more likely a better measure of that exposure than a confounder.
    is_like_exposure = not _is_dense(correlated) and correlation**2 > _MAX_WEAK_R_SQUARED
    related_fits = [
        fit
        for fit in fits
        if fit.p_value < _RECORD_ALPHA / len(fits)
        and (fit.record.is_technical or not is_like_exposure)
    ]
    explaining_fit = max(
        filter(_explains_factor, related_fits),
        key=lambda fit: fit.partial_r_squared,
        default=None,
    )
    # Glejser's test, which is less sensitive to heavy tails than one on the squares.
    variance_correlation = np.corrcoef(np.abs(factor - phenotype_fit), phenotype_fit)[0, 1]
    evidence = partial(
        FactorEvidence,
        batch_fit=batch_fit,
        explaining_fit=explaining_fit,
        correlation=correlation,
        phenotype_fit=phenotype_fit,
        has_unequal_variances=len(factor) * variance_correlation**2 > chdtri(1, _RECORD_ALPHA),
    )
    if explaining_fit:
        return evidence("confounder", "explained_by_record")
    if not is_like_exposure and _has_crossing_modes(
        factor, phenotype_fit, phenotype, nuisance_basis
    ):
        return evidence("confounder", "discrete_groups")
    if batch_fit and _follows_phenotype(batch_fit):
        return evidence("effect", "follows_within_batches")
    return evidence("undecided", "no_evidence")


def fit_within_strata(
    factor: Float[np.ndarray, " n"],
    phenotype_fit: Float[np.ndarray, " n"],
    nuisance_basis: Float[np.ndarray, "n p"],
    record: SampleRecord,
) -> StratifiedFit:
    """Regress `factor` on `phenotype_fit`, `nuisance_basis` and the strata of `record`.

    Both vectors must be orthogonal to `nuisance_basis`, and their slope without strata must be 1.
    """
    sizes = np.bincount(record.codes)
    columns = np.column_stack([factor, phenotype_fit, nuisance_basis])
    columns -= (build_membership_matrix(record.codes) @ columns / sizes[:, None])[record.codes]
    covariates = columns[:, 2:]
    is_varying = np.square(covariates).sum(axis=0) > _ROUNDING_TOLERANCE
    basis = covariates[:, is_varying]
    if basis.size:
        basis = compute_orthonormal_basis(basis)
    response, regressor = project_out(columns[:, :2], basis).T

    information = regressor @ regressor
    has_slope = information > _ROUNDING_TOLERANCE * (phenotype_fit @ phenotype_fit)
    slope = response @ regressor / information if has_slope else 0.0
    df = len(factor) - len(sizes) - basis.shape[1] - has_slope
    unstratified_df = len(factor) - nuisance_basis.shape[1] - 1
    if df < 1:
        return StratifiedFit(record, np.nan, np.nan, 0.0, 1.0, 0.0)
    unstratified_sum = np.square(factor - phenotype_fit).sum()
    residual_sum = np.square(response - slope * regressor).sum() + _ROUNDING_TOLERANCE
    variance = residual_sum / df
    added_df = unstratified_df - df
    f_statistic = max(unstratified_sum - residual_sum, 0) / max(added_df, 1) / variance
    return StratifiedFit(
        record,
        slope_ratio=slope if has_slope else np.nan,
        standard_error=np.sqrt(variance / information) if has_slope else np.nan,
        partial_r_squared=max(1 - variance * unstratified_df / unstratified_sum, 0),
        p_value=fdtrc(added_df, df, f_statistic) if added_df > 0 else 1.0,
        information=information / (phenotype_fit @ phenotype_fit),
    )


def _is_dense(factor: CorrelatedFactor) -> bool:
    return factor.site_proportion > _MAX_SPARSE_SITE_PROPORTION


def _follows_phenotype(fit: StratifiedFit) -> bool:
    return fit.log_likelihood_ratio > _STRONG_LOG_LIKELIHOOD_RATIO


def _explains_factor(fit: StratifiedFit) -> bool:
    """Test whether a record that is related to the factor accounts for the factor's slope.

    A technical record also does if it cannot show the opposite, and either explains most of the
    factor or determines the phenotype, as chips or rows that each hold one group do. That does not
    apply to other records, because the severity of a disease explains its effect just as well.
    """
    if not fit.record.is_technical and fit.information < _MIN_CROSSING_PROPORTION:
        return False
    if fit.log_likelihood_ratio < -_STRONG_LOG_LIKELIHOOD_RATIO:
        return True
    is_dominant = fit.partial_r_squared > 0.5 or math.isnan(fit.slope_ratio)
    return fit.record.is_technical and is_dominant and not _follows_phenotype(fit)


def _has_crossing_modes(
    factor: np.ndarray, phenotype_fit: np.ndarray, phenotype: np.ndarray, nuisance_basis: np.ndarray
) -> bool:
    """Test whether the factor has two separate modes, within each of which the phenotype varies."""
    sample_count = len(factor)
    ordered = np.sort(factor - factor.mean())
    lower_counts = np.arange(1, sample_count)
    between_sums = np.cumsum(ordered)[:-1] ** 2 / (lower_counts * (sample_count - lower_counts))
    is_upper = factor - factor.mean() > ordered[between_sums.argmax()]
    for is_member in (is_upper, ~is_upper):
        if is_member.mean() < _MIN_CROSSING_PROPORTION:
            return False
        variance_ratio = phenotype[is_member].var(axis=0) / phenotype.var(axis=0)
        if variance_ratio.min() < _MIN_CROSSING_PROPORTION:
            return False
    modes = SampleRecord("modes", is_upper.astype(int), is_technical=False, is_batch=False)
    fit = fit_within_strata(factor, phenotype_fit, nuisance_basis, modes)
    return fit.partial_r_squared >= _MIN_DISCRETE_R_SQUARED
