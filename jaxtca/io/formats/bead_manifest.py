"""Tables of bead addresses: the "ordering" files of Zhou's annotation, and Illumina's manifests."""

import numpy as np
import pandas as pd

from jaxtca.errors import InputError
from jaxtca.io.detect.cell_values import normalize_strings, parse_numbers
from jaxtca.io.detect.header import canonicalize_column_name
from jaxtca.io.formats.delimited import locate_delimited_table
from jaxtca.io.source_file import SourceFile, translate_read_errors
from jaxtca.messages import format_name_list

_REQUIRED_ALIASES = {
    "site": ("probeid", "ilmnid"),
    "methylated": ("m", "addressbid"),
    "unmethylated": ("u", "addressaid"),
    "channel": ("col", "colorchannel"),
}
_ALIASES = _REQUIRED_ALIASES | {"chromosome": ("chromosome", "chr", "cpgchrm")}


def read_bead_manifest(file: SourceFile) -> pd.DataFrame:
    """Read one row for each probe.

    Returns:
        `site`; the addresses `methylated` and `unmethylated`, which are -1 where absent; `channel`,
        which is "G" or "R" for a type I probe; and `chromosome`, if the file has it.

    Raises:
        InputError: If a column is missing, or an address is not a number.
    """
    with translate_read_errors(file):
        table = locate_delimited_table(file)
        names = [canonicalize_column_name(name) for name in table.names]
        indices = {
            field: names.index(alias)
            for field, aliases in _ALIASES.items()
            for alias in reversed(aliases)
            if alias in names
        }
        if not indices.keys() >= _REQUIRED_ALIASES.keys():
            raise InputError(
                "A manifest needs the columns Probe_ID, M, U and col, or IlmnID, AddressB_ID, "
                f"AddressA_ID and Color_Channel. It has {format_name_list(table.names, 12)}."
            )
        columns = {}
        for field, cells in zip(indices, table.read_columns(list(indices.values())), strict=True):
            if field in ("methylated", "unmethylated"):
                addresses, is_non_numeric = parse_numbers(cells)
                if (is_non_numeric | (np.abs(addresses) > np.iinfo(np.int32).max)).any():
                    raise InputError(f"{table.names[indices[field]]} must hold bead addresses.")
                columns[field] = np.nan_to_num(addresses, nan=-1).astype(np.int32)
            else:
                columns[field] = normalize_strings(cells).to_pandas()
    return pd.DataFrame(columns).assign(channel=columns["channel"].str[:1].str.upper())
