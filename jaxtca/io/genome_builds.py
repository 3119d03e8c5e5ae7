"""Identify the genome build of an input, from what it states or from its positions."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

import numpy as np
import pandas as pd

from jaxtca.errors import InputError
from jaxtca.io.chromosomes import normalize_chromosome
from jaxtca.messages import Parameter

type Genome = Literal["hg19", "hg38"]

# The key of a site table's `attrs` that names its build.
GENOME_ATTRIBUTE = "genome"
HUMAN_BUILDS = ("hg18", "hg19", "hg38")

_BUILD_NAME_PATTERNS = {
    "hg18": r"hg18|(ncbi|b)36",
    "hg19": r"hg19|(grch|ncbi|b)37|hs37d5|g1k_v37",
    "hg38": r"hg38|(grch|b)38|hs38(dh|d1)?|assembly38",
    "mm10": r"mm10|grcm38",
    "mm39": r"mm39|grcm39",
}
_CHROMOSOMES = (*map(str, range(1, 23)), "X", "Y")
# The lengths of `_CHROMOSOMES` in GRCh37 and GRCh38, from the Genome Reference Consortium.
_CHROMOSOME_LENGTHS = {
    "hg19": (
        *(249250621, 243199373, 198022430, 191154276, 180915260, 171115067, 159138663, 146364022),
        *(141213431, 135534747, 135006516, 133851895, 115169878, 107349540, 102531392, 90354753),
        *(81195210, 78077248, 59128983, 63025520, 48129895, 51304566, 155270560, 59373566),
    ),
    "hg38": (
        *(248956422, 242193529, 198295559, 190214555, 181538259, 170805979, 159345973, 145138636),
        *(138394717, 133797422, 135086622, 133275309, 114364328, 107043718, 101991189, 90338345),
        *(83257441, 80373285, 58617616, 64444167, 46709983, 50818468, 156040895, 57227415),
    ),
}


class BuildEvidence(NamedTuple):
    """The build of an input.

    Attributes:
        name: The build's UCSC name.
        source: What shows it, to complete "according to".
    """

    name: str
    source: str


def validate_genome(genome: object) -> None:
    """Raise `InputError` unless `genome` is None, "hg19" or "hg38"."""
    if genome is not None and genome not in get_args(Genome.__value__):
        raise InputError(Parameter("genome"), f" must be 'hg19' or 'hg38', not {genome!r}.")


def parse_build_name(text: str) -> str | None:
    """Return the UCSC name of the one build that `text` mentions, or None.

    Illumina's manifests give only the number, such as "37".
    """
    text = re.sub(r"^(3[678])(\.\d+)?$", r"b\1", text.strip().lower())
    names = [
        name
        for name, pattern in _BUILD_NAME_PATTERNS.items()
        if re.search(rf"(?<![a-z0-9])({pattern})(?![a-z0-9])", text)
    ]
    return names[0] if len(names) == 1 else None


def infer_build_from_lengths(lengths: Mapping[str, int]) -> BuildEvidence | None:
    """Return the build whose chromosomes have exactly these lengths, if there is one."""
    named_lengths = {(normalize_chromosome(label), length) for label, length in lengths.items()}
    for name, build_lengths in _CHROMOSOME_LENGTHS.items():
        if not named_lengths.isdisjoint(zip(_CHROMOSOMES, build_lengths, strict=True)):
            return BuildEvidence(name, "the contig lengths in the header")
    return None


def infer_build_from_positions(
    chromosomes: pd.Series, positions: np.ndarray
) -> BuildEvidence | None:
    """Return the build whose chromosomes contain all `positions`, if the other's do not.

    Each build has chromosomes that are 1 to 2 Mb longer than the other's, so an array or a
    genome-wide set of variants is always identified.
    """
    maxima = pd.Series(positions).groupby(chromosomes.array, observed=True).max()
    maxima = maxima.groupby(maxima.index.map(normalize_chromosome).astype(str)).max()
    maxima = maxima.reindex(_CHROMOSOMES)
    is_beyond_end = {
        name: maxima > np.array(lengths) for name, lengths in _CHROMOSOME_LENGTHS.items()
    }
    excluded = [name for name, mask in is_beyond_end.items() if mask.any()]
    if len(excluded) != 1:
        return None
    (name,) = _CHROMOSOME_LENGTHS.keys() - excluded
    chromosome = is_beyond_end[excluded[0]].idxmax()
    return BuildEvidence(
        name, f"position {chromosome}:{maxima[chromosome]:.0f}, which {excluded[0]} lacks"
    )


def resolve_build(
    evidence: BuildEvidence | None, file_name: str, genome: Genome | None, input_name: str
) -> BuildEvidence | None:
    """Return an input's build: from its content, else from `genome`, else from its file name.

    Raises:
        InputError: If the `evidence` of its content contradicts `genome`.
    """
    if evidence is not None:
        if genome not in (None, evidence.name):
            raise InputError(
                Parameter("genome", genome),
                f" was given, but the positions of {input_name} are in {evidence.name}, according "
                f"to {evidence.source}. jaxtca does not convert between builds.",
            )
        return evidence
    if genome is not None:
        return BuildEvidence(genome, "the option")
    name = parse_build_name(file_name)
    return None if name is None else BuildEvidence(name, f"the file name {file_name!r}")


def validate_recorded_genome(recorded: str | None, genome: Genome | None) -> None:
    """Raise `InputError` if `genome` is invalid, or is not the build that a study recorded."""
    validate_genome(genome)
    if recorded is not None:
        resolve_build(BuildEvidence(recorded, "its provenance"), "", genome, "the study")
