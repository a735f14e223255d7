"""The result of a test of two distributions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.stats import rankdata

from cme.results.diagnostics import Diagnostics
from cme.results.display import Json, Result, plain
from cme.results.embedding import Embedding

BANDWIDTHS = (0.25, 0.5, 1.0, 2.0)
"""The multiples of the median bandwidth that a test combines."""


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
    """

    __test__: ClassVar[bool] = False  # pytest would collect a class of this name

    statistic: float
    pvalue: float
    witness: Embedding
    diagnostics: Diagnostics | None = None

    def lines(self) -> list[str]:
        headline = f"MMD test: p = {self.pvalue:.3g} (squared MMD {self.statistic:.3g})"
        return [headline, *(self.diagnostics.lines() if self.diagnostics else [])]

    def to_dict(self) -> Json:
        checks = self.diagnostics.to_dict() if self.diagnostics else {}
        return dict(plain({"statistic": self.statistic, "pvalue": self.pvalue})) | checks
