"""Reference panels and an example cohort, from the R packages that publish them."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaxtca.datasets.download import fetch_file
from jaxtca.errors import InputError
from jaxtca.io.detect.ids import build_id_index


class UpstreamPackage(NamedTuple):
    """An R package that publishes data, and the URL path of its data at a pinned commit."""

    name: str
    licence: str
    url_path: str


_EWASTOOLS = UpstreamPackage(
    "ewastools", "Unlicense", "hhhh5/ewastools/8e92bc59fb20039ac7a468f1ce37122f717427c9/data"
)
_EPIDISH = UpstreamPackage(
    "EpiDISH", "GPL-2", "bioc/EpiDISH/150c50f1a745961062b2e573622a1a3cc89835ee/data"
)
_CETYGO = UpstreamPackage(
    "CETYGO", "Artistic-2.0", "ejh243/CETYGO/78a050cf8baf1347ad263e27d4d87d7598b8f6f4/data"
)
_PLANET = UpstreamPackage(
    "planet", "GPL-2", "wvictor14/planet/e0e5c23e8f788d3fe112d6d33a5c9b25a021ec23/data"
)
_OMICWAS = UpstreamPackage(
    "omicwas", "GPL-3", "fumi-github/omicwas/1852179a55f06ed37748f57a8c3215144f194f68/data"
)

_MIDDLETON = "Middleton LYM et al. (2022), Epigenetics 17:161–177"
_LUO = "Luo Q et al. (2023), Genome Medicine 15:59, with data of Salas et al. (2022)"
_YUAN = "Yuan V et al. (2021), BMC Genomics 22:6"


class PanelSpec(NamedTuple):
    """The description and location of a reference panel.

    Attributes:
        tissue: The tissue whose cell types it has.
        study: The publication to cite.
        source: The package that publishes the file.
        file: The file's name.
        sha256: The file's hash.
        part: For an R file with several panels, the name of the list and the index in it.
    """

    tissue: str
    study: str
    source: UpstreamPackage
    file: str
    sha256: str
    part: tuple[str, int] | None = None


class ExampleDataset(NamedTuple):
    """The inputs of an analysis.

    Attributes:
        betas: Sites × samples.
        fractions: Samples × cell types.
        samples: The sample sheet.
    """

    betas: pd.DataFrame
    fractions: pd.DataFrame
    samples: pd.DataFrame

    def __repr__(self) -> str:
        return (
            f"<Dataset: {len(self.betas):,} sites × {len(self.samples):,} samples\n"
            f"  cell types: {', '.join(self.fractions.columns)}\n"
            f"  sample sheet: {', '.join(self.samples.columns)}\n"
            f"  {self.betas.attrs['credit']}>"
        )


PANELS = {
    "Salas": PanelSpec(
        "adult blood",
        "Salas LA et al. (2018), Genome Biology 19:64",
        _EWASTOOLS,
        "Salas.txt",
        "e1b7b6923ca8f0b5d9a60b7516f7c15b3b8c43bd4056983339acc5b12ecfc03a",
    ),
    "Reinius": PanelSpec(
        "adult blood",
        "Reinius LE et al. (2012), PLoS ONE 7:e41361",
        _EWASTOOLS,
        "Reinius.txt",
        "73dc0525522dc3226bc6aa16e5ee3f79b450a73dcd2a631f815d37b9a2f2dd15",
    ),
    "Mill": PanelSpec(
        "adult blood",
        "Mill",
        _EWASTOOLS,
        "Mill.txt",
        "843797ad8a29e8ff0e2b47e1467be8a2bb2f0b1827057010c1c7f70425fd1e3e",
    ),
    "blood12": PanelSpec(
        "adult blood",
        _LUO,
        _EPIDISH,
        "cent12CT.m.rda",
        "4a6bc14ab354242f9be49824366bbecba5ee851626880ee00a66c2c7ac47c469",
    ),
    "blood12-450k": PanelSpec(
        "adult blood",
        _LUO,
        _EPIDISH,
        "cent12CT450k.m.rda",
        "9bbf8979e3e4729c3777162ce31ca4938c8c6608b0a37f182995c7bffa84d555",
    ),
    "UniLIFE": PanelSpec(
        "blood of any age",
        "Guo X et al. (UniLIFE)",
        _EPIDISH,
        "centUniLIFE.m.rda",
        "eeae8b6fe8d0355333c0fe0338ee4036d67cdb84e774a96bb69cbdd908ab42ba",
    ),
    "Bakulski": PanelSpec(
        "cord blood",
        "Bakulski KM et al. (2016), Epigenetics 11:354–362",
        _EWASTOOLS,
        "Bakulski.txt",
        "ee42a95aa3bba445359ca25bd0f86b68bdc8e823b60c6373caec10714a1a7396",
    ),
    "Gervin": PanelSpec(
        "cord blood",
        "Gervin K et al. (2016), Epigenetics 11:690–698",
        _EWASTOOLS,
        "Gervin.txt",
        "c02c12f0c6cdb271d44bdd32fb26510a2bae9be1bb99a1dc21e733dfbd03fb65",
    ),
    "Lin": PanelSpec(
        "cord blood",
        "Lin X et al. (2018), Epigenetics 13:941–958",
        _EWASTOOLS,
        "Lin.txt",
        "b5c73606a3b56bc1b50c6c56332dc24d857aff1261e1cc12c94742486054590e",
    ),
    "deGoede": PanelSpec(
        "cord blood",
        "de Goede OM et al. (2015), Clinical Epigenetics 7:95",
        _EWASTOOLS,
        "deGoede.txt",
        "f57cd60b009ccc35de0b13c70e7c119a7fefd4293e45b082d017f32a3160053d",
    ),
    "saliva": PanelSpec(
        "saliva",
        _MIDDLETON,
        _EWASTOOLS,
        "saliva.txt",
        "0fe971e024639dcebbfcab7d66e780d1fc6eaa9c18d7a715154c902448378c1c",
    ),
    "salivaEPIC": PanelSpec(
        "saliva",
        _MIDDLETON,
        _EWASTOOLS,
        "salivaEPIC.txt",
        "a1ac589d8857d60f6d1eeb64f6c4cf9abcb886e6e9b04434b4e76978d90abaea",
    ),
    "EpiFibIC": PanelSpec(
        "epithelial tissues",
        "Zheng SC et al. (2018), Epigenomics 10:925–940",
        _EPIDISH,
        "centEpiFibIC.m.rda",
        "5bd51e4c9d8727d1cf443dbcb7709a42190a81904c7079c604f6e83a60fd63e1",
    ),
    "placenta-first": PanelSpec(
        "placenta",
        _YUAN,
        _PLANET,
        "plCellCpGsFirst.rda",
        "d25d5bc371bb23da5187342a32b215f7ff0ed3728ab19396307c007ccd2891de",
    ),
    "placenta-third": PanelSpec(
        "placenta",
        _YUAN,
        _PLANET,
        "plCellCpGsThird.rda",
        "70a5b009850acb79e996860ea1db42f8f19e29bf3e2c9ea0d96f6a46ca4085d0",
    ),
}
PANELS |= {
    f"brain-{selection}-{number}": PanelSpec(
        "cortex",
        "Hannon E et al. (2024), BMC Biology 22:17",
        _CETYGO,
        "modelBrainCoef.rda",
        "e3f13f421b6799e41ffd6d2ef867956d5f28b3b479660669cdb62a10f1ea03ab",
        (selection, number - 1),
    )
    for selection in ("IDOL", "ANOVA")
    for number in range(1, 9)
    if (selection, number) != ("IDOL", 3)  # not published upstream
}


def panel(name: str) -> pd.DataFrame:
    """Load a reference panel, downloading it on first use.

    Args:
        name: A key of `PANELS`, in any letter case.

    Returns:
        Betas, marker sites × cell types. `attrs["credit"]` has the study to cite and the licence.

    Raises:
        InputError: If `name` is unknown, or the file is unavailable or has the wrong checksum.

    Example:
        >>> reference = jaxtca.datasets.panel("Salas")  # doctest: +SKIP
        >>> credit = reference.attrs["credit"]  # doctest: +SKIP
    """
    spec = _get_panel_spec(name)
    path = fetch_file(f"{spec.source.url_path}/{spec.file}", spec.sha256)
    if path.suffix == ".txt":
        table = pd.read_csv(path, sep=" ")
    else:
        r_object = _read_r_dataset(path)
        if spec.part is not None:
            list_name, index = spec.part
            r_object = r_object[list_name][index]
        table = r_object.to_pandas()
    return _build_frame(table, "site", "cell_type", _format_credit(spec.study, spec.source))


def arthritis() -> ExampleDataset:
    """Load 500 sites in the whole blood of 658 people, downloading them on first use.

    Returns:
        The betas, fractions and sample sheet. `disease` is 1 for rheumatoid arthritis and 0 for
        controls. Each table's `attrs["credit"]` has the study to cite and the licence.

    Raises:
        InputError: If the file is unavailable or has the wrong checksum.

    Example:
        >>> betas, fractions, samples = jaxtca.datasets.arthritis()  # doctest: +SKIP
        >>> betas.shape  # doctest: +SKIP
        (500, 658)
    """
    sha256 = "53a605584a52a2ff46d329215342d2b1f0d11fef0ba0b5626845089b0a861062"
    tables = _read_r_dataset(fetch_file(f"{_OMICWAS.url_path}/GSE42861small.RData", sha256))
    credit = _format_credit(
        "Liu Y et al. (2013), Nature Biotechnology 31:142–147 (GEO GSE42861)", _OMICWAS
    )
    sample_sheet = _build_frame(tables["X"].join(tables["C"]), "sample", "column", credit)
    return ExampleDataset(
        betas=_build_frame(tables["Y"].to_pandas(), "site", "sample", credit),
        fractions=_build_frame(tables["W"], "sample", "cell_type", credit),
        samples=sample_sheet.rename_axis(columns=None),
    )


def _get_panel_spec(name: str) -> PanelSpec:
    names_by_tissue: dict[str, list[str]] = {}
    for panel_name, spec in PANELS.items():
        if panel_name.casefold() == str(name).casefold():
            return spec
        names_by_tissue.setdefault(spec.tissue, []).append(panel_name)
    listing = "; ".join(
        f"{', '.join(names)} ({tissue})" for tissue, names in names_by_tissue.items()
    )
    raise InputError(f"There is no file or panel named {name!r}. The panels are {listing}.")


def _read_r_dataset(path: Path) -> Any:
    """Read the only object of an R package's data file, which has the file's name."""
    import rdata

    return rdata.read_rda(path)[path.stem]


def _format_credit(study: str, source: UpstreamPackage) -> str:
    return f"{study}, as prepared for {source.name} ({source.licence})"


def _build_frame(table: pd.DataFrame, row_axis: str, column_axis: str, credit: str) -> pd.DataFrame:
    """Convert `table` to floats with string labels, and name its axes."""
    index = build_id_index(pd.Index([str(label) for label in table.index]), row_axis)
    columns = build_id_index(pd.Index([str(label) for label in table.columns]), column_axis)
    frame = pd.DataFrame(table.to_numpy(float), index, columns)
    frame.attrs["credit"] = credit
    return frame
