"""The correction of a dose policy's value, where the outcome bends or jumps about its doses."""

from __future__ import annotations

from math import copysign, hypot
from typing import NamedTuple

import numpy as np

from cme.nuisance.offset_curve import OffsetCurve
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.question import Question
from cme.nuisance.weights import Weighting

CHANCE_ERRORS = 2.0  # standard errors, within which a bias is allowed for but not taken out
MISSED_SHARE = 0.3  # of the correction: one curve stands for all contexts, and finds about 80%


class Kink(NamedTuple):
    """The `bias` to take out of an estimate, and the signed `doubt` that is then left."""

    bias: float = 0.0
    doubt: float = 0.0

    @classmethod
    def of(cls, outcome: OutcomeRegression, question: Question, weighting: Weighting) -> Kink:
        """By an `OffsetCurve`, if each logged row gets one dose.

        The curve is fitted to the change from the policy's dose to the logged one. Where the
        policy's doses vary, the offset also picks up the context, so the model's own change is held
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
        measured = outcome.scale * curve.bias(offset, weighting.weights)
        error = outcome.scale * curve.error(offset[rows], weighting.weights[rows])
        share = 1 - min(CHANCE_ERRORS * error / abs(measured), 1) ** 2 if measured else 0.0
        bias = share * measured
        jump = outcome.scale * curve.sharpest.at_dose
        doubt = hypot(measured - bias, MISSED_SHARE * bias, share * error, jump)
        return cls(bias, doubt=copysign(doubt, measured))
