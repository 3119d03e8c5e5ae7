"""The design matrix that all sites share, and the validation of its rank."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.data.covariate_basis import (
    MIN_REPORTED_WEIGHT,
    ZERO_NORM_TOLERANCE,
    CovariateBasis,
    build_covariate_basis,
    find_independent_columns,
    standardize_columns,
)
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.messages import Message, Parameter, format_name_list, list_private_names

# Far above real designs. The cost of the decomposition grows with its square.
_MAX_DESIGN_COLUMNS = 2000


class CategoricalCovariate(NamedTuple):
    """Global columns that are the dummies of one categorical variable.

    Attributes:
        name: The variable.
        columns: Its columns in `Design.global_`.
        codes: By sample: j + 1 where the j-th column is 1, and 0 where none is. With the
            intercept, the columns span the same as one indicator for each code.
    """

    name: str
    columns: list[str]
    codes: np.ndarray


@dataclass(frozen=True)
class Design:
    """Fractions and encoded covariates, for the same samples.

    Attributes:
        fractions: Samples × cell types (the paper's W).
        cell: Samples × cell covariates (C1).
        global_: Samples × global covariates (C2).
        acts_in: Cell covariates × cell types: whether that effect is in the model.
        variables: For each covariate column, the columns of the sheet that it is made from.
    """

    fractions: pd.DataFrame
    cell: pd.DataFrame
    global_: pd.DataFrame
    acts_in: pd.DataFrame
    variables: dict[str, list[str]]

    def build_matrix(self) -> np.ndarray:
        """Return [W | each standardised cell covariate × W, where it acts | standardised C2]."""
        fractions = self.fractions.to_numpy()
        interactions = standardize_columns(self.cell)[:, :, None] * fractions[:, None]
        active = interactions[:, self.acts_in.to_numpy(bool)]
        return np.hstack([fractions, active, standardize_columns(self.global_)])

    def get_column_names(self) -> list[str]:
        """Return the names of the columns of `build_matrix`."""
        types = self.fractions.columns
        active = zip(*np.nonzero(self.acts_in.to_numpy(bool)), strict=True)
        interactions = [f"{self.cell.columns[c]} in {types[h]}" for c, h in active]
        return [*types, *interactions, *self.global_.columns]

    def build_basis(
        self, *extra_columns: pd.DataFrame, interactions: bool = False
    ) -> CovariateBasis:
        """Decompose the intercept, the fractions, the covariates and `extra_columns`, in order.

        The cell covariates enter as main effects, or with `interactions` as in `build_matrix`.
        """
        if interactions:
            columns = pd.DataFrame(
                self.build_matrix(), self.fractions.index, self.get_column_names()
            )
        else:
            columns = pd.concat([self.fractions, self.cell, self.global_], axis=1)
        # The fractions sum to 1, so the intercept replaces the first of them.
        return build_covariate_basis(columns.iloc[:, 1:], *extra_columns)

    def find_categorical_covariates(self) -> list[CategoricalCovariate]:
        """Return the categorical global covariates, by decreasing number of columns."""
        columns_by_variable: dict[str, list[str]] = {}
        for column in self.global_.columns:
            if len(self.variables.get(column, ())) == 1:
                columns_by_variable.setdefault(self.variables[column][0], []).append(column)
        factors = []
        for name, columns in columns_by_variable.items():
            dummies = self.global_[columns].to_numpy()
            if np.isin(dummies, (0, 1)).all() and (dummies.sum(axis=1) <= 1).all():
                codes = dummies @ np.arange(1, len(columns) + 1)
                factors.append(CategoricalCovariate(name, columns, codes.astype(int)))
        return sorted(factors, key=lambda factor: -len(factor.columns))

    def select_samples(self, selection: np.ndarray) -> "Design":
        """Return the design for the samples that an index array or a mask selects."""
        return replace(
            self,
            fractions=self.fractions.iloc[selection],
            cell=self.cell.iloc[selection],
            global_=self.global_.iloc[selection],
        )

    def drop_covariates(
        self, *, cell: Collection[str] = (), global_: Collection[str] = ()
    ) -> "Design":
        """Return the design without these covariate columns."""
        return replace(
            self,
            cell=self.cell.drop(columns=list(cell)),
            acts_in=self.acts_in.drop(index=list(cell)),
            global_=self.global_.drop(columns=list(global_)),
        )

    def find_variable_columns(self, variable: str) -> tuple[list[str], list[str]]:
        """Return the cell and the global covariate columns that encode a sheet column."""
        cell, global_ = (
            [c for c in table.columns if variable in self.variables[c]]
            for table in (self.cell, self.global_)
        )
        return cell, global_

    def reduce_to_full_rank(
        self, diagnostics: Diagnostics, *, min_residual_df: int | None = None
    ) -> "Design":
        """Return the design without its redundant covariate columns, which are reported.

        Args:
            diagnostics: Receives the names of the dropped columns.
            min_residual_df: The residual degrees of freedom required; by default, one for each
                variance parameter.

        Raises:
            InputError: If there are too few samples, or cell types are collinear.
        """
        sample_count, type_count = self.fractions.shape
        is_active = self.acts_in.to_numpy(bool)
        min_residual_df = type_count + 1 if min_residual_df is None else min_residual_df
        column_count = type_count + is_active.sum() + self.global_.shape[1]
        if column_count > _MAX_DESIGN_COLUMNS:
            raise InputError(
                f"The model has {column_count:,} coefficients; the limit is "
                f"{_MAX_DESIGN_COLUMNS:,}."
            )
        is_independent = find_independent_columns(self.build_matrix())
        if is_independent.sum() + min_residual_df > sample_count:
            raise InputError(
                f"Too few samples: {type_count} cell types + {is_active.sum()} effects of cell "
                f"covariates ({format_name_list(self.cell.columns) or 'none'}) + "
                f"{self.global_.shape[1]} global covariates = {column_count} coefficients a site, "
                f"and {min_residual_df} more for variances, need {column_count + min_residual_df} "
                f"samples, but there are {sample_count}. Make cell covariates global, or use ",
                Parameter("limit_to"),
                " or ",
                Parameter("merge_cell_types"),
                ".",
            )
        if not is_independent[:type_count].all():
            raise InputError(_describe_redundant_types(self.fractions, is_independent[:type_count]))
        is_retained = np.zeros_like(is_active)
        is_retained[is_active] = is_independent[type_count : type_count + is_active.sum()]
        for name, requested, retained in zip(
            self.cell.columns, is_active, is_retained, strict=True
        ):
            self._validate_cell_covariate(name, requested & ~retained, retained.any())
        if not is_independent.all():
            dropped = np.array(self.get_column_names(), object)[~is_independent]
            diagnostics.record_warning(
                "covariates_redundant",
                f"Dropped {len(dropped):,} columns that are constant or collinear with the others",
                list_private_names(dropped, 12),
                ".",
                item_count=len(dropped),
            )
        return replace(self, acts_in=self.acts_in & is_retained).drop_covariates(
            cell=self.cell.columns[~is_retained.any(axis=1)],
            global_=self.global_.columns[~is_independent[type_count + is_active.sum() :]],
        )

    def _validate_cell_covariate(
        self, name: str, is_dropped: np.ndarray, is_partly_retained: bool
    ) -> None:
        """Reject dropping a covariate's effect in only some types: the others would absorb it.

        A type may be dropped if the covariate is constant wherever that type is present.
        """
        values = self.cell[name]
        types = [
            t for t in self.fractions.columns[is_dropped] if values[self.fractions[t] > 0].std() > 0
        ]
        if is_partly_retained and types:
            raise InputError(
                f"The effect of {name!r} is not identifiable in each cell type (those in "
                f"{format_name_list(types)} are collinear with the other columns): it differs from "
                f"its most frequent value in {(values != values.mode()[0]).sum()} samples, for "
                f"{len(is_dropped)} cell types. Make it a global covariate, or restrict it with ",
                Parameter("limit_to"),
                ".",
            )


def _describe_redundant_types(fractions: pd.DataFrame, is_independent: np.ndarray) -> Message:
    name = fractions.columns[~is_independent][0]
    independent_fractions = fractions.loc[:, is_independent]
    if fractions[name].max() < ZERO_NORM_TOLERANCE:
        return Message(
            f"The cell type {name!r} is zero in every sample. Remove it, or merge it with another."
        )
    weights = np.linalg.lstsq(independent_fractions.to_numpy(), fractions[name].to_numpy())[0]
    collinear_types = independent_fractions.columns[
        np.abs(weights) > MIN_REPORTED_WEIGHT * np.abs(weights).max()
    ]
    return Message(
        f"The fractions of {name!r} are collinear with those of "
        f"{format_name_list(collinear_types)}. Remove one of these cell types, or combine them "
        "with ",
        Parameter("merge_cell_types"),
        ".",
    )
