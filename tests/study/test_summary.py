"""The checksum of a summary, and the phenotypes that are too revealing to have one."""

import hashlib
import struct
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca import InputError
from jaxtca.io.table_checksum import compute_table_checksum
from jaxtca.study.disclosure import validate_effect_disclosure
from jaxtca.study.summary import open_summary
from tests.reference.cases import RELEASED_FILES


def read_whole_summary(path):
    summary = open_summary(path)
    return summary.header, summary.read(["site", *summary.columns]).to_csv()


def test_checksum_follows_its_specification_for_every_dtype():
    content = b'{"a": 1, "b": 2}' + b"\0\1\0" + struct.pack("<2d", 1, 3)
    content += b"\0\0\1" + struct.pack("<2q", 1, 3) + "xéy".encode() + b"\1\1\1"
    for number_dtype, text_dtype in (("f4", object), ("Int64", "string"), ("f8", "category")):
        columns = [
            pd.Series([1, None, 3], dtype=number_dtype),
            pd.Series(["x", "éy", None], dtype=text_dtype),
            pd.Series([None] * 3, dtype=text_dtype),
        ]
        actual = compute_table_checksum({"b": 2, "a": 1}, columns)
        assert actual == hashlib.sha256(content).hexdigest()


def test_flipped_bit_is_rejected_or_changes_nothing(study, tmp_path):
    path = tmp_path / "summary.parquet"
    jaxtca.write_summary(study, path)
    content = path.read_bytes()
    expected = read_whole_summary(path)
    rejected_count = 0
    for bit in np.random.default_rng(0).integers(8 * len(content), size=40):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            assert read_whole_summary(path) == expected
        except InputError:
            rejected_count += 1
    assert rejected_count > 20


@pytest.mark.parametrize("edit", ["value", "header", "version", "no checksum"])
def test_edited_summary_is_rejected(study, tmp_path, edit):
    path = tmp_path / "summary.parquet"
    jaxtca.write_summary(study, path)
    table = pd.read_parquet(path)
    table.to_parquet(path)
    assert open_summary(path).header.sample_count == 300
    provenance = table.attrs["provenance"]
    match edit:
        case "value":
            table.loc[7, "p_bulk"] = np.nextafter(table.loc[7, "p_bulk"], 0)
        case "header":
            provenance["header"]["samples"] += 1
        case "version":
            provenance["version"] = 1
        case "no checksum":
            del provenance["checksum"]
    table.to_parquet(path)
    with pytest.raises(InputError, match=r"summary\.parquet.*checksum"):
        open_summary(path)


def test_version_1_opens_without_a_checksum():
    path = RELEASED_FILES / "study/summary.parquet"
    expected = pd.read_parquet(path)
    assert "checksum" not in expected.attrs["provenance"]
    assert read_whole_summary(path)[1] == expected.to_csv()


@pytest.mark.parametrize("phenotype", ["level", "reference", "code", "early:late"])
def test_small_group_is_rejected_before_the_fit(simulated, monkeypatch, phenotype):
    monkeypatch.setattr("jaxtca.study.ewas.fit_dataset", None)
    rows = np.arange(300)
    levels = np.where(rows % 2, "a", "b")
    samples = simulated.samples.assign(
        level=np.where(rows < 4, "rare", levels),
        reference=np.where(rows < 4, "control", levels),
        code=1.0 * (rows < 4),
        early=1.0 * (rows < 150),
        late=1.0 * ((rows >= 146) & (rows < 250)),
    )
    with pytest.raises(InputError, match=r"hide a person.*: 4, where 5"):
        jaxtca.ewas(simulated.betas, "none", samples, phenotype=phenotype)


def test_revealing_effects_get_no_summary(study, tmp_path):
    def replace_phenotype(values):
        hypothesis = study.association.hypothesis
        return replace(hypothesis, phenotype=hypothesis.phenotype.assign(disease=values))

    rows = np.arange(300)
    groups = pd.Series(np.where(rows < 5, "case", "control"), study.groups.index)
    five_cases = replace_phenotype(1.0 * (rows < 5))
    validate_effect_disclosure("disease", five_cases, groups)
    with pytest.raises(InputError, match=r"'case'.*: 5, where 6"):
        validate_effect_disclosure("disease", replace(five_cases, cell_types=[*"abcd"]), groups)
    with pytest.raises(InputError, match=r"most frequent value.*: 3, where 5"):
        validate_effect_disclosure("disease", replace_phenotype(rows * (rows < 4)), groups)

    with_outlier = replace_phenotype(np.where(rows == 9, 10_000, rows))
    association = replace(study.association, hypothesis=with_outlier)
    with pytest.raises(InputError, match=f"{study.groups.index[9]}.*disclose"):
        jaxtca.write_summary(replace(study, _association=association), tmp_path / "a.parquet")
    assert not list(tmp_path.iterdir())
