"""Illumina's IDAT files, version 3: the intensities of one array in one colour channel.

All numbers are little-endian. A string is UTF-8 after its length, in seven bits per byte.

    "IDAT"   version (int64)   field count (int32)   for each field: code (uint16), offset (int64)

Every offset and count is checked against the file's length before it is used.
"""

import gzip
import os
import struct
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from jaxtca.errors import InputError
from jaxtca.io.file_format import open_decompressed
from jaxtca.io.read_errors import translate_path_errors

_SIGNATURE = b"IDAT"
_VERSION = 3
_HEADER = struct.Struct("<4sqi")
_FIELD_ENTRY = struct.Struct("<Hq")
_COUNT = struct.Struct("<i")
# The largest methylation array takes 15 MB. This bounds what a compressed file can expand to.
MAX_IDAT_BYTES = 64 << 20
# Real files have up to 19 fields, and a few dozen entries in their scan log.
_MAX_FIELD_COUNT = 1000
_MAX_LOG_ENTRY_COUNT = 10_000
_STRINGS_PER_LOG_ENTRY = 5
_READ_CHUNK_BYTES = 1 << 20


class _Field(IntEnum):
    ADDRESSES = 102
    STANDARD_DEVIATIONS = 103
    MEANS = 104
    REPLICATE_COUNTS = 107
    ADDRESS_BLOCK = 200
    SCAN_LOG = 300
    BARCODE = 402
    POSITION = 404
    BEAD_COUNT = 1000


_BYTES_PER_BEAD = {
    _Field.ADDRESSES: 4,
    _Field.STANDARD_DEVIATIONS: 2,
    _Field.MEANS: 2,
    _Field.REPLICATE_COUNTS: 1,
    _Field.ADDRESS_BLOCK: 4,
}


class IdatChannel(NamedTuple):
    """The content of an IDAT file.

    Attributes:
        addresses: The ID of each bead type, as int32.
        intensities: Each bead type's mean intensity, as uint16.
        barcode: The chip's barcode, or "".
        position: The array's position on the chip, or "".
    """

    addresses: np.ndarray
    intensities: np.ndarray
    barcode: str
    position: str


def read_idat(path: Path) -> IdatChannel:
    """Read a plain or compressed IDAT file.

    Raises:
        InputError: If it is truncated, corrupt or too large. The message names `path`.
    """
    with translate_path_errors(path), open_decompressed(path) as stream:
        offsets = _read_field_offsets(stream)
        stream.seek(0)
        content = bytearray()
        while chunk := stream.read(_READ_CHUNK_BYTES):
            content += chunk
            if len(content) > MAX_IDAT_BYTES:
                raise InputError(f"An IDAT file may have at most {MAX_IDAT_BYTES:,} bytes.")
        return _parse_fields(content, offsets)


def read_bead_count(path: Path) -> int:
    """Read the number of bead types, and detect most truncations without decompressing the file.

    Raises:
        InputError: As for `read_idat`.
    """
    with translate_path_errors(path), open_decompressed(path) as stream:
        offsets = _read_field_offsets(stream)
        if max(offsets.values()) < _get_recorded_size(path, stream) <= MAX_IDAT_BYTES:
            stream.seek(offsets[_Field.BEAD_COUNT])
            return _COUNT.unpack(_read_exactly(stream, _COUNT.size))[0]
    return len(read_idat(path).addresses)


