"""The list that `PolicyLearner.rank` makes, judged on the held-out rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd

from cme.estimation.analysis import difference
from cme.learning.judge import Judge
from cme.learning.personal.qini import Qini
from cme.learning.rules.policy import Offers
from cme.policies import ActionDraws
from cme.results.ranking import QiniCurve

FIFTHS = np.linspace(0, 1, 6)


@dataclass(frozen=True, eq=False)
class HeldOutList:
    """The `offers` to a judge's rows, and the policy that leaves them all at the `safe` action."""

    judge: Judge
    offers: Offers
    safe: ActionDraws

    @cached_property
    def _qini(self) -> Qini:
        """Each row's effect is that of its offer against the safe action, net of cost."""
        offered, safe = self.judge.results([ActionDraws(self.offers.actions[:, None]), self.safe])
        gross = difference(offered.outcome, safe.outcome, "offer")
        effect = replace(offered.gain_over(safe, "offer"), details=gross.details)
        gains = self.offers.gains
        priority = gains + (np.ptp(gains) + 1) * self.offers.is_taken
        return Qini.of(self.judge.nuisances, effect, priority, fold=np.zeros(len(gains), dtype=int))

    def curve(self, level: float) -> QiniCurve:
        return QiniCurve.of(self._qini, level, "the rule's list")

    def calibration(self) -> pd.DataFrame:
        """For each fifth of the list, from its end to its top: the `predicted` change in the
        outcome, and the one `found`, with its 95% interval."""
        qini, rows = self._qini, []
        sign = 1 if qini.effect.greater_is_better else -1
        for low, high in pairwise(FIFTHS):
            weights = qini.mass * (qini.top(high) - qini.top(low))
            predicted = sign * np.average(self.offers.gains, weights=weights)
            found = qini.between(low, high)
            rows.append((predicted, found.value, *found.interval(), found.reliable))
        names = ["predicted", "found", "lower", "upper", "reliable"]
        return pd.DataFrame(rows[::-1], pd.RangeIndex(1, len(FIFTHS), name="fifth"), names)
