"""Variants of the planted study: more patterns, 12 cell types, and runs of neighbouring sites."""

from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from bench.association.planted import (
    COVARIATES,
    PATTERNS,
    PlantedStudy,
    draw_effect_shape,
    simulate_planted_study,
)
from bench.region_search.accuracy import read_saliva_betas, read_saliva_sites
from bench.study.planted import add_fraction_noise

type ShapeSampler = Callable[[], np.ndarray]

_PLANTED_SITE_COUNT = 200
_RUN_LENGTH = 5
_MAX_RUN_SPAN_BP = 400
# Each type's subtypes, with their mean proportions of it, and the Dirichlet concentration.
_SUBTYPES = {
    "CD4.": ({"CD4mem": 0.55, "CD4nv": 0.37, "Treg": 0.08}, 8),
    "CD8.": ({"CD8mem": 0.65, "CD8nv": 0.35}, 8),
    "Bcells": ({"Bnv": 0.7, "Bmem": 0.3}, 8),
    "Nue": ({"Neu": 0.95, "Eos": 0.035, "Bas": 0.015}, 60),
}


class StudyDesign(NamedTuple):
    """How a study is simulated.

    Attributes:
        sample_count: The number of samples. Saliva has 100.
        fraction_noise_std: The noise added to the fractions that `ewas` receives.
        has_subtypes: Whether the six cell types are split into 12.
        errors: "blood" for independent sites, or "saliva" for the correlations of `saliva-chr22`.
        layout: With positions, whether effects are "scattered", lie in "runs" of five sites with
            one pattern, or in "unshared runs" whose sites each draw their own pattern.
    """

    sample_count: int = 200
    fraction_noise_std: float = 0.0
    has_subtypes: bool = False
    errors: Literal["blood", "saliva"] = "blood"
    layout: Literal["scattered", "runs", "unshared runs"] | None = None


def simulate_study(
    pattern: str, design: StudyDesign, seed: int, copies: int = 40
) -> tuple[PlantedStudy, pd.DataFrame | None]:
    """Simulate a study with `copies` × 500 sites, and its site table if it has a `layout`.

    Each effect is 3 to 7 of the standard errors that it has if its pattern is known. The sites of a
    run have the same sign and independent sizes.
    """
    rng = np.random.default_rng([seed, *pattern.encode()])
    study = simulate_planted_study("", seed, samples=design.sample_count, copies=copies, planted=0)
    fractions = _split_cell_types(study.fractions, rng) if design.has_subtypes else study.fractions
    values = study.betas.to_numpy()
    if design.errors == "saliva":
        values = 0.5 + 0.03 * _compute_saliva_normal_scores()[: len(values)]
    sites = read_saliva_sites().iloc[: len(values)].set_axis(study.betas.index)

    y = study.samples["y"].to_numpy()
    basis = np.linalg.qr(np.hstack([fractions, study.samples[COVARIATES]])).Q
    tested_columns = fractions.to_numpy() * (y - y.mean())[:, None]
    residual_columns = tested_columns - basis @ (basis.T @ tested_columns)
    draw_shape = _make_shape_sampler(pattern, fractions, rng)
    effects = np.zeros((len(values), fractions.shape[1]))
    for rows in _choose_planted_rows(sites["position"].to_numpy(), design.layout, rng):
        shape, sign = draw_shape(), rng.choice([-1, 1])
        for row in rows:
            if design.layout == "unshared runs":
                shape = draw_shape()
            residuals = values[row] - basis @ (basis.T @ values[row])
            std = np.sqrt(residuals @ residuals / (len(y) - basis.shape[1]))
            se = std / np.linalg.norm(residual_columns @ shape)
            effects[row] = sign * rng.uniform(3, 7) * se * shape
    study = PlantedStudy(
        pd.DataFrame(values + effects @ tested_columns.T, sites.index, fractions.index),
        fractions,
        study.samples,
        pd.DataFrame(effects, sites.index, fractions.columns),
    )
    if design.fraction_noise_std:
        study = add_fraction_noise(study, design.fraction_noise_std, seed)
    return study, sites if design.layout else None


def _make_shape_sampler(
    pattern: str, fractions: pd.DataFrame, rng: np.random.Generator
) -> ShapeSampler:
    """Parse a pattern of `PATTERNS`, or one of the forms below.

    "only A B" and "without A B" name cell types. "only 3" and "without 2" choose that many at
    random, once per study. "mixed" draws one of `PATTERNS` for each effect, and "unequal" gives all
    types sizes from 0.5 to 1.5.
    """
    cell_types = fractions.columns
    if pattern in PATTERNS:
        return lambda: draw_effect_shape(pattern, fractions, rng)
    if pattern == "mixed":
        return lambda: draw_effect_shape(rng.choice(PATTERNS), fractions, rng)
    if pattern == "unequal":
        return lambda: rng.uniform(0.5, 1.5, len(cell_types))
    keyword, *names = pattern.split()
    if names[0].isdigit():
        names = rng.choice(cell_types, int(names[0]), replace=False)
    return lambda: 1.0 * (cell_types.isin(names) == (keyword == "only"))


def _choose_planted_rows(
    positions: np.ndarray, layout: str | None, rng: np.random.Generator
) -> np.ndarray:
    """Return the rows with an effect, as runs × sites. Runs are at least 2,000 bp apart."""
    if layout in (None, "scattered"):
        return rng.permutation(len(positions))[:_PLANTED_SITE_COUNT, None]
    spans = positions[_RUN_LENGTH - 1 :] - positions[: 1 - _RUN_LENGTH]
    starts: list[int] = []
    for start in rng.permutation(np.flatnonzero(spans <= _MAX_RUN_SPAN_BP)):
        if all(abs(positions[start] - positions[starts]) > 2000):
            starts.append(start)
        if len(starts) * _RUN_LENGTH == _PLANTED_SITE_COUNT:
            break
    return np.array(starts)[:, None] + np.arange(_RUN_LENGTH)


def _split_cell_types(fractions: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    subtypes = {}
    for name, (means, concentration) in _SUBTYPES.items():
        proportions = rng.dirichlet(concentration * np.array([*means.values()]), len(fractions))
        subtypes.update(zip(means, proportions.T * fractions[name].to_numpy(), strict=True))
    return fractions.drop(columns=list(_SUBTYPES)).assign(**subtypes)


@cache
def _compute_saliva_normal_scores() -> np.ndarray:
    """Keep the sites' rank correlations, without the heavy tails that make planted effects easy."""
    ranks = read_saliva_betas().rank(axis=1)
    return np.nan_to_num(special.ndtri(ranks.div(ranks.count(axis=1) + 1, axis=0).to_numpy()))
