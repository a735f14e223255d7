"""Doses that cannot be placed beside a jump or a corner in the outcome."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from cme.findings import Finding
from cme.inference.bias import SURE_ERRORS


def at_a_jump(
    doses: np.ndarray, spans: Iterable[Sequence[float]], *, are_offsets: bool = False
) -> list[Finding]:
    """A finding, if one of the `doses` is inside one of the `spans` in which a jump lies. If these
    `are_offsets` from a policy's dose, they are not shown."""
    for low, high in spans:
        if np.any((low < doses) & (doses < high)):
            where = "very near this dose" if are_offsets else f"between {low:.4g} and {high:.4g}"
            problem = (
                f"The outcome jumps somewhere {where}, so the answer there may belong to either "
                "side. Ask about a dose that is clearly higher or lower."
            )
            return [Finding("dose_at_jump", problem)]
    return []


def unknown_rule(bend: float, *, noise: float) -> list[Finding]:
    """A finding, if the outcome's `bend` over the distance by which a `StandInRule` misses an array
    of doses is large beside the estimate's `noise`. A corner could hide in that blur."""
    if bend <= SURE_ERRORS * noise:
        return []
    problem = (
        "The array does not show the rule behind these doses well enough to check the log for a "
        "corner or a jump along it. Pass the rule as a function of X, or as a Sampler if it is "
        "random."
    )
    return [Finding("unknown_rule", problem)]
