"""A number with its error, and whether to trust it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from cme.findings import Finding
from cme.inference.anytime import anytime_pvalue, single_look_level
from cme.results.diagnostics import Diagnostics
from cme.results.display import Json, Result, check_level, plain, rounded

LEVEL = 0.05  # of the test behind a verdict
UNBOUNDED = (-np.inf, np.inf)


@dataclass(frozen=True, eq=False, repr=False)
class IntervalEstimate(Result):
    """The part of an `Estimate` that needs none of the log's rows: its numbers, and the interval,
    the test and the verdict that follow from them. `Estimate` describes the attributes."""

    value: float
    stderr: float
    diagnostics: Diagnostics
    _: KW_ONLY
    name: str = "policy"
    degrees_of_freedom: float = np.inf
    baseline: float | None = None
    greater_is_better: bool = True
    bias_allowance: float = 0.0
    bounds: tuple[float, float] = UNBOUNDED
    is_anytime: bool = False
    outcome: str = ""

    @property
    def reliable(self) -> bool:
        """Whether the log can support this estimate. `diagnostics.warnings` says why not."""
        return self.diagnostics.reliable

    def with_findings(self, findings: Iterable[Finding]) -> Self:
        """The same estimate with more warnings, which may make it unreliable."""
        return replace(self, diagnostics=self.diagnostics.with_findings(findings))

    def with_notes(self, *notes: str) -> Self:
        """The same estimate with more notes of what it takes for granted."""
        return replace(self, diagnostics=self.diagnostics.with_notes(*notes))

    @property
    def sampling_error(self) -> float:
        """The part of `stderr` that is chance."""
        return float(np.sqrt(max(self.stderr**2 - self.bias_allowance**2, 0)))

    def interval(self, level: float = 0.95, anytime: bool = False) -> tuple[float, float]:
        """A Student's t confidence interval.

        With `anytime` it is a confidence sequence, about 1.7 times as wide: however often it is
        taken from a growing log, the chance that it ever misses is at most 1 − level.
        """
        level = float(check_level(level))
        if anytime or self.is_anytime:
            level = single_look_level(level, self.diagnostics.effective_sample_size)
        return self._interval(level)

    @property
    def may_be_zero(self) -> bool:
        """Whether the 95% interval holds 0."""
        low, high = self.interval()
        return low <= 0 <= high

    def _interval(self, level: float) -> tuple[float, float]:
        """For a single look."""
        half_width = self._half_width(level)
        low, high = np.clip([self.value - half_width, self.value + half_width], *self.bounds)
        return float(low), float(high)

    def _half_width(self, level: float) -> float:
        if not self.stderr:
            return 0.0
        return float(self.stderr * stdtrit(self.degrees_of_freedom, (1 + level) / 2))

    @property
    def pvalue(self) -> float:
        """Two-sided, against a value of 0 or, for a ratio, of 1."""
        if self.is_anytime:
            return anytime_pvalue(self._single_look_pvalue, self.diagnostics.effective_sample_size)
        return self._single_look_pvalue

    @property
    def _single_look_pvalue(self) -> float:
        return self._pvalue(self.value, self.stderr)

    def _pvalue(self, gap: float, stderr: float) -> float:
        """The chance of a gap from the null that is this large, by Student's t."""
        if not stderr:
            return float(gap == 0)
        return float(2 * stdtr(self.degrees_of_freedom, -abs(gap) / stderr))

    @property
    def _gain(self) -> float:
        """Positive if the first side of a comparison is the greater."""
        return self.value

    @property
    def relative(self) -> float | None:
        """The lift: the difference over the size of its baseline. None if this is no difference."""
        if self.baseline is None:
            return None
        return self.value / abs(self.baseline) if self.baseline else float("nan")

    @property
    def verdict(self) -> str | None:
        """For a difference: "better", "worse", "no clear difference" or "unreliable"."""
        if self.baseline is None:
            return None
        if not self.diagnostics.reliable or np.isnan(self.pvalue):
            return "unreliable"
        if self.pvalue > LEVEL:
            return "no clear difference"
        return "better" if (self._gain > 0) == self.greater_is_better else "worse"

    def lines(self) -> list[str]:
        value, low, high = (rounded(v, self.stderr) for v in (self.value, *self.interval()))
        kind = "anytime interval" if self.is_anytime else "interval"
        headline = f"{self.name}: {value} (95% {kind} {low} to {high})"
        if self.verdict:
            headline += f", {self.verdict}"
        if self.verdict in ("better", "worse"):
            headline += f" (where {'higher' if self.greater_is_better else 'lower'} is better)"
        return [headline, *self.diagnostics.lines()]

    def to_dict(self) -> Json:
        result = {"name": self.name, "value": self.value, "stderr": self.stderr}
        result["interval"] = self.interval()
        if self.is_anytime:
            result["anytime"] = True
        if self.baseline is not None:
            result |= {"relative": self.relative, "pvalue": self.pvalue, "verdict": self.verdict}
        parts = {"sampling_error": self.sampling_error, "bias_allowance": self.bias_allowance}
        return plain(result) | self.diagnostics.to_dict() | plain(parts)

    def to_frame(self) -> pd.DataFrame:
        frame = super().to_frame().drop(columns=["hidden_confounding_checked", "assumption"])
        frame = frame.set_index("name")
        lower, upper = self.interval()
        frame.insert(2, "lower", lower)  # after the value and its error
        frame.insert(3, "upper", upper)
        return frame
