"""Outcome distributions, and where two of them differ."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from pandas import DataFrame

from cme import OutcomeDistribution, TestResult
from evaluation.axes import BLUE, COLOURS, GREY, ORANGE, add_legend, add_points, styled_axes
from evaluation.report.privacy.witness import witness_curve

FEW_OUTCOMES = 20
"""A distribution on at most this many values is drawn whole, tails and all."""


def _span(distribution: OutcomeDistribution) -> np.ndarray:
    """The outcomes worth showing: all but the far tails of what lies above the lowest one."""
    if len(distribution.grid) <= FEW_OUTCOMES:
        return distribution.grid[[0, -1]]
    share_at_lowest = distribution.cdf(distribution.grid[0])
    return np.asarray(distribution.quantile([0.005, min(1, 0.985 + 0.015 * share_at_lowest)]))


def _snapped(values: np.ndarray, knots: np.ndarray | None) -> np.ndarray:
    """Each value moved down to the nearest of the sorted `knots`, or else up to the first."""
    if knots is None:
        return values
    return knots[np.maximum(np.searchsorted(knots, values, side="right") - 1, 0)]


def plot_distributions(
    distributions: Mapping[Any, OutcomeDistribution],
    ax: Axes | None = None,
    *,
    level: float = 0.95,
    label: str = "outcome",
    knots: Mapping[Any, np.ndarray] | None = None,
) -> Axes:
    """Cumulative distributions, each with a band that holds along the whole curve.

    The far tails are cut. With a mostly-zero outcome the vertical axis starts at the zeros' share.
    `knots` gives, for any of the curves, the sorted outcomes at which alone it may step.
    """
    if not distributions:
        raise ValueError("distributions is empty. Give at least one.")
    ax = styled_axes(ax, label, "share at or below")
    knots = knots or {}
    spans = [_snapped(_span(each), knots.get(name)) for name, each in distributions.items()]
    low, high = np.min(spans), np.max(spans)
    even = np.linspace(low, high + 0.04 * (high - low or 1), 400)
    entries = []
    for (name, distribution), colour in zip(distributions.items(), cycle(COLOURS)):
        band = distribution.band(level)
        on_grid = distribution.cdf(band.grid)
        half_width = np.max([on_grid - band.lower, band.upper - on_grid])
        y = _snapped(even, knots.get(name))
        cdf = distribution.cdf(y)
        y = np.append(y[:-1], max(y[-1], even[-1]))  # so that the last step has some width
        lower, upper = np.clip([cdf - half_width, cdf + half_width], 0, 1)
        ax.fill_between(y, lower, upper, step="post", color=colour, alpha=0.15, lw=0)
        (line,) = ax.step(y, cdf, where="post", color=colour, lw=1.4)
        entries.append((line, name))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(ax, entries)
    return ax


def plot_densities(
    distributions: Mapping[Any, OutcomeDistribution],
    ax: Axes | None = None,
    *,
    label: str = "outcome",
    knots: np.ndarray | None = None,
) -> Axes:
    """Smooth densities with one bandwidth, without the far tails. They have no band.

    With sorted `knots`, nothing is drawn beyond them, and no detail finer than their widest gap.
    """
    if not distributions:
        raise ValueError("distributions is empty. Give at least one.")
    ax = styled_axes(ax, label, "density")
    spans = [_snapped(_span(each), knots) for each in distributions.values()]
    y = np.linspace(np.min(spans), np.max(spans), 200)
    widest_gap = np.diff(_snapped(y, knots)).max()
    bandwidth = max(widest_gap / 2, *(each.bandwidth for each in distributions.values()))
    entries = []
    for (name, distribution), colour in zip(distributions.items(), cycle(COLOURS)):
        density = distribution.density(y, bandwidth)
        if len(distributions) <= 2:  # more fills mix to grey
            ax.fill_between(y, density, color=colour, alpha=0.12, lw=0)
        entries.append((ax.plot(y, density, color=colour, lw=1.4)[0], name))
    ax.set_ylim(bottom=0)
    add_legend(ax, entries)
    return ax


def plot_quantile_effects(
    effects: DataFrame, ax: Axes | None = None, *, label: str = "effect"
) -> Axes:
    """The frame from `TreatmentEffect.quantile_effects`, with its intervals."""
    ax = styled_axes(ax, "quantile", label)
    ax.axhline(0, color=GREY, lw=1, ls="--")
    bars = [effects["effect"] - effects["lower"], effects["upper"] - effects["effect"]]
    add_points(ax, effects.index, effects["effect"], effects["reliable"], yerr=bars)
    ax.set_xlim(0, 1)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return ax


def plot_witness(
    test: TestResult,
    ax: Axes | None = None,
    *,
    names: tuple[Any, Any] = ("the first", "the second"),
    label: str = "outcome",
    span: tuple[float, float] | None = None,
) -> Axes:
    """Where two distributions differ: above zero, the first has more mass.

    `span` is the range of outcomes to draw: by default, all but the far tails.
    """
    y, values = witness_curve(test, span)
    ax = styled_axes(ax, label, "witness function")
    ax.axhline(0, color=GREY, lw=1)
    ax.plot(y, values, color="black", lw=1)
    above = ax.fill_between(y, np.maximum(values, 0), color=BLUE, alpha=0.35, lw=0)
    below = ax.fill_between(y, np.minimum(values, 0), color=ORANGE, alpha=0.35, lw=0)
    add_legend(ax, [(above, f"more under {names[0]}"), (below, f"more under {names[1]}")])
    return ax
