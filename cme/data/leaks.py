"""Context columns that hold the outcome or the action, and so were not known before them."""

from __future__ import annotations

import numpy as np
import pandas as pd
import scipy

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
FEWEST_UNUSUAL = 10  # values off the median: a column may match fewer by chance
EXACT = 1e-6  # of the outcome's variance: a smaller residual is rounding
SUM_COLUMNS = 200  # in a wider context, the outcome is not tested for being their sum
ADVICE = "The context must hold only what was known before the action"


def correlations(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The size of the correlation of each of x's d columns with y: (d,), or (d, k) if y has k
    columns. A constant column has 0."""
    x = x - x.mean(axis=0)
    y = y - y.mean(axis=0)
    norms = np.multiply.outer(np.linalg.norm(x, axis=0), np.linalg.norm(y, axis=0))
    return np.abs(x.T @ y) / np.where(norms > 0, norms, np.inf)


def outcome_in_context(x: np.ndarray, y: np.ndarray, owners: list[Label]) -> list[Finding]:
    """Refuses a column of x that is the outcome, and finds one that gives it away.

    `owners` names the user's column behind each column of x.
    """
    sizes = correlations(x, y)
    if sizes.max() >= NEAR_COPY:
        name = owners[sizes.argmax()]
        column = f"Column {name!r} of the context"
        if sizes.max() > COPY:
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


def _thinned(values: np.ndarray) -> np.ndarray:
    """Evenly spaced rows, up to `RANKED_ROWS` of them."""
    return values[:: 1 + len(values) // RANKED_ROWS]


def _summands(x: np.ndarray, y: np.ndarray, owners: list[Label]) -> list[Label]:
    """The columns of which the outcome is a weighted sum, as a change is of before and after."""
    x, y = _thinned(x), _thinned(y)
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
    rows = _thinned(np.argsort(y))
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
    n_events = event.sum()
    n_others = len(x) - n_events
    rate = event.mean()
    if min(n_events, n_others) < EXPECTED or not owners:
        nothing = np.zeros(x.shape[1], dtype=bool)
        return nothing, nothing

    # A threshold on the column parts the rows with the event from the others.
    with_event = x[event]
    without = x[~event]
    separates = with_event.min(axis=0) > without.max(axis=0)
    separates |= with_event.max(axis=0) < without.min(axis=0)

    # Or the column has a usual value, such as 0, and being at it or off it settles the event.
    low = x.min(axis=0)
    rules_in = np.zeros(x.shape[1], dtype=bool)
    rules_out = np.zeros(x.shape[1], dtype=bool)
    for usual in (low, np.median(_thinned(x), axis=0)):
        events_at = np.sum(with_event == usual, axis=0)
        others_at = np.sum(without == usual, axis=0)
        share = (events_at + others_at) / len(x)
        covariance = events_at / len(x) - rate * share
        spreads = np.sqrt(rate * (1 - rate) * share * (1 - share))
        rules_in |= np.abs(covariance) > TWIN_CORRELATION * spreads + np.finfo(float).eps
        for events, others in (events_at, others_at), (n_events - events_at, n_others - others_at):
            rows = events + others
            rules_in |= _lacks(others, rows * (1 - rate)) & (events >= TELLING * n_events)
            rules_out |= _lacks(events, rows * rate) & (others >= TELLING * n_others)

    is_whole_column = ~pd.Index(owners).duplicated(keep=False)  # and not one level of several
    is_flag = is_whole_column & np.all((x == low) | (x == x.max(axis=0)), axis=0)
    return separates | (rules_in & ~is_flag), separates | rules_in | rules_out


def _lacks(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Whether a count is far below one that was large enough to expect some."""
    return (expected >= EXPECTED) & (found <= STRAYS * expected)


def action_in_context(x: np.ndarray, action: np.ndarray, owners: list[Label]) -> list[Finding]:
    """Finds columns that spell out the encoded action: under other names, or as indicators."""
    if action.ndim > 1:
        copies = np.any(correlations(x, action) > COPY, axis=1)
    else:
        _, first, codes = np.unique(action, return_index=True, return_inverse=True)
        # Columns that the action fixes, if together they tell all the actions apart.
        copies = np.all(x == x[first][codes], axis=0) & (np.ptp(x, axis=0) > 0)
        copies &= len(np.unique(x[first][:, copies], axis=0)) == len(first)
    if not copies.any():
        return []
    problem = (
        f"Column {owners[copies.argmax()]!r} of the context is the action itself, or fixes it, so "
        f"the log cannot show what another action would do. {ADVICE}: leave it out."
    )
    return [Finding("action_in_context", problem)]


def copies(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(d,): the columns of x that are y, on its own scale or on another, such as its logarithm."""
    if not len(y) or np.count_nonzero(y != np.median(y)) < FEWEST_UNUSUAL:
        return np.zeros(x.shape[1], dtype=bool)
    of_ranks = correlations(scipy.stats.rankdata(x, axis=0), scipy.stats.rankdata(y))
    return np.maximum(correlations(x, y), of_ranks) > 1 - EXACT
