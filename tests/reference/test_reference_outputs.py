"""Every command reproduces its stored outputs. `regenerate.py` stores them."""

import re

import pandas as pd
import pytest

from tests.reference.cases import COMMANDS, run_case
from tests.reference.comparison import compare_files, compare_tables, list_outputs


def ensure_case_has_run(name, working_directory):
    """Run case `name` once, after the cases whose outputs it reads."""
    for dependency in re.findall(r" out/(\w+)/", COMMANDS[name]):
        ensure_case_has_run(dependency, working_directory)
    output_directory = working_directory / "out" / name
    return output_directory if output_directory.exists() else run_case(name, working_directory)


@pytest.mark.parametrize("name", COMMANDS)
def test_command_reproduces_reference_outputs(name, working_directory, expected_directory):
    actual = ensure_case_has_run(name, working_directory)
    expected = expected_directory / name
    paths = list_outputs(actual)
    assert paths == list_outputs(expected)
    differences = [
        difference
        for path in sorted(paths)
        # A design's bases are defined only up to rotation. The case "regions" reads one.
        if not path.endswith("/design")
        for difference in compare_files(actual / path, expected / path, f"{name}/{path}")
    ]
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize(
    ("column", "factor"), [("effect_Gran", 1.01), ("se_bulk", 1.01), ("p_any", 1.05), ("n", 2)]
)
def test_comparison_detects_a_changed_column(column, factor, expected_directory):
    expected = pd.read_parquet(expected_directory / "ewas/study/associations.parquet")
    changed = expected.assign(**{column: expected[column] * factor})
    (difference,) = compare_tables(changed, expected, "ewas")
    assert difference.startswith(f"ewas:{column}:")
