"""The mean outcome at each of several doses."""

from __future__ import annotations

import html
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.inference.bootstrap import pointwise_level
from cme.results.display import Json, Result, check_level, plain, printable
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
        each = pointwise_level(self.peaks, float(check_level(level)))
        lower, upper = np.transpose([estimate.interval(each) for estimate in self.estimates])
        return Band(self.doses, lower, upper)

    def to_frame(self) -> pd.DataFrame:
        """One row a dose; `lower` and `upper` are the 95% band."""
        _, lower, upper = self.band()
        columns = {"dose": self.doses.tolist(), "value": self.values, "stderr": self.stderr}
        return pd.DataFrame(columns | {"lower": lower, "upper": upper, "reliable": self.reliable})

    def to_dict(self) -> Json:
        return dict(plain(self.to_frame().to_dict("list")))

    @property
    def _remarks(self) -> list[str]:
        """Why the first unreliable dose is so, and what all of them assume."""
        checks = [estimate.diagnostics for estimate in self.estimates]
        why = []
        if not self.reliable.all():
            first = self.reliable.argmin()
            why = [f"At {self.doses[first]}: {warning}" for warning in checks[first].warnings]
        return [*map(printable, why), checks[0].assumption]

    def lines(self) -> list[str]:
        table = self.to_frame().to_string(index=False).splitlines()
        return ["Dose response, with a 95% band", *table, *self._remarks]

    def _repr_html_(self) -> str:
        remarks = "".join(f"<p>{html.escape(remark)}</p>" for remark in self._remarks)
        return self.to_frame().to_html(index=False) + remarks
