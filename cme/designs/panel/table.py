"""From a long table to one outcome for each unit and period, checked."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np
import pandas as pd

from cme.data import columns
from cme.data.columns import ColumnLike
from cme.data.given import gather, table_with
from cme.data.leaks import copies
from cme.data.suspects import odd_outcomes
from cme.data.table import TableLike, as_frame, is_dask
from cme.data.times import as_times
from cme.data.units import Units
from cme.errors import Argument, InputError
from cme.findings import Finding

FEWEST_CONTROLS = 2  # one alone is its own fit, and shows no noise
RANKED_ROWS = 20_000  # enough to see that a column is the outcome
MOST_CUTOFFS = 25  # each set of controls costs a fit to the context
MOST_CELLS_A_ROW, MOST_EMPTY_CELLS = 20, 100_000  # a sparser table of units × periods is a mistake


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
        weights: (N,), positive and of mean 1.
        contexts: X, with a row for each unit.
        against_never: Whether only the units that are never treated serve as controls.
        findings: What looks like a mistake in the table.
    """

    units: Units
    periods: pd.Index
    times: np.ndarray
    y: np.ndarray
    has_row: np.ndarray
    start: np.ndarray
    weights: np.ndarray
    contexts: pd.DataFrame
    against_never: bool
    findings: list[Finding]

    @classmethod
    def check(cls, X: TableLike, against_never: bool, **given: ColumnLike) -> Panel:
        """From the long table of `PanelEffect.fit`. `given` holds its other arguments by name."""
        columns.require(**{role: given[role] for role in ("y", "treatment", "unit", "time")})
        table, given = table_with(as_frame(X) if is_dask(X) else X, given)
        given = gather(table, **given)
        y, _ = columns.outcomes(given["y"], gaps=True)
        if y.shape[1] > 1:
            raise InputError(Argument("y"), " must be one column here.")
        if np.isnan(y).all():
            raise InputError(Argument("y"), " is missing in every row.")
        advice = "Give true or 1 on the rows where the unit is under treatment, and else 0."
        is_on = columns.flags(given["treatment"], "treatment", advice)
        cells = _Cells.check(given["unit"], given["time"])
        start = cells.starts(is_on)
        first_start = start.min(where=start > 0, initial=len(cells.periods))
        is_early = ~is_on & (cells.period < first_start)

        clusters = None
        if given["groups"] is not None:
            codes, _ = columns.labels(given["groups"], "groups")
            clusters = cells.by_unit(codes, "groups")
        row_weights = columns.sample_weights(given["sample_weight"], len(y))
        weights = cells.by_unit(row_weights, "sample_weight")
        if not weights.all():
            raise InputError(Argument("sample_weight"), " is 0 for some units. Drop them.")
        frame = as_frame(table.raw)
        return cls(
            units=Units(cells.names, clusters=clusters),
            periods=cells.periods,
            times=cells.times,
            y=cells.means(y[:, 0]),
            has_row=~np.isnan(cells.means(np.zeros(len(y)))),
            start=start,
            weights=weights / weights.mean(),
            contexts=cells.contexts(frame, is_early=is_early),
            against_never=against_never,
            findings=[*odd_outcomes(y), *_outcome_in_context(frame, y[:, 0])],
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

    def base_period(self, start: int) -> int:
        """The period from which a cohort's changes are measured: the last one before its `start`
        that shows at least half as many of its units as any does."""
        counts = np.sum(~np.isnan(self.y[self.start == start, :start]), axis=0)
        return int(np.flatnonzero(2 * counts >= counts.max())[-1])


def _outcome_in_context(frame: pd.DataFrame, y: np.ndarray) -> list[Finding]:
    """A finding, if a column is the (n,) outcome on any scale, such as its logarithm. It would
    match the units on their first outcomes, and the two sides then regress to different means."""
    some = slice(None, None, 1 + len(y) // RANKED_ROWS)
    for name, column in frame.iloc[some].select_dtypes(["number", "bool"]).items():
        values = column.to_numpy(float, na_value=np.nan)
        is_known = np.isfinite(values + y[some])
        if copies(values[is_known, None], y[some][is_known]).any():
            problem = (
                f"Column {name!r} of the context is the outcome itself. Units matched on its first "
                "value drift back to their own means, which passes for an effect. Leave it out. If "
                "that first value did decide who starts, repeat it on all of a unit's rows."
            )
            return [Finding("outcome_in_context", problem)]
    return []


@dataclass(frozen=True, eq=False)
class _Cells:
    """Where each of a long table's n rows lies among the N units and the T periods.

    Attributes:
        unit: (n,): each row's place among the units' `names`.
        period: (n,): its place among the `periods`, which like the `times` are as in `Panel`.
    """

    unit: np.ndarray
    names: np.ndarray
    period: np.ndarray
    periods: pd.Index
    times: np.ndarray

    @classmethod
    def check(cls, unit: ColumnLike, time: ColumnLike) -> _Cells:
        """Each different time is a period. Times that few units share are refused."""
        codes, names = columns.labels(unit, "unit")
        row_times, shown = as_times(time, "time")
        times, first_rows, period = np.unique(row_times, return_index=True, return_inverse=True)
        if len(names) * len(times) > max(MOST_CELLS_A_ROW * len(codes), MOST_EMPTY_CELLS):
            problem = (
                f" has {len(times):,} different values, and few units share each. Round it to "
                "periods, such as weeks."
            )
            raise InputError(columns.title(time, "time"), problem)
        usual_period = np.median(np.diff(times)) if len(times) > 1 else 1.0
        return cls(
            unit=codes,
            names=names,
            period=period,
            periods=pd.Index(shown.iloc[first_rows]),
            times=(times - times[0]) / usual_period,
        )

    def starts(self, is_on: np.ndarray) -> np.ndarray:
        """(N,): each unit's first period with a row that `is_on`, or T. It must then stay on."""
        start = np.full(len(self.names), len(self.periods))
        np.minimum.at(start, self.unit[is_on], self.period[is_on])
        is_off_again = ~is_on & (self.period >= start[self.unit])
        if is_off_again.any():
            row = is_off_again.argmax()
            name = columns.label_text(self.names[self.unit[row]])
            when = columns.label_text(self.periods[self.period[row]])
            raise InputError(
                f"Unit {name!r} has an untreated row at time {when}, when its treatment had "
                "started. A unit must stay treated: mark all its later rows as treated, or drop "
                "them.",
                argument="treatment",
            )
        return start

    def means(self, y: np.ndarray) -> np.ndarray:
        """(N, T): the mean of the known values among the (n,) y in each cell, or NaN."""
        shape = len(self.names), len(self.periods)
        is_seen = ~np.isnan(y)
        cell = np.ravel_multi_index((self.unit[is_seen], self.period[is_seen]), shape)
        sums = np.bincount(cell, y[is_seen], minlength=np.prod(shape))
        counts = np.bincount(cell, minlength=np.prod(shape))
        means = sums / np.where(counts > 0, counts, np.nan)
        return np.asfortranarray(means.reshape(shape))

    def by_unit(self, values: np.ndarray, argument: str) -> np.ndarray:
        """(N,): from (n,) values that must be the same in all of a unit's rows."""
        return columns.one_for_each(values, self.unit, self.names, argument=argument, owner="unit")

    def contexts(self, frame: pd.DataFrame, is_early: np.ndarray) -> pd.DataFrame:
        """Each unit's earliest row. A gap there, as a lagged column has, takes the unit's next
        value among the rows that precede every cohort's start, which `is_early` marks. Whether a
        unit has a later one might tell when it starts."""
        earliest = pd.Series(self.period).groupby(self.unit).idxmin().to_numpy()
        contexts = frame.iloc[earliest].reset_index(drop=True)
        early = np.flatnonzero(is_early)
        early = early[np.argsort(self.period[early], kind="stable")]
        for name in contexts.columns[contexts.isna().any().to_numpy(bool)]:
            known = early[frame[name].notna().to_numpy()[early]]
            units, firsts = np.unique(self.unit[known], return_index=True)
            rows = earliest.copy()
            rows[units] = known[firsts]
            contexts[name] = frame[name].iloc[rows].reset_index(drop=True)
        return contexts
