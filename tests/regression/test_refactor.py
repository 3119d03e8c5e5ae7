"""`refactor`, against R TCA and a dense decomposition."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import subspace_angles

import jaxtca
from jaxtca import InputError
from jaxtca.cli import main
from jaxtca.io.matrix import ArrayMatrix

R_ARGUMENTS = {"n_sites": 40, "covariates": "age", "remove_covariates": True}


def compute_max_angle(a, b):
    return subspace_angles(np.asarray(a), np.asarray(b)).max()


def test_ranking_and_components_match_r_tca(r):
    components = jaxtca.refactor(r.X, 3, samples=r.age, **R_ARGUMENTS)
    assert list(components.ranked_sites) == list(r.r_ranking.iloc[:, 0])
    np.testing.assert_allclose(components.abs(), r.r_components.abs(), atol=1e-3)


def test_result_matches_a_dense_decomposition_of_real_blood(cohort):
    betas = cohort("blood-100")[0]
    z = betas[betas.std(axis=1) >= 0.02].T
    z = (z - z.mean()) / z.std()
    u, s, vt = np.linalg.svd(z, full_matrices=False)
    low_rank = u[:, :6] * s[:6] @ vt[:6]
    distances = np.linalg.norm(
        z / np.linalg.norm(z, axis=0) - low_rank / np.linalg.norm(low_rank, axis=0), axis=0
    )
    best_sites = z.columns[np.argsort(distances)[:500]]
    components = jaxtca.refactor(betas, 6)
    np.testing.assert_allclose(components.distances[z.columns], distances, atol=1e-4)
    assert (
        compute_max_angle(components, np.linalg.svd(z[best_sites], full_matrices=False)[0][:, :6])
        < 1e-3
    )


def test_matrix_is_streamed_and_its_order_does_not_matter(r):
    class RowCountingMatrix(ArrayMatrix):
        max_row_count = 0

        def read(self, rows):
            self.max_row_count = max(self.max_row_count, len(rows))
            return super().read(rows)

    betas = r.X.iloc[::-1, ::-1]
    matrix = RowCountingMatrix(betas.to_numpy(), betas.index, betas.columns)
    components = jaxtca.refactor(matrix, 3, n_sites=20, block_size=16, scale="unbounded")
    assert matrix.max_row_count == 20
    expected = jaxtca.refactor(r.X, 3, n_sites=20)
    np.testing.assert_allclose(components.loc[expected.index], expected, atol=1e-3)


def test_subspace_iteration_matches_the_exact_decomposition(r, monkeypatch):
    expected = jaxtca.refactor(r.X, 2, n_sites=20)
    monkeypatch.setattr("jaxtca.fractions.refactor._MAX_EXACT_SAMPLES", 10)
    monkeypatch.setattr("jaxtca.fractions.refactor._OVERSAMPLING_DIMENSIONS", 20)
    np.testing.assert_allclose(jaxtca.refactor(r.X, 2, n_sites=20), expected, atol=1e-3)


def test_missing_values_are_imputed_and_uninformative_sites_filtered(r):
    betas = r.X.mask(np.random.default_rng(0).random(r.X.shape) < 0.02)
    betas.iloc[0], betas.iloc[1], betas.iloc[2, 10:] = 0.3, np.nan, np.nan
    betas.iloc[:, 0] = np.nan
    components = jaxtca.refactor(betas, 2, n_sites=20, min_sd=0)
    assert not components.ranked_sites.isin(betas.index[:3]).any()
    assert list(components.index) == list(betas.columns[1:])
    imputed = betas.iloc[3:, 1:].T.fillna(betas.mean(axis=1)).T
    np.testing.assert_allclose(
        components.distances, jaxtca.refactor(imputed, 2, min_sd=0).distances, 1e-3
    )
    assert re.search(r"\b1 .*min_sd=0.* 2 .*missing", components.attrs["notes"][0])


def test_components_can_be_pickled_and_used_as_global_covariates(r):
    components = pickle.loads(pickle.dumps(jaxtca.refactor(r.X, 2)))
    assert components.ranked_sites.equals(components.loadings.index)
    model = jaxtca.fit(r.X, r.W, r.age, global_covariates=["age", components[::-1]])
    assert list(model.delta.columns) == ["age", "refactor1", "refactor2"]
    np.testing.assert_allclose(model.design.global_.iloc[:, 1:], components)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"min_sd": 0.9}, r"\b100 .*min_sd=0.9"),
        ({"n_components": 80}, r"samples.*\b80\b"),
        ({"n_components": 2.5}, r"n_components.*2\.5"),
        ({"n_sites": 2}, "n_sites"),
        ({"min_sd": float("nan")}, "min_sd.*nan"),
        ({"covariates": "age"}, "'age'"),
    ],
)
def test_invalid_arguments_raise(r, options, pattern):
    with pytest.raises(InputError, match=pattern):
        jaxtca.refactor(r.X, **{"n_components": 3} | options)


def test_refactor_command_writes_components_and_ranking(r, tmp_path):
    r.X.to_csv(tmp_path / "betas.csv")
    r.age.to_csv(tmp_path / "samples.csv")
    command = f"refactor {tmp_path}/betas.csv --n-components 3 --n-sites 40 --covariates age"
    command += f" --samples {tmp_path}/samples.csv --remove-covariates --out {tmp_path}/out.csv"
    assert main([*command.split(), "--ranking", f"{tmp_path}/out.csv"]) == 2
    assert main([*command.split(), "--ranking", f"{tmp_path}/ranking.csv"]) == 0
    assert compute_max_angle(pd.read_csv(tmp_path / "out.csv", index_col=0), r.r_components) < 1e-3
    assert list(pd.read_csv(tmp_path / "ranking.csv").site) == list(r.r_ranking.iloc[:, 0])
