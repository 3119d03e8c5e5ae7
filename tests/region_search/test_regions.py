"""The regions of a study: their positions, effects, cell types and files."""

import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca import InputError
from jaxtca.association.whitened_design import RandomIntercept
from jaxtca.cli import main
from jaxtca.engine import Engine
from jaxtca.study.null_scores import compute_unit_scores_block

PLANTED_REGIONS = {"chr1:2001-2201": slice(10, 15), "chr2:32001-32201": slice(160, 165)}
COVARIATES = {"cell_covariates": "age", "global_covariates": "sex + plate + smoking"}


@pytest.fixture(scope="module")
def planted():
    """Simulate shuffled runs of five sites, 50 bp apart. Two have an effect in the largest type."""
    cohort = jaxtca.simulate(250, 300, 3, affected=0, seed=8)
    rows = np.arange(250)
    site_table = pd.DataFrame(
        {
            "chr": np.where(rows < 125, "chr1", "chr2"),
            "pos": 1 + 1000 * (rows // 5) + 50 * (rows % 5),
            "gene": [f"G{j // 3};SHARED" for j in rows],
        },
        cohort.betas.index,
    )
    exposure = cohort.fractions.iloc[:, 0] * cohort.samples["disease"]
    betas = cohort.betas.copy()
    for span, size in zip(PLANTED_REGIONS.values(), (0.08, -0.08), strict=True):
        betas.iloc[span] += size * exposure.to_numpy()
    return cohort, betas.sample(frac=1, random_state=0), site_table


@pytest.fixture(scope="module")
def study(planted):
    cohort, betas, site_table = planted
    inputs = betas, cohort.fractions, cohort.samples
    return jaxtca.ewas(*inputs, phenotype="disease", site_table=site_table, **COVARIATES)


@pytest.fixture(scope="module")
def regions(study):
    return jaxtca.regions(study)


def test_planted_regions_are_detected(planted, study, regions):
    cohort, _, site_table = planted
    assert set(regions.index) == set(PLANTED_REGIONS)
    largest_type = cohort.fractions.columns[0]
    for (name, span), size in zip(PLANTED_REGIONS.items(), (0.08, -0.08), strict=True):
        row = regions.loc[name]
        sites = study.table.loc[site_table.index[span]]
        assert row["sites"].split(";") == list(sites.index)
        mean = np.average(sites["effect_bulk"], weights=1 / sites["se_bulk"])
        assert row["effect_bulk"] == pytest.approx(mean)
        assert abs(mean - size * cohort.fractions[largest_type].mean()) < 4 * row["se_bulk"]
        independent_se = np.sqrt(5) / (1 / sites["se_bulk"]).sum()
        assert row["se_bulk"] == pytest.approx(independent_se, rel=0.2)
        assert row["pattern"] == largest_type
        assert row["p"] < row["p_adjusted"] < 1e-6
    assert regions.loc["chr1:2001-2201", "gene"] == "G3;SHARED;G4"


def test_region_whose_effects_cancel_in_the_bulk(planted):
    cohort, betas, site_table = planted
    first, second = cohort.fractions.columns[:2]
    means = cohort.fractions.mean()
    contrast = cohort.fractions[second] - cohort.fractions[first] * means[second] / means[first]
    betas = betas.astype(float)
    betas.loc[site_table.index[50:55]] += 0.15 * (contrast * cohort.samples["disease"]).to_numpy()
    inputs = betas, cohort.fractions, cohort.samples
    study = jaxtca.ewas(*inputs, phenotype="disease", site_table=site_table, **COVARIATES)
    table = jaxtca.regions(study)
    expected = dict.fromkeys(PLANTED_REGIONS, "bulk") | {"chr1:10001-10201": "differ"}
    assert table["test"].to_dict() == expected
    row = table.loc["chr1:10001-10201"]
    assert abs(row["effect_bulk"]) < 3 * row["se_bulk"]
    assert abs(row[f"posterior_effect_{second}"] - 0.15) < 3 * row[f"posterior_sd_{second}"]
    assert row[f"posterior_effect_{first}"] < 0 < row[f"posterior_effect_{second}"]
    assert study.table.attrs["neighbor_sharing"]["effect"] > 0.8


def test_max_gap_limits_the_distance_between_sites(study, regions):
    assert len(jaxtca.regions(study, max_gap=50)) == 2
    table = jaxtca.regions(study, max_gap=49)
    assert table.empty
    assert list(table.columns) == list(regions.columns)


def test_replicate_probes_are_not_a_region(planted, study):
    site_table = planted[2]
    replicate_positions = site_table.assign(pos=site_table["pos"] // 1000 * 1000 + 1)
    assert jaxtca.regions(study, site_table=replicate_positions).empty


def test_multi_level_phenotype(planted):
    """Of the two non-reference levels, only the second has the effect."""
    cohort, betas, site_table = planted
    stage = np.where(np.arange(300) % 2, "none", "early")
    sheet = cohort.samples.assign(stage=np.where(cohort.samples["disease"], "late", stage))
    study = jaxtca.ewas(betas, cohort.fractions, sheet, phenotype="stage", **COVARIATES)
    table = jaxtca.regions(study, site_table=site_table)
    assert set(table.index) == set(PLANTED_REGIONS)
    assert (table["effect_bulk[late]"].abs() > 5 * table["effect_bulk[early]"].abs()).all()
    with pytest.raises(InputError, match="site_table"):
        jaxtca.regions(study)


@pytest.mark.parametrize("weights", [(0.2, 1.5), (1.5, -1.2)], ids=["between", "within"])
def test_scores_give_the_covariance_under_clusters(planted, study, weights):
    """Compare with the dense form ψᵀ (w₀ I + w₁ P) ψ."""
    design = study.association.whitened_design
    values = planted[1].to_numpy()[:6]
    psi = Engine().call(compute_unit_scores_block, values, design, None)
    codes = np.arange(300) // 3
    clustered = design._replace(
        intercepts=(RandomIntercept(codes, np.full(100, 3.0), np.zeros(())),),
        unwhitened_basis=design.basis,
        strata=design.strata._replace(weights=np.array([weights, weights])),
    )
    scores = Engine().call(compute_unit_scores_block, values, clustered, None)
    covariance = (
        psi @ (weights[0] * np.eye(300) + weights[1] * (codes == codes[:, None]) / 3) @ psi.T
    )
    sd = np.sqrt(covariance.diagonal())
    np.testing.assert_allclose(scores @ scores.T, covariance / np.outer(sd, sd), atol=1e-4)


def test_commands_write_the_regions(planted, regions, tmp_path, monkeypatch, capsys):
    cohort, betas, site_table = planted
    monkeypatch.chdir(tmp_path)
    files = {"betas": betas, "w": cohort.fractions, "sheet": cohort.samples, "sites": site_table}
    files["other"] = betas.sample(frac=1, axis=1, random_state=0).set_axis(betas.columns, axis=1)
    for name, table in files.items():
        table.to_csv(f"{name}.csv")
    model = [f"--{name.replace('_', '-')}={value}" for name, value in COVARIATES.items()]
    ewas = "ewas betas.csv --fractions w.csv --samples sheet.csv --phenotype disease --out study"
    assert main([*ewas.split(), "--site-table", "sites.csv", *model]) == 0
    # The search uses the saved design, and estimates no nuisance parameter.
    monkeypatch.setattr("jaxtca.association.associate.prepare_test", None)
    assert main(["regions", "study", "betas.csv", "--out", "again"]) == 0
    for directory in (tmp_path / "study", tmp_path / "again"):
        saved = pd.read_csv(directory / "regions.csv", index_col=0)
        pd.testing.assert_frame_equal(saved, regions, check_dtype=False, rtol=1e-2, atol=1e-4)
        bed = [line.split("\t") for line in (directory / "regions.bed").read_text().splitlines()]
        assert [row[:4] for row in bed] == [
            ["chr1", "2000", "2201", "chr1:2001-2201"],
            ["chr2", "32000", "32201", "chr2:32001-32201"],
        ]
        page = (directory / "report.html").read_text("utf-8")
        assert all(f'alt="Region {name}"' in page for name in PLANTED_REGIONS)

    assert main(["regions", "study", "other.csv", "--out", "wrong"]) == 2
    assert "do not reproduce the saved results" in capsys.readouterr().err
    with pytest.raises(InputError, match="need the study's betas"):
        jaxtca.regions("study")
    assert jaxtca.meta(["study"]).table["position"].sum() == site_table["pos"].sum()


def test_directory_without_design_file_gives_the_same_regions(planted, study, regions, tmp_path):
    betas = planted[1]
    study.save(tmp_path / "study")
    pd.testing.assert_frame_equal(jaxtca.regions(tmp_path / "study", betas), regions)
    (tmp_path / "study/design").unlink()
    pd.testing.assert_frame_equal(jaxtca.regions(tmp_path / "study", betas), regions, rtol=1e-4)
    permuted = betas.sample(frac=1, axis=1, random_state=0).set_axis(betas.columns, axis=1)
    with pytest.raises(InputError, match="do not reproduce the saved results"):
        jaxtca.regions(tmp_path / "study", permuted)


@pytest.mark.parametrize("option", [{"max_gap": 0}, {"fwer": 5}, {"seed": -1}])
def test_invalid_option_raises(study, option):
    with pytest.raises(InputError, match=next(iter(option))):
        jaxtca.regions(study, **option)
