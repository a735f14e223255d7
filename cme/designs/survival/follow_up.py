"""Each row's time and how it ended, checked, and the steps into which the horizon is cut."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np

from cme.data import columns
from cme.data.columns import ColumnLike
from cme.data.disclosure import FEWEST_ROWS
from cme.errors import Argument, InputError, Row

CENSORED = 0
STEPS = 20
MOST_CAUSES = 10
CODING = "Give 0 where follow-up ended with no event, and else 1, or a whole number for each cause."


@dataclass(frozen=True, eq=False)
class FollowUp:
    """n rows, each followed from time 0 until it exits by an event or by censoring.

    A row that is censored at some time is known to have had no event up to and at that time.

    Attributes:
        time: (n,): when each row exits.
        exit: (n,): `CENSORED`, or the event's place among the `causes`, counted from 1.
        causes: The user's codes for the events, sorted.
        horizon: The last time that is asked about.
    """

    time: np.ndarray
    exit: np.ndarray
    causes: list[int]
    horizon: float

    @classmethod
    def check(cls, time: ColumnLike, event: ColumnLike, horizon: object) -> FollowUp:
        """From the arguments of `SurvivalEffect`, which already have the same rows."""
        advice = "Give the time from the start to the event or censoring, such as a count of days."
        times = _numbers(time, "time", advice)
        if (is_negative := times < 0).any():
            row = int(is_negative.argmax())
            advice = ". Count each row's time from the start of its treatment."
            raise InputError(columns.title(time, "time"), " is negative in ", Row(row), advice)

        codes = _numbers(event, "event", CODING)
        name = columns.title(event, "event")
        if (is_odd := (codes < 0) | (codes != np.round(codes))).any():
            row = int(is_odd.argmax())
            raise InputError(name, f" holds {codes[row]:g} in ", Row(row), f". {CODING}")
        causes = np.unique(codes[codes > 0])
        if not 0 < len(causes) <= MOST_CAUSES:
            problem = f" has {len(causes):,} kinds of event, and may have 1 to {MOST_CAUSES}. "
            raise InputError(name, problem, CODING)

        last = f"The longest follow-up is {times.max():g}."
        if not isinstance(horizon, Real) or not float(horizon) > 0:
            problem = " must be a positive number: the time up to which the arms are compared. "
            raise InputError(Argument("horizon"), problem, last)
        if float(horizon) > times.max():
            problem = f" is {float(horizon):g}, past all follow-up. {last} Use the same unit."
            raise InputError(Argument("horizon"), problem)
        exits = np.searchsorted(causes, codes, side="right")
        return cls(
            time=times, exit=exits, causes=[int(cause) for cause in causes], horizon=float(horizon)
        )

    @property
    def exits(self) -> range:
        """Censoring, and then each cause."""
        return range(len(self.causes) + 1)

    @cached_property
    def step_ends(self) -> np.ndarray:
        """(K,): the last time in each step. The steps hold about equally many exits."""
        return even_cuts(self.time[self.time < self.horizon], n_parts=STEPS, end=self.horizon)

    @cached_property
    def step(self) -> np.ndarray:
        """(n,): the step in which each row exits, and K if it outlasts the horizon."""
        return np.searchsorted(self.step_ends, self.time)

    @cached_property
    def note(self) -> str:
        """A sentence that says how many events and censored rows were read."""
        n_events = int(np.count_nonzero(self.exit != CENSORED))
        n_censored = len(self.exit) - n_events
        if 0 < min(n_events, n_censored) < FEWEST_ROWS:
            rare = "events" if n_events < FEWEST_ROWS else "censored rows"
            return f"Read under {FEWEST_ROWS} {rare}."
        return f"Read {n_events:,} events, and {n_censored:,} censored rows."

    def exits_by(self, exit: int, at: float) -> np.ndarray:
        """(n,): whether each row has left in this way by time `at`. Censoring at `at` itself hides
        nothing, and does not count."""
        return (self.exit == exit) & (self.time < at if exit == CENSORED else self.time <= at)

    def counts(self, rows: np.ndarray) -> dict[str, int]:
        """How the rows of a mask stand at the horizon."""
        names = [f"cause {cause}" for cause in self.causes] if len(self.causes) > 1 else ["events"]
        left = [int(np.sum(rows & self.exits_by(exit, self.horizon))) for exit in self.exits]
        return {
            "rows": int(rows.sum()),
            **dict(zip(names, left[1:], strict=True)),
            "censored": left[CENSORED],
            "event-free at the horizon": int(rows.sum()) - sum(left),
        }


def even_cuts(times: np.ndarray, *, n_parts: int, end: float) -> np.ndarray:
    """The last times of up to `n_parts` spans that hold about equally many `times`. Ties make them
    fewer, and the last span runs to the `end`."""
    if n_parts < 2 or not len(times):
        return np.array([end])
    cuts = np.quantile(times, np.arange(1, n_parts) / n_parts, method="inverted_cdf")
    return np.unique([*cuts, end])


def _numbers(values: ColumnLike, argument: str, advice: str) -> np.ndarray:
    """A copy of one column, as (n,) finite floats."""
    return columns.numbers(columns.one_column(values, argument), argument, advice).copy()
