"""The correction of a dose policy's value, where the outcome bends or jumps about its doses."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import copysign, hypot
from typing import NamedTuple

import numpy as np

from cme.checks.jumps import at_a_jump, unknown_rule
from cme.data.log import Log
from cme.findings import Finding
from cme.inference.bias import beyond_chance
from cme.nuisance.doses.offset_curve import OffsetCurve
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.question import Question, on_sample
from cme.nuisance.weights import Weighting

MISSED_SHARE = 0.25  # of the correction, since one curve stands for all contexts
DRAWN_ROWS = 500  # on which a random policy's offsets from its anchors are measured


class Kink(NamedTuple):
    """The `bias` to take out of an estimate, and the signed `doubt` that is then left. There are
    `findings` if a dose may lie on either side of a jump, or if its rule is not known."""

    bias: float = 0.0
    doubt: float = 0.0
    findings: Sequence[Finding] = ()

    @classmethod
    def of(cls, outcome: OutcomeRegression, question: Question, weighting: Weighting) -> Kink:
        """By an `OffsetCurve` of y − m(x, policy), if the action is one dose."""
        log = outcome.data.log
        under = weighting.under_on_log
        if under is None or not under.anchors:
            return cls()
        rows = log.sample
        anchors = under.anchors.joined()
        offsets = log.action - anchors
        change = (outcome.y[rows] - outcome.centre) / outcome.scale - under.direct.joined()[rows]
        fit = partial(
            OffsetCurve.fit,
            offsets[rows],
            change,
            counts=(question.rows * outcome.seen)[rows],
            groups=None if log.groups is None else log.groups[rows],
        )
        curve = fit(model=change - outcome.residuals[rows] / outcome.scale)
        if not curve:
            return cls()

        own, chances = _own_offsets(question, log, anchors[rows])
        own = own.clip(offsets[rows].min(axis=0), offsets[rows].max(axis=0))  # where g is known
        measured = curve.bias(offsets, weighting.weights, own, chances)
        error = curve.error(offsets[rows], weighting.weights[rows], own, chances)
        findings = at_a_jump(np.zeros(1), curve.jumps_at(own), are_offsets=True)
        if miss := question.stand_in_miss:
            bend = np.inf  # too short an array is marked whatever the curve, so it needs no fit
            if miss < np.inf and (whole := fit(model=np.zeros(len(rows)))):
                bend = outcome.scale * whole.bend(miss)
            noise = float(np.linalg.norm(weighting.weights * outcome.residuals)) / log.n_rows
            findings += unknown_rule(bend, noise=noise)
        bias = beyond_chance(measured, variance=error**2)
        doubt = copysign(hypot(error, measured - bias, MISSED_SHARE * bias), measured)
        return cls(outcome.scale * bias, outcome.scale * doubt, findings)


def _own_offsets(
    question: Question, log: Log, anchors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The (m, A) offsets of the policy's own doses on some logged rows, and their (m,) chances,
    which sum to 1. `anchors` holds the sample's. A policy of one dose a row has offsets of 0."""
    assert question.on_log is not None
    rows = np.flatnonzero(question.rows[log.sample])[:DRAWN_ROWS]
    target = on_sample(question.on_log, log, size=rows[-1] + 1)[rows]
    chances = target.probabilities * question.rows[log.sample[rows], None]
    offsets = target.actions - anchors[rows, None]
    return offsets[chances > 0], chances[chances > 0] / chances.sum()
