"""The usual answers for episodes with discrete actions, to cross-check the sequential estimators.

Each takes the long table that `SequentialEvaluator` does, with numeric columns, and actions
numbered from 0. A `policy` is the (n, K) array of its probabilities on the table's rows.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from cme.data.timeline import Chronology

# Half of scikit-learn's trees at twice its rate, since every step needs a fit of its own.
BOOSTING = {"max_iter": 50, "learning_rate": 0.2, "max_bins": 63, "early_stopping": False}


class EpisodeBaselines:
    """Importance sampling, fitted Q evaluation and behaviour cloning, on one log.

    Examples:
        >>> action = np.array([0, 0, 0, 1, 1, 0, 1, 1])  # all four episodes of two steps; 1 pays 1
        >>> episode, step = np.divmod(np.arange(8), 2)
        >>> baselines = EpisodeBaselines(step, action, action, episode, step)
        >>> baselines.importance_sampling(np.tile([0, 1], (8, 1)), propensity=np.full(8, 0.5))
        2.0
    """

    def __init__(
        self,
        X: ArrayLike,
        y: ArrayLike,
        action: ArrayLike,
        episode: ArrayLike,
        step: ArrayLike,
        terminal: ArrayLike | None = None,
        horizon: int | None = None,
        discount: float = 1.0,
    ) -> None:
        self.time = Chronology.check(episode, step, terminal)
        order = self.time.order  # by episode, and then by step
        self.x = np.asarray(X, float).reshape(np.size(y), -1)[order]
        self.y = np.asarray(y, float)[order]
        self.action = np.asarray(action)[order]
        self.horizon = self.time.horizon(horizon)
        self.discount = discount

    def importance_sampling(
        self, policy: np.ndarray, propensity: ArrayLike, weighted: bool = True
    ) -> float:
        """Per-decision importance sampling (Precup, Sutton and Singh 2000).

        The value is Σₜ γᵗ Σᵢ wᵢₜ rᵢₜ / Nₜ, where wᵢₜ is the product of episode i's ratios π / p
        up to step t. Nₜ is Σᵢ wᵢₜ if `weighted`, and else the number of episodes. An episode that
        is over keeps its weight, so one that is cut off before the horizon counts as ended.
        """
        time = self.time
        ratios = policy[time.order, self.action] / np.asarray(propensity)[time.order]
        weights, value = np.ones(len(time.names)), 0.0
        for step in range(self.horizon):
            episodes = np.flatnonzero(time.lengths > step)
            rows = time.starts[episodes] + step
            weights[episodes] *= ratios[rows]
            total = (weights.sum() or 1.0) if weighted else len(weights)
            value += self.discount**step * weights[episodes] @ self.y[rows] / total
        return float(value)

    def fitted_q(self, policy: np.ndarray, seed: int = 0) -> float:
        """Fitted Q evaluation (Le, Voloshin and Yue 2019) by gradient boosting, on the rows that
        are not cut off. Each step draws the next action afresh; the first takes its expectation."""
        time = self.time
        policy = policy[time.order]
        rng = np.random.default_rng(seed)
        has_next = np.append(np.diff(time.episode) == 0, False)
        usable = has_next | time.terminal | (self.horizon == 1)
        model = HistGradientBoostingRegressor(
            **BOOSTING, categorical_features=[self.x.shape[1]], random_state=seed
        )
        values = np.zeros(len(self.y))  # of each row's state, under the policy
        for _ in range(self.horizon):
            target = self.y + self.discount * has_next * np.roll(values, -1)
            model.fit(np.column_stack([self.x, self.action])[usable], target[usable])
            drawn = rng.multinomial(1, policy).argmax(axis=1)
            values = model.predict(np.column_stack([self.x, drawn]))

        first_states = self.x[time.starts]
        q = [
            model.predict(np.column_stack([first_states, np.full(len(first_states), action)]))
            for action in range(policy.shape[1])
        ]
        return float(np.mean(np.sum(policy[time.starts].T * q, axis=0)))

    def cloning(self, seed: int = 0) -> HistGradientBoostingClassifier:
        """A model whose `predict` gives the logger's likeliest action, from an array of states."""
        model = HistGradientBoostingClassifier(max_iter=30, min_samples_leaf=50, random_state=seed)
        return model.fit(self.x, self.action)
