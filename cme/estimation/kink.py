"""The correction of a dose policy's value, where the outcome bends or jumps about its doses."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import copysign, hypot
from typing import NamedTuple

import numpy as np

from cme.checks.doses import at_a_jump, too_few_to_average, unknown_rule
from cme.compute.blocks import by_row
from cme.compute.ridge import Ridge
from cme.data.log import Log
from cme.findings import Finding
from cme.inference.bias import CORRECTION_SHARE, beyond_chance
from cme.nuisance.doses.moves import Moves
from cme.nuisance.doses.offset_curve import OffsetCurve
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.question import FEWEST_ROWS, Question, on_sample
from cme.nuisance.weights import Weighting

MISSED_SHARE = 0.25  # more of the correction is in doubt, as far as rows have curves of their own
DRAWN_ROWS = 500  # on which a random policy's offsets from its anchors are measured


class Kink(NamedTuple):
    """The `bias` to take out of an estimate, and the signed `doubt` that is then left. There are
    `findings` if a dose may lie on either side of a jump, or if a corner could go unseen.
    The curve's `moves` serve the outcome's distribution."""

    bias: float = 0.0
    doubt: float = 0.0
    findings: Sequence[Finding] = ()
    moves: Moves | None = None

    @classmethod
    def of(cls, outcome: OutcomeRegression, question: Question, weighting: Weighting) -> Kink:
        """By an `OffsetCurve` of y − m(x, policy), if the action is a dose."""
        log = outcome.data.log
        under = weighting.under_on_log
        if np.inf in question.stand_in_misses:
            return cls(findings=unknown_rule(bend=np.inf, noise=0))
        if under is None or not under.anchors:
            return cls()
        rows = log.sample
        anchors = under.anchors.joined()
        offsets = _offsets(log.action, anchors)
        change = (outcome.y[rows] - outcome.centre) / outcome.scale - under.direct.joined()[rows]
        counts = (question.rows * outcome.seen)[rows]
        if not outcome.data.is_log(question.population):
            counts = counts * _likeness(outcome.data.sample_x, weighting.weights[rows])
        curve = OffsetCurve.fit(
            offsets[rows],
            change,
            model=change - outcome.residuals[rows] / outcome.scale,
            counts=counts,
            groups=None if log.groups is None else log.groups[rows],
            n_amounts=log.action.shape[1],
        )
        if not curve:
            return cls()

        own, chances = _own_offsets(question, log, anchors[rows])
        own = own.clip(offsets[rows].min(axis=0), offsets[rows].max(axis=0))  # where g is known
        measured = curve.bias(offsets, weighting.weights, own, chances)
        error = curve.error(offsets[rows], weighting.weights[rows], own, chances)
        bias = beyond_chance(measured, variance=error**2)
        share = CORRECTION_SHARE + MISSED_SHARE * curve.trust
        doubt = copysign(hypot(error, measured - bias, share * bias), measured)

        findings = at_a_jump(np.zeros(1), curve.jumps_at(own), are_offsets=True)
        noise = float(np.linalg.norm(weighting.weights * outcome.residuals)) / log.n_rows
        if question.stand_in_misses:
            findings += unknown_rule(
                outcome.scale * curve.bend(question.stand_in_misses), noise=noise
            )
        if question.population.n_rows < FEWEST_ROWS:
            predicted = weighting.under.direct.joined()
            noise = hypot(noise, outcome.scale * predicted.std() / len(predicted) ** 0.5)
            findings += too_few_to_average(outcome.scale * curve.variation, noise=noise)
        moves = Moves(curve, offsets, own, chances)
        return cls(outcome.scale * bias, outcome.scale * doubt, findings, moves)


def _offsets(doses: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """(..., p × A), from (..., p) doses and their anchors."""
    n_anchors = anchors.shape[-1] // doses.shape[-1]
    return by_row(partial(np.repeat, repeats=n_anchors, axis=-1), doses) - anchors


def _likeness(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(n,): how much each logged row is like another population, whose curve may be steeper or
    flatter than the log's. It is the regression of the (n,) `weights` on the contexts x."""
    centred = x - x.mean(axis=0)
    slopes = Ridge.factor(centred.T @ centred, 1.0).solve(centred.T @ weights)
    return np.asarray(np.maximum(1 + centred @ slopes, 0))


def _own_offsets(
    question: Question, log: Log, anchors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The m rows of offsets of the policy's own doses on some logged rows, and their (m,) chances,
    which sum to 1. `anchors` holds the sample's. A policy of one dose a row has offsets of 0."""
    assert question.on_log is not None
    rows = np.flatnonzero(question.rows[log.sample])[:DRAWN_ROWS]
    target = on_sample(question.on_log, log, size=rows[-1] + 1)[rows]
    chances = target.probabilities * question.rows[log.sample[rows], None]
    offsets = _offsets(target.actions, anchors[rows, None])
    return offsets[chances > 0], chances[chances > 0] / chances.sum()
