"""A panel's effects by the time since the start, and the test of the earlier ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.results.display import Json, Result, plain, pvalue_text, rounded
from cme.results.estimate import Estimate, Estimates
from cme.results.joint import largest_gap


class EventStudy(Estimates):
    """Estimates by their lag: the number of periods since the start, which is lag 0."""

    def to_frame(self) -> pd.DataFrame:
        """`lower` and `upper` are a 95% band, which holds at all the lags at once."""
        frame = super().to_frame().rename_axis("lag")
        frame[["lower", "upper"]] = self.simultaneous()[["lower", "upper"]]
        return frame


@dataclass(frozen=True, repr=False)
class Pretrend(Result):
    """A test that no earlier lag shows an effect. A large `pvalue` does not prove the trends
    parallel, and with no earlier lag it is NaN.

    Attributes:
        statistic: The largest gap of a lag or of the lags' average, as a normal score.
        pvalue: The chance of one so large among them all, with their correlations allowed for.
        n_lags: How many had enough units to be tested by themselves.
        drift: How fast the cohorts moved away from their controls before they started, a period.
            Its interval holds the steady drifts that the earlier lags cannot rule out. It is None
            if too few units were seen then.
        detrended: The effect on the treated, if that drift went on. Its interval holds whatever
            the drift is, so long as it is steady. It is usually wider than the effect's own.
    """

    statistic: float
    pvalue: float
    n_lags: int
    drift: Estimate | None = None
    detrended: Estimate | None = None

    @classmethod
    def of(cls, lags: Sequence[Estimate], *, average: Estimate | None, seed: int) -> Pretrend:
        """The `average` is over all the earlier lags, and None if there are none. The `lags` are
        those with enough units to be tested by themselves."""
        if average is None:
            return cls(np.nan, np.nan, 0)
        found = largest_gap([*lags, average], seed=seed)
        return cls(found.statistic, found.pvalue, len(lags))

    def caveat(self) -> str:
        """What trend the test could have missed, and what that would do to the effect.

        The note stays with an estimate through arithmetic, so it names its effect and its units.
        """
        if np.isnan(self.pvalue):
            return "With one period before the start, earlier trends cannot be tested."
        if self.drift is None or self.detrended is None:
            return "Too few units were seen in the earlier periods to rule out any drift."
        effect = rounded(self.detrended.value, self.detrended.stderr)
        return (
            f"The earlier periods allow a steady drift from the controls of {_span(self.drift)} a "
            f"period. Allowing for it, the effect on the treated is {effect} (95% interval "
            f"{_span(self.detrended)}). These figures are in the outcome's own units."
        )

    def lines(self) -> list[str]:
        if np.isnan(self.pvalue):
            return [self.caveat()]
        lags = f"{self.n_lags} earlier lag{'s' * (self.n_lags != 1)}, and the average of all"
        test = f"Test of parallel trends before the start: {pvalue_text(self.pvalue)} ({lags})."
        return [test, self.caveat()]

    def to_dict(self) -> Json:
        fields = dict(vars(self))
        for name, each in ("drift", self.drift), ("detrended", self.detrended):
            if each is not None:
                fields[name] = {"value": each.value, "interval": each.interval()}
        return dict(plain(fields))


def _span(estimate: Estimate) -> str:
    """The 95% interval, as "low to high"."""
    return " to ".join(rounded(end, estimate.stderr) for end in estimate.interval())
