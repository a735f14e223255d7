"""An estimate with the scores behind it, and the arithmetic of such estimates."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from numbers import Real
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from cme.data.columns import Label
from cme.errors import Argument, InputError
from cme.findings import Finding
from cme.inference.scores import Scores
from cme.results.diagnostics import NOTHING_CHECKED, Diagnostics
from cme.results.distribution import OutcomeDistribution
from cme.results.embedding import Embedding
from cme.results.estimate.interval import UNBOUNDED, IntervalEstimate
from cme.results.estimate.names import bracketed, joined
from cme.results.estimate.planning import growth_needed
from cme.results.sensitivity import RatioSensitivity, Sensitivity

ROUNDING = 1e-13  # a value this many times another is zero but for rounding
FEWEST_UNITS = 10  # a variance from fewer runs low
_ALONE = (
    "Take one straight from a fitted estimator: a pickled estimate keeps nothing of the log's rows."
)
_DERIVED = (
    "Weights, distributions and sensitivity come with a policy's value or a treatment's effect, "
    "and not with what is derived from them, such as a sum, a product or a gain net of cost. For a "
    "panel, see pretrend()."
)


class Details(Protocol):
    """What an estimate computes on first use, from the fit behind it. The members are those of
    `Estimate`. `minus` gives the details of a difference, or None if the two are not of one fit."""

    @property
    def weights(self) -> np.ndarray: ...

    def distribution(self) -> OutcomeDistribution: ...

    def embedding(self) -> Embedding: ...

    def sensitivity(
        self, estimate: Estimate, null: float | None, benchmark: Label
    ) -> Sensitivity: ...

    def minus(self, other: Details | None) -> Details | None: ...


@runtime_checkable
class CheckedDifference(Protocol):
    """The `Details` of a difference that has checks of its own, beyond those of its two sides."""

    def findings(self) -> list[Finding]: ...


def _findings_of(difference: Details | None) -> list[Finding]:
    return difference.findings() if isinstance(difference, CheckedDifference) else []


@dataclass(frozen=True, eq=False, repr=False)
class Estimate(IntervalEstimate):
    """A policy's value, or a difference of two. Estimates of the same units take `+`, `-`, `*` and
    `/`, and are paired. They take numbers too: `0.3 * a + 0.7 * b`.

    A pickled estimate keeps its numbers and diagnostics, and nothing of the log's rows.

    Attributes:
        value: The estimated mean outcome, or difference of means.
        stderr: Its standard error: the root of `sampling_error`² + `bias_allowance`².
        bias_allowance: What is added for the bias left when the model and the weights both err.
        diagnostics: Whether the log can support it.
        degrees_of_freedom: Of the Student's t behind the interval and the p-value.
        greater_is_better: Decides the verdict.
        by_row: The `Scores` whose mean it is.
        details: Computes the weights, the distribution and the sensitivity, where there are any.
        baseline: For a difference, the value that was subtracted.
        bounds: What the outcome allows the value to be. The interval stays within them.
        is_anytime: Whether the interval, the p-value and the verdict allow for repeated looks.
        operands: The two sides of a difference or a ratio, or the rate behind some odds.
        outcome: The column of y that it is about, if y has several.
    """

    _: KW_ONLY
    details: Details | None = None
    by_row: Scores | None = None
    operands: tuple[Estimate, ...] = ()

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
        allowance = scores.bias_allowance
        return cls(
            value=float(scores.mean),
            stderr=float(np.hypot(scores.sampling_error, allowance)),
            diagnostics=diagnostics,
            name=name,
            degrees_of_freedom=scores.degrees_of_freedom,
            baseline=baseline,
            greater_is_better=greater_is_better,
            details=details,
            bias_allowance=allowance,
            by_row=scores,
            bounds=bounds,
        )

    def measured_from(self, baseline: Scores) -> Self:
        """The same change, as the difference from a mean with these scores. With both sides as its
        `operands`, the lift can have an interval."""
        sides = {"target": baseline + self._scores, "baseline": baseline}
        operands = tuple(
            Estimate.of(scores, self.diagnostics, name, self.greater_is_better)
            for name, scores in sides.items()
        )
        return replace(self, baseline=float(baseline.mean), operands=operands)

    def anytime(self) -> Self:
        """The same estimate, with an interval, a p-value and a verdict that hold however often
        one looks, and whenever one stops. What is computed from it inherits that."""
        operands = tuple(operand.anytime() for operand in self.operands)
        return replace(self, is_anytime=True, operands=operands)

    def sample_size(
        self, detect: float, power: float = 0.8, level: float = 0.95, anytime: bool = False
    ) -> int:
        """The rows in all that a test needs, with this log as its pilot.

        The test is taken to have the same arms in the same shares, and the same context, so what
        the context explains is credited. Where the units are episodes or a panel's, it counts them.

        Args:
            detect: The true effect to find, in the outcome's units. For a ratio, the lift: 0.05 is
                a ratio of 1.05. The sign matters for a rate or an amount, whose variance moves
                with its mean.
            power: The chance of finding it.
            level: Of the two-sided interval that must exclude no effect.
            anytime: Plan for anytime intervals. Looks before the last only add to the power.
        """
        if not (isinstance(detect, Real) and np.isfinite(detect) and detect):
            raise InputError(Argument("detect"), f" must be a number other than 0, not {detect!r}.")
        n_units = len(self._scores.units)
        growth = growth_needed(
            self,
            sides=() if self.baseline is None else self.operands,
            detect=detect,
            power=power,
            level=level,
            anytime=anytime or self.is_anytime,
        )
        return max(int(np.ceil(growth * n_units)), FEWEST_UNITS)

    # What comes from the log's rows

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
            null: By default 0 for a difference, 1 for a ratio, and the logged mean for a value.
            benchmark: Context columns whose strength to measure, at one refit each. A list within
                the list is withheld together. True takes the strongest confounder, and then the
                three strongest together. False takes none.
        """
        return self._details.sensitivity(self, null, benchmark)

    # Arithmetic

    def __add__(self, other: Estimate | float) -> Estimate:
        if isinstance(other, Real):
            name = f"{self.name} {'−' if other < 0 else '+'} {abs(float(other)):g}"
            return self._rescaled(1.0, shift=float(other), name=name) if other else self
        if not isinstance(other, Estimate):
            return NotImplemented
        baseline = None
        if self.baseline is not None and other.baseline is not None:
            baseline = self.baseline + other.baseline
        return self._with(
            "+",
            other,
            self._scores + other._scores,
            baseline=baseline,
            bounds=(self.bounds[0] + other.bounds[0], self.bounds[1] + other.bounds[1]),
        )

    def __sub__(self, other: Estimate | float) -> Estimate:
        if not isinstance(other, Estimate):
            return self + -other
        details = self.details.minus(other.details) if self.details else None
        difference = self._with(
            "−",
            other,
            self._scores - other._scores,
            baseline=other.value,
            bounds=(self.bounds[0] - other.bounds[1], self.bounds[1] - other.bounds[0]),
            details=details,
            operands=(self, other),
        )
        checks = difference.diagnostics.with_findings(_findings_of(details))
        return replace(difference, diagnostics=checks)

    def __mul__(self, other: Estimate | float) -> Estimate:
        if isinstance(other, Real):
            name = f"{float(other):g} × {bracketed(self.name)}"
            return self._rescaled(float(other), shift=0.0, name=name)
        if not isinstance(other, Estimate):
            return NotImplemented
        return self._with("×", other, self._scores * other._scores)

    def __neg__(self) -> Estimate:
        return self._rescaled(-1.0, shift=0.0, name=f"−{bracketed(self.name)}")

    def __rsub__(self, other: float) -> Estimate:
        return replace(-self + other, name=f"{other:g} − {bracketed(self.name)}")

    __radd__, __rmul__ = __add__, __mul__

    def _with(self, sign: str, other: Estimate, scores: Scores, **changes: Any) -> Estimate:
        """This and the `other`, joined by an operation whose result has these `scores`. It is as
        reliable as the weaker of the two. `changes` sets any further fields."""
        result = (Ratio if sign == "/" else Estimate).of(
            scores,
            self.diagnostics.merged(other.diagnostics),
            name=joined(self, sign, other),
            greater_is_better=self.greater_is_better,
        )
        return _inheriting(replace(result, **changes), self, other)

    def _rescaled(self, factor: float, *, shift: float, name: str) -> Estimate:
        """factor × this + shift. It needs no scores, so a stored estimate can be scaled too."""
        if not np.isfinite([factor, shift]).all():
            raise ValueError("An estimate can be combined with finite numbers alone.")
        low, high = sorted(factor * end + shift if factor else shift for end in self.bounds)
        return Estimate(
            value=factor * self.value + shift,
            stderr=abs(factor) * self.stderr if factor else 0.0,
            diagnostics=self.diagnostics,
            name=name,
            degrees_of_freedom=self.degrees_of_freedom,
            baseline=None if self.baseline is None else factor * self.baseline,
            greater_is_better=self.greater_is_better,
            bias_allowance=abs(factor) * self.bias_allowance,
            by_row=None if self.by_row is None else self.by_row * factor + shift,
            bounds=(low, high),
            is_anytime=self.is_anytime,
            outcome=self.outcome,
        )

    def __truediv__(self, other: Estimate | float) -> Estimate:
        if isinstance(other, Real):
            name = f"{bracketed(self.name)} / {float(other):g}"
            return self._rescaled(1 / float(other), shift=0.0, name=name)
        if not isinstance(other, Estimate):
            return NotImplemented
        least, most = sorted((self, other), key=lambda side: abs(side.value))
        if abs(least.value) <= ROUNDING * abs(most.value):
            problem = f"The estimate for {least.name!r} is 0, so there is no ratio."
            raise ValueError(f"{problem} Use the difference.")
        unbounded = [
            Finding(
                "ratio_unbounded",
                f"The interval for {side.name!r} reaches 0, so the ratio could be of any size. Use "
                "the difference.",
            )
            for side in (self, other)
            if side.may_be_zero
        ]
        # A ratio of two outcomes, such as clicks over views, is no comparison and gets no verdict.
        details = self.details.minus(other.details) if self.details else None
        is_comparison = self.details is None or details is not None
        ratio = self._with(
            "/",
            other,
            self._scores / other._scores,
            baseline=other.value if is_comparison else None,
            operands=(self, other),
        )
        return ratio.with_findings(unbounded + _findings_of(details))

    def odds(self) -> Estimate:
        """p / (1 − p), for the rate of a yes/no outcome."""
        if self.bounds != (0, 1) or self.value > 1 - ROUNDING:
            raise ValueError("Odds need an outcome of 0 or 1, at a rate below 1. Use the risk.")
        scores = self._scores / (1 - self._scores)
        odds = Estimate.of(
            scores, self.diagnostics, name=self.name, greater_is_better=self.greater_is_better
        )
        return _inheriting(replace(odds, operands=(self,)), self)

    def __getstate__(self) -> dict[str, object]:
        kept = {field.name: getattr(self, field.name) for field in fields(self)}
        return kept | {"details": None, "by_row": None, "operands": ()}

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _inheriting(result: Estimate, *sources: Estimate) -> Estimate:
    """The result, about its sources' outcome if they share one, and anytime if one of them is."""
    if len({source.outcome for source in sources}) == 1:
        result = replace(result, outcome=sources[0].outcome)
    return result.anytime() if any(source.is_anytime for source in sources) else result


