"""Runs the checks for what is legal in a log, but looks like a mistake."""

from __future__ import annotations

import numpy as np

from cme.data.counts import weights_like_counts
from cme.data.encoder import Encoder
from cme.data.given import Given
from cme.data.leaks import action_in_context, outcome_in_context
from cme.data.repeats import repeated_rows
from cme.data.suspects import odd_outcomes
from cme.findings import Finding


def find_mistakes(
    given: Given,
    encoder: Encoder,
    *,
    sample: np.ndarray,
    x: np.ndarray,
    action: np.ndarray,
    y: np.ndarray,
    is_one_step: bool,
) -> tuple[Finding, ...]:
    """Each finding once. `x` holds the encoded contexts of the rows in the `sample`. The encoded
    `action` and the (n, q) outcomes `y`, with NaN for a gap, are of all the rows.

    Unless each row is a decision of its own, as `is_one_step` says, a column may rightly give the
    outcome away, and a row may repeat another.
    """
    sampled_action = action[sample]
    found = _odd_columns(encoder) + action_in_context(x, sampled_action, encoder.owners)
    if is_one_step:
        sampled_y = y[sample]
        found += _outcomes_in_context(x, sampled_y, encoder)
        if given.groups is None and given.counts is None:
            found += repeated_rows(x, sampled_action, sampled_y, n_rows=len(y))
        found += weights_like_counts(given.sample_weight, y)
    return tuple(dict.fromkeys([*found, *odd_outcomes(y)]))


def _outcomes_in_context(x: np.ndarray, y: np.ndarray, encoder: Encoder) -> list[Finding]:
    """For each column of the (n, q) outcomes, on the rows where it is known."""
    found = []
    for values in y.T:
        seen = slice(None) if np.isfinite(values).all() else np.isfinite(values)
        found += outcome_in_context(x[seen], values[seen], encoder.owners)
    return found


def _odd_columns(encoder: Encoder) -> list[Finding]:
    """The encoder's warnings, and one if no column of the context varies."""
    found = [Finding("odd_column", text, unreliable=False) for text in encoder.warnings]
    if encoder.columns and not encoder.labels:
        problem = (
            "No column of the context varies, so nothing is adjusted for. That is right only if "
            "the actions were randomised; then leave the context out."
        )
        found.append(Finding("constant_context", problem, unreliable=False))
    return found
