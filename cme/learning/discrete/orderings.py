"""The questions that a tree may ask: each column as ordered bins, to be cut between two."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api import types

from cme.data.columns import Label
from cme.data.kinds import as_floats
from cme.learning.rules.tree import Among, Threshold

BINS = 200  # more bins place a threshold, and meet a small budget, more exactly, and take more time
LEADING_ACTIONS = 4
"""Levels are put in order of each of this many actions' advantage; every order costs time."""
DAY = 86_400


@dataclass(frozen=True, eq=False)
class Ordering:
    """Each row's bin. A cut at `c` parts the bins below `c` from the rest.

    For a category, `marks` holds each bin's level. For a number it holds each bin's lower bound.
    `gap` is the bin of the missing values, if there are any.
    """

    column: Label
    kind: str
    codes: np.ndarray
    marks: list[Label]
    gap: int | None

    def condition(self, cut: int, below: bool) -> Threshold | Among:
        """What holds on one side of a cut."""
        side = range(cut) if below else range(cut, len(self.marks))
        if self.kind == "category" or list(side) == [self.gap]:
            levels = sorted((self.marks[code] for code in side if code != self.gap), key=str)
            return Among(self.column, tuple(levels), self.gap in side)
        return Threshold(self.column, self.kind, self.marks[cut], below, self.gap in side)

    def names_lower_side(self, cut: int, rows: np.ndarray) -> bool:
        """A condition names the smaller side, so that what the log never showed joins the larger.
        A number's gaps, when they stand alone, are named whatever their count."""
        if self.kind != "category" and (self.gap, cut) in ((0, 1), (cut, cut)):
            return self.gap == 0
        return bool(np.mean(self.codes[rows] < cut) <= 0.5)


def orderings(
    frame: pd.DataFrame, kinds: Mapping[Label, str], scores: np.ndarray
) -> list[Ordering]:
    """Those of every column that varies. `scores` is (n, K)."""
    found: list[Ordering] = []
    for name, kind in kinds.items():
        if kind == "category" or (kind == "number" and frame[name].dropna().isin([0, 1]).all()):
            found += _of_levels(frame[name], scores)
        else:
            found += _of_numbers(frame[name], kind)
    return [ordering for ordering in found if np.ptp(ordering.codes)]


def _of_levels(column: pd.Series, scores: np.ndarray) -> Iterator[Ordering]:
    """Between two actions, the best set of levels is a cut in the order of their mean advantage."""
    codes, levels = pd.factorize(column, use_na_sentinel=False)
    marks = [v if isinstance(v, str | int | float | bool) else str(v) for v in levels.tolist()]
    advantage = pd.DataFrame(scores - scores.mean(axis=1, keepdims=True)).groupby(codes).mean()
    leading = np.argsort(-scores.mean(axis=0))[:LEADING_ACTIONS]
    for action in leading[:1] if 2 in (len(levels), scores.shape[1]) else leading:
        order = np.argsort(advantage[action].to_numpy(), kind="stable")
        gaps = np.flatnonzero(pd.isna(levels)[order]).tolist()
        ranked = [marks[level] for level in order]
        yield Ordering(
            column.name, "category", np.argsort(order)[codes], ranked, gaps[0] if gaps else None
        )


def _of_numbers(column: pd.Series, kind: str) -> Iterator[Ordering]:
    """One ordering or, with gaps, two: the gaps first, and last."""
    values = as_floats(column, kind)
    missing = np.isnan(values)
    if missing.all():
        return
    steps = np.unique(np.quantile(values[~missing], np.linspace(0, 1, BINS), method="lower"))
    dates = kind == "time" and not types.infer_dtype(column).startswith("timedelta")
    pairs = zip(steps[:-1].tolist(), steps[1:].tolist(), strict=True)
    bounds = [_round_time(*pair) if dates else roundest(*pair) for pair in pairs]
    codes = np.searchsorted(bounds, values, side="right")
    zone = "UTC" if getattr(column[~missing].iloc[0], "tzinfo", None) else None
    marks = [None, *(pd.Timestamp(b, unit="s", tz=zone) if dates else b for b in bounds)]
    if not missing.any():
        yield Ordering(column.name, kind, codes, marks, None)
        return
    yield Ordering(column.name, kind, np.where(missing, 0, codes + 1), [None, *marks], 0)
    yield Ordering(
        column.name, kind, np.where(missing, len(marks), codes), [*marks, None], len(marks)
    )


def roundest(low: float, high: float) -> float:
    """The number with the fewest digits that is above `low` and at most `high`."""
    if low < 0 <= high:
        return 0.0
    first = -int(np.ceil(np.log10(max(abs(low), abs(high)))))
    candidates = (round(v, p) for p in range(first, first + 17) for v in ((low + high) / 2, high))
    return next((number for number in candidates if low < number <= high), high)


def _round_time(low: float, high: float) -> float:
    whole = (high // unit * unit for unit in (DAY, 3600, 60, 1))
    return next((time for time in whole if time > low), high)
