"""The agreement of `preprocess_idats` with sesame's results for the real 27K and Mammal40 pairs.

python -m bench.preprocessing.accuracy
"""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jaxtca
from bench.data import DATA_DIRECTORY

SAMPLES = {"HM27": "4207113116_A", "Mammal40": "GSM4411953"}


def copy_pair(sample: str, directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    for path in (DATA_DIRECTORY / "idat").glob(f"{sample}_*.idat.gz"):
        shutil.copyfile(path, directory / path.name)
    return directory


def read_all_betas(arrays: jaxtca.PreprocessedArrays) -> pd.DataFrame:
    matrix = arrays.betas
    return pd.DataFrame(matrix.read(np.arange(matrix.shape[0])), matrix.sites, matrix.samples)


def compare_with_sesame(sample: str, directory: Path) -> dict[str, object]:
    copy_pair(sample, directory / "idats")
    raw, processed = (
        jaxtca.preprocess_idats(directory / "idats", directory / f"raw={is_raw}", raw=is_raw)
        for is_raw in (True, False)
    )
    expected = pd.read_csv(DATA_DIRECTORY / f"idat/{sample}.sesame.csv.gz", index_col=0)
    expected = expected[~expected.index.str.startswith("ctl")]
    raw_betas, betas = (
        read_all_betas(item).loc[expected.index, sample] for item in (raw, processed)
    )
    errors = (betas - expected["cdpb"]).abs()
    return {
        "platform": processed.platform,
        "raw_max_error": (raw_betas - expected["raw"]).abs().max(skipna=False),
        "mean_error": errors.mean(),
        "max_error": errors.max(),
        "mask_agreement": (betas.isna() == expected["cdpb"].isna()).mean(),
    }


def main() -> None:
    os.environ["JAXTCA_DATA"] = str(DATA_DIRECTORY)
    with tempfile.TemporaryDirectory() as directory:
        rows = [compare_with_sesame(name, Path(directory) / name) for name in SAMPLES.values()]
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
