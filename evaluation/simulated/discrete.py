"""Simulated logs with a few discrete actions, whose true policy values are known."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

Array = np.ndarray


@dataclass(frozen=True)
class SimulatedLog:
    """One draw of a log. `propensity` is the logger's probability or density of each action."""

    X: Any
    action: Array
    y: Array
    propensity: Array


def draw_actions(probabilities: Array, rng: np.random.Generator) -> Array:
    """One column index for each row of an (n, K) array of probabilities."""
    below = probabilities.cumsum(axis=1) < rng.random((len(probabilities), 1))
    return np.minimum(below.sum(axis=1), probabilities.shape[1] - 1)


class Smooth:
    """Sinusoidal action effects on Gaussian contexts.

    `sharpness` multiplies the logger's scores, so that a large one spoils the overlap. `hidden`
    is the strength of a column that moves the logger and the outcome but is not in the context.
    `seed` fixes the world's coefficients; `draw` takes the seed of one log.
    """

    def __init__(
        self,
        n_columns: int = 6,
        n_actions: int = 4,
        sharpness: float = 1.0,
        hidden: float = 0.0,
        seed: int = 0,
    ) -> None:
        rng = np.random.default_rng(seed)
        self.A, self.B = rng.normal(0, n_columns**-0.5, (2, n_columns, n_actions))
        self.c = rng.normal(0, n_columns**-0.5, n_columns)
        self.slope = np.linspace(-1, 1, n_actions)
        self.sharpness, self.hidden = sharpness, hidden

    def contexts(self, n: int, rng: np.random.Generator) -> Any:
        return rng.standard_normal((n, len(self.c)))

    def means(self, X: Any) -> Array:
        """E[y | x, a] for every action, (n, K)."""
        return np.sin(2 * X @ self.A) + (1.5 * X @ self.c + 0.5 * X[:, 0] ** 2)[:, None]

    def logging_scores(self, X: Any) -> Array:
        return self.sharpness * (X @ self.B + np.abs(X[:, :1]) * self.slope)

    def target(self, X: Any) -> Array:
        """The target policy's probabilities, (n, K)."""
        return softmax(3 * np.sin(2 * X @ self.A), axis=1)

    def draw(self, n: int, seed: int, randomized: bool = False) -> SimulatedLog:
        """A log; with `randomized`, of an experiment that picks actions uniformly."""
        rng = np.random.default_rng(seed)
        X, rows = self.contexts(n, rng), np.arange(n)
        u = self.hidden * rng.standard_normal(n)
        scores = self.logging_scores(X) + u[:, None] * self.slope
        logging = softmax(scores * (not randomized), axis=1)
        action = draw_actions(logging, rng)
        y = self.means(X)[rows, action] + u * (1 + self.slope[action]) + rng.standard_normal(n)
        return SimulatedLog(X, action, y, logging[rows, action])

    def value(self, policy: Callable[[Any], Array] | None = None, n: int = 1_000_000) -> float:
        """The true value of a function from contexts to probabilities; by default, the target's."""
        X = self.contexts(n, np.random.default_rng(2**31))
        return float(((policy or self.target)(X) * self.means(X)).sum(axis=1).mean())

    def outcomes(self, n: int = 1_000_000) -> Array:
        """Outcomes under the target policy."""
        rng = np.random.default_rng(2**31)
        X = self.contexts(n, rng)
        action = draw_actions(self.target(X), rng)
        noise = np.hypot(1, self.hidden * (1 + self.slope[action])) * rng.standard_normal(n)
        return self.means(X)[np.arange(n), action] + noise


class Rough(Smooth):
    """`Smooth` with thresholds and interactions, a categorical column and ten irrelevant ones."""

    def contexts(self, n: int, rng: np.random.Generator) -> pd.DataFrame:
        frame = pd.DataFrame(rng.standard_normal((n, len(self.c) + 10))).add_prefix("x")
        return frame.assign(segment=pd.Categorical.from_codes(rng.integers(4, size=n), [*"abcd"]))

    def _split(self, X: pd.DataFrame) -> tuple[Array, Array]:
        return X.iloc[:, : len(self.c)].to_numpy(), X["segment"].cat.codes.to_numpy()

    def _effects(self, X: pd.DataFrame) -> Array:
        x, segment = self._split(X)
        actions = np.arange(len(self.slope))
        steps = np.sign(x[:, (actions + 1) % x.shape[1]] - 0.5 * self.slope)
        return 0.6 * steps + 0.8 * (segment[:, None] == actions % 4) * (x[:, :1] > -0.5)

    def means(self, X: pd.DataFrame) -> Array:
        x, segment = self._split(X)
        shared = 2 * (np.abs(x[:, 0]) > 1) + x[:, 1] * (x[:, 2] > 0) + np.sign(x[:, 3] * x[:, 4])
        return self._effects(X) + (shared + 0.5 * segment)[:, None]

    def logging_scores(self, X: pd.DataFrame) -> Array:
        return super().logging_scores(self._split(X)[0])

    def target(self, X: pd.DataFrame) -> Array:
        return softmax(3 * self._effects(X), axis=1)


def kang_schafer(n: int, seed: int) -> SimulatedLog:
    """Kang and Schafer's (2007) design. Action 1 for everyone is worth 210."""
    rng = np.random.default_rng(seed)
    z = rng.standard_normal((n, 4))
    chance = expit(z @ [-1, 0.5, -0.25, -0.1])
    action = (rng.random(n) < chance).astype(int)
    y = 210 + z @ [27.4, 13.7, 13.7, 13.7] + rng.standard_normal(n)
    X = np.column_stack(
        [
            np.exp(z[:, 0] / 2),
            z[:, 1] / (1 + np.exp(z[:, 0])) + 10,
            (z[:, 0] * z[:, 2] / 25 + 0.6) ** 3,
            (z[:, 1] + z[:, 3] + 20) ** 2,
        ]
    )
    # The design hides the outcome where the action is 0; here it is logged as 0.
    return SimulatedLog(X, action, y * action, np.where(action, chance, 1 - chance))
