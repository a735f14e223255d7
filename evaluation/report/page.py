"""One HTML page that needs no other file and makes no request."""

from __future__ import annotations

import base64
import io
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import jinja2
import matplotlib.figure
import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from cme.results.display import printable
from evaluation.axes import short_label
from evaluation.report.blocks import Block, Figure, Section, Summary
from evaluation.report.text.units import PLAIN, Unit

# Text is left to the browser, which has fonts for every script. The salt makes the ids repeatable.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "cme", "font.size": 9.5}
_WIDTH = 5.0  # inches: narrow enough that its text can still be read on a phone
_TITLE_WIDTH = 50  # characters


def draw(
    plot: Callable[[Axes], Any],
    caption: str,
    rows: int | None = None,
    *,
    title: str,
    x_unit: Unit = PLAIN,
    y_unit: Unit = PLAIN,
) -> Figure:
    """What `plot` draws on fresh axes. `rows` sizes a plot that has one line for each name.

    The `title` is a part of the drawing, so that it stays with a chart that is copied. The ticks
    of the two axes are written in `x_unit` and `y_unit`.
    """
    height = 3.2 if rows is None else 1.0 + 0.22 * rows
    lines = textwrap.wrap(short_label(title, width=3 * _TITLE_WIDTH), _TITLE_WIDTH)
    svg = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        size = _WIDTH, height + 0.2 * len(lines)
        figure = matplotlib.figure.Figure(figsize=size, layout="constrained")
        ax = figure.subplots()
        plot(ax)
        for axis, unit in ((ax.xaxis, x_unit), (ax.yaxis, y_unit)):
            if unit != PLAIN:
                axis.set_major_formatter(PercentFormatter(1, symbol=unit.sign + unit.short))
        figure.suptitle("\n".join(lines), x=0.01, ha="left", fontsize=10.5, weight="bold")
        figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None})
    return Figure(svg.getvalue(), title=title, caption=caption)


def _runs(blocks: Sequence[Block]) -> list[list[Block]]:
    """The blocks in runs, of figures or of others, so that figures can stand side by side."""
    return [list(run) for _, run in groupby(blocks, lambda block: isinstance(block, Figure))]


@jinja2.pass_context
def _finalize(context: jinja2.runtime.Context, value: Any) -> Any:
    """Every plain text on the page passes through the `word` of `render`."""
    is_plain_text = isinstance(value, str) and not hasattr(value, "__html__")
    return printable(context["word"](value)) if is_plain_text else value


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("evaluation.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["kind"] = lambda block: type(block).__name__
    environment.filters["runs"] = _runs
    return environment.get_template("page.html")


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
    filled = [section for section in sections if section.blocks]
    return _template().render(title=title, summary=summary, sections=filled, facts=facts, word=word)
