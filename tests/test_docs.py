"""The manual's examples run, and its pages agree with the code.

`zensical build --strict` checks the site itself. The links are checked here too, as a repository
host resolves them.
"""

import pkgutil
import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path

import matplotlib.pyplot
import pytest

import jaxtca
from jaxtca.cli import main

ROOT = Path(__file__).parents[1]
DOCS_DIRECTORY = ROOT / "docs"
SITE_PAGES = sorted(DOCS_DIRECTORY.rglob("*.md"))
PAGES = [ROOT / "README.md", *SITE_PAGES]
MAX_GUIDE_WORD_COUNT = 10_000


def get_page_id(page):
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def find_in_page(pattern, page):
    return re.findall(pattern, page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def find_examples(page):
    """Return (language, code) pairs. Blocks in other languages, such as `sh`, are not run."""
    return find_in_page(r"^```(python|bash)\n(.*?)^```", page)


def find_anchors(page):
    headings = find_in_page(r"^#+ ([^\n]*)", page)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_nav_paths(entry):
    if isinstance(entry, str):
        return [entry]
    children = entry.values() if isinstance(entry, dict) else entry
    return [path for child in children for path in find_nav_paths(child)]


@pytest.fixture(scope="module")
def cohort_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("docs") / "cohort"
    assert main(["simulate", "--out", str(directory)]) == 0
    return directory


@pytest.mark.parametrize("page", list(filter(find_examples, PAGES)), ids=get_page_id)
def test_examples_run(page, cohort_directory, request, tmp_path, monkeypatch):
    examples = find_examples(page)
    all_code = "".join(code for _, code in examples)
    if re.search("datasets|Salas|JAXTCA_DATA", all_code):
        request.getfixturevalue("offline")
    if "simulate --out cohort" not in all_code:
        shutil.copytree(cohort_directory, tmp_path / "cohort")
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    request.addfinalizer(lambda: matplotlib.pyplot.close("all"))
    namespace = {}
    for language, code in examples:
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert (program, main(arguments)) == ("jaxtca", 0), line


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve(page):
    for path, anchor in find_in_page(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in find_anchors(target), f"{path}#{anchor}"


def test_guides_stay_within_word_limit():
    pages = [DOCS_DIRECTORY / "index.md", DOCS_DIRECTORY / "tutorial.md"]
    pages += (DOCS_DIRECTORY / "guide").glob("*.md")
    assert sum(len(page.read_text("utf-8").split()) for page in pages) <= MAX_GUIDE_WORD_COUNT


def test_navigation_lists_every_page():
    nav = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    assert sorted(DOCS_DIRECTORY / path for path in find_nav_paths(nav)) == SITE_PAGES


def test_api_reference_covers_public_names():
    documented = [
        pkgutil.resolve_name(name)
        for page in SITE_PAGES
        for name in find_in_page(r"^::: (\S+)", page)
    ]
    public = {name: getattr(jaxtca, name) for name in jaxtca.__all__ if name != "datasets"}
    public |= {name: getattr(jaxtca.datasets, name) for name in jaxtca.datasets.__all__}
    del public["PANELS"]  # api/panels.md lists them
    assert [name for name, value in public.items() if value not in documented] == []


def test_command_reference_lists_current_flags():
    script = runpy.run_path(str(DOCS_DIRECTORY / "make_commands.py"))
    pattern = r"^## .*|^\* `--[^`]*`"
    expected = re.findall(pattern, script["build_page"](), re.MULTILINE)
    actual = re.findall(pattern, script["PAGE_PATH"].read_text("utf-8"), re.MULTILINE)
    assert actual == expected, "Run python docs/make_commands.py."


def test_cited_benchmarks_and_tests_exist():
    paths = set()
    for page in PAGES:
        modules = find_in_page(r"python -m (bench[\w.]*\w)(?![\w.])", page)
        paths |= {f"{module.replace('.', '/')}.py" for module in modules}
        paths |= set(find_in_page(r"[` ]((?:tests|bench)/[\w/]+(?:\.py)?)", page))
    assert sorted(path for path in paths if not (ROOT / path).exists()) == []
