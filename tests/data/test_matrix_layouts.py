"""Matrices without IDs, in percent, or with sparse annotations give the same betas."""

import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca import InputError
from jaxtca.data.dataset import open_dataset
from jaxtca.data.fraction_table import clean_fractions
from jaxtca.diagnostics import Diagnostics

RNG = np.random.default_rng(0)
ROWS = np.arange(40)
BETAS = pd.DataFrame(
    (RNG.uniform(0.1, 0.9, (40, 1)) + RNG.uniform(-0.05, 0.05, (40, 12))).round(2),
    [f"cg{row:08d}" for row in ROWS],
    [f"S{column}" for column in range(12)],
)
POSITIONS = 1000 + 10 * ROWS


def save_table(table, directory, extension):
    if extension is None:
        return table
    path = directory / f"betas.{extension}"
    if extension == "parquet":
        table.to_parquet(path, index=False)
    else:
        table.to_csv(path, sep="\t", index=False)
    return path


@pytest.mark.parametrize("extension", ["tsv", "parquet", None])
@pytest.mark.parametrize(
    "coordinates",
    [
        {"chrom": "chr7", "start": POSITIONS - 1, "end": POSITIONS},
        {"chr": "chr7", "start": POSITIONS, "end": POSITIONS, "strand": "+"},
        {"chr": "chr7", "pos": POSITIONS},
    ],
)
def test_coordinates_name_the_sites_of_a_matrix_without_ids(tmp_path, extension, coordinates):
    table = pd.DataFrame(coordinates).join(BETAS.reset_index(drop=True))
    matrix = jaxtca.open_matrix(save_table(table, tmp_path, extension))
    assert list(matrix.sites) == [f"chr7:{position}" for position in POSITIONS]
    np.testing.assert_allclose(matrix.read(ROWS), BETAS)


@pytest.mark.parametrize("extension", ["tsv", "parquet", None])
@pytest.mark.parametrize(
    ("name", "is_sample"), [("gnomAD_AF", False), ("SNP frequency", False), ("S99", True)]
)
def test_mostly_empty_column_is_a_sample_only_if_named_like_one(
    tmp_path, extension, name, is_sample
):
    table = BETAS.reset_index(names="site")
    table.insert(1, name, np.where(ROWS % 8, np.nan, 0.31))
    source = save_table(table, tmp_path, extension)
    assert list(jaxtca.open_matrix(source).samples) == [name] * is_sample + list(BETAS.columns)
    assert name in jaxtca.open_matrix(source, samples=[name, "S0"]).samples


def test_row_of_totals_is_not_a_locus(tmp_path):
    (tmp_path / "b.csv").write_text("chr,pos,S1,S2\n7,10,0.1,0.2\n7,20,0.3,0.4\nTotal,30,0.4,0.6\n")
    with pytest.raises(InputError, match="summary of the others"):
        jaxtca.open_matrix(tmp_path / "b.csv")


def test_percentages_give_the_same_betas(tmp_path):
    percentages = (100 * BETAS).round().astype(int)
    percentages.to_csv(tmp_path / "numbers.csv")
    (percentages.astype(str) + "%").to_csv(tmp_path / "signs.csv")
    for name, scale in (("numbers.csv", "percent"), ("signs.csv", "beta")):
        dataset = open_dataset(tmp_path / name, Diagnostics(), scale=scale)
        np.testing.assert_allclose(dataset.matrix.read(ROWS), BETAS)
    with pytest.raises(InputError, match="scale='percent'"):
        open_dataset(percentages, Diagnostics())
    one_in_betas = percentages.assign(S0=BETAS["S0"])
    assert "S0" not in open_dataset(one_in_betas, Diagnostics(), scale="percent").samples


@pytest.mark.parametrize("values", [BETAS, np.log2(BETAS / (1 - BETAS)), 10_000 * BETAS])
def test_other_scales_are_rejected_as_percentages(values):
    with pytest.raises(InputError, match="scale='percent' was given"):
        open_dataset(values, Diagnostics(), scale="percent")


def test_a_statistic_that_is_always_zero_is_not_a_cell_type():
    fractions = pd.DataFrame(RNG.dirichlet([3, 2, 1], 30), columns=["Neu", "T", "B"])
    table = fractions.assign(missing_count=0, Eos=0, age=RNG.uniform(20, 70, 30))
    assert list(clean_fractions(table, None, Diagnostics())) == ["Neu", "T", "B"]
    merged = clean_fractions(table, {"Gran": ["Neu", "Eos"]}, Diagnostics())
    np.testing.assert_allclose(merged["Gran"], fractions["Neu"])
