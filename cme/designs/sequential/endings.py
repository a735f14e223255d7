"""How a log's episodes stop: by ending, by being cut off, at a time limit, or with a dummy row."""

from __future__ import annotations

import numpy as np
from scipy.special import chdtrc

from cme.data.timeline import Chronology
from cme.errors import Advice, Argument, InputError

LOST_SHARE = 0.05  # of the steps within the horizon: more move any return by a plain amount
LEAST_LOST = 0.005  # fewer cannot matter, even if an action causes the stops
CHANCE = 1e-4  # the p-value below which a pattern in a log is taken to be real
DUMMY_SHARE = 0.95  # of the last rows


def refuse_unmarked_stops(time: Chronology, action: np.ndarray, horizon: int) -> None:
    """Refuses a log without `terminal` in which episodes stop early, often or by action.

    An episode that ended earns nothing more, and one that was censored earns what its like do, so
    the two readings give different returns.
    """
    counted = min(horizon, int(time.lengths.max()))
    stops_early = (time.lengths < counted) & ~time.is_broken
    lost = np.sum(counted - time.lengths[stops_early]) / (counted * len(time.lengths))
    if lost < LEAST_LOST:
        return
    is_stop = np.zeros(len(time.order), bool)
    is_stop[time.last_places[stops_early]] = True
    could_stop = time.step < counted - 1
    if lost > LOST_SHARE or _goes_with(action[time.order][could_stop], is_stop[could_stop]):
        raise InputError(
            f"{stops_early.mean():.0%} of the episodes stop before step {counted:,}, and the "
            "answer depends on why. One that ended, as by a death or a cancellation, earns nothing "
            "more; one that was cut off went on unseen. Mark the rows that end an episode with ",
            Argument("terminal"),
            ", or ",
            Advice.SAY_HOW_STOPPED,
            ".",
        )


def _goes_with(action: np.ndarray, is_stop: np.ndarray) -> bool:
    """Whether stopping depends on the action, by Pearson's test.

    Doses are split at their median.
    """
    codes = action if action.ndim == 1 else 1 * (action[:, 0] > np.median(action[:, 0]))
    expected = np.bincount(codes) * is_stop.mean()
    chi2 = np.sum((np.bincount(codes, is_stop) - expected) ** 2 / np.maximum(expected, 1))
    return bool(chdtrc(max(np.count_nonzero(expected) - 1, 1), chi2) < CHANCE)


def has_time_limit(time: Chronology) -> bool:
    """Whether the longest episodes all end at their last step, beyond the earlier steps' rate."""
    is_longest = time.lengths == (longest := time.lengths.max())
    if longest == 1 or not time.ended[is_longest].all():
        return False
    earlier = time.terminal[time.step < longest - 1]
    return bool(((earlier.sum() + 1) / (len(earlier) + 1)) ** is_longest.sum() < CHANCE)


def refuse_dummy_last_rows(time: Chronology, action: np.ndarray, reward: np.ndarray) -> None:
    """Refuses a log whose last rows hold a filler, such as action 0 and reward 0.

    Such a row only shows the final state. It would teach that this action earns that reward, and
    that it ends the episode.
    """
    action = action[time.order].reshape(len(time.order), -1)
    reward = reward[time.order]
    is_inner = np.ones(len(reward), bool)
    is_inner[time.last_places] = False
    for episodes in time.ended, ~time.ended:
        if not len(last := time.last_places[episodes & (time.lengths > 1)]):
            continue
        usual = np.median(action[last], axis=0)
        filler = np.median(reward[last])
        has_action = np.all(action == usual, axis=1)
        is_filler = has_action & (reward == filler)
        # An action that is taken nowhere else, such as a discharge, may well end every episode.
        is_ordinary = action.dtype.kind == "f" or np.sum(has_action & is_inner) > len(last) / 2
        rate = has_action[is_inner].mean()
        if is_filler[last].mean() >= DUMMY_SHARE and is_ordinary and rate ** len(last) < CHANCE:
            raise InputError(
                f"The last rows of {is_filler[last].sum():,} episodes all have one action and a "
                f"reward of {filler:g}, unlike the other rows. They look like fillers that only "
                "show the final state, and would count against that action. Drop each episode's "
                "last row, and move any ",
                Argument("terminal"),
                " mark to the row before it.",
                argument="action",
            )
