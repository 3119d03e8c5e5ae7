"""Array code imports no tables, files or logging. `lint-imports` checks the layers themselves."""

import ast
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "jaxtca"
JAX_LIBRARIES = {"jax", "equinox", "optax", "numpyro"}
HOST_MODULES = {"pandas", "logging", "pathlib", "jaxtca.engine", "jaxtca.io", "jaxtca.data"}


def find_imported_packages(path):
    """Yield the libraries, and the subpackages of jaxtca, that a file imports directly."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                yield ".".join(name.split(".")[: 1 + name.startswith("jaxtca.")])


def test_array_code_imports_no_host_module():
    imports = {
        path: set(find_imported_packages(path))
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if path.parent.name != "engine"
    }
    array_code = {path: names for path, names in imports.items() if names & JAX_LIBRARIES}
    assert array_code
    assert [path for path, names in array_code.items() if names & HOST_MODULES] == []
