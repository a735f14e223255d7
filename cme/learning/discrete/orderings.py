"""The questions that a tree may ask: each column as ordered bins, to be cut between two."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from cme.data.columns import Label
from cme.data.disclosure import FEWEST_ROWS, FEWEST_VALUES
from cme.data.kinds import as_floats
from cme.data.times import CLOCK_TIMES, DATES, time_form
from cme.learning.rules.tree import Among, Threshold, in_either_precision

BINS = 200  # more bins place a threshold, and meet a small budget, more exactly, and take more time
LEADING_ACTIONS = 4
"""Levels are put in order of each of this many actions' advantage; every order costs time."""
DAY = 86_400


@dataclass(frozen=True, eq=False)
class Ordering:
    """Each row's bin. A cut at `c` parts the bins below `c` from the rest.

    For a category, `marks` holds each bin's level. For a number it holds each bin's lower bound.
    `gap` is the bin of the missing values, if there are any. `unnamed` is the bin of the levels or
    gaps that too few rows have for a question to name them.
    """

    column: Label
    kind: str
    codes: np.ndarray
    marks: list[Label]
    gap: int | None
    unnamed: int | None = None

    def condition(self, cut: int, below: bool) -> Threshold | Among:
        """What holds on one side of a cut."""
        side = range(cut) if below else range(cut, len(self.marks))
        if self.kind == "category" or list(side) == [self.gap]:
            levels = sorted((self.marks[code] for code in side if code != self.gap), key=str)
            return Among(self.column, tuple(levels), self.gap in side)
        return Threshold(
            self.column, self.kind, bound=self.marks[cut], below=below, or_missing=self.gap in side
        )

    def names_lower_side(self, cut: int, rows: np.ndarray) -> bool:
        """A condition names the smaller side, so that what the log never showed joins the larger.
        A number's gaps, when they stand alone, are named whatever their count."""
        if self.unnamed is not None:
            return self.unnamed >= cut
        if self.kind != "category" and (self.gap, cut) in ((0, 1), (cut, cut)):
            return self.gap == 0
        return bool(np.mean(self.codes[rows] < cut) <= 0.5)


def orderings(
    frame: pd.DataFrame, kinds: Mapping[Label, str], scores: np.ndarray
) -> list[Ordering]:
    """The orderings of every column that varies. `scores` (n, K) orders a category's levels."""
    found: list[Ordering] = []
    for name, kind in kinds.items():
        if kind == "category" or (kind == "number" and frame[name].dropna().isin([0, 1]).all()):
            found += _of_levels(frame[name], scores)
        else:
            found += _of_numbers(frame[name], kind)
    return [ordering for ordering in found if np.ptp(ordering.codes)]


def _of_levels(column: pd.Series, scores: np.ndarray) -> Iterator[Ordering]:
    """Orderings of a category's levels, by their mean advantage for each leading action.

    Between two actions, the best set of levels is a cut in that order.
    """
    codes, levels = pd.factorize(column, use_na_sentinel=False)
    codes, kept, unnamed = _pool_rare(codes)
    levels = levels[kept]
    marks = [v if isinstance(v, str | int | float | bool) else str(v) for v in levels.tolist()]
    is_gap = pd.isna(levels) & (np.arange(len(levels)) != unnamed)
    advantage = pd.DataFrame(scores - scores.mean(axis=1, keepdims=True)).groupby(codes).mean()
    leading = np.argsort(-scores.mean(axis=0))[:LEADING_ACTIONS]
    for action in leading[:1] if 2 in (len(levels), scores.shape[1]) else leading:
        order = np.argsort(advantage[action].to_numpy(), kind="stable")
        bins = np.argsort(order)
        gaps = np.flatnonzero(is_gap[order]).tolist()
        yield Ordering(
            column.name,
            "category",
            codes=bins[codes],
            marks=[marks[level] for level in order],
            gap=gaps[0] if gaps else None,
            unnamed=None if unnamed is None else int(bins[unnamed]),
        )


def _pool_rare(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, int | None]:
    """Merge the levels that have under `FEWEST_ROWS` rows. If together they are still too few,
    they join the commonest level.

    Returns the new codes, an old code for each, and the new code of the rare levels.
    """
    counts = np.bincount(codes)
    rare = counts < FEWEST_ROWS
    if not rare.any():
        return codes, np.arange(len(counts)), None
    pool = rare.argmax() if counts[rare].sum() >= FEWEST_ROWS else counts.argmax()
    kept, codes = np.unique(np.where(rare[codes], pool, codes), return_inverse=True)
    return codes, kept, int(kept.searchsorted(pool))


def _of_numbers(column: pd.Series, kind: str) -> Iterator[Ordering]:
    """The ways to order a column of numbers or times, binned, for a tree to cut.

    There is one or, if some values are missing, two: with those first, and with those last.
    """
    values = as_floats(column, kind)
    missing = np.isnan(values)
    if missing.all():
        return
    form = time_form(column) if kind == "time" else None
    bounds = _bounds(values[~missing], form)
    codes = np.searchsorted(bounds, values, side="right")
    marks: list[Label] = [None, *bounds]
    if form == DATES:
        zone = "UTC" if getattr(column[~missing].iloc[0], "tzinfo", None) else None
        marks[1:] = [pd.Timestamp(bound, unit="s", tz=zone) for bound in bounds]
    elif form == CLOCK_TIMES:
        marks[1:] = [datetime.datetime.fromtimestamp(b, datetime.UTC).time() for b in bounds]

    if missing.sum() < FEWEST_ROWS:
        middle = int(np.median(codes[~missing]))
        unnamed = middle if missing.any() else None
        yield Ordering(
            column=column.name,
            kind=kind,
            codes=np.where(missing, middle, codes),
            marks=marks,
            gap=None,
            unnamed=unnamed,
        )
        return
    first, last = 0, len(marks)
    yield Ordering(
        column.name, kind, np.where(missing, first, codes + 1), [None, *marks], gap=first
    )
    yield Ordering(column.name, kind, np.where(missing, last, codes), [*marks, None], gap=last)


def _bounds(values: np.ndarray, form: str | None) -> list[float]:
    """Round numbers between the values' quantiles, with `FEWEST_ROWS` values on either side."""
    if len(values) < FEWEST_VALUES:
        return []
    inner = np.sort(values)[FEWEST_ROWS - 1 : 1 - FEWEST_ROWS]
    steps = np.unique(np.quantile(inner, np.linspace(0, 1, BINS), method="lower")).tolist()
    between = _round_time if form in (DATES, CLOCK_TIMES) else roundest
    return [between(low, high) for low, high in pairwise(steps)]


def roundest(low: float, high: float) -> float:
    """The threshold with the fewest digits that is above `low` and at most `high`."""
    if low < 0 <= high:
        return 0.0
    first = -int(np.ceil(np.log10(max(abs(low), abs(high)))))
    candidates = (round(v, p) for p in range(first, first + 17) for v in ((low + high) / 2, high))
    thresholds = (in_either_precision(number) for number in candidates if number > low)
    return next((number for number in thresholds if low < number <= high), high)


def _round_time(low: float, high: float) -> float:
    whole = (high // unit * unit for unit in (DAY, 3600, 60, 1))
    return next((time for time in whole if time > low), high)
