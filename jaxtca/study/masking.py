"""Keep the probes that a site table masks from being hits, while every other step uses them."""

from dataclasses import replace

import numpy as np
import pandas as pd

from jaxtca.data.dataset import MethylationDataset
from jaxtca.data.site_annotations import MASK_COLUMN
from jaxtca.data.site_mask import MASKED_LABEL
from jaxtca.tca.model import Model


def split_site_mask(dataset: MethylationDataset) -> tuple[MethylationDataset, pd.Index]:
    """Return the dataset without the annotation `masked`, and the IDs of the masked sites."""
    annotations = dataset.site_annotations
    if annotations is None or MASK_COLUMN not in annotations:
        return dataset, dataset.sites[:0]
    masked_ids = dataset.sites[annotations[MASK_COLUMN].to_numpy()]
    return replace(dataset, site_annotations=annotations.drop(columns=MASK_COLUMN)), masked_ids


def mask_model_sites(model: Model, masked_ids: pd.Index) -> Model:
    """Return a model with which the tests skip these sites, as they skip those without a fit."""
    if masked_ids.empty:
        return model
    status = model.status
    return replace(model, status=status.mask(status.index.isin(masked_ids), MASKED_LABEL))


def add_mask_flags(table: pd.DataFrame, masked_ids: pd.Index) -> None:
    """Append `MASKED_LABEL` to the column `flag` of these sites, in place."""
    if len(masked_ids):
        rows = np.flatnonzero(table.index.isin(masked_ids))
        flags = table["flag"].copy()
        flags.iloc[rows] = (flags.iloc[rows] + f";{MASKED_LABEL}").fillna(MASKED_LABEL)
        table["flag"] = flags
