"""From the columns `episode`, `step` and `terminal` to rows in time order, checked."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real

import numpy as np
import pandas as pd

from cme.data import columns
from cme.data.business_days import DAY, LONGEST_STRIDE, closed_days_before
from cme.data.columns import ColumnLike
from cme.data.times import as_dates, as_times
from cme.errors import Argument, InputError, LoggedValue, Message
from cme.findings import Finding

MOST_DROPPED = 0.5  # of the rows: if gaps would cost more, the steps must lie on a grid
ON_GRID, JITTER = 0.8, 0.2  # so many gaps lie within so much of a whole number of strides
LONGEST_SHARE = 0.01  # the default horizon overlooks so many of the longest episodes
STILL_GOING = 0.05  # with less of the return left, the steps beyond the log hardly matter


@dataclass(frozen=True, eq=False)
class RowsAfterGaps:
    """The table's `rows` that follow a skipped step of their episode.

    `step` counts from the episode's start, with the skipped steps. `is_first` marks the rows that
    come directly after a gap, and `terminal` those that end their episode.
    """

    rows: np.ndarray
    step: np.ndarray
    is_first: np.ndarray
    terminal: np.ndarray


@dataclass(frozen=True, eq=False)
class Chronology:
    """The rows of a log of episodes, in time order.

    Attributes:
        order: The table's rows, by episode and step. An episode that skips a step is cut off there,
            and its later rows are left out, since what was done in the gap is not known.
        episode: For each row of `order`, its episode's place among the `names`.
        terminal: For each row of `order`, whether its episode ended there. An episode whose last
            row is not terminal was cut off: it went on, unseen.
        names: The episodes' sorted labels.
        is_broken: For each episode, whether it skips a step.
        after_gaps: The rows that are left out.
        findings: Of episodes that start late, or skip a step.
    """

    order: np.ndarray
    episode: np.ndarray
    terminal: np.ndarray
    names: np.ndarray
    is_broken: np.ndarray
    after_gaps: RowsAfterGaps
    findings: tuple[Finding, ...]

    @classmethod
    def check(cls, episode: ColumnLike, step: ColumnLike, terminal: ColumnLike) -> Chronology:
        """Checks and sorts the rows. `terminal` is a column, or one True or False for all
        episodes."""
        columns.require(episode=episode, step=step)
        codes, names = columns.labels(episode, "episode")
        times, shown = as_times(step, "step")
        order = np.lexsort((times, codes))
        codes, times = codes[order], times[order]
        inner = np.flatnonzero(codes[1:] == codes[:-1])  # the rows that their episode goes on from
        ended = np.zeros(len(order), bool)
        if isinstance(terminal, bool | np.bool_):
            ended[:] = terminal
            ended[inner] = False
        elif terminal is not None:
            advice = "Give true or 1 on a row that ends its episode, and false or 0 on the others."
            ended = columns.flags(terminal, "terminal", advice)[order]

        def at(row: int) -> str:
            return columns.label_text(shown.iloc[order[row]])

        def refuse(rows: np.ndarray, argument: str, problem: str) -> None:
            """If there are such `rows`. The `problem` may name the first's step and the next."""
            if len(rows):
                count, row = len(np.unique(codes[rows])), rows[0]
                raise InputError(
                    f"Episode {columns.label_text(names[codes[row]])!r} "
                    + (f"(one of {count:,} such) " if count > 1 else "")
                    + problem.format(at(row), at(row + 1)),
                    argument=argument,
                )

        gaps = times[inner + 1] - times[inner]
        refuse(
            inner[gaps == 0],
            "step",
            "repeats step {}. Keep one row a step or, if these are two episodes, name them apart.",
        )
        refuse(
            inner[ended[inner]],
            "terminal",
            "has rows after its terminal one at step {}. Drop them, or name them as a new episode.",
        )

        # Each episode is kept up to its first skipped step.
        strides = gaps / _stride(gaps, times)
        if np.any(np.abs(strides - 1) > JITTER) and (dates := as_dates(shown)) is not None:
            strides = _business_strides(strides, dates.iloc[order], inner)
        skips = inner[strides > 1.5]
        starts = np.flatnonzero(np.diff(codes, prepend=-1))
        n_skipped = np.bincount(skips + 1, minlength=len(order)).cumsum()
        kept = n_skipped == n_skipped[starts][codes]
        are_missed_visits = kept.sum() > len(names) and _is_grid(strides)
        if np.mean(~kept) > MOST_DROPPED and not are_missed_visits:
            advice = "If no row is missing, number each episode's steps 0, 1, 2 and so on."
            refuse(skips, "step", "skips from step {} to step {}. " + advice)
        is_broken = np.bincount(codes[skips], minlength=len(names)) > 0
        advance = np.ones(len(order), int)
        advance[skips + 1] = np.round(strides[strides > 1.5])
        elapsed = advance.cumsum() - advance.cumsum()[starts][codes]
        after_gaps = RowsAfterGaps(
            order[~kept], step=elapsed[~kept], is_first=advance[~kept] > 1, terminal=ended[~kept]
        )
        return cls(
            order=order[kept],
            episode=codes[kept],
            terminal=ended[kept],
            names=names,
            is_broken=is_broken,
            after_gaps=after_gaps,
            findings=(*_late_starts(times[starts], names), *_missed_steps(is_broken, kept)),
        )

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each episode's number of rows."""
        return np.bincount(self.episode)

    @cached_property
    def starts(self) -> np.ndarray:
        """The place in `order` of each episode's first row."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def step(self) -> np.ndarray:
        """Each row's place in its episode, from 0."""
        return np.arange(len(self.order)) - self.starts[self.episode]

    @property
    def last_places(self) -> np.ndarray:
        """The place in `order` of each episode's last row."""
        return self.starts + self.lengths - 1

    @property
    def ended(self) -> np.ndarray:
        """For each episode, whether its last row is terminal."""
        return self.terminal[self.last_places]

    def per_episode(self, values: np.ndarray, argument: str) -> np.ndarray:
        """The one value that each episode has in a column of the table."""
        return columns.one_for_each(
            values[self.order], self.episode, self.names, argument=argument, owner="episode"
        )

    def places_of(self, episodes: np.ndarray, most: int) -> np.ndarray:
        """The places of the rows of these episodes, in turn, up to `most` of them."""
        lengths = self.lengths[episodes]
        shifts = np.repeat(self.starts[episodes] - np.cumsum(lengths) + lengths, lengths)[:most]
        return shifts + np.arange(len(shifts))

    def horizon(self, asked: int | None) -> int:
        """The steps to count. By default, as many as all but the longest few episodes have."""
        if asked is None:
            asked = int(np.sort(self.lengths)[-2 - int(LONGEST_SHARE * len(self.lengths))])
        if asked > 1 and self.lengths.max() == 1 and not self.terminal.all():
            raise InputError(
                "Every episode has one row, so the log never shows what follows a step. Check ",
                Argument("episode"),
                ", or set the horizon to 1.",
            )
        return asked

    def horizon_findings(
        self, horizon: int, discount: float, shares: np.ndarray | None = None
    ) -> list[Finding]:
        """A finding, if many episodes are still going where the log stops and the horizon does not.

        `shares` are those still going at each step; by default the log's own, by Kaplan–Meier.
        """
        if shares is None:
            hazards = np.bincount(self.step, self.terminal) / np.bincount(self.step)
            shares = np.cumprod(np.append(1, 1 - hazards))
        longest = self.horizon(None)
        going = min(shares[longest], 1) if longest < min(horizon, len(shares)) else 0
        if going * discount**longest < STILL_GOING:
            return []
        problem = Message(
            f"The horizon of {horizon:,} steps is longer than the logged episodes support: "
            f"{going:.0%} are still going after {longest:,} steps, and the log shows almost "
            "nothing later. The rest is extrapolated. Set ",
            Argument("horizon"),
            f" to {longest} or less.",
        )
        return [Finding("horizon_beyond_log", problem)]


