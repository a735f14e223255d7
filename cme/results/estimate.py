"""A number with its error, and whether to trust it."""

from __future__ import annotations

import html
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from numbers import Real
from typing import Protocol, Self

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from cme.data.columns import Label
from cme.findings import Finding
from cme.inference.bootstrap import draw_peaks, pointwise_level
from cme.inference.scores import Scores
from cme.results.diagnostics import Diagnostics
from cme.results.display import Json, Result, check_level, plain, printable, rounded
from cme.results.distribution import OutcomeDistribution
from cme.results.embedding import Embedding
from cme.results.sensitivity import Sensitivity

LEVEL = 0.05  # of the test behind a verdict
ROUNDING = 1e-13  # a value this many times another is zero but for rounding
FEWEST_UNITS = 10  # a variance from fewer runs low
UNBOUNDED = (-np.inf, np.inf)
_ALONE = (
    "Take one straight from a fitted estimator: a pickled estimate keeps nothing of the log's rows."
)
_DERIVED = (
    "Weights, distributions and sensitivity come with a policy's value or a treatment's effect, "
    "and not with what is derived from them, such as a sum, a ratio or a gain net of cost."
)


class Details(Protocol):
    """What an estimate computes on first use."""

    @property
    def weights(self) -> np.ndarray: ...

    def distribution(self) -> OutcomeDistribution: ...

    def embedding(self) -> Embedding: ...

    def sensitivity(
        self, estimate: Estimate, null: float | None, benchmark: Label
    ) -> Sensitivity: ...

    def minus(self, other: Details | None) -> Details | None: ...


