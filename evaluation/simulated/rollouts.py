"""Panels in which units start a treatment at different times."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

from evaluation.simulated.random_worlds import RandomWorld


@dataclass(frozen=True)
class Rollout:
    """A long table. `effect` is the true average over its treated rows."""

    X: pd.DataFrame
    y: np.ndarray
    treatment: np.ndarray
    unit: np.ndarray
    time: np.ndarray
    effect: float

    def roles(self) -> dict[str, np.ndarray]:
        return {"treatment": self.treatment, "unit": self.unit, "time": self.time}


def rollout(
    n_units: int,
    seed: int,
    *,
    n_periods: int = 8,
    n_starts: int = 3,
    confounding: float = 1.0,
    drift: float = 0.0,
) -> Rollout:
    """Each seed draws a new table. Its columns decide who starts and, by `confounding`, each unit's
    trend. The effect grows after the start. With `drift`, the treated have a trend of their own."""
    tables = (RandomWorld(100 * seed + k).confounders(n_units) for k in range(100))
    # A small panel would hold a large category's levels once each, as it does an id's.
    world = next(
        t for t in tables if t.X.select_dtypes(exclude="number").nunique().sum() < n_units / 5
    )
    rng = np.random.default_rng(seed)
    starts = rng.choice(np.arange(2, n_periods), n_starts, replace=False)
    is_treated = rng.random(n_units) < expit(world.exposure - 0.5)
    start = np.where(is_treated, rng.choice(starts, n_units), n_periods)
    unit, time = np.indices((n_units, n_periods)).reshape(2, -1)
    lag = time - start[unit]
    effect = (lag >= 0) * (0.5 + 0.25 * lag) * (1 + 0.5 * rng.standard_normal(n_units))[unit]
    trend = 0.2 * confounding * world.outcome + drift * is_treated
    level = 2 * rng.standard_normal(n_units) + is_treated
    wander = 0.3 * rng.standard_normal((n_units, n_periods)).cumsum(axis=1).ravel()
    y = level[unit] + np.sin(time) + trend[unit] * time + effect + wander
    y += 0.5 * rng.standard_normal(len(y))
    X = world.X.iloc[unit].reset_index(drop=True)
    return Rollout(X, y, lag >= 0, unit, time, effect=float(effect[lag >= 0].mean()))
