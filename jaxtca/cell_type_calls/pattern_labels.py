"""Calls from posterior probabilities, and the text labels of patterns."""

import numpy as np
from jaxtyping import Bool, Float

ALL_TYPES = "all types"
UNRESOLVED = "unresolved"
# Without a bound on the local false discovery rate, many certain calls would keep the mean rate low
# enough to admit very uncertain ones. The prior alone can reach 0.25, so this bound requires a
# Bayes factor of about 2 for the type itself.
_MAX_LOCAL_FDR = 0.15
# The bound on the probability that a label excludes a type with an effect.
_MAX_EXCLUDED_PROBABILITY = 0.05


def select_calls(
    probabilities: Float[np.ndarray, "hits types"], fdr: float
) -> Bool[np.ndarray, "hits types"]:
    """Call the most probable effects, while the expected proportion of false calls is within `fdr`.

    Where every cell type probably has an effect, calling only a few would suggest that it is
    specific to them. So if all types are eligible, they are called together or not at all; and a
    single type is not called while all types have a probability above ½.
    """
    local_fdr = 1 - probabilities.astype(float)
    max_local_fdr = max(_MAX_LOCAL_FDR, fdr)
    are_all_eligible = (local_fdr <= max_local_fdr).all(axis=1, keepdims=True)
    local_fdr = np.where(are_all_eligible, local_fdr.mean(axis=1, keepdims=True), local_fdr)
    ascending = np.sort(local_fdr[local_fdr <= max_local_fdr])
    is_within_fdr = np.cumsum(ascending) <= fdr * np.arange(1, len(ascending) + 1)
    is_called = local_fdr < ascending[~is_within_fdr].min(initial=np.nextafter(max_local_fdr, 1))
    is_misleading = (is_called.sum(axis=1) == 1) & (probabilities > 0.5).all(axis=1)
    return is_called & ~is_misleading[:, None]


def label_patterns(
    probabilities: Float[np.ndarray, "hits types"],
    is_called: Bool[np.ndarray, "hits types"],
    cell_types: list[str],
) -> list[str]:
    """Label each hit with its called types or, without a call, a group that contains its effect.

    The least probable types are excluded while their probabilities sum to at most
    `_MAX_EXCLUDED_PROBABILITY`. A label starts with "at least" if some type is neither called nor
    excluded. If several types are called and none is excluded, it also names the others.
    """
    order = np.argsort(probabilities, axis=1, kind="stable")
    cumulative = np.cumsum(np.take_along_axis(probabilities, order, axis=1), axis=1)
    # A label presumes that the hit is true, which is at least as probable as any one effect.
    min_true_probability = probabilities.max(axis=1, keepdims=True)
    is_negligible = cumulative <= _MAX_EXCLUDED_PROBABILITY * min_true_probability
    inverse_order = np.argsort(order, axis=1)
    is_excluded = np.take_along_axis(is_negligible, inverse_order, axis=1)
    masks = np.hstack([is_called, is_called | ~is_excluded])
    unique_masks, codes = np.unique(masks, axis=0, return_inverse=True)
    type_count = len(cell_types)
    labels = [_format_label(row[:type_count], row[type_count:], cell_types) for row in unique_masks]
    return [labels[code] for code in codes]


def _format_label(is_called: np.ndarray, is_possible: np.ndarray, cell_types: list[str]) -> str:
    if is_called.any():
        called_types = format_support(is_called, cell_types)
        if (is_called == is_possible).all():
            return called_types
        if is_possible.all() and is_called.sum() > 1:
            return f"at least {called_types} ({format_support(~is_called, cell_types)} unknown)"
        return f"at least {called_types}"
    if 2 <= is_possible.sum() <= len(cell_types) / 2:
        return f"within {format_support(is_possible, cell_types)}"
    return UNRESOLVED


def format_support(support: np.ndarray, cell_types: list[str]) -> str:
    """Name a set of cell types."""
    return ALL_TYPES if support.all() else " + ".join(np.array(cell_types, object)[support])
