"""A labelled table as a log: the action is a label, and the reward is 1 if it is right."""

from __future__ import annotations

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import StandardScaler

from evaluation.simulated.discrete import Array, SimulatedLog, draw_actions


class Classes:
    """Logs with 0.7 · weak + 0.3 · uniform; the target is 0.9 · strong + 0.1 · uniform.

    Both classifiers are fitted on 30% of the rows, and the rest are the contexts of every draw.
    `weak` is "linear" or "forest".
    """

    def __init__(self, X: Array, labels: Array, weak: str = "linear", seed: int = 0) -> None:
        levels, codes = np.unique(labels, return_inverse=True)
        X = StandardScaler().fit_transform(X)
        train, rest = np.split(np.random.default_rng(seed).permutation(len(X)), [3 * len(X) // 10])
        models = {
            "linear": RidgeClassifier(),
            "forest": RandomForestClassifier(10, max_depth=3, random_state=seed),
            "strong": RandomForestClassifier(100, random_state=seed),
        }

        def soften(name: str, share: float) -> Array:
            predicted = models[name].fit(X[train], codes[train]).predict(X[rest])
            return share * np.eye(len(levels))[predicted] + (1 - share) / len(levels)

        self.X, self.labels = X[rest], codes[rest]
        self.logging, self.target = soften(weak, 0.7), soften("strong", 0.9)

    def draw(self, seed: int) -> SimulatedLog:
        action = draw_actions(self.logging, np.random.default_rng(seed))
        propensity = self.logging[np.arange(len(action)), action]
        return SimulatedLog(self.X, action, (action == self.labels).astype(float), propensity)

    def value(self) -> float:
        return float(self.target[np.arange(len(self.X)), self.labels].mean())
