"""Parse a phenotype, and estimate everything that its test shares between sites."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.association.adjustment import NuisanceEstimates, NuisanceEstimator
from jaxtca.association.hypothesis import (
    AssociationHypothesis,
    build_hypothesis,
    build_interaction_hypothesis,
)
from jaxtca.confounders.clusters import ClusterSpec, find_clusters
from jaxtca.confounders.groupings import SampleClusters
from jaxtca.confounders.hidden_factors import FactorSelection, HiddenFactors
from jaxtca.confounders.latent_factors import LatentFactorCount
from jaxtca.data.aliases import MissingCodes, PhenotypeLike
from jaxtca.data.dataset import MethylationDataset
from jaxtca.data.phenotype import Phenotype, read_phenotype
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.resources import limit_blas_threads


class ParsedPhenotype(NamedTuple):
    """A phenotype as numeric columns.

    Attributes:
        outcome: The tested columns. For an interaction, they are the products of its parts'.
        parts: The phenotype itself, or the two variables of an interaction.
    """

    outcome: Phenotype
    parts: list[Phenotype]

    @property
    def variables(self) -> list[str]:
        """The columns of the sample sheet that the phenotype is computed from."""
        return [part.variable for part in self.parts if part.variable]


@dataclass(frozen=True)
class PreparedTest:
    """The design and nuisance parameters of one phenotype's test.

    Attributes:
        outcome: The parsed phenotype.
        hypothesis: Its columns and the design, for the samples that have it.
        sample_mask: Which of the dataset's samples those are.
        clusters: The groupings of dependent samples.
        hidden_factors: The latent factors, and the decisions on them.
        nuisance_estimates: The estimates for the requested effects. If those are in only some
            cell types, no combination of them is the bulk effect, so a second entry is for that.
        alternative_estimates: The estimates for the direct and the total effect, where those
            adjust for other factors than the first of `nuisance_estimates`.
        diagnostics: The diagnostics that concern this phenotype.
    """

    outcome: Phenotype
    hypothesis: AssociationHypothesis
    sample_mask: np.ndarray
    clusters: SampleClusters
    hidden_factors: HiddenFactors
    nuisance_estimates: list[NuisanceEstimates]
    alternative_estimates: dict[FactorSelection, NuisanceEstimates]
    diagnostics: Diagnostics


def parse_phenotype(
    phenotype: PhenotypeLike,
    sheet: pd.DataFrame,
    diagnostics: Diagnostics,
    *,
    reference: str | None = None,
    missing_codes: MissingCodes = None,
) -> ParsedPhenotype:
    """Parse a phenotype, or an interaction "a:b", in which `reference` is a level of a."""
    variables = [phenotype]
    if isinstance(phenotype, str):
        column_keys = sheet.columns.astype(str).str.strip().str.casefold()
        # A column's own name may contain a colon, also inside "C(...)".
        if not column_keys.isin([phenotype.casefold(), phenotype.casefold()[2:-1]]).any():
            variables = [name.strip() for name in phenotype.split(":")]
    if len(variables) > 2:
        raise InputError(
            f"An interaction is of two variables, but {phenotype!r} has {len(variables)}."
        )
    parts = [
        read_phenotype(variable, sheet, diagnostics, reference=level, missing_codes=missing_codes)
        for variable, level in zip(variables, (reference, None), strict=False)
    ]
    if len(parts) == 1:
        return ParsedPhenotype(parts[0], parts)
    first, second = parts
    if first.variable == second.variable:
        raise InputError(f"An interaction is of two variables, but {phenotype!r} has one twice.")
    left, right = first.columns.align(second.columns, join="inner", axis=0)
    products = pd.DataFrame({f"{i}:{j}": left[i] * right[j] for i in left for j in right})
    is_present = sheet.index.isin(products.index)
    outcome = Phenotype(f"{first.name}:{second.name}", None, products, None, is_present)
    return ParsedPhenotype(outcome, parts)


def assign_reference_levels(
    phenotypes: Sequence[PhenotypeLike],
    reference: str | None,
    sheet: pd.DataFrame,
    missing_codes: MissingCodes = None,
) -> list[str | None]:
    """Return `reference` for each phenotype that has that level, and None for the others.

    If none has it, all get it, so that parsing them raises the error.
    """
    if reference is None or len(phenotypes) == 1:
        return [reference] * len(phenotypes)

    def has_reference_level(phenotype: PhenotypeLike) -> bool:
        quiet = Diagnostics(quiet=True)
        first = parse_phenotype(phenotype, sheet, quiet, missing_codes=missing_codes).parts[0]
        return first.reference is not None and str(reference) in (first.reference, *first.columns)

    matches = list(map(has_reference_level, phenotypes))
    return [reference if is_match or not any(matches) else None for is_match in matches]


def prepare_test(
    phenotype: PhenotypeLike,
    reference_level: str | None,
    diagnostics: Diagnostics,
    *,
    dataset: MethylationDataset,
    sheet: pd.DataFrame,
    site_subsample: np.ndarray,
    cell_types: list[str],
    clusters: ClusterSpec,
    hidden_factors: LatentFactorCount,
    saved_factors: pd.DataFrame | None,
    missing_codes: MissingCodes,
) -> PreparedTest:
    """Build the design for one phenotype, and estimate its nuisance parameters.

    Args:
        phenotype: As for `associate`.
        reference_level: The level that the others are compared with.
        diagnostics: Receives this phenotype's diagnostics, and becomes part of the result.
        dataset: The samples with their design.
        sheet: The sample sheet of the whole cohort, which may have more samples than `dataset`.
        site_subsample: Random sites × the dataset's samples. The sample clusters, sample weights,
            latent factors and null distributions are estimated from it.
        cell_types: The cell types in which effects are tested: none for a global effect.
        clusters: As for `associate`.
        hidden_factors: As for `associate`.
        saved_factors: As in `AssociationOptions`.
        missing_codes: As for `associate`.

    Raises:
        InputError: If the samples cannot identify the phenotype's effects.
    """
    parsed = parse_phenotype(
        phenotype, sheet, diagnostics, reference=reference_level, missing_codes=missing_codes
    )
    outcome = parsed.outcome
    sample_mask = dataset.samples.isin(outcome.columns.index)
    design = dataset.design.select_samples(sample_mask)
    if len(parsed.parts) == 1:
        hypothesis = build_hypothesis(design, sheet, outcome, cell_types, diagnostics)
    else:
        hypothesis = build_interaction_hypothesis(
            design, outcome, parsed.parts, cell_types, diagnostics
        )

    values = site_subsample[:, sample_mask]
    tested_columns = hypothesis.build_tested_columns(hypothesis.phenotype.to_numpy())
    tested_sheet = sheet.loc[dataset.samples[sample_mask]]
    tested_sheet = tested_sheet.drop(columns=parsed.variables, errors="ignore")
    sample_clusters = find_clusters(
        values,
        np.hstack([hypothesis.covariate_design.build_matrix(), tested_columns]),
        sheet.loc[tested_sheet.index],
        clusters,
        diagnostics,
        exclude=parsed.variables,
    )
    with limit_blas_threads():
        estimator = NuisanceEstimator(values, hypothesis, sample_clusters, dataset.bounded)
        if saved_factors is None:
            factors = estimator.find_hidden_factors(hidden_factors, tested_sheet)
        else:
            factors = HiddenFactors.from_adjusted(
                saved_factors.reindex(tested_sheet.index).fillna(0)
            )
        estimates = [estimator.estimate_parameters(factors.select_factors(), saved_factors is None)]
        alternatives = {
            selection: estimator.estimate_parameters(factors.select_factors(selection))
            for selection in factors.list_alternatives()
        }
        if 0 < len(cell_types) < design.fractions.shape[1]:
            bulk_hypothesis = replace(hypothesis, cell_types=[])
            estimator = NuisanceEstimator(values, bulk_hypothesis, sample_clusters, dataset.bounded)
            bulk_factors = estimator.find_hidden_factors(hidden_factors, tested_sheet)
            estimates.append(estimator.estimate_parameters(bulk_factors.select_factors()))
    return PreparedTest(
        outcome=outcome,
        hypothesis=hypothesis,
        sample_mask=sample_mask,
        clusters=sample_clusters,
        hidden_factors=factors,
        nuisance_estimates=estimates,
        alternative_estimates=alternatives,
        diagnostics=diagnostics,
    )
