"""Context columns that hold the outcome or the action, and so were not known before them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cme.data.columns import Label
from cme.errors import InputError

NEAR_COPY, COPY = 0.999, 1 - 1e-9  # correlations that no honest predictor reaches
RANKED_ROWS = 1_000  # enough to see that two columns rise together without exception
ATOM = 0.2  # an outcome with this share of rows at one value is an event: at it, or not
EXPECTED, STRAYS = 25, 0.01  # exceptions that a rule must lack, and the share of them it may have
TELLING = 0.1  # of the events, or of the rest: less is one loyal customer, and hides little
ADVICE = "The context must hold only what was known before the action"


class Leak(NamedTuple):
    """A finding. If `certain`, no estimate from the log is reliable."""

    message: str
    certain: bool


def _likeness(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The size of each column's correlation with y."""
    x, y = x - x.mean(axis=0), y - y.mean()
    norms = np.linalg.norm(x, axis=0) * np.linalg.norm(y)
    return np.abs(y @ x) / np.where(norms > 0, norms, np.inf)


def outcome_in_context(x: np.ndarray, y: np.ndarray, owners: list[Label]) -> list[Leak]:
    """Refuses a copy of the outcome, and finds a near copy or a sibling."""
    likeness = _likeness(x, y)
    if likeness.max() >= NEAR_COPY:
        column = f"Column {(name := owners[likeness.argmax()])!r} of the context"
        if likeness.max() > COPY:
            problem = f"{column} is the outcome itself. {ADVICE}: leave it out."
            raise InputError(problem, argument="X", column=name)
        problem = f"{column} is almost the outcome itself, which would hide any effect. {ADVICE}."
        return [Leak(problem, False)]
    values, counts = np.unique(y, return_counts=True)
    has_atom = counts.max() >= ATOM * len(y)
    atom = values[0] if counts[0] >= ATOM * len(y) else values[counts.argmax()]
    certain, possible = _siblings(x, y != atom) if has_atom else (_rescaled(x, y),) * 2
    if not possible.any():
        return []
    name = owners[(certain if certain.any() else possible).argmax()]
    how = "" if certain.any() else " in part"
    problem = (
        f"Column {name!r} of the context gives the outcome away{how}, as if it was recorded with "
        f"it. That would hide an effect. {ADVICE}: leave the column out unless it was."
    )
    return [Leak(problem, bool(certain.any()))]


def _rescaled(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The columns that are the outcome on another scale, such as its logarithm."""
    rows = np.argsort(y)[:: 1 + len(y) // RANKED_ROWS]
    steps = np.sign(np.diff(x[rows], axis=0))[np.diff(y[rows]) > 0]
    return (np.abs(steps.sum(axis=0)) == len(steps)) & (len(steps) >= EXPECTED)


def _siblings(x: np.ndarray, event: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns that part the rows so that one side always has the event; and those for which
    one side always or never has it. An honest column can rule an event out, but seldom in."""
    hits, rate = event.sum(), event.mean()
    if min(hits, len(x) - hits) < EXPECTED:
        return (np.zeros(x.shape[1], dtype=bool),) * 2
    inside, outside = x[event], x[~event]
    always = (inside.min(axis=0) > outside.max(axis=0)) | (inside.max(axis=0) < outside.min(axis=0))
    never = np.zeros_like(always)
    for usual in (x.min(axis=0), np.median(x[:: 1 + len(x) // RANKED_ROWS], axis=0)):
        events, others = np.sum(inside == usual, axis=0), np.sum(outside == usual, axis=0)
        for yes, no in ((events, others), (hits - events, len(outside) - others)):
            always |= _lacks(no, (yes + no) * (1 - rate)) & (yes >= TELLING * hits)
            never |= _lacks(yes, (yes + no) * rate) & (no >= TELLING * len(outside))
    return always, always | never


def _lacks(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return (expected >= EXPECTED) & (found <= STRAYS * expected)


def action_in_context(x: np.ndarray, action: np.ndarray, owners: list[Label]) -> list[Leak]:
    """Finds columns that spell out the encoded action: under other names, or as indicators."""
    if action.ndim > 1:
        copies = np.any([_likeness(x, part) > COPY for part in action.T], axis=0)
    else:
        _, first, codes = np.unique(action, return_index=True, return_inverse=True)
        copies = np.all(x == x[first][codes], axis=0) & (np.ptp(x, axis=0) > 0)
        copies &= len(np.unique(x[first][:, copies], axis=0)) == len(first)
    if not copies.any():
        return []
    problem = (
        f"Column {owners[copies.argmax()]!r} of the context is the action itself, or fixes it, so "
        f"the log cannot show what another action would do. {ADVICE}: leave it out."
    )
    return [Leak(problem, True)]
