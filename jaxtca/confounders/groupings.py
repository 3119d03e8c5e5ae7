"""Groupings of samples, and the record of those that an analysis adjusts for."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from scipy import sparse

type GroupingOrigin = Literal["given", "sheet", "sample IDs", "residuals"]

_ORIGIN_DESCRIPTIONS: dict[GroupingOrigin, str] = {
    "given": "as given",
    "sheet": "found in the sheet",
    "sample IDs": "found in the sample IDs",
    "residuals": "found from the residuals alone",
}


@dataclass(frozen=True)
class SampleGrouping:
    """A partition of the samples into groups, such as people or chips.

    Attributes:
        name: The column of the sample sheet, or a description of the groups.
        codes: Each sample's group, as consecutive integers from 0. A sample that belongs to no
            group is a singleton.
        origin: Whether the user gave the grouping, or else where it was detected.
        correlation: The median correlation, over sites, of the residuals of two members of a group.
    """

    name: str
    codes: np.ndarray
    origin: GroupingOrigin
    correlation: float = 0.0

    @property
    def sizes(self) -> np.ndarray:
        """The number of samples in each group."""
        return np.bincount(self.codes)

    @property
    def non_singleton_sizes(self) -> np.ndarray:
        """The sizes of the groups with two or more samples."""
        sizes = self.sizes
        return sizes[sizes > 1]

    @property
    def pair_count(self) -> int:
        """The number of pairs of samples that are in the same group."""
        return _count_pairs(self.sizes)

    def build_summary(self) -> dict[str, str | int | float]:
        """Return the name, origin, counts and correlation, for JSON. Singletons are not counted."""
        sizes = self.non_singleton_sizes
        return {
            "name": self.name,
            "origin": self.origin,
            "groups": len(sizes),
            "samples": int(sizes.sum()),
            "largest": int(self.sizes.max()),
            "correlation": round(self.correlation, 3),
        }

    def __str__(self) -> str:
        sizes = self.non_singleton_sizes
        return (
            f"{self.name} ({_ORIGIN_DESCRIPTIONS[self.origin]}: {sizes.sum():,} samples in "
            f"{len(sizes):,} groups, residual correlation {self.correlation:.2f})"
        )


@dataclass(frozen=True)
class SampleClusters:
    """The groupings that an analysis adjusts for. It is falsy if there are none.

    Attributes:
        groupings: In ascending order of the number of pairs, so the finest is first.
        near_identical: Pairs of sample IDs that appear to be one sample measured twice.
    """

    groupings: tuple[SampleGrouping, ...] = ()
    near_identical: tuple[tuple[str, str], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.groupings)

    def build_summary(self) -> dict[str, object]:
        """Return a summary for JSON. It has no sample IDs, so it can be shared."""
        return {
            "groupings": [grouping.build_summary() for grouping in self.groupings],
            "near_identical_pairs": len(self.near_identical),
        }

    def __str__(self) -> str:
        return "; ".join(map(str, self.groupings)) or "none"


def encode_groups(labels: pd.Series | pd.Index | np.ndarray) -> np.ndarray:
    """Encode `labels` as consecutive integers from 0. Each missing label gets its own code."""
    codes, levels = pd.factorize(labels)
    is_unlabeled = codes < 0
    codes[is_unlabeled] = len(levels) + np.arange(is_unlabeled.sum())
    return codes


def build_membership_matrix(codes: np.ndarray) -> sparse.csr_array:
    """Build the indicator matrix of groups × samples."""
    ones = np.ones(len(codes), np.float32)
    return sparse.csr_array((ones, (codes, np.arange(len(codes)))))


def compute_effective_count(sizes: np.ndarray) -> float:
    """Compute (Σ s)² / Σ s²: the number of groups if their sizes are equal, and otherwise less."""
    sizes = sizes.astype(float)
    return float(sizes.sum() ** 2 / (sizes @ sizes))


def count_shared_pairs(first_codes: np.ndarray, second_codes: np.ndarray) -> int:
    """Count the pairs of samples that are in the same group under both groupings."""
    joint_codes = encode_groups(first_codes * (second_codes.max() + 1) + second_codes)
    return _count_pairs(np.bincount(joint_codes))


def _count_pairs(sizes: np.ndarray) -> int:
    return int(sizes @ (sizes - 1)) // 2
