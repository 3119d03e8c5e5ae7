"""A compressed spool returns the rows that were appended, in any order."""

import numpy as np

from jaxtca.io.storage.compressed_spool import CompressedSpool


def test_rows_round_trip_across_chunks_of_different_sizes():
    rng = np.random.default_rng(0)
    dosages = rng.choice([0, 1, 2, np.nan], (300, 7))
    spool = CompressedSpool(column_count=7, file_fingerprint="fingerprint")
    for chunk in np.split(dosages, [128, 129]):
        spool.append_chunk(chunk)
    assert spool.shape == dosages.shape
    for rows in (np.arange(0), rng.permutation(300), np.array([299, 128, 128])):
        np.testing.assert_array_equal(spool.read(rows), dosages[rows])
