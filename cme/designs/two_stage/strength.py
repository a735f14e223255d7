"""Whether an instrument or a proxy says enough, beyond what the context says."""

from __future__ import annotations

import numpy as np
from scipy.linalg import eigh

from cme.designs.two_stage.model import Partialled, TwoStageModel
from cme.features.two_stage import Part
from cme.findings import Finding
from cme.inference.scores import Scores

MIN_STRENGTH = 20  # twice the customary F of 10, at which a 95% interval can still miss often
MIN_FURTHER_STRENGTH = 10  # for a further cause, which bears only a part of the estimate's error
CLEAR_TIE = 4.0  # standard errors; the mixes are themselves estimated, so chance reaches past 3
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
    return _strength_along(model, parts, _axes(model, parts)[0])


def _axes(model: TwoStageModel, parts: Partialled) -> np.ndarray:
    """Uncorrelated mixes of the columns, a row each, from the worst predicted to the best."""
    weighted = parts.left.T * model.log.weights / model.log.n_rows
    moved, spread = weighted @ parts.predicted, weighted @ parts.left
    return np.asarray(eigh(moved + moved.T, spread + JITTER * np.eye(len(spread)))[1].T)


def _strength_along(model: TwoStageModel, parts: Partialled, axis: np.ndarray) -> float:
    return f_statistic(model.scores((parts.left @ axis) * (parts.predicted @ axis)))


def further_strength(
    model: TwoStageModel, parts: Partialled, proxies: np.ndarray, treatment: np.ndarray
) -> float:
    """The least strength among the further mixes of outcome proxies that go with the treatment.
    Each of those shows another hidden cause, while a mix of their noise alone does no harm."""
    axes, blocks = _axes(model, parts)[:-1], model.sums.blocks
    if not len(axes):
        return np.inf
    known = (blocks.part == Part.CONTEXT) | (blocks.part == Part.INSTRUMENT) & blocks.linear
    left = model.left_by(known, np.hstack([proxies @ axes.T, treatment]))
    least = np.inf
    for axis, mix in zip(axes, left.T, strict=False):
        ties = (model.scores(mix * column) for column in left.T[len(axes) :])
        if any(abs(tie.mean) > CLEAR_TIE * tie.sampling_error for tie in ties):
            least = min(least, _strength_along(model, parts, axis))
    return least


def faint_cause(strength: float) -> list[Finding]:
    text = (
        "The outcome proxies show a further hidden cause, about which the treatment proxies say "
        f"little (F = {strength:.1f}). Add a treatment proxy for it, or log more rows."
    )
    found = Finding("faint_cause", text, unreliable=strength < MIN_FURTHER_STRENGTH)
    return [] if strength >= MIN_STRENGTH else [found]


def weak_instrument(strength: float) -> list[Finding]:
    text = (
        f"The instrument is weak: it barely moves the treatment (F = {strength:.1f}, and "
        f"{MIN_STRENGTH} is needed). Find a stronger one, or log more rows."
    )
    return [] if strength >= MIN_STRENGTH else [Finding("weak_instrument", text)]


def weak_proxies(strength: float) -> list[Finding]:
    text = (
        "The proxies are weak: given the context and the treatment, the treatment proxy says "
        f"little about the outcome proxy (F = {strength:.1f}, and {MIN_STRENGTH} is needed). Find "
        "closer measures of the hidden cause, or log more rows."
    )
    return [] if strength >= MIN_STRENGTH else [Finding("weak_proxies", text)]


def fixed_by_context(model: TwoStageModel, part: Part, noun: str) -> list[Finding]:
    """Overlap: rows of like context must differ in the variable."""
    sums = model.sums
    own = (sums.blocks.part == part) & sums.blocks.linear
    context, constant = sums.blocks.part == Part.CONTEXT, sums.blocks.number == 0
    square = np.trace(sums.between(own, own).sum(axis=0))
    left, whole = (square - sums.held_out_gain(on, own, 0).sum() for on in (context, constant))
    text = (
        f"The context all but fixes the {noun}: rows that are alike hardly differ in it, so there "
        f"is no overlap. Leave out the context columns that the {noun} was computed from, unless "
        "they move the outcome."
    )
    return [] if left > LEAST_LEFT * whole else [Finding("no_overlap", text)]
