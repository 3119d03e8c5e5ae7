"""The result of `meqtl`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from jaxtca.cell_type_calls.findings import Findings
from jaxtca.data.aliases import SitesLike
from jaxtca.data.lookup import find_sites
from jaxtca.errors import InputError
from jaxtca.io.genotypes import Dosages
from jaxtca.io.matrix import Matrix
from jaxtca.messages import format_name_list


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class MeQTLResult(Findings):
    """Each site's lead variant, and the cell types in which it has an effect.

    It has the attributes and methods of `Findings`.

    Attributes:
        fractions: The cell-type fractions of the samples that were analysed.
        factors: Those samples × the hidden factors that were adjusted for.
        pairs: The Parquet file of the pairs below `pairs_threshold`, if one was requested.
        betas: The open methylation matrix.
        dosages: The open genotypes.
        lead_variant_rows: For each site, the row of its lead variant in `dosages`, or −1 if the
            site was not tested.

    Example:
        >>> print(result.hits()[["variant", "distance", "pattern"]])  # doctest: +SKIP
    """

    fractions: pd.DataFrame
    factors: pd.DataFrame
    pairs: Path | None
    betas: Matrix
    dosages: Dosages
    lead_variant_rows: np.ndarray

    def by_genotype(self, site: SitesLike) -> pd.DataFrame:
        """Return each sample's methylation at a site, with its dosage of the lead variant.

        Args:
            site: One site ID.

        Returns:
            A table indexed by sample, with the columns `value` and `dosage`.

        Raises:
            InputError: If `site` is not exactly one site that was tested.

        Example:
            >>> samples = result.by_genotype(result.hits().index[0])  # doctest: +SKIP
            >>> means = samples.groupby("dosage")["value"].mean()  # doctest: +SKIP
        """
        rows = find_sites(site, self.table.index, "the results")
        if len(rows) > 1:
            raise InputError(f"Pass one site, not {len(rows):,}.")
        variant_rows = self.lead_variant_rows[rows]
        if variant_rows[0] < 0:
            status = self.table["status"].iloc[rows[0]]
            site_name = format_name_list(self.table.index[rows])
            raise InputError(f"The site {site_name} was not tested. Its status is {status!r}.")
        columns = {"value": self.betas.read(rows)[0], "dosage": self.dosages.read(variant_rows)[0]}
        return pd.DataFrame(columns, self.fractions.index)

    def format_summary_lines(self) -> list[str]:
        """Format the summary that `repr` shows, with the counts of artefacts, pairs and factors.

        Returns:
            The lines, without line terminators.
        """
        table = self.table
        artifact_count = (table["hit"] & table["probe_artefact"]).sum()
        return [
            *super().format_summary_lines(),
            f"hits with a variant at the CpG, which are likely artefacts: {artifact_count:,}",
            f"pairs tested: {table['variants'].sum():,}; hidden factors: {self.factors.shape[1]}",
        ]
