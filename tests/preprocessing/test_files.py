"""Finding, pairing and validating IDAT files, and joining them to the sample sheet."""

import gzip
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import jaxtca
from bench.preprocessing.accuracy import copy_pair
from jaxtca import InputError
from jaxtca.diagnostics import Diagnostics
from jaxtca.io.formats.idat import IdatChannel, encode_idat, read_idat
from jaxtca.preprocessing import platform_inference
from jaxtca.preprocessing.cohort import open_idat_cohort
from jaxtca.preprocessing.manifest import resolve_named_manifest

CHIP = "209900000002"
POSITIONS = [f"R0{row}C01" for row in range(1, 9)]
BARCODES = [f"{CHIP}_{position}" for position in POSITIONS]
ACCESSIONS = [f"GSM{index}" for index in (1, 10, 11, 12, 13, 14, 15, 16)]
GREEN_NAME, RED_NAME = (f"{BARCODES[2]}_{channel}.idat" for channel in ("Grn", "Red"))


def rename_samples(directory, names):
    for barcode, name in zip(BARCODES, names, strict=True):
        for path in list(directory.glob(f"{barcode}_*")):
            path.rename(directory / path.name.replace(barcode, name))


def write_pair(directory, sample, addresses):
    directory.mkdir(exist_ok=True)
    for index, suffix in enumerate(("Grn", "Red")):
        channel = IdatChannel(addresses, addresses % 1000 + index, "", "")
        (directory / f"{sample}_{suffix}.idat").write_bytes(encode_idat(channel))


@pytest.mark.parametrize(
    "id_columns",
    [
        {"Sample_Name": list("abcdefgh"), "Sentrix_ID": int(CHIP), "Sentrix_Position": POSITIONS},
        {"slide": CHIP, "array": [position.lower() for position in POSITIONS]},
        {"Basename": [f"C:\\scans\\{CHIP}\\{barcode}" for barcode in BARCODES]},
        {"geo_accession": ACCESSIONS},
    ],
    ids=lambda columns: next(iter(columns)),
)
@pytest.mark.parametrize("has_barcode", [True, False])
@pytest.mark.parametrize("is_file", [True, False])
def test_sheet_is_joined(id_columns, has_barcode, is_file, chip_directory, manifest):
    names = list(map("{}_{}".format, ACCESSIONS, BARCODES)) if has_barcode else ACCESSIONS
    rename_samples(chip_directory, names)
    sheet = pd.DataFrame(id_columns).assign(age=np.arange(8) + 0.5).iloc[[4, 0, 7, 1]]
    if is_file:
        sheet.to_csv(chip_directory / "sheet.csv", sep=";", index=False)
        sheet = chip_directory / "sheet.csv"
    diagnostics = Diagnostics(quiet=True)
    cohort = open_idat_cohort(chip_directory, sheet, manifest, diagnostics)
    assert cohort.sheet["age"].to_dict() == {names[index]: index + 0.5 for index in (0, 1, 4, 7)}
    assert [pair.sample for pair in cohort.pairs] == list(cohort.sheet.index)
    assert [(note.code, note.item_count) for note in diagnostics] == [("samples_not_in_table", 4)]


@pytest.mark.parametrize(
    ("ids", "message"),
    [(["x", "y"], "No row of the sample sheet"), (["GSM1"], "'GSM1' .* several arrays")],
)
def test_unusable_sheet_is_rejected(ids, message, chip_directory, manifest):
    rename_samples(chip_directory, [f"GSM1_{barcode}" for barcode in BARCODES])
    with pytest.raises(InputError, match=message):
        open_idat_cohort(chip_directory, pd.DataFrame({"sample": ids}), manifest, Diagnostics())


def test_tree_may_have_copies_links_and_other_letter_case(chip_directory, manifest):
    green = chip_directory / GREEN_NAME
    green.with_suffix(".idat.gz").write_bytes(gzip.compress(green.read_bytes()))
    (chip_directory / f"._{GREEN_NAME}").write_bytes(b"\0\5\26\7")
    (chip_directory / "nested").mkdir()
    (chip_directory / RED_NAME).rename(chip_directory / f"nested/{BARCODES[2]}_RED.IDAT")
    (chip_directory / "nested/cycle").symlink_to(chip_directory)
    cohort = open_idat_cohort(chip_directory, None, manifest, Diagnostics())
    assert [pair.sample for pair in cohort.pairs] == BARCODES


def swap_channels(green, red):
    content = green.read_bytes()
    shutil.copyfile(red, green)
    red.write_bytes(content)


