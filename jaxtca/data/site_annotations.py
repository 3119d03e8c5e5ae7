"""Look up sites' positions and genes in an Illumina manifest or another site table."""

import os

import numpy as np
import pandas as pd

from jaxtca.data.aliases import PathLike
from jaxtca.datasets.annotation import get_genomes, load_annotation
from jaxtca.datasets.platforms import find_platform
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.io.detect.coordinates import parse_locus_ids
from jaxtca.io.genome_builds import (
    GENOME_ATTRIBUTE,
    Genome,
    infer_build_from_positions,
    resolve_build,
    validate_genome,
)
from jaxtca.io.manifest_reader import read_manifest
from jaxtca.messages import Parameter, format_name_list

MASK_COLUMN = "masked"
# The cell of a site with several rows has their values, separated by ";".
_TRUE_PATTERN = r"(?i)(?:^|;)(?:true|t|yes|1|1\.0)(?:;|$)"


def resolve_site_table(
    site_table: pd.DataFrame | PathLike, genome: Genome | None, preferred_genome: str | None = None
) -> pd.DataFrame | PathLike:
    """Load the annotation of a platform's name. A file of that name takes precedence."""
    is_name = isinstance(site_table, str) and not os.path.isfile(site_table)
    if not is_name or (platform := find_platform(site_table)) is None:
        return site_table
    default_genome = preferred_genome if preferred_genome in get_genomes(platform) else None
    return load_annotation(platform.name, genome or default_genome)


def read_site_annotations(
    site_table: pd.DataFrame | PathLike,
    sites: pd.Index,
    diagnostics: Diagnostics,
    genome: Genome | None = None,
    preferred_genome: str | None = None,
) -> pd.DataFrame:
    """Return `chromosome`, `position`, `gene` and the other annotations that the table has.

    The result has one row for each of `sites`. Its positions count from 1, and `attrs["genome"]` is
    their build, or None. `site_table` may be a platform's name; `read_manifest` documents the
    arguments otherwise.
    """
    validate_genome(genome)
    if not isinstance(site_table, pd.DataFrame | str | os.PathLike):
        raise InputError(
            Parameter("site_table"),
            f" must be a DataFrame, a path or a platform, not {type(site_table)}.",
        )
    site_table = resolve_site_table(site_table, genome, preferred_genome)
    annotations, absent_ids, notes = read_manifest(site_table, sites, genome, preferred_genome)
    if MASK_COLUMN in annotations:
        labels = annotations[MASK_COLUMN].cat.categories.astype(str)
        annotations[MASK_COLUMN] = annotations[MASK_COLUMN].isin(
            labels[labels.str.contains(_TRUE_PATTERN)]
        )
    for note in notes:
        diagnostics.add_diagnostic(note)
    if len(absent_ids):
        diagnostics.record_warning(
            "sites_not_in_site_table",
            f"{len(absent_ids):,} sites are not in the site table: "
            f"{format_name_list(absent_ids, 3)}.",
            item_count=len(absent_ids),
        )
    return annotations


def find_site_annotations(
    site_table: pd.DataFrame | PathLike | None,
    sites: pd.Index,
    diagnostics: Diagnostics,
    genome: Genome | None = None,
    preferred_genome: str | None = None,
) -> pd.DataFrame | None:
    """Return `read_site_annotations`, with the positions in IDs such as chr22:17062614 as default.

    Returns None if there is no `site_table`, and the IDs are not loci.
    """
    validate_genome(genome)
    annotations = None
    if site_table is not None:
        annotations = read_site_annotations(
            site_table, sites, diagnostics, genome, preferred_genome
        )
    if annotations is not None and "position" in annotations:
        return annotations
    loci = parse_locus_ids(sites)
    if loci is None:
        return annotations
    positions = loci["position"].to_numpy(float, na_value=np.nan)
    evidence = infer_build_from_positions(loci["chromosome"], positions)
    build = resolve_build(evidence, "", genome, "the site IDs")
    annotations = loci if annotations is None else loci.join(annotations)
    annotations.attrs[GENOME_ATTRIBUTE] = None if build is None else build.name
    return annotations


def get_genome(annotations: pd.DataFrame | None) -> str | None:
    """Return the build of the positions in `annotations`, or None if it is unknown."""
    return None if annotations is None else annotations.attrs.get(GENOME_ATTRIBUTE)
