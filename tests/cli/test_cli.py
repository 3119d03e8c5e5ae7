"""The command line: parsing, help, messages and exit statuses."""

import inspect
import logging
import os
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca.cli import main
from jaxtca.cli.app import app, get_command_flags, parse_command_line
from jaxtca.cli.commands import COMMAND_SUMMARIES
from jaxtca.cli.messages import format_message, log_to_stderr
from jaxtca.messages import Message, Parameter

FIT_COMMAND = "fit b --fractions w --out m"
EWAS_COMMAND = "ewas b --phenotype y --out o"

_OUTPUT = "out overwrite"
_COMPUTATION = f"{_OUTPUT} precision block-size device scheduler restart"
_DESIGN = "cell-covariates global-covariates limit-to merge-cell-types missing-codes seed"
_MODEL = f"{_DESIGN} method tau constrain-mu refit-fractions refit-sites"
_PHENOTYPE = "phenotype reference reference-level samples sites clusters missing-codes"
RELEASED_FLAGS = {
    "ewas": f"{_COMPUTATION} {_MODEL} {_PHENOTYPE} scale fractions fractions-method allow-poor-fit "
    "refactor-components fdr site-table manifest format exclude-sites exclude-chromosomes subset "
    "hidden-factors",
    "fit": f"{_COMPUTATION} {_MODEL} scale fractions samples",
    "tensor": f"{_COMPUTATION} format sites sd covariance no-clip no-covariate-effects fractions "
    "samples missing-codes",
    "associate": f"{_COMPUTATION} {_PHENOTYPE} scope cell-types hidden-factors permutations seed",
    "regress": f"{_COMPUTATION} {_PHENOTYPE} covariates test null alternative two-step",
    "screen": f"{_COMPUTATION} scale samples groups site-table manifest covariates fractions "
    "kernels prior-equal genes spatial method permutation-check tolerance max-sweeps clusters "
    "missing-codes seed",
    "meta": f"{_OUTPUT} fdr site-table manifest format merge-cell-types phenotype reference-level "
    "recode units",
    "regions": f"{_COMPUTATION} max-gap fwer site-table manifest seed",
    "meqtl": f"{_COMPUTATION} {_DESIGN} scale genotypes fractions samples site-table manifest "
    "variant-table window min-maf fdr permutations pairs-threshold clusters hidden-factors",
    "fractions": f"{_COMPUTATION} scale reference method allow-poor-fit fit",
    "refactor": f"{_COMPUTATION} scale n-components samples covariates remove-covariates "
    "missing-codes rank n-sites min-sd ranking",
    "convert": f"{_OUTPUT} samples",
    "simulate": f"{_OUTPUT} sites samples cell-types missing format seed",
    "demo": "seed",
}


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def parse_arguments(command_line):
    """Return the arguments of the command's function, with each record's fields at top level."""
    call = parse_command_line(shlex.split(command_line))
    bound = inspect.signature(call.func).bind(*call.args, **call.keywords)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    for value in bound.arguments.values():
        arguments |= getattr(value, "__dict__", {})
    return arguments


def test_help_imports_no_heavy_library():
    code = """
import sys, jaxtca.cli
assert jaxtca.cli.main(["--help"]) == jaxtca.cli.main(["--version"]) == 0
assert not {"cyclopts", "rich", "jax", "numpy", "pandas"} & set(sys.modules)
for name in jaxtca.cli.COMMAND_SUMMARIES:
    assert jaxtca.cli.main([name, "--help"]) == 0
assert not {"jax", "numpy", "pandas"} & set(sys.modules)
"""
    stdout = run_python(code).stdout
    assert f"jaxtca {jaxtca.__version__}" in stdout
    assert all(f"Usage: jaxtca {name}" in stdout for name in COMMAND_SUMMARIES)


@pytest.mark.parametrize("command", COMMAND_SUMMARIES)
def test_command_has_its_released_flags_and_documents_them(command):
    assert get_command_flags(command) >= {
        f"--{name}" for name in RELEASED_FLAGS.get(command, "").split()
    }
    assert inspect.getdoc(app[command].default_command).startswith(COMMAND_SUMMARIES[command])
    arguments = app[command].assemble_argument_collection(parse_docstring=True)
    assert not [
        argument.name for argument in arguments if argument.show and not argument.parameter.help
    ]


def test_import_changes_no_jax_setting():
    code = """
import os, jax
before = dict(jax.config.values), dict(os.environ)
from jaxtca import *
print(before[0].items() <= jax.config.values.items(), before[1] == dict(os.environ))
"""
    assert run_python(code).stdout.split() == ["True", "True"]


