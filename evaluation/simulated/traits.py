"""Patients with a hidden frailty that stays, flips or drifts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from evaluation.simulated.episodes import Array, EpisodicWorld, Move

EFFECT = 0.5
"""What the treatment adds to a step's reward, on average."""
# Each kind of frailty, from a standard normal draw. The three values are equally likely.
_TRAITS: dict[str, Callable[[Array], Array]] = {
    "binary": np.sign,
    "three": lambda normal: 1.2 * np.sign(normal) * (np.abs(normal) > 0.43),
    "graded": lambda normal: normal,
    "none": np.zeros_like,
}


@dataclass
class TraitWorld(EpisodicWorld):
    """A state is (frailty, x0, x1, marker, luck, last action, last reward).

    The frail are treated more and fare worse, so a treatment that helps looks harmful:

        P(treat) = sigmoid(response · frailty + 0.5 x0 + habit · (last action − ½))
        reward = (0.5 + interaction · frailty) · treat − frailty + 0.7 x0 + 0.3 x1 + luck

    Attributes:
        trait: "binary" (±1), "three" (−1.2, 0 or 1.2), "graded" (normal) or "none".
        persistence: The correlation of the frailty from one step to the next. A binary one flips
            with the chance (1 − persistence) / 2, and one of three is drawn anew with twice that.
        luck_persistence: The same for the reward's noise, which the logger does not see.
        response: How much the logger goes by the frailty, in log odds.
        habit: How much the logger likes to repeat an action, in log odds.
        interaction: How much more the treatment helps the frail.
        cure: The chance that a treatment brings the frailty down to −1 at the next step.
        leaving: The chance that the episode ends with a step, at a frailty of 0. Each unit of
            frailty doubles its odds.
        yes_or_no: The reward is 1 where the formula is positive, and otherwise 0.
        shown: The context. It may also have "last_reward", and "marker", which is the last step's
            frailty plus noise.
    """

    trait: str = "binary"
    persistence: float = 1.0
    luck_persistence: float = 0.0
    response: float = 1.2
    habit: float = 0.0
    interaction: float = 0.0
    cure: float = 0.0
    leaving: float = 0.0
    yes_or_no: bool = False
    shown: tuple[str, ...] = ("x0", "x1")
    horizon: int = 8
    n_actions = 2

    def __post_init__(self) -> None:
        if self.trait not in _TRAITS:
            raise ValueError(f"trait must be one of {list(_TRAITS)}, not {self.trait!r}.")

    def start(self, n: int, rng: np.random.Generator) -> Array:
        normal, x0, x1, noise, luck = rng.normal(size=(5, n))
        frailty = _TRAITS[self.trait](normal)
        no_action, no_reward = np.full(n, 0.5), np.zeros(n)
        return np.column_stack([frailty, x0, x1, frailty + noise, luck, no_action, no_reward])

    def advance(self, state: Array, action: Array, rng: np.random.Generator) -> Move:
        frailty, x0, x1, _, luck, _, _ = state.T
        n, reward = len(state), self.reward(state, action)
        following = [
            self._next_frailty(frailty, action, rng),
            _autoregression(x0, 0.7, rng),
            _autoregression(x1, 0.7, rng),
            frailty + rng.normal(size=n),
            _autoregression(luck, self.luck_persistence, rng),
            action,
            reward,
        ]
        ended = np.zeros(n, bool)
        if self.leaving:
            ended = rng.random(n) < expit(logit(self.leaving) + np.log(2) * frailty)
        return Move(np.column_stack(following), reward, ended)

    def reward(self, state: Array, action: Array | int) -> Array:
        """What `action` pays in each state, whose luck is part of it."""
        frailty, x0, x1, _, luck, _, _ = state.T
        effect = EFFECT + self.interaction * frailty
        reward = effect * action - frailty + 0.7 * x0 + 0.3 * x1 + luck
        return (reward > 0).astype(float) if self.yes_or_no else reward

    def observe(self, state: Array) -> pd.DataFrame:
        _, x0, x1, marker, _, last_action, last_reward = state.T
        columns = {"x0": x0, "x1": x1, "marker": marker}
        columns |= {"last_action": last_action, "last_reward": last_reward}
        return pd.DataFrame({name: columns[name] for name in self.shown})

    def logging(self, state: Array) -> Array:
        frailty, x0, _, _, _, last_action, _ = state.T
        treat = expit(self.response * frailty + 0.5 * x0 + self.habit * (last_action - 0.5))
        return np.column_stack([1 - treat, treat])

    def best(self, X: pd.DataFrame) -> Array:
        """Always treat, which is best as long as `interaction` is small."""
        return np.ones(len(X), int)

    def best_return(self, n: int = 50_000) -> float:
        """The return of the best policy that watches the marker of a binary frailty.

        No action moves the state, so it treats wherever the expected effect is positive, given the
        exact log odds of being frail.
        """
        rng = np.random.default_rng(0)
        state, total = self.start(n, rng), 0.0
        expected_frailty = np.tanh(state[:, 3])
        for _ in range(self.horizon):
            treat = EFFECT + self.interaction * expected_frailty > 0
            state, reward, _ = self.advance(state, treat.astype(int), rng)
            total += reward.mean()
            half_log_odds = np.arctanh(expected_frailty) + state[:, 3]
            expected_frailty = self.persistence * np.tanh(half_log_odds)
        return total

    def _next_frailty(self, frailty: Array, action: Array, rng: np.random.Generator) -> Array:
        n = len(frailty)
        if self.trait == "graded":
            following = _autoregression(frailty, self.persistence, rng)
        elif self.trait == "three":
            anew = _TRAITS["three"](rng.normal(size=n))
            following = np.where(rng.random(n) < self.persistence, frailty, anew)
        else:
            following = np.where(rng.random(n) < (1 - self.persistence) / 2, -frailty, frailty)
        if self.cure:
            following = np.where(rng.random(n) < self.cure * action, -1.0, following)
        return following


def _autoregression(values: Array, correlation: float, rng: np.random.Generator) -> Array:
    """The next of standard normal `values`, with this correlation to them."""
    return correlation * values + (1 - correlation**2) ** 0.5 * rng.normal(size=len(values))
