"""The metadata of every result: its notes, its provenance and its sites' status labels."""

from collections.abc import Iterable
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from jaxtca.diagnostics import Diagnostic, Diagnostics, redact_sample_ids
from jaxtca.engine import Engine
from jaxtca.io.write.provenance import create_provenance
from jaxtca.messages import format_name_list
from jaxtca.stats.status import SiteStatus


class ResultMetadata(TypedDict):
    """How a result was produced. Use it as `table.attrs |= metadata` or `Result(**metadata)`.

    Attributes:
        notes: `Diagnostic`s, or plain text after `redact_metadata`.
        provenance: The function, versions and options.
    """

    notes: list[Any]
    provenance: dict[str, Any]


def build_result_metadata(
    function_name: str,
    diagnostics: Iterable[Diagnostic],
    engine: Engine | None,
    /,
    **options: object,
) -> ResultMetadata:
    """Return the distinct diagnostics so far, and the provenance of a call with `options`."""
    if engine is not None:
        options["precision"] = engine.precision
    return ResultMetadata(
        notes=list(dict.fromkeys(diagnostics)),
        provenance=create_provenance(function_name, **options),
    )


def redact_metadata(metadata: ResultMetadata) -> ResultMetadata:
    """Return the metadata for a shareable table, whose notes count samples but name none."""
    notes = redact_sample_ids(metadata["notes"])
    return ResultMetadata(notes=notes, provenance=metadata["provenance"])


def label_statuses(codes: np.ndarray, sites: pd.Index, diagnostics: Diagnostics) -> pd.Series:
    """Return the labels of `SiteStatus` codes, and record the sites of each status but "ok"."""
    labels = pd.Index([status.name.lower() for status in SiteStatus])
    for code in np.unique(codes[codes != SiteStatus.OK]):
        site_ids = sites[codes == code]
        diagnostics.record_warning(
            f"sites_{labels[code]}",
            f"{len(site_ids):,} sites have the status {labels[code]!r}: "
            f"{format_name_list(site_ids, 3)}.",
            item_count=len(site_ids),
        )
    return pd.Series(labels.take(codes), sites, name="status")
