"""The correction of a dose policy's value, where the outcome bends or jumps about its doses."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import copysign, hypot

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
    def of(cls, outcome: OutcomeRegression, question: Question, weighting: Weighting) -> Kink:
        """By an `OffsetCurve`, if the policy's dose is known on the logged rows.

        The curve is fitted to the change from the policy's central dose to the logged one, with the
        model's own change held fixed. A measured bias b with the error s is taken out as far as
        b (1 − (2s / b)²).

        If all rows get one dose, the model's own curve can pass for a corner that it has rounded
        off. So the bias is also measured without that curve, and the difference is in doubt.
        """
        log = outcome.data.log
        under = weighting.under_on_log
        if under is None or not under.dose:
            return cls()
        rows = log.sample
        dose = under.dose.joined()
        offset = log.action[:, 0] - dose
        change = outcome.y[rows] - outcome.in_own_units(under.direct.joined()[rows])
        fit = partial(
            OffsetCurve.fit,
            offset[rows],
            change / outcome.scale,
            counts=(question.rows * outcome.seen)[rows],
            groups=None if log.groups is None else log.groups[rows],
        )
        curve = fit(beside=(change - outcome.residuals[rows]) / outcome.scale)
        if not curve:
            return cls()
        own, chances = _own_offsets(question, log)

        def bias_by(curve: OffsetCurve) -> float:
            gap = curve.bias(offset, weighting.weights) - curve.bias(own, chances)
            return outcome.scale * gap

        measured = bias_by(curve)
        error = outcome.scale * curve.error(offset[rows], weighting.weights[rows], own, chances)
        share = 1 - min(CHANCE_ERRORS * error / abs(measured), 1) ** 2 if measured else 0.0
        bias = share * measured
        if not np.ptp(doses := dose[rows]):
            measured = bias_by(fit(beside=np.zeros(len(rows))) or curve)
        doubt = hypot(measured - bias, MISSED_SHARE * bias, share * error)
        height = outcome.scale * curve.sharpest.at_dose * (not own.any())
        return cls(
            bias,
            doubt=copysign(doubt, measured),
            jump={(outcome.key, float(doses.mean())): np.array([height])} if height else {},
        )


def _own_offsets(question: Question, log: Log) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of the policy's doses from their row's central one, on some logged rows, and
    their weights, of mean 1. They are 0 unless the policy is random."""
    assert question.on_log is not None
    target = on_sample(question.on_log, log, size=DRAWN_ROWS)
    offsets = target.actions[:, :, 0] - central_dose(target)[:, None]
    weights = target.probabilities * question.rows[log.sample[:DRAWN_ROWS], None]
    return offsets.ravel(), weights.ravel() / (weights.mean() or 1.0)
