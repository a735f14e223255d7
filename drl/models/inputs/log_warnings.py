"""What is odd in a log, whichever model is fitted to it."""

from __future__ import annotations

import warnings

import numpy as np

from drl.trajectories import Array, Trajectories

ENDINGS_IGNORED = (
    "The episodes differ in length, and none is marked as terminal, so endings are ignored: each "
    "is taken as cut off, and an agent will not mind ending one. If episodes end, as by death or "
    "leaving, name the terminal column."
)
TIMED_ENDINGS = (
    "Every episode that reaches the last step is marked as terminal there, but the context does "
    "not show the step, so the model spreads those endings over all steps. If the episodes were "
    "only cut off, do not mark them. If they do end then, add the step to the context."
)
_AT_THE_LIMIT = 20  # episodes; so many do not all end at one step by chance
_FAR = 10  # ranges of the other rewards; heavy tails seldom leave such a gap
_FEW = 0.002  # the share of the rows that can count as strays


def warn_of(data: Trajectories, learns_endings: bool) -> None:
    """Warn of ignored endings, of constant rewards, and of rewards far outside the rest."""
    rewards, messages = data.rows.rewards, []
    if ignores_endings(data):
        messages.append(ENDINGS_IGNORED)
    if data.ends and not learns_endings:
        messages.append("This model ignores endings. DeconfoundingModel learns them.")
    elif ends_unseen(data):
        messages.append(TIMED_ENDINGS)
    if not np.ptp(rewards):
        worth = "only an episode's length tells actions apart" if data.ends else "no action can win"
        messages.append(f"Every reward is {rewards[0]:g}, so {worth}. Check the outcome column.")
    if (strays := _strays(rewards)).any():
        rest, worst = rewards[~strays], max(rewards[strays], key=abs)
        messages.append(
            f"{strays.sum()} of the rewards, such as {worst:g}, lie far outside the rest "
            f"({rest.min():.3g} to {rest.max():.3g}), and may decide every answer. Correct them "
            "if they are errors, or codes for a gap."
        )
    for message in messages:
        warnings.warn(message, stacklevel=3)


def ignores_endings(data: Trajectories) -> bool:
    """Whether some sequences stop early, and the log does not say why."""
    return data.terminal is None and bool(np.ptp(data.lengths))


def ends_unseen(data: Trajectories) -> bool:
    """Whether a limit on the length is marked as an ending, which no column foretells."""
    last, seen = data.position == data.lengths.max() - 1, data.rows.observations
    if last.all() or last.sum() < _AT_THE_LIMIT or not data.ended[last].all():
        return False
    if seen.ndim > 2:
        return True
    final, others = seen[last], seen[~data.ended]
    return not ((final.min(0) > others.max(0)) | (final.max(0) < others.min(0))).any()


def _strays(rewards: Array) -> Array:
    """The few rewards, if any, that a wide gap parts from all the others."""
    distances = np.abs(rewards - np.median(rewards))
    top = np.sort(distances)[-2 - int(_FEW * len(rewards)) :]
    parted = (top[1:] > 2 * _FAR * top[:-1]) & (top[:-1] > 0)
    return distances > (top[parted.argmax()] if parted.any() else np.inf)
