"""The user's long table, checked: which unit and period each row belongs to."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.data import columns
from cme.data.columns import ColumnLike
from cme.data.given import gather, table_with
from cme.data.table import TableLike, as_frame, is_dask
from cme.data.times import as_times
from cme.designs.panel.mix import Mix
from cme.errors import Argument, InputError

MOST_CELLS_A_ROW, MOST_EMPTY_CELLS = 20, 100_000  # a sparser table of units × periods is a mistake


@dataclass(frozen=True, eq=False)
class LongTable:
    """n rows of N units.

    Attributes:
        frame: X, with n rows.
        mix: Its columns that differ among the rows of one unit and period.
        y: (n, 1), with NaN for a gap.
        is_on: (n,): whether the row is under treatment.
        first_treated: (N,): the period of each unit's first treated row, and T if it has none.
        clusters: (N,): each unit's group, if there are groups.
        weights: (N,), positive.
    """

    cells: UnitPeriods
    frame: pd.DataFrame
    mix: Mix
    y: np.ndarray
    is_on: np.ndarray
    first_treated: np.ndarray
    clusters: np.ndarray | None
    weights: np.ndarray

    @classmethod
    def check(cls, X: TableLike, **given: ColumnLike) -> LongTable:
        """From the arguments of `PanelEffect.fit`."""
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
        cells = UnitPeriods.check(given["unit"], given["time"])
        first_treated = cells.first_treated(is_on)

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
            cells=cells,
            frame=frame,
            mix=Mix.of(frame, cell=cells.unit * len(cells.periods) + cells.period),
            y=y,
            is_on=is_on,
            first_treated=first_treated,
            clusters=clusters,
            weights=weights,
        )


@dataclass(frozen=True, eq=False)
class UnitPeriods:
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
    def check(cls, unit: ColumnLike, time: ColumnLike) -> UnitPeriods:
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

    def first_treated(self, is_on: np.ndarray) -> np.ndarray:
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

    def has_row(self) -> np.ndarray:
        """(N, T): whether each cell has a row."""
        has_row = np.zeros((len(self.names), len(self.periods)), bool, order="F")
        has_row[self.unit, self.period] = True
        return has_row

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
        """Each unit's earliest row of a `frame` in which the rows of one cell agree. A gap there,
        as a lagged column has, takes the unit's next value among the rows that precede every
        cohort's start, which `is_early` marks. Whether a unit has a later one might tell when it
        starts."""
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
