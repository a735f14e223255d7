"""The numbers that an answer opens with: the baseline, the change, the lift and the total."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cme import Estimate
from cme.results.display import plain, rounded
from evaluation.report import wording
from evaluation.report.blocks import KeyFigure
from evaluation.report.verdicts import Comparison

CLEARLY_POSITIVE = 4.0
"""A baseline needs to be so many standard errors above 0, for a lift to mean anything."""


class AveragedOver(NamedTuple):
    """Those whom a change is averaged over. A total is the change times their `size`."""

    size: float
    name: str


class Arm(NamedTuple):
    """One side of a comparison. `detail` says how many rows stand behind it."""

    name: str
    detail: str


class Lift(NamedTuple):
    """A change as a share of its baseline. It has an `interval` if the baseline has an error."""

    value: float
    interval: tuple[float, float] | None

    @classmethod
    def of(cls, change: Comparison) -> Lift | None:
        """None unless both means are positive, and the baseline clearly so."""
        estimate, baseline = change.estimate, change.estimate.baseline
        error = estimate.operands[1].stderr if estimate.operands else estimate.stderr
        if baseline is None or estimate.relative is None:
            return None
        if not baseline > max(CLEARLY_POSITIVE * error, -estimate.value):
            return None
        interval = _fieller(change) if estimate.operands and 0 < estimate.stderr < np.inf else None
        return cls(estimate.value / baseline, interval)


def _fieller(change: Comparison) -> tuple[float, float] | None:
    """Every lift λ for which change − λ · baseline is within chance of 0.

    It takes the critical value of the change's own interval, so the two agree on the verdict.
    """
    estimate = change.estimate
    target, baseline = estimate.operands
    critical = np.abs(np.subtract(change.interval, estimate.value)).max() / estimate.stderr
    most = estimate.stderr * baseline.stderr
    shared = np.clip((target.stderr**2 - estimate.stderr**2 - baseline.stderr**2) / 2, -most, most)
    a = baseline.value**2 - (critical * baseline.stderr) ** 2  # aλ² − 2bλ + c ≤ 0
    b = estimate.value * baseline.value - critical**2 * shared
    c = estimate.value**2 - (critical * estimate.stderr) ** 2
    if not a > 0:
        return None
    root = np.sqrt(max(b * b - a * c, 0))
    return float((b - root) / a), float((b + root) / a)


def percent(share: float) -> str:
    return wording.signed(f"{100 * share:,.1f}") + "%"


def lift_cell(change: Comparison) -> str:
    """The lift, for a table. It is empty where there is none."""
    lift = Lift.of(change)
    return percent(lift.value) if lift else ""


def total_cell(change: Comparison, population: AveragedOver, value: float | None = None) -> str:
    """The change, or another `value` such as an end of its interval, over a whole population."""
    estimate = change.estimate
    total = (estimate.value if value is None else value) * population.size
    return wording.signed(_to_its_error(total, estimate.stderr * population.size))


def _to_its_error(total: float, stderr: float) -> str:
    """Rounded to the second digit of its error, even if that lies before the decimal point."""
    if 100 <= stderr < np.inf and np.isfinite(total):
        total = round(total, 1 - int(np.log10(stderr)))
    return rounded(total, stderr)


def change_data(change: Comparison, population: AveragedOver | None) -> dict[str, Any]:
    """The lift's interval and the total, for JSON."""
    lift, size = Lift.of(change), population.size if population else np.nan
    data = {
        "relative_interval": lift and lift.interval,
        "total": change.estimate.value * size,
        "total_interval": population and np.multiply(change.interval, size),
    }
    return dict(plain(data))


def key_figures(
    change: Comparison,
    *,
    measure: str,
    baseline: Arm,
    target: Arm,
    population: AveragedOver | None,
    total: Comparison | None = None,
) -> list[KeyFigure]:
    """The figures of a reliable change. An unreliable one has none.

    Args:
        change: A difference, whose `baseline` is the mean that it starts from.
        measure: What is averaged, such as "mean spend".
        population: Whom the total is for. Without one, there is no total.
        total: What each of the population adds to the total, if that is not the `change`.
    """
    estimate = change.estimate
    if not estimate.reliable:
        return []
    figures = []
    if estimate.baseline is not None:
        sides = {
            "Baseline": (baseline, estimate.baseline),
            "With the change": (target, estimate.baseline + estimate.value),
        }
        figures += [
            KeyFigure(label, rounded(mean, estimate.stderr), f"{measure} {arm.name}; {arm.detail}")
            for label, (arm, mean) in sides.items()
        ]
    interval = _interval(wording.ends(estimate, change.interval), estimate)
    figures.append(KeyFigure("Change", wording.number(estimate), interval))
    if lift := Lift.of(change):
        ends = " to ".join(map(percent, lift.interval or ()))
        detail = _interval(ends, estimate) if ends else "of the baseline"
        figures.append(KeyFigure("Lift", percent(lift.value), detail))
    if population:
        total = total or change
        low, high = (total_cell(total, population, end) for end in total.interval)
        detail = f"{low} to {high}, over {population.name}"
        figures.append(KeyFigure("Total", total_cell(total, population), detail))
    return figures


def _interval(ends: str, estimate: Estimate) -> str:
    return f"95% {'anytime ' * estimate.is_anytime}interval {ends}"
