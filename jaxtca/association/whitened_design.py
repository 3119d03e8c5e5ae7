"""The arrays that all sites share in the test of one phenotype."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxtca.linalg import Leaf

# A basis is padded with zero columns to a multiple of this, so that similar designs share a
# compiled program and matrix products fill a CPU's vector registers.
_COLUMN_ALIGNMENT = 8


class RandomIntercept(NamedTuple):
    """The random intercept of one grouping, as used to whiten all sites.

    Attributes:
        codes: Each sample's group.
        sizes: The number of samples in each group.
        variance_ratio: λ, the intercept's variance divided by the residual variance.
    """

    codes: Int[Leaf, " n"]
    sizes: Float[Leaf, " groups"]
    variance_ratio: Float[Leaf, ""]


class VarianceShrinkageWeights(NamedTuple):
    """The weights, from 0 to 1, of site-specific variances relative to those of the average site.

    Attributes:
        fractions: For a variance that depends on the cell-type fractions.
        groups: For a variance that depends on the phenotype.
        effects: For the covariance of the effects, which depends on both.
    """

    fractions: Float[Leaf, ""]
    groups: Float[Leaf, ""]
    effects: Float[Leaf, ""]


class BiasPrior(NamedTuple):
    """The prior of a robust estimate's bias; see `location_bias`.

    Attributes:
        scale_variance: The mean squared bias, for a skew of 1, from differences in variance.
        mixture_weights: The weight of each variance that other differences in shape may add.
    """

    scale_variance: Float[Leaf, ""]
    mixture_weights: Float[Leaf, " components"]


class ErrorStrata(NamedTuple):
    """How a site's between-cluster variances determine the variances of its scores.

    The quadratic forms are 1 and, for each grouping, the proportion of Σψ² between its groups.

    Attributes:
        weights: Their product with the forms is a score's variance relative to that for
            independent samples. Row 0 is for the bulk score, and row 1 for the contrasts.
        df: The degrees of freedom of those two variances.
        eigenvectors: Combinations of the tested columns whose scores are uncorrelated at every
            site, such as the between-cluster and the within-cluster combinations.
        eigenvector_weights: The equivalent of `weights` for each eigenvector.
    """

    weights: Float[Leaf, "2 forms"]
    df: Float[Leaf, " 2"]
    eigenvectors: Float[Leaf, "m m"]
    eigenvector_weights: Float[Leaf, "m forms"]


class PhenotypeTerms(NamedTuple):
    """The fields of a `WhitenedDesign` that change when the phenotype is permuted."""

    unwhitened_bulk_column: Float[Leaf, " n"]
    tested_basis: Float[Leaf, "n m"]
    full_leverage_factor: Float[Leaf, " n"]
    effect_transform: Float[Leaf, "m m"]
    bulk_transform: Float[Leaf, "d d"]
    conditional_directions: Float[Leaf, "k d m"]
    leverage_gram: Float[Leaf, "m m"]
    strata: ErrorStrata
    log_variance_uncertainty: Float[Leaf, " m+2"]


class WhitenedDesign(NamedTuple):
    """The design for whitened values, for which the average site has independent, equal errors.

    The phenotype has d columns and is tested in k cell types, which gives m = k d effects.
    Whitening subtracts part of each group's mean, and then multiplies by `sample_weights`.

    Attributes:
        intercepts: The random intercepts, one for each grouping.
        sample_weights: The reciprocal of each sample's relative sd.
        unwhitened_basis: An orthonormal basis of the nuisance columns before whitening. It has no
            columns if there are no `intercepts`.
        unwhitened_bulk_column: The first column of `tested_basis` before whitening.
        nuisance_basis: Orthonormal columns, the fractions first, followed by zero padding.
        tested_basis: Z, orthonormal and orthogonal to `nuisance_basis`. The first d columns span
            the bulk effect, and the others are contrasts between the cell types.
        rank: The number of non-zero columns in the two bases.
        null_leverage_factor: √(1 − leverage) without the tested columns.
        full_leverage_factor: √(1 − leverage) with the tested columns.
        missing_weights: The weight of a missing sample in `compute_observed_information`.
        fraction_basis: U, an orthonormal basis of the weighted tested fractions. Its first column
            is proportional to their sum.
        marginal_directions: Each tested fraction, by row, as a unit vector in `fraction_basis`.
        effect_transform: Maps coordinates on Z to the effects, ordered by cell type.
        bulk_transform: Maps the first d coordinates to the bulk effect.
        conditional_directions: For each cell type, an orthonormal basis of its rows of
            `effect_transform`.
        leverage_gram: Zᵀ diag(leverage) Z.
        group_indicators: Indicators of the phenotype's groups; all 1 for a numeric phenotype.
        shrinkage_weights: The weights of site-specific variances.
        bias_prior: The prior of the bias that unequal variances give a robust estimate.
        strata: The variances of the scores under clustering.
        log_variance_uncertainty: The term 2 / df that is added because a site's variances are
            estimated: for the bulk score, for each effect, and for the contrasts.
        exact_missing: Whether the covariates have too much leverage for `missing_weights`, as with
            a column for each pair of samples.
        level_indicators: If `exact_missing`, indicators of the categorical covariate with the most
            levels. A level without observed values returns its degree of freedom.
        fraction_count: The number of fractions in `nuisance_basis`.
        bounded: Whether the values are betas.
        allow_missing: Whether the program handles missing values; see `check_sites`.
    """

    intercepts: tuple[RandomIntercept, ...]
    sample_weights: Float[Leaf, " n"]
    unwhitened_basis: Float[Leaf, "n nuisance"]
    unwhitened_bulk_column: Float[Leaf, " n"]
    nuisance_basis: Float[Leaf, "n p"]
    tested_basis: Float[Leaf, "n m"]
    rank: Float[Leaf, ""]
    null_leverage_factor: Float[Leaf, " n"]
    full_leverage_factor: Float[Leaf, " n"]
    missing_weights: Float[Leaf, " n"]
    fraction_basis: Float[Leaf, "n k"]
    marginal_directions: Float[Leaf, "k k"]
    effect_transform: Float[Leaf, "m m"]
    bulk_transform: Float[Leaf, "d d"]
    conditional_directions: Float[Leaf, "k d m"]
    leverage_gram: Float[Leaf, "m m"]
    group_indicators: Float[Leaf, "n groups"]
    shrinkage_weights: VarianceShrinkageWeights
    bias_prior: BiasPrior
    strata: ErrorStrata
    log_variance_uncertainty: Float[Leaf, " m+2"]
    exact_missing: bool
    level_indicators: Float[Leaf, "n levels"]
    fraction_count: int
    bounded: bool
    allow_missing: bool = True

    @property
    def basis(self) -> Float[Leaf, "n columns"]:
        """The columns of the full model: `nuisance_basis`, zero padding, then `tested_basis`."""
        xp = self.tested_basis.__array_namespace__()
        padding = build_padding_columns(self.tested_basis)
        return xp.concat([self.nuisance_basis, padding, self.tested_basis], axis=1)

    def replace_phenotype(self, terms: PhenotypeTerms) -> "WhitenedDesign":
        """Return the design for the permuted phenotype that `terms` were built from."""
        return self._replace(**terms._asdict())


class PermutedDesigns(NamedTuple):
    """The designs for a batch of permutations of one phenotype.

    Attributes:
        design: The design of the observed phenotype.
        stacked_terms: The permutations' terms, stacked on a new first axis.
    """

    design: WhitenedDesign
    stacked_terms: PhenotypeTerms


def stack_permuted_designs(
    design: WhitenedDesign, terms: Sequence[PhenotypeTerms]
) -> PermutedDesigns:
    """Combine `design` with the `terms` of each permutation in a batch."""
    return PermutedDesigns(design, jax.tree.map(lambda *arrays: np.stack(arrays), *terms))


def build_padding_columns(columns: Float[Leaf, "n c"]) -> Float[Leaf, "n padding"]:
    """Build the zero columns that pad `columns` to a multiple of `_COLUMN_ALIGNMENT`."""
    row_count, column_count = columns.shape
    shape = row_count, -column_count % _COLUMN_ALIGNMENT
    return columns.__array_namespace__().zeros(shape, dtype=columns.dtype)