@dataclass(frozen=True, eq=False, repr=False)
class Estimate(Result):
    """A policy's value, or a difference of two. Estimates of the same units take `+`, `-`, `*` and
    `/`, and are paired. They take numbers too: `0.3 * a + 0.7 * b`.

    A pickled estimate keeps its numbers and diagnostics, and nothing of the log's rows.

    Attributes:
        value: The estimated mean outcome, or difference of means.
        stderr: Its standard error: the root of `sampling_error`² + `bias_allowance`².
        bias_allowance: What is added for the bias left when the model and the weights both err.
        diagnostics: Whether the log can support it.
        baseline: For a difference, the value that was subtracted.
        bounds: What the outcome allows the value to be. The interval stays within them.
    """

    value: float
    stderr: float
    diagnostics: Diagnostics
    _: KW_ONLY
    name: str = "policy"
    degrees_of_freedom: float = np.inf
    baseline: float | None = None
    greater_is_better: bool = True
    details: Details | None = None
    bias_allowance: float = 0.0
    by_row: Scores | None = None
    bounds: tuple[float, float] = UNBOUNDED

    __array_ufunc__ = None  # so that NumPy's numbers leave arithmetic with estimates to this class

    @classmethod
    def of(
        cls,
        scores: Scores,
        diagnostics: Diagnostics | None = None,
        name: str = "policy",
        greater_is_better: bool = True,
        *,
        baseline: float | None = None,
        details: Details | None = None,
        bounds: tuple[float, float] = UNBOUNDED,
    ) -> Self:
        """The mean of some scores. Without `diagnostics`, only their number is checked."""
        diagnostics = diagnostics or _counted(scores)
        return cls(
            float(scores.mean),
            float(np.hypot(scores.sampling_error, allowance := scores.bias_allowance)),
            diagnostics,
            name=name,
            degrees_of_freedom=scores.degrees_of_freedom,
            baseline=baseline,
            greater_is_better=greater_is_better,
            details=details,
            bias_allowance=allowance,
            by_row=scores,
            bounds=bounds,
        )

    @property
    def reliable(self) -> bool:
        """Whether the log can support this estimate. `diagnostics.warnings` says why not."""
        return self.diagnostics.reliable

    @property
    def sampling_error(self) -> float:
        """The part of `stderr` that is chance."""
        return float(np.sqrt(max(self.stderr**2 - self.bias_allowance**2, 0)))

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """A Student's t confidence interval."""
        half_width = self._half_width(level)
        low, high = np.clip([self.value - half_width, self.value + half_width], *self.bounds)
        return float(low), float(high)

    def _half_width(self, level: float) -> float:
        return self.stderr * stdtrit(self.degrees_of_freedom, (1 + check_level(level)) / 2)

    @property
    def pvalue(self) -> float:
        """Two-sided, against a value of zero."""
        return self._pvalue(self.value)

    def _pvalue(self, gap: float) -> float:
        if not self.stderr:
            return float(gap == 0)
        return float(2 * stdtr(self.degrees_of_freedom, -abs(gap) / self.stderr))

    @property
    def _gain(self) -> float:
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

    @property
    def _details(self) -> Details:
        if self.details is None:
            cause = _ALONE if self.by_row is None else _DERIVED
            raise ValueError(f"This estimate holds a value alone. {cause}")
        return self.details

    @property
    def _scores(self) -> Scores:
        if self.by_row is None:
            raise ValueError(f"This estimate has no scores. {_ALONE}")
        return self.by_row

    @property
    def scores(self) -> np.ndarray:
        """A score for each logged row. Their plain mean is `value`, sample weights and all, and
        their spread gives its error. On another population, that table's rows follow the log's."""
        return self._scores.values.copy()

    @property
    def weights(self) -> np.ndarray:
        """The balancing weight of each logged row. For a policy's value their mean is 1."""
        return np.asarray(self._details.weights)

    @cached_property
    def distribution(self) -> OutcomeDistribution:
        """The outcome's distribution under the policy, computed on first use."""
        return self._details.distribution()

    @cached_property
    def embedding(self) -> Embedding:
        """The kernel mean embedding of the outcomes, all columns together; it herds samples."""
        return self._details.embedding()

    def sensitivity(self, null: float | None = None, benchmark: Label = True) -> Sensitivity:
        """How strong a hidden confounder must be to move this estimate to `null`.

        Args:
            null: By default 0 for a difference, and the logged mean for a policy's value.
            benchmark: Context columns whose strength to measure, at one refit each. True picks
                the one that looks strongest, and False none.
        """
        return self._details.sensitivity(self, null, benchmark)

    def __add__(self, other: Estimate | float) -> Estimate:
        if isinstance(other, Real):
            name = f"{self.name} {'−' if other < 0 else '+'} {abs(float(other)):g}"
            return self._rescaled(1.0, shift=float(other), name=name) if other else self
        if not isinstance(other, Estimate):
            return NotImplemented
        baselines = self.baseline, other.baseline
        return Estimate.of(
            self._scores + other._scores,
            self.diagnostics.merged(other.diagnostics),
            name=f"{self.name} + {_bracketed(other.name)}",
            greater_is_better=self.greater_is_better,
            baseline=None if None in baselines else sum(filter(None, baselines)),
            bounds=(self.bounds[0] + other.bounds[0], self.bounds[1] + other.bounds[1]),
        )

    def __sub__(self, other: Estimate | float) -> Estimate:
        if not isinstance(other, Estimate):
            return self + -other
        return Estimate.of(
            self._scores - other._scores,
            self.diagnostics.merged(other.diagnostics),
            name=f"{self.name} − {other.name}",
            greater_is_better=self.greater_is_better,
            baseline=other.value,
            details=self.details.minus(other.details) if self.details else None,
            bounds=(self.bounds[0] - other.bounds[1], self.bounds[1] - other.bounds[0]),
        )

    def __mul__(self, other: Estimate | float) -> Estimate:
        if isinstance(other, Real):
            name = f"{float(other):g} × {_bracketed(self.name)}"
            return self._rescaled(float(other), shift=0.0, name=name)
        if not isinstance(other, Estimate):
            return NotImplemented
        return Estimate.of(
            self._scores * other._scores,
            self.diagnostics.merged(other.diagnostics),
            name=f"{_bracketed(self.name)} × {_bracketed(other.name)}",
            greater_is_better=self.greater_is_better,
        )

    def __neg__(self) -> Estimate:
        return self._rescaled(-1.0, shift=0.0, name=f"−{_bracketed(self.name)}")

    def __rsub__(self, other: float) -> Estimate:
        return replace(-self + other, name=f"{other:g} − {_bracketed(self.name)}")

    __radd__, __rmul__ = __add__, __mul__

    def _rescaled(self, factor: float, *, shift: float, name: str) -> Estimate:
        """factor × this + shift. It needs no scores, so a stored estimate can be scaled too."""
        if not np.isfinite([factor, shift]).all():
            raise ValueError("An estimate can be combined with finite numbers alone.")
        low, high = sorted(factor * end + shift if factor else shift for end in self.bounds)
        return Estimate(
            factor * self.value + shift,
            abs(factor) * self.stderr if factor else 0.0,
            self.diagnostics,
            name=name,
            degrees_of_freedom=self.degrees_of_freedom,
            baseline=None if self.baseline is None else factor * self.baseline,
            greater_is_better=self.greater_is_better,
            bias_allowance=abs(factor) * self.bias_allowance,
            by_row=None if self.by_row is None else self.by_row * factor + shift,
            bounds=(low, high),
        )

    def __truediv__(self, other: Estimate | float) -> Estimate:
        if isinstance(other, Real):
            name = f"{_bracketed(self.name)} / {float(other):g}"
            return self._rescaled(1 / float(other), shift=0.0, name=name)
        if not isinstance(other, Estimate):
            return NotImplemented
        least, most = sorted((self, other), key=lambda side: abs(side.value))
        if abs(least.value) <= ROUNDING * abs(most.value):
            problem = f"The estimate for {least.name!r} is 0, so there is no ratio."
            raise ValueError(f"{problem} Use the difference.")
        vague = [
            Finding(
                "ratio_unbounded",
                f"The interval for {side.name!r} reaches 0, so the ratio could be of any size. Use "
                "the difference.",
            )
            for side in (self, other)
            if side.interval()[0] <= 0 <= side.interval()[1]
        ]
        alike = self.details is None or self.details.minus(other.details) is not None
        return Ratio.of(
            self._scores / other._scores,
            self.diagnostics.merged(other.diagnostics).with_findings(vague),
            f"{self.name} / {other.name}",
            self.greater_is_better,
            baseline=other.value if alike else None,
        )

    def odds(self) -> Estimate:
        """p / (1 − p), for the rate of a yes/no outcome."""
        if self.bounds != (0, 1) or self.value > 1 - ROUNDING:
            raise ValueError("Odds need an outcome of 0 or 1, at a rate below 1. Use the risk.")
        scores = self._scores / (1 - self._scores)
        return Estimate.of(scores, self.diagnostics, self.name, self.greater_is_better)

    def __getstate__(self) -> dict[str, object]:
        kept = {field.name: getattr(self, field.name) for field in fields(self)}
        return kept | {"details": None, "by_row": None}

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def lines(self) -> list[str]:
        value, low, high = (rounded(v, self.stderr) for v in (self.value, *self.interval()))
        headline = f"{self.name}: {value} (95% interval {low} to {high})"
        if self.verdict:
            headline += f", {self.verdict}"
        if self.verdict in ("better", "worse"):
            headline += f" (where {'higher' if self.greater_is_better else 'lower'} is better)"
        return [headline, *self.diagnostics.lines()]

    def to_dict(self) -> Json:
        result = {"name": self.name, "value": self.value, "stderr": self.stderr}
        result["interval"] = self.interval()
        if self.baseline is not None:
            result |= {"relative": self.relative, "pvalue": self.pvalue, "verdict": self.verdict}
        parts = {"sampling_error": self.sampling_error, "bias_allowance": self.bias_allowance}
        return plain(result) | self.diagnostics.to_dict() | plain(parts)

    def to_frame(self) -> pd.DataFrame:
        frame = super().to_frame().drop(columns=["hidden_confounding_checked", "assumption"])
        frame = frame.set_index("name")
        for position, (name, end) in enumerate(
            zip(("lower", "upper"), self.interval(), strict=True)
        ):
            frame.insert(2 + position, name, end)
        return frame


