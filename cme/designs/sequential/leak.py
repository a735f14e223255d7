"""Columns of the state that were recorded after the action: its reward, the next state, or
the episode's fate."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd
from scipy.special import chdtri

from cme.actions import Continuous, Discrete
from cme.data.columns import Label
from cme.data.leaks import (
    ADVICE,
    EXACT,
    FEWEST_UNUSUAL,
    NEAR_COPY,
    RANKED_ROWS,
    copies,
    correlations,
)
from cme.data.log import Log
from cme.data.timeline import Chronology
from cme.findings import Finding

TESTED_ROWS = 10_000  # an effect that so many do not show is faint beside the reward's noise
LEVEL = 0.01  # of the tests, which only a column that copies another ever meets
UNSCREENED = 0.25  # of the past's tie to the action: what a logger's curvature may leave of it
CLOSER = 0.01  # a copy of the next row's value leaves this share of the distance to its own row's
ROUNDING = 1e-12  # in such a distance
MOST_PAIRS = 20  # of columns, that are tested
NAMED_NEXT = re.compile(r"(?i:(^|[\W_])next)|[a-z]Next")


def leaking_columns(
    rows: Log, space: Discrete | Continuous, time: Chronology, drawn: np.ndarray
) -> list[Finding]:
    """A finding, if a column of the `drawn` episodes gives away what followed its row's action."""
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

    actions, now = space.indicators(rows.action[read]), np.flatnonzero(~is_first)
    is_reward = _leaked_rewards(x, reward=rows.y[read, 0], actions=actions, now=now)
    if is_reward.any():
        problem = (
            f"Column {rows.encoder.owners[is_reward.argmax()]!r} of the context holds its own "
            "row's reward, which would hide what each action earns. If it was recorded after the "
            "action, leave it out. If it was known before, take its next value as the row's reward."
        )
        return [Finding("outcome_in_context", problem)]

    if names := _next_state(x, rows.encoder.owners, actions=actions, now=now):
        problem = (
            f"Column {names[0]!r} of the context holds the next row's {names[1]!r}, which would "
            "hide what each action leads to. If it was recorded after the action, leave it out. "
            "If it was known before, give the difference between the two columns in its place."
        )
        return [Finding("outcome_in_context", problem)]
    return []


def _next_state(
    x: np.ndarray, owners: list[Label], *, actions: np.ndarray, now: np.ndarray
) -> tuple[Label, Label] | None:
    """The names of a column that holds the state after its row's action, and of that state's own.

    The rows and `now` are as in `_leaked_rewards`. A present value beside its lag also recurs in
    the next row. So, unless it is named as the next, such a column passes in three cases:

    - It does not go with its row's action, given what the row surely knew.
    - It goes more with the previous action, which would have moved a present value.
    - The action goes with it alone, and not also with the earlier value. If the action made it,
      the action would go with the change between the two.
    """
    if not (pairs := _recurring_next(x, owners, now=now[:RANKED_ROWS])):
        return None
    for later, earlier in pairs.items():
        if NAMED_NEXT.search(str(owners[later])):
            return owners[later], owners[earlier]

    x, action, previous = x[now], actions[now], actions[now - 1]
    is_known = ~pd.Index(owners).isin([owners[later] for later in pairs])
    known = np.column_stack([np.ones(len(now)), x[:, is_known]])
    for later, earlier in list(pairs.items())[:MOST_PAIRS]:
        own_tie, degrees = _tie(x[:, later], action, given=np.column_stack([known, previous]))
        by_chance = chdtri(max(degrees, 1), LEVEL / len(pairs))
        if own_tie < by_chance:
            continue
        moved, _ = _tie(x[:, later], previous, given=np.column_stack([known, action]))
        if moved > own_tie:
            continue
        is_other = ~pd.Index(owners).isin([owners[later], owners[earlier]])
        others = np.column_stack([np.ones(len(now)), x[:, is_other], previous])
        past_tie, _ = _tie(x[:, earlier], action, given=others)
        left_tie, _ = _tie(x[:, earlier], action, given=np.column_stack([others, x[:, later]]))
        if left_tie > max(by_chance, UNSCREENED * past_tie):
            return owners[later], owners[earlier]
    return None


def _recurring_next(x: np.ndarray, owners: list[Label], *, now: np.ndarray) -> dict[int, int]:
    """For each column of x whose value another column has in the next row, that other's place.

    Those that also repeat the previous row are left out, since they were known before the action.
    """
    if len(now) < FEWEST_UNUSUAL:
        return {}
    before, after = x[now - 1], x[now]
    to_next = 1 - correlations(before, after)
    later, earlier = np.nonzero(to_next < 1 - NEAR_COPY)
    pairs = {}
    for j, k in zip(later.tolist(), earlier.tolist(), strict=True):
        if owners[j] == owners[k]:
            continue
        to_own = 1 - correlations(before[:, [j]], before[:, k])[0]
        varies = np.count_nonzero(before[:, j] != np.median(before[:, j])) >= FEWEST_UNUSUAL
        if varies and max(to_next[j, k], ROUNDING) < CLOSER * to_own:
            pairs[j] = k
    lags = {owners[k] for k in pairs.values()}
    return {j: k for j, k in pairs.items() if owners[j] not in lags}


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
