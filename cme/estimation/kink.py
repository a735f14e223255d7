"""The correction of a dose policy's value, where the outcome bends or jumps about its doses."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from math import copysign, hypot

import numpy as np

from cme.nuisance.nuisances import Nuisances
from cme.nuisance.offset_curve import OffsetCurve
from cme.nuisance.question import Question
from cme.nuisance.weights import Weighting, weigh

CHANCE_ERRORS = 2.0  # standard errors, within which a bias is allowed for but not taken out
MISSED_SHARE = 0.3  # of the correction: one curve stands for all contexts, and finds about 80%


@dataclass(frozen=True)
class Kink:
    """The `bias` to take out of an estimate, and the signed `doubt` that is then left.

    `jump` holds the height of one that may lie on either side of the doses. It is kept by fit and
    policy, since two policies may lie on different sides.
    """

    bias: float = 0.0
    doubt: float = 0.0
    jump: Mapping[Hashable, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, nuisances: Nuisances, question: Question, weighting: Weighting) -> Kink:
        """By an `OffsetCurve`, if each logged row gets one dose. Another population is taken to
        have the bias that the log's own rows would have.

        The curve is fitted to the change from the policy's dose to the logged one. Where the
        policy's doses vary, the offset also picks up the context, so the model's own change is held
        fixed. A measured bias b with the error s is taken out as far as b (1 − (2s / b)²).
        """
        log, outcome = nuisances.log, nuisances.outcome
        if not weighting.under.dose or question.on_log is None:
            return cls()
        if not nuisances.data.is_log(question.population):
            question = replace(question, population=log, target=question.on_log)
            [weighting] = weigh(nuisances, [question])
        dose = weighting.under.dose.joined()
        offset = log.action[:, 0] - dose
        rows = log.sample
        doses = dose[rows]
        change = outcome.y[rows] - outcome.in_own_units(weighting.under.direct.joined()[rows])
        curve = OffsetCurve.fit(
            offset[rows],
            change / outcome.scale,
            beside=(change - outcome.residuals[rows]) / outcome.scale * (np.ptp(doses) > 0),
            counts=(question.rows * outcome.seen)[rows],
            groups=None if log.groups is None else log.groups[rows],
        )
        if not curve:
            return cls()
        measured = outcome.scale * curve.bias(offset, weighting.weights)
        error = outcome.scale * curve.error(offset[rows], weighting.weights[rows])
        share = 1 - min(CHANCE_ERRORS * error / abs(measured), 1) ** 2 if measured else 0.0
        bias = share * measured
        doubt = hypot(measured - bias, MISSED_SHARE * bias, share * error)
        height = outcome.scale * curve.sharpest.at_dose
        return cls(
            bias,
            doubt=copysign(doubt, measured),
            jump={(outcome.key, float(doses.mean())): np.array([height])} if height else {},
        )
