"""Plots over time: survival curves, and a panel's event study."""

from __future__ import annotations

from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cme.results.events import EventStudy
from cme.results.survival import SurvivalCurves
from evaluation.axes import COLOURS, GREY, add_legend, add_points, styled_axes


def plot_survival(
    curves: SurvivalCurves, ax: Axes | None = None, *, level: float = 0.95, time: str = "time"
) -> Axes:
    """Each arm's curve, with a band that holds at all its times. Unreliable parts are dotted."""
    ax = styled_axes(ax, time, curves.title.lower())
    start = 1.0 if curves.cause is None else 0.0  # all are free of events at time 0
    bands = {arm: curve.band(level) for arm, curve in curves.arms.items()}
    entries = []
    for (arm, band), colour in zip(bands.items(), cycle(COLOURS)):
        origin = pd.DataFrame(dict.fromkeys(["value", "lower", "upper"], start), index=[0.0])
        band = pd.concat([origin.assign(reliable=band.reliable.iloc[0]), band])
        ax.fill_between(band.index, band.lower, band.upper, color=colour, alpha=0.15, lw=0)
        ax.plot(band.value, color=colour, lw=1.2, ls=":")
        (line,) = ax.plot(band.value.where(band.reliable), color=colour, lw=1.6)
        entries.append((line, arm))
    if not all(band.reliable.all() for band in bands.values()):
        entries.append((Line2D([], [], color=GREY, lw=1.2, ls=":"), "not reliable"))
    ax.margins(x=0)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(ax, entries)
    return ax


def plot_event_study(study: EventStudy, ax: Axes | None = None, *, label: str = "effect") -> Axes:
    """The effect by the number of periods since the start, with bars that hold all at once.

    The bar of a point that is not reliable may run off the plot.
    """
    ax = styled_axes(ax, "periods since the start", label)
    table = study.to_frame()
    ax.axhline(0, color=GREY, lw=1)
    ax.axvline(-0.5, color=GREY, lw=1, ls="--")
    if -1 not in table.index:
        ax.plot(-1, 0, "s", ms=4, color="black")
    bars = np.nan_to_num([table.value - table.lower, table.upper - table.value], posinf=0)
    add_points(ax, table.index, table.value, table.reliable, yerr=bars)
    if (sound := table[table.reliable]).size:
        shown = np.concatenate([[0], table.value, sound.lower, sound.upper])
        margin = 0.06 * (np.ptp(shown) or 1.0)
        ax.set_ylim(shown.min() - margin, shown.max() + margin)
    ax.xaxis.set_major_locator(MaxNLocator(nbins=12, integer=True))
    return ax
