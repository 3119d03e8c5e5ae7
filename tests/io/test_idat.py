"""The IDAT parser, on real, damaged and fuzzed files."""

import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from jaxtca import InputError
from jaxtca.io.formats import idat
from jaxtca.io.formats.idat import IdatChannel, encode_idat, read_bead_count, read_idat

CHANNEL = IdatChannel(np.arange(100, 140), np.arange(40) * 1600, "209900000001", "R01C01")
CONTENT = encode_idat(CHANNEL)


@pytest.mark.parametrize(
    ("sample", "bead_count", "first_bead", "labels"),
    [
        ("4207113116_A", 55_300, (0x2718, 0x0508), ("4207113116", "A")),
        ("GSM4411953", 41_005, (0x18768B, 0x019C), ("202897220108", "R01C01")),
        ("GSM2905400", 622_399, (0xA1BF79, 0x0069), ("200397860098", "R02C01")),
    ],
)
def test_real_file_matches_its_hex_dump(data, sample, bead_count, first_bead, labels):
    path = data / "idat" / f"{sample}_Grn.idat.gz"
    channel = read_idat(path)
    assert len(channel.intensities) == len(channel.addresses) == read_bead_count(path) == bead_count
    assert (channel.addresses[0], channel.intensities[0]) == first_bead
    assert (channel.barcode, channel.position) == labels


@pytest.mark.parametrize(
    "encode",
    [
        bytes,
        gzip.compress,
        lambda content: gzip.compress(content[:-3]) + gzip.compress(content[-3:]),
    ],
    ids=["plain", "gzip", "two gzip members"],
)
def test_compression_is_detected_from_the_content(encode, tmp_path):
    (path := tmp_path / "a_Grn.idat").write_bytes(encode(CONTENT))
    np.testing.assert_equal(read_idat(path), CHANNEL)
    assert read_bead_count(path) == 40


@pytest.mark.parametrize("content", [CONTENT, gzip.compress(CONTENT)], ids=["plain", "gzip"])
def test_every_truncation_names_the_file(content, tmp_path):
    for length in range(len(content)):
        (path := tmp_path / "cut_Grn.idat").write_bytes(content[:length])
        with pytest.raises(InputError, match=r"cut_Grn\.idat.*truncated"):
            read_idat(path)


def test_real_file_without_its_last_byte_is_truncated(data, tmp_path):
    content = gzip.decompress((data / "idat/GSM4411953_Red.idat.gz").read_bytes())
    (path := tmp_path / "cut_Red.idat").write_bytes(content[:-1])
    with pytest.raises(InputError, match="truncated"):
        read_idat(path)


def test_fuzzed_file_is_read_or_rejected_in_bounded_memory(tmp_path):
    rng = np.random.default_rng(0)
    extremes = [struct.pack("<i", value) for value in (-1, 0, 2**31 - 1, -(2**31), 10**8)]
    path = tmp_path / "fuzzed_Grn.idat"
    rejected_count = 0
    tracemalloc.start()
    try:
        for iteration in range(1500):
            content = bytearray(CONTENT)
            for _ in range(rng.integers(1, 4)):
                # The sizes are in the header and in the last fields.
                start = rng.integers(-30, 112) % (len(content) - 4)
                content[start : start + 4] = rng.choice([*extremes, rng.bytes(4)]).ljust(4, b"\0")
            path.write_bytes(gzip.compress(content) if iteration % 3 == 0 else content)
            try:
                read_bead_count(path)
                assert 6 * len(read_idat(path).addresses) <= len(content)
            except InputError as error:
                assert path.name in str(error)
                rejected_count += 1
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 1000 < rejected_count < 1500
    assert peak_bytes < 4 << 20


def test_decompression_stops_at_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(idat, "MAX_IDAT_BYTES", 1 << 20)
    (path := tmp_path / "large_Grn.idat.gz").write_bytes(gzip.compress(CONTENT + bytes(3 << 20)))
    with pytest.raises(InputError, match="at most 1,048,576 bytes"):
        read_bead_count(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>Not found</html>", "not an IDAT file"),
        (b"IDAT\1" + CONTENT[5:], "version is 1"),
    ],
)
def test_other_content_is_rejected(content, message, tmp_path):
    (path := tmp_path / "a_Grn.idat").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_idat(path)
