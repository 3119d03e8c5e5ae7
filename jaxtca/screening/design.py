"""The design of a screen: its groups, covariate adjustment and clusters of related samples."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.confounders.clusters import SUBSAMPLE_SITE_COUNT, ClusterSpec, find_clusters
from jaxtca.confounders.groupings import SampleClusters, encode_groups
from jaxtca.confounders.hidden_factors import FactorSelection, HiddenFactors, find_hidden_factors
from jaxtca.confounders.latent_factors import LatentFactorCount
from jaxtca.confounders.permutations import generate_permutations
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine, select_random_sites
from jaxtca.io.matrix import Matrix, MatrixView
from jaxtca.linalg.dense import orthonormalize_columns
from jaxtca.screening.adjustment import (
    LocationScaleDesign,
    adjust_values,
    build_location_scale_design,
)
from jaxtca.screening.bins import choose_bin_edges
from jaxtca.screening.block import ScreenInputs
from jaxtca.screening.design_effects import ClusterContrastOverlap, compute_cluster_overlap
from jaxtca.screening.inputs import GroupedSamples
from jaxtca.screening.kernels import Kernels

# Each site uses one of this many permutations, so that the sites' results are nearly independent.
_PERMUTATION_COUNT = 256
# Candidate bin edges around each kernel, in standard deviations: out to sinh(8) = 1,490.
_STANDARD_GRID = np.sinh(np.linspace(-8, 8, 4001))


@dataclass(frozen=True)
class ScreenDesign:
    """The design, with samples sorted by ID so that results do not depend on the column order.

    Attributes:
        matrix: The betas, with sorted columns.
        group_codes: Each sample's group, numbered from 0.
        adjustment: The design for covariates and fractions, if there are any.
        clusters: All groupings of related samples. Permutations preserve them.
        cluster_overlaps: The overlap of each grouping with the group contrasts.
    """

    matrix: Matrix
    group_codes: np.ndarray
    adjustment: LocationScaleDesign | None
    clusters: SampleClusters
    cluster_overlaps: tuple[ClusterContrastOverlap, ...]

    def build_inputs(self, kernels: Kernels) -> ScreenInputs:
        """Build the shared inputs of the block function, with the unpermuted labels."""
        return ScreenInputs(
            mean=kernels.mean,
            sd=kernels.sd,
            log_peak=kernels.log_peak,
            alpha=kernels.alpha,
            bounded=kernels.bounded,
            bin_edges=compute_bin_edges(kernels),
            group_codes=self.group_codes,
            group_sizes=np.bincount(self.group_codes).astype(np.int32),
            labellings=self.group_codes[None].astype(np.int8),
            adjustment=self.adjustment,
            cluster_overlaps=self.cluster_overlaps,
            sweep_count=np.array(0, np.int32),
        )

    def permute_labels(self, inputs: ScreenInputs, seed: int) -> ScreenInputs:
        """Return `inputs` with permutations of the labels that preserve the clusters."""
        labels = self.group_codes.astype(str)
        permutations = generate_permutations(
            labels, self.clusters, self.matrix.samples, _PERMUTATION_COUNT, seed
        )
        return inputs._replace(labellings=np.array(list(permutations)).astype(np.int8))


@dataclass(frozen=True)
class CovariateAdjuster:
    """Maps betas of the screened samples to the adjusted values that the screen compared."""

    samples: pd.Index
    group_codes: np.ndarray
    adjustment: LocationScaleDesign

    def __call__(self, values: pd.DataFrame, engine: Engine | None = None) -> pd.DataFrame:
        """Adjust `values`, which are sites × samples, and keep the order of their columns."""
        engine = engine or Engine()
        ordered = values[self.samples].to_numpy()
        adjusted = engine.call(adjust_values, ordered, self.group_codes, self.adjustment).values
        return pd.DataFrame(adjusted, values.index, self.samples)[values.columns]


class ScreenDesigns(NamedTuple):
    """The designs of one screen.

    Attributes:
        reported: The design that adjusts for the decided hidden factors.
        alternatives: The designs for the direct and the total effect, where they differ from it.
        hidden_factors: The factors that any of them adjusts for.
    """

    reported: ScreenDesign
    alternatives: dict[FactorSelection, ScreenDesign]
    hidden_factors: HiddenFactors


def build_screen_designs(
    grouped: GroupedSamples,
    cluster_spec: ClusterSpec,
    factor_count: LatentFactorCount,
    seed: int,
    diagnostics: Diagnostics,
) -> ScreenDesigns:
    """Find the clusters of related samples and the hidden factors, and build the adjustments."""
    order = grouped.dataset.samples.argsort()
    matrix = MatrixView(grouped.dataset.matrix, order)
    group_codes = grouped.labels.cat.codes.to_numpy(np.int32)[order]
    covariates = grouped.basis.vectors[order]
    indicators = np.eye(group_codes.max() + 1)[group_codes, 1:]
    values = matrix.read(np.sort(select_random_sites(matrix.sites, SUBSAMPLE_SITE_COUNT, seed)))
    sheet = grouped.dataset.sheet.iloc[order]
    group_column = str(grouped.labels.name)
    design_columns = np.hstack([covariates, indicators])
    clusters = find_clusters(
        values, design_columns, sheet, cluster_spec, diagnostics, exclude=[group_column]
    )
    records = sheet.drop(columns=group_column, errors="ignore")
    factors = find_hidden_factors(values, covariates, indicators, records, factor_count)
    if factor_count == "auto":
        # A factor with equal means in the groups confounds nothing, and a difference in its
        # variance is what the screen looks for.
        factors = HiddenFactors(factors.values[factors.decisions.index], factors.decisions)

    def build_design(selection: FactorSelection) -> ScreenDesign:
        basis = covariates
        if (columns := factors.select_factors(selection)).size:
            basis = orthonormalize_columns(np.hstack([covariates, columns]))
        adjustment = build_location_scale_design(group_codes, basis)
        overlaps = tuple(
            compute_cluster_overlap(encode_groups(grouping.codes), adjustment.contrasts)
            for grouping in clusters.groupings
        )
        has_covariates = basis.shape[1] > 1
        return ScreenDesign(
            matrix, group_codes, adjustment if has_covariates else None, clusters, overlaps
        )

    alternatives = {selection: build_design(selection) for selection in factors.list_alternatives()}
    return ScreenDesigns(build_design("decided"), alternatives, factors)


def compute_bin_edges(kernels: Kernels) -> np.ndarray:
    """Compute bin edges for these kernels that are distinct in float32."""
    grid = (kernels.mean + kernels.sd * _STANDARD_GRID[:, None]).ravel()
    if kernels.bounded:
        grid = np.append(grid.clip(0, 1), [0, 1])
    grid = np.unique(grid)
    return np.unique(choose_bin_edges(grid, kernels.log_density(grid)).astype(np.float32))
