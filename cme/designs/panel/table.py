"""A panel: one outcome for each unit and period."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np
import pandas as pd

from cme.data.units import Units
from cme.designs.panel.long import LongTable
from cme.designs.panel.starts import Starts

FEWEST_CONTROLS = 2  # one alone is its own fit, and shows no noise
MOST_CUTOFFS = 25  # each set of controls costs a fit to the context


@dataclass(frozen=True, eq=False)
class Panel:
    """N units in T periods.

    Attributes:
        units: Known by the user's labels.
        periods: The sorted times, as the user wrote them.
        times: (T,): the same as numbers, on a scale on which the usual period lasts 1.
        y: (N, T): the mean outcome of each unit's rows in each period, and NaN where it has none.
        has_row: (N, T): whether it has a row there, even one whose outcome is missing.
        start: (N,): each unit's first treated period, and T if it is never seen treated.
        is_start_doubtful: (N,): whether it may have started in another, for want of rows.
        weights: (N,), positive and of mean 1.
        contexts: X, with a row for each unit.
        against_never: Whether only the units that are never treated serve as controls.
    """

    units: Units
    periods: pd.Index
    times: np.ndarray
    y: np.ndarray
    has_row: np.ndarray
    start: np.ndarray
    is_start_doubtful: np.ndarray
    weights: np.ndarray
    contexts: pd.DataFrame
    against_never: bool

    @classmethod
    def of(cls, long: LongTable, *, against_never: bool) -> Panel:
        cells = long.cells
        has_row = cells.has_row()
        start, is_start_doubtful = Starts.of(long.first_treated, has_row)
        first_start = start.min(where=start > 0, initial=len(cells.periods))
        is_early = ~long.is_on & (cells.period < first_start)
        return cls(
            units=Units(cells.names, clusters=long.clusters),
            periods=cells.periods,
            times=cells.times,
            y=cells.means(long.y[:, 0]),
            has_row=has_row,
            start=start,
            is_start_doubtful=is_start_doubtful,
            weights=long.weights / long.weights.mean(),
            contexts=cells.contexts(long.mix.summarised(long.frame), is_early=is_early),
            against_never=against_never,
        )

    @cached_property
    def starts(self) -> list[int]:
        """The periods in which some unit starts, after the first."""
        return [start for start in np.unique(self.start).tolist() if 0 < start < len(self.periods)]

    @cached_property
    def largest_outcome(self) -> float:
        """In absolute value."""
        return float(np.nanmax(np.abs(self.y)))

    def cohort_sizes(self) -> pd.Series:
        """How many units start in each period in which any does."""
        starts, sizes = np.unique(self.start[self.start < len(self.periods)], return_counts=True)
        return pd.Series(sizes, self.periods[starts], name="units")

    def cutoffs(self, periods: np.ndarray) -> np.ndarray:
        """For each of some periods, its cutoff: the units that start after that are its controls.

        It is the latest start so far. With a context and over `MOST_CUTOFFS` starts, neighbouring
        starts share the cutoff of the last of them.
        """
        if self.against_never:
            return np.full(len(periods), self.starts[-1])
        starts = np.array([0, *self.starts])
        n_so_far = np.searchsorted(starts, periods, side="right") - 1
        n_sharing = ceil(len(self.starts) / MOST_CUTOFFS) if self.contexts.shape[1] else 1
        last_sharing = np.ceil(n_so_far / n_sharing).astype(int) * n_sharing
        return starts[np.minimum(last_sharing, len(self.starts))]

    def cohort_cutoffs(self, start: int) -> np.ndarray:
        """(T,): the cutoffs of one cohort's comparisons. Before its `start`, they are its own."""
        return self.cutoffs(np.maximum(np.arange(len(self.periods)), start))

    def base_period(self, start: int) -> int:
        """The period from which a cohort's changes are measured: the last one before its `start`
        that shows at least half as many of its units as any does. Those whose start is in doubt
        count only if there are no others."""
        cohort = self.start == start
        dated = cohort & ~self.is_start_doubtful
        counts = np.sum(~np.isnan(self.y[dated if dated.any() else cohort, :start]), axis=0)
        return int(np.flatnonzero(2 * counts >= counts.max())[-1])
