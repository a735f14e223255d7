"""Patients with finitely many states, in which every value is exact by dynamic programming."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import softmax

from evaluation.simulated.discrete import draw_actions
from evaluation.simulated.episodes import Array, EpisodicWorld, Move, Rule

# The best policy plans with this discount, as Oberst and Sontag's does, so that it never stalls.
PLANNING_DISCOUNT = 0.99
SEPSIS_LEVELS = {
    "heart_rate": 3,
    "blood_pressure": 3,
    "oxygen": 2,
    "glucose": 5,
    "on_antibiotics": 2,
    "on_vasopressors": 2,
    "on_ventilation": 2,
}


class Patients(EpisodicWorld):
    """A state is a row of `states`. Reaching one pays its `rewards`, and ends the stay unless that
    is 0. The logger is the best policy, with a uniform action a share `noise` of the time.

    Args:
        states: The columns of every state. One of them is `diabetic`, which never changes.
        transitions: For each action, an (S, S) matrix of probabilities.
        hidden: Leave `diabetic` out of the log. The logger still sees it.
    """

    def __init__(
        self,
        states: pd.DataFrame,
        first: Array,
        transitions: list[sparse.csr_array],
        rewards: Array,
        hidden: bool = False,
        noise: float = 0.3,
        horizon: int = 20,
    ) -> None:
        self.states, self.first, self.transitions = states, first, transitions
        self.rewards, self.hidden, self.noise = rewards, hidden, noise
        self.horizon, self.n_actions = horizon, len(transitions)

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.choice(len(self.first), n, p=self.first)

    def advance(self, state: Array, action: Array, rng: np.random.Generator) -> Move:
        following = np.empty_like(state)
        for taken in np.unique(action):
            rows = action == taken
            following[rows] = draw_actions(self.transitions[taken][state[rows]].toarray(), rng)
        return Move(following, self.rewards[following], self.rewards[following] != 0)

    def observe(self, state: Array) -> pd.DataFrame:
        seen = self.states.drop(columns="diabetic") if self.hidden else self.states
        return seen.iloc[state].reset_index(drop=True)

    def diabetic(self, state: Array) -> Array:
        return self.states["diabetic"].to_numpy()[state]

    def logging(self, state: Array) -> Array:
        return (1 - self.noise) * np.eye(self.n_actions)[self._plan[state]] + (
            self.noise / self.n_actions
        )

    def logger(self, X: pd.DataFrame) -> Array:
        return self.noisy_best(self.noise)(X)

    def best(self, X: pd.DataFrame) -> Array:
        """It needs `diabetic`. Where X lacks that, it treats everyone as not diabetic."""
        seen = pd.MultiIndex.from_frame(X.reindex(columns=self.states.columns, fill_value=0))
        return self._plan[pd.MultiIndex.from_frame(self.states).get_indexer(seen)]

    def value(self, policy: Rule | None = None, discount: float = 1.0) -> float:
        """Exact."""
        chances = self.probabilities(policy, np.arange(len(self.first)))
        values = np.zeros(len(self.first))
        for _ in range(self.horizon):
            values = np.sum(chances * self._backup(discount * values), axis=1)
        return float(self.first @ values)

    def _backup(self, values: Array) -> Array:
        """(S, K) values of each action, given those of the next state."""
        ahead = np.where(self.rewards != 0, self.rewards, values)
        return np.column_stack([matrix @ ahead for matrix in self.transitions])

    @cached_property
    def _plan(self) -> Array:
        q = np.zeros((len(self.first), self.n_actions))
        for _ in range(500):
            q = self._backup(PLANNING_DISCOUNT * q.max(axis=1))
        return q.round(9).argmax(axis=1)


def _grid(levels: dict[str, int]) -> pd.DataFrame:
    every = pd.MultiIndex.from_product([range(k) for k in levels.values()], names=list(levels))
    return every.to_frame(index=False)


def sepsis(data: Path, hidden: bool = False, noise: float = 0.3, horizon: int = 20) -> Patients:
    """Oberst and Sontag's (2019) simulator, from `data/sepsis/sepsis_mdp.npz`.

    An action is 4 × antibiotics + 2 × ventilation + vasopressors. Death pays −1, discharge 1.
    """
    with np.load(Path(data) / "sepsis" / "sepsis_mdp.npz") as model:
        moves, rewards = model["tx_mat"], np.tile(model["r_mat"][0, 0, 0], 2)
        first = (model["p_mixture"][:, None] * model["p_initial_state"]).ravel()
    transitions = [
        sparse.csr_array(sparse.block_diag([sparse.csr_array(part) for part in moves[:, action]]))
        for action in range(moves.shape[1])
    ]
    states = _grid({"diabetic": 2} | SEPSIS_LEVELS)
    return Patients(
        states,
        first,
        transitions=transitions,
        rewards=rewards,
        hidden=hidden,
        noise=noise,
        horizon=horizon,
    )


def ward(hidden: bool = False, noise: float = 0.5, horizon: int = 8) -> Patients:
    """A small relative of `sepsis` that needs no file.

    Health runs from 0 (death, −1) to 5 (discharge, 1). Action 1 helps those without fever, and
    action 2 those with it. Diabetes drags health down, and swaps the two.
    """
    states = _grid({"diabetic": 2, "fever": 2, "health": 6})
    diabetic, fever, health = states.to_numpy().T
    transitions = []
    for action in range(3):
        drift = 0.0 if action == 0 else np.where(action == 1 + (fever ^ diabetic), 0.7, -0.6)
        gap = health - (health + drift - 0.3 * diabetic)[:, None]
        chances = softmax(-(gap[:, :6] ** 2), axis=1)[:, health]
        chances *= np.where(fever == fever[:, None], 0.8, 0.2) * (diabetic == diabetic[:, None])
        transitions.append(sparse.csr_array(chances))
    first = np.isin(health, (1, 2, 3)) * np.where(diabetic, 0.3, 0.7)
    rewards = (health == 5) * 1.0 - (health == 0)
    return Patients(
        states,
        first / first.sum(),
        transitions=transitions,
        rewards=rewards,
        hidden=hidden,
        noise=noise,
        horizon=horizon,
    )
