"""A checksum of a table's values, which does not depend on how a library version stores them."""

import hashlib
import json
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc


def compute_table_checksum(metadata: object, columns: Iterable[pd.Series | pd.Index]) -> str:
    """Return the SHA-256 digest of JSON `metadata` and of `columns`, in hexadecimal.

    Saved files depend on the encoding, which the manual's page on saved formats specifies.
    """
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True, default=str).encode())
    for column in columns:
        for content in _encode_column(column):
            digest.update(content)
    return digest.hexdigest()


def _encode_column(column: pd.Series | pd.Index) -> Iterator[bytes]:
    """Yield the mask of missing values, and the others as float64 or as lengths and UTF-8 text."""
    is_missing = np.asarray(column.isna())
    yield is_missing.tobytes()
    values = column.array[~is_missing]
    if pd.api.types.is_numeric_dtype(values):
        yield np.asarray(values, "<f8").tobytes()
    elif len(values):
        text = pa.chunked_array([pa.array(values)]).cast(pa.large_string()).combine_chunks()
        yield np.asarray(pc.binary_length(text), "<i8").tobytes()
        single_list = pa.LargeListArray.from_arrays([0, len(text)], text)
        yield pc.binary_join(single_list, pa.scalar("", text.type))[0].as_buffer().to_pybytes()
