"""A checked log of episodes: the rows as any log has them, and their order in time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from cme.actions import Continuous, Discrete, action_kind
from cme.compute.backend import Backend
from cme.data import columns
from cme.data.columns import ColumnLike
from cme.data.given import Given
from cme.data.log import Log
from cme.data.table import TableLike, as_frame, is_dask
from cme.data.timeline import Chronology
from cme.data.units import Units
from cme.designs.sequential import endings
from cme.designs.sequential.leak import leaking_columns
from cme.designs.sequential.missed import informative_gaps
from cme.errors import Argument, InputError
from cme.findings import Finding, announce
from cme.inference.scores import Scores

MIN_EPISODES = 4  # two for each half, or no variance can be measured
NUMBERED = 64  # whole numbers in so short a range are ids, as a grid of treatments has
FAINT = 1e-2  # of their size: rewards that vary less need float64 to be told apart
CLOCK, CLOCK_ROWS = 0.999, 2_000  # a column so correlated with the step, on so many rows, is it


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
    """Rows in episodes, of which `horizon` steps count.

    Attributes:
        units: The episodes, with their weights and groups. Each lies in one of two `halves`.
        drawn: The episodes that count, in a random order.
        history: (n, h) summaries of each row's past, which its state holds after the context.
        is_clocked: Whether the state tells the step.
        has_time_limit: Whether all the longest episodes are marked as ending at their last step.
        backend: Where the Gram matrices are summed.
    """

    rows: Log
    space: Discrete | Continuous
    timeline: Chronology
    horizon: int
    units: Units
    halves: np.ndarray
    drawn: np.ndarray
    history: np.ndarray
    is_clocked: bool
    has_time_limit: bool
    findings: tuple[Finding, ...]
    backend: Backend

    @classmethod
    def check(
        cls,
        X: TableLike,
        given: Given,
        course: Course,
        *,
        action_type: str,
        horizon: int | None,
        seed: int,
        device: str | None,
    ) -> EpisodeLog:
        """Checks a fit's arguments, puts the rows in time order, and deals the episodes in
        halves."""
        if is_dask(X):
            problem = " is a Dask table, and episodes need one in memory. Call .compute() on it."
            raise InputError(Argument("X"), problem)
        table, given = given.beside(X)
        rng = np.random.default_rng(seed)
        flags = None if np.isscalar(course.terminal) else course.terminal
        table.check_aligned(y=given.y, episode=course.episode, step=course.step, terminal=flags)
        time = Chronology.check(course.episode, course.step, course.terminal)
        are_doses = kind_of(given.action, action_type) == "continuous"
        space, action = Continuous.fit(given.action) if are_doses else Discrete.fit(given.action)
        if given.y is not None:
            columns.numbers(given.y, "y", "Give every step its reward, and 0 where it earned none.")
        if (y := columns.outcomes(given.y)[0]).shape[1] > 1:
            raise InputError(Argument("y"), f" must be one reward a row, not {y.shape[1]}.")
        _refuse_few(len(time.names), "episodes")

        # How the episodes end.
        horizon = time.horizon(horizon)
        has_time_limit = endings.has_time_limit(time)
        horizon = min(horizon, int(time.lengths.max())) if has_time_limit else horizon
        if course.terminal is None:
            endings.refuse_unmarked_stops(time, action, horizon)
        endings.refuse_dummy_last_rows(time, action, y[:, 0])

        # The rows. Their order in the table and the names of their labels decide nothing.
        drawn = _by_content(time, as_frame(table.raw), action, y[:, 0])
        drawn = drawn[rng.permutation(len(drawn))]
        order = time.order[time.places_of(drawn, len(time.order))]
        rows = Log.check(
            table, action, given, seed, density=are_doses, is_one_step=False, preferred=order
        )
        announce(time.findings, stacklevel=3)

        # The episodes, in two halves that keep each group whole.
        weights = time.per_episode(rows.weights, "sample_weight")
        groups = None if rows.groups is None else time.per_episode(rows.groups, "groups")
        drawn = drawn[weights[drawn] > 0]
        clusters = np.arange(len(weights)) if groups is None else groups
        counted = pd.unique(clusters[drawn])
        _refuse_few(len(counted), "independent episodes")
        leak = leaking_columns(rows, space, time, drawn)
        gaps = informative_gaps(rows, space, time, horizon=horizon, rng=rng)
        announce([*leak, *gaps], stacklevel=3)
        return cls(
            rows=rows,
            backend=Backend.of(X, device),
            space=space,
            timeline=time,
            horizon=horizon,
            units=Units.of_rows(
                len(weights),
                table=(rows.digest, "episodes"),
                weights=weights / weights[drawn].mean(),
                clusters=groups,
            ),
            halves=np.isin(clusters, counted[::2]).astype(np.int8),
            drawn=drawn,
            history=np.empty((table.n_rows, 0), np.float32),
            is_clocked=_tells_the_step(rows, time, drawn),
            has_time_limit=has_time_limit,
            findings=(*time.findings, *rows.findings, *leak, *gaps),
        )

    def with_history(self, summaries: np.ndarray) -> EpisodeLog:
        """The log with (n, h) `summaries` in its states. The first of them is the step."""
        return replace(self, history=summaries, is_clocked=True)

    @property
    def frame(self) -> pd.DataFrame:
        """The user's contexts."""
        return as_frame(self.rows.table.raw)

    def states(self, rows: np.ndarray) -> np.ndarray:
        """Some rows' encoded contexts, and then their histories."""
        x = self.rows.encoder(self.rows.table.take(rows), self.dtype)
        return np.hstack([x, self.history[rows].astype(x.dtype)]) if self.history.size else x

    @property
    def weights(self) -> np.ndarray:
        """Each episode's sample weight."""
        assert self.units.weights is not None
        return self.units.weights

    @cached_property
    def terminal(self) -> np.ndarray:
        """By place in the timeline: the rows after which nothing more is earned.

        A state that tells the step can tell when time is up. Any other would take a time limit for
        a chance of ending at every step, so there those rows count as cut off.
        """
        time = self.timeline
        is_at_limit = time.step == time.lengths.max() - 1
        if self.is_clocked:
            return time.terminal | (is_at_limit & (self.horizon <= time.lengths.max()))
        return time.terminal & ~(is_at_limit & self.has_time_limit)

    @property
    def hides_last_endings(self) -> bool:
        """Whether a row that counts as cut off may have ended its episode."""
        return self.has_time_limit and not self.is_clocked

    @cached_property
    def offset(self) -> float:
        """What is taken off each `reward`, and added to the return afterwards. Where no episode
        ends early that changes no answer, and a large common level then costs no precision."""
        time = self.timeline
        if np.any(self.terminal & (time.step < self.horizon - 1)):
            return 0.0
        return float(np.median(self.rows.y[:, 0]))

    @cached_property
    def reward(self) -> np.ndarray:
        """Each row's reward less the `offset`, in the table's order."""
        return self.rows.y[:, 0] - self.offset

    @cached_property
    def dtype(self) -> str:
        return "float32" if self.reward.std() > FAINT * abs(self.reward.mean()) else "float64"

    def bounds(self, discount: float) -> Bounds:
        """The range of a return, by the steps left: best = max(a final reward, any other + γ ·
        best)."""
        time = self.timeline
        reward = self.reward[time.order]
        counts = self.weights[time.episode] > 0
        last = reward[self.terminal & counts]
        passing = reward[~self.terminal & counts]
        ends = np.zeros((2, self.horizon + 1))
        for best, sign in zip(ends, (-1, 1), strict=True):
            once, each = (np.max(sign * part, initial=-np.inf) for part in (last, passing))
            for n_left in range(self.horizon):
                best[n_left + 1] = max(once, each + discount * best[n_left])
        return Bounds(0 - ends[0], ends[1])

    def scores(self, by_episode: np.ndarray) -> Scores:
        return Scores.of(by_episode, self.units)

    def returns(self, discount: float) -> np.ndarray | None:
        """Each episode's observed return, or None if any is cut off before the horizon."""
        time = self.timeline
        if np.any(~time.ended & (time.lengths < self.horizon)):
            return None
        counted = (time.step < self.horizon) * discount ** time.step.astype(float)
        return np.bincount(time.episode, counted * self.reward[time.order])


