"""Outputs are no more readable than inputs, and each is locked against concurrent runs."""

import errno
import os
import re
import subprocess
import sys
from unittest.mock import Mock

import pandas as pd
import pytest

import jaxtca
from jaxtca import InputError, resumable
from jaxtca.cli import main
from jaxtca.io import permissions
from jaxtca.io.input_files import collect_input_files
from jaxtca.io.table_reader import read_table
from jaxtca.io.write.atomic import write_atomically
from jaxtca.io.write.lock import lock_output
from jaxtca.io.write.tables import write_table


@pytest.fixture(autouse=True)
def default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.fixture
def input_path(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "sheet.csv").write_text("sample,age\na,1\nb,2\n")
    with collect_input_files():
        yield tmp_path / "in" / "sheet.csv"


def write_output_and_get_modes(directory):
    table = pd.DataFrame({"x": [1]})
    table.attrs["notes"] = ["one"]
    with write_atomically(directory, overwrite=True) as temporary_path:
        temporary_path.mkdir()
        write_table(table, temporary_path / "table.csv", overwrite=False)
        (temporary_path / "plain").write_text("")
    return {path.stat().st_mode & 0o777 for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("mode", "expected"), [(0o644, 0o644), (0o444, 0o644), (0o640, 0o640), (0o600, 0o600)]
)
def test_output_mode_matches_most_restrictive_input(input_path, tmp_path, mode, expected):
    assert write_output_and_get_modes(tmp_path / "out") == {0o644}
    public_input_path = input_path.with_name("other.csv")
    public_input_path.write_bytes(input_path.read_bytes())
    input_path.chmod(mode)
    read_table(input_path)
    read_table(public_input_path)
    assert write_output_and_get_modes(tmp_path / "out") == {expected}


def test_output_mode_ignores_inputs_of_earlier_commands(tmp_path):
    input_path = tmp_path / "betas.csv"
    input_path.write_text("site,a,b\ncg00000001,0.5,0.25\ncg00000002,0.1,0.75\n")
    for mode in (0o600, 0o644):
        input_path.chmod(mode)
        assert (
            main(
                [
                    "convert",
                    str(input_path),
                    "--out",
                    str(output_path := tmp_path / f"{mode:o}.zarr"),
                ]
            )
            == 0
        )
        assert {path.stat().st_mode & 0o777 for path in output_path.rglob("0*")} == {mode}


def test_result_tracks_only_its_own_input_files(tmp_path):
    cohort = jaxtca.simulate(50, 60, 3)
    for mode in (0o600, 0o644):
        path = tmp_path / f"{mode:o}.parquet"
        cohort.betas.to_parquet(path)
        path.chmod(mode)
        jaxtca.fit(jaxtca.open_matrix(path), cohort.fractions).save(tmp_path / f"{mode:o}.model")
        jaxtca.load(tmp_path / f"{mode:o}.model").save(tmp_path / f"{mode:o}.copy")
        assert {file.stat().st_mode & 0o777 for file in tmp_path.glob(f"{mode:o}.*")} == {mode}


def test_tables_of_a_private_model_give_a_private_output(tmp_path):
    cohort = jaxtca.simulate(50, 60, 3)
    jaxtca.fit(cohort.betas, cohort.fractions, cohort.samples).save(tmp_path / "private")
    (tmp_path / "private").chmod(0o600)
    model = jaxtca.load(tmp_path / "private")
    jaxtca.fit(cohort.betas, cohort.fractions, model.samples[["age"]]).save(tmp_path / "refitted")
    assert (tmp_path / "refitted").stat().st_mode & 0o777 == 0o600


def test_input_of_another_group_gives_owner_only_output(input_path, tmp_path):
    other_group_ids = (
        [1] if os.getuid() == 0 else [gid for gid in os.getgroups() if gid != os.getgid()]
    )
    if not other_group_ids:
        pytest.skip("this user is in one group only")
    os.chown(input_path, -1, other_group_ids[0])
    input_path.chmod(0o640)
    read_table(input_path)
    assert write_output_and_get_modes(tmp_path / "out") == {0o600}


def test_private_input_directory_restricts_output_outside_it(input_path, tmp_path, monkeypatch):
    # pytest's temporary directories are private, so treat them as public.
    get_permission_scope = permissions._get_permission_scope
    monkeypatch.setattr(
        permissions,
        "_get_permission_scope",
        lambda path, *bits: (
            get_permission_scope(path, *bits) if tmp_path in path.parents else permissions.EVERYONE
        ),
    )
    input_path.parent.chmod(0o700)
    read_table(input_path)
    assert write_output_and_get_modes(tmp_path / "out") == {0o600}


HOLD_LOCK_SCRIPT = """
import sys
from jaxtca.io.write.lock import lock_output
with lock_output(sys.argv[1]):
    print(flush=True)
    input()
"""


def test_second_run_is_rejected_until_lock_holder_exits(tmp_path, capsys):
    command = [sys.executable, "-c", HOLD_LOCK_SCRIPT, tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as lock_holder:
        lock_holder.stdout.readline()
        with pytest.raises(InputError, match=r"Another run is writing .*out"):
            write_output_and_get_modes(tmp_path / "out")
        assert main(["convert", __file__, "--out", str(tmp_path / "out")]) == 2
        assert "Another run" in capsys.readouterr().err
        lock_holder.kill()
    write_output_and_get_modes(tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("error_code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_lock_works_without_flock(tmp_path, monkeypatch, error_code):
    mock_source = f"""
def reject_flock(*arguments):
    raise OSError({error_code}, "not supported")
"""
    script = f"{mock_source}import fcntl\nfcntl.flock = reject_flock{HOLD_LOCK_SCRIPT}"
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(error_code, "not supported")))
    command = [sys.executable, "-c", script, tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as lock_holder:
        lock_holder.stdout.readline()
        (lock_path,) = tmp_path.iterdir()
        with pytest.raises(InputError, match=f"Another run .* delete {re.escape(str(lock_path))}"):
            write_output_and_get_modes(tmp_path / "out")
        lock_holder.kill()
    assert lock_path.exists()
    write_output_and_get_modes(tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]


def test_checkpoint_directory_is_locked(tmp_path):
    with resumable(tmp_path / "work"), pytest.raises(InputError, match="Another run"):
        resumable(tmp_path / "work", restart=True).__enter__()
    assert not os.listdir(tmp_path)


def test_lock_removes_directories_that_it_created(tmp_path):
    with lock_output(tmp_path / "new" / "out"), lock_output(tmp_path / "new" / "out"):
        pass
    assert not os.listdir(tmp_path)
