"""Studies for `meqtl`: a real one, and simulated ones with its linkage and known effects."""

import warnings
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from bench.association.planted import PATTERNS, draw_effect_shape, read_blood_cohort
from bench.data import DATA_DIRECTORY

# The mean length of a segment that a simulated person copies from one real person.
_MEAN_SEGMENT_BP = 200_000


class GenotypedStudy(NamedTuple):
    """The inputs of `meqtl`. `samples` holds the covariates, and `effects` the true effects."""

    betas: pd.DataFrame
    dosages: pd.DataFrame
    fractions: pd.DataFrame
    samples: pd.DataFrame
    sites: pd.DataFrame
    variants: pd.DataFrame
    effects: pd.DataFrame | None = None

    def run_meqtl(self, **options):
        """Run `meqtl`, with every column of `samples` as a global covariate."""
        import jaxtca

        return jaxtca.meqtl(
            self.betas,
            self.dosages,
            self.fractions,
            self.samples,
            site_table=self.sites,
            variant_table=self.variants,
            global_covariates=list(self.samples),
            **options,
        )

    def permute_genotypes(self, rng: np.random.Generator) -> Self:
        """Return the study with the genotypes' sample IDs permuted."""
        sample_ids = rng.permutation(self.dosages.columns)
        return self._replace(dosages=self.dosages.set_axis(sample_ids, axis=1))


def build_position_table(ids, positions, chromosomes="1") -> pd.DataFrame:
    """Build a site table or a variant table."""
    return pd.DataFrame({"chromosome": chromosomes, "position": positions}, ids)


@cache
def load_real_study() -> GenotypedStudy:
    """Load GSE79262: 737 CpGs and 3,624 SNPs in 10 Mb of chromosome 1, for 53 people."""
    import rdata

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tables = rdata.read_rda(DATA_DIRECTORY / "genotypes/GSE79262small.RData")["GSE79262small"]
    betas, dosages = (
        tables[name].to_pandas().rename_axis(index=None, columns=None) for name in "YX"
    )
    fractions = tables["W"].set_axis(betas.columns).rename(columns=str)
    return GenotypedStudy(
        betas=betas,
        dosages=dosages,
        fractions=fractions.div(fractions.sum(axis=1), axis=0),
        samples=tables["C"].set_axis(betas.columns).rename(columns=str),
        sites=build_position_table(betas.index, tables["Ypos"].astype(int)),
        variants=build_position_table(dosages.index, tables["Xpos"].astype(int)),
    )


def simulate_mosaic_genotypes(sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Simulate variants × samples, each sample a mosaic of segments of real people's genotypes."""
    real_study = load_real_study()
    distances_bp = np.diff(real_study.variants["position"].to_numpy(), prepend=0)
    switch_probabilities = distances_bp[:, None] / _MEAN_SEGMENT_BP
    is_switch = rng.random((len(distances_bp), sample_count)) < switch_probabilities
    segments = np.cumsum(is_switch, axis=0)
    donor_count = real_study.dosages.shape[1]
    segment_donors = rng.integers(donor_count, size=(segments.max() + 1, sample_count))
    variant_donors = np.take_along_axis(segment_donors, segments, axis=0)
    return np.take_along_axis(real_study.dosages.to_numpy(np.int8), variant_donors, axis=1)


def simulate_planted_study(
    pattern: str, seed: int, *, sample_count: int = 500, meqtl_count: int = 150
) -> GenotypedStudy:
    """Add the effects of mosaic genotypes to random samples of `blood-658`.

    Its 500 sites get the positions of real sites. At `meqtl_count` of them, a common variant within
    100 kb has an effect of 4 to 12 standard errors, as estimated with the variant and the pattern
    known. `pattern` is one of `PATTERNS`, or "mixed" for a random one at each site.
    """
    rng = np.random.default_rng(seed)
    real_study = load_real_study()
    betas, fractions, sheet = read_blood_cohort()
    sample_ids = betas.columns[np.sort(rng.permutation(betas.shape[1])[:sample_count])]
    fractions = fractions.loc[sample_ids]
    basis = np.linalg.qr(np.hstack([fractions, sheet.loc[sample_ids]]))[0]
    values = betas[sample_ids].to_numpy(copy=True)
    residuals = values - values @ basis @ basis.T
    residual_std = np.linalg.norm(residuals, axis=1) / np.sqrt(sample_count - basis.shape[1])

    site_positions = rng.choice(real_study.sites["position"], len(values), replace=False)
    dosages = simulate_mosaic_genotypes(sample_count, rng)
    common_rows = np.flatnonzero(np.abs(dosages.mean(axis=1) / 2 - 0.5) < 0.4)
    common_positions = real_study.variants["position"].to_numpy()[common_rows]
    effects = np.zeros((len(values), fractions.shape[1]))
    for site in rng.permutation(len(values))[:meqtl_count]:
        distances = np.abs(common_positions - site_positions[site])
        g = dosages[rng.choice(common_rows[distances <= max(100_000, distances.min())])]
        site_pattern = rng.choice(PATTERNS) if pattern == "mixed" else pattern
        shape = draw_effect_shape(site_pattern, fractions, rng)
        column = (g - g.mean()) * (fractions.to_numpy() @ shape)
        se = residual_std[site] / np.linalg.norm(column - basis @ (basis.T @ column))
        effect_size = rng.choice([-1, 1]) * rng.uniform(4, 12) * se
        effects[site] = effect_size * shape
        values[site] += effect_size * column
    return GenotypedStudy(
        betas=pd.DataFrame(values, betas.index, sample_ids),
        dosages=pd.DataFrame(dosages, real_study.variants.index, sample_ids),
        fractions=fractions,
        samples=sheet.loc[sample_ids],
        sites=build_position_table(betas.index, site_positions),
        variants=real_study.variants,
        effects=pd.DataFrame(effects, betas.index, fractions.columns),
    )
