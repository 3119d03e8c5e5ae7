"""The arguments that several commands share.

A single flag is a type alias. A group of flags is a frozen record, which Cyclopts flattens into the
command's flags. The help text is the alias's `help`, or the docstring of the parameter or field.
"""

import os
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter, validators

from jaxtca.cli.converters import (
    declare_flag,
    declare_list_flag,
    parse_cell_type_map,
    parse_clusters,
    parse_count_or_auto,
    parse_formula,
    parse_missing_codes,
)

FRACTIONS_GROUP = Group.create_ordered(
    "Cell fractions (one is required)", validator=validators.LimitedChoice(1, 1)
)
_MODEL_GROUP = Group.create_ordered("Model")
_DEPENDENCE_GROUP = Group.create_ordered("Dependence between samples")
_OUTPUT_GROUP = Group.create_ordered("Output")
_ENGINE_GROUP = Group.create_ordered("Computation")

type BetasArgument = Annotated[str, Parameter(help="The matrix of sites × samples.")]
type ModelArgument = Annotated[
    str, Parameter(help="A model saved by `jaxtca fit` or `jaxtca ewas`.")
]

type TableFlag = Annotated[str, declare_flag("TABLE")]
type OptionalTableFlag = Annotated[str | None, declare_flag("TABLE")]
type IntegerFlag = Annotated[int, declare_flag("N")]
type OptionalIntegerFlag = Annotated[int | None, declare_flag("N")]
type NumberFlag = Annotated[float, declare_flag("NUMBER")]
type OptionalNumberFlag = Annotated[float | None, declare_flag("NUMBER")]
type ChoiceFlag[T] = Annotated[T, declare_flag("CHOICE")]
type ColumnFlag = Annotated[str, declare_flag("COLUMN")]
type FormulaFlag = Annotated[str | None, declare_flag("FORMULA", parse_formula)]
type SitesFlag = Annotated[list[str] | None, declare_list_flag("SITE")]
type CellTypesFlag = Annotated[list[str] | None, declare_list_flag("TYPE")]
type CellTypeMapFlag = Annotated[
    dict[str, list[str]] | None, declare_flag("NAME=TYPE,TYPE", parse_cell_type_map)
]

type DeconvolutionMethodFlag = ChoiceFlag[Literal["auto", "robust", "projection"]]
type TextFormatFlag = ChoiceFlag[Literal["csv", "csv.gz", "tsv", "tsv.gz"] | None]
type ScaleFlag = Annotated[
    ChoiceFlag[Literal["beta", "m", "percent", "unbounded"]],
    Parameter(
        help="The values of BETAS: betas, M-values or percentages to convert, or unbounded data."
    ),
]
type SeedFlag = Annotated[int, declare_flag("N", help="The seed of the random number generator.")]
type FdrFlag = Annotated[
    float, declare_flag("RATE", help="The false discovery rate of hits and of cell-type calls.")
]
type SiteTableFlag = Annotated[
    str | None,
    declare_flag(
        "TABLE",
        alias="--manifest",
        help="A platform such as EPICv2, EPIC or 450K, whose annotation is downloaded; an Illumina "
        "manifest; or any table of positions or genes by site.",
    ),
]
type GenomeFlag = Annotated[
    ChoiceFlag[Literal["hg19", "hg38"] | None],
    Parameter(
        help="The genome build. It selects the positions of a manifest that has two, and an input "
        "in another build is rejected. By default it is detected."
    ),
]
type ReferenceLevelFlag = Annotated[
    str | None,
    declare_flag("LEVEL", help="The phenotype level with which the other levels are compared."),
]
type MissingCodesFlag = Annotated[
    list[str] | dict[str, list[str]] | None,
    declare_list_flag(
        "CODE",
        parse_missing_codes,
        help="Sample sheet values that denote missing data: -9 for all columns, or age=-9,999 for "
        "one. age= states that the column has none.",
    ),
]
type ClustersFlag = Annotated[
    str | list[str] | None,
    declare_list_flag(
        "COLUMN",
        parse_clusters,
        group=_DEPENDENCE_GROUP,
        help="Columns that group correlated samples, such as a person or a chip. auto detects "
        "them, and none treats all samples as independent.",
    ),
]
type HiddenFactorsFlag = Annotated[
    int | Literal["auto"],
    declare_flag(
        "N",
        parse_count_or_auto,
        group=_DEPENDENCE_GROUP,
        show_choices=False,
        help="The number of latent factors to adjust for. auto estimates it.",
    ),
]


