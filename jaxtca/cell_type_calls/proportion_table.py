"""The table of the patterns' proportions among a study's true hits."""

import numpy as np
import pandas as pd

from jaxtca.cell_type_calls.gibbs_sampler import PatternPosterior
from jaxtca.cell_type_calls.pattern_labels import ALL_TYPES, format_support
from jaxtca.cell_type_calls.pattern_prior import PatternPrior

_MOST_TYPES = "most types"
_OTHER_COMBINATIONS = "other combinations"
# A group of cell types with a smaller proportion has no row of its own.
_MIN_LISTED_PROPORTION = 0.05


def build_proportion_table(
    prior: PatternPrior, cell_types: list[str], hit_labels: list[str]
) -> pd.DataFrame:
    """Tabulate the patterns by their support.

    There is always a row for "all types" and for each single type.

    Returns:
        By pattern: its `share` of the true hits, which is NaN without hits; the 95% credible
        interval from `low` to `high`; the number of `hits` with its label; its share under the
        `prior` alone; and whether it is `informative`, with an interval above that.
    """
    supports = prior.candidates.support
    sizes = supports.sum(axis=1)
    unconstrained_name = ALL_TYPES if len(cell_types) == 1 else _OTHER_COMBINATIONS
    names = np.array([*(format_support(row, cell_types) for row in supports), unconstrained_name])
    required_names = list(dict.fromkeys([ALL_TYPES, *cell_types] if len(cell_types) > 1 else names))
    if prior.posterior is None:
        table = pd.DataFrame(np.nan, required_names, ["share", "low", "high"])
    else:
        totals = pd.Series(prior.posterior.mean_proportions).groupby(names).transform("sum")
        is_rare = (totals.to_numpy() < _MIN_LISTED_PROPORTION) & ~np.isin(names, required_names)
        is_majority = np.append(sizes > len(cell_types) / 2, False)
        names = np.where(is_rare, np.where(is_majority, _MOST_TYPES, _OTHER_COMBINATIONS), names)
        table = _summarize_draws(prior.posterior, names)
    hit_counts = pd.Series(hit_labels, dtype=str).value_counts()
    table["hits"] = hit_counts.reindex(table.index, fill_value=0)
    base_proportions = prior._replace(posterior=None).get_proportions()
    table["prior"] = pd.Series(base_proportions).groupby(names).sum()
    table["informative"] = (table["low"] > table["prior"]) & (len(cell_types) > 1)
    return table.rename_axis("pattern")


def _summarize_draws(posterior: PatternPosterior, pattern_names: np.ndarray) -> pd.DataFrame:
    """Compute the mean and the 95% interval of the total proportion of each distinct name."""
    codes, names = pd.factorize(pattern_names.astype(object))
    class_codes = codes[posterior.class_patterns]
    weights = posterior.class_weights
    draws = np.array([(weights * (class_codes == code)).sum(axis=1) for code in range(len(names))])
    lower, upper = np.quantile(draws, [0.025, 0.975], axis=1)
    mean = draws.mean(axis=1)
    # One large draw can put the mean of a very small proportion above its 97.5% quantile.
    columns = {"share": mean, "low": np.minimum(lower, mean), "high": np.maximum(upper, mean)}
    return pd.DataFrame(columns, list(names)).sort_values("share", ascending=False)
