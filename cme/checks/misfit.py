"""A pattern that the outcome model has missed, and that moves the answer far beyond its noise."""

from __future__ import annotations

from cme.findings import Finding
from cme.inference.scores import Scores
from cme.results.display import shown

MOST_ERRORS = 3.0  # sampling errors: a bias so large is measured too roughly to be allowed for


def missed_pattern(scores: Scores) -> list[Finding]:
    """A finding if the bias measured from what the model missed dwarfs the sampling error."""
    bias = scores.allowance.signs.missed(len(scores.units))
    if not bias > MOST_ERRORS * scores.sampling_error > 0:
        return []
    problem = (
        "The outcome follows the context in a way that the model has not caught, and the action "
        f"does too. That may bias the answer by {shown(bias, 2)} or more. Add columns that state "
        "the pattern outright, such as the score or the rule by which the actions were chosen."
    )
    return [Finding("missed_pattern", problem)]
