"""The nested fits that each test of `regress` compares, and the effects that it reports."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
import pandas as pd

from jaxtca.data.lookup import resolve_cell_types
from jaxtca.errors import InputError
from jaxtca.messages import Parameter, format_name_list

# Not a `type` statement, because `get_args` does not unwrap one.
RegressTest = Literal["joint", "marginal", "marginal_conditional", "single_effect", "custom"]
type CellTypeNames = str | Sequence[str] | None

_JOINT_SUFFIX = "_joint"
# The degrees of freedom that must remain after the covariates and the effects.
_MIN_RESIDUAL_DF = 2


class EffectIndex(NamedTuple):
    """The fit that estimates an effect, and the effect's column in that fit."""

    fit_index: int
    column_index: int


class NestedFits(NamedTuple):
    """The indices of a test's two fits. A null of None is the fit without any effect."""

    alternative_index: int
    null_index: int | None = None


class RegressHypotheses(NamedTuple):
    """The fits, effects and tests of one call of `regress`.

    Attributes:
        effect_matrices: Fits × cell types × effects, with a 1 where a cell type has an effect. A
            null fit has the columns of its alternative, with zeros in the tested ones.
        effects: The reported effects, by the suffix of their columns in the table.
        tests: The tests, by the suffix of their columns in the table.
    """

    effect_matrices: np.ndarray
    effects: dict[str, EffectIndex]
    tests: dict[str, NestedFits]

    @property
    def required_df(self) -> int:
        """The degrees of freedom that must remain after the covariates."""
        return self.effect_matrices.shape[2] + _MIN_RESIDUAL_DF

    @property
    def tested_effect_count(self) -> int:
        """The number of effects that a test sets to zero, which is the same for all tests."""
        return int(self.build_tested_mask(next(iter(self.tests.values()))).sum())

    def subtract_null_fits(self, gains: np.ndarray) -> np.ndarray:
        """Convert sites × fits of gains over no effect to sites × tests of gains over the null."""
        differences = [
            gains[:, alternative] - (0 if null is None else gains[:, null])
            for alternative, null in self.tests.values()
        ]
        return np.stack(differences, axis=1, dtype=float)

    def build_tested_mask(self, test: NestedFits) -> np.ndarray:
        """Return a 1 for each effect of the alternative fit that the null fit lacks."""
        has_effect = self.effect_matrices.max(axis=1)
        in_null = 0 if test.null_index is None else has_effect[test.null_index]
        return has_effect[test.alternative_index] - in_null


def build_hypotheses(
    test: str, cell_types: pd.Index, null: CellTypeNames, alternative: CellTypeNames
) -> RegressHypotheses:
    """Validate the options of `regress`, and build the fits and tests that they specify."""
    if test not in get_args(RegressTest):
        choices = format_name_list(get_args(RegressTest))
        raise InputError(Parameter("test"), f" must be one of {choices}, not {test!r}.")
    if test == "custom":
        return _build_custom_hypotheses(cell_types, null, alternative)
    if null is not None or alternative is not None:
        raise InputError(
            Parameter("null"),
            " and ",
            Parameter("alternative"),
            " apply only to ",
            Parameter("test", "custom"),
            ".",
        )

    identity = np.eye(len(cell_types))
    suffixes = dict(enumerate(f"_{name}" for name in cell_types))
    joint_test = {_JOINT_SUFFIX: NestedFits(0)}
    if test == "single_effect":
        return RegressHypotheses(
            np.ones((1, len(cell_types), 1)), {"": EffectIndex(0, 0)}, joint_test
        )
    if test == "marginal":
        effects = {suffix: EffectIndex(h, 0) for h, suffix in suffixes.items()}
        tests = {suffix: NestedFits(h) for h, suffix in suffixes.items()}
        return RegressHypotheses(identity[:, :, None], effects, tests)
    effects = {suffix: EffectIndex(0, h) for h, suffix in suffixes.items()}
    if test == "joint":
        return RegressHypotheses(identity[None], effects, joint_test)
    leave_one_out = [identity - np.diag(row) for row in identity]
    tests = {suffix: NestedFits(0, 1 + h) for h, suffix in suffixes.items()}
    return RegressHypotheses(np.array([identity, *leave_one_out]), effects, tests)


def _build_custom_hypotheses(
    cell_types: pd.Index, null: CellTypeNames, alternative: CellTypeNames
) -> RegressHypotheses:
    if alternative is None:
        raise InputError(
            Parameter("test", "custom"), " requires cell types in ", Parameter("alternative"), "."
        )
    in_alternative = cell_types.isin(resolve_cell_types(alternative, cell_types))
    null_names = [] if null is None or not len(null) else resolve_cell_types(null, cell_types)
    in_null = cell_types.isin(null_names)
    if (in_null & ~in_alternative).any() or in_null.sum() == in_alternative.sum():
        raise InputError(
            Parameter("null"),
            f" ({format_name_list(cell_types[in_null], 20)}) must be a proper subset of ",
            Parameter("alternative"),
            f" ({format_name_list(cell_types[in_alternative], 20)}).",
        )
    effects = {f"_{name}": EffectIndex(0, j) for j, name in enumerate(cell_types[in_alternative])}
    alternative_matrix = np.eye(len(cell_types))[:, in_alternative]
    if not in_null.any():
        return RegressHypotheses(alternative_matrix[None], effects, {_JOINT_SUFFIX: NestedFits(0)})
    effect_matrices = np.array([alternative_matrix, alternative_matrix * in_null[:, None]])
    return RegressHypotheses(effect_matrices, effects, {_JOINT_SUFFIX: NestedFits(0, 1)})
