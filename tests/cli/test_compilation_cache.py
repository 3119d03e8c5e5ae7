"""The command's compilation cache recovers from corrupt entries and from lock failures."""

import subprocess
import sys

import pytest

SETUP_SCRIPT = """
import os, pathlib, sys, platformdirs
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
os.environ.pop("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", None)
directory = pathlib.Path(sys.argv[1])
platformdirs.user_cache_path = lambda name: directory
from jaxtca.cli.compilation_cache import enable_compilation_cache
enable_compilation_cache()
import jax, numpy
assert jax.config.jax_compilation_cache_max_size > 0

def compile_programs():
    jax.clear_caches()
    for function in (jax.numpy.sin, jax.numpy.cos):
        jax.jit(function)(numpy.ones(3))

def read_entries():
    return {path: path.read_bytes() for path in directory.glob("*/*-cache")}

compile_programs()
entries = read_entries()
assert len(entries) == 2
"""

CORRUPTION_SCRIPT = """
corrupt_path, intact_path = entries
corrupt_path.write_bytes(b"corrupt")
modification_time = intact_path.stat().st_mtime_ns
compile_programs()
assert corrupt_path.read_bytes() != b"corrupt"
assert intact_path.stat().st_mtime_ns == modification_time
"""

LOCK_FAILURE_SCRIPT = """
import errno, filelock
from unittest import mock
with mock.patch.object(filelock.FileLock, "acquire", side_effect={error}) as acquire:
    compile_programs()
assert acquire.call_count == 1
assert read_entries() == entries
"""


def run_cache_script(script, directory):
    command = [sys.executable, "-c", SETUP_SCRIPT + script, directory]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr


def test_only_the_corrupt_entry_is_replaced(tmp_path):
    run_cache_script(CORRUPTION_SCRIPT, tmp_path)


@pytest.mark.parametrize("error", ["filelock.Timeout('lock')", "OSError(errno.ENOLCK, 'no lock')"])
def test_lock_failure_keeps_the_entries_and_is_not_repeated(tmp_path, error):
    run_cache_script(LOCK_FAILURE_SCRIPT.format(error=error), tmp_path)
