"""Logs with many outcomes, and logs in which each person has a distribution of their own."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import expit

from evaluation.simulated.discrete import Array, SimulatedLog


def _shapes(X: Array, rng: np.random.Generator, count: int) -> Array:
    """(n, count) standardised lines, waves, steps, hinges and products of random columns."""
    found = []
    for kind in rng.permutation(count) % 5:
        a, b = X.T[rng.choice(X.shape[1], 2, replace=False)]
        cut = rng.uniform(-0.7, 0.7)
        found.append([a, np.sin(2 * a + cut), a > cut, np.maximum(a - cut, 0), a * b][kind])
    return stats.zscore(np.column_stack(found).astype(float))


def many_outcomes(n: int, q: int, seed: int, own: float = 0.0) -> tuple[SimulatedLog, Array]:
    """A log with q outcomes, and the average effect on each. Every seed draws a new world.

    Eight confounding shapes move the treatment, and each outcome in proportions of its own. With
    `own`, each outcome also has a shape that no other has, of that size.
    """
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 12))
    shapes, private = _shapes(X, rng, 8), _shapes(X, rng, q)
    chance = expit(shapes.sum(axis=1) / 3 + own * private.sum(axis=1) / (3 * q**0.5))
    treated, effects = rng.random(n) < chance, 0.3 * np.sin(np.linspace(0, 4, q))
    noise = rng.normal(size=(n, q)) + rng.normal(size=(n, 1))
    y = shapes @ rng.normal(0.3, 0.5, (8, q)) + own * private + np.outer(treated, effects) + noise
    return SimulatedLog(X, 1 * treated, y, np.where(treated, chance, 1 - chance)), effects


@dataclass(frozen=True)
class UnevenNoise:
    """An outcome whose level and spread both depend on the context and the treatment.

    `kind` is "normal", "skewed" (log-normal noise) or "spend" (often 0, and else log-normal).
    """

    kind: str = "normal"
    seed: int = 0

    def _parts(self, X: Array, treated: Array | int) -> tuple[Array, Array]:
        a, b, c, d = X.T[np.random.default_rng(self.seed).permutation(X.shape[1])[:4]]
        level = a + np.sin(2 * b) + 0.5 * a * c + treated * (0.5 + 0.5 * (d > 0))
        return level, np.exp(0.4 * c + 0.4 * treated * np.tanh(2 * a) - 0.3)

    def spread(self, X: Array, treated: Array | int) -> Array:
        return self._parts(X, treated)[1]

    def quantile(self, X: Array, treated: Array | int, q: Array | float) -> Array:
        level, spread = self._parts(X, treated)
        if self.kind == "spend":
            buys = expit(level - 1)
            among_buyers = np.clip((q - 1 + buys) / buys, 0, 1)
            return np.exp(0.2 * level + 0.7 * spread * stats.norm.ppf(among_buyers))
        z = stats.norm.ppf(q)
        return level + spread * (np.expm1(0.6 * z) / 0.6 if self.kind == "skewed" else z)

    def draw(self, n: int, seed: int) -> SimulatedLog:
        rng = np.random.default_rng([self.seed, seed])
        X = rng.normal(size=(n, 8))
        chance = expit(0.5 * X[:, 0] - 0.5 * X[:, 1])
        treated = 1 * (rng.random(n) < chance)
        y = self.quantile(X, treated, rng.random(n))
        return SimulatedLog(X, treated, y, np.where(treated, chance, 1 - chance))
