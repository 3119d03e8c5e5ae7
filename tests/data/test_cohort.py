"""The covariate basis, and the cohort's design and site lookup."""

import numpy as np
import pandas as pd
import pytest

from jaxtca.data.cohort import prepare_cohort
from jaxtca.data.covariate_basis import build_covariate_basis, find_independent_columns
from jaxtca.data.dataset import open_dataset
from jaxtca.data.result_metadata import build_result_metadata, redact_metadata
from jaxtca.diagnostics import Diagnostics


@pytest.mark.parametrize("shape", [(200, 150), (40, 150), (5, 0)])
def test_column_is_independent_if_it_raises_the_rank(shape):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=shape)
    for j in np.flatnonzero(rng.random(shape[1]) < 0.3):
        matrix[:, j] = matrix[:, :j] @ (rng.normal(size=j) * (rng.random(j) < 0.1))
    ranks = [np.linalg.matrix_rank(matrix[:, : j + 1], tol=1e-7) for j in range(shape[1])]
    assert list(find_independent_columns(matrix)) == list(np.diff(ranks, prepend=0) > 0)


def test_basis_names_the_columns_collinear_with_a_phenotype():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 4)), columns=list("abcy"))
    basis = build_covariate_basis(table[["a", "b", "c"]].assign(twice=2 * table["a"]))
    assert list(basis.dropped) == ["twice"]
    assert basis.find_collinear_columns(table[["y"]]) == []
    collinear_pair = table[["y"]].assign(z=table.eval("y + a - c + 3"))
    assert basis.find_collinear_columns(collinear_pair) == ["a", "c"]


@pytest.fixture
def whole_tissue():
    """Return betas, and their cohort without fractions."""
    rng = np.random.default_rng(0)
    sample_ids = [f"s{index}" for index in range(60)]
    values = rng.uniform(0.2, 0.8, (20, 1)) + rng.normal(0, 0.02, (20, 60))
    betas = pd.DataFrame(values, columns=sample_ids)
    sheet = pd.DataFrame({"chip": list("abcdef") * 10, "age": rng.normal(50, 9, 60)}, sample_ids)
    dataset = open_dataset(betas, Diagnostics(), samples=sheet)
    return betas, prepare_cohort(dataset, Diagnostics(), global_covariates="age + chip")[0]


def test_cohort_without_fractions_has_one_cell_type(whole_tissue):
    design = whole_tissue[1].design
    assert design.reduce_to_full_rank(Diagnostics()).build_matrix().shape == (60, 7)
    (covariate,) = design.find_categorical_covariates()
    assert covariate.name == "chip"
    assert list(covariate.codes) == list(range(6)) * 10


def test_cohort_aligns_a_reordered_part_of_its_matrix(whole_tissue):
    betas, cohort = whole_tissue
    dataset, indexer = cohort.open_dataset(betas.iloc[::-1, :9:-1], Diagnostics(), ["3", "1"])
    dataset = dataset.select_samples(betas.columns[:12])
    assert list(dataset.design.fractions.index) == list(dataset.sheet.index) == ["s10", "s11"]
    assert list(indexer.cohort_rows) == [3, 1]
    values = dataset.matrix.read(indexer.matrix_rows)
    np.testing.assert_array_equal(values, betas.iloc[[3, 1], 10:12])


def test_nested_analyses_log_a_diagnostic_once(caplog):
    with Diagnostics() as outer:
        for _ in range(2):
            inner = Diagnostics()
            inner.record_warning("corrected", "Corrected.")
    assert outer == inner == caplog.messages == ["Corrected."]


def test_redacted_metadata_keeps_counts_but_no_sample_id():
    diagnostics = Diagnostics(quiet=True)
    sample_ids = ["O'Neil", "a: 'b'", "c\"'", "d", "e", "f"]
    diagnostics.record_excluded_samples("missing", sample_ids, "with missing covariates ('age')")
    metadata = redact_metadata(build_result_metadata("fit", diagnostics, None))
    assert metadata["notes"] == ["Excluded 6 samples with missing covariates ('age')."]
