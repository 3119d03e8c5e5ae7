"""The hypothesis that `associate` tests: the phenotype's columns, and the nuisance columns."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import fdtrc

from jaxtca.data.covariate_basis import find_independent_columns, standardize_columns
from jaxtca.data.design import Design
from jaxtca.data.phenotype import Phenotype
from jaxtca.data.phenotype_recoding import find_phenotype_variable
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.linalg.dense import orthonormalize_columns
from jaxtca.messages import Message, Parameter, format_name_list

_MAX_EFFECT_COUNT = 256
# The level of the F test of whether the covariates predict the phenotype.
_CONFOUNDING_ALPHA = 0.01
_FEWER_EFFECTS_ADVICE = Message(
    "Merge cell types or levels, test fewer types with ",
    Parameter("cell_types"),
    ", or set ",
    Parameter("scope", "global"),
    ".",
)


@dataclass(frozen=True)
class AssociationHypothesis:
    """A phenotype and the design that it is tested in, for the same samples.

    Attributes:
        covariate_design: The fractions and the covariates other than the phenotype, of full rank.
        phenotype: Samples × the phenotype's design columns.
        cell_types: The cell types in which it may have an effect; empty for a global effect.
    """

    covariate_design: Design
    phenotype: pd.DataFrame
    cell_types: list[str]

    @cached_property
    def tested_fractions(self) -> pd.DataFrame:
        """The fractions of `cell_types`, or an unnamed column of 1 for a global effect."""
        fractions = self.covariate_design.fractions
        if not self.cell_types:
            return pd.DataFrame({"": 1.0}, fractions.index)
        return fractions[self.cell_types]

    def build_tested_columns(self, values: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n m"]:
        """Multiply each tested fraction by each centred column of `values`, ordered by fraction."""
        products = self.tested_fractions.to_numpy()[:, :, None] * (values - values.mean(0))[:, None]
        return products.reshape(len(values), -1)

    def build_group_indicators(self) -> Float[np.ndarray, "n d+1"]:
        """Build the indicators of the phenotype's groups, or columns of 1 if it has none."""
        y = self.phenotype.to_numpy()
        group_count = y.shape[1] + 1
        levels, codes = np.unique(y, axis=0, return_inverse=True)
        if len(levels) > group_count:
            return np.ones((len(y), group_count))
        return np.eye(group_count)[codes.ravel()]

    def build_nuisance_columns(self) -> Float[np.ndarray, "n p"]:
        """Build the design matrix, adding a confounded phenotype's prediction in each cell type.

        Suppose that the phenotype correlates with age, and that age acts in one cell type but is
        given as a global covariate. Its effect would then be attributed to the phenotype. Adjusting
        each type for the phenotype's prediction from the covariates (its propensity score; Robins,
        Mark and Newey 1992) prevents that.
        """
        matrix = self.covariate_design.build_matrix()
        y = orthonormalize_columns(standardize_columns(self.phenotype))
        n, d = y.shape
        basis = self.covariate_design.build_basis()
        rank = basis.vectors.shape[1]
        residuals = basis.compute_residuals(y)
        residual_sum = np.square(residuals).sum()  # the total sum of squares is d
        explained_df = d * (rank - 1)
        residual_df = d * (n - rank)
        f_statistic = (d - residual_sum) * residual_df / (residual_sum * max(explained_df, 1))
        if not fdtrc(explained_df, residual_df, f_statistic) < _CONFOUNDING_ALPHA:
            return matrix
        extended = np.hstack([matrix, self.build_tested_columns(y - residuals)])
        extended = extended[:, find_independent_columns(extended)]
        full = np.hstack([extended, self.build_tested_columns(y)])
        # Half of the residual degrees of freedom must remain, and every effect must be identified.
        has_enough_df = 2 * full.shape[1] <= n + matrix.shape[1]
        return extended if has_enough_df and find_independent_columns(full).all() else matrix


def build_hypothesis(
    design: Design,
    sheet: pd.DataFrame,
    phenotype: Phenotype,
    cell_types: list[str],
    diagnostics: Diagnostics,
) -> AssociationHypothesis:
    """Build the hypothesis of effects in `cell_types`, or of a global effect if that is empty.

    Columns of `design` that are made from the phenotype's variable are dropped.

    Raises:
        InputError: If the samples do not identify the effects.
    """
    name = phenotype.name
    variable = find_phenotype_variable(phenotype, design, sheet)
    cell_columns, global_columns = design.find_variable_columns(variable or "")
    dropped = [*cell_columns, *global_columns]
    if interactions := [column for column in dropped if len(set(design.variables[column])) > 1]:
        diagnostics.record_warning(
            "phenotype_interactions_dropped",
            f"The test of {name!r} excludes its interactions {format_name_list(interactions)}.",
            item_count=len(interactions),
        )
    if dropped and variable != name:
        diagnostics.record_warning(
            "phenotype_replaces_covariate",
            f"The phenotype has the same values as the covariate {variable!r}, and replaces it.",
        )
    covariate_design = design.drop_covariates(cell=cell_columns, global_=global_columns)
    return _build_validated_hypothesis(covariate_design, phenotype, cell_types, diagnostics)


