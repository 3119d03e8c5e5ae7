"""`load_annotation`: the positions, genes, islands and recommended mask of an array's probes."""

import pandas as pd

from jaxtca.datasets.download import FileUnavailableError, fetch_file
from jaxtca.datasets.platforms import PLATFORM_NAMES, PinnedFile, Platform, find_platform
from jaxtca.errors import InputError
from jaxtca.io.detect.header import canonicalize_column_name
from jaxtca.messages import Parameter

CONTROL_PREFIX = "ctl"
# These probes measure a genotype (rs) or a somatic mutation (nv), and not methylation.
VARIANT_PREFIXES = ("rs", "nv")

_CREDIT = "Zhou W, Laird PW and Shen H (2017), Nucleic Acids Research 45:e22"
# From the canonical name of a published column to its name here.
_COLUMN_NAMES = {
    "probeid": "site",
    "cpgchrm": "chromosome",
    "cpgbeg": "start",
    "genesuniq": "gene",
    "cgiposition": "island",
    # The layout of 2022 has a row for every probe, and the later one only for those with a fault.
    "maskgeneral": "masked",
    "mgeneral": "masked",
}


def load_annotation(platform: str, genome: str | None = None) -> pd.DataFrame:
    """Load the site table of an array, downloading its files on first use.

    Args:
        platform: "EPICv2", "EPIC", "HM450" (or "450K"), "MSA", "HM27" (or "27K"), "MM285" (or
            "mouse") or "Mammal40", in any letter case.
        genome: "hg38", or "hg19" for the first three and HM27. By default hg38, or mm10 for MM285.

    Returns:
        By probe: `chromosome`, `position` (of the C, counted from 1), `gene`, `island` (the
        relation to a CpG island) and `masked`, which marks cross-reactive probes, those over a
        common SNP, and genotyping probes. Mammal40 has no genes, islands or published mask.
        `attrs` has the `genome`, and the study to cite as `credit`.

    Raises:
        InputError: If `platform` is unknown or has no annotation for `genome`, or if a file is
            unavailable or has the wrong checksum.

    Example:
        >>> site_table = jaxtca.datasets.load_annotation("EPICv2", genome="hg38")  # doctest: +SKIP
        >>> usable_sites = site_table.index[~site_table["masked"]]  # doctest: +SKIP
    """
    spec = find_platform(platform)
    if spec is None:
        raise InputError(f"There is no platform {platform!r}. The platforms are {PLATFORM_NAMES}.")
    genome = genome or spec.genome
    if genome not in (genomes := get_genomes(spec)):
        raise InputError(
            f"{spec.name} has no annotation for ",
            Parameter("genome", genome),
            f", only for {' and '.join(genomes)}.",
        )
    table = _read_by_site(spec.genes[genome]) if spec.genes else _read_coordinates(spec)
    if "island" in table:
        table["island"] = _fill_open_sea(table)
    elif genome != spec.genome:
        # The relation to an island is published only for the default build.
        default_table = _read_by_site(spec.genes[spec.genome])
        if "island" in default_table:
            table["island"] = _fill_open_sea(default_table)
    masked_ids = table.index[:0]
    if spec.mask is not None:
        mask = _read_by_site(spec.mask)
        masked_ids = mask.index[mask["masked"].eq("TRUE")]
    # A probe that maps nowhere may be only in the mask.
    table = table.reindex(table.index.append(masked_ids[~masked_ids.isin(table.index)]))
    table = table[~table.index.str.startswith(CONTROL_PREFIX)]
    table = table.assign(
        position=pd.to_numeric(table["start"].mask(table["chromosome"].isna())).astype("Int64") + 1,
        masked=table.index.isin(masked_ids) | table.index.str.startswith(VARIANT_PREFIXES),
    )
    names = ("chromosome", "position", "gene", "island", "masked")
    table = table[[name for name in names if name in table]]
    table.attrs = {"genome": genome, "platform": spec.name, "credit": _CREDIT}
    return table


def get_genomes(platform: Platform) -> list[str]:
    """Return the builds for which `platform` has an annotation."""
    return sorted({platform.genome, *platform.genes})


def load_chromosomes(platform: Platform) -> pd.Series:
    """Load each probe's chromosome from the smallest available file.

    Raises:
        FileUnavailableError: If no file with positions can be obtained.
    """
    try:
        return _read_coordinates(platform)["chromosome"]
    except FileUnavailableError:
        if not platform.genes:
            raise
        return _read_by_site(platform.genes[platform.genome])["chromosome"]


def _fill_open_sea(table: pd.DataFrame) -> pd.Series:
    return table["island"].mask(table["island"].isna() & table["chromosome"].notna(), "OpenSea")


def _read_coordinates(platform: Platform) -> pd.DataFrame:
    coordinates = _read_columns(platform.coordinates)
    return _index_by_site(coordinates.assign(site=_read_columns(platform.addresses)["site"]))


def _read_by_site(file: PinnedFile) -> pd.DataFrame:
    return _index_by_site(_read_columns(file))


def _index_by_site(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop_duplicates("site").set_index("site")


def _read_columns(file: PinnedFile) -> pd.DataFrame:
    """Read the columns of `_COLUMN_NAMES` as text."""
    table = pd.read_csv(
        fetch_file(*file),
        sep="\t",
        usecols=lambda name: canonicalize_column_name(name) in _COLUMN_NAMES,
        dtype=str,
    )
    return table.rename(columns=lambda name: _COLUMN_NAMES[canonicalize_column_name(name)])
