"""The table of `meqtl`, with one row per site for its lead variant."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.cell_type_calls.calls import CellTypeCalls, call_cell_types
from jaxtca.data.result_metadata import label_statuses
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.messages import format_name_list
from jaxtca.qtl.pair_regression import DOSAGE_LEVELS, solve_pair_regressions
from jaxtca.qtl.pair_statistic import compute_p_value
from jaxtca.qtl.scanner import PairScanner
from jaxtca.qtl.variants import MAX_ARTIFACT_DISTANCE_BP
from jaxtca.qtl.windows import MISSING_LOCUS, CisWindows
from jaxtca.stats.fdr import compute_q_values
from jaxtca.stats.genomic_inflation import compute_genomic_inflation
from jaxtca.stats.status import SiteStatus


class LeadVariantResults(NamedTuple):
    """The results by site.

    Attributes:
        table: One row per site of the betas.
        calls: The cell-type calls of the tested sites.
        lead_variant_rows: Each site's lead variant as a row in the genotypes, or −1 if the site
            was not tested.
        reported_windows: The ranges of pairs that may belong in the pairs file.
    """

    table: pd.DataFrame
    calls: CellTypeCalls
    lead_variant_rows: np.ndarray
    reported_windows: CisWindows


def build_lead_variant_table(
    scanner: PairScanner,
    windows: CisWindows,
    cell_type_correlation: np.ndarray,
    fdr: float,
    diagnostics: Diagnostics,
) -> LeadVariantResults:
    """Find each site's lead variant, estimate its effects, and call the cell types of the hits.

    Raises:
        InputError: If no site can be tested.
    """
    site_ids = scanner.betas.sites
    tests = scanner.scan_windows(windows)
    statuses = _label_site_statuses(scanner, windows, tests.status, diagnostics)
    is_tested = tests.status == SiteStatus.OK
    if not is_tested.any():
        raise InputError(
            f"No site can be tested. Their statuses are {format_name_list(statuses.unique())}."
        )
    site_rows = windows.site_rows[is_tested]
    variant_rows = tests.lead_variant_rows[is_tested]
    cross_products = scanner.compute_cross_products(site_rows, variant_rows)
    regressions = solve_pair_regressions(cross_products, scanner.parameters.null_model)
    p_values = tests.p_values[is_tested]
    q_values = compute_q_values(p_values)
    is_hit = q_values <= fdr
    calls = call_cell_types(
        regressions.effects,
        is_hit,
        scanner.cell_types,
        levels=DOSAGE_LEVELS,
        fdr=fdr,
        engine=scanner.engine,
        cell_type_correlation=cell_type_correlation,
        test_count=tests.effective_test_counts[is_tested].sum(),
    )

    artifact_rows = scanner.variants.find_windows(MAX_ARTIFACT_DISTANCE_BP).site_rows
    tested_table = scanner.variants.describe_pairs(site_rows, variant_rows).assign(
        p_nominal=compute_p_value(tests.statistics[is_tested]),
        p_any=p_values,
        q_any=q_values,
        hit=is_hit,
        probe_artefact=np.isin(site_rows, artifact_rows),
        **regressions.build_columns(scanner.cell_types),
        **calls.columns,
    )
    tested_table.insert(0, "n", cross_products.sample_counts.astype(int))
    tested_table.insert(1, "variants", windows.sizes[is_tested])
    table = _expand_to_all_sites(tested_table.set_axis(site_rows), site_ids)
    table.insert(0, "status", statuses)
    table.attrs["inflation"] = {"any": compute_genomic_inflation(p_values)}
    lead_variant_rows = np.full(len(site_ids), -1)
    lead_variant_rows[site_rows] = variant_rows
    return LeadVariantResults(table, calls, lead_variant_rows, tests.reported_windows)


def _label_site_statuses(
    scanner: PairScanner, windows: CisWindows, codes: np.ndarray, diagnostics: Diagnostics
) -> pd.Series:
    """Return the `status` of every site. `codes` holds those of `windows.site_rows`."""
    site_ids = scanner.betas.sites
    has_position = scanner.variants.site_loci != MISSING_LOCUS
    statuses = np.where(has_position, "no_variants", "no_position").astype(object)
    statuses[windows.site_rows] = label_statuses(codes, site_ids[windows.site_rows], diagnostics)
    if len(untested_ids := site_ids[statuses == "no_variants"]):
        diagnostics.record_warning(
            "sites_without_variants",
            f"{len(untested_ids):,} sites have no variant to test in their window: "
            f"{format_name_list(untested_ids, 3)}.",
            item_count=len(untested_ids),
        )
    return pd.Series(statuses, site_ids, str)


def _expand_to_all_sites(tested_table: pd.DataFrame, site_ids: pd.Index) -> pd.DataFrame:
    """Add rows for the untested sites, in which counts are 0, flags false and the rest missing."""
    rows = pd.RangeIndex(len(site_ids))
    columns = {}
    for name, column in tested_table.items():
        if column.dtype in (np.dtype(bool), np.dtype(int)):
            columns[name] = column.reindex(rows, fill_value=column.dtype.type(0))
        else:
            columns[name] = column.reindex(rows)
    return pd.DataFrame(columns).set_axis(site_ids)
