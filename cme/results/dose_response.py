"""The mean outcome at each of several doses."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.results.diagnostics import NOT_CHECKED
from cme.results.display import Json, Result, check_level, plain
from cme.results.distribution import Band
from cme.results.estimate import Estimate


@dataclass(frozen=True, eq=False, repr=False)
class DoseResponse(Result):
    """`estimates[i]` is the value of giving everyone `doses[i]`."""

    doses: np.ndarray
    estimates: list[Estimate]
    peaks: np.ndarray
    """Bootstrap draws of the largest standardised error over the doses."""

    @property
    def values(self) -> np.ndarray:
        return np.array([estimate.value for estimate in self.estimates])

    @property
    def stderr(self) -> np.ndarray:
        return np.array([estimate.stderr for estimate in self.estimates])

    @property
    def reliable(self) -> np.ndarray:
        return np.array([estimate.diagnostics.reliable for estimate in self.estimates])

    def band(self, level: float = 0.95) -> Band:
        """A confidence band that holds at all the doses at once."""
        pointwise = np.array([e.interval(level)[1] - e.value for e in self.estimates])
        reach = np.maximum(np.quantile(self.peaks, check_level(level)) * self.stderr, pointwise)
        return Band(self.doses, self.values - reach, self.values + reach)

    def to_frame(self) -> pd.DataFrame:
        """One row a dose; `lower` and `upper` are the 95% band."""
        _, lower, upper = self.band()
        columns = {"dose": self.doses.tolist(), "value": self.values, "stderr": self.stderr}
        return pd.DataFrame(columns | {"lower": lower, "upper": upper, "reliable": self.reliable})

    def to_dict(self) -> Json:
        return dict(plain(self.to_frame().to_dict("list")))

    def lines(self) -> list[str]:
        table = self.to_frame().to_string(index=False).splitlines()
        return ["Dose response, with a 95% band", *table, NOT_CHECKED]

    def _repr_html_(self) -> str:
        return f"{self.to_frame().to_html(index=False)}<p>{NOT_CHECKED}</p>"