def build_interaction_hypothesis(
    design: Design,
    interaction: Phenotype,
    parts: list[Phenotype],
    cell_types: list[str],
    diagnostics: Diagnostics,
) -> AssociationHypothesis:
    """Build the hypothesis for the `interaction` of two `parts`, adjusted for their main effects.

    The main effects are by cell type, or global if `cell_types` is empty.

    Raises:
        InputError: If the samples do not identify the effects.
    """
    sample_ids = design.fractions.index
    # The main effects replace all columns that are made from these two variables only.
    variables = {str(part.variable) for part in parts}
    replaced = [column for column, used in design.variables.items() if set(used) <= variables]
    design = design.drop_covariates(
        cell=design.cell.columns.intersection(replaced),
        global_=design.global_.columns.intersection(replaced),
    )
    main_effects = pd.concat(
        [part.columns.loc[sample_ids].add_prefix(f"{part.name}=") for part in parts], axis=1
    )
    if cell_types:
        in_all_types = pd.DataFrame(True, main_effects.columns, design.acts_in.columns)
        acts_in = pd.concat([design.acts_in, in_all_types]) if len(design.acts_in) else in_all_types
        design = replace(design, cell=design.cell.join(main_effects), acts_in=acts_in)
    else:
        design = replace(design, global_=design.global_.join(main_effects))
    return _build_validated_hypothesis(design, interaction, cell_types, diagnostics)


def _build_validated_hypothesis(
    design: Design, phenotype: Phenotype, cell_types: list[str], diagnostics: Diagnostics
) -> AssociationHypothesis:
    name = phenotype.name
    y = phenotype.columns.loc[design.fractions.index]
    y = y.loc[:, y.max() > y.min()]
    if y.empty:
        raise InputError(f"The phenotype {name!r} does not vary among {len(y)} samples.")
    hypothesis = AssociationHypothesis(design.reduce_to_full_rank(diagnostics), y, cell_types)
    nuisance_columns = hypothesis.covariate_design.build_matrix()
    _validate_size(hypothesis, nuisance_columns.shape[1], name)
    _validate_identifiability(hypothesis, nuisance_columns, name)
    return hypothesis


def _validate_size(hypothesis: AssociationHypothesis, nuisance_count: int, name: str) -> None:
    sample_count, type_count = hypothesis.covariate_design.fractions.shape
    effect_count = hypothesis.tested_fractions.shape[1] * hypothesis.phenotype.shape[1]
    if effect_count > _MAX_EFFECT_COUNT:
        raise InputError(
            f"{name!r} has {effect_count:,} effects; the limit is {_MAX_EFFECT_COUNT}. ",
            _FEWER_EFFECTS_ADVICE,
        )
    min_sample_count = nuisance_count + effect_count + type_count + 1
    if sample_count < min_sample_count:
        raise InputError(
            f"Too few samples: {type_count} cell types + {nuisance_count - type_count} "
            f"coefficients of covariates + {effect_count} effects of {name!r} + {type_count + 1} "
            f"variances need {min_sample_count} samples, but there are {sample_count}. ",
            _FEWER_EFFECTS_ADVICE,
        )


def _validate_identifiability(
    hypothesis: AssociationHypothesis, nuisance_columns: np.ndarray, name: str
) -> None:
    design = hypothesis.covariate_design
    y = hypothesis.phenotype
    standardized = standardize_columns(y)
    if not find_independent_columns(standardized).all():
        raise InputError(
            f"No sample has the reference level of {name!r}. Choose another with ",
            Parameter("reference"),
            ".",
        )
    if collinear := design.build_basis(interactions=True).find_collinear_columns(y):
        first_type, *other_types = design.fractions.columns
        if "intercept" not in collinear and set(other_types) <= set(collinear):
            collinear.append(first_type)  # the basis has an intercept instead of this fraction
        raise InputError(
            f"The phenotype {name!r} is aliased with {format_name_list(collinear[::-1], 12)}: it "
            "is a linear combination of them, so its effect is not identifiable. If they are "
            "people, families or chips, fit the model without them and name them in ",
            Parameter("clusters"),
            " instead.",
        )

    full = np.hstack([nuisance_columns, hypothesis.build_tested_columns(standardized)])
    is_identified = find_independent_columns(full)[nuisance_columns.shape[1] :]
    if not is_identified.all():
        tested_types = hypothesis.tested_fractions.columns
        aliased_types = tested_types[~is_identified.reshape(len(tested_types), -1).all(axis=1)]
        min_group_size = min((column != column.mode()[0]).sum() for _, column in y.items())
        raise InputError(
            f"The effect of {name!r} in {format_name_list(aliased_types)} is aliased with the "
            f"other columns. Each of its groups needs at least {len(tested_types)} samples that "
            f"together contain every cell type; the smallest has {min_group_size}. ",
            _FEWER_EFFECTS_ADVICE,
        )
