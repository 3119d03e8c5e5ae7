"""Illumina's text files with [Section] titles: sample sheets, manifests, GenomeStudio reports."""

import re
from collections.abc import Collection
from itertools import islice

from jaxtca.io.detect.encoding import open_text_file
from jaxtca.io.source_file import SourceFile

# Section names, in lowercase.
MATRIX_SECTIONS = ("data", "sample methylation profile")
TABLE_SECTIONS = ("data", "assay", "samples table")
_PREAMBLE_SECTIONS = ("header", "heading")

_TITLE_PATTERN = r'"?\[([\w ]+)\]"?[,;\t ]*(?=[\r\n])'
_TITLE_LINE = re.compile(_TITLE_PATTERN)
_TITLE_IN_TEXT = re.compile(rf"(?:^|(?<=[\r\n])){_TITLE_PATTERN}")
# A file with sections has a known title within this many lines.
_MAX_PREAMBLE_LINES = 100


def has_sections(file: SourceFile, section_names: Collection[str]) -> bool:
    """Return whether a text file starts with a preamble or with one of the `section_names`."""
    known_names = (*section_names, *_PREAMBLE_SECTIONS)
    with open_text_file(file) as stream:
        return any(
            _parse_title(line) in known_names for line in islice(stream, _MAX_PREAMBLE_LINES)
        )


def find_section_start(file: SourceFile, section_names: Collection[str]) -> int:
    """Return the number of lines before the first of `section_names`, or the longest section."""
    section_start = 0
    section_lengths = {section_start: 0}
    with open_text_file(file) as stream:
        for line_number, line in enumerate(stream, 1):
            name = _parse_title(line)
            if name in section_names:
                return line_number
            if name is not None:
                section_start = line_number
            section_lengths[section_start] = section_lengths.get(section_start, 0) + len(line)
    return max(section_lengths, key=section_lengths.__getitem__)


def find_section_end(text: str) -> int | None:
    """Return the offset of the next title in `text`, which has whole lines, or None."""
    title = _TITLE_IN_TEXT.search(text) if "[" in text else None
    return title.start() if title else None


def _parse_title(line: str) -> str | None:
    title = _TITLE_LINE.match(line)
    return title[1].lower() if title else None
