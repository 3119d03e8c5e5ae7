"""`ScreenResult`, which `screen` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxtca.confounders.factor_dependence import format_dependence_counts
from jaxtca.confounders.groupings import SampleClusters
from jaxtca.data.lookup import find_sites
from jaxtca.screening.kernels import Kernels
from jaxtca.screening.spatial import MarkovParameters
from jaxtca.stats.fdr import DEFAULT_FDR

if TYPE_CHECKING:
    import xarray as xr


@dataclass(eq=False, repr=False)
class ScreenResult:
    """The evidence at each site that the groups share one distribution (H0) or differ (H1).

    Attributes:
        table: A row for each site. `prob_equal` is pr(H0 | X). `log_bayes_factor` is for H0 over
            H1, so the strongest differences are the most negative. `mcse` and
            `mcse_log_bayes_factor` are their Monte Carlo errors. `prior_driven` marks a hit whose
            Bayes factor favours H0. The other columns are `q_value`, `n`, `sweeps`, `status`,
            `mean_<group>`, `sd_<group>`, `distance`, `q_direct`, `q_total` and `factor_dependent`,
            and where they apply, `design_effect`, `gene` and the site annotations.
        prior_equal: The posterior mean of P0, or the value at which it was fixed.
        kernels: The kernels that were given or fitted.
        groups: The group of each screened sample, as a categorical Series.
        weights: The posterior mean weights, averaged over H0 and H1: sites × (group, kernel), so
            that `weights[group]` is sites × kernels.
        genes: With `genes`, each gene's `prior_equal` and `n_sites`.
        runs: With `spatial=True`, the runs of consecutive differing sites.
        markov: With `spatial=True`, the estimated prior: its `persistence`, and `reach` in bases.
        clusters: The groupings of related samples.
        factors: Samples × the hidden factors that were adjusted for.
        factor_decisions: As in `Study`.
        adjuster: With covariates, fractions or factors, a function from a table of betas, sites ×
            samples, to the values that were screened.
        permuted: With `permutation_check=True`, the same screen with permuted labels.
        posterior: With `method="nuts"`, draws of `equal` and `weights`, for ArviZ.
        notes: What was corrected or excluded.
        provenance: The versions, options and seed.

    Example:
        >>> kernels = jaxtca.Kernels([0.2, 0.5, 0.8], 0.15, 1)
        >>> result = jaxtca.screen(cohort.betas, cohort.samples["disease"], kernels=kernels)
        >>> result.table["prob_equal"].shape
        (200,)
    """

    table: pd.DataFrame
    prior_equal: float
    kernels: Kernels
    groups: pd.Series
    weights: pd.DataFrame
    genes: pd.DataFrame | None = None
    runs: pd.DataFrame | None = None
    markov: MarkovParameters | None = None
    clusters: SampleClusters = field(default_factory=SampleClusters)
    factors: pd.DataFrame = field(default_factory=pd.DataFrame)
    factor_decisions: pd.DataFrame = field(default_factory=pd.DataFrame)
    adjuster: Callable[[pd.DataFrame], pd.DataFrame] | None = None
    permuted: "ScreenResult | None" = None
    posterior: "xr.Dataset | None" = None
    notes: list[str] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)

    def density(self, site: str, x: ArrayLike | None = None) -> pd.DataFrame:
        """Evaluate each group's fitted density at one site.

        Args:
            site: The site's ID.
            x: The values at which to evaluate it. The default is a grid of 401 points.

        Returns:
            The densities, as values × groups.

        Raises:
            InputError: If the screen has no such site.

        Example:
            >>> kernels = jaxtca.Kernels([0.2, 0.5, 0.8], 0.15, 1)
            >>> result = jaxtca.screen(cohort.betas, cohort.samples["disease"], kernels=kernels)
            >>> result.density(result.table.index[0]).shape
            (401, 2)
        """
        values = (
            self.kernels.build_grid() if x is None else np.atleast_1d(np.asarray(x, np.float64))
        )
        (row,) = find_sites([site], self.table.index, "the screen")
        weights = self.weights.iloc[row].to_numpy().reshape(-1, len(self.kernels))
        return pd.DataFrame(
            self.kernels.density(values) @ weights.T,
            index=pd.Index(values, name="x"),
            columns=self.weights.columns.unique("group"),
        )

    def hits(self, q_value: float = DEFAULT_FDR) -> pd.DataFrame:
        """Select the sites at which the groups differ.

        Args:
            q_value: The Bayesian false discovery rate.

        Returns:
            The rows of `table` with at most that q-value, strongest first.

        Example:
            >>> kernels = jaxtca.Kernels([0.2, 0.5, 0.8], 0.15, 1)
            >>> result = jaxtca.screen(cohort.betas, cohort.samples["disease"], kernels=kernels)
            >>> hits = result.hits(q_value=0.1)
        """
        hits = self.table[self.table["q_value"] <= q_value]
        return hits.sort_values(["prob_equal", "log_bayes_factor"])

    def reported_sites(self) -> pd.DataFrame:
        """Return the hits, followed by the other factor-dependent sites: the rows of `hits.csv`.

        Returns:
            Those rows of `table`, with a last column `hit`.

        Example:
            >>> kernels = jaxtca.Kernels([0.2, 0.5, 0.8], 0.15, 1)
            >>> result = jaxtca.screen(cohort.betas, cohort.samples["disease"], kernels=kernels)
            >>> "hit" in result.reported_sites()
            True
        """
        hits = self.hits()
        dependent = self.table[self.table["factor_dependent"]]
        others = dependent.drop(index=hits.index, errors="ignore").sort_values("q_total")
        sites = self.table.loc[hits.index.append(others.index)]
        return sites.assign(hit=sites.index.isin(hits.index))

    @property
    def dependence_summary(self) -> str:
        """A sentence that counts the factor-dependent sites; empty if there are none."""
        is_dependent = self.table["factor_dependent"]
        counts = format_dependence_counts(is_dependent, self.table["q_value"] <= DEFAULT_FDR)
        return f"Factor-dependent sites: {counts}." if is_dependent.any() else ""

    @property
    def adjustment_summary(self) -> str:
        """A sentence that lists what the values were adjusted for."""
        factor_count = self.factors.shape[1]
        factor_terms = [f"hidden factors ({factor_count})"] if factor_count else []
        if terms := self.provenance["options"]["adjusted_for"]:
            return f"Adjusted for {', '.join([*terms, *factor_terms])}."
        return "".join(f"Adjusted only for {term}. " for term in factor_terms) + (
            "Not adjusted for cell fractions or any covariate: a hit may reflect only the groups' "
            "composition or age."
        )

    @property
    def cluster_summary(self) -> str:
        """A list of the groupings of related samples, which weight the likelihood."""
        return str(self.clusters)

    def __repr__(self) -> str:
        group_sizes = self.groups.value_counts(sort=False)
        groups = ", ".join(f"{group} ({size:,})" for group, size in group_sizes.items())
        lines = [
            f"<Screen: {len(self.table):,} sites, {len(self.kernels)} kernels; groups {groups}>",
            self._summarize_hits(),
            *filter(None, [self.dependence_summary]),
            self.adjustment_summary,
        ]
        if self.clusters:
            lines.append(f"Clusters: {self.cluster_summary}")
        if self.runs is not None and self.markov is not None:
            lines.append(
                f"{len(self.runs):,} runs of differing sites; persistence "
                f"{self.markov.persistence:.2f}, reach {self.markov.reach:,.0f} bases"
            )
        if self.permuted is not None:
            lines.append(f"With labels permuted: {self.permuted._summarize_hits()}")
        return "\n".join(lines)

    def _summarize_hits(self) -> str:
        status_counts = self.table["status"].value_counts().drop("ok", errors="ignore")
        failures = "".join(
            f"; {count:,} {status}" for status, count in status_counts.items() if count
        )
        hits = f"{len(self.hits()):,} sites differ at FDR {DEFAULT_FDR}"
        return f"P0 = {self.prior_equal:.3f}; {hits}{failures}"
