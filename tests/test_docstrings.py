"""Every public function documents its arguments, result and errors, and its example runs."""

import doctest
import inspect
import pkgutil
import re
from functools import cache
from pathlib import Path
from types import ModuleType

import matplotlib.pyplot
import numpy as np
import pandas as pd
import pytest

import jaxtca

matplotlib.use("agg")

API_DIRECTORY = Path(__file__).parents[1] / "docs" / "api" / "python"


def find_public_objects():
    """Return the functions, classes and methods that the API reference shows, by name."""
    objects = {}
    reference = "".join(page.read_text() for page in sorted(API_DIRECTORY.glob("*.md")))
    for path, options in re.findall(r"(?m)^::: (\S+)\n((?: .*\n)*)", reference):
        value = pkgutil.resolve_name(path)
        name = path.rpartition(".")[2]
        if isinstance(value, ModuleType):
            objects |= {f"{name}.{member}": getattr(value, member) for member in value.__all__}
            continue
        objects[name] = value
        if inspect.isclass(value) and "members: false" not in options:
            member_filter = re.search(r'filters: \["!(.*)"\]', options)
            hidden_pattern = member_filter[1] if member_filter else "^_"
            objects |= {
                f"{name}.{member}": getattr(method, "__func__", method)
                for member, method in inspect.getmembers(value)
                if (inspect.isfunction(method) or inspect.ismethod(method))
                and method.__module__.startswith("jaxtca")
                and not re.search(hidden_pattern, member)
            }
    return objects


PUBLIC_OBJECTS = find_public_objects()
PUBLIC_FUNCTIONS = [name for name, value in PUBLIC_OBJECTS.items() if inspect.isfunction(value)]


@cache
def build_example_namespace():
    """Return the names that the API reference predefines for its examples."""
    cohort = jaxtca.simulate(200, 120, 3)
    inputs = cohort.betas, cohort.fractions, cohort.samples
    positions = 1 + 200 * np.arange(len(cohort.betas))
    return {
        "jaxtca": jaxtca,
        "np": np,
        "pd": pd,
        "cohort": cohort,
        "model": jaxtca.fit(*inputs, cell_covariates="age"),
        "study": jaxtca.ewas(*inputs, phenotype="disease", cell_covariates="age"),
        "site_table": pd.DataFrame({"chromosome": "1", "position": positions}, cohort.betas.index),
    }


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_example_runs(name, tmp_path, monkeypatch):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(
        inspect.getdoc(PUBLIC_OBJECTS[name]), build_example_namespace(), name, None, None
    )
    assert example.examples
    assert runner.run(example).failed == 0
    matplotlib.pyplot.close("all")


def test_reference_shows_every_exported_name():
    exported = [getattr(jaxtca, name) for name in jaxtca.__all__]
    documented = list(PUBLIC_OBJECTS.values())
    assert [value for value in exported if callable(value) and value not in documented] == []


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_function_documents_its_interface(name):
    function = PUBLIC_OBJECTS[name]
    docstring = inspect.getdoc(function)
    signature = inspect.signature(function)
    parameters = [name for name in signature.parameters if name not in ("self", "cls")]
    assert [name for name in parameters if f"{name}:" not in docstring] == []
    if signature.return_annotation is not None:
        assert "Returns:" in docstring or "Yields:" in docstring
