"""True propensities make π(a|x) / p average 1."""

from __future__ import annotations

import numpy as np

from cme.findings import Finding

PLAUSIBLE = (0.6, 1.3)  # rare large ratios pull a true mean down more often than up
CHANCE = 3.0  # standard errors


def wrong_propensities(ratios: np.ndarray, clustering: float = 1.0) -> list[Finding]:
    mean = float(ratios.mean())
    by_chance = abs(mean - 1) < CHANCE * ratios.std() / (len(ratios) / clustering) ** 0.5
    if PLAUSIBLE[0] < mean < PLAUSIBLE[1] or by_chance:
        return []
    problem = (
        f"The inverse propensities average {mean:.2g} where they should average 1. Either the "
        "logger never takes these actions in some contexts, or the propensities are wrong: each "
        "must be the probability of the action that its row got, so 1 − e(x) for a control."
    )
    return [Finding("wrong_propensities", problem)]
