"""Plots of results. Each draws on the axes that it is given, or on new ones, and returns them."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from pandas import DataFrame

from cme import Diagnostics, DoseResponse, Estimate, OutcomeDistribution, Sensitivity, TestResult
from evaluation.axes import (
    BLUE,
    COLOURS,
    GREY,
    ORANGE,
    add_legend,
    add_points,
    name_rows,
    styled_axes,
)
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

FEW_OUTCOMES = 20
"""A distribution on at most this many values is drawn whole, tails and all."""
BALANCED = 0.1
"""The usual limit for a standardised mean difference."""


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
    ax = styled_axes(ax, label)
    if reference is not None:
        ax.axvline(reference, color=GREY, lw=1, ls="--")
    values = np.array([estimate.value for estimate in estimates.values()])
    intervals = intervals or {name: each.interval(level) for name, each in estimates.items()}
    lower, upper = np.transpose([intervals[name] for name in estimates])
    bars = np.maximum([values - lower, upper - values], 0)
    for row in np.flatnonzero(~np.isfinite(bars).all(axis=0)):  # it runs from edge to edge
        ax.axhline(float(row), color=GREY, lw=1, ls=":")
        bars[:, row] = 0
    reliable = [estimate.diagnostics.reliable for estimate in estimates.values()]
    add_points(ax, values, range(len(estimates)), reliable, xerr=bars)
    name_rows(ax, list(estimates))
    return ax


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


def plot_balance(diagnostics: Diagnostics, ax: Axes | None = None, *, most: int = 15) -> Axes:
    """How far the rows behind an estimate are from its population, before and after weighting.

    It shows the `most` columns that are furthest off, at either stage.
    """
    if diagnostics.balance is None or diagnostics.balance.empty:
        raise ValueError("These diagnostics hold no balance: no context column was weighted.")
    ax = styled_axes(ax, "difference, in standard deviations")
    sizes = diagnostics.balance.abs()
    worst_first = np.argsort(-sizes.max(axis=1).to_numpy(), kind="stable")
    sizes = sizes.iloc[worst_first[:most]]
    rows = np.arange(len(sizes))
    ax.axvspan(0, BALANCED, color=GREY, alpha=0.1, lw=0)
    ax.hlines(rows, sizes["before"], sizes["after"], color=GREY, lw=0.7)
    (before,) = ax.plot(sizes["before"], rows, "o", ms=5, color=ORANGE, mfc="white", clip_on=False)
    (after,) = ax.plot(sizes["after"], rows, "o", ms=5, color=BLUE, clip_on=False)
    ax.set_xlim(0, max(0.15, 1.05 * sizes.to_numpy().max()))
    name_rows(ax, sizes.index)
    add_legend(ax, [(before, "before"), (after, "after weighting")])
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
    ax = styled_axes(ax, dose, label)
    _, lower, upper = curve.band(level)
    order = np.argsort(curve.doses.ravel())
    doses, values = curve.doses.ravel()[order], curve.values[order]
    ax.fill_between(doses, lower[order], upper[order], color=BLUE, alpha=0.15, lw=0)
    ax.plot(doses, values, color=BLUE, lw=1)
    add_points(ax, doses, values, curve.reliable[order])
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


def plot_sensitivity(sensitivity: Sensitivity, ax: Axes | None = None) -> Axes:
    """The strengths of a hidden confounder that could overturn an estimate: those past the line.

    Each benchmark column is a point.
    """
    ax = styled_axes(
        ax, "share of the choice of action explained", "share of the outcome explained"
    )
    strengths = [3 * sensitivity.robustness_value, *1.3 * sensitivity.observed.to_numpy().ravel()]
    top = float(np.clip(max(strengths), 0.01, 0.995))
    action = np.linspace(top / 400, top, 400)
    entries = []
    for name, strength, style in (
        ("overturns the estimate", sensitivity.robustness_value, "-"),
        ("overturns the interval", sensitivity.interval_robustness_value, "--"),
    ):
        if strength:  # the curve of equal bias through the point (strength, strength)
            outcome = strength**2 / max(1 - strength, 1e-12) * (1 - action) / action
            entries.append((ax.plot(action, outcome, style, color=ORANGE)[0], name))
            ax.fill_between(action, np.minimum(outcome, top), top, color=ORANGE, alpha=0.08, lw=0)
    for (column, row), marker in zip(sensitivity.observed.iterrows(), cycle("osD^v")):
        (point,) = ax.plot(row["action"], row["outcome"], marker, color=BLUE, clip_on=False)
        entries.append((point, f"as strong as {column}"))
    ax.set(xlim=(0, top), ylim=(0, top))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    if entries:
        add_legend(ax, entries)
    return ax
