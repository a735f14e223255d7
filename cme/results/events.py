"""A panel's effects by the time since the start, and the test of the earlier ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.results.display import Json, Result, plain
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
    """

    statistic: float
    pvalue: float
    n_lags: int

    @classmethod
    def of(cls, lags: Sequence[Estimate], *, average: Estimate | None, seed: int) -> Pretrend:
        """The `average` is over all the earlier lags, and None if there are none. The `lags` are
        those with enough units to be tested by themselves."""
        if average is None:
            return cls(np.nan, np.nan, 0)
        found = largest_gap([*lags, average], seed=seed)
        return cls(found.statistic, found.pvalue, len(lags))

    def lines(self) -> list[str]:
        if np.isnan(self.pvalue):
            return ["With one period before the start, earlier trends cannot be tested."]
        lags = f"{self.n_lags} earlier lag{'s' * (self.n_lags != 1)}, and the average of all"
        return [f"Test of parallel trends before the start: p = {self.pvalue:.2g} ({lags})."]

    def to_dict(self) -> Json:
        return dict(plain(vars(self)))
