"""The result of `meta`."""

from dataclasses import dataclass

import pandas as pd

from jaxtca.cell_type_calls.findings import Findings
from jaxtca.data.aliases import SitesLike
from jaxtca.data.lookup import find_sites
from jaxtca.diagnostics import Diagnostics
from jaxtca.meta_analysis.pooling import CohortPool
from jaxtca.meta_analysis.result_table import build_estimate_columns


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class MetaAnalysisResult(Findings):
    """The pooled study that `meta` returns.

    It has the attributes and methods of `Findings`. Its `table` also has each site's number of
    `cohorts` and the heterogeneity statistics `cochran_q`, `i2` and `p_heterogeneity`. With
    random effects, it has their variance `tau2`.

    Attributes:
        cohorts: One row per cohort: its numbers of `samples` and `sites`, the `inflation` of its
            bulk test, and what it was `adjusted_for`.
        composition: The pooled effect of the phenotype on each cell type's fraction.
        pooling: The cohorts' open summaries, aligned with the pooled sites and effects.

    Example:
        >>> pooled = jaxtca.meta({"leeds": study})
        >>> pooled.cohorts.index.tolist()
        ['leeds']
    """

    cohorts: pd.DataFrame
    composition: pd.DataFrame
    pooling: CohortPool

    def by_cohort(self, sites: SitesLike) -> pd.DataFrame:
        """Return each cohort's own effects at some sites, in the pooled cell types and coding.

        Args:
            sites: One or more site IDs.

        Returns:
            A table indexed by (site, cohort), with the effects and standard errors in the bulk and
            in each cell type, and the sample count `n`. The effects are NaN where the cohort did
            not test the site.

        Raises:
            InputError: If a site is not in the pooled table.

        Example:
            >>> pooled = jaxtca.meta({"leeds": study})
            >>> pooled.by_cohort(pooled.table.index[:3])[["effect_bulk", "se_bulk", "n"]].shape
            (3, 3)
        """
        rows = find_sites(sites, self.table.index, "the pooled table")
        site_ids = self.table.index[rows]
        tables = {}
        for cohort_name in self.pooling.cohorts:
            single_cohort = self.pooling.select_cohort(cohort_name, rows)
            pooled = single_cohort.pool_effects(Diagnostics(quiet=True))
            columns = build_estimate_columns(pooled.statistics, self.cell_types, self.levels)
            tables[cohort_name] = pd.DataFrame(columns | {"n": pooled.sample_counts}, site_ids)
        return pd.concat(tables, names=["cohort"]).swaplevel().loc[site_ids]

    def format_summary_lines(self) -> list[str]:
        """Format the summary that `repr` shows, starting with the number of cohorts.

        Returns:
            The lines, without line terminators.
        """
        return [f"{len(self.cohorts)} cohorts", *super().format_summary_lines()]
