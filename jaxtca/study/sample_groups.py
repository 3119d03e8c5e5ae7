"""Discretise a phenotype into a few groups of samples, for group means and plots."""

import numpy as np
import pandas as pd

from jaxtca.data.phenotype import Phenotype

MAX_NUMERIC_GROUPS = 3


def group_samples(parts: list[Phenotype], samples: pd.Index) -> pd.Series:
    """Assign each sample to a group of the phenotype.

    The groups are the levels of a categorical phenotype, the values of a numeric one that has at
    most three, or else its tertiles.

    Args:
        parts: The phenotype, or the variables of an interaction, whose groups are crossed.
        samples: The IDs of the samples to assign.

    Returns:
        A categorical Series indexed by `samples`, without empty categories.
    """
    groupings = [
        _discretize_phenotype(part, part.columns.loc[samples].to_numpy()) for part in parts
    ]
    categories = [grouping.categories for grouping in groupings]
    codes = np.ravel_multi_index(
        [grouping.codes for grouping in groupings], list(map(len, categories))
    )
    labels = pd.MultiIndex.from_product(categories).map(", ".join)
    groups = pd.Categorical.from_codes(codes, labels).remove_unused_categories()
    return pd.Series(groups, samples, name=":".join(part.name for part in parts))


def _discretize_phenotype(phenotype: Phenotype, columns: np.ndarray) -> pd.Categorical:
    if phenotype.reference is not None:
        codes = (columns @ np.arange(1, columns.shape[1] + 1)).astype(int)
        return pd.Categorical.from_codes(codes, [phenotype.reference, *phenotype.columns.columns])
    values = columns[:, 0]
    distinct_values = np.unique(values)
    if len(distinct_values) <= MAX_NUMERIC_GROUPS:
        labels = [np.format_float_positional(value, trim="-") for value in distinct_values]
        return pd.Categorical.from_codes(np.searchsorted(distinct_values, values), labels)
    tertiles = np.quantile(values, [1 / 3, 2 / 3], method="lower")
    cut_points = np.unique(tertiles.clip(max=distinct_values[-2]))
    # Three significant digits suffice, unless the values differ only in later digits.
    bounds = [f"{cut:.3g}" if np.ptp(values) > 0.5 * abs(cut) else str(cut) for cut in cut_points]
    middle_labels = [" to ".join(bounds)] if len(bounds) > 1 else []
    labels = [f"≤ {bounds[0]}", *middle_labels, f"> {bounds[-1]}"]
    return pd.Categorical.from_codes(np.searchsorted(cut_points, values), labels)
