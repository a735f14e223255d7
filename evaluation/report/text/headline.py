"""The numbers that an answer opens with: the baseline, the change, the lift and the total."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cme.results.display import plain, rounded
from evaluation.report.blocks import KeyFigure
from evaluation.report.text import wording
from evaluation.report.text.units import AMOUNT, OutcomeUnits
from evaluation.report.text.verdicts import Comparison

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

    With d the change, m the baseline and z a critical value, that is

        (d − λm)² ≤ z² (Var d − 2λ Cov(d, m) + λ² Var m).

    z is that of the change's own interval, so the two agree on the verdict.
    """
    estimate = change.estimate
    target, baseline = estimate.operands
    critical = np.abs(np.subtract(change.interval, estimate.value)).max() / estimate.stderr
    covariance = (target.stderr**2 - estimate.stderr**2 - baseline.stderr**2) / 2  # target = d + m
    greatest = estimate.stderr * baseline.stderr
    covariance = np.clip(covariance, -greatest, greatest)
    a = baseline.value**2 - (critical * baseline.stderr) ** 2  # aλ² − 2bλ + c ≤ 0
    b = estimate.value * baseline.value - critical**2 * covariance
    c = estimate.value**2 - (critical * estimate.stderr) ** 2
    if not a > 0:
        return None
    root = np.sqrt(max(b * b - a * c, 0))
    return float((b - root) / a), float((b + root) / a)


def percent(share: float) -> str:
    return wording.signed(f"{100 * share:,.1f}") + "%"


def lift_cell(change: Comparison) -> str:
    """The lift, for a table. It is empty where there is none, or the change is not reliable."""
    lift = Lift.of(change)
    return percent(lift.value) if lift and change.estimate.reliable else ""


def total_cell(change: Comparison, population: AveragedOver | None) -> str:
    """The change over a whole population, for a table. It is empty unless that is reliable."""
    estimate = change.estimate
    if not (population and estimate.reliable):
        return ""
    return _total_text(estimate.value, stderr=estimate.stderr, size=population.size)


def _total_text(mean: float, *, stderr: float, size: float) -> str:
    """size × mean, to the second digit of its error, even if that lies before the decimal point."""
    total, error = size * mean, size * stderr
    if 100 <= error < np.inf and np.isfinite(total):
        total = round(total, 1 - int(np.log10(error)))
    return wording.signed(rounded(total, error))


def change_data(
    change: Comparison, population: AveragedOver | None, *, total: Comparison | None = None
) -> dict[str, Any]:
    """The lift's interval and the total, for JSON. The arguments are as in `key_figures`."""
    total = total or change
    lift = Lift.of(total)
    data = {
        "relative_interval": lift and lift.interval,
        "total": population and total.estimate.value * population.size,
        "total_interval": population and np.multiply(total.interval, population.size),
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
    scale: OutcomeUnits = AMOUNT,
) -> list[KeyFigure]:
    """The figures of a reliable change. An unreliable one has none.

    Args:
        change: A difference, whose `baseline` is the mean that it starts from.
        measure: What is averaged, such as "mean spend".
        population: Whom the total is for. Without one, there is no total.
        total: What each of the population adds to the total, if that is not the `change`. Its
            baseline is scaled alike, so the lift is taken from it.
        scale: Of the means and the change. A total is in the outcome's own units.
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
            KeyFigure(
                label,
                scale.mean.rounded(mean, estimate.stderr),
                f"{measure} {arm.name}; {arm.detail}",
            )
            for label, (arm, mean) in sides.items()
        ]
    unit = scale.change
    limits = wording.ends(estimate, change.interval, unit=unit) + unit.long
    interval = wording.interval_text(estimate, limits)
    figures.append(KeyFigure("Change", wording.number(estimate, unit=unit), interval))
    total = total or change
    if lift := Lift.of(total):
        ends = " to ".join(map(percent, lift.interval or ()))
        detail = wording.interval_text(estimate, ends) if ends else "of the baseline"
        figures.append(KeyFigure("Lift", percent(lift.value), detail))
    if population:
        value, low, high = (
            _total_text(each, stderr=total.estimate.stderr, size=population.size)
            for each in (total.estimate.value, *total.interval)
        )
        figures.append(KeyFigure("Total", value, f"{low} to {high}, over {population.name}"))
    return figures
