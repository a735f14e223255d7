"""Plots of personal effects: the gain from targeting, and predicted against found effects."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from cme import Heterogeneity, QiniCurve
from evaluation.axes import BLUE, GREY, add_legend, add_points, styled_axes

__all__ = ["plot_calibration", "plot_ranking"]


def plot_ranking(
    ranking: QiniCurve,
    ax: Axes | None = None,
    *,
    over_random: bool = False,
    label: str = "mean outcome",
) -> Axes:
    """The Qini curve with its band, beside the line of a random choice.

    `over_random` draws their difference, whose band leaves out the error that the two share.
    """
    reference = "a random choice" if over_random else "treating no one"
    ax = styled_axes(ax, "share treated", f"change in {label} over {reference}")
    columns = ["gain", "lower", "upper"]
    if over_random:
        columns = ["advantage", "advantage_lower", "advantage_upper"]
    shares = np.append(0, ranking.curve.index)
    value, lower, upper = (np.append(0, ranking.curve[column]) for column in columns)
    reliable = ranking.diagnostics.reliable
    colour, name = (BLUE, "by the ranking") if reliable else (GREY, "by the ranking: not reliable")
    (line,) = ax.plot(shares, value, color=colour, lw=1.6)
    band = ax.fill_between(shares, lower, upper, color=colour, alpha=0.15, lw=0)
    (chance,) = ax.plot([0, 1], [0, value[-1]], color=GREY, lw=1, ls="--")
    ax.set_xlim(0, 1)
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    add_legend(ax, [(line, name), (chance, "at random"), (band, f"{ranking.level:.0%} band")])
    return ax


def plot_calibration(
    heterogeneity: Heterogeneity, ax: Axes | None = None, *, label: str = "effect"
) -> Axes:
    """The effect found in each fifth of the rows, with its interval, beside the one predicted."""
    return plot_fifths(heterogeneity.calibration, ax, label=label)


def plot_fifths(table: pd.DataFrame, ax: Axes | None = None, *, label: str = "effect") -> Axes:
    """The same for a table such as `Heterogeneity.calibration`."""
    ax = styled_axes(ax, "fifths of the rows, by predicted effect", label)
    (predicted,) = ax.plot(table.index, table.predicted, color=GREY, lw=1, ls="--", marker="_")
    bars = [table.found - table.lower, table.upper - table.found]
    add_points(ax, table.index, table.found, table.reliable, yerr=bars)
    ax.set_xticks(table.index, ["lowest", *map(str, table.index[1:-1]), "highest"])
    names = []
    if table.reliable.any():
        names.append("found, with 95% interval")
    if not table.reliable.all():
        names.append("found: not reliable")
    points = ax.containers[-len(names) :]
    add_legend(ax, [(predicted, "predicted"), *zip(points, names, strict=True)])
    return ax
