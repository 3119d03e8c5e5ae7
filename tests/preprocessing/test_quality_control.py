"""Failed arrays, sex, duplicates and contamination, against planted faults."""

import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca.preprocessing.genotypes import estimate_contamination, find_first_identical
from jaxtca.preprocessing.manifest import resolve_named_manifest
from jaxtca.preprocessing.sex import predict_sex, read_reported_sex
from jaxtca.preprocessing.simulation import ArraySimulator


def draw_snp_betas(rng, sample_count, snp_count=59):
    genotypes = rng.binomial(2, rng.uniform(0.3, 0.7, snp_count), (sample_count, snp_count))
    return 0.04 + 0.46 * genotypes + rng.normal(0, 0.02, genotypes.shape)


def test_planted_faults_are_found_and_no_others(arrays, truth):
    failed, swapped, original, duplicate = truth.samples.index[:4]
    qc = arrays.qc
    assert list(qc.index[qc["failed"]]) == [failed]
    assert list(arrays.betas.samples) == list(qc.index.drop(failed))
    assert list(qc.index[qc["sex_mismatch"]]) == [swapped]
    assert qc["duplicate_of"].dropna().to_dict() == {duplicate: original}
    assert qc["contamination"].max() < 0.05
    assert qc["bisulfite_conversion"].median() == pytest.approx(0.98, abs=0.01)
    assert {note.code: note.sample_ids for note in arrays.notes} == {
        "arrays_failed": (failed,),
        "sex_mismatches": (swapped,),
        "duplicate_samples": (original, duplicate),
    }
    report = (arrays.directory / "report.html").read_text("utf-8")
    for text in (repr(arrays), report[: report.index("<nav>")]):
        assert all(sample in text for sample in (failed, swapped, duplicate))


def test_each_criterion_fails_an_array(manifest, truth, tmp_path):
    simulator = ArraySimulator(resolve_named_manifest(manifest), seed=1)
    intensities = [
        simulator.draw_intensities(betas, False, conversion_rate=0.6 if index == 0 else 0.98)
        for index, betas in enumerate(truth.betas.to_numpy().T[4:12])
    ]
    intensities[1] //= 8
    intensities[2][:, ::5] = 0
    intensities[3][:] = 0
    for index, values in enumerate(intensities):
        simulator.write_pair(tmp_path / "idats", "chip", str(index), values, compress=True)
    arrays = jaxtca.preprocess_idats(
        tmp_path / "idats", tmp_path / "output", platform=manifest, keep_failed=True
    )
    assert list(arrays.qc["failure"].dropna()) == [
        "bisulfite conversion",
        "intensity",
        "detection rate",
        "detection rate;intensity;channel agreement",
    ]
    assert arrays.betas.shape[1] == 8
    assert list(arrays.samples["position"]) == list("01234567")


def test_duplicates_are_found_across_blocks_with_missing_calls():
    rng = np.random.default_rng(0)
    betas = draw_snp_betas(rng, 600)
    expected = np.arange(600)
    expected[[5, 300, 599]] = 2, 2, 400
    betas = betas[expected] + rng.normal(0, 0.03, betas.shape)
    betas[rng.random(betas.shape) < 0.1] = np.nan
    np.testing.assert_array_equal(find_first_identical(betas), expected)


@pytest.mark.parametrize("snp_count", [0, 500])
def test_inbred_animals_and_arrays_without_snps_have_no_duplicates(snp_count):
    betas = np.tile(np.arange(snp_count) % 2, (6, 1)).astype(float)
    np.testing.assert_array_equal(find_first_identical(betas), np.arange(6))


@pytest.mark.parametrize("proportion", [0, 0.1, 0.25])
def test_contamination_estimates_the_foreign_proportion(proportion):
    betas = draw_snp_betas(np.random.default_rng(0), 400)
    betas[:40] += proportion * (betas[40:80] - betas[:40])
    estimates = estimate_contamination(betas)
    assert estimates[:40].mean() == pytest.approx(proportion, abs=0.025)
    assert estimates[40:].max() < 0.05


@pytest.mark.parametrize(
    ("male_count", "female_count", "female_y"),
    [(20, 20, 0.05), (20, 20, 0.3), (1, 39, 0.05), (40, 0, 0.05), (0, 40, 0.05), (1, 1, 0.05)],
)
def test_sex_is_predicted_at_any_ratio(male_count, female_count, female_y):
    is_male = np.arange(male_count + female_count) < male_count
    x, y = np.random.default_rng(0).lognormal(0, 0.08, (2, len(is_male)))
    x_intensity = pd.Series(x * np.where(is_male, 0.6, 1))
    y_intensity = pd.Series(y * np.where(is_male, 0.6, female_y))
    np.testing.assert_array_equal(predict_sex(x_intensity, y_intensity) == "M", is_male)


@pytest.mark.parametrize(
    ("column", "female", "male", "unknown"),
    [
        ("Sex", "Female", " m", "unknown"),
        ("gender:ch1", "F", "M", None),
        ("sex", 2, 1, -9),
        ("reported_sex", 0, 1, np.nan),
        ("is_female", True, False, None),
        ("sex", "M", "H", ""),
    ],
)
def test_reported_sex_is_read_in_any_coding(column, female, male, unknown):
    predicted = pd.Series(list("FFFMMMF"))
    sheet = pd.DataFrame(
        {"predicted_sex": "F", column: [female, female, male, male, male, male, unknown]}
    )
    assert "".join(read_reported_sex(sheet, predicted).fillna("?")) == "FFMMMM?"
