"""Hits, cell-type calls and patterns: what the results of `ewas`, `meta` and `meqtl` share."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxtca.association.effect_columns import BULK_TERM, EffectQuantity, get_effect_columns
from jaxtca.association.effects import CellTypeEffects
from jaxtca.cell_type_calls.calls import CellTypeCalls, call_cell_types
from jaxtca.cell_type_calls.neighbors import SitePositions
from jaxtca.cell_type_calls.pattern_prior import PatternPrior
from jaxtca.confounders.factor_dependence import format_dependence_counts
from jaxtca.diagnostics import Diagnostic
from jaxtca.engine import Engine
from jaxtca.errors import InputError
from jaxtca.io.matrix import Matrix
from jaxtca.messages import Parameter

# The columns that a site table contributes to a result, in order.
ANNOTATION_COLUMNS = ("chromosome", "position", "gene", "island", "region")
_LEADING_COLUMNS = (*ANNOTATION_COLUMNS, "pattern", "cell_types", "flag", "p_any", "q_any")
_MAX_PATTERNS_IN_REPR = 3


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Findings:
    """The base class of the results of `ewas`, `meta` and `meqtl`.

    Attributes:
        table: One row per site: the tests, with `hit`, `prob_<type>`, `called_<type>`, `pattern`,
            `posterior_effect_<type>` and `posterior_sd_<type>`.
        patterns: One row per pattern of cell types: its estimated `share` of the true hits, a 95%
            credible interval from `low` to `high`, the number of `hits` labelled with it, its share
            under the `prior` alone, and whether it is `informative`, with an interval above that.
        cell_types: The names of the cell types.
        name: The name of the phenotype.
        levels: The phenotype's design columns: its non-reference levels, or the name of a numeric
            phenotype. Each cell type has one effect per column.
        fdr: The false discovery rate of the hits, and that of the calls.
        prior: The prior over patterns of cell types that was estimated from the hits.
        notes: What was corrected or excluded, at every step of the analysis.

    Example:
        >>> study.name, len(study.cell_types), len(study.table)
        ('disease', 3, 200)
    """

    table: pd.DataFrame
    patterns: pd.DataFrame
    cell_types: list[str]
    name: str
    levels: list[str]
    fdr: float
    prior: PatternPrior
    notes: list[Diagnostic]

    def hits(self) -> pd.DataFrame:
        """Return the sites with `q_any` ≤ `fdr`, in ascending order of `p_any`.

        Returns:
            Those rows of `table`. A `cell_types` column, which lists the called types separated
            by ";", replaces `hit` and the `called_<type>` columns.

        Example:
            >>> bool((study.hits()["q_any"] <= study.fdr).all())
            True
        """
        return self.strongest(int(self.table["hit"].sum()))

    def reported_sites(self) -> pd.DataFrame:
        """Return the hits, followed by the other factor-dependent sites: the rows of `hits.csv`.

        Returns:
            The columns of `hits`, with `hit` and `factor_dependent` first. The sites that are not
            hits are in ascending order of `q_total`.

        Example:
            >>> list(study.reported_sites().columns[:2])
            ['hit', 'factor_dependent']
        """
        table = self.table
        is_dependent = self._get_dependence_mask()
        rows = find_strongest_rows(table, int(table["hit"].sum()))
        if len(other_rows := np.flatnonzero(is_dependent & ~table["hit"])):
            order = np.argsort(table["q_total"].to_numpy()[other_rows], kind="stable")
            rows = np.r_[rows, other_rows[order]]
        sites = self._format_rows(rows).drop(columns="factor_dependent", errors="ignore")
        sites.insert(0, "hit", table["hit"].iloc[rows].to_numpy())
        sites.insert(1, "factor_dependent", is_dependent.iloc[rows].to_numpy())
        return sites

    def _get_dependence_mask(self) -> pd.Series:
        """Return `factor_dependent`, or false for a table without that column."""
        return self.table.get("factor_dependent", pd.Series(False, self.table.index))

    def strongest(self, count: int) -> pd.DataFrame:
        """Return the sites with the smallest `p_any`, whether or not they are hits.

        Args:
            count: The maximum number of sites. Sites without a test are never included.

        Returns:
            A table with the columns and the order of `hits`.

        Example:
            >>> len(study.strongest(5))
            5
        """
        return self._format_rows(find_strongest_rows(self.table, count))

    def _format_rows(self, indices: np.ndarray) -> pd.DataFrame:
        rows = self.table.iloc[indices]
        call_columns = get_call_columns(self.cell_types)
        cell_types = np.array(self.cell_types, object)
        calls = [";".join(cell_types[is_called]) for is_called in rows[call_columns].to_numpy()]
        rows = rows.drop(columns=["hit", *call_columns])
        rows = rows.assign(cell_types=pd.Series(calls, rows.index, str))
        leading_columns = [name for name in _LEADING_COLUMNS if name in rows]
        return rows[[*leading_columns, *rows.columns.drop(leading_columns)]]

    def get_effect_columns(self, quantity: EffectQuantity, term: str = BULK_TERM) -> list[str]:
        """Return the names of the columns of `table` that hold one term's effects.

        Args:
            quantity: "effect" for the estimates, or "se" for their standard errors. A cell type
                also has "posterior_effect" and "posterior_sd".
            term: A cell type, or "bulk".

        Returns:
            One name for each of `levels`.

        Example:
            >>> study.get_effect_columns("se")
            ['se_bulk']
        """
        return get_effect_columns(quantity, term, self.levels)

    def get_informative_patterns(self) -> pd.DataFrame:
        """Return the patterns whose share is credibly higher than under the prior alone.

        Returns:
            Those rows of `patterns`. There are none if the study was saved by a release that did
            not record the prior's shares.

        Example:
            >>> informative = study.get_informative_patterns()
            >>> bool((informative["low"] > informative["prior"]).all())
            True
        """
        if "informative" not in self.patterns:
            return self.patterns.iloc[:0]
        return self.patterns[self.patterns["informative"]]

    def format_summary_lines(self) -> list[str]:
        """Format the summary that `repr` shows. Subclasses extend it.

        Returns:
            The lines, without line terminators.
        """
        table = self.table
        lines = [
            f"{table['p_any'].count():,} of {len(table):,} sites tested in "
            f"{table['n'].max():,} samples, inflation {table.attrs['inflation']['any']:.2f}",
            f"hits at FDR {self.fdr:g}: {table['hit'].sum():,}",
        ]
        if (is_dependent := self._get_dependence_mask()).any():
            counts = format_dependence_counts(is_dependent, table["hit"])
            lines.append(f"factor-dependent sites: {counts}")
        if len(self.cell_types) == 1 or not table["hit"].any():
            return lines
        call_counts = [
            f"{cell_type} {table[column].sum():,}"
            for cell_type, column in zip(
                self.cell_types, get_call_columns(self.cell_types), strict=True
            )
        ]
        informative_patterns = self.get_informative_patterns()
        proportions = [
            f"{pattern} {row['share']:.0%} ({row['low']:.0%} to {row['high']:.0%})"
            for pattern, row in informative_patterns.head(_MAX_PATTERNS_IN_REPR).iterrows()
        ]
        lines.append(f"called in: {', '.join(call_counts)}")
        if proportions:
            lines.append(f"patterns: {', '.join(proportions)}")
        return lines

    def __repr__(self) -> str:
        summary = "\n  ".join(self.format_summary_lines())
        return f"<{type(self).__name__} of {self.name!r}: {summary}>"


def validate_fdr(fdr: float) -> None:
    """Raise `InputError` unless `fdr` is a number strictly between 0 and 1."""
    if not (isinstance(fdr, int | float | np.floating) and 0 < fdr < 1):
        raise InputError(Parameter("fdr"), f" must be above 0 and below 1, not {fdr!r}.")


def get_call_columns(cell_types: list[str]) -> list[str]:
    """Return the names of the Boolean columns that hold the calls of `cell_types`."""
    return [f"called_{cell_type}" for cell_type in cell_types]


def add_call_columns(
    table: pd.DataFrame,
    effects: CellTypeEffects,
    cell_types: list[str],
    *,
    levels: list[str],
    fdr: float,
    engine: Engine,
    cell_type_correlation: np.ndarray | None,
    design_effect: float = 1.0,
    positions: SitePositions | None = None,
) -> CellTypeCalls:
    """Add `hit` and the columns of `CellTypeCalls` to a table that has `q_any`.

    The table is modified in place. The keywords are those of `call_cell_types`.
    """
    is_hit = table["q_any"].to_numpy() <= fdr
    calls = call_cell_types(
        effects,
        is_hit,
        cell_types,
        levels=levels,
        fdr=fdr,
        engine=engine,
        cell_type_correlation=cell_type_correlation,
        design_effect=design_effect,
        positions=positions,
    )
    for name, column in {"hit": is_hit, **calls.columns}.items():
        table[name] = column
    return calls


def find_strongest_rows(table: pd.DataFrame, count: int) -> np.ndarray:
    """Return the row indices of up to `count` tested sites, in ascending order of `p_any`."""
    p_values = table["p_any"].to_numpy()
    count = min(count, np.isfinite(p_values).sum())
    if not count:
        return np.zeros(0, int)
    rows = np.flatnonzero(p_values <= np.partition(p_values, count - 1)[count - 1])
    return rows[np.argsort(p_values[rows], kind="stable")[:count]]


def get_bulk_values(
    table: pd.DataFrame, rows: np.ndarray, quantity: EffectQuantity, levels: list[str]
) -> np.ndarray:
    """Return the bulk effects or their standard errors, as `rows` × `levels`."""
    return table[get_effect_columns(quantity, BULK_TERM, levels)].iloc[rows].to_numpy()


def find_matrix_rows(matrix: Matrix, table: pd.DataFrame, rows: np.ndarray) -> np.ndarray:
    """Convert row indices of `table` to the row indices of the same sites in `matrix`."""
    return rows if matrix.sites.equals(table.index) else matrix.sites.get_indexer(table.index[rows])
