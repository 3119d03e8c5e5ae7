"""The hits and calls of `meqtl`, compared with tensorqtl's, at a false discovery rate of 0.05.

    python -m bench.qtl.power [--seeds 10] [--peer-seeds 1]

A call by tensorqtl is a site that is significant in its interaction test with that cell type's
fraction, after eigenMT and Benjamini–Hochberg. That takes a minute per study, so it is run only on
the mixed pattern.
"""

import argparse
import logging

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from bench.qtl.peer import run_tensorqtl
from bench.qtl.studies import PATTERNS, GenotypedStudy, load_real_study, simulate_planted_study

FDR = 0.05


def compare_on_real_study() -> None:
    study = load_real_study()
    p_values = run_tensorqtl(study, "bulk")["pval_beta"]
    # Storey's q-values with λ = 0.85, which tensorqtl would compute in R.
    null_proportion = min(np.mean(p_values > 0.85) / 0.15, 1)
    peer_hits = p_values.index[null_proportion * false_discovery_control(p_values) <= FDR]
    is_hit = study.run_meqtl().table["hit"]
    print(
        f"map_cis finds {len(peer_hits)} sites; {is_hit[peer_hits].sum()} are among the "
        f"{is_hit.sum()} hits of meqtl"
    )


def count_outcomes(study: GenotypedStudy, include_peer: bool) -> dict[str, int]:
    """Count the true and false hits and calls in one simulated study."""
    has_effect = study.effects != 0
    is_true_site = has_effect.any(axis=1)
    table = study.run_meqtl().table
    is_called = table[[f"called_{name}" for name in has_effect]].to_numpy()
    counts = {
        "sites": is_true_site.sum(),
        "true hits": (table["hit"] & is_true_site).sum(),
        "false hits": (table["hit"] & ~is_true_site).sum(),
        "effects": has_effect.to_numpy().sum(),
        "true calls": np.sum(is_called & has_effect.to_numpy()),
        "false calls": np.sum(is_called & ~has_effect.to_numpy()),
    }
    if include_peer:
        q_values = run_tensorqtl(study, "by-type").reindex(has_effect.index)[has_effect.columns]
        peer_calls = q_values <= FDR
        counts["tensorqtl true"] = (peer_calls & has_effect).to_numpy().sum()
        counts["tensorqtl false"] = (peer_calls & ~has_effect).to_numpy().sum()
    return counts


def print_outcomes(patterns: tuple[str, ...], seed_count: int, include_peer: bool) -> None:
    totals = {}
    for pattern in patterns:
        studies = (simulate_planted_study(pattern, seed) for seed in range(seed_count))
        totals[pattern] = pd.DataFrame([count_outcomes(s, include_peer) for s in studies]).sum()
    table = pd.DataFrame(totals).T
    table.loc["all"] = table.sum()
    call_counts = table["true calls"] + table["false calls"]
    table["false call rate"] = (table["false calls"] / call_counts).round(3)
    print(f"Summed over {seed_count} seeds:\n{table.to_string()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--peer-seeds", type=int, default=1, help="0 skips tensorqtl")
    arguments = parser.parse_args()
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    print_outcomes((*PATTERNS, "mixed"), arguments.seeds, include_peer=False)
    if arguments.peer_seeds:
        compare_on_real_study()
        print_outcomes(("mixed",), arguments.peer_seeds, include_peer=True)


if __name__ == "__main__":
    main()
