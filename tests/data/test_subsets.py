"""The options that select a study's samples and sites."""

import numpy as np
import pandas as pd
import pytest

from jaxtca import InputError
from jaxtca.data.subsets import build_sample_mask, resolve_site_selection
from jaxtca.diagnostics import Diagnostics

SHEET = pd.DataFrame(
    {"sex": ["F", "M", None, "F"], "age at visit": [60, 70, 80, np.nan]}, ["007", "b", "c", "d"]
)
SITES = pd.Index(["cg01_TC21", "cg01_BC11", "cg02_TC21", "cg03"])


@pytest.mark.parametrize(
    ("subset", "expected_ids"),
    [
        ("sex != 'M'", "007 d"),
        ("sex == 'F' and `age at visit` < 65", "007"),
        ("sex in ['M', 'F']", "007 b d"),
        ({"Sex": "F"}, "007 d"),
        (["d", "007", "absent"], "007 d"),
        (SHEET["sex"].eq("M")[::-1], "b"),
        (np.array([True, False, True, False]), "007 c"),
    ],
)
def test_every_form_of_subset_selects_its_samples(subset, expected_ids):
    mask = build_sample_mask(subset, SHEET, Diagnostics(quiet=True))
    assert list(SHEET.index[mask]) == expected_ids.split()


@pytest.mark.parametrize(
    ("subset", "message"),
    [
        ("sex = 'F'", "write =="),
        ("gender == 'F'", "neither a file nor a condition"),
        ("ids.txt", "neither a file nor a condition"),
        ("`age at visit`", "true or false"),
        ({"sex": "female"}, "there are 'F', 'M'"),
    ],
)
def test_invalid_subset_raises(subset, message):
    with pytest.raises(InputError, match=message):
        build_sample_mask(subset, SHEET, Diagnostics(quiet=True))


def list_included_rows(chromosomes=("1", "1", "X", "2"), **options):
    annotations = pd.DataFrame({"chromosome": chromosomes}, SITES)
    selection = resolve_site_selection(SITES, annotations, Diagnostics(quiet=True), **options)
    return list(np.flatnonzero(selection.is_included))


def test_sites_are_excluded_by_id_or_file(tmp_path):
    (tmp_path / "excluded.txt").write_text("cg01\ncg99\n")
    assert list_included_rows(exclude_sites=str(tmp_path / "excluded.txt")) == [2, 3]
    assert list_included_rows(exclude_sites=["cg01_BC11", "cg03_TC11"]) == [0, 2]
    with pytest.raises(InputError, match="neither a site of the betas nor a file"):
        list_included_rows(exclude_sites="missing.txt")


def test_sites_are_excluded_by_chromosome():
    assert list_included_rows(exclude_chromosomes="chrX, chrY") == [0, 1, 3]
    assert list_included_rows(("1", "1", "23", "2"), exclude_chromosomes="x") == [0, 1, 3]
    assert list_included_rows(("chr1", "chr10", None, "chr2"), exclude_chromosomes=1) == [1, 2, 3]
    with pytest.raises(InputError, match="Unknown chromosomes 'XY'"):
        list_included_rows(exclude_chromosomes="XY")
