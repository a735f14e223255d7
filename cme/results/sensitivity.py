"""What a hidden confounder could do: the omitted-variable bound of Chernozhukov, Cinelli, Newey,
Sharma and Syrgkanis (2022), and the E-value of VanderWeele and Ding (2017)."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import bisect

from cme.results.display import Json, Result, plain, shown

STRONGEST = 0.99
"""A benchmark's strengths stop here. It then adds as much as all that is left."""
LOG_RISK_RATIO = 0.91
"""The log risk ratio that a difference of one standard deviation is taken for (Chinn, 2000)."""
ANGLES = 3_600  # around an ellipse; they fix its extremes to 6 digits
LARGEST_SIZE = 1e3  # of a confounder: its strengths are then 1, to 6 digits


class RiskRatio(NamedTuple):
    """An effect as a risk ratio, over that of the null. `is_approximate` if it was converted from
    a difference of means."""

    value: float
    low: float
    high: float
    is_approximate: bool = False

    @classmethod
    def of_standardised(cls, value: float, low: float, high: float) -> RiskRatio:
        """From a difference and its interval, in standard deviations of the outcome."""
        with np.errstate(over="ignore"):
            value, low, high = np.exp(LOG_RISK_RATIO * np.array([value, low, high])).tolist()
        return cls(value, low, high, is_approximate=True)


def _e_value(risk_ratio: float) -> float:
    """RR + √(RR (RR − 1)), with a ratio below 1 inverted first."""
    ratio = max(risk_ratio, 1 / risk_ratio) if risk_ratio else np.inf
    return float(ratio + (ratio * (ratio - 1)) ** 0.5)


def _size(outcome: float, action: float) -> float:
    """√(outcome · action / (1 − action)): all that the bound needs of a confounder's strengths."""
    if not (0 <= outcome <= 1 and 0 <= action < 1):
        raise ValueError("The strengths are shares: outcome in [0, 1], and action in [0, 1).")
    return float((outcome * action / (1 - action)) ** 0.5)


