"""The calls, labels and posterior effects of `jaxtca.ewas`, at its default settings.

    python -m bench.cell_type_calls.accuracy SCENARIO ... [--seeds 10] [--patterns PATTERN ...]

The percentages are pooled over the seeds. A study with positions is also called without them.
"""

import argparse
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

import jaxtca
from bench.association.planted import COVARIATES, PATTERNS
from bench.cell_type_calls.studies import StudyDesign, simulate_study
from jaxtca.cell_type_calls.calls import call_cell_types
from jaxtca.engine import Engine
from jaxtca.study.result import Study

_SIX_TYPES = ("CD4.", "CD8.", "mono", "Bcells", "NK", "Nue")
_LEFT_OUT = (*(f"without {name}" for name in _SIX_TYPES), "without mono Bcells", "without 2")
_TRIPLES = ("only CD4mem CD8mem Bmem", "only 3")
_UNRESOLVED_BY_SITE = ("lineage", "any one type", "any two types", "mixed")


class Scenario(NamedTuple):
    """A design, and the patterns that are each planted in their own studies."""

    design: StudyDesign
    patterns: Sequence[str]


_NOISY = StudyDesign(sample_count=300, fraction_noise_std=0.02)
_SALIVA = StudyDesign(sample_count=100, errors="saliva")
SCENARIOS = {
    "standard": Scenario(StudyDesign(), PATTERNS),
    "left-out": Scenario(StudyDesign(), _LEFT_OUT),
    "12-types": Scenario(StudyDesign(has_subtypes=True), _TRIPLES),
    "other": Scenario(StudyDesign(), ("mixed", "unequal")),
    "noisy-standard": Scenario(_NOISY, PATTERNS),
    "noisy-left-out": Scenario(_NOISY, _LEFT_OUT),
    "noisy-12-types": Scenario(_NOISY._replace(has_subtypes=True), _TRIPLES),
    "runs": Scenario(StudyDesign(layout="runs"), _UNRESOLVED_BY_SITE),
    "saliva-runs": Scenario(_SALIVA._replace(layout="runs"), _UNRESOLVED_BY_SITE),
    "saliva-scattered": Scenario(_SALIVA._replace(layout="scattered"), _UNRESOLVED_BY_SITE),
    "saliva-unshared": Scenario(_SALIVA._replace(layout="unshared runs"), _UNRESOLVED_BY_SITE),
}


def count_outcomes(table: pd.DataFrame, effects: pd.DataFrame) -> dict[str, int]:
    """Count the right and wrong calls, labels and posterior effects in `table`."""
    is_called, means, stds = (
        table[[f"{quantity}_{name}" for name in effects]].to_numpy()
        for quantity in ("called", "posterior_effect", "posterior_sd")
    )
    truth = effects.to_numpy()
    has_effect = truth != 0
    labels = table["pattern"].fillna("unresolved")
    excludes = ~labels.str.match("at least|all types|unresolved").to_numpy()
    is_named = [
        effects.columns.isin(label.removeprefix("within ").split(" + "))
        for label in labels[excludes]
    ]
    is_excluded = ~np.array(is_named, bool).reshape(-1, truth.shape[1])
    masks = {
        "effects": has_effect,
        "calls": is_called,
        "right calls": is_called & has_effect,
        "excluding labels": excludes,
        "wrong labels": (is_excluded & has_effect[excludes]).any(axis=1),
        "right signs": is_called & (means * truth > 0),
        "covered": is_called & (abs(means - truth) <= 1.96 * stds),
    }
    return {name: int(mask.sum()) for name, mask in masks.items()}


def call_without_positions(study: Study) -> pd.DataFrame:
    """Repeat the last step of `ewas`, the only one that uses positions, without them."""
    calls = call_cell_types(
        study.association.effects,
        study.table["hit"].to_numpy(),
        study.cell_types,
        levels=study.levels,
        fdr=study.fdr,
        engine=Engine(),
        cell_type_correlation=study.cell_type_correlation,
        design_effect=study.table.attrs["design_effect"],
    )
    return pd.DataFrame(calls.columns)


def measure_study(pattern: str, design: StudyDesign, seed: int, copies: int) -> dict[str, int]:
    planted, site_table = simulate_study(pattern, design, seed, copies)
    study = jaxtca.ewas(
        planted.betas,
        planted.fractions,
        planted.samples,
        phenotype="y",
        global_covariates=COVARIATES,
        site_table=site_table,
    )
    counts = count_outcomes(study.table, planted.effects)
    if site_table is not None:
        alone = count_outcomes(call_without_positions(study), planted.effects)
        counts["right calls alone"] = alone["right calls"]
    return counts


def format_totals(totals: pd.Series) -> str:
    """Format one pattern's counts. The sign is judged at the right calls, and coverage at all."""
    call_count = max(totals["calls"], 1)
    text = (
        f"called {totals['right calls'] / totals['effects']:5.1%}"
        f"  false {(totals['calls'] - totals['right calls']) / call_count:5.1%}"
        f"  wrong labels {totals['wrong labels']:3} of {totals['excluding labels']:4}"
        f"  sign {totals['right signs'] / max(totals['right calls'], 1):6.1%}"
        f"  covered {totals['covered'] / call_count:6.1%}"
    )
    if "right calls alone" in totals:
        text += (
            f"  without positions {totals['right calls alone'] / totals['effects']:5.1%}"
            f"  ratio {totals['right calls'] / max(totals['right calls alone'], 1):.2f}"
        )
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="+", choices=SCENARIOS)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--copies", type=int, default=40, help="sites, in units of 500")
    parser.add_argument("--patterns", nargs="+", help="instead of the scenarios' own")
    arguments = parser.parse_args()
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for name in arguments.scenarios:
        design, patterns = SCENARIOS[name]
        for pattern in arguments.patterns or patterns:
            counts = [measure_study(pattern, design, seed, arguments.copies) for seed in seeds]
            print(f"{name:16} {pattern:23} {format_totals(pd.DataFrame(counts).sum())}", flush=True)


if __name__ == "__main__":
    main()
