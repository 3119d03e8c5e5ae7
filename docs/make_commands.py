"""Regenerate docs/api/commands.md from the commands' help: `python docs/make_commands.py`."""

import re
from pathlib import Path

from jaxtca.cli.app import app
from jaxtca.cli.commands import COMMAND_SUMMARIES

PAGE_PATH = Path(__file__).resolve().parent / "api" / "commands.md"
INTRODUCTION = """\
# Commands

`jaxtca COMMAND --help` prints this text, from which `python docs/make_commands.py` generates the
page. [Options](options.md) explains the main flags at more length.

Flags cannot be abbreviated. A repeated flag accumulates if it takes a formula or a list. Two
different values for any other flag are rejected.

| Command | Purpose |
|---|---|
"""


def build_page() -> str:
    """Return the page as Markdown."""
    rows = [
        f"| [`{name}`](#jaxtca-{name}) | {summary} |\n"
        for name, summary in COMMAND_SUMMARIES.items()
    ]
    generated = app.generate_docs()
    sections = generated[generated.index("\n## jaxtca ") :]
    sections = sections.replace(" *[default: False]*", "")
    # Format the flags that the help text mentions as code.
    sections = re.sub(
        r"```.*?```|`[^`]*`|(--[a-z][a-z-]*)",
        lambda match: f"`{match[1]}`" if match[1] else match[0],
        sections,
        flags=re.DOTALL,
    )
    return INTRODUCTION + "".join(rows) + sections.rstrip() + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(build_page(), "utf-8")
