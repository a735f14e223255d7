"""How large a test must be, with an estimate from a smaller log as its pilot."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cme.errors import Argument, InputError
from cme.inference.power import growth_for_power, relative_variance
from cme.results.display import check_level
from cme.results.estimate.interval import IntervalEstimate


def growth_needed(
    pilot: IntervalEstimate,
    *,
    sides: Sequence[IntervalEstimate],
    detect: float,
    power: float,
    level: float,
    anytime: bool,
) -> float:
    """The test's size over the `pilot`'s. `sides` are the two means of which the pilot is the
    difference, if it is one. The other arguments are those of `Estimate.sample_size`."""
    if not 0 < pilot.stderr < np.inf:
        raise ValueError("This estimate's error is 0 or unknown, so it cannot plan a test.")
    if not pilot.reliable:
        problem = "This estimate is not reliable, so it cannot plan a test."
        raise ValueError(" ".join([problem, *pilot.diagnostics.warnings]))
    error_factor = _variance_factor(sides, effect=detect) ** 0.5 if sides else 1.0
    return growth_for_power(
        detect,
        stderr=error_factor * pilot.stderr,
        sampling_error=error_factor * pilot.sampling_error,
        power=float(check_level(power, "power")),
        level=float(check_level(level)),
        anytime_rows=pilot.diagnostics.effective_sample_size if anytime else None,
    )


def _variance_factor(sides: Sequence[IntervalEstimate], *, effect: float) -> float:
    """How the variance would change, if the first side's mean were the second's + `effect`."""
    treated, control = sides

    def variance(side: IntervalEstimate, mean: float) -> float:
        return relative_variance(mean, side.bounds) / side.diagnostics.effective_sample_size

    planned = variance(treated, control.value + effect)
    if planned < 0:
        problem = f" would take a mean of {control.value:.3g} past what the outcome can be."
        raise InputError(Argument("detect"), problem, " For a rate, one point is 0.01.")
    fixed = variance(control, control.value)
    now = variance(treated, treated.value) + fixed
    return (planned + fixed) / now if now > 0 else 1.0
