"""The phenotype's effect on each cell type's fraction, pooled over the cohorts."""

import numpy as np
import pandas as pd

from jaxtca.association.effect_columns import append_level_suffixes
from jaxtca.meta_analysis.overlap import Overlaps, compute_variance_inflation
from jaxtca.meta_analysis.pooling import CohortPool
from jaxtca.stats.fdr import compute_q_values
from jaxtca.stats.null_distribution import compute_chi_square_p_values


def pool_composition_effects(pooling: CohortPool, overlaps: Overlaps) -> pd.DataFrame:
    """Compute the inverse-variance weighted mean effect for each cell type and level.

    A summary has no covariances for these effects. A cohort therefore contributes only where it
    estimated the pooled effect directly: not to a cell type merged from several of its own, nor to
    a level that it compared with another reference.
    """
    levels = pooling.coding.columns
    effect_count = len(pooling.cell_types) * len(levels)
    weights = {}
    score = np.zeros(effect_count)
    cohort_counts = np.zeros(effect_count, int)
    for name, cohort in pooling.cohorts.items():
        header = cohort.summary.header
        mapping = cohort.effect_mapping
        is_unmerged = mapping.cell_types.sum(axis=0) == 1
        g = np.kron(mapping.cell_types * is_unmerged, mapping.levels)
        se = np.ravel(header.fraction_errors)
        is_direct = (np.count_nonzero(g, axis=1) == 1) & (se > 0)
        weighted_design = g[is_direct] / se[is_direct, None]
        weights[name] = (weighted_design**2).sum(axis=0)
        score += (np.ravel(header.fraction_effects)[is_direct] / se[is_direct]) @ weighted_design
        cohort_counts += weighted_design.any(axis=0)

    information = np.where(cohort_counts > 0, np.sum(list(weights.values()), axis=0), np.nan)
    inflation = compute_variance_inflation(weights, overlaps)
    p_values = compute_chi_square_p_values(score**2 / (information * inflation), 1)
    columns = {
        "effect": score / information,
        "se": np.sqrt(inflation / information),
        "p": p_values,
        "q": compute_q_values(p_values),
        "cohorts": cohort_counts,
    }
    labels = [
        label
        for cell_type in pooling.cell_types
        for label in append_level_suffixes(cell_type, levels)
    ]
    return pd.DataFrame(columns, pd.Index(labels, name="cell_type"))
