"""Ranges of doses that some contexts never get, as where one kind of customer has a cap.

The logged range is cut into `N_RANGES` equal parts. Each part is searched for holes as a discrete
action would be. The doses that a hole's rows did get then show how far its empty range extends.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cme.compute.backend import Backend
from cme.compute.blocks import map_blocks
from cme.features.screening import telling_columns
from cme.nuisance.holes.evidence import TRAINING_ROWS, least_surprise, row_surprise
from cme.nuisance.holes.search import Holes

N_RANGES = 8  # with more, each has too few rows to show a small hole
END_SHARE = 0.005  # of the doses at either end, which do not stretch the ranges
MOST_COLUMNS = 6  # searched for each range, since there are so many searches
STEP_ROWS = 150  # in one step of a sloping hole: enough to show where its doses end
MOST_STEPS = 8
STRAY_DOSES = 3  # an empty range ends at so many of a hole's doses, as its edge may be a little off
REACH = 0.1  # in standard deviations: a dose so near to the end of an empty range counts as tried


@dataclass(frozen=True, eq=False)
class DoseHole:
    """The `contexts` in which one `dimension` of the dose is never within the closed `span`.
    `logged` holds the sorted doses that rows with those contexts did get. The contexts are
    kept `within` a range (low, high] of the column that bounds them."""

    contexts: Holes
    dimension: int
    span: tuple[float, float]
    logged: np.ndarray
    within: tuple[float, float] = (-np.inf, np.inf)

    def contains(self, x: np.ndarray) -> np.ndarray:
        """(n,): which of the contexts x (n, d) lie in it."""
        values, (low, high) = x[:, self.contexts.column], self.within
        return np.asarray(self.contexts.contain(x) & (low < values) & (values <= high))

    def ends(self, n_rows: int) -> tuple[float, float]:
        """The open range about the `span` that ends at the `n_rows`-th logged dose on each side.
        On a side with fewer, it has no end."""
        place = self.logged.searchsorted(self.span[0])
        below, above = place - n_rows, place + n_rows - 1
        return (
            float(self.logged[below]) if below >= 0 else -np.inf,
            float(self.logged[above]) if above < len(self.logged) else np.inf,
        )

    def covers(self, other: DoseHole) -> bool:
        """Whether its empty range holds all of the other's span."""
        low, high = self.ends(STRAY_DOSES)
        return self.dimension == other.dimension and low < other.span[0] and other.span[1] < high


class _Range(NamedTuple):
    """The doses with low < dose ≤ high, along one dimension."""

    dimension: int
    low: float
    high: float


class _Candidate(NamedTuple):
    """A possible `hole`, and the (n,) mask of its k logged `rows`. `surprises` (m, k) says how
    unlikely it is that each lacks its doses, in nats, by each of m models."""

    hole: DoseHole
    rows: np.ndarray
    surprises: np.ndarray


@dataclass(frozen=True, eq=False)
class DoseHoles:
    """The H holes of a log's doses. `inside` (n, H) marks the logged rows in `each`."""

    each: list[DoseHole]
    inside: np.ndarray

    @classmethod
    def fit(
        cls, x: np.ndarray, doses: np.ndarray, *, expected: np.ndarray, seed: int, clustering: float
    ) -> DoseHoles:
        """For contexts x (n, d) in random order, and their (n, p) encoded `doses`.

        `expected` (m, n, p) holds m models' predictions of the doses. `clustering` is how many rows
        one choice of dose is worth.
        """

        def search(part: _Range) -> list[_Candidate]:
            dose, means = doses[:, part.dimension], expected[:, :, part.dimension]
            return _candidates(x, dose, part, means=means, seed=seed, clustering=clustering)

        parts = [
            _Range(j, *ends) for j, dose in enumerate(doses.T) for ends in pairwise(_cuts(dose))
        ]
        each = _convincing([one for found in map_blocks(search, parts, Backend()) for one in found])
        each = [part for hole in each for part in _in_steps(hole, x, doses[:, hole.dimension])]
        return cls(each, inside=_inside(each, x))

    def contain(self, x: np.ndarray) -> np.ndarray:
        """(n, H): the holes in which each of the contexts x (n, d) lies."""
        return _inside(self.each, x)

    def lack(self, doses: np.ndarray, inside: np.ndarray) -> np.ndarray:
        """(n, S): which of the (n, S, p) doses are further than `REACH` from all that were logged,
        for rows that are `inside` (n, H) these holes. Empty ranges that meet count as one."""
        lacking = np.zeros(doses.shape[:2], dtype=bool)
        for dimension in {hole.dimension for hole in self.each}:
            around = np.add.outer([-REACH, 0, REACH], doses[:, :, dimension])
            is_empty = np.zeros(around.shape, dtype=bool)
            for hole, rows in zip(self.each, inside.T, strict=True):
                if hole.dimension == dimension:
                    low, high = hole.ends(STRAY_DOSES)
                    is_empty |= rows[:, None] & (low < around) & (around < high)
            lacking |= is_empty.all(axis=0)
        return lacking


