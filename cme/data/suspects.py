"""Values that are legal, but are probably not what the user meant to pass."""

from __future__ import annotations

import re

import numpy as np

from cme.data.columns import Label
from cme.errors import Advice, Argument, Message, Row
from cme.findings import Finding

GAP_ROWS, OUTLIER_ROWS, ID_ROWS = 30, 100, 50  # with fewer rows, each pattern comes by chance
_GAP_CODES = [sign * (10.0**digits - 1) for digits in range(2, 10) for sign in (1, -1)]


def gap_code(values: np.ndarray) -> float | None:
    """A number such as −999 that lies further from all the others than their range."""
    values = values[~np.isnan(values)]
    if len(values) < GAP_ROWS:
        return None
    for end in values.min(), values.max():
        rest = values[values != end]
        if end in _GAP_CODES and len(rest) and 0 < np.ptp(rest) < np.abs(rest - end).min():
            return float(end)
    return None


def _has_odd_end(values: np.ndarray) -> bool:
    """Whether an extreme is a code for a gap, or makes half the variance. It needs only sums."""
    seen = ~np.isnan(values)
    centre = np.where(seen, values, 0).sum() / seen.sum()
    filled = np.where(seen, values, centre)
    ends = np.array([filled.min(), filled.max()])
    centred = filled - centre
    is_dominant = np.max((ends - centre) ** 2) > centred @ centred / 2
    return bool(is_dominant or np.isin(ends, _GAP_CODES).any())


def odd_outcomes(y: np.ndarray) -> list[Finding]:
    """Warnings of a code for a gap among the (n, q) outcomes, or of one that dwarfs the rest."""
    notes = []
    for values in (y[:, column] for column in range(y.shape[1])):
        if not _has_odd_end(values):
            continue
        values = np.asarray(values)
        squares = np.nan_to_num(values - np.nanmean(values)) ** 2
        row = int(squares.argmax())
        if (code := gap_code(values)) is not None:
            advice = (
                ", far from every other value, and counts as that number. If it marks a gap, fill "
                "it in: dropping such rows can bias the answer."
            )
            row = int((values == code).argmax())
            notes.append(Message(f"The outcome is {code:.0f} in ", Row(row), advice))
        elif len(values) >= OUTLIER_ROWS and squares[row] > squares.sum() / 2:
            advice = (
                " makes over half of the outcome's variance, so the answer hangs on it. Check that "
                "it is no typing error or total."
            )
            notes.append(Message(f"The outcome {values[row]:g} in ", Row(row), advice))
    return [Finding("odd_outcome", note, unreliable=False) for note in notes]


def odd_numbers(name: Label, values: np.ndarray) -> list[Message]:
    """Warnings of a numeric context column that looks like an id, or holds a code for a gap."""
    if _looks_like_id(name, values):
        problem = f"Column {name!r} looks like an id or a row number, which says nothing of a new "
        advice = "row. Leave it out of the context; if it names a user, pass it as "
        return [Message(problem, advice, Argument("groups"), ".")]
    if (code := gap_code(values)) is not None:
        problem = f"Column {name!r} holds {code:.0f}, far from every other value. "
        return [Message(problem, "If it marks a gap, ", Advice.MARK_GAPS, ".")]
    return []


def _looks_like_id(name: Label, values: np.ndarray) -> bool:
    """Whether whole numbers are many and named like an id, or are all distinct and dense."""
    if len(values) < ID_ROWS or np.any(values != np.round(values)):
        return False
    named = re.search(r"(?i:(^|[\W_])(id|index|key)$|^unnamed)|[a-z]I[dD]$", str(name))
    distinct = len(np.unique(values))
    if named:
        return distinct > ID_ROWS
    return distinct == len(values) and distinct >= np.ptp(values) / 2