def _counted(scores: Scores) -> Diagnostics:
    """The diagnostics of a user's own design, of which only the number of units is known."""
    count = scores.variance.n_clusters
    findings = []
    if count < FEWEST_UNITS:
        problem = f"The answer rests on {count} independent units, too few to measure its error."
        findings.append(Finding("few_groups", problem))
    return Diagnostics.of(findings, effective_sample_size=count, assumption=NOTHING_CHECKED)


class Ratio(Estimate):
    """`a / b`. Its interval and test are found on the log scale, and it is tested against 1."""

    def _rescaled(self, factor: float, *, shift: float, name: str) -> Estimate:
        """Such as `100 * (ratio - 1)`. It has no baseline, since its null is no longer 1."""
        return replace(super()._rescaled(factor, shift=shift, name=name), baseline=None)

    def _interval(self, level: float) -> tuple[float, float]:
        log_half_width = self._half_width(level) / self.value
        with np.errstate(over="ignore"):
            ends = self.value * np.exp([-log_half_width, log_half_width])
        return float(ends.min()), float(ends.max())

    @property
    def _single_look_pvalue(self) -> float:
        """Of log(ratio), whose error is stderr / ratio."""
        gap = self.value * np.log(self.value) if self.value > 0 else np.inf
        return self._pvalue(gap, self.stderr)

    @property
    def relative(self) -> float | None:
        return None if self.baseline is None else (self.value - 1) * float(np.sign(self.baseline))

    @property
    def _gain(self) -> float:
        return self.relative or 0.0

    def sample_size(
        self, detect: float, power: float = 0.8, level: float = 0.95, anytime: bool = False
    ) -> int:
        if self.baseline is None or not self.operands:
            return super().sample_size(detect, power=power, level=level, anytime=anytime)
        (first, second), is_odds = self._means()
        difference = self._difference_at(1 + detect, control=second.value, is_odds=is_odds)
        return (first - second).sample_size(difference, power=power, level=level, anytime=anytime)

    def sensitivity(self, null: float | None = None, benchmark: Label = True) -> Sensitivity:
        if not self.operands:
            return super().sensitivity(null, benchmark)
        (first, second), is_odds = self._means()
        null = 1.0 if null is None else null
        if min(first.value, second.value, null) <= 0:
            raise ValueError("A ratio's sensitivity needs means and a null above 0.")
        of_difference = (first - second).sensitivity(
            null=self._difference_at(null, control=second.value, is_odds=is_odds),
            benchmark=benchmark,
        )
        return RatioSensitivity(
            value=self.value,
            interval=self.interval(),
            null=null,
            scale=of_difference.scale,
            observed=of_difference.observed,
            reliable=self.diagnostics.reliable,
            risk_ratio=of_difference.risk_ratio,
            means=(first.value, second.value),
            scales=(
                first.sensitivity(benchmark=False).scale,
                second.sensitivity(benchmark=False).scale,
            ),
            is_odds=is_odds,
        )

    def _means(self) -> tuple[tuple[Estimate, ...], bool]:
        """The two means that are compared, and whether it is by their odds."""
        if all(len(side.operands) == 1 for side in self.operands):
            return tuple(side.operands[0] for side in self.operands), True
        return self.operands, False

    @staticmethod
    def _difference_at(ratio: float, control: float, is_odds: bool) -> float:
        """The difference of two means that have this ratio, where the second is `control`."""
        treated = ratio * control / (1 - control + ratio * control) if is_odds else ratio * control
        return treated - control
