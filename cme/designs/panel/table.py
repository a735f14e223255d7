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
from cme.data.table import MemoryTable, TableLike, as_frame, is_dask
from cme.data.timeline import as_times, flags
from cme.data.units import Units
from cme.errors import Argument, InputError

MOST_ROUNDS = 25
MOST_CELLS_A_ROW, MOST_EMPTY_CELLS = 20, 100_000  # a sparser table of units × periods is a mistake


@dataclass(frozen=True, eq=False)
class Panel:
    """N units in T periods.

    Attributes:
        units: Known by the user's labels.
        periods: The sorted times.
        y: (N, T): the mean outcome of each unit's rows in each period, and NaN where it has none.
        start: (N,): each unit's first treated period, and T if it is never seen treated.
        weights: (N,), positive and of mean 1.
        contexts: X as it is in each unit's earliest row.
        against_never: Whether only the units that are never treated serve as controls.
    """

    units: Units
    periods: pd.Index
    y: np.ndarray
    start: np.ndarray
    weights: np.ndarray
    contexts: pd.DataFrame
    against_never: bool

    @classmethod
    def check(cls, X: TableLike, against_never: bool, **roles: ColumnLike) -> Panel:
        """`roles` are y, treatment, unit, time, groups and sample_weight."""
        for role in "y", "treatment", "unit", "time":
            if roles[role] is None:
                raise InputError(Argument(role), " is missing: give its value for each row.")
        table, roles = table_with(as_frame(X) if is_dask(X) else X, roles)
        assert isinstance(table, MemoryTable)
        roles = gather(table, **roles)
        y = columns.outcomes(roles["y"], gaps=True)[0]
        if y.shape[1] > 1:
            raise InputError(Argument("y"), " must be one column here.")
        advice = "Give true or 1 on the rows where the unit is under treatment, and else 0."
        is_on = flags(roles["treatment"], "treatment", advice)
        unit, names = columns.labels(roles["unit"], "unit")
        times, shown = as_times(roles["time"], "time")
        _, first, period = np.unique(times, return_index=True, return_inverse=True)
        periods, shape = pd.Index(shown.iloc[first]), (len(names), len(first))
        if np.prod(shape) > max(MOST_CELLS_A_ROW * len(unit), MOST_EMPTY_CELLS):
            problem = (
                f" has {len(periods):,} different values, and few units share each. Round it to "
                "periods, such as weeks."
            )
            raise InputError(columns.title(roles["time"], "time"), problem)

        # Each unit's start, after which it must stay treated.
        start = np.full(len(names), len(periods))
        np.minimum.at(start, unit[is_on], period[is_on])
        if (is_off := ~is_on & (period >= start[unit])).any():
            name, when = names[unit[row := is_off.argmax()]], periods[period[row]]
            raise InputError(
                f"Unit {columns.label_text(name)!r} has an untreated row at time "
                f"{columns.label_text(when)}, when its treatment had started. A unit must stay "
                "treated: mark all its later rows as treated, or drop them.",
                argument="treatment",
            )

        # The outcomes, by unit and period.
        seen = np.flatnonzero(~np.isnan(y[:, 0]))
        cell = np.ravel_multi_index((unit[seen], period[seen]), shape)
        sums, sizes = (np.bincount(cell, each, np.prod(shape)) for each in (y[seen, 0], None))

        # What is the same in all of a unit's rows.
        clusters, weights = None, np.ones(len(names))
        if roles["groups"] is not None:
            codes = columns.labels(roles["groups"], "groups")[0]
            clusters = _one_for_each(unit, names, codes, "groups")
        if roles["sample_weight"] is not None:
            by_row = columns.sample_weights(roles["sample_weight"], len(unit))
            weights = _one_for_each(unit, names, by_row, "sample_weight")
            if not weights.all():
                raise InputError(Argument("sample_weight"), " is 0 for some units. Drop them.")
        earliest = pd.Series(period).groupby(unit).idxmin()
        return cls(
            units=Units(names, clusters=clusters),
            periods=periods,
            y=np.asfortranarray((sums / np.where(sizes > 0, sizes, np.nan)).reshape(shape)),
            start=start,
            weights=weights / weights.mean(),
            contexts=table.take(earliest.to_numpy()).reset_index(drop=True),
            against_never=against_never,
        )

    @cached_property
    def starts(self) -> list[int]:
        """The periods in which some unit starts, after the first."""
        return [start for start in np.unique(self.start).tolist() if 0 < start < len(self.periods)]

    def round_of(self, periods: np.ndarray) -> np.ndarray:
        """For each period, the latest start so far: the units that start after it are its controls.

        Each round costs a fit to the context. Where that would be too many, neighbouring starts
        share the controls of the last of them.
        """
        if self.against_never:
            return np.full(len(periods), self.starts[-1])
        starts = np.array([0, *self.starts])
        place = np.searchsorted(starts, periods, side="right") - 1
        merged = ceil(len(self.starts) / MOST_ROUNDS) if self.contexts.shape[1] else 1
        return starts[np.minimum(np.ceil(place / merged).astype(int) * merged, len(self.starts))]

    def base_period(self, start: int) -> int:
        """The last period before a start in which most of those who start then were seen."""
        counts = np.sum(~np.isnan(self.y[self.start == start, :start]), axis=0)
        return int(np.flatnonzero(2 * counts >= counts.max())[-1])


def _one_for_each(
    unit: np.ndarray, names: np.ndarray, values: np.ndarray, argument: str
) -> np.ndarray:
    """From a value for each row to one for each unit."""
    by_unit = np.empty(len(names), values.dtype)
    by_unit[unit] = values
    if (differs := by_unit[unit] != values).any():
        name = columns.label_text(names[unit[differs.argmax()]])
        problem = f" changes within unit {name!r}. Give all of a unit's rows the same."
        raise InputError(Argument(argument), problem)
    return by_unit
