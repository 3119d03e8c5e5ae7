"""The statistics of `meqtl`, compared with dense regressions, permutations and simulated truth."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxtca
from bench.qtl.exactness import add_missing_values, compute_errors
from jaxtca.data.design import Design
from jaxtca.qtl import pair_statistic, windows
from jaxtca.qtl.latent_factors import estimate_non_genetic_factors
from tests.qtl.small_study import CELL_TYPES, WINDOW_BP, run_meqtl


def test_finds_the_causal_variant_and_cell_type(study, result):
    table = result.table
    assert list(table.index) == list(study.betas.index)
    assert table["hit"].iloc[:12].all()
    assert table["hit"].iloc[12:].sum() <= 1
    true_sites = table.iloc[:12]
    assert (true_sites["variant"] == study.sites["causal_variant"].iloc[:12]).all()
    assert (true_sites["distance"] == -400).all()
    assert (true_sites["effect_allele"] == "T").all()
    assert (true_sites["pattern"] == "CD4").all()
    assert (true_sites["p_differ"] < 0.01).all()
    assert (np.abs(true_sites["effect_CD4"] - 0.15) < 4 * true_sites["se_CD4"]).all()
    assert result.patterns["share"].idxmax() == "CD4"
    assert result.hits()["p_any"].is_monotonic_increasing


def test_by_genotype_returns_the_values_and_the_lead_dosages(study, result):
    site = study.betas.index[0]
    actual = result.by_genotype(site)
    np.testing.assert_allclose(actual["value"], study.betas.loc[site], rtol=1e-6)
    causal_variant = study.sites.at[site, "causal_variant"]
    np.testing.assert_array_equal(actual["dosage"], study.dosages.loc[causal_variant])


def test_every_pair_is_written_and_equals_a_dense_regression(study, tmp_path):
    study = add_missing_values(study, np.random.default_rng(0))
    result = run_meqtl(study, pairs=tmp_path / "pairs.parquet", pairs_threshold=1)
    pairs = pd.read_parquet(result.pairs)

    expected_pairs = {
        (site, variant)
        for site, chromosome, position in study.sites.iloc[:, :2].itertuples()
        for variant in study.variants.index[
            ("chr" + study.variants["chromosome"] == chromosome)
            & ((study.variants["position"] - position).abs() <= WINDOW_BP)
        ]
    }
    assert len(pairs) == len(expected_pairs) == result.table["variants"].sum()
    assert set(zip(pairs["site"], pairs["variant"], strict=True)) == expected_pairs

    lead_pairs = pairs.loc[pairs.groupby("site")["p_nominal"].idxmin()].set_index("site")
    columns = lead_pairs.columns.drop("probe_artefact")
    pd.testing.assert_frame_equal(
        lead_pairs[columns], result.table[columns], rtol=1e-3, check_index_type=False
    )
    random_pairs = pairs.sample(100, random_state=0)
    checked_pairs = pd.concat([random_pairs, lead_pairs.reset_index()], ignore_index=True)
    errors = compute_errors(study, checked_pairs, result.factors)
    assert errors.drop(columns="p_nominal").to_numpy().max() < 1e-3
    assert errors["p_nominal"].count() > 80
    assert errors["p_nominal"].max() < 1e-2


@pytest.mark.parametrize("threshold", [1e-4, 1e-300])
def test_pairs_file_has_the_pairs_below_the_threshold(study, result, threshold, tmp_path):
    path = tmp_path / "pairs.parquet"
    run_meqtl(study, pairs=path, pairs_threshold=threshold)
    pairs = pd.read_parquet(path)
    assert (pairs["p_nominal"] <= threshold).all()
    assert set(pairs["site"]) == set(result.table.index[result.table["p_nominal"] <= threshold])
    assert pairs.attrs["provenance"]["options"]["pairs_threshold"] == threshold
    with pytest.raises(jaxtca.InputError, match="exists"):
        run_meqtl(study, pairs=path)


def test_outliers_that_carry_rare_alleles_cause_no_hits(study):
    """Each site has two outlying samples, which are the only carriers of a nearby variant."""
    rng = np.random.default_rng(1)
    values = rng.normal(rng.uniform(0.05, 0.5, (48, 1)), 0.01, study.betas.shape)
    sample_count = values.shape[1]
    dosages = study.dosages.copy()
    for site, variant in enumerate(study.sites["causal_variant"]):
        outliers = rng.permutation(sample_count)[:2]
        values[site, outliers] = 0.95
        dosages.loc[variant] = np.isin(np.arange(sample_count), outliers).astype(int)
    betas = pd.DataFrame(values, *study.betas.axes)
    table = run_meqtl(study._replace(betas=betas, dosages=dosages), min_maf=0).table
    assert table["p_any"].notna().all()
    assert (table["p_bulk"] < 1e-50).sum() > 24
    assert not table["hit"].any()


def test_corrected_p_values_are_calibrated_and_match_permutations(study):
    """The noise is skewed and heteroscedastic, and a quarter of the sites have missing values."""
    rng = np.random.default_rng(2)
    noise_scale = 0.003 + 0.03 * study.fractions["B"].to_numpy()

    def simulate_null_table():
        values = 0.2 + noise_scale * rng.exponential(size=study.betas.shape)
        values[::4][rng.random((12, values.shape[1])) < 0.3] = np.nan
        null_study = study._replace(betas=pd.DataFrame(values, *study.betas.axes))
        permuted = null_study.permute_genotypes(rng)
        return run_meqtl(permuted, clusters=None, seed=int(rng.integers(1000))).table

    tables = [simulate_null_table() for _ in range(30)]
    p_values = np.array([table["p_any"] for table in tables])
    assert 0.7 < np.mean(p_values <= 0.05) / 0.05 < 1.3
    assert 0.85 < np.mean(p_values <= 0.5) / 0.5 < 1.15
    nominal_p_values = np.array([table["p_nominal"] for table in tables])
    permutation_p_values = stats.rankdata(nominal_p_values, axis=0) / (len(tables) + 1)
    assert np.median(np.abs(np.log(p_values / permutation_p_values))) < np.log(1.3)


def test_windows_split_across_tiles_give_the_same_lead_variants(study, result, monkeypatch):
    monkeypatch.setattr(windows, "_MAX_TILE_VALUES", 1)
    table = run_meqtl(study, block_size=1).table
    assert table["variant"].equals(result.table["variant"])
    np.testing.assert_allclose(table["p_nominal"], result.table["p_nominal"], rtol=1e-3)
    np.testing.assert_allclose(table["p_any"][12:], result.table["p_any"][12:], rtol=0.4)


def test_variant_that_affects_many_sites_is_not_a_latent_factor(study):
    rng = np.random.default_rng(3)
    site_count = 300
    batch = rng.normal(size=study.betas.shape[1])
    values = 0.5 + 0.02 * rng.normal(size=(site_count, len(batch)))
    values += rng.normal(0, 0.01, (site_count, 1)) * batch
    values[:40] += 0.05 * study.dosages.loc["rs110"].to_numpy()
    no_covariates = study.samples.iloc[:, :0]
    design = Design(
        study.fractions, no_covariates, no_covariates, pd.DataFrame(columns=CELL_TYPES), {}
    )
    is_cis = np.ones((site_count, len(study.dosages)), bool)
    factors = estimate_non_genetic_factors(values, study.dosages.to_numpy(), is_cis, design, "auto")
    assert factors.shape[1] == 1
    assert abs(np.corrcoef(factors["factor_1"], batch)[0, 1]) > 0.95


@pytest.mark.parametrize("df", [8, 100, 20_000])
def test_statistic_table_is_finite_monotonic_and_matches_the_f_test(df):
    table = pair_statistic.tabulate_statistics(df, 3)
    assert np.isfinite(table).all()
    assert (np.diff(table) >= 0).all()
    knots = np.linspace(0, pair_statistic.MAX_KNOT, pair_statistic.KNOT_COUNT)[1:]
    r_squared = -np.expm1(-(knots**2))
    p_values = stats.f.sf(r_squared / 3 / ((1 - r_squared) / (df - 3)), 3, df - 3)
    is_accurate = (p_values > 1e-290) & (p_values < 0.9)
    expected = -np.expm1(4 * np.log1p(-p_values[is_accurate]))
    actual = pair_statistic.compute_p_value(table[2, 1:][is_accurate])
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_each_pair_once(seed):
    rng = np.random.default_rng(seed)
    site_loci = np.append(rng.integers(-1, 5000, rng.integers(1, 200)), 100)
    variant_loci = np.append(rng.integers(-1, 5000, rng.integers(1, 1500)), 100)
    window_bp = int(rng.choice([0, 30, 3000]))
    cis_windows = windows.find_windows(site_loci, variant_loci, window_bp)
    sample_count = int(rng.choice([10, 30_000]))
    tiling = windows.tile_windows(cis_windows, sample_count, variant_overhead=100)
    spans = tiling.spans
    coverage = np.zeros((len(site_loci), len(variant_loci)), int)
    for tile, site_offset in zip(*np.nonzero(spans.stop > spans.start), strict=True):
        variant_offsets = np.arange(spans.start[tile, site_offset], spans.stop[tile, site_offset])
        site_row = cis_windows.site_rows[tiling.first_site[tile] + site_offset]
        variant_rows = cis_windows.variant_rows[tiling.first_variant[tile] + variant_offsets]
        coverage[site_row, variant_rows] += 1
    has_loci = (site_loci >= 0)[:, None] & (variant_loci >= 0)
    expected = has_loci & (np.abs(site_loci[:, None] - variant_loci) <= window_bp)
    np.testing.assert_array_equal(coverage, expected)
