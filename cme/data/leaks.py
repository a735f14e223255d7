"""Context columns that hold the outcome or the action, and so were not known before them."""

from __future__ import annotations

import numpy as np
import pandas as pd

from cme.data.columns import Label
from cme.errors import InputError
from cme.findings import Finding

NEAR_COPY, COPY = 0.999, 1 - 1e-9  # correlations that no honest predictor reaches
RANKED_ROWS = 1_000  # enough to see that two columns rise together without exception
ATOM = 0.2  # an outcome with this share of rows at one value is an event: at it, or not
EXPECTED = 25  # exceptions that chance must predict, for their absence to show a rule
STRAYS = 0.05  # of those expected exceptions, which a rule may still have
TELLING = 0.1  # of the events, or of the rest: less is one loyal customer, and hides little
TWIN_CORRELATION = 0.9  # with the event: a baseline of the same thing may just attain it
EXACT = 1e-6  # of the outcome's variance: a smaller residual is rounding
SUM_COLUMNS = 200  # in a wider context, the outcome is not tested for being their sum
ADVICE = "The context must hold only what was known before the action"


def _correlations(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The size of each column's correlation with y."""
    x = x - x.mean(axis=0)
    y = y - y.mean()
    norms = np.linalg.norm(x, axis=0) * np.linalg.norm(y)
    return np.abs(y @ x) / np.where(norms > 0, norms, np.inf)


def outcome_in_context(x: np.ndarray, y: np.ndarray, owners: list[Label]) -> list[Finding]:
    """Refuses a column of x that is the outcome, and finds one that gives it away.

    `owners` names the user's column behind each column of x.
    """
    correlations = _correlations(x, y)
    if correlations.max() >= NEAR_COPY:
        column = f"Column {(name := owners[correlations.argmax()])!r} of the context"
        if correlations.max() > COPY:
            problem = f"{column} is the outcome itself. {ADVICE}: leave it out."
            raise InputError(problem, argument="X", column=name)
        problem = f"{column} is almost the outcome itself, which would hide any effect. {ADVICE}."
        return [Finding("outcome_in_context", problem, unreliable=False)]
    values, counts = np.unique(y, return_counts=True)
    if counts.max() >= ATOM * len(y):
        atom = values[0] if counts[0] >= ATOM * len(y) else values[counts.argmax()]
        certain, possible = _event_leaks(x, y != atom, owners)
    elif parts := _summands(x, y, owners):
        problem = f"The outcome can be computed from {', '.join(map(repr, parts))} of the context"
        return [Finding("outcome_in_context", f"{problem}, which hides any effect. {ADVICE}.")]
    else:
        certain = possible = _rescaled(x, y)
    if not possible.any():
        return []
    name = owners[(certain if certain.any() else possible).argmax()]
    how = "" if certain.any() else " in part"
    problem = (
        f"Column {name!r} of the context gives the outcome away{how}, as if it was recorded with "
        f"it. That would hide an effect. {ADVICE}. If this column was not, leave it out; if it "
        "was, leave out the rows whose outcome it had already settled."
    )
    return [Finding("outcome_in_context", problem, unreliable=bool(certain.any()))]


def _summands(x: np.ndarray, y: np.ndarray, owners: list[Label]) -> list[Label]:
    """The columns of which the outcome is a weighted sum, as a change is of before and after."""
    x, y = (a[:: 1 + len(y) // RANKED_ROWS] for a in (x, y))
    if x.shape[1] > min(SUM_COLUMNS, len(y) / 2):
        return []
    x = x - x.mean(axis=0)
    y = y - y.mean()
    beta = np.linalg.lstsq(x, y)[0]
    if np.var(y - x @ beta) >= EXACT * y.var():
        return []
    used = np.flatnonzero(beta**2 * x.var(axis=0) > EXACT * y.var())
    return list(dict.fromkeys(owners[j] for j in used))


def _rescaled(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The columns that are the outcome on another scale, such as its logarithm."""
    rows = np.argsort(y)[:: 1 + len(y) // RANKED_ROWS]
    steps = np.sign(np.diff(x[rows], axis=0))[np.diff(y[rows]) > 0]
    return (np.abs(steps.sum(axis=0)) == len(steps)) & (len(steps) >= EXPECTED)


def _event_leaks(
    x: np.ndarray, event: np.ndarray, owners: list[Label]
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the columns that surely give an event away, and of those that may.

    An honest column can rule an event out, and an honest flag can rule it in: those who were
    members stay members. An amount or a category that occurs only with the event was recorded with
    it.
    """
    hits = event.sum()
    rate = event.mean()
    if min(hits, len(x) - hits) < EXPECTED or not owners:
        return (np.zeros(x.shape[1], dtype=bool),) * 2
    inside = x[event]
    outside = x[~event]
    low = x.min(axis=0)
    apart = (inside.min(axis=0) > outside.max(axis=0)) | (inside.max(axis=0) < outside.min(axis=0))
    ruled_in, ruled_out = np.zeros((2, x.shape[1]), dtype=bool)
    for usual in (low, np.median(x[:: 1 + len(x) // RANKED_ROWS], axis=0)):
        events = np.sum(inside == usual, axis=0)
        others = np.sum(outside == usual, axis=0)
        share = (events + others) / len(x)
        std = np.sqrt(rate * (1 - rate) * share * (1 - share))
        ruled_in |= (
            np.abs(events / len(x) - rate * share) > TWIN_CORRELATION * std + np.finfo(float).eps
        )
        for yes, no in ((events, others), (hits - events, len(outside) - others)):
            ruled_in |= _lacks(no, (yes + no) * (1 - rate)) & (yes >= TELLING * hits)
            ruled_out |= _lacks(yes, (yes + no) * rate) & (no >= TELLING * len(outside))
    alone = ~pd.Index(owners).duplicated(keep=False)
    is_flag = alone & np.all((x == low) | (x == x.max(axis=0)), axis=0)
    return apart | (ruled_in & ~is_flag), apart | ruled_in | ruled_out


def _lacks(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Whether a count is far below one that was large enough to expect some."""
    return (expected >= EXPECTED) & (found <= STRAYS * expected)


def action_in_context(x: np.ndarray, action: np.ndarray, owners: list[Label]) -> list[Finding]:
    """Finds columns that spell out the encoded action: under other names, or as indicators."""
    if action.ndim > 1:
        copies = np.any([_correlations(x, part) > COPY for part in action.T], axis=0)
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
    return [Finding("action_in_context", problem)]
