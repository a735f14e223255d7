"""Plots of results. Each draws on the axes that it is given, or on new ones, and returns them."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter, ScalarFormatter
from pandas import DataFrame

from cme import Diagnostics, DoseResponse, Estimate, OutcomeDistribution, Sensitivity, TestResult
from cme.results.display import printable
from evaluation.report.witness import witness_curve

__all__ = [
    "plot_balance",
    "plot_distributions",
    "plot_dose_response",
    "plot_estimates",
    "plot_quantile_effects",
    "plot_sensitivity",
    "plot_witness",
]

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = BLUE, ORANGE, *_ = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
GREY = "#6b7280"
FEW_OUTCOMES = 20


def _text(value: Any, width: int = 60) -> str:
    """A label from the data, shortened, and with no dollar sign left to start a formula."""
    text = printable(value)
    if len(text) > width:  # names that differ often do so at their ends
        text = f"{text[: width // 2]}…{text[-(width // 2 - 1) :]}"
    return text.replace("$", r"\$")


def _distinct(names: Iterable[Any], width: int) -> list[str]:
    """Shortened labels. Those that would read the same show the part in which they differ."""
    texts = [printable(name) for name in names]
    short = [_text(text, width) for text in texts]
    labels = []
    for text, label in zip(texts, short, strict=True):
        twins = [other for other, same in zip(texts, short, strict=True) if same == label]
        if len(set(twins)) > 1:
            others = [other for other in twins if other != text]
            shared = max(n for n in range(len(text) + 1) for o in others if o[:n] == text[:n])
            part = text[max(shared - width // 4, 0) :][: width // 2]
            label = _text(f"{text[: width // 3]}…{part}…")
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


def _axes(ax: Axes | None, x: Any = "", y: Any = "") -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(xlabel=_text(x), ylabel=textwrap.fill(_text(y), 36, break_long_words=False))
    ax.xaxis.set_major_locator(_RoomyLocator(steps=[1, 2, 2.5, 5, 10]))
    for axis in (ax.xaxis, ax.yaxis):
        if isinstance(axis.get_major_formatter(), ScalarFormatter):
            axis.set_major_formatter(_GroupedFormatter())
    return ax


def _legend(ax: Axes, entries: list[tuple[Any, Any]]) -> None:
    """Above the axes, where it hides nothing."""
    handles, names = zip(*entries, strict=True)
    # The space keeps a name that starts with an underscore, which matplotlib would leave out.
    labels = [" " + label for label in _distinct(names, 48)]
    columns = 2 if max(map(len, labels)) <= 26 else 1
    ax.legend(
        handles, labels, loc="lower right", bbox_to_anchor=(1, 1), ncols=columns, frameon=False
    )


def _points(ax: Axes, x: Any, y: Any, reliable: Any, **errors: Any) -> None:
    """Points with error bars: solid where reliable, and hollow where not."""
    x, y, reliable = np.asarray(x), np.asarray(y), np.asarray(reliable, dtype=bool)
    for rows, colour, face in ((reliable, BLUE, BLUE), (~reliable, GREY, "white")):
        if rows.any():
            bars: dict[str, Any] = {k: np.asarray(v)[..., rows] for k, v in errors.items()}
            ax.errorbar(x[rows], y[rows], fmt="o", ms=5, color=colour, mfc=face, **bars)
    if not reliable.all():
        hollow = Line2D([], [], color=GREY, marker="o", ms=5, mfc="white")
        _legend(ax, [(hollow, "not reliable")])


def _rows(ax: Axes, names: Any) -> None:
    ax.set_yticks(range(len(names)), _distinct(names, 30))
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0, pad=6)


def plot_estimates(
    estimates: Mapping[Any, Estimate],
    ax: Axes | None = None,
    *,
    reference: float | None = None,
    level: float = 0.95,
    label: str = "mean outcome",
    intervals: Mapping[Any, tuple[float, float]] | None = None,
) -> Axes:
    """Each estimate with its interval, from the top down, and a line at `reference`.

    `intervals`, such as simultaneous ones, are drawn in place of the estimates' own.
    """
    if not estimates:
        raise ValueError("estimates is empty. Give at least one.")
    ax, shown = _axes(ax, label), list(estimates.values())
    if reference is not None:
        ax.axvline(reference, color=GREY, lw=1, ls="--")
    values = np.array([e.value for e in shown])
    ends = [intervals[name] if intervals else e.interval(level) for name, e in estimates.items()]
    reach = np.maximum((np.transpose(ends) - values) * [[-1], [1]], 0)
    for row in np.flatnonzero(~np.isfinite(reach).all(axis=0)):  # it runs from edge to edge
        ax.axhline(float(row), color=GREY, lw=1, ls=":")
        reach[:, row] = 0
    _points(ax, values, range(len(shown)), [e.diagnostics.reliable for e in shown], xerr=reach)
    _rows(ax, list(estimates))
    return ax


def _span(distribution: OutcomeDistribution) -> np.ndarray:
    """The outcomes worth showing: all but the far tails of what lies above the lowest one."""
    floor = distribution.cdf(distribution.grid[0])
    if len(distribution.grid) <= FEW_OUTCOMES:
        return distribution.grid[[0, -1]]
    return np.asarray(distribution.quantile([0.005, min(1, 0.985 + 0.015 * floor)]))


def plot_distributions(
    distributions: Mapping[Any, OutcomeDistribution],
    ax: Axes | None = None,
    *,
    level: float = 0.95,
    label: str = "outcome",
) -> Axes:
    """Cumulative distributions, each with a band that holds along the whole curve.

    The far tails are cut. With a mostly-zero outcome the vertical axis starts at the zeros' share.
    """
    if not distributions:
        raise ValueError("distributions is empty. Give at least one.")
    ax, entries = _axes(ax, label, "share at or below"), []
    spans = np.array([_span(distribution) for distribution in distributions.values()])
    low, high = spans.min(), spans.max()
    y = np.linspace(low, high + 0.04 * (high - low or 1), 400)
    for number, (name, distribution) in enumerate(distributions.items()):
        colour, (grid, lower, upper) = COLOURS[number % len(COLOURS)], distribution.band(level)
        curve = distribution.cdf(y)
        reach = np.max([distribution.cdf(grid) - lower, upper - distribution.cdf(grid)])
        band = np.clip([curve - reach, curve + reach], 0, 1)
        ax.fill_between(y, band[0], band[1], step="post", color=colour, alpha=0.15, lw=0)
        entries.append((ax.step(y, curve, where="post", color=colour, lw=1.4)[0], name))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(ax, entries)
    return ax


def plot_balance(diagnostics: Diagnostics, ax: Axes | None = None, *, most: int = 15) -> Axes:
    """How far the rows behind an estimate are from its population, before and after weighting.

    It shows the `most` columns that are furthest off, at either stage.
    """
    if diagnostics.balance is None or diagnostics.balance.empty:
        raise ValueError("These diagnostics hold no balance: no context column was weighted.")
    ax, sizes = _axes(ax, "difference, in standard deviations"), diagnostics.balance.abs()
    sizes = sizes.iloc[np.argsort(-sizes.max(axis=1).to_numpy(), kind="stable")[:most]]
    rows = np.arange(len(sizes))
    ax.axvspan(0, 0.1, color=GREY, alpha=0.1, lw=0)
    ax.hlines(rows, sizes["before"], sizes["after"], color=GREY, lw=0.7)
    (before,) = ax.plot(sizes["before"], rows, "o", ms=5, color=ORANGE, mfc="white", clip_on=False)
    (after,) = ax.plot(sizes["after"], rows, "o", ms=5, color=BLUE, clip_on=False)
    ax.set_xlim(0, max(0.15, 1.05 * sizes.to_numpy().max()))
    _rows(ax, sizes.index)
    _legend(ax, [(before, "before"), (after, "after weighting")])
    return ax


def plot_dose_response(
    curve: DoseResponse,
    ax: Axes | None = None,
    *,
    level: float = 0.95,
    dose: str = "dose",
    label: str = "mean outcome",
) -> Axes:
    """The mean outcome at each dose, with a band that holds at all the doses at once."""
    if curve.doses.size != len(curve.doses):
        raise ValueError("A curve needs doses of one dimension. Use plot_estimates for several.")
    ax, (_, lower, upper) = _axes(ax, dose, label), curve.band(level)
    order = np.argsort(curve.doses.ravel())
    doses, values = curve.doses.ravel()[order], curve.values[order]
    ax.fill_between(doses, lower[order], upper[order], color=BLUE, alpha=0.15, lw=0)
    ax.plot(doses, values, color=BLUE, lw=1)
    _points(ax, doses, values, curve.reliable[order])
    return ax


def plot_quantile_effects(
    effects: DataFrame, ax: Axes | None = None, *, label: str = "effect"
) -> Axes:
    """The frame from `TreatmentEffect.quantile_effects`, with its intervals."""
    ax, value = _axes(ax, "quantile", label), effects["effect"]
    ax.axhline(0, color=GREY, lw=1, ls="--")
    reach = [value - effects["lower"], effects["upper"] - value]
    _points(ax, effects.index, value, effects["reliable"], yerr=reach)
    ax.set_xlim(0, 1)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return ax


def plot_witness(
    test: TestResult,
    ax: Axes | None = None,
    *,
    names: tuple[Any, Any] = ("the first", "the second"),
    label: str = "outcome",
) -> Axes:
    """Where two distributions differ: above zero, the first has more mass."""
    y, values = witness_curve(test)
    ax, entries = _axes(ax, label, "witness function"), []
    ax.axhline(0, color=GREY, lw=1)
    ax.plot(y, values, color="black", lw=1)
    for name, clip, colour in zip(names, (np.maximum, np.minimum), COLOURS, strict=False):
        area = ax.fill_between(y, clip(values, 0), color=colour, alpha=0.35, lw=0)
        entries.append((area, f"more under {name}"))
    _legend(ax, entries)
    return ax


def plot_sensitivity(sensitivity: Sensitivity, ax: Axes | None = None) -> Axes:
    """The strengths of a hidden confounder that could overturn an estimate: those past the line.

    Each benchmark column is a point.
    """
    ax = _axes(ax, "share of the choice of action explained", "share of the outcome explained")
    strengths = [3 * sensitivity.robustness_value, *1.3 * sensitivity.observed.to_numpy().ravel()]
    top, entries = float(np.clip(max(strengths), 0.01, 0.995)), []
    action = np.linspace(top / 400, top, 400)
    for name, strength, style in (
        ("overturns the estimate", sensitivity.robustness_value, "-"),
        ("overturns the interval", sensitivity.interval_robustness_value, "--"),
    ):
        if strength:  # the curve of equal bias through the point (strength, strength)
            outcome = strength**2 / max(1 - strength, 1e-12) * (1 - action) / action
            entries.append((ax.plot(action, outcome, style, color=ORANGE)[0], name))
            ax.fill_between(action, np.minimum(outcome, top), top, color=ORANGE, alpha=0.08, lw=0)
    for (column, row), marker in zip(sensitivity.observed.iterrows(), "osD^v" * 20, strict=False):
        (point,) = ax.plot(row["action"], row["outcome"], marker, color=BLUE, clip_on=False)
        entries.append((point, f"as strong as {column}"))
    ax.set(xlim=(0, top), ylim=(0, top))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    if entries:
        _legend(ax, entries)
    return ax
