"""A shop where the offer that pays most today makes customers leave."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from evaluation.simulated.episodes import Array, EpisodicWorld, Move

NOTHING, COUPON, SERVICE = range(3)
MOODS = 5
# By offer: the extra spend, and the chances that the mood rises and that it falls.
_SPEND = np.array([0.0, 4.0, -2.0])
_RISES = np.array([0.15, 0.05, 0.6])
_FALLS = np.array([0.15, 0.5, 0.05])


class ChurnWorld(EpisodicWorld):
    """A state is (trait, mood, income). Only the trait is hidden.

    A coupon raises this visit's spend, and wears the mood down. A service call costs a little, and
    lifts it. Unhappy customers leave. Those with a high trait spend more and leave less, and the
    logger gives them the coupons, which therefore look harmless.

    Args:
        trait: "binary" (30% have it), "graded" (normal), or "none".
    """

    n_actions = 3

    def __init__(self, trait: str = "binary", horizon: int = 20) -> None:
        if trait not in ("binary", "graded", "none"):
            raise ValueError(f'trait must be "binary", "graded" or "none", not {trait!r}.')
        self.trait, self.horizon = trait, horizon

    def start(self, n: int, rng: np.random.Generator) -> Array:
        traits = {"binary": rng.random(n) < 0.3, "graded": rng.normal(0.3, 0.5, n)}
        trait = traits.get(self.trait, np.full(n, 0.3))
        return np.column_stack([trait, rng.integers(1, MOODS, n), rng.normal(size=n)])

    def advance(self, state: Array, action: Array, rng: np.random.Generator) -> Move:
        trait, mood, income = state.T
        spend = _spend(trait, mood, action) + income + rng.normal(0, 3, len(state))
        leaves, luck = rng.random((2, len(state)))
        moved = np.clip(mood + (luck < _RISES[action]) - (luck > 1 - _FALLS[action]), 0, MOODS - 1)
        following = np.column_stack([trait, moved, income])
        return Move(following, spend, leaves < _hazard(trait, mood, action))

    def observe(self, state: Array) -> pd.DataFrame:
        return pd.DataFrame({"mood": state[:, 1].astype(int), "income": state[:, 2]})

    def logging(self, state: Array) -> Array:
        trait, mood, _ = state.T
        return softmax(np.column_stack([0 * mood, 2.5 * trait - 0.8, -0.2 * mood - 0.3]), axis=1)

    def best(self, X: pd.DataFrame) -> Array:
        """Of all rules that map the mood to an offer, the one with the highest return."""
        return self._plan[X["mood"].to_numpy(int)]

    @cached_property
    def _plan(self) -> Array:
        """Every rule is evaluated exactly, for a sample of traits."""
        rules, mood = np.indices([self.n_actions] * MOODS).reshape(MOODS, -1).T, np.arange(MOODS)
        trait = self.start(400, np.random.default_rng(0))[:, :1, None]
        values, up, down = np.zeros((len(trait), *rules.shape)), _RISES[rules], _FALLS[rules]
        for _ in range(self.horizon):
            ahead = (1 - up - down) * values + up * values[..., np.minimum(mood + 1, MOODS - 1)]
            ahead += down * values[..., np.maximum(mood - 1, 0)]
            values = _spend(trait, mood, rules) + (1 - _hazard(trait, mood, rules)) * ahead
        return rules[values[..., 1:].mean((0, 2)).argmax()]


def _spend(trait: Array, mood: Array, action: Array) -> Array:
    return 6 + 5 * trait + 0.5 * mood + _SPEND[action]


def _hazard(trait: Array, mood: Array, action: Array) -> Array:
    return expit(-1.2 - 1.5 * trait - 0.6 * mood + 0.7 * (action == COUPON))
