"""The validated options of an association test."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

import pandas as pd

from jaxtca.association.result_table import TEST_NAMES
from jaxtca.confounders.clusters import ClusterSpec
from jaxtca.confounders.latent_factors import LatentFactorCount, validate_factor_count
from jaxtca.data.aliases import MissingCodes, SitesLike
from jaxtca.data.lookup import resolve_cell_types
from jaxtca.errors import InputError
from jaxtca.messages import Parameter, format_name_list

_MAX_PERMUTATIONS = 1_000_000


@dataclass(frozen=True, kw_only=True, eq=False)
class AssociationOptions:
    """The keywords of `associate` that specify the test. They are validated on construction.

    Attributes:
        covariances: Whether to keep the covariance of each site's effects, which calls need.
        saved_factors: The hidden factors of a study that is tested again to restore its design.
            Its effects were not corrected for location bias, so these are not either.
    """

    scope: Literal["cell", "global"] = "cell"
    cell_types: str | Sequence[str] | None = None
    reference: str | None = None
    sites: SitesLike | None = None
    clusters: ClusterSpec = "auto"
    hidden_factors: LatentFactorCount = "auto"
    missing_codes: MissingCodes = None
    permutations: int = 0
    seed: int = 0
    covariances: bool = True
    saved_factors: pd.DataFrame | None = None

    def __post_init__(self) -> None:
        if self.scope not in ("cell", "global"):
            raise InputError(
                Parameter("scope"), f" must be 'cell' or 'global', not {self.scope!r}."
            )
        if self.scope == "global" and self.cell_types is not None:
            raise InputError("A global effect has no ", Parameter("cell_types"), ".")
        validate_factor_count(self.hidden_factors)
        count = self.permutations
        if not isinstance(count, Integral) or not 0 <= count <= _MAX_PERMUTATIONS:
            raise InputError(
                Parameter("permutations"), f" must be 0 to {_MAX_PERMUTATIONS:,}, not {count!r}."
            )
        if not isinstance(self.seed, Integral):
            raise InputError(Parameter("seed"), f" must be a whole number, not {self.seed!r}.")

    def resolve_tested_cell_types(self, available: pd.Index) -> list[str]:
        """Return the cell types in which effects are tested: none for a global effect."""
        if self.scope == "global":
            return []
        names = list(available)
        if self.cell_types is not None:
            names = resolve_cell_types(self.cell_types, available)
        if reserved_names := [name for name in names if name in TEST_NAMES]:
            raise InputError(
                f"A cell type is named {format_name_list(reserved_names)}, as a test is. Rename it."
            )
        return names
