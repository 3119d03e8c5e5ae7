"""Reject related samples, which the tests would count as independent."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from jaxtca.confounders.clusters import ClusterSpec, find_clusters
from jaxtca.confounders.groupings import SampleClusters, SampleGrouping
from jaxtca.confounders.residuals import compute_standardized_residuals
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.messages import Message, Parameter, SampleIds, format_name_list

# The tolerated relative excess in a test statistic's variance. At p = 1e-5, it multiplies the
# number of false hits by 1.6.
_MAX_EXCESS_VARIANCE = 0.05
_MIN_Z_SCORE = 3.09  # one-sided p = 0.001
# Unrelated people have the same genotype at one variant with a probability of up to 0.8, and at
# this many with 2e-10, which is less than one match among all pairs of 10,000 people.
_MIN_INDEPENDENT_VARIANTS = 100
# The number of samples whose pairwise correlations estimate the number of independent variants.
_MAX_CORRELATED_SAMPLES = 200

_RELATEDNESS_ADVICE = Message(
    "Keep one sample of each person or family, by removing the others from the sample sheet or the "
    "fractions. To treat the samples as independent anyway, set ",
    Parameter("clusters", None),
    ".",
)


def validate_unrelated_samples(
    values: np.ndarray,
    dosages: np.ndarray,
    covariates: np.ndarray,
    sheet: pd.DataFrame,
    cluster_spec: ClusterSpec,
) -> None:
    """Check for repeated people, and for groups correlated in both methylation and genotypes.

    Samples on one chip are correlated only in methylation, which does not inflate these tests.

    Args:
        values: A random subsample of sites × samples.
        dosages: Variants from across the genome × samples.
        covariates: Samples × the columns that are adjusted for.
        sheet: The sample sheet, whose columns may identify people or families.
        cluster_spec: As for `find_clusters`. None skips the check.

    Raises:
        InputError: If two samples have the same genotypes, or a grouping inflates the variance of
            the test statistics by more than 5%.
    """
    if cluster_spec is None:
        return
    genotype_profiles = compute_standardized_residuals(dosages, covariates).compute_profiles()
    genotype_clusters = SampleClusters()
    if _can_identify_individuals(genotype_profiles):
        genotype_clusters = find_clusters(
            dosages, covariates, sheet[[]], "auto", Diagnostics(quiet=True)
        )
    if pairs := genotype_clusters.near_identical:
        pair_list = format_name_list([" = ".join(pair) for pair in pairs])
        raise InputError(
            f"{len(pairs):,} pairs of samples have the same genotypes, as repeated people and "
            "twins do",
            SampleIds([name for pair in pairs for name in pair], text=f": {pair_list}"),
            ". ",
            _RELATEDNESS_ADVICE,
        )
    methylation_clusters = find_clusters(
        values, covariates, sheet, cluster_spec, Diagnostics(quiet=True)
    )
    groupings = (*methylation_clusters.groupings, *genotype_clusters.groupings)
    if not groupings:
        return
    methylation_profiles = compute_standardized_residuals(values, covariates).compute_profiles()
    for grouping in groupings:
        terms = _compute_pair_terms(grouping, methylation_profiles, genotype_profiles)
        inflation = 2 * terms.sum() / len(sheet)
        is_significant = terms.sum() > _MIN_Z_SCORE * np.linalg.norm(terms)
        if inflation > _MAX_EXCESS_VARIANCE and is_significant:
            summary = grouping.build_summary()
            raise InputError(
                f"Samples of the same {grouping.name!r} ({summary['samples']:,} samples in "
                f"{summary['groups']:,} groups) are correlated in both genotypes and methylation, "
                "as repeated people and relatives are. That would inflate the variance of the test "
                f"statistics by {inflation:.0%}. ",
                _RELATEDNESS_ADVICE,
                " If the groups differ in ancestry, add the genotypes' principal components to ",
                Parameter("global_covariates"),
                ".",
            )


def _can_identify_individuals(genotype_profiles: np.ndarray) -> bool:
    """Return whether there are enough independent variants to distinguish unrelated people.

    In one short region, unrelated people can have identical genotypes. Over m independent variants,
    their correlations have the standard deviation 1 / √m.
    """
    profiles = genotype_profiles[:_MAX_CORRELATED_SAMPLES]
    correlations = (profiles @ profiles.T)[np.triu_indices(len(profiles), 1)]
    std = np.median(np.abs(correlations)) / ndtri(0.75)
    return bool(std**2 * _MIN_INDEPENDENT_VARIANTS <= 1)


def _compute_pair_terms(
    grouping: SampleGrouping, methylation_profiles: np.ndarray, genotype_profiles: np.ndarray
) -> np.ndarray:
    """Compute KᵢⱼCᵢⱼ, genotype times methylation correlation, for each pair within a group.

    The variance of a score Σ gᵢrᵢ is 1 + 2 Σ KᵢⱼCᵢⱼ / n times that for independent samples.
    """
    terms = []
    for members in np.split(np.argsort(grouping.codes), np.cumsum(grouping.sizes)[:-1]):
        genotypes = genotype_profiles[members]
        methylation = methylation_profiles[members]
        products = (genotypes @ genotypes.T) * (methylation @ methylation.T)
        terms.append(products[np.triu_indices(len(members), 1)])
    return np.concatenate(terms)
