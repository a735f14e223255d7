"""Estimates with their intervals: side by side, or along a dose."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cme import DoseResponse, Estimate
from evaluation.axes import BLUE, GREY, add_points, name_rows, styled_axes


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
    reliable = [estimate.reliable for estimate in estimates.values()]
    add_points(ax, values, range(len(estimates)), reliable, xerr=bars)
    name_rows(ax, list(estimates))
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
