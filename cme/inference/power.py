"""How much larger than a pilot a test must be."""

from __future__ import annotations

from scipy.special import ndtri

from cme.inference.anytime import critical_value

ROUNDS = 20  # the critical value barely moves with the size, so a few rounds settle both


def growth_for_power(
    detect: float,
    *,
    stderr: float,
    sampling_error: float,
    power: float,
    level: float,
    anytime_rows: float | None = None,
) -> float:
    """The factor k by which a pilot must grow, for a two-sided test to find an effect of `detect`.

    The test divides by `stderr`, and the estimate varies by `sampling_error`. Both fall as 1 / √k:

        |detect| √k = z(level) × stderr + z(power) × sampling_error

    With `anytime_rows`, the pilot's effective rows, z(level) is that of an anytime interval.
    """

    def growth(critical: float) -> float:
        return float((max(critical * stderr + ndtri(power) * sampling_error, 0) / detect) ** 2)

    factor = growth(ndtri((1 + level) / 2))
    if anytime_rows is not None:
        for _ in range(ROUNDS):
            factor = growth(critical_value(level, factor * anytime_rows))
    return factor


def rate_variance_factor(
    rate: float, *, planned_rate: float, rows: float, control_rate: float, control_rows: float
) -> float:
    """How a difference of two rates changes its variance, if the first moves to `planned_rate`.

    A rate p from n rows has the variance p (1 − p) / n.
    """
    control = control_rate * (1 - control_rate) / control_rows
    now, planned = (p * (1 - p) / rows + control for p in (rate, planned_rate))
    return planned / now if now else 1.0
