"""Outputs are written atomically, and replace only files that jaxtca wrote."""

import errno
import os
import subprocess
import sys

import pytest

from jaxtca import InputError
from jaxtca.io.write.atomic import validate_output_path, write_atomically


def write_directory(path, text, overwrite=False):
    with write_atomically(path, overwrite) as temporary_path:
        (temporary_path / "part").mkdir(parents=True)
        (temporary_path / "part" / text).write_text(text)


def list_entry_names(directory):
    return sorted(path.name for path in directory.rglob("*") if path.name != ".jaxtca")


def test_output_is_replaced_only_with_overwrite(tmp_path):
    write_directory(tmp_path / "out", "first")
    with pytest.raises(InputError) as raised:
        write_directory(tmp_path / "out", "second")
    assert raised.value.message.parameter_names == ("overwrite",)
    (tmp_path / "out").chmod(0o700)
    write_directory(tmp_path / "out", "third", overwrite=True)
    assert list_entry_names(tmp_path) == ["out", "part", "third"]
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o700


def test_unlisted_files_are_never_deleted(tmp_path, monkeypatch):
    write_directory(tmp_path / "out", "first")
    (tmp_path / "out" / "part" / "thesis").write_text("mine")
    monkeypatch.chdir(tmp_path)
    for path in ("out", "out/part", "."):
        with pytest.raises(InputError, match="did not write"):
            write_directory(path, "second", overwrite=True)
    assert list_entry_names(tmp_path) == ["first", "out", "part", "thesis"]


def test_link_to_directory_counts_as_unlisted_file(tmp_path):
    write_directory(tmp_path / "out", "first")
    (tmp_path / "out" / "link").symlink_to(tmp_path)
    with pytest.raises(InputError, match="'link'"):
        write_directory(tmp_path / "out", "second", overwrite=True)


def test_empty_directory_needs_no_overwrite(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    write_directory(tmp_path / "a", "first")
    assert list_entry_names(tmp_path / "a") == ["first", "part"]

    (tmp_path / "b").mkdir()
    monkeypatch.chdir(tmp_path / "b")
    write_directory(".", "first")
    write_directory(".", "second", overwrite=True)
    assert os.listdir("part") == ["second"]


def test_full_disk_preserves_previous_output(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_directory(tmp_path / "out", "first")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=f"No space.*'{tmp_path / 'out'}'"):
        write_directory(tmp_path / "out", "second", overwrite=True)
    assert list_entry_names(tmp_path) == ["first", "out", "part"]


EXIT_DURING_RENAME_SCRIPT = """
import os, sys
from jaxtca.io.write.atomic import write_atomically
os.replace = lambda *_: os._exit(9)
with write_atomically(sys.argv[1], True) as temporary_path:
    temporary_path.mkdir()
"""


def test_previous_output_is_restored_after_killed_run(tmp_path):
    write_directory(tmp_path / "out", "first")
    process = subprocess.run(
        [sys.executable, "-c", EXIT_DURING_RENAME_SCRIPT, tmp_path / "out"], check=False
    )
    assert process.returncode == 9
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="exists"):
        write_directory(tmp_path / "out", "second")
    assert list_entry_names(tmp_path) == ["first", "out", "part"]


def test_validation_preserves_active_staging_directory(tmp_path):
    with write_atomically(tmp_path / "out", False) as temporary_path:
        temporary_path.write_text("first")
        validate_output_path(tmp_path / "out", overwrite=False)
    assert (tmp_path / "out").read_text() == "first"


def test_path_below_file_is_rejected(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(InputError, match="not a writable directory"):
        validate_output_path(tmp_path / "file" / "out", overwrite=False)
