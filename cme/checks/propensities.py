"""True propensities make π(a|x) / p average 1."""

from __future__ import annotations

import numpy as np

from cme.findings import Finding
from cme.inference.scores import BEYOND_CHANCE

PLAUSIBLE = (0.6, 1.3)  # rare large ratios pull a true mean down more often than up


def wrong_propensities(
    ratios: np.ndarray, clustering: float = 1.0, *, is_adaptive: bool = False
) -> list[Finding]:
    """A finding if the (n,) `ratios` π(a | x) / p average far from 1, and beyond chance.
    `clustering` is how many rows one choice of action is worth.

    A logger that `is_adaptive` may never draw its rarest actions, however true its propensities
    are. So then only too high a mean counts.
    """
    mean = float(ratios.mean())
    stderr = ratios.std() / (len(ratios) / clustering) ** 0.5
    low, high = PLAUSIBLE
    is_plausible = (is_adaptive or low < mean) and mean < high
    if is_plausible or abs(mean - 1) < BEYOND_CHANCE * stderr:
        return []
    problem = (
        f"The inverse propensities average {mean:.2g} where they should average 1. Either the "
        "logger never takes these actions in some contexts, or the propensities are wrong: each "
        "must be the probability of the action that its row got, so 1 − e(x) for a control."
    )
    return [Finding("wrong_propensities", problem)]
