"""The look that all plots share: colours, axes, legends, and labels made safe for matplotlib."""

from __future__ import annotations

import os.path
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, ScalarFormatter
from numpy.typing import ArrayLike

from cme.results.display import printable

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
"""Okabe and Ito's colours, which colour-blind readers can tell apart."""
BLUE, ORANGE = COLOURS[:2]
GREY = "#6b7280"


def short_label(value: Any, width: int = 60) -> str:
    """A label from the data, shortened, and with no dollar sign left to start a formula."""
    text = printable(value)
    if len(text) > width:  # names that differ often do so at their ends
        text = f"{text[: width // 2]}…{text[-(width // 2 - 1) :]}"
    return text.replace("$", r"\$")


def _distinct_labels(names: Iterable[Any], width: int) -> list[str]:
    """Shortened labels. Those that would read the same show the part in which they differ."""
    texts = [printable(name) for name in names]
    labels = []
    for text in texts:
        label = short_label(text, width)
        alike = [other for other in texts if other != text and short_label(other, width) == label]
        if alike:
            shared = [os.path.commonprefix([text, other]) for other in alike]  # noqa: RUF071
            first_difference = max(map(len, shared))
            start = max(first_difference - width // 4, 0)
            label = short_label(f"{text[: width // 3]}…{text[start : start + width // 2]}…")
        labels.append(label)
    return labels


class _GroupedFormatter(ScalarFormatter):
    """Digits in groups, with no exponent and no offset."""

    def __init__(self) -> None:
        super().__init__(useOffset=False, useMathText=False)
        self.set_scientific(False)

    def __call__(self, x: float, pos: int | None = None) -> str:
        return re.sub(r"(?<![.\d])\d+", lambda whole: f"{int(whole[0]):,}", super().__call__(x))


class _RoomyLocator(MaxNLocator):
    """As many ticks, up to six, as leave room between their labels."""

    def __call__(self) -> Any:
        assert isinstance(self.axis, Axis)
        room = 5 * self.axis.get_tick_space()  # it counts labels of 3 ems, or about 5 characters
        for bins in (5, 4, 3, 2, 1):
            self.set_params(nbins=bins)
            ticks = super().__call__()
            labels = self.axis.get_major_formatter().format_ticks(list(ticks))
            if bins * (max(map(len, labels)) + 2) <= room:
                break
        return ticks


def styled_axes(ax: Axes | None, x_label: Any = "", y_label: Any = "") -> Axes:
    """`ax`, or new axes for None, with the shared style and these labels."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel(short_label(x_label))
    ax.set_ylabel(textwrap.fill(short_label(y_label), width=36, break_long_words=False))
    ax.xaxis.set_major_locator(_RoomyLocator(steps=[1, 2, 2.5, 5, 10]))
    for axis in (ax.xaxis, ax.yaxis):
        if isinstance(axis.get_major_formatter(), ScalarFormatter):
            axis.set_major_formatter(_GroupedFormatter())
    return ax


def add_legend(ax: Axes, entries: Sequence[tuple[Any, Any]]) -> None:
    """A legend above the axes, where it hides nothing. Each entry is an artist and its name."""
    handles, names = zip(*entries, strict=True)
    # The space keeps a name that starts with an underscore, which matplotlib would leave out.
    labels = [" " + label for label in _distinct_labels(names, width=48)]
    columns = 2 if max(map(len, labels)) <= 26 else 1
    ax.legend(
        handles, labels, loc="lower right", bbox_to_anchor=(1, 1), ncols=columns, frameon=False
    )


def add_points(ax: Axes, x: ArrayLike, y: ArrayLike, reliable: ArrayLike, **errors: Any) -> None:
    """n points: solid where reliable, and hollow where not.

    `errors` may hold `xerr` or `yerr`, the (2, n) lengths of the error bars below and above.
    """
    x, y, reliable = np.asarray(x), np.asarray(y), np.asarray(reliable, dtype=bool)
    for rows, colour, face in ((reliable, BLUE, BLUE), (~reliable, GREY, "white")):
        if rows.any():
            bars: dict[str, Any] = {
                direction: np.asarray(lengths)[..., rows] for direction, lengths in errors.items()
            }
            ax.errorbar(x[rows], y[rows], fmt="o", ms=5, color=colour, mfc=face, **bars)
    if not reliable.all():
        hollow = Line2D([], [], color=GREY, marker="o", ms=5, mfc="white")
        add_legend(ax, [(hollow, "not reliable")])


def name_rows(ax: Axes, names: Sequence[Any]) -> None:
    """Put the names on the vertical axis at 0, 1, 2 and so on, from the top down."""
    ax.set_yticks(range(len(names)), _distinct_labels(names, width=30))
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0, pad=6)
