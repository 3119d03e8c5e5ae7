"""The screen's groups, covariates, genes and site positions, aligned with the betas by ID."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.data.aliases import BetasLike, CovariatesLike, MissingCodes, PathLike, Scale, TableLike
from jaxtca.data.covariate_basis import CovariateBasis, build_covariate_basis
from jaxtca.data.covariates import read_covariates
from jaxtca.data.dataset import FRACTIONS, MethylationDataset, open_dataset
from jaxtca.data.fraction_table import clean_fractions
from jaxtca.data.phenotype import read_values
from jaxtca.data.site_annotations import find_site_annotations, read_site_annotations
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.io.genome_builds import Genome
from jaxtca.messages import Parameter, format_name_list, list_private_names

type GenesLike = PathLike | pd.DataFrame | pd.Series | Mapping[str, str] | Sequence[str]

MAX_GROUPS = 32
NO_GENE = "(no gene)"

# The key of the group labels in `MethylationDataset.tables`.
_GROUPS = "groups"
# With fewer degrees of freedom, the residuals have no distribution to compare.
_MIN_RESIDUAL_DF = 10


class GroupedSamples(NamedTuple):
    """The samples to screen, in the order of the betas.

    Attributes:
        dataset: The samples that have a group, all covariates and fractions.
        labels: Their groups, as a categorical Series.
        basis: The basis of the intercept, the covariates and the fractions.
        adjusted_for: The names of the covariate terms, for the provenance.
    """

    dataset: MethylationDataset
    labels: pd.Series
    basis: CovariateBasis
    adjusted_for: list[str]


def read_grouped_samples(
    betas: BetasLike,
    groups: str | TableLike,
    diagnostics: Diagnostics,
    *,
    samples: TableLike | None,
    covariates: CovariatesLike,
    fractions: TableLike | None,
    scale: Scale,
    missing_codes: MissingCodes,
) -> GroupedSamples:
    """Open the dataset, and exclude the samples that lack a group, a covariate or fractions."""
    if groups is None:
        raise InputError(
            Parameter("groups"), " must be a Series by sample, an array, or a column name."
        )
    if isinstance(groups, pd.Categorical):
        groups = np.asarray(groups)
    tables = {_GROUPS: None if isinstance(groups, str) else groups, FRACTIONS: fractions}
    dataset = open_dataset(betas, diagnostics, samples=samples, tables=tables, scale=scale)
    # An array of covariates is aligned by position, so it is read against the full sheet.
    full_sheet = dataset.sheet
    labels = _read_labels(groups, dataset, diagnostics, missing_codes)
    _validate_groups(labels)
    dataset = dataset.select_samples(labels.index)

    fraction_table = None
    if fractions is not None:
        fraction_table = clean_fractions(dataset.tables[FRACTIONS], None, diagnostics)
        dataset = dataset.select_samples(fraction_table.index)

    complete_cases = read_covariates(
        [covariates],
        dataset.matrix,
        full_sheet,
        diagnostics,
        missing_codes=missing_codes,
        fractions=fraction_table,
    )
    columns = complete_cases.columns()
    adjusted_for = complete_cases.terms
    if fraction_table is not None:
        # The fractions sum to 1, so the last is collinear with the others and the intercept.
        columns = pd.concat([columns, fraction_table.loc[columns.index].iloc[:, :-1]], axis=1)
        adjusted_for = [*adjusted_for, "cell fractions"]
    dataset = dataset.select_samples(columns.index)

    labels = labels.loc[dataset.sheet.index].cat.remove_unused_categories()
    _validate_groups(labels)
    basis = build_covariate_basis(columns)
    _validate_covariates(basis, labels, diagnostics)
    return GroupedSamples(dataset, labels, basis, adjusted_for)


def _read_labels(
    groups: str | TableLike,
    dataset: MethylationDataset,
    diagnostics: Diagnostics,
    missing_codes: MissingCodes,
) -> pd.Series:
    source: str | pd.Series
    if isinstance(groups, str):
        if dataset.sheet.columns.empty:
            raise InputError(
                Parameter("groups", groups),
                " names a column, but there is no sample sheet. Set ",
                Parameter("samples"),
                ".",
            )
        source = groups
    else:
        table = dataset.tables[_GROUPS]
        if table.shape[1] != 1:
            raise InputError(Parameter("groups"), f" must have one column, not {table.shape[1]}.")
        source = table.iloc[:, 0].rename(getattr(groups, "name", None) or "group")
    return read_values(
        source,
        dataset.sheet,
        diagnostics,
        role="grouping",
        categorical=True,
        missing_codes=missing_codes,
    )


def _validate_groups(labels: pd.Series) -> None:
    names = labels.cat.categories
    if len(names) < 2:
        actual = f"only one group, {format_name_list(names)}" if len(names) else "no group"
        raise InputError(f"Screening requires at least two groups, but the samples have {actual}.")
    if len(names) > MAX_GROUPS or len(names) == len(labels) > 2:
        raise InputError(
            f"The {len(labels):,} samples have {len(names):,} groups "
            f"({format_name_list(names, 3)}). Screening accepts at most {MAX_GROUPS} groups, and "
            "not a separate group for every sample. Bin a continuous variable first."
        )


def _validate_covariates(
    basis: CovariateBasis, labels: pd.Series, diagnostics: Diagnostics
) -> None:
    if len(basis.dropped):
        diagnostics.record_warning(
            "covariates_redundant",
            f"Dropped {len(basis.dropped):,} covariates that are constant or redundant",
            list_private_names(basis.dropped),
            ".",
            item_count=len(basis.dropped),
        )
    column_count = len(basis.names) - 1
    if not column_count:
        return
    group_count = len(labels.cat.categories)
    min_sample_count = group_count + column_count + _MIN_RESIDUAL_DF
    if len(labels) < min_sample_count:
        raise InputError(
            f"{len(labels):,} samples are too few for {group_count} groups and {column_count} "
            f"columns of covariates and fractions: the screen requires {min_sample_count}, to "
            f"leave {_MIN_RESIDUAL_DF} residual degrees of freedom."
        )
    indicators = pd.get_dummies(labels, drop_first=True, dtype=float)
    if collinear_names := basis.find_collinear_columns(indicators):
        raise InputError(
            f"The groups of {labels.name!r} are collinear with "
            f"{format_name_list(collinear_names)}, so no difference would remain after adjustment. "
            "Remove those from ",
            Parameter("covariates"),
            ". If they identify people or chips, move them to ",
            Parameter("clusters"),
            ".",
        )


def read_genes(genes: GenesLike, sites: pd.Index, diagnostics: Diagnostics) -> pd.Series:
    """Return each site's gene as a categorical Series: the first, if several are listed."""
    if isinstance(genes, Mapping | pd.Series):
        genes = pd.Series(genes).rename_axis("site").rename("gene").reset_index()
    elif not isinstance(genes, pd.DataFrame | str | os.PathLike):
        if np.shape(genes) != (len(sites),):
            raise InputError(
                Parameter("genes"),
                f" has no site IDs, so it is aligned by position, but its shape is "
                f"{np.shape(genes)} and there are {len(sites):,} sites.",
            )
        genes = pd.DataFrame({"site": sites, "gene": list(genes)})
    table = read_site_annotations(genes, sites, diagnostics)
    if "gene" not in table or table["gene"].isna().all():
        raise InputError(Parameter("genes"), " has no gene for any site of the betas.")
    first_genes = table["gene"].astype(object).str.replace(r";.*", "", regex=True)
    if missing_count := first_genes.isna().sum():
        diagnostics.record_warning(
            "sites_missing_gene",
            f"{missing_count:,} sites have no gene, and share one P0 as {NO_GENE!r}.",
            item_count=missing_count,
        )
    return first_genes.fillna(NO_GENE).astype("category")


def read_site_positions(
    site_table: PathLike | pd.DataFrame | None,
    sites: pd.Index,
    genome: Genome | None,
    spatial: bool,
    diagnostics: Diagnostics,
) -> pd.DataFrame:
    """Return the annotations of `sites`, which must include positions for the spatial prior."""
    annotations = find_site_annotations(site_table, sites, diagnostics, genome)
    if annotations is None:
        annotations = pd.DataFrame(index=sites)
    if spatial and ("position" not in annotations or annotations["position"].isna().all()):
        raise InputError(
            Parameter("spatial", True),
            " requires ",
            Parameter("site_table"),
            " with each site's chromosome and position.",
        )
    return annotations
