"""From a long table to one outcome for each unit and period, checked."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.data import columns
from cme.data.columns import ColumnLike
from cme.data.given import gather, table_with
from cme.data.table import MemoryTable, TableLike, as_frame, is_dask
from cme.data.timeline import as_times, flags
from cme.data.units import Units
from cme.errors import Argument, InputError


@dataclass(frozen=True, eq=False)
class Panel:
    """N units in T periods.

    Attributes:
        units: Known by the user's labels.
        periods: The sorted times.
        y: (N, T): the mean outcome of each unit's rows in each period, and NaN where it has none.
        row: (N, T): the place in `contexts` of the first of those rows.
        start: (N,): each unit's first treated period, and T if it is never seen treated.
        contexts: The user's X.
    """

    units: Units
    periods: np.ndarray
    y: np.ndarray
    row: np.ndarray
    start: np.ndarray
    contexts: pd.DataFrame

    @classmethod
    def check(cls, X: TableLike, **roles: ColumnLike) -> Panel:
        """`roles` are y, treatment, unit, time and groups."""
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
        periods, shape = shown.to_numpy()[first], (len(names), len(first))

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
        cell, row = np.ravel_multi_index((unit[seen], period[seen]), shape), np.zeros(shape, int)
        sums, sizes = (np.bincount(cell, each, row.size) for each in (y[seen, 0], None))
        row.flat[cell[::-1]] = seen[::-1]
        return cls(
            units=Units(names, clusters=_cluster_of_each(unit, names, roles["groups"])),
            periods=periods,
            y=(sums / np.where(sizes > 0, sizes, np.nan)).reshape(shape),
            row=row,
            start=start,
            contexts=table.source.data,
        )

    @property
    def starts(self) -> list[int]:
        """The periods in which some unit starts, after the first."""
        return [start for start in np.unique(self.start).tolist() if 0 < start < len(self.periods)]

    def base_period(self, start: int) -> int:
        """The last period before a start in which most of those who start then were seen."""
        counts = np.sum(~np.isnan(self.y[self.start == start, :start]), axis=0)
        return int(np.flatnonzero(2 * counts >= counts.max())[-1])


def _cluster_of_each(unit: np.ndarray, names: np.ndarray, groups: ColumnLike) -> np.ndarray | None:
    if groups is None:
        return None
    codes, clusters = columns.labels(groups, "groups")[0], np.empty(len(names), int)
    clusters[unit] = codes
    if (differs := clusters[unit] != codes).any():
        name = columns.label_text(names[unit[differs.argmax()]])
        problem = f" changes within unit {name!r}. Give all of a unit's rows the same."
        raise InputError(Argument("groups"), problem)
    return clusters
