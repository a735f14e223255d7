"""Logs of a treatment and a control, in which each person's true effect is known."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from evaluation.simulated.discrete import SimulatedLog

Formula = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class PersonalWorld:
    """y = baseline(x) + (t − ½) · effect(x) + noise, where t is 1 with probability chance(x).

    The columns are standard normal, or `uniform` on (0, 1). The noise has the standard deviation
    `noise`, and with `heavy_tails` it is Student's t on 3 degrees of freedom.

    Examples:
        >>> world = WORLDS["Nie-Wager C"]
        >>> world.effect(world.draw(3, seed=0).X)
        array([1., 1., 1.])
    """

    baseline: Formula
    chance: Formula
    effect: Formula
    n_columns: int = 6
    uniform: bool = False
    noise: float = 1.0
    heavy_tails: bool = False

    def contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        shape = n, self.n_columns
        return rng.random(shape) if self.uniform else rng.standard_normal(shape)

    def draw(self, n: int, seed: int) -> SimulatedLog:
        rng = np.random.default_rng(seed)
        X = self.contexts(n, rng)
        chance = self.chance(X)
        treated = rng.random(n) < chance
        noise = rng.standard_t(3, n) / 3**0.5 if self.heavy_tails else rng.standard_normal(n)
        y = self.baseline(X) + (treated - 0.5) * self.effect(X) + self.noise * noise
        return SimulatedLog(X, treated.astype(int), y, np.where(treated, chance, 1 - chance))


def _constant(value: float) -> Formula:
    return lambda X: np.full(len(X), value)


def _wave(X: np.ndarray) -> np.ndarray:
    return np.sin(np.pi * X[:, 0] * X[:, 1])


def _hinge(X: np.ndarray) -> np.ndarray:
    return np.maximum(X.sum(axis=1), 0)


WORLDS = {
    "one effect for all": PersonalWorld(
        lambda X: np.sin(2 * X[:, 0]) + X[:, 1] + 0.5 * X[:, 2] ** 2,
        lambda X: expit(0.8 * X[:, 0] - 0.5 * X[:, 1]),
        _constant(0.5),
    ),
    "Nie-Wager A": PersonalWorld(
        lambda X: _wave(X) + 2 * (X[:, 2] - 0.5) ** 2 + X[:, 3] + 0.5 * X[:, 4],
        lambda X: np.clip(_wave(X), 0.1, 0.9),
        lambda X: (X[:, 0] + X[:, 1]) / 2,
        uniform=True,
    ),
    "Nie-Wager B": PersonalWorld(
        lambda X: np.maximum(_hinge(X[:, :2]), X[:, 2]) + _hinge(X[:, 3:5]),
        _constant(0.5),
        lambda X: X[:, 0] + np.logaddexp(0, X[:, 1]),
    ),
    "Nie-Wager C": PersonalWorld(
        lambda X: 2 * np.logaddexp(0, X[:, :3].sum(axis=1)),
        lambda X: expit(-X[:, 1] - X[:, 2]),
        _constant(1.0),
    ),
    "Nie-Wager D": PersonalWorld(
        lambda X: (_hinge(X[:, :3]) + _hinge(X[:, 3:5])) / 2,
        lambda X: 1 / (1 + np.exp(-X[:, 0]) + np.exp(-X[:, 1])),
        lambda X: _hinge(X[:, :3]) - _hinge(X[:, 3:5]),
    ),
    "weak signal": PersonalWorld(
        lambda X: 5 * X[:, 1] + 3 * np.abs(X[:, 2]),
        _constant(0.5),
        lambda X: 1 + 0.8 * X[:, 0] + 0.6 * np.sign(X[:, 1]),
        noise=30.0,
        heavy_tails=True,
    ),
    "steps": PersonalWorld(
        lambda X: X[:, 0] + (X[:, 2] > 0) * X[:, 3],
        lambda X: expit(0.5 * X[:, 0] + 0.5 * X[:, 3]),
        lambda X: 1.5 * (X[:, 0] > 0) * (X[:, 1] > -0.5) - 0.5,
        n_columns=12,
    ),
}
"""A to D are the set-ups of Nie and Wager (2021). In "weak signal" the effect's spread is 1."""
