"""The correction of a dose policy's value, where the outcome bends or jumps about its doses."""

from __future__ import annotations

from math import copysign, hypot
from typing import NamedTuple

import numpy as np

from cme.data.log import Log
from cme.nuisance.direct import central_dose
from cme.nuisance.offset_curve import OffsetCurve
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.question import Question, on_sample
from cme.nuisance.weights import Weighting

CHANCE_ERRORS = 2.0  # standard errors, within which a bias is allowed for but not taken out
MISSED_SHARE = 0.3  # of the correction: one curve stands for all contexts, and finds about 80%
DRAWN_ROWS = 500  # on which a random policy's spread about its central dose is measured


class Kink(NamedTuple):
    """The `bias` to take out of an estimate, and the signed `doubt` that is then left."""

    bias: float = 0.0
    doubt: float = 0.0

    @classmethod
    def of(cls, outcome: OutcomeRegression, question: Question, weighting: Weighting) -> Kink:
        """By an `OffsetCurve`, if the policy's dose is known on the logged rows.

        The curve is fitted to the change from the policy's central dose to the logged one. Where
        that dose varies, the offset also picks up the context, so the model's own change is held
        fixed. A measured bias b with the error s is taken out as far as b (1 − (2s / b)²).
        """
        log = outcome.data.log
        under = weighting.under_on_log
        if under is None or not under.dose:
            return cls()
        dose = under.dose.joined()
        offset = log.action[:, 0] - dose
        rows = log.sample
        change = outcome.y[rows] - outcome.in_own_units(under.direct.joined()[rows])
        curve = OffsetCurve.fit(
            offset[rows],
            change / outcome.scale,
            beside=(change - outcome.residuals[rows]) / outcome.scale * (np.ptp(dose[rows]) > 0),
            counts=(question.rows * outcome.seen)[rows],
        )
        if not curve:
            return cls()
        own, chances = _own_offsets(question, log)
        measured = curve.bias(offset, weighting.weights) - curve.bias(own, chances)
        measured *= outcome.scale
        error = outcome.scale * curve.error(offset[rows], weighting.weights[rows], own, chances)
        share = 1 - min(CHANCE_ERRORS * error / abs(measured), 1) ** 2 if measured else 0.0
        bias = share * measured
        jump = outcome.scale * curve.sharpest.at_dose * (not own.any())
        doubt = hypot(measured - bias, MISSED_SHARE * bias, share * error, jump)
        return cls(bias, doubt=copysign(doubt, measured))


def _own_offsets(question: Question, log: Log) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of the policy's doses from their row's central one, on some logged rows, and
    their weights, of mean 1. They are 0 unless the policy is random."""
    assert question.on_log is not None
    target = on_sample(question.on_log, log, size=DRAWN_ROWS)
    offsets = target.actions[:, :, 0] - central_dose(target)[:, None]
    weights = target.probabilities * question.rows[log.sample[:DRAWN_ROWS], None]
    return offsets.ravel(), weights.ravel() / (weights.mean() or 1.0)
