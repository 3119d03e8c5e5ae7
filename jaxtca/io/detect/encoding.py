"""Detect the character encoding of a text file."""

import io
from functools import lru_cache

from jaxtca.errors import InputError
from jaxtca.io.source_file import SourceFile

# Larger than any sample sheet. An undecodable byte beyond it is read as an escape, such as \xe9.
_PREVIEW_BYTES = 2 << 20


def open_text_file(file: SourceFile) -> io.TextIOWrapper:
    """Open `file` as UTF-8, UTF-16 or Windows-1252 text, without translating line endings.

    Raises:
        InputError: If the content is binary.
    """
    encoding = _detect_encoding(file, file.fingerprint())
    return io.TextIOWrapper(file.open(), encoding, errors="backslashreplace", newline="")


@lru_cache(maxsize=16)
def _detect_encoding(file: SourceFile, fingerprint: str) -> str:
    """Return the name of the file's codec. `fingerprint` is only part of the cache key."""
    from ftfy import guess_bytes

    with file.open() as stream:
        # Read to the end of a line, so that no character is split. A UTF-16 newline has two bytes.
        preview = stream.read(_PREVIEW_BYTES) + stream.readline(_PREVIEW_BYTES)
        preview += stream.read(len(preview) % 2) if preview.startswith(b"\xff\xfe") else b""
    text, encoding = guess_bytes(preview)
    if text.count("\0") > max(len(text) / 1000, 3):
        raise InputError("The content is neither text nor any other supported format.")
    return "utf-8-sig" if encoding.startswith("utf-8") else encoding
