"""Detection of a matrix that has a model's IDs, but is not the one that it was fitted to."""

import numpy as np
import pytest

import jaxtca
from jaxtca.diagnostics import Diagnostics


def simulate_other_cohort(betas):
    return jaxtca.simulate(*betas.shape, 4, seed=4).betas


def permute_samples(betas):
    return betas.sample(frac=1, axis=1, random_state=0).set_axis(betas.columns, axis=1)


def renormalize_betas(betas):
    return betas**1.05


@pytest.mark.parametrize("transform", [simulate_other_cohort, permute_samples, renormalize_betas])
def test_other_matrix_raises_even_for_one_site(sim, model, transform):
    with pytest.raises(jaxtca.InputError, match="does not describe these betas"):
        jaxtca.tensor(model, transform(sim.betas), sites="cg00000001")


def test_new_samples_of_another_tissue_raise(sim, model):
    with pytest.raises(jaxtca.InputError, match="standard deviations from its fit"):
        jaxtca.tensor(
            model, simulate_other_cohort(sim.betas), fractions=sim.fractions, samples=sim.samples
        )


def test_real_blood_raises_only_when_transformed(cohort):
    betas, fractions, sheet = cohort("blood-658")
    model = jaxtca.fit(betas, fractions, merge_cell_types={"Nue": ["Nue", "Eos"]})
    component = np.linalg.svd(betas.sub(betas.mean(axis=1), axis=0), full_matrices=False).Vh[0]
    subsets = [
        betas.round(2),
        betas.iloc[:, :1],
        betas.iloc[:1],
        betas.loc[:, sheet["disease"] > 0],
    ]
    subsets += [betas.iloc[:, np.argsort(component)[:count]] for count in (10, 330, 600)]
    for subset in subsets:
        _, indexer = model.open_dataset(subset, Diagnostics(quiet=True))
        assert len(indexer.matrix_rows) == len(subset)
    for transform in (permute_samples, renormalize_betas):
        with pytest.raises(jaxtca.InputError, match="does not describe"):
            model.open_dataset(transform(betas), Diagnostics(quiet=True))
