"""Warnings of what is odd in a log, whichever model is fitted to it."""

from __future__ import annotations

import warnings

import numpy as np

from drl.trajectories import Array, Trajectories

UNMARKED_ENDINGS = (
    "The episodes differ in length, and none is marked as terminal, so endings are ignored: each "
    "is taken as cut off, and an agent will not mind ending one. If episodes end, as by death or "
    "leaving, name the terminal column."
)
HIDDEN_TIME_LIMIT = (
    "Every episode that reaches the last step is marked as terminal there, but the context does "
    "not show the step, so the model spreads those endings over all steps. If the episodes were "
    "only cut off, do not mark them. If they do end then, add the step to the context."
)
_EPISODES_AT_LIMIT = 20  # so many do not all end at one step by chance
_OUTLIER_RATIO = 20  # of distances from the median; heavy tails seldom leave such a gap
_OUTLIER_SHARE = 0.002  # of the rows: the most that can count as outliers


def warn_of_oddities(data: Trajectories, *, learns_endings: bool) -> None:
    """Warn of endings that the model cannot use, of constant rewards, and of outlying rewards."""
    rewards = data.rows.rewards
    messages = []
    if has_unmarked_endings(data):
        messages.append(UNMARKED_ENDINGS)
    if data.ends and not learns_endings:
        messages.append("This model ignores endings. DeconfoundingModel learns them.")
    elif has_hidden_time_limit(data):
        messages.append(HIDDEN_TIME_LIMIT)
    if not np.ptp(rewards):
        worth = "only an episode's length tells actions apart" if data.ends else "no action can win"
        messages.append(f"Every reward is {rewards[0]:g}, so {worth}. Check the outcome column.")
    outliers = _outliers(rewards)
    if outliers.any():
        rest, worst = rewards[~outliers], max(rewards[outliers], key=abs)
        messages.append(
            f"{outliers.sum()} of the rewards, such as {worst:g}, lie far outside the rest "
            f"({rest.min():.3g} to {rest.max():.3g}), and may decide every answer. Correct them "
            "if they are errors, or codes for a gap."
        )
    for message in messages:
        warnings.warn(message, stacklevel=3)


def has_unmarked_endings(data: Trajectories) -> bool:
    """Whether the sequences differ in length, and the log does not say which ones ended."""
    return data.terminal is None and bool(np.ptp(data.lengths))


def has_hidden_time_limit(data: Trajectories) -> bool:
    """Whether every episode that reaches the log's last step is marked as ending there, though no
    column of the context tells that step from those that go on."""
    at_limit = data.position == data.lengths.max() - 1
    if at_limit.all() or at_limit.sum() < _EPISODES_AT_LIMIT or not data.ended[at_limit].all():
        return False
    observations = data.rows.observations
    if observations.ndim > 2:
        return True
    final, going_on = observations[at_limit], observations[~data.ended]
    separates = (final.min(0) > going_on.max(0)) | (final.max(0) < going_on.min(0))
    return not separates.any()


def _outliers(rewards: Array) -> Array:
    """(rows,): whether each reward is one of a few that lie `_OUTLIER_RATIO` times as far from the
    median as any of the others."""
    distances = np.abs(rewards - np.median(rewards))
    largest = np.sort(distances)[-2 - int(_OUTLIER_SHARE * len(rewards)) :]
    before_gap = (largest[1:] > _OUTLIER_RATIO * largest[:-1]) & (largest[:-1] > 0)
    threshold = largest[before_gap.argmax()] if before_gap.any() else np.inf
    return distances > threshold