@Parameter(name="*", group=_OUTPUT_GROUP)
@dataclass(frozen=True, kw_only=True)
class OutputFlags:
    """Where a command writes its result."""

    out: Annotated[str, declare_flag("PATH")]
    """The output file or directory, as described above."""
    overwrite: bool = False
    """Replace an earlier result of the same command. An input is never replaced."""


@Parameter(name="*", group=_ENGINE_GROUP)
@dataclass(frozen=True, kw_only=True)
class EngineFlags:
    """How and where a command computes."""

    precision: ChoiceFlag[Literal["float32", "float64"]] = "float32"
    """The floating-point type on the device."""
    block_size: OptionalIntegerFlag = None
    """The number of sites in a block. By default it is fitted to the device's memory."""
    device: ChoiceFlag[Literal["cpu", "gpu"] | None] = None
    """By default all GPUs, or the CPU if there is none."""
    scheduler: Annotated[str | None, declare_flag("ADDRESS")] = None
    """Compute on the workers of this Dask scheduler."""
    restart: bool = False
    """Discard the checkpoint of an interrupted run instead of resuming it."""


@Parameter(name="*", group=_MODEL_GROUP)
@dataclass(frozen=True, kw_only=True)
class DesignFlags:
    """The covariates and cell types. Each field is a keyword of `fit`, `ewas` and `meqtl`."""

    cell_covariates: FormulaFlag = None
    """Covariates with an effect in each cell type, such as "age + sex"."""
    global_covariates: FormulaFlag = None
    """Covariates with an effect on the bulk value, such as plate."""
    limit_to: CellTypeMapFlag = None
    """Restrict the cell covariate NAME to these cell types."""
    merge_cell_types: CellTypeMapFlag = None
    """Treat these cell types as one, called NAME."""

    def build_keywords(self) -> dict[str, Any]:
        """Return the keyword arguments that the flags stand for."""
        maps = {"limit_to": self.limit_to or {}, "merge_cell_types": self.merge_cell_types or {}}
        return asdict(self) | maps


@Parameter(name="*", group=_MODEL_GROUP)
@dataclass(frozen=True, kw_only=True)
class ModelFlags(DesignFlags):
    """The design and its estimation. Each field is a keyword of `fit` and `ewas`."""

    method: ChoiceFlag[Literal["shrunk", "ml"]] = "shrunk"
    """Priors estimated across sites, or the paper's maximum likelihood."""
    tau: OptionalNumberFlag = None
    """The standard deviation of the measurement noise. By default it is estimated."""
    constrain_mu: bool = False
    """Constrain the cell types' means to [0, 1]."""
    refit_fractions: bool = False
    """Re-estimate the fractions before the fit."""
    refit_sites: SitesFlag = None
    """Site IDs, or a file of them, for --refit-fractions. By default ReFACTor selects them."""
    seed: SeedFlag = 0

    def build_keywords(self) -> dict[str, Any]:
        """Return the keyword arguments that the flags stand for, reading any file of site IDs."""
        return super().build_keywords() | {"refit_sites": read_site_ids(self.refit_sites)}


DEFAULT_ENGINE = EngineFlags()
DEFAULT_DESIGN = DesignFlags()
DEFAULT_MODEL = ModelFlags()


def read_site_ids(values: list[str] | None) -> list[str] | None:
    """Expand the values of a `SitesFlag` to site IDs.

    A value is an ID, several separated by commas, a `.txt` file with one ID on each line, or a
    table indexed by site such as `hits.csv`.
    """
    from jaxtca.data.lookup import read_ids

    if values is None:
        return None
    return [
        site
        for value in values
        for site in (read_ids(value) if os.path.isfile(value) else value.split(","))
    ]
