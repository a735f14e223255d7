"""The omitted-variable bound of Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis (2022)."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd

from cme.results.display import Json, Result, plain, shown

STRONGEST = 0.99
"""A benchmark's strengths stop here. It then adds as much as all that is left."""


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Result):
    """What a hidden confounder could do. It has two strengths, each between 0 and 1:

    - `outcome`: the share of the residual variance that it would explain;
    - `action`: the share of the weights' mean square that it would account for.

    The bias is at most `scale · sqrt(outcome · action / (1 − action))`, where `scale` is the root
    of the mean squared residual times the mean squared weight.

    Attributes:
        observed: For each benchmark column, the strengths of a hidden one that adds as much.
    """

    value: float
    interval: tuple[float, float]
    null: float
    scale: float
    observed: pd.DataFrame
    reliable: bool = True

    def bias(self, outcome: float, action: float) -> float:
        """The largest bias that a confounder of these strengths can cause."""
        if not (0 <= outcome <= 1 and 0 <= action < 1):
            raise ValueError("The strengths are shares: outcome in [0, 1], and action in [0, 1).")
        return float(self.scale * (outcome * action / (1 - action)) ** 0.5)

    def bounds(
        self, outcome: float, action: float, sampling_error: bool = True
    ) -> tuple[float, float]:
        """The 95% interval (or the bare value) widened by that bias."""
        low, high = self.interval if sampling_error else (self.value, self.value)
        return low - self.bias(outcome, action), high + self.bias(outcome, action)

    def _strength_to_cover(self, distance: float) -> float:
        if not self.scale:
            return float(distance > 0)
        f = (max(distance, 0) / self.scale) ** 2
        return float(((f * f + 4 * f) ** 0.5 - f) / 2)

    @property
    def robustness_value(self) -> float:
        """The strength, equal on both sides, that could move the value to `null`."""
        return self._strength_to_cover(abs(self.value - self.null))

    @property
    def interval_robustness_value(self) -> float:
        """The strength at which the 95% interval could reach `null`; 0 if it does already."""
        return self._strength_to_cover(
            max(self.interval[0] - self.null, self.null - self.interval[1])
        )

    def to_frame(self) -> pd.DataFrame:
        """For each benchmark column, its strengths, and the bounds under a hidden one as strong."""
        rows = [(*pair, *self.bounds(*pair)) for pair in self.observed.to_numpy()]
        frame = pd.DataFrame(rows, self.observed.index, ["outcome", "action", "lower", "upper"])
        return frame.assign(overturns=(frame.lower <= self.null) & (self.null <= frame.upper))

    def lines(self) -> list[str]:
        lines = [
            f"A hidden confounder would have to explain {self.robustness_value:.1%} of what is "
            f"left of both the outcome and the choice of action to move the estimate to "
            f"{shown(self.null)}"
            + (
                f", and {self.interval_robustness_value:.1%} for the 95% interval to reach it."
                if self.interval_robustness_value
                else "; the 95% interval holds that already."
            )
        ]
        for column, row in self.to_frame().iterrows():
            outcome, action = ("all" if s >= STRONGEST else f"{s:.1%}" for s in row.iloc[:2])
            subject = (
                f"One as strong as {column!r} ({outcome} of the outcome, {action} of the action)"
            )
            lines.append(
                f"{subject} could move the estimate by any amount."
                if row.action >= STRONGEST and row.outcome
                else f"{subject} would widen that interval to run from {shown(row.lower)} to "
                f"{shown(row.upper)}."
            )
        if not self.reliable:
            lines.append("The estimate itself is NOT RELIABLE, so neither are these bounds.")
        return lines

    def to_dict(self) -> Json:
        names = ("reliable", "null", "scale", "robustness_value", "interval_robustness_value")
        return dict(plain({n: getattr(self, n) for n in names} | {"benchmarks": self.to_frame()}))
