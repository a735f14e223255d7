"""An outcome of many columns: the effect along it, and where two distributions differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from cme import Estimates, TestResult
from evaluation.axes import (
    BLUE,
    GREY,
    ORANGE,
    add_legend,
    add_points,
    name_rows,
    short_label,
    styled_axes,
)
from evaluation.report.privacy.witness import typical_outcomes

NAMED_POINTS = 8  # along a curve, so that the names do not collide
MARKED_POINTS = 30  # a longer curve is a line alone


def plot_effect_curve(
    effects: Estimates,
    ax: Axes | None = None,
    *,
    at: ArrayLike | None = None,
    level: float = 0.95,
    label: str = "effect",
    along: str = "",
    intervals: ArrayLike | None = None,
) -> Axes:
    """A scorecard whose columns are the points of a curve, with a band that holds all along it.

    `at` gives each column's place on the axis `along`. By default they are evenly spaced.
    (m, 2) `intervals` are drawn in place of that band.
    """
    table = effects.simultaneous(level)
    lower, upper = np.asarray(table[["lower", "upper"]] if intervals is None else intervals).T
    ax = styled_axes(ax, along, label)
    x = _places(ax, table.index, at)
    order = np.argsort(x, kind="stable")
    x, values, reliable = x[order], table.value.to_numpy()[order], table.reliable.to_numpy()[order]
    ax.axhline(0, color=GREY, lw=1, ls="--")
    ax.fill_between(x, lower[order], upper[order], color=BLUE, alpha=0.15, lw=0)
    ax.plot(x, values, color=BLUE, lw=1.4)
    is_marked = ~reliable | (len(x) <= MARKED_POINTS)
    add_points(ax, x[is_marked], values[is_marked], reliable[is_marked])
    return ax


def plot_columns(
    test: TestResult,
    ax: Axes | None = None,
    *,
    names: tuple[Any, Any] = ("the first", "the second"),
    most: int = 10,
) -> Axes:
    """The `most` columns of the outcome in which two distributions differ most."""
    table = test.columns().head(most)
    ax = styled_axes(ax, "widest gap between the two CDFs")
    rows = np.arange(len(table))
    is_higher = table["shift"].to_numpy() >= 0
    entries = []
    for own, colour, name in (is_higher, BLUE, names[0]), (~is_higher, ORANGE, names[1]):
        if own.any():
            bars = ax.barh(rows[own], table["distance"][own], height=0.6, color=colour)
            entries.append((bars, f"higher under {name}"))
    name_rows(ax, table.index)
    add_legend(ax, entries)
    return ax


def plot_examples(
    test: TestResult,
    ax: Axes | None = None,
    *,
    names: tuple[Any, Any] = ("the first", "the second"),
    at: ArrayLike | None = None,
    label: str = "outcome",
    along: str = "",
) -> Axes:
    """The logged curves that are most typical of each distribution, against the other.

    Each line is the mean of ten rows or more, so that the plot may be shared.
    """
    typical = typical_outcomes(test)
    ax = styled_axes(ax, along, label)
    x = _places(ax, typical.index, at)
    order = np.argsort(x, kind="stable")
    entries = []
    for side, name, colour in zip(typical, names, (BLUE, ORANGE), strict=True):
        (line,) = ax.plot(x[order], typical[side].to_numpy()[order], color=colour, lw=1.4)
        entries.append((line, f"typical of {name}"))
    add_legend(ax, entries)
    return ax


def _places(ax: Axes, columns: Sequence[Any], at: ArrayLike | None) -> np.ndarray:
    """Where each column lies. Without `at`, that is its position, and the axis gets the names."""
    if at is not None:
        if np.shape(at) != (len(columns),):
            raise ValueError(f"at must give one place for each of the {len(columns)} columns.")
        places = np.asarray(at, dtype=float)
        ax.locator_params(axis="x", integer=bool(np.all(places % 1 == 0)))
        return places
    ticks = MaxNLocator(NAMED_POINTS, integer=True).tick_values(0, len(columns) - 1)
    ticks = [int(tick) for tick in ticks if 0 <= tick < len(columns)]
    labels = [short_label(columns[tick], width=24) for tick in ticks]
    is_long = max(map(len, labels)) > 6
    ax.set_xticks(ticks, labels, rotation=30 * is_long, ha="right" if is_long else "center")
    return np.arange(len(columns), dtype=float)