@pytest.mark.parametrize("extension", ["parquet", "tsv.gz"])
def test_commands_agree_with_python_functions(extension, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    betas = f"c/betas.{extension}"
    (tmp_path / "sites.txt").write_text("cg00000009\r\ncg00000003\r\n\r\n")
    for command in (
        f"simulate --out c --sites 100 --samples 120 --cell-types 4 --seed 3 --format {extension}",
        f"fit {betas} --fractions c/fractions.csv --samples c/samples.csv --out model "
        "--cell-covariates disease+age --global-covariates sex+plate+smoking "
        "--limit-to age=Neu,CD4T",
        f"associate model {betas} --phenotype disease --out tests.csv",
        f"associate model {betas} --phenotype disease --sites sites.txt --out subset.csv",
        f"tensor model {betas} --sites sites.txt --out tensor",
    ):
        assert main(command.split()) == 0
    cohort = jaxtca.simulate(100, 120, 4, seed=3)
    model = jaxtca.fit(
        cohort.betas,
        cohort.fractions,
        cohort.samples,
        cell_covariates="disease + age",
        global_covariates="sex + plate + smoking",
        limit_to={"age": ["Neu", "CD4T"]},
    )
    expected = jaxtca.associate(model, cohort.betas, "disease")["p_joint"]
    np.testing.assert_allclose(
        pd.read_csv("tests.csv", index_col="site")["p_joint"], expected, rtol=1e-3
    )
    subset = pd.read_csv("subset.csv", index_col="site")["p_joint"]
    assert set(subset.index) == {"cg00000009", "cg00000003"}
    np.testing.assert_allclose(subset, expected[subset.index], rtol=1e-3)
    expected = jaxtca.tensor(model, cohort.betas).sel(cell_type="Mono")[[9, 3]]
    np.testing.assert_allclose(
        pd.read_csv("tensor/Mono.tsv", sep="\t", index_col=0), expected, atol=1e-4
    )
    assert not list(tmp_path.glob("*.unfinished"))


def test_invalid_input_returns_status_2_and_writes_nothing(tmp_path, capsys):
    model_path = str(tmp_path / "absent")
    assert main(["tensor", model_path, "b.csv", "--out", str(tmp_path / "z")]) == 2
    stderr = capsys.readouterr().err
    assert stderr.startswith("jaxtca tensor: ")
    assert model_path in stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("error", "expected_status"),
    [(OSError(5, "Input/output error"), 1), (MemoryError(), 1), (KeyboardInterrupt(), 130)],
)
def test_exit_status_of_a_failure(error, expected_status, monkeypatch):
    def raise_error(**_):
        raise error

    monkeypatch.setattr("jaxtca.simulation.simulate", raise_error)
    assert main(["demo"]) == expected_status


def test_two_outputs_cannot_share_a_file(tmp_path, capsys):
    path = str(tmp_path / "both.csv")
    assert main(["refactor", "b.csv", "--n-components", "2", "--out", path, "--ranking", path]) == 2
    assert "--out and --ranking name the same file" in capsys.readouterr().err


@pytest.mark.parametrize("argument", ["--sites=5", "--help"])
def test_command_prints_to_an_ascii_stream(argument, tmp_path):
    command = [sys.executable, "-m", "jaxtca", "simulate", argument, f"--out={tmp_path / 'c'}"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert "sites" in process.stdout


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [
        ("--global-covariates age --global-covariates plate", "global_covariates", "age + plate"),
        ("--limit-to age=A --limit-to 'age=B, C'", "limit_to", {"age": ["A", "B", "C"]}),
        ("--sites a b --sites c", "sites", ["a", "b", "c"]),
        ("--exclude-chromosomes X Y", "exclude_chromosomes", ["X", "Y"]),
        ("--missing-codes -9 999", "missing_codes", ["-9", "999"]),
        ("--missing-codes -9,-8 -7", "missing_codes", ["-9", "-8", "-7"]),
        ("--missing-codes none", "missing_codes", ["none"]),
        (
            "--missing-codes x=-9,-8 --missing-codes y=",
            "missing_codes",
            {"x": ["-9", "-8"], "y": []},
        ),
        ("--phenotype a:b", "phenotype", ["y", "a:b"]),
        ("--clusters none", "clusters", None),
        ("--clusters person,chip plate", "clusters", ["person", "chip", "plate"]),
        ("--hidden-factors 0", "hidden_factors", 0),
        ("--hidden-factors auto", "hidden_factors", "auto"),
        ("--reference-level none", "reference_level", "none"),
        ("--reference-level -1", "reference_level", "-1"),
        ("--manifest m.csv", "site_table", "m.csv"),
        ("--seed 3 --seed=3", "seed", 3),
        ("--overwrite --overwrite", "overwrite", True),
        ("--tau 1e-2", "tau", 0.01),
        ("--device cpu", "device", "cpu"),
        ("--subset 'age >= 50'", "subset", "age >= 50"),
        ("", "fractions", "none"),
        ("", "precision", "float32"),
    ],
)
def test_flag_values(flags, name, expected):
    assert parse_arguments(f"{EWAS_COMMAND} --fractions none {flags}")[name] == expected


