"""The result of a test of two distributions."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy.special import ndtri
from scipy.stats import rankdata

from cme.compute.backend import to_host
from cme.data.columns import Label
from cme.results.diagnostics import Diagnostics
from cme.results.display import Json, Result, check_level, plain
from cme.results.embedding import Embedding

BANDWIDTHS = (0.25, 0.5, 1.0, 2.0)
"""The multiples of the median bandwidth that a test combines."""
EXAMPLE_ROWS = 2_000  # each costs a pass over all the outcomes


def combined_pvalue(statistics: np.ndarray) -> tuple[float, int]:
    """One p-value over several kernels, and the kernel that saw most.

    `statistics` is (1 + draws, kernels), the observed row first. Each row is scored by its least
    p-value over the kernels, and then by their sum; the observed row is ranked among all.
    """
    ranks = rankdata(-statistics, method="max", axis=0)
    scores = ranks.min(axis=1) + ranks.sum(axis=1) / (ranks.size + 1)
    std = statistics[1:].std(axis=0)
    standardised = (statistics[0] - statistics[1:].mean(axis=0)) / np.where(std > 0, std, 1)
    return float(np.mean(scores <= scores[0])), int(np.argmax(standardised))


@dataclass(frozen=True, eq=False, repr=False)
class TestResult(Result):
    """Do two distributions differ?

    Attributes:
        statistic: The unbiased squared MMD, under the kernel that saw the most difference.
        pvalue: Over all the kernels tried, corrected for trying several.
        witness: A function of the outcome, positive where the first distribution has more mass.
        diagnostics: For counterfactual distributions, whether the log can support the test.
        mmd_error: The standard error of a large MMD.
        null_error: That of the `statistic`, where the distributions are the same.
        names: Those of the outcome's columns.
    """

    __test__: ClassVar[bool] = False  # pytest would collect a class of this name

    statistic: float
    pvalue: float
    witness: Embedding
    diagnostics: Diagnostics | None = None
    mmd_error: float = 0.0
    null_error: float = 0.0
    names: tuple[Label, ...] = ()

    @property
    def mmd(self) -> float:
        """How far apart the distributions are: the root of the `statistic`, or 0."""
        return max(self.statistic, 0.0) ** 0.5

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """For the MMD. It holds each d at which the `statistic` lies within chance of d², given a
        variance of 4 d² `mmd_error`² + `null_error`². It starts at 0 unless the test rejects."""
        z = float(ndtri((1 + check_level(level)) / 2))
        # The ends are the roots in d² of (mmd² − d²)² = z² × that variance.
        centre = self.mmd**2 + 2 * (z * self.mmd_error) ** 2
        half_width = (centre**2 - self.mmd**4 + (z * self.null_error) ** 2) ** 0.5
        lower = max(centre - half_width, 0.0) * (self.pvalue <= 1 - level)
        return lower**0.5, (centre + half_width) ** 0.5

    def columns(self) -> pd.DataFrame:
        """Where the distributions differ, the most different column first.

        `distance` is the widest gap between a column's two CDFs, which lies `at` that value.
        `shift` is the gap between its means, in standard deviations. They test nothing.
        """
        weights = np.asarray(to_host(self.witness.weights))
        rows = []
        for column in self._points()[weights != 0].T:
            values, places = np.unique(column, return_inverse=True)
            masses = np.bincount(places, weights[weights != 0])  # the first's less the second's
            gaps = np.abs(np.cumsum(masses))
            shift = masses @ (values - column.mean()) / (column.std() or 1.0)
            rows.append({"distance": gaps.max(), "at": values[gaps.argmax()], "shift": shift})
        table = pd.DataFrame(rows, index=list(self.names) or None)
        return table.sort_values("distance", ascending=False, kind="stable").rename_axis("column")

    def examples(self, n: int = 5) -> pd.DataFrame:
        """The `n` outcomes most typical of the first distribution against the second, and then the
        `n` most typical of the second, with their `witness`. The index holds their positions in the
        log, or in the two samples one after the other. Of many rows, 2,000 are tried."""
        outcomes = self._points()
        rows = np.flatnonzero(to_host(self.witness.weights))
        rows = rows[:: max(ceil(len(rows) / EXAMPLE_ROWS), 1)]
        table = pd.DataFrame(outcomes[rows], index=rows, columns=list(self.names) or None)
        table.insert(0, "witness", to_host(self.witness(outcomes[rows])), allow_duplicates=True)
        order = np.argsort(-table.iloc[:, 0].to_numpy(), kind="stable")
        return table.iloc[pd.unique(np.append(order[:n], order[::-1][:n]))]

    def _points(self) -> np.ndarray:
        outcomes = np.asarray(to_host(self.witness.outcomes))
        return outcomes.reshape(len(outcomes), -1)

    def lines(self) -> list[str]:
        headline = f"MMD test: p = {self.pvalue:.3g} (squared MMD {self.statistic:.3g})"
        return [headline, *(self.diagnostics.lines() if self.diagnostics else [])]

    def to_dict(self) -> Json:
        checks = self.diagnostics.to_dict() if self.diagnostics else {}
        found = {"statistic": self.statistic, "pvalue": self.pvalue}
        return dict(plain(found | {"mmd": self.mmd, "mmd_interval": self.interval()})) | checks
