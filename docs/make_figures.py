"""Regenerate docs/figures by running the tutorial's examples: `python docs/make_figures.py`."""

import re
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib
from PIL import Image

DOCS_DIRECTORY = Path(__file__).resolve().parent
PALETTE_SIZE = 128


def run_tutorial() -> None:
    """Run the tutorial's Python examples, which save their figures in the working directory."""
    text = (DOCS_DIRECTORY / "tutorial.md").read_text("utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    exec(compile("\n".join(examples), "tutorial.md", "exec"), {})


def main() -> None:
    matplotlib.use("agg")
    with TemporaryDirectory() as directory, chdir(directory):
        run_tutorial()
        for path in Path().glob("*.png"):
            # An indexed palette makes the committed files much smaller.
            with Image.open(path) as image:
                indexed = image.convert("RGB").quantize(PALETTE_SIZE, Image.Quantize.FASTOCTREE)
            indexed.save(DOCS_DIRECTORY / "figures" / path.name, optimize=True)


if __name__ == "__main__":
    main()
