"""Whether an instrument or a proxy says enough, beyond what the context says."""

from __future__ import annotations

import numpy as np
from scipy.linalg import eigh

from cme.features.terms import Part
from cme.inference.scores import Scores
from cme.nuisance.two_stage import Partialled, TwoStageModel

MIN_STRENGTH = 20  # twice the customary F of 10, at which a 95% interval can still miss often
LEAST_LEFT = 0.02  # of a variable's variance; the error of the context's fit can be as large
JITTER = 1e-9  # added to a covariance of standardised columns, in case one is empty


def f_statistic(first_stage: Scores) -> float:
    """The squared t statistic of a first stage that should be positive, and 0 if it is not."""
    mean = max(float(first_stage.mean), 0.0)
    return (mean / max(first_stage.sampling_error, JITTER * mean)) ** 2 if mean else 0.0


def strength_for_any(model: TwoStageModel, parts: Partialled) -> float:
    """For outcome proxies: one hidden cause needs only some of them to be predicted."""
    return f_statistic(model.scores(np.vecdot(parts.left, parts.predicted)))


def strength_for_all(model: TwoStageModel, parts: Partialled) -> float:
    """For a treatment's levels: along the contrast of them that the instrument moves least."""
    weighted = parts.left.T * model.log.weights / model.log.n_rows
    moved, spread = weighted @ parts.predicted, weighted @ parts.left
    least = eigh(moved + moved.T, spread + JITTER * np.eye(len(spread)))[1][:, 0]
    return f_statistic(model.scores((parts.left @ least) * (parts.predicted @ least)))


def weak_instrument(strength: float) -> list[str]:
    text = (
        f"The instrument is weak: it barely moves the treatment (F = {strength:.1f}, and "
        f"{MIN_STRENGTH} is needed). Find a stronger one, or log more rows."
    )
    return [] if strength >= MIN_STRENGTH else [text]


def weak_proxies(strength: float) -> list[str]:
    text = (
        "The proxies are weak: given the context and the treatment, the treatment proxy says "
        f"little about the outcome proxy (F = {strength:.1f}, and {MIN_STRENGTH} is needed). Find "
        "closer measures of the hidden cause, or log more rows."
    )
    return [] if strength >= MIN_STRENGTH else [text]


def fixed_by_context(model: TwoStageModel, part: Part, noun: str) -> list[str]:
    """Overlap: rows of like context must differ in the variable."""
    sums = model.sums
    own = (sums.blocks.part == part) & sums.blocks.linear
    context, constant = sums.blocks.part == Part.CONTEXT, sums.blocks.number == 0
    square = np.trace(sums.between(own, own).sum(axis=0))
    left, whole = (square - sums.held_out_gain(on, own, 0) for on in (context, constant))
    text = (
        f"The context all but fixes the {noun}: rows that are alike hardly differ in it, so there "
        f"is no overlap. Leave out the context columns that the {noun} was computed from, unless "
        "they move the outcome."
    )
    return [] if left > LEAST_LEFT * whole else [text]