def _equal_strength(size: float) -> float:
    """The strength s with s² / (1 − s) = size²."""
    return float(2 / (1 + (1 + 4 / size**2) ** 0.5)) if size else 0.0


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Result):
    """What a hidden confounder could do. It has two strengths, each between 0 and 1:

    - `outcome`: the share of the residual variance that it would explain;
    - `action`: the share of the weights' mean square that it would account for.

    The bias is at most `scale · sqrt(outcome · action / (1 − action))`, where `scale` is the root
    of the mean squared residual times the mean squared weight.

    Attributes:
        observed: For each benchmark column, the strengths of a hidden one that adds as much.
        risk_ratio: What the E-values are computed from. Doses and slates have none.
    """

    value: float
    interval: tuple[float, float]
    null: float
    scale: float
    observed: pd.DataFrame
    reliable: bool = True
    risk_ratio: RiskRatio | None = None

    def bias(self, outcome: float, action: float) -> float:
        """The largest bias that a confounder of these strengths can cause."""
        low, high = self.bounds(outcome, action, sampling_error=False)
        return max(self.value - low, high - self.value)

    def bounds(
        self, outcome: float, action: float, sampling_error: bool = True
    ) -> tuple[float, float]:
        """The 95% interval (or the bare value) widened by that bias."""
        low, high = self.interval if sampling_error else (self.value, self.value)
        return self._widened(low, high, size=_size(outcome, action))

    def _widened(self, low: float, high: float, *, size: float) -> tuple[float, float]:
        """The two ends, moved out by the most that a confounder of this `_size` could do."""
        return low - self.scale * size, high + self.scale * size

    def _size_to_reach_null(self, low: float, high: float) -> float:
        """The least `_size` at which the widened ends would hold `null`."""
        distance = max(low - self.null, self.null - high)
        if distance <= 0:
            return 0.0
        return distance / self.scale if self.scale else np.inf

    @property
    def robustness_value(self) -> float:
        """The strength, equal on both sides, that could move the value to `null`."""
        return _equal_strength(self._size_to_reach_null(self.value, self.value))

    @property
    def interval_robustness_value(self) -> float:
        """The strength at which the 95% interval could reach `null`; 0 if it does already."""
        return _equal_strength(self._size_to_reach_null(*self.interval))

    @property
    def e_value(self) -> float | None:
        """The least risk ratio that a hidden confounder must have with both the action and the
        outcome, beyond the context, to move the value to `null`."""
        return None if self.risk_ratio is None else _e_value(self.risk_ratio.value)

    @property
    def interval_e_value(self) -> float | None:
        """The E-value of the interval's nearer end; 1 if the interval holds `null`."""
        if self.risk_ratio is None:
            return None
        if not self.interval_robustness_value:
            return 1.0
        return _e_value(float(np.clip(1, self.risk_ratio.low, self.risk_ratio.high)))

    def to_frame(self) -> pd.DataFrame:
        """For each benchmark column, its strengths, and the bounds under a hidden one as strong."""
        rows = [(*pair, *self.bounds(*pair)) for pair in self.observed.to_numpy()]
        frame = pd.DataFrame(rows, self.observed.index, ["outcome", "action", "lower", "upper"])
        return frame.assign(overturns=(frame.lower <= self.null) & (self.null <= frame.upper))

    def lines(self) -> list[str]:
        ending = "; the 95% interval holds that already."
        if self.interval_robustness_value:
            ending = f", and {self.interval_robustness_value:.1%} for the 95% interval to reach it."
        lines = [
            f"A hidden confounder would have to explain {self.robustness_value:.1%} of what is "
            f"left of both the outcome and the choice of action to move the estimate to "
            f"{shown(self.null)}{ending}"
        ]
        if self.risk_ratio is not None:
            converted = ", from the effect in standard deviations" * self.risk_ratio.is_approximate
            lines.append(
                f"The E-value is {self.e_value:.2f} ({self.interval_e_value:.2f} for the interval"
                f"{converted}): it would need a risk ratio that large with both the action and "
                "the outcome."
            )
        lines += [self._benchmark_line(column, row) for column, row in self.to_frame().iterrows()]
        if not self.reliable:
            lines.append("The estimate itself is NOT RELIABLE, so neither are these bounds.")
        return lines

    def _benchmark_line(self, column: Hashable, row: pd.Series) -> str:
        """What a hidden confounder as strong as a column would do, from its row of `to_frame`."""
        outcome = "all" if row.outcome >= STRONGEST else f"{row.outcome:.1%}"
        action = "all" if row.action >= STRONGEST else f"{row.action:.1%}"
        subject = f"One as strong as {column!r} ({outcome} of the outcome, {action} of the action)"
        if row.action >= STRONGEST and row.outcome:
            return f"{subject} could move the estimate by any amount."
        is_overturned = row.overturns and self.interval_robustness_value
        return (
            f"{subject} would widen that interval to run from {shown(row.lower)} to "
            f"{shown(row.upper)}{', and so overturn the result' if is_overturned else ''}."
        )

    def to_dict(self) -> Json:
        names = ("reliable", "null", "scale", "robustness_value", "interval_robustness_value")
        data = {name: getattr(self, name) for name in (*names, "e_value", "interval_e_value")}
        return dict(plain(data | {"benchmarks": self.to_frame()}))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RatioSensitivity(Sensitivity):
    """For the ratio of two means, or of their odds. `scale` is that of their difference.

    One confounder moves both means, so their two biases lie in an ellipse. The bounds are the
    ratio's extremes there, and so a ratio reaches 1 just when the difference reaches 0.

    Attributes:
        means: The numerator's and the denominator's.
        scales: The `scale` of each mean by itself.
    """

    means: tuple[float, float]
    scales: tuple[float, float]
    is_odds: bool

    def _widened(self, low: float, high: float, *, size: float) -> tuple[float, float]:
        if not size:
            return low, high
        # The angle between the two means' weights, by the law of cosines.
        first, second = self.scales
        cosine = (first**2 + second**2 - self.scale**2) / (2 * first * second or 1.0)
        between = np.arccos(np.clip(cosine, -1, 1))
        angles = np.linspace(0, 2 * np.pi, ANGLES, endpoint=False)
        biases = size * np.array([first * np.cos(angles), second * np.cos(angles - between)])
        means = np.clip(np.array(self.means)[:, None] + biases, 0, 1 if self.is_odds else None)
        with np.errstate(divide="ignore", invalid="ignore"):
            numerator, denominator = means / (1 - means) if self.is_odds else means
            factors = numerator / denominator / self.value
        return float(low * np.nanmin(factors)), float(high * np.nanmax(factors))

    def _size_to_reach_null(self, low: float, high: float) -> float:
        def side(size: float) -> float:
            lower, upper = self._widened(low, high, size=size)
            return 1.0 if lower <= self.null <= upper else -1.0

        if side(0) > 0:
            return 0.0
        return float(bisect(side, 0, LARGEST_SIZE)) if side(LARGEST_SIZE) > 0 else np.inf