def encode_idat(channel: IdatChannel) -> bytes:
    """Return a file with a scanner's layout, whose strings must be shorter than 128 bytes.

    The standard deviations and replicate counts are placeholders derived from the intensities.
    """
    count = _COUNT.pack(len(channel.addresses))
    addresses = channel.addresses.astype("<i4").tobytes()
    intensities = channel.intensities.astype("<u2")
    barcode, position = channel.barcode.encode(), channel.position.encode()
    fields = {
        _Field.BEAD_COUNT: count,
        _Field.ADDRESSES: addresses,
        _Field.STANDARD_DEVIATIONS: (intensities // 5).astype("<u2").tobytes(),
        _Field.MEANS: intensities.tobytes(),
        _Field.REPLICATE_COUNTS: (8 + intensities % 11).astype(np.uint8).tobytes(),
        _Field.ADDRESS_BLOCK: count + addresses,
        _Field.BARCODE: bytes([len(barcode)]) + barcode,
        _Field.POSITION: bytes([len(position)]) + position,
        _Field.SCAN_LOG: _COUNT.pack(0),
    }
    parts = [_HEADER.pack(_SIGNATURE, _VERSION, len(fields))]
    offset = _HEADER.size + len(fields) * _FIELD_ENTRY.size
    for code, content in fields.items():
        parts.append(_FIELD_ENTRY.pack(code, offset))
        offset += len(content)
    return b"".join([*parts, *fields.values()])


def _get_recorded_size(path: Path, stream: BinaryIO) -> int:
    """Return the file's size or, for gzip, the decompressed size in its last four bytes."""
    if not isinstance(stream, gzip.GzipFile):
        return path.stat().st_size
    with path.open("rb") as compressed:
        compressed.seek(-4, os.SEEK_END)
        return int.from_bytes(compressed.read(), "little")


def _read_exactly(stream: BinaryIO, byte_count: int) -> bytes:
    content = stream.read(byte_count)
    if len(content) < byte_count:
        raise EOFError("it ends within its header")
    return content


def _read_field_offsets(stream: BinaryIO) -> dict[int, int]:
    signature, version, field_count = _HEADER.unpack(_read_exactly(stream, _HEADER.size))
    if signature != _SIGNATURE:
        raise InputError(f"The file is not an IDAT file: it starts with {signature!r}.")
    if version != _VERSION:
        raise InputError(f"The IDAT version is {version}. Methylation arrays have {_VERSION}.")
    if not 0 < field_count <= _MAX_FIELD_COUNT:
        raise ValueError(f"its field count is {field_count}")
    entries = _read_exactly(stream, field_count * _FIELD_ENTRY.size)
    offsets = dict(_FIELD_ENTRY.iter_unpack(entries))
    for field in (_Field.BEAD_COUNT, _Field.ADDRESSES, _Field.MEANS):
        if field not in offsets:
            raise ValueError(f"it lacks field {field}")
    if min(offsets.values()) < _HEADER.size + len(entries):
        raise ValueError("a field starts within its header")
    return offsets


def _parse_fields(content: bytearray, offsets: dict[int, int]) -> IdatChannel:
    if (last_offset := max(offsets.values())) >= len(content):
        raise EOFError(f"it has {len(content):,} bytes, but a field starts at {last_offset:,}")

    def get_field(field: _Field) -> memoryview:
        """Return the bytes up to the next field."""
        start = offsets[field]
        stop = min((offset for offset in offsets.values() if offset > start), default=None)
        return memoryview(content)[start:stop]

    def read_label(field: _Field) -> str:
        text = _split_string(get_field(field))[0] if field in offsets else b""
        return str(text, "utf-8", "replace")

    (bead_count,) = _COUNT.unpack_from(get_field(_Field.BEAD_COUNT))
    for field, item_bytes in _BYTES_PER_BEAD.items():
        if field in offsets and not 0 < bead_count * item_bytes <= len(get_field(field)):
            raise ValueError(f"field {field} does not hold {bead_count:,} bead types")
    if _Field.SCAN_LOG in offsets:
        _validate_scan_log(get_field(_Field.SCAN_LOG))
    return IdatChannel(
        addresses=np.frombuffer(get_field(_Field.ADDRESSES), "<i4", bead_count).copy(),
        intensities=np.frombuffer(get_field(_Field.MEANS), "<u2", bead_count).copy(),
        barcode=read_label(_Field.BARCODE),
        position=read_label(_Field.POSITION),
    )


def _validate_scan_log(content: memoryview) -> None:
    """Check that the log is complete. It is the last field, so a truncation always affects it."""
    (entry_count,) = _COUNT.unpack_from(content)
    if not 0 <= entry_count <= _MAX_LOG_ENTRY_COUNT:
        raise ValueError(f"its scan log has {entry_count} entries")
    remainder = content[_COUNT.size :]
    for _ in range(entry_count * _STRINGS_PER_LOG_ENTRY):
        _, remainder = _split_string(remainder)


def _split_string(content: memoryview) -> tuple[memoryview, memoryview]:
    """Return the bytes of the string that `content` starts with, and the remainder."""
    length = 0
    for index, byte in enumerate(content[:4]):
        length |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            stop = index + 1 + length
            if stop <= len(content):
                return content[index + 1 : stop], content[stop:]
            break
    raise EOFError("a string extends beyond its field")
