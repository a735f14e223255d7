"""Runs a page's Python examples, and writes their output and their plot back into the docs.

    python tests/pages.py [PAGE ...]

A `text` block right after a `python` block is what that example prints. An example that draws
makes the picture `img/NAME.png`, if the page `NAME.md` shows that picture right after it.
"""

import io
import re
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?"
    r"(?:\n!\[[^]]*\]\((?P<picture>[^)]*)\))?",
    re.MULTILINE | re.DOTALL,
)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if EXAMPLE.search(page.read_text())
]
NUMBER = re.compile(r"([-+]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?)")
SHARE, LAST_PLACES = 0.1, 5  # by which a number may differ, since BLAS builds round differently
PICTURE_INCHES, PICTURE_DPI, PICTURE_COLOURS = (6.4, 3.2), 100, 64


def printed_by(code: str, names: dict[str, Any]) -> str:
    """Runs the code among the `names` that the page's earlier examples left."""
    with redirect_stdout(io.StringIO()) as printed:
        exec(code, names)
    return "".join(line.rstrip() + "\n" for line in printed.getvalue().splitlines())


def agrees(shown: str, printed: str) -> bool:
    """Whether two texts have the same words, and numbers that are close. Spaces do not count."""
    first, second = NUMBER.split(shown), NUMBER.split(printed)
    words = [["".join(part.split()) for part in parts[::2]] for parts in (first, second)]
    return words[0] == words[1] and all(map(_is_close, first[1::2], second[1::2]))


def _is_close(shown: str, printed: str) -> bool:
    a, b = (float(text.replace(",", "")) for text in (shown, printed))
    decimals = len(shown.partition(".")[2])
    rounding = LAST_PLACES * 10.0**-decimals if decimals else 0
    return abs(a - b) <= max(SHARE * abs(a), rounding)


def refresh(page: Path) -> None:
    """Replaces the page's output and its picture by those that its examples give now."""
    from matplotlib import pyplot

    names: dict[str, Any] = {"__name__": "example"}

    def renewed(example: re.Match) -> str:
        printed = printed_by(example["code"], names)
        if pyplot.get_fignums() and example["picture"] == f"img/{page.stem}.png":
            _save(pyplot.gcf(), page.parent / example["picture"])
        pyplot.close("all")
        if example["output"] is None:
            return example[0]
        start, end = example.span("output")
        return (
            example.string[example.start() : start] + printed + example.string[end : example.end()]
        )

    with TemporaryDirectory() as folder, chdir(folder):
        page.write_text(EXAMPLE.sub(renewed, page.read_text()))


def _save(figure: Any, path: Path) -> None:
    from PIL import Image

    figure.set_size_inches(PICTURE_INCHES)
    figure.savefig(drawn := io.BytesIO(), dpi=PICTURE_DPI)
    few_colours = Image.open(drawn).convert("RGB").quantize(PICTURE_COLOURS, Image.MAXCOVERAGE)
    few_colours.save(path, optimize=True)


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        refresh(page)
