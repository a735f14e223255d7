"""Logs of a treatment and a control."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.special import expit

from evaluation.simulated.discrete import SimulatedLog

EFFECTS = ("none", "shift", "spread", "modes")


def confounded_trial(n: int, effect: str, seed: int) -> SimulatedLog:
    """The treated start higher whatever the treatment does. `effect` is one of `EFFECTS`: nothing,
    a shift of 0.5, a tripled noise, or noise of the same mean and spread in two modes."""
    rng = np.random.default_rng(seed)
    X, noise = rng.standard_normal((n, 4)), rng.standard_normal(n)
    chance = expit(0.8 * X[:, 0] - 0.5 * X[:, 1])
    treated = rng.random(n) < chance
    modes = 0.98 * rng.choice([-1, 1], n) + (1 - 0.98**2) ** 0.5 * noise
    changed = dict(zip(EFFECTS, (noise, noise + 0.5, 3 * noise, modes), strict=True))[effect]
    y = 0.6 * X[:, 0] - 0.4 * np.sin(1.5 * X[:, 1]) + np.where(treated, changed, noise)
    return SimulatedLog(X, treated.astype(int), y, np.where(treated, chance, 1 - chance))


def kidney_stones() -> pd.DataFrame:
    """The 700 patients that the counts of Charig et al. (1986) describe."""
    counts = [
        ("small", "open", 81, 87),
        ("large", "open", 192, 263),
        ("small", "keyhole", 234, 270),
        ("large", "keyhole", 55, 80),
    ]
    rows = [(size, how, int(i < cured)) for size, how, cured, n in counts for i in range(n)]
    return pd.DataFrame(rows, columns=["stone", "surgery", "cured"])
