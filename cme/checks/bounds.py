"""An answer that the outcome's own range rules out."""

from __future__ import annotations

from cme.findings import Finding


def impossible(value: float, bounds: tuple[float, float], *, is_effect: bool) -> list[Finding]:
    """A finding if an estimate is out of range. A mean must lie within the outcome's `bounds`, and
    an effect within their distance of 0."""
    low, high = bounds
    is_possible = abs(value) <= high - low if is_effect else low <= value <= high
    if is_possible:
        return []
    problem = (
        f"No {'effect on' if is_effect else 'mean of'} an outcome between {low:g} and {high:g} can "
        f"be {value:.3g}. An assumption fails, as when an instrument moves the outcome by another "
        "path, or the log says too little."
    )
    return [Finding("impossible", problem)]
