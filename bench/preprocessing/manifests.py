"""Generated manifests, which stand in for those of the platforms that are not in the data."""

from pathlib import Path

import numpy as np
import pandas as pd

from jaxtca.preprocessing.array_metrics import CONVERSION_CONTROLS

EPIC_V2_PROBE_COUNT = 937_055
_SNP_COUNT = 65
_OTHER_CONTROL_COUNT = 60


def write_manifest(path: Path, probe_count: int = EPIC_V2_PROBE_COUNT, seed: int = 0) -> Path:
    """Write a manifest that is also a site table, with about the proportions of EPIC v2."""
    rng = np.random.default_rng(seed)
    pool = 80_000_000 + 7 * rng.permutation(2 * probe_count + _OTHER_CONTROL_COUNT)
    channels = rng.choice(["2", "R", "G"], probe_count, p=[0.82, 0.12, 0.06])
    y_proportion = max(0.0006, 20 / probe_count)
    chromosomes = [f"chr{name}" for name in (*range(1, 23), "X", "Y")]
    proportions = [*[(0.975 - y_proportion) / 22] * 22, 0.025, y_proportion]
    ids = [f"cg{index * (27_000_000 // probe_count):08d}_TC21" for index in range(probe_count)]
    ids[-_SNP_COUNT:] = [f"rs{1000 + index}_TC21" for index in range(_SNP_COUNT)]
    probes = pd.DataFrame(
        {
            "Probe_ID": ids,
            "M": pd.Series(pool[:probe_count], dtype="Int64").mask(channels == "2"),
            "U": pool[probe_count : 2 * probe_count],
            "col": channels,
            "chromosome": rng.choice(chromosomes, probe_count, p=proportions),
            "position": pd.array(rng.integers(1, 4 * 10**7, probe_count), "Int64"),
            "masked": rng.random(probe_count) < 0.035,
        }
    )
    probes.loc[probe_count - _SNP_COUNT :, ["chromosome", "masked"]] = "chr1", True
    addresses = [*np.array(CONVERSION_CONTROLS)[:6, :2].ravel(), *pool[2 * probe_count :]]
    controls = pd.DataFrame({"Probe_ID": [f"ctl_{item}" for item in addresses], "U": addresses})
    pd.concat([probes, controls.assign(col="2", masked=False)]).to_csv(path, sep="\t", index=False)
    return path
