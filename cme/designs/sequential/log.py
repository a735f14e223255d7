"""A checked log of episodes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cme.actions import Continuous, Discrete, action_kind
from cme.data import columns
from cme.data.columns import ColumnLike
from cme.data.encoder import Encoder
from cme.data.given import Given, group_codes
from cme.data.leaks import action_in_context
from cme.data.log import SAMPLE_ROWS
from cme.data.suspects import odd_outcomes
from cme.data.table import MemoryTable, TableLike, is_dask
from cme.data.timeline import MIN_EPISODES, Chronology
from cme.data.units import Units
from cme.errors import Argument, InputError
from cme.findings import Finding
from cme.inference.scores import Scores

NUMBERED = 64  # whole numbers in so short a range are ids, as a grid of treatments has
LEAK_ROWS = 2_000  # ample to see that a column is the action
FAINT = 1e-2  # of their size: rewards that vary less need float64 to be told apart


@dataclass(frozen=True)
class Course:
    """The arguments of a `fit` that say how the rows make up episodes."""

    episode: ColumnLike
    step: ColumnLike
    terminal: ColumnLike


@dataclass(frozen=True)
class Bounds:
    """The least and the greatest return that the logged rewards allow, by the steps left."""

    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True, eq=False)
class EpisodeLog:
    """`action`, `reward` and `propensity` follow the table's rows. `weights`, `groups` and `halves`
    have an entry an episode, and `drawn` lists the episodes that count in a random order."""

    table: MemoryTable
    encoder: Encoder
    space: Discrete | Continuous
    timeline: Chronology
    action: np.ndarray
    reward: np.ndarray
    propensity: np.ndarray | None
    weights: np.ndarray
    groups: np.ndarray | None
    halves: np.ndarray
    drawn: np.ndarray
    warnings: tuple[Finding, ...]

    @classmethod
    def check(
        cls, X: TableLike, given: Given, course: Course, action_type: str, seed: int
    ) -> EpisodeLog:
        if is_dask(X):
            problem = " is a Dask table, and episodes need one in memory. Call .compute() on it."
            raise InputError(Argument("X"), problem)
        (table, given), rng = given.beside(X), np.random.default_rng(seed)
        assert isinstance(table, MemoryTable)
        table.check_aligned(y=given.y, action=given.action, **vars(course))
        time = Chronology.check(course.episode, course.step, course.terminal)
        doses = kind_of(given.action, action_type) == "continuous"
        space, action = Continuous.fit(given.action) if doses else Discrete.fit(given.action)
        if given.y is not None:
            columns.numbers(given.y, "y", "Give every step its reward, and 0 where it earned none.")
        y, propensity = columns.outcomes(given.y)[0], given.propensity
        if y.shape[1] > 1:
            raise InputError(Argument("y"), f" must be one reward a row, not {y.shape[1]}.")
        if propensity is not None:
            propensity = columns.propensities(propensity, doses)

        weights, groups = (
            columns.sample_weights(given.sample_weight, len(y)),
            group_codes(given.groups),
        )
        weights = time.per_episode(weights, "sample_weight")
        groups = None if groups is None else time.per_episode(groups, "groups")
        units = np.arange(len(weights)) if groups is None else groups
        counted = rng.permutation(np.unique(units[weights > 0]))
        if len(counted) < MIN_EPISODES:
            raise InputError(
                f"Only {len(counted)} {'episodes' if groups is None else 'groups'} count; an "
                f"estimate needs at least {MIN_EPISODES}."
            )
        halves = np.isin(units, counted[::2]).astype(np.int8)
        drawn = rng.permutation(np.flatnonzero(weights))

        sample = time.order[np.sort(rng.permutation(len(y))[:SAMPLE_ROWS])]
        encoder, some = Encoder.fit(table.take(sample)), sample[:: len(sample) // LEAK_ROWS + 1]
        leaks = action_in_context(encoder(table.take(some)), action[some], encoder.owners)
        found = tuple(
            Finding("odd_column", w, False)
            for w in (*time.warnings, *encoder.warnings, *odd_outcomes(y))
        )
        found += tuple(Finding(leak.code, leak, False) for leak in leaks)
        weights = weights / weights[drawn].mean()
        rows = action, y[:, 0], propensity
        return cls(table, encoder, space, time, *rows, weights, groups, halves, drawn, found)

    @cached_property
    def dtype(self) -> str:
        return "float32" if self.reward.std() > FAINT * abs(self.reward.mean()) else "float64"

    def bounds(self, horizon: int, discount: float) -> Bounds:
        """A reward that ends an episode is earned once, and any other at every step."""
        time = self.timeline
        reward, counts = self.reward[time.order], self.weights[time.episode] > 0
        last, passing = reward[time.terminal & counts], reward[~time.terminal & counts]
        ends = np.zeros((2, horizon + 1))
        for best, sign in zip(ends, (-1, 1), strict=True):
            once, each = (np.max(sign * part, initial=-np.inf) for part in (last, passing))
            for left in range(horizon):
                best[left + 1] = max(once, each + discount * best[left])
        return Bounds(0 - ends[0], ends[1])

    def scores(self, by_episode: np.ndarray) -> Scores:
        digest = self.timeline.order.tobytes(), self.action.tobytes()
        units = Units.of_rows(
            len(by_episode), table=hash(digest), weights=self.weights, clusters=self.groups
        )
        return Scores.of(by_episode, units)

    def returns(self, horizon: int, discount: float) -> np.ndarray | None:
        """Each episode's own, if none is cut off before the horizon."""
        time = self.timeline
        if np.any(~time.ended & (time.lengths < horizon)):
            return None
        counted = (time.step < horizon) * discount ** time.step.astype(float)
        return np.bincount(time.episode, counted * self.reward[time.order])


def kind_of(action: ColumnLike, action_type: str) -> str:
    """ "discrete" or "continuous"."""
    values = np.asarray(columns.to_pandas(action))
    ids = values.ndim == 1 and values.dtype.kind in "iu" and np.ptp(values) < NUMBERED
    kind = action_kind(action, "discrete" if ids and action_type == "auto" else action_type, None)
    if kind == "slate":
        raise InputError(
            "Episodes take one label a row, or doses. If these are doses, set ",
            Argument("action_type", "continuous"),
            ".",
        )
    return kind