def kind_of(action: ColumnLike, action_type: str) -> str:
    """Either "discrete" or "continuous"."""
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


def _refuse_few(count: int, what: str) -> None:
    if count < MIN_EPISODES:
        problem = f" names {count} {what} that count; an estimate needs at least {MIN_EPISODES}."
        raise InputError(Argument("episode"), problem)


def _by_content(
    time: Chronology, frame: pd.DataFrame, action: np.ndarray, reward: np.ndarray
) -> np.ndarray:
    """The episodes in an order that follows from what they hold. A label stands in as the number
    of rows that have it, so that its name plays no part."""
    keys = np.zeros(len(reward), np.uint64)
    actions = [pd.Categorical(action)] if action.ndim == 1 else []
    for column in *(values for _, values in frame.items()), *actions:
        if column.dtype.kind == "f":
            keys += pd.util.hash_array(np.asarray(column, np.float32))
        else:
            codes = pd.factorize(column, use_na_sentinel=False)[0]
            keys += pd.util.hash_array(np.bincount(codes)[codes])
    centred = (reward - np.median(reward)) / (np.ptp(reward) or 1.0)
    keys = (keys + pd.util.hash_array(np.round(centred, 2) + 0.0))[time.order]
    keys = pd.util.hash_array(keys + time.step.astype(np.uint64))
    returns = np.add.reduceat(reward[time.order], time.starts)
    return np.lexsort([returns, np.add.reduceat(keys, time.starts)])


def _tells_the_step(rows: Log, time: Chronology, drawn: np.ndarray) -> bool:
    """Whether some column of the context is the step, up to its scale."""
    places = time.places_of(drawn, CLOCK_ROWS)
    x = rows.encoder(rows.table.take(time.order[places]))
    x = x - x.mean(axis=0)
    step = time.step[places] - time.step[places].mean()
    return bool(np.any(np.abs(step @ x) > CLOCK * np.linalg.norm(x, axis=0) * np.linalg.norm(step)))
