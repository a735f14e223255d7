"""Doses at which the outcome's curve is not known: at a jump, at a hidden corner, or far out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from cme.actions import Continuous
from cme.checks.overlap import MAX_UNSUPPORTED, target_mass
from cme.findings import Finding
from cme.inference.bias import SURE_ERRORS
from cme.inference.scores import effective_size
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.nuisance.weights import Weighting


def at_a_jump(
    doses: np.ndarray, spans: Iterable[Sequence[float]], *, are_offsets: bool = False
) -> list[Finding]:
    """A finding, if one of the `doses` is inside one of the `spans` in which a jump lies. If these
    `are_offsets` from a policy's dose, they are not shown."""
    for low, high in spans:
        if np.any((low < doses) & (doses < high)):
            where = "very near this dose" if are_offsets else f"between {low:.4g} and {high:.4g}"
            problem = (
                f"The outcome jumps somewhere {where}, so the answer there may belong to either "
                "side. Ask about a dose that is clearly higher or lower."
            )
            return [Finding("dose_at_jump", problem)]
    return []


def unknown_rule(bend: float, *, noise: float) -> list[Finding]:
    """A finding, if the outcome's `bend` over the distance by which a `StandInRule` misses an array
    of doses is large beside the estimate's `noise`. A corner could hide in that blur."""
    if bend <= SURE_ERRORS * noise:
        return []
    problem = (
        "The array does not show the rule behind these doses well enough to check the log for a "
        "corner or a jump along it. Pass the rule as a function of X, or as a Sampler if it is "
        "random."
    )
    return [Finding("unknown_rule", problem)]


def too_few_to_average(variation: float, *, noise: float) -> list[Finding]:
    """For a population of a few rows: a finding, if the `variation` of the curve from row to row is
    more than the estimate's `noise`. The log shows only the corners that its rows share."""
    if variation <= noise:
        return []
    problem = (
        "The dose's effect differs from row to row, and for so few rows the log cannot show "
        "whether their own curves have a corner or a jump at this dose. Ask about more rows."
    )
    return [Finding("own_curve", problem)]


def far_outside(nuisances: Nuisances, question: Question, weighting: Weighting) -> list[Finding]:
    """A finding, if a share of the doses that is too small for `overlap.gaps` lies far outside
    the logged range.

    In standard units, an outcome that follows the parabola z² moves by z² − edge² from the range's
    edge to a dose z. The mean of that is compared with the noise, 1 / √(effective rows).
    """
    space = nuisances.space
    if not isinstance(space, Continuous) or not 0 < weighting.under.outside <= MAX_UNSUPPORTED:
        return []
    target, weights = question.sampled()
    doses = target.actions
    edges = space.encode(np.array([[space.low, space.high]]))[0]
    moves = np.sum(doses**2 - doses.clip(*edges) ** 2, axis=2)
    if np.sum(target_mass(target, weights) * moves) <= effective_size(weighting.weights) ** -0.5:
        return []
    problem = (
        "A few of the decisions asked about use a dose so far outside the logged range that the "
        "guess there could move the answer. Keep the doses within the range that the log has tried."
    )
    return [Finding("no_overlap", problem)]