def _bracketed(name: str) -> str:
    return f"({name})" if any(sign in name for sign in (" − ", " + ", " / ")) else name


def _counted(scores: Scores) -> Diagnostics:
    """For a user's own design."""
    count, findings = scores.variance.n_clusters, []
    if count < FEWEST_UNITS:
        problem = f"The answer rests on {count} independent units, too few to measure its error."
        findings.append(Finding("few_groups", problem))
    assumption = "Neither overlap nor hidden confounding is checked."
    return Diagnostics.of(findings, effective_sample_size=count, assumption=assumption)


class Ratio(Estimate):
    """`a / b`. Its interval and test are found on the log scale, and it is tested against 1."""

    def _rescaled(self, factor: float, *, shift: float, name: str) -> Estimate:
        """Such as `100 * (ratio - 1)`. It has no baseline, since its null is no longer 1."""
        return replace(super()._rescaled(factor, shift=shift, name=name), baseline=None)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        with np.errstate(over="ignore"):
            ends = self.value * np.exp(np.array([-1, 1]) * self._half_width(level) / self.value)
        return float(ends.min()), float(ends.max())

    @property
    def pvalue(self) -> float:
        gap = self.value * np.log(self.value) if self.value > 0 else np.inf
        return self._pvalue(gap)

    @property
    def relative(self) -> float | None:
        return None if self.baseline is None else (self.value - 1) * float(np.sign(self.baseline))

    @property
    def _gain(self) -> float:
        return self.relative or 0.0


