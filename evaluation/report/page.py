"""One HTML page that needs no other file and makes no request."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
import matplotlib.figure
import matplotlib.style
from matplotlib.axes import Axes

from cme.results.display import printable
from evaluation.report.blocks import Figure, Section, Summary

# Text is left to the browser, which has fonts for every script. The salt makes the ids repeatable.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "cme", "font.size": 9.5}
_WIDTH = 5.0  # inches: narrow enough that its text can still be read on a phone


def draw(plot: Callable[[Axes], Any], caption: str, rows: int | None = None) -> Figure:
    """What `plot` draws on fresh axes. `rows` sizes a plot that has one line for each name."""
    height = 3.2 if rows is None else 1.0 + 0.22 * rows
    svg = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = matplotlib.figure.Figure(figsize=(_WIDTH, height), layout="constrained")
        plot(figure.subplots())
        figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None})
    return Figure(svg.getvalue(), caption)


def render(
    title: str,
    summary: Summary,
    sections: Sequence[Section],
    facts: Mapping[str, str],
    word: Callable[[str], str] = str,
) -> str:
    """The page: the summary, the sections that hold anything, and the facts of the run.

    `word` puts the library's messages in the reader's terms.
    """

    def finalize(value: Any) -> Any:
        is_plain_text = isinstance(value, str) and not hasattr(value, "__html__")
        return printable(word(value)) if is_plain_text else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("evaluation.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["kind"] = lambda block: type(block).__name__
    sections = [section for section in sections if section.blocks]
    template = environment.get_template("page.html")
    return template.render(title=title, summary=summary, sections=sections, facts=facts)