def copy_to_subdirectory(green, _):
    (green.parent / "rescan").mkdir()
    shutil.copy(green, green.parent / "rescan")


def change_addresses(*paths):
    for path in paths:
        channel = read_idat(path)
        path.write_bytes(encode_idat(channel._replace(addresses=channel.addresses + 1)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _, red: red.unlink(), f"{RED_NAME} is missing"),
        (lambda green, _: green.write_bytes(green.read_bytes()[:5000]), "truncated"),
        (swap_channels, "are swapped"),
        (shutil.copyfile, "a copy of the other"),
        (lambda _, red: shutil.copy(red.with_name(f"{BARCODES[0]}_Red.idat"), red), "scanned as"),
        (copy_to_subdirectory, "the same sample ID"),
        (change_addresses, "is not of the platform"),
    ],
)
def test_damaged_pair_is_named(damage, message, chip_directory, manifest, tmp_path):
    damage(chip_directory / GREEN_NAME, chip_directory / RED_NAME)
    with pytest.raises(InputError, match=message) as error:
        jaxtca.preprocess_idats(chip_directory, tmp_path / "output", platform=manifest)
    assert GREEN_NAME in str(error.value)
    assert [path.name for path in tmp_path.iterdir()] == ["idats"]


def test_manifest_with_other_probes_at_the_same_addresses_is_rejected(chip_directory, manifest):
    table = pd.read_csv(manifest, sep="\t")
    is_type_one = table["col"] != "2"
    channels = table.loc[is_type_one, "col"]
    table.loc[is_type_one, "col"] = np.random.default_rng(0).permutation(channels)
    table.to_csv(other := chip_directory / "other.csv", index=False)
    with pytest.raises(InputError, match=r"Every array failed.*channel agreement.*platform"):
        jaxtca.preprocess_idats(chip_directory, chip_directory / "output", platform=other)


def test_illumina_manifest_is_read(data):
    manifest = resolve_named_manifest(data / "formats/manifest_excerpt.csv")
    assert list(manifest.sites[manifest.type_one_rows[:2]]) == ["cg03653856", "cg07525751"]
    assert list(manifest.is_red[:2]) == [False, True]
    assert list(manifest.addresses[[0, len(manifest.sites)]]) == [31729416, 71783336]
    assert manifest.load_chromosomes()[0] == "Y"


@pytest.mark.parametrize("bead_count", [500, 41_000])
def test_unknown_platform_is_named(bead_count, offline, tmp_path):
    write_pair(tmp_path, "unknown", np.arange(1, bead_count))
    with pytest.raises(InputError, match=r"unknown_Grn\.idat is of an unknown platform"):
        open_idat_cohort(tmp_path, None, "auto", Diagnostics())


def test_unavailable_manifest_is_named(offline, tmp_path):
    with pytest.raises(InputError, match=r"GSM2905400_Grn.*suggests HM450.*HM450\.ordering"):
        open_idat_cohort(copy_pair("GSM2905400", tmp_path), None, "auto", Diagnostics())


@pytest.mark.parametrize("platform", ["auto", "27k"])
@pytest.mark.parametrize("other_sample", ["GSM4411953", "GSM2905400"])
def test_mixed_platforms_are_refused_with_a_remedy(platform, other_sample, offline, tmp_path):
    copy_pair("4207113116_A", copy_pair(other_sample, tmp_path))
    with pytest.raises(InputError, match=rf"{other_sample}_Grn.*process each separately"):
        open_idat_cohort(tmp_path, None, platform, Diagnostics())
    sheet = pd.DataFrame({"sample": ["4207113116_A"]})
    assert open_idat_cohort(tmp_path, sheet, platform, Diagnostics()).manifest.name == "HM27"


@pytest.mark.parametrize(
    ("name", "bead_count"),
    [("MSA", 370_000), ("MM285", 380_000), ("EPIC", 1_052_641), ("EPICv2", 1_105_209)],
)
def test_platforms_of_similar_size_are_distinguished(
    name, bead_count, manifest, tmp_path, monkeypatch
):
    template = resolve_named_manifest(manifest)

    def load_manifest(platform):
        # The wrong platform's addresses are nearly all in the file too.
        first_address = 0 if platform.name == name else -50
        addresses = np.arange(first_address, first_address + 1000)
        return replace(template, name=platform.name, addresses=addresses)

    monkeypatch.setattr(platform_inference, "load_platform_manifest", load_manifest)
    write_pair(tmp_path, "sample", np.arange(bead_count))
    assert open_idat_cohort(tmp_path, None, "auto", Diagnostics()).manifest.name == name