class Estimates(dict[Label, Estimate]):
    """Estimates by name: a dict that prints as a table."""

    def __init__(self, estimates: Mapping[Label, Estimate] = {}) -> None:
        super().__init__(estimates)

    def to_dict(self) -> Json:
        return {str(name): estimate.to_dict() for name, estimate in self.items()}

    def to_frame(self) -> pd.DataFrame:
        frames = [estimate.to_frame() for estimate in self.values()]
        return pd.concat(frames).set_axis(list(self)) if frames else pd.DataFrame()

    def simultaneous(self, level: float = 0.95) -> pd.DataFrame:
        """Intervals that all hold at once, so that the best of them may be picked.

        They allow for the correlation of estimates from one fit, and are otherwise Šidák's.
        """
        each = float(check_level(level)) ** (1 / max(len(self), 1))
        scores = [estimate.by_row for estimate in self.values() if estimate.by_row]
        if len(scores) == len(self) > 0 and all(s.units.matches(scores[0].units) for s in scores):
            each = min(each, pointwise_level(draw_peaks(scores, seed=0), level))
        rows = [(e.value, *e.interval(each), e.diagnostics.reliable) for e in self.values()]
        return pd.DataFrame(rows, list(self), ["value", "lower", "upper", "reliable"])

    def _shown(self) -> pd.DataFrame:
        shown = ["value", "lower", "upper", "reliable", "effective_sample_size"]
        return self.to_frame().filter(shown).rename(index=printable)

    def _assumptions(self) -> str:
        return " ".join(dict.fromkeys(e.diagnostics.assumption for e in self.values()))

    def __repr__(self) -> str:
        return f"{self._shown().to_string()}\n{printable(self._assumptions())}"

    def _repr_html_(self) -> str:
        table = self._shown().to_html(classes="tex2jax_ignore mathjax_ignore")
        return f"{table}<p>{html.escape(self._assumptions())}</p>"