def _candidates(
    x: np.ndarray,
    dose: np.ndarray,
    part: _Range,
    *,
    means: np.ndarray,
    seed: int,
    clustering: float,
) -> list[_Candidate]:
    """The regions of x (n, d) whose (n,) `dose` is never in this `part`. Of the m models' (m, n)
    `means`, the first picks the columns to search: those that best show what it misses."""
    taken = (part.low < dose) & (dose <= part.high)
    if not taken.any():
        return []
    first = slice(TRAINING_ROWS)
    unexplained = taken[first] - _chances(dose, means[0], first, part)
    columns = telling_columns(x[first], unexplained[:, None], most=MOST_COLUMNS)
    holes = Holes.fit(x[:, columns], taken, seed=seed, clustering=clustering, seeks_curves=False)
    holes = replace(holes, searched=columns, column=int(columns[holes.column]))

    span = float(dose[taken].min()), float(dose[taken].max())
    found = []
    for contexts in holes.apart():
        rows = contexts.contain(x)
        hole = DoseHole(contexts, part.dimension, span=span, logged=np.sort(dose[rows & ~taken]))
        chances = np.array([_chances(dose, each, rows, part) for each in means])
        found.append(_Candidate(hole, rows, surprises=row_surprise(chances, clustering)))
    return found


def _convincing(candidates: list[_Candidate]) -> list[DoseHole]:
    """The holes that are beyond chance by every model, on the rows that they add to those before.

    One group is often found in many ranges, and by a box as well as a band. Each edge overshoots by
    a few rows, and these must not add up. Boxes come first, and the more surprising among them.
    """
    kept: list[_Candidate] = []
    for new in sorted(candidates, key=lambda c: (len(c.hole.contexts.bands), -c.surprises.sum())):
        is_added = np.ones(new.surprises.shape[1], dtype=bool)
        for old in kept:
            if old.hole.covers(new.hole):
                is_added &= ~old.rows[new.rows]
        if np.min(new.surprises @ is_added) > least_surprise(n_terms=1):  # for choosing a range
            kept.append(new)
    return [each.hole for each in kept]


def _in_steps(hole: DoseHole, x: np.ndarray, dose: np.ndarray) -> list[DoseHole]:
    """The hole, cut along its column into steps that each have their own empty range. A limit may
    slope, as one per kilogram does, and then only the rows at the edge come near the hole's end."""
    is_other = (dose < hole.span[0]) | (hole.span[1] < dose)
    rows = hole.contains(x) & is_other
    values, dose = x[rows, hole.contexts.column], dose[rows]
    n_steps = np.clip(len(values) // STEP_ROWS, 1, MOST_STEPS)
    cuts = np.unique(np.quantile(values, np.arange(1, n_steps) / n_steps, method="lower")).tolist()
    steps = []
    for low, high in pairwise([-np.inf, *cuts, np.inf]):
        logged = np.sort(dose[(low < values) & (values <= high)])
        steps.append(replace(hole, logged=logged, within=(low, high)))
    if min(len(step.logged) for step in steps) < STEP_ROWS / 2:  # the column has many ties
        return [hole]
    low, high = hole.ends(STRAY_DOSES)
    lows, highs = np.transpose([step.ends(STRAY_DOSES) for step in steps])
    is_sloping = lows.min() < low - 2 * REACH or highs.max() > high + 2 * REACH
    return steps if is_sloping else [hole]


def _inside(holes: list[DoseHole], x: np.ndarray) -> np.ndarray:
    masks = [hole.contains(x) for hole in holes]
    return np.array(masks, dtype=bool).reshape(len(holes), len(x)).T


def _cuts(dose: np.ndarray) -> list[float]:
    """The ends of the ranges of (n,) doses. The first and the last are infinite."""
    first, last = np.quantile(dose, [END_SHARE, 1 - END_SHARE])
    return [-np.inf, *np.linspace(first, last, N_RANGES + 1)[1:-1].tolist(), np.inf]


def _chances(
    dose: np.ndarray, means: np.ndarray, rows: np.ndarray | slice, part: _Range
) -> np.ndarray:
    """For each of some `rows`, P(low < dose ≤ high) if every context had the same residuals:

        F(high − mean) − F(low − mean),    with F the distribution of all rows' dose − mean

    Where that explains an empty range, it is a tail of the logger, and no hole.
    """
    residuals = np.sort(dose - means)
    ends = part.low, part.high
    below, up_to = (residuals.searchsorted(end - means[rows], "right") for end in ends)
    return (up_to - below) / len(dose)