def check_horizon(horizon: object, discount: object) -> None:
    """The horizon is None or a whole number of steps, and the discount lies in [0, 1]."""
    whole = isinstance(horizon, Integral) and not isinstance(horizon, bool)
    if horizon is not None and not (whole and horizon >= 1):  # type: ignore[operator]
        problem = f" must be a whole number of steps, 1 or more, not {horizon!r}."
        raise InputError(Argument("horizon"), problem)
    if not (isinstance(discount, Real) and 0 <= float(discount) <= 1):
        raise InputError(Argument("discount"), f" must lie between 0 and 1, not {discount!r}.")


def _stride(gaps: np.ndarray, times: np.ndarray) -> float:
    """The usual distance between two steps. A median, so that months may differ in length."""
    counted = not len(gaps) or (gaps.min() == 1 and np.all(times == np.round(times)))
    return 1.0 if counted else float(np.median(gaps))


def _business_strides(strides: np.ndarray, dates: pd.Series, inner: np.ndarray) -> np.ndarray:
    """The `strides` that follow the `inner` rows, with weekends and holidays taking no time."""
    gaps = dates.diff().iloc[inner + 1]
    closed_days = np.diff(closed_days_before(dates))[inner]
    if gaps.median() > LONGEST_STRIDE or not closed_days.any():
        return strides
    open_days = (gaps / DAY).to_numpy() - closed_days
    return open_days / np.median(open_days)


def _is_grid(strides: np.ndarray) -> bool:
    """Whether the gaps between steps, in strides, are those of a schedule with missed visits: most
    are one stride, and nearly all are whole."""
    is_whole = np.abs(strides - np.round(strides)) < JITTER
    return bool(np.mean(strides < 1.5) > 0.5 and is_whole.mean() >= ON_GRID)


def _late_starts(times: np.ndarray, names: np.ndarray) -> list[Finding]:
    """Where most episodes start at one step, those that start later have lost their first rows."""
    late = times > times.min()
    if not 0 < late.mean() < 0.5:
        return []
    problem = Message(
        "Episode ",
        LoggedValue(repr(columns.label_text(names[late.argmax()]))),
        f" starts at a later step than most ({late.sum():,} do). Its first row is taken as its "
        "start.",
    )
    return [Finding("late_start", problem, unreliable=False)]


def _missed_steps(is_broken: np.ndarray, kept: np.ndarray) -> list[Finding]:
    """Counts the episodes that skip a step, and the rows that are not `kept`."""
    if not (count := int(is_broken.sum())):
        return []
    problem = (
        f"{count:,} episode{'s skip' if count > 1 else ' skips'} a step. Each counts as cut off at "
        f"its first gap, so {np.sum(~kept):,} later rows are left out. To use them, add a row for "
        "each missed step, with the action that was in force and the last known context."
    )
    return [Finding("missed_steps", problem, unreliable=False)]
