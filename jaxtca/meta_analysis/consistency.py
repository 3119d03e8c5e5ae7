"""Detect from the cohorts' results a reversed coding or another scale, which no header shows."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.messages import Message, Parameter
from jaxtca.meta_analysis.harmonization import MAX_SD_RATIO
from jaxtca.study.summary import SummaryHeader

# For concordant or unrelated cohorts, the probability of opposite signs at 10 of 10 sites is at
# most 1 in 1,000.
_MIN_DISCORDANT_SITES = 10
_MIN_DISCORDANT_PROPORTION = 0.9


class SignComparison(NamedTuple):
    """The numbers of sites at which two sets of effects are both strong, and also opposite."""

    strong_count: int
    discordant_count: int


def compare_signs(z: np.ndarray, preceding_z: np.ndarray) -> SignComparison:
    """Compare a cohort's bulk z-scores with the pooled ones of the preceding cohorts."""
    # Under the null hypothesis, one site is expected to exceed this in both statistics.
    critical_chi2 = chdtri(1, len(z) ** -0.5)
    is_strong = (z**2 > critical_chi2) & (preceding_z**2 > critical_chi2)
    return SignComparison(int(is_strong.sum()), int((is_strong & (z * preceding_z < 0)).sum()))


def validate_directions(
    comparisons: Mapping[str, SignComparison],
    headers: Mapping[str, SummaryHeader],
    confirmed_cohorts: Collection[str],
    diagnostics: Diagnostics,
) -> None:
    """Report each cohort whose strong effects oppose those of the preceding cohorts.

    Codes such as 0 and 1 do not identify the groups, so only the signs of the effects can reveal a
    reversed coding.

    Raises:
        InputError: If such a cohort has no named levels, and is not among the `confirmed_cohorts`.
    """
    for name, (strong_count, discordant_count) in comparisons.items():
        if discordant_count < max(_MIN_DISCORDANT_SITES, _MIN_DISCORDANT_PROPORTION * strong_count):
            continue
        finding = (
            f"The effects of {name!r} are opposite to those of the preceding cohorts at "
            f"{discordant_count:,} of the {strong_count:,} sites where both are strong. If its "
            "phenotype coding is reversed, correct it with "
        )
        if headers[name].coding.reference is None and name not in confirmed_cohorts:
            reversal = Parameter("units", {name: -1})
            alternative = "" if headers[name].is_external else Message(" or ", Parameter("recode"))
            confirmation = Parameter("units", {name: 1})
            raise InputError(finding, reversal, alternative, ". If not, set ", confirmation, ".")
        diagnostics.record_warning(
            "cohort_effects_opposite",
            finding,
            Parameter("recode"),
            " or ",
            Parameter("units"),
            ".",
            item_count=discordant_count,
        )


def validate_external_scales(
    bulk_weights: Mapping[str, np.ndarray],
    headers: Mapping[str, SummaryHeader],
    confirmed_cohorts: Collection[str],
) -> None:
    """Compare each external table with the first cohort, in se √n at the sites that they share.

    That is the ratio of the standard deviations of methylation and of the phenotype. Percentages
    multiply it by 100, and M-values by at least 4 / ln 2.

    Raises:
        InputError: If it differs, and the table is not among the `confirmed_cohorts`.
    """
    first, *others = bulk_weights
    if headers[first].is_external and first in confirmed_cohorts:
        return
    for name in others:
        is_shared = (bulk_weights[first] > 0) & (bulk_weights[name] > 0)
        if not headers[name].is_external or name in confirmed_cohorts or not is_shared.any():
            continue
        variance_ratio = np.median(bulk_weights[first][is_shared] / bulk_weights[name][is_shared])
        ratio = np.sqrt(variance_ratio * headers[name].sample_count / headers[first].sample_count)
        if not 1 / MAX_SD_RATIO <= ratio <= MAX_SD_RATIO:
            raise InputError(
                f"The effects of {name!r} may be on another scale: for the same number of samples, "
                f"its standard errors are {ratio:.3g} times those of {first!r}. Effects on "
                "M-values cannot be pooled with effects on betas. Otherwise, state its effect for "
                "a pooled effect of 1, such as 100 for percentages, or 1 if the scales agree: ",
                Parameter("units", {name: 1}),
                ".",
            )
