"""Columns of the state that were recorded after the action: its reward, or the episode's fate."""

from __future__ import annotations

import numpy as np
from scipy.special import chdtri

from cme.actions import Continuous, Discrete
from cme.data.leaks import ADVICE, EXACT, copies
from cme.data.log import Log
from cme.data.timeline import Chronology
from cme.findings import Finding

TESTED_ROWS = 10_000  # an effect that so many do not show is faint beside the reward's noise
LEVEL = 0.01  # of the tests, which only a column that is the reward ever meets
UNSCREENED = 0.25  # of the past's tie to the action: what a logger's curvature may leave of it


def leaking_columns(
    rows: Log, space: Discrete | Continuous, time: Chronology, drawn: np.ndarray
) -> list[Finding]:
    """A finding, if a column gives away a reward, a return or an ending in the `drawn` episodes."""
    places = time.places_of(drawn, TESTED_ROWS)
    read = time.order[places]
    x = rows.encoder(rows.table.take(read))
    is_first = time.step[places] == 0

    returns = np.add.reduceat(rows.y[time.order, 0], time.starts)
    for fate, by_episode in ("its return", returns), ("whether it will end", 1.0 * time.ended):
        is_fate = copies(x[is_first], by_episode[time.episode[places[is_first]]])
        if is_fate.any():
            problem = (
                f"Column {rows.encoder.owners[is_fate.argmax()]!r} of the context tells from an "
                f"episode's first row {fate}, which would hide any effect. {ADVICE}: leave it out."
            )
            return [Finding("outcome_in_context", problem)]

    is_reward = _leaked_rewards(
        x,
        reward=rows.y[read, 0],
        actions=space.indicators(rows.action[read]),
        now=np.flatnonzero(~is_first),
    )
    if is_reward.any():
        problem = (
            f"Column {rows.encoder.owners[is_reward.argmax()]!r} of the context holds its own "
            "row's reward, which would hide what each action earns. If it was recorded after the "
            "action, leave it out. If it was known before, take its next value as the row's reward."
        )
        return [Finding("outcome_in_context", problem)]
    return []


def _leaked_rewards(
    x: np.ndarray, *, reward: np.ndarray, actions: np.ndarray, now: np.ndarray
) -> np.ndarray:
    """(d,): the columns that hold their row's reward, or its running total, and follow the action.

    The n rows are in time order, and `now` numbers those that have a previous one.

    Such a column leaves the action no effect on its row's reward. That is right for a state that
    pays its own level, as a blood pressure does, so the column passes in two cases:

    - It does not go with its row's action, given the other columns.
    - It does, as the logger's response to a state would. Then the previous reward predicts the
      action through it, and no longer does once it is known. If the action made the reward,
      knowing the reward would add to that tie instead.
    """
    before = now - 1
    holds_reward = copies(x[now], reward[now]) | copies(x[now] - x[before], reward[now])
    if not holds_reward.any():
        return holds_reward
    is_other = ~holds_reward & ~copies(x[now], reward[before])
    known = np.column_stack([np.ones(len(now)), x[now][:, is_other], actions[before]])
    column = x[:, holds_reward.argmax()]

    own_tie, degrees = _tie(column[now], actions[now], given=known)
    past_tie, _ = _tie(column[before], actions[now], given=known)
    left_tie, _ = _tie(column[before], actions[now], given=np.column_stack([known, column[now]]))
    new_tie, _ = _tie(column[now], actions[now], given=np.column_stack([known, column[before]]))
    by_chance = chdtri(max(degrees, 1), LEVEL)
    goes_with_action = max(own_tie, new_tie) > by_chance
    screens_off_past = past_tie > max(by_chance, left_tie / UNSCREENED)
    return holds_reward & (goes_with_action and not screens_off_past)


def _tie(column: np.ndarray, actions: np.ndarray, *, given: np.ndarray) -> tuple[float, int]:
    """n R² of an (n,) column on the (n, k) actions, both less their lines in the `given` columns,
    and its degrees of freedom. With no tie it is χ²."""
    both = np.column_stack([column, actions])
    left = both - given @ np.linalg.lstsq(given, both)[0]
    slopes, _, degrees, _ = np.linalg.lstsq(left[:, 1:], left[:, 0], rcond=EXACT)
    variance = left[:, 0].var() + EXACT * column.var()
    return float(np.sum((left[:, 1:] @ slopes) ** 2) / (variance or 1.0)), int(degrees)
