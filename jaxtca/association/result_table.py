"""The columns of an association table, and the summaries in its `attrs`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxtca.association.effect_columns import BULK_TERM, get_effect_columns
from jaxtca.association.hypothesis import AssociationHypothesis
from jaxtca.association.p_values import AssociationPValues
from jaxtca.association.postprocessing import EffectEstimates
from jaxtca.concurrency import map_on_cores
from jaxtca.diagnostics import Diagnostics
from jaxtca.messages import Parameter, format_name_list
from jaxtca.stats.fdr import compute_q_values
from jaxtca.stats.genomic_inflation import compute_genomic_inflation

TEST_NAMES = ("any", "bulk", "joint", "differ")
# A cell type gets a warning if it has fewer effective samples, or a larger standard error in beta
# units for a change of two sd in the phenotype.
_MIN_EFFECTIVE_SAMPLES = 10
_MAX_STANDARD_ERROR = 0.25


def get_p_values_by_test(
    p_values: AssociationPValues, cell_types: list[str]
) -> dict[str, np.ndarray]:
    """Return the p-values of the tests that get q-values. A global effect has only "joint"."""
    if not cell_types:
        return {"joint": p_values.joint}
    by_type = dict(zip(cell_types, np.moveaxis(p_values.by_type, -1, 0), strict=True))
    return by_type | {"joint": p_values.joint, "bulk": p_values.bulk, "any": p_values.any}


def build_result_columns(
    p_values: AssociationPValues,
    by_type: EffectEstimates,
    bulk: EffectEstimates,
    cell_types: list[str],
    levels: Sequence[str],
) -> dict[str, np.ndarray]:
    """Build the columns of effects, standard errors, p-values and q-values, in table order.

    Args:
        p_values: The p-values of each test.
        by_type: The effects, ordered by cell type and then by level.
        bulk: The bulk effect of each level.
        cell_types: The tested cell types; empty for a global effect.
        levels: The phenotype's design columns.
    """
    tests = get_p_values_by_test(p_values, cell_types)
    q_values = dict(zip(tests, map_on_cores(compute_q_values, list(tests.values())), strict=True))
    columns: dict[str, np.ndarray] = {}

    def add_test(name: str) -> None:
        columns[f"p_{name}"] = tests[name]
        columns[f"q_{name}"] = q_values[name]

    def add_effects(term: str | None, estimates: EffectEstimates, start: int = 0) -> None:
        effect_names = get_effect_columns("effect", term, levels)
        se_names = get_effect_columns("se", term, levels)
        for index, names in enumerate(zip(effect_names, se_names, strict=True), start):
            effect_name, se_name = names
            columns[effect_name] = estimates.effect[:, index]
            columns[se_name] = estimates.se[:, index]

    if not cell_types:
        add_test("joint")
        add_effects(None, bulk)
        return columns
    add_test("any")
    add_effects(BULK_TERM, bulk)
    add_test("bulk")
    add_test("joint")
    columns["p_differ"] = p_values.differ
    for index, cell_type in enumerate(cell_types):
        add_effects(cell_type, by_type, index * len(levels))
        add_test(cell_type)
    return columns


def compute_inflation_by_test(
    p_values: AssociationPValues, cell_types: list[str], level_count: int
) -> dict[str, float]:
    """Compute the genomic inflation factor λ of each test."""
    tests = get_p_values_by_test(p_values, cell_types)
    if len(cell_types) > 1:
        tests["differ"] = p_values.differ

    def compute_inflation(name: str) -> float:
        return compute_genomic_inflation(
            tests[name], get_test_df(name, len(cell_types), level_count)
        )

    return dict(zip(tests, map_on_cores(compute_inflation, list(tests)), strict=True))


def get_test_df(test_name: str, type_count: int, level_count: int) -> int:
    """Return the degrees of freedom of a test, for `level_count` columns of the phenotype."""
    joint_df = level_count * max(type_count, 1)
    return {"any": 1, "joint": joint_df, "differ": joint_df - level_count}.get(
        test_name, level_count
    )


def summarize_cell_type_precision(
    by_type: EffectEstimates,
    hypothesis: AssociationHypothesis,
    bounded: bool,
    diagnostics: Diagnostics,
) -> dict[str, dict[str, float]]:
    """Summarise the precision of each cell type's effect, and warn about the imprecise ones.

    For a phenotype with several levels, each measure is that of the least precise level.
    """
    y = hypothesis.phenotype.to_numpy()
    fractions = hypothesis.tested_fractions
    shape = fractions.shape[1], y.shape[1]
    median_se = np.array(map_on_cores(_compute_nan_median, list(by_type.se.T)))

    # Each row has the samples' weights in the least-squares estimate of one effect.
    tested_columns = hypothesis.build_tested_columns(y / y.std(axis=0))
    basis = hypothesis.covariate_design.build_basis(interactions=True)
    weights = np.linalg.pinv(basis.compute_residuals(tested_columns))
    variances = np.square(weights).sum(axis=1)
    variance_inflation = variances * np.square(tested_columns).sum(axis=0)
    effective_samples = 1 / np.square(np.square(weights) / variances[:, None]).sum(axis=1)
    summary = pd.DataFrame(
        {
            "mean_fraction": fractions.mean(),
            "median_se": median_se.reshape(shape).max(1),
            "variance_inflation": variance_inflation.reshape(shape).max(1),
            "effective_samples": effective_samples.reshape(shape).min(1),
        }
    )
    has_large_error = bounded & (summary["median_se"] * 2 * y.std(0).max() > _MAX_STANDARD_ERROR)
    has_few_samples = summary["effective_samples"] < _MIN_EFFECTIVE_SAMPLES
    if len(imprecise_types := summary.index[has_large_error | has_few_samples]):
        diagnostics.record_warning(
            "imprecise_cell_types",
            f"The effects in {format_name_list(imprecise_types, 12)} depend on few samples or have "
            "large standard errors, so their tests have low power. Merging cell types (",
            Parameter("merge_cell_types"),
            ") would increase it.",
            item_count=len(imprecise_types),
        )
    return summary.to_dict("index")


def _compute_nan_median(values: np.ndarray) -> float:
    """Compute the median without NaNs. Unlike `np.nanmedian`, it does not warn if all are NaN."""
    values = values[~np.isnan(values)]
    return float(np.median(values, overwrite_input=True)) if len(values) else np.nan
