"""An answer that the outcome's own range rules out."""

from __future__ import annotations

from cme.findings import Finding


def impossible(value: float, bounds: tuple[float, float], *, is_effect: bool) -> list[Finding]:
    """`bounds` hold any mean of the outcome, so an effect lies within their distance either way."""
    low, high = bounds
    if abs(value) <= high - low if is_effect else low <= value <= high:
        return []
    problem = (
        f"No {'effect on' if is_effect else 'mean of'} an outcome between {low:g} and {high:g} can "
        f"be {value:.3g}. An assumption fails, as when an instrument moves the outcome by another "
        "path, or the log says too little."
    )
    return [Finding("impossible", problem)]