def test_meta_and_meqtl_flag_values():
    arguments = parse_arguments("meta a b --out o --units a=1/12 --recode a:0=x --recode a:1=y")
    assert arguments["studies"] == ["a", "b"]
    assert arguments["units"] == {"a": 1 / 12}
    assert arguments["recode"] == {"a": {"0": "x", "1": "y"}}
    command_line = "meqtl b --genotypes f1 f2 --fractions w --manifest s --out o"
    assert parse_arguments(command_line)["genotypes"] == ["f1", "f2"]


@pytest.mark.parametrize("command", ["associate", "regress"])
@pytest.mark.parametrize("flag", ["--reference", "--reference-level"])
def test_reference_level_alias(command, flag):
    command_line = f"{command} {flag} case model betas --phenotype y --out out.csv"
    assert parse_arguments(command_line)["reference_level"] == "case"


@pytest.mark.parametrize(
    ("command_line", "expected_words"),
    [
        (f"{FIT_COMMAND} --fractions v", ["--fractions", "'w' and 'v'"]),
        (f"{FIT_COMMAND} --block-size 1.5", ["--block-size", "1.5"]),
        (f"{FIT_COMMAND} --method best", ["--method", "shrunk, ml"]),
        (f"{FIT_COMMAND} --limit-to age", ["--limit-to", "NAME=TYPE"]),
        (f"{FIT_COMMAND} --missing-codes -9 age=1", ["COLUMN=-9"]),
        (f"{FIT_COMMAND} --refit-sites", ["--refit-sites"]),
        (f"{FIT_COMMAND} --tau --restart", ["--tau"]),
        (f"{FIT_COMMAND} --unknown", ["--unknown"]),
        (f"{FIT_COMMAND} extra", ["extra"]),
        ("fit b --fractions w", ["--out"]),
        (EWAS_COMMAND, ["--fractions", "--reference"]),
        (f"{EWAS_COMMAND} --fractions w --reference r", ["--fractions", "--reference"]),
        ("meqtl b --fractions w --out o", ["--genotypes"]),
        ("meta --out o", ["STUDY"]),
        ("fat", ["fit"]),
        ("", ["COMMAND"]),
    ],
)
def test_usage_error_exits_with_status_2(command_line, expected_words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command_line.split())
    stderr = capsys.readouterr().err
    assert all(word in stderr for word in expected_words), stderr


@pytest.mark.parametrize(
    ("command", "parameter", "expected"),
    [
        ("fit", Parameter("scale", "m"), "--scale m"),
        ("fit", Parameter("overwrite", True), "--overwrite"),
        ("fit", Parameter("missing_codes", {"a": []}), "--missing-codes a="),
        ("fit", Parameter("missing_codes", {"a": [-9, 99]}), "--missing-codes a=-9,99"),
        ("fit", Parameter("cell_covariates", "a + b"), "--cell-covariates 'a + b'"),
        ("fit", Parameter("client"), "--scheduler"),
        ("ewas", Parameter("clusters", None), "--clusters none"),
        ("ewas", Parameter("hidden_factors", 0), "--hidden-factors 0"),
        ("ewas", Parameter("clusters", ["a", "b"]), "--clusters a b"),
        ("tensor", Parameter("clip", False), "--no-clip"),
        ("simulate", Parameter("n_sites"), "--sites"),
        ("regions", Parameter("betas"), "BETAS"),
        ("associate", Parameter("merge_cell_types"), "`jaxtca fit --merge-cell-types`"),
        ("fit", Parameter("n_components"), "`jaxtca refactor --n-components`"),
        ("screen", Parameter("n_kernels", 3), "n_kernels=3"),
    ],
)
def test_parameter_is_rendered_as_a_flag(command, parameter, expected):
    assert format_message(Message("Set ", parameter, "."), command) == f"Set {expected}."


def test_log_prints_each_message_once_and_leaves_plain_text_unchanged(capsys):
    logger = logging.getLogger("jaxtca")
    with log_to_stderr("fit"):
        for _ in range(2):
            logger.info(Message("100% of limit_to: ", Parameter("limit_to")))
        logger.warning("scale=%r", "m")
    assert capsys.readouterr().err == "100% of limit_to: --limit-to\nscale='m'\n"


def test_a_long_list_of_sites_is_parsed_in_order():
    site_ids = [f"cg{index:08d}" for index in range(50_000)]
    tokens = ["tensor", "model", "betas", "--sites", *site_ids, "--out", "t", "--sites", "a,b", "c"]
    assert parse_command_line(tokens).keywords["sites"] == [*site_ids, "a,b", "c"]
