"""The table `qc.csv`: which arrays failed, and which samples need their identity checked."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.io.detect.cell_values import to_strings
from jaxtca.io.input_files import Provenance
from jaxtca.io.read_errors import translate_path_errors
from jaxtca.io.table_reader import read_table
from jaxtca.messages import SampleIds, format_name_list
from jaxtca.preprocessing.genotypes import estimate_contamination, find_first_identical
from jaxtca.preprocessing.sample_keys import find_sample_names
from jaxtca.preprocessing.sex import predict_sex, read_reported_sex

QC_FILE = "qc.csv"
# The codes of the notes that a summary repeats.
PROMINENT_NOTE_CODES = (
    "arrays_failed",
    "sex_mismatches",
    "duplicate_samples",
    "contaminated_samples",
    "cohort_poorly_converted",
)

# The channel agreement is 0.5 for an array without DNA, whose detection rate can still be high:
# pOOBAH's background is then biased by the choice of the brighter channel.
MIN_DETECTION_RATE = 0.5
MIN_CHANNEL_AGREEMENT = 0.75
# Tissues, species and scanners differ, so these two bounds are relative to the cohort's median.
MIN_RELATIVE_DETECTION_RATE = 0.9
MIN_RELATIVE_INTENSITY = 0.2
MIN_BISULFITE_CONVERSION = 0.8
# About five times the estimate's noise with 60 SNPs.
MAX_CONTAMINATION = 0.1

_TEXT_COLUMNS = (
    "name",
    "chip",
    "position",
    "failure",
    "predicted_sex",
    "reported_sex",
    "duplicate_of",
)


def build_qc_table(
    metrics: pd.DataFrame, snp_betas: np.ndarray, min_detection_rate: float | None
) -> pd.DataFrame:
    """Add the columns that compare arrays with each other. Failed arrays are not compared."""
    failures = _describe_failures(metrics, min_detection_rate)
    is_passed = failures.isna().to_numpy()
    passed = metrics[is_passed]
    first_ids = passed.index[find_first_identical(snp_betas[is_passed])]
    qc = metrics.assign(
        contamination=pd.Series(estimate_contamination(snp_betas[is_passed]), passed.index),
        duplicate_of=pd.Series(first_ids, passed.index)[first_ids != passed.index],
        predicted_sex=predict_sex(passed["x_intensity"], passed["y_intensity"]),
    )
    qc.insert(2, "failed", ~is_passed)
    qc.insert(3, "failure", failures)
    return qc


def compare_with_sheet(qc: pd.DataFrame, sheet: pd.DataFrame) -> pd.DataFrame:
    """Return `qc` with `name`, `reported_sex` and `sex_mismatch` according to `sheet`."""
    predicted_sex = qc["predicted_sex"]
    reported_sex = read_reported_sex(sheet, predicted_sex)
    is_compared = predicted_sex.notna() & reported_sex.notna()
    qc = qc.assign(
        reported_sex=reported_sex, sex_mismatch=is_compared & predicted_sex.ne(reported_sex)
    )
    if "name" not in qc and (names := find_sample_names(sheet)) is not None:
        qc.insert(0, "name", names)
    return _normalize_text_columns(qc)


def read_qc_table(path: Path) -> pd.DataFrame:
    """Read a `qc.csv`, with the provenance in its sidecar file.

    Raises:
        InputError: If either file is damaged.
    """
    qc = read_table(path)
    with translate_path_errors(path):
        is_valid = (qc[["failed", "sex_mismatch"]].dtypes == "bool").all()
        if not is_valid:
            raise InputError("The columns failed and sex_mismatch must be true or false.")
    qc = _normalize_text_columns(qc)
    sidecar_path = Path(f"{path}.json")
    with translate_path_errors(sidecar_path):
        qc.attrs = {"provenance": Provenance(json.loads(sidecar_path.read_bytes())["provenance"])}
    return qc


def record_qc_findings(qc: pd.DataFrame, kept_samples: pd.Index, diagnostics: Diagnostics) -> None:
    """Record a note, with one of `PROMINENT_NOTE_CODES`, for each kind of finding in `qc`."""

    def record_samples(code: str, ids: pd.Index, text: str) -> None:
        if len(ids):
            start = f"{len(ids):,} {'sample' if len(ids) == 1 else 'samples'} {text}"
            diagnostics.record_warning(code, start, SampleIds(ids), ".", item_count=len(ids))

    failed_ids = qc.index[qc["failed"]]
    outcome = "kept" if failed_ids.isin(kept_samples).any() else "excluded"
    record_samples("arrays_failed", failed_ids, f"failed quality control ({outcome})")
    record_samples("sex_mismatches", qc.index[qc["sex_mismatch"]], "with a sex mismatch")
    if len(first_ids := qc["duplicate_of"].dropna()):
        pairs = [f"{first} = {sample}" for sample, first in first_ids.items()]
        ids = dict.fromkeys([*first_ids, *first_ids.index])
        diagnostics.record_warning(
            "duplicate_samples",
            f"{len(pairs):,} {'duplicate' if len(pairs) == 1 else 'duplicates'} of another "
            "sample's genotype",
            SampleIds(ids, text=f": {format_name_list(pairs)}"),
            ".",
            item_count=len(pairs),
        )
    contaminated_ids = qc.index[qc["contamination"] > MAX_CONTAMINATION]
    record_samples("contaminated_samples", contaminated_ids, "possibly contaminated")
    conversion = _compute_median(qc.loc[~qc["failed"], "bisulfite_conversion"])
    if conversion < MIN_BISULFITE_CONVERSION:
        diagnostics.record_warning(
            "cohort_poorly_converted",
            f"The median bisulfite conversion is only {conversion:.0%}, so the betas are too high.",
        )


def _describe_failures(metrics: pd.DataFrame, min_detection_rate: float | None) -> pd.Series:
    """Return the criteria that each array fails, separated by ";", or NaN if it fails none."""
    rates = metrics["detection_rate"]
    is_noise = metrics["channel_agreement"] < MIN_CHANNEL_AGREEMENT
    working = metrics[~is_noise & (rates >= MIN_DETECTION_RATE)].select_dtypes("number")
    typical = {name: _compute_median(column) for name, column in working.items()}
    if min_detection_rate is None:
        relative_bound = MIN_RELATIVE_DETECTION_RATE * typical["detection_rate"]
        min_detection_rate = np.fmax(MIN_DETECTION_RATE, relative_bound)
    # If most arrays are poorly converted, excluding them would leave no cohort. A note says so.
    is_cohort_converted = typical["bisulfite_conversion"] >= MIN_BISULFITE_CONVERSION
    is_unconverted = metrics["bisulfite_conversion"] < MIN_BISULFITE_CONVERSION
    criteria = {
        "detection rate": rates < min_detection_rate,
        "intensity": metrics["intensity"] < MIN_RELATIVE_INTENSITY * typical["intensity"],
        "channel agreement": is_noise,
        "bisulfite conversion": is_unconverted & is_cohort_converted,
    }
    names = np.array(list(criteria))
    failures = [";".join(names[row]) or None for row in np.transpose(list(criteria.values()))]
    return pd.Series(failures, metrics.index)


def _compute_median(column: pd.Series) -> float:
    values = column.dropna()
    return float(values.median()) if len(values) else np.nan


def _normalize_text_columns(qc: pd.DataFrame) -> pd.DataFrame:
    """Give these columns one type, even if they are empty or were read as numbers."""
    columns = {
        name: pd.Series(to_strings(qc[name]).to_pylist(), qc.index, dtype=str)
        for name in _TEXT_COLUMNS
        if name in qc
    }
    return qc.assign(**{name: column.mask(column == "") for name, column in columns.items()})
