from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from subprocess import CompletedProcess
from unittest.mock import Mock

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"
# For each notebook: what replaces its parameters, and what its output must then say.
RUNS = {
    "arthritis": ("", "500 of 500 sites tested in 658 samples"),
    "idat_study": ("N_SAMPLES = 32", "1 sample with a sex mismatch"),
    "large_cohort": ("N_SITES, N_SAMPLES = 500, 300", "called falsely"),
    "screening": ("N_SITES, N_KERNELS = 30, 5", "wider spread: found of 3"),
}


@pytest.mark.parametrize(
    "path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem
)
def test_notebook_runs(path, data, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTCA_DATA", str(data))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook, (parameters, expected) = nbformat.read(path, 4), RUNS[path.stem]
    nbformat.validate(notebook)
    for cell in notebook.cells:
        assert not cell.get("outputs")
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source = parameters
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    displayed_data = [output.get("data", {}) for output in outputs]
    assert any(expected in item.get("text/plain", "") for item in displayed_data)
    assert any("image/png" in item for item in displayed_data)
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]


def run_install_cell(
    path, monkeypatch, shell, *, present=(), gpu=False, exit_statuses=(0,), upgraded=()
):
    """Run the cell with a mock of pip, and return the requirements of each call."""
    (cell,) = (c.source for c in nbformat.read(path, 4).cells if 'SOURCE = ""' in c.source)
    requirements = []

    def run_pip(command, **_):
        requirements.append(command[command.index("clone") + 1 :])
        return CompletedProcess(command, exit_statuses[len(requirements) - 1])

    def get_version(name):
        return "99" if requirements and name in upgraded else version(name)

    monkeypatch.setattr("importlib.metadata.version", get_version)
    monkeypatch.setattr(
        "importlib.metadata.distributions", lambda name: {name} & {"numpy", *present}
    )
    monkeypatch.setattr("shutil.which", lambda name: gpu and name)
    monkeypatch.setattr("subprocess.run", run_pip)
    with suppress(SystemExit):
        exec(cell.replace('SOURCE = ""', 'SOURCE = "clone"'), {"get_ipython": lambda: shell})
    return requirements


@pytest.mark.parametrize(
    "path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem
)
@pytest.mark.parametrize(
    ("present", "gpu", "expected"),
    [
        ({"jax-cuda12-plugin"}, True, ["jax[cuda12]"]),  # Colab
        ({"jax-cuda12-plugin"}, False, ["jax[cuda12]"]),  # a stale plugin fails on import
        ({"jax-cuda13-plugin"}, True, ["jax[cuda13]"]),
        (set(), True, ["jax[cuda12]"]),
        (set(), False, []),
    ],
)
def test_the_install_cell_upgrades_the_gpu_plugin(path, present, gpu, expected, monkeypatch):
    shell = Mock()
    (requirements,) = run_install_cell(path, monkeypatch, shell, present=present, gpu=gpu)
    assert [name for name in requirements if "==" not in name] == expected
    assert f"numpy=={version('numpy')}" in requirements
    shell.kernel.do_shutdown.assert_not_called()


@pytest.mark.parametrize(
    "path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem
)
def test_the_install_cell_restarts_if_an_imported_library_is_too_old(path, monkeypatch, capsys):
    shell = Mock()
    _, unpinned = run_install_cell(
        path, monkeypatch, shell, exit_statuses=(1, 0), upgraded=["numpy"]
    )
    assert unpinned == []
    shell.kernel.do_shutdown.assert_called_once_with(restart=True)
    assert "Run all again" in capsys.readouterr().out
