"""The learner's split of the log, into the rows that choose a rule and those that judge it."""

from __future__ import annotations

from numbers import Real

import numpy as np
import pandas as pd

from cme.data.log import MIN_GROUPS, Log
from cme.errors import Argument, InputError

MIN_ROWS = 20  # on each side of the split; with fewer, its folds cannot be filled
SLOTS = 100  # they are dealt in turn, so the held-out ones are spread evenly among them
GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples, modulo 1, shuffle the slots evenly


def held_out(log: Log, share: float) -> np.ndarray:
    """Which rows are kept to measure the gain: the latest, if the log has a clock; and whole
    groups, where there are groups."""
    if not (isinstance(share, Real) and 0.05 <= share <= 0.95):
        problem = f" must be a share between 0.05 and 0.95, not {share!r}."
        raise InputError(Argument("holdout"), problem)
    slots = log.folds(SLOTS).astype(float)
    held = np.floor((slots + 1) * share) > np.floor(slots * share)
    if log.periods is not None:
        held = _latest(log, log.periods.times, slots=slots, share=share)
    sides = slots[~held], slots[held]
    if any(len(side) < MIN_ROWS or len(np.unique(side)) < MIN_GROUPS for side in sides):
        raise InputError(
            f"Training and holdout need {MIN_ROWS} rows and {MIN_GROUPS} groups each, but would "
            f"get {len(sides[0])} and {len(sides[1])} rows. Log more, or change ",
            Argument("holdout"),
            ".",
        )
    return held


def _latest(log: Log, times: np.ndarray, *, slots: np.ndarray, share: float) -> np.ndarray:
    """The latest `share` of the rows. Rows of one time are put in order at random, by their slots.

    A group is dated by one of its rows, drawn at random. So a regular customer is as likely to be
    held out as an occasional one, whose mean time would more often be among the latest.
    """
    ranks = np.unique_inverse(times).inverse_indices
    if log.unnamed_groups is not None:
        drawn = pd.Series(log.uniforms).groupby(log.unnamed_groups).transform("idxmin")
        ranks = ranks[drawn.to_numpy()]
    order = ranks + slots * GOLDEN_RATIO % 1
    return order > np.quantile(order, 1 - share, method="lower")
