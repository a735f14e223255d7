"""How much larger than a pilot a test must be."""

from __future__ import annotations

from math import isfinite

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


def relative_variance(mean: float, bounds: tuple[float, float]) -> float:
    """How an outcome's variance is taken to depend on its mean μ, up to a constant.

    It is μ (1 − μ) for a rate, and likewise between a scale's ends. It is μ for counts and amounts,
    as when more people buy. With no bounds it is constant.
    """
    low, high = bounds
    return (mean - low if isfinite(low) else 1.0) * (high - mean if isfinite(high) else 1.0)
