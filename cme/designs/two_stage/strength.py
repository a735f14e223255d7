"""Whether an instrument or a proxy says enough, beyond what the context says."""

from __future__ import annotations

import numpy as np
from scipy.linalg import eigh

from cme.designs.two_stage.model import Partialled, TwoStageModel
from cme.features.two_stage.stages import Part
from cme.findings import Finding
from cme.inference.scores import Scores

MIN_STRENGTH = 20  # twice the customary F of 10, at which a 95% interval can still miss often
MIN_FURTHER_STRENGTH = 10  # for a further cause, which bears only a part of the estimate's error
CLEAR_ERRORS = 4.0  # standard errors; the mixes are estimated too, so chance passes 3
LEAST_UNEXPLAINED = 0.02  # of a variable's variance; the error of the context's fit can be as large
JITTER = 1e-9  # added to a covariance of standardised columns, in case one is empty


def f_statistic(first_stage: Scores) -> float:
    """The squared t statistic of a first stage that should be positive, and 0 if it is not."""
    mean = max(float(first_stage.mean), 0.0)
    return (mean / max(first_stage.sampling_error, JITTER * mean)) ** 2 if mean else 0.0


def first_stage_f(model: TwoStageModel, parts: Partialled) -> float:
    """The first-stage F of all the columns together. One hidden cause needs no more of proxies."""
    return f_statistic(model.scores(parts.products))


def worst_predicted(model: TwoStageModel, parts: Partialled) -> Partialled:
    """The mix of the columns that is predicted worst. A treatment of levels needs every mix."""
    return parts.along(_axes(model, parts)[0])


def _axes(model: TwoStageModel, parts: Partialled) -> np.ndarray:
    """Uncorrelated mixes of the columns, a row each, from the worst predicted to the best."""
    weighted = parts.residuals.T * model.log.weights / model.log.n_rows
    explained = weighted @ parts.predicted
    covariance = weighted @ parts.residuals
    return np.asarray(
        eigh(explained + explained.T, covariance + JITTER * np.eye(len(covariance)))[1].T
    )


def further_strength(
    model: TwoStageModel, parts: Partialled, proxies: np.ndarray, treatment: np.ndarray
) -> float:
    """The least F among the mixes of outcome proxies, past the best, that go with the treatment.

    Each of those shows another hidden cause, while a mix of their noise alone does no harm.
    `proxies` and `treatment` are encoded, (n, ·).
    """
    axes = _axes(model, parts)[:-1]
    blocks = model.sums.blocks
    if not len(axes):
        return np.inf
    known = (blocks.part == Part.CONTEXT) | blocks.of(Part.INSTRUMENT, "plain")
    residuals = model.residualised(np.hstack([proxies @ axes.T, treatment]), on=known)
    least = np.inf
    for axis, mix in zip(axes, residuals.T, strict=False):
        covariances = (model.scores(mix * column) for column in residuals.T[len(axes) :])
        if any(abs(each.mean) > CLEAR_ERRORS * each.sampling_error for each in covariances):
            least = min(least, first_stage_f(model, parts.along(axis)))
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
    """A finding of no overlap, if the context leaves almost none of the variable's variance."""
    sums = model.sums
    variable = sums.blocks.of(part, "plain")
    context = sums.blocks.part == Part.CONTEXT
    constant = sums.blocks.of(Part.CONTEXT, "constant")
    square = np.trace(sums.between(variable, variable).sum(axis=0))
    unexplained, whole = (
        square - sums.held_out_gain(on, variable, 0).sum() for on in (context, constant)
    )
    text = (
        f"The context all but fixes the {noun}: rows that are alike hardly differ in it, so there "
        f"is no overlap. Leave out the context columns that the {noun} was computed from, unless "
        "they move the outcome."
    )
    return [] if unexplained > LEAST_UNEXPLAINED * whole else [Finding("no_overlap", text)]
