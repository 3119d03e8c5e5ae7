"""Compare and sort chromosome names, however they are spelled."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

_MITOCHONDRION_NAMES = ("M", "MT")
# PLINK numbers the other chromosomes after the 22 human autosomes. 25 is the pseudoautosomal region
# of X, whose variants have the positions of X.
_PLINK_CODES = {"23": "X", "24": "Y", "25": "X", "26": "M"}
_PSEUDOAUTOSOMAL_NAMES = dict.fromkeys(("XY", "PAR1", "PAR2"), "X")
_LAST_HUMAN_AUTOSOME = "22"


class ChromosomeSet(NamedTuple):
    """The chromosomes of one input.

    Attributes:
        labels: The chromosomes that it uses or declares, in any spelling.
        is_literal: Whether its format names chromosomes as the assembly does, as VCF requires.
    """

    labels: Collection[object]
    is_literal: bool = False


def normalize_chromosome(label: object) -> str:
    """Return the canonical name: "1" for "chr01", "M" for "MT", and "" for the unmapped "0"."""
    name = str(label).strip().upper().removeprefix("CHR").removesuffix(".0").lstrip("0")
    return "M" if name in _MITOCHONDRION_NAMES else name


def get_chromosome_sort_key(name: str) -> tuple[bool, bool, str]:
    """Return the key that sorts canonical names as 1, 2, …, 10, X, Y, and then the others."""
    return not name.isdecimal(), name not in ("X", "Y"), name.zfill(9)


def match_chromosomes(*inputs: ChromosomeSet, is_human: bool = False) -> list[list[str]]:
    """Return a name for each label of each input. Equal names denote the same chromosome.

    The numbers 23 to 26 are PLINK's codes for X, Y and M in humans, but autosomes in cattle, sheep
    or dogs. They are decoded if the genome is human. If the species is unknown, they are decoded
    only in an input that is not literal, and only if no other input has such numbers.

    Args:
        *inputs: The inputs to compare.
        is_human: Whether the genome is known to be human.
    """
    names = [list(map(normalize_chromosome, chromosomes.labels)) for chromosomes in inputs]
    name_sets = list(map(set, names))
    has_codes = [not name_set.isdisjoint(_PLINK_CODES) for name_set in name_sets]
    has_more_autosomes = not is_human and any(map(_has_more_autosomes, name_sets))
    is_human = is_human or any(
        {_LAST_HUMAN_AUTOSOME, "X"} <= name_set and not has_code
        for name_set, has_code in zip(name_sets, has_codes, strict=True)
    )
    matched_names = []
    for chromosomes, input_names in zip(inputs, names, strict=True):
        is_coded = is_human or (sum(has_codes) == 1 and not chromosomes.is_literal)
        synonyms = _PSEUDOAUTOSOMAL_NAMES | (
            _PLINK_CODES if is_coded and not has_more_autosomes else {}
        )
        matched_names.append([synonyms.get(name, name) for name in input_names])
    return matched_names


def _has_more_autosomes(names: Iterable[str]) -> bool:
    """Return whether an input has numbers above 22 that cannot be PLINK's human codes."""
    names = set(names)
    numbers = {name for name in names if name.isdecimal() and int(name) > int(_LAST_HUMAN_AUTOSOME)}
    return not numbers <= _PLINK_CODES.keys() or ("X" in names and bool(numbers))
