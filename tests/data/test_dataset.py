"""`MethylationDataset`: alignment, subsets, and reuse of the validation subsample."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

from jaxtca.data import dataset as dataset_module
from jaxtca.data.dataset import FRACTIONS, align_dataset, open_dataset
from jaxtca.diagnostics import Diagnostics


def test_tables_follow_the_order_of_the_matrix(study):
    diagnostics = Diagnostics(quiet=True)
    tables = {FRACTIONS: study.fractions[::-1], "absent": None}
    dataset = open_dataset(study.betas, diagnostics, samples=study.sheet.drop("S05"), tables=tables)
    expected_ids = study.betas.columns.drop("S05")
    assert list(dataset.tables) == [FRACTIONS]
    for ids in (dataset.samples, dataset.sheet.index, dataset.tables[FRACTIONS].index):
        assert list(ids) == list(expected_ids)
    (diagnostic,) = diagnostics
    assert (diagnostic.code, diagnostic.sample_ids) == ("samples_not_in_table", ("S05",))


@pytest.mark.parametrize("scale", ["beta", "m"])
def test_subsets_select_the_values_tables_and_annotations(study, scale):
    betas = study.betas.clip(0.01, 0.99)
    stored = logit(betas) / np.log(2) if scale == "m" else betas
    genes = pd.DataFrame({"gene": [f"G{index}" for index in range(200)]}, betas.index)
    dataset = open_dataset(stored, Diagnostics(), samples=study.sheet, scale=scale)
    site_mask = np.arange(200) % 3 == 0
    subset = dataset.annotate_sites(genes, Diagnostics()).select_sites(site_mask)
    subset = subset.select_samples(pd.Index(["S09", "S02"]))

    rows = np.arange(site_mask.sum())
    np.testing.assert_allclose(subset.matrix.read(rows), betas.loc[site_mask, ["S02", "S09"]])
    np.testing.assert_array_equal(
        subset.raw_matrix.read(rows), stored.loc[site_mask, ["S02", "S09"]]
    )
    assert list(subset.sheet.index) == ["S02", "S09"]
    assert list(subset.site_annotations["gene"]) == list(genes["gene"][site_mask])
    assert len(subset.input_samples) == 96


def test_sample_qc_of_a_subset_reuses_the_validation_subsample(study):
    # A third of the samples are constant. That is a subgroup, but one of them alone has failed.
    betas = study.betas.copy()
    betas.iloc[:, :32] = 0.5
    read_sites = dataset_module.read_random_sites
    with mock.patch.object(dataset_module, "read_random_sites", wraps=read_sites) as reads:
        dataset = align_dataset(betas, Diagnostics()).validate_scale()
        assert dataset.find_failed_samples().empty
        assert list(dataset.select_samples(np.arange(96) >= 31).find_failed_samples()) == ["S31"]
    assert reads.call_count == 1
