"""Simulated logs whose actions are slates."""

from __future__ import annotations

import numpy as np
from scipy.special import expit
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

from cme.policies import PlackettLucePolicy, slate_probability
from evaluation.letor import Documents
from evaluation.simulated.discrete import Array, SimulatedLog


def draw_slates(scores: Array, length: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """A Plackett–Luce slate for each row of scores, and its probability."""
    slates = np.argsort(-(scores + rng.gumbel(size=scores.shape)), axis=1)[:, :length]
    return slates, slate_probability(scores, slates)[0]


class Recommender:
    """After Muandet et al.: 50 users, 20 items, slates of 4, and a click as the reward.

    The target ranks by user · item with half of each user's coordinates masked. The logger scales
    those scores by 0.5 · alpha, so that a negative alpha prefers what the target avoids.
    """

    length = 4

    def __init__(self, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        self.users, self.items = rng.standard_normal((50, 10)), rng.standard_normal((20, 10))
        self.masked = self.users * rng.permuted(np.tile(np.arange(10) < 5, (50, 1)), axis=1)
        self.target = PlackettLucePolicy(np.eye(10), self.items, self.length, features=self.mask)

    def mask(self, X: Array) -> Array:
        """The masked vectors of these users."""
        return self.masked[np.argmax(X[:, :1] == self.users[:, 0], axis=1)]

    def _chance(self, X: Array, slates: Array, rng: np.random.Generator) -> Array:
        return expit(
            np.sum(X * self.items[slates].mean(axis=1), axis=1) + rng.standard_normal(len(X))
        )

    def draw(self, n: int, alpha: float, seed: int) -> SimulatedLog:
        rng = np.random.default_rng(seed)
        X = self.users[rng.integers(50, size=n)]
        slates, propensity = draw_slates(0.5 * alpha * self.target.scores(X), self.length, rng)
        return SimulatedLog(
            X, slates, 1.0 * (rng.random(n) < self._chance(X, slates, rng)), propensity
        )

    def value(self, policy: PlackettLucePolicy | None = None, repeats: int = 2000) -> float:
        rng, X = np.random.default_rng(2**31), np.repeat(self.users, repeats, axis=0)
        scores = np.repeat((policy or self.target).scores(self.users), repeats, axis=0)
        slates = np.argsort(-(scores + rng.gumbel(size=scores.shape)), axis=1)[:, : self.length]
        return float(self._chance(X, slates, rng).mean())


class Ranking:
    """A search log made from judged documents.

    A ridge regression on the first half of the features picks each query's top `n_candidates`.
    The logger draws slates from them with chances rank^(−power). The target shows the best by a
    shallow tree on the second half. The reward is the slate's NDCG, or with metric="err" its ERR.
    A slate holds positions among the query's candidates.
    """

    def __init__(
        self,
        documents: Documents,
        n_candidates: int,
        length: int,
        power: float = 1.0,
        metric: str = "ndcg",
    ) -> None:
        features, relevance, query = documents
        features = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-12)
        first, second = np.array_split(features, 2, axis=1)
        picker = Ridge().fit(first, relevance).predict(first)
        ranker = (
            DecisionTreeRegressor(max_depth=3, random_state=0)
            .fit(second, relevance)
            .predict(second)
        )
        order = np.lexsort([-picker, query])
        starts, sizes = np.unique(query[order], return_index=True, return_counts=True)[1:]
        if sizes.max() < n_candidates:
            raise ValueError(f"No query has {n_candidates} documents. Ask for fewer candidates.")
        rows = order[starts[sizes >= n_candidates, None] + np.arange(n_candidates)]
        self.features, self.gains = features[rows], 2 ** relevance[rows] - 1
        self.target = np.argsort(-ranker[rows], axis=1, kind="stable")[:, :length]
        self.scores, self.metric = -power * np.log(np.arange(1, n_candidates + 1)), metric

    def reward(self, queries: Array, slates: Array) -> Array:
        gains, ranks = self.gains[queries[:, None], slates], np.arange(1, slates.shape[1] + 1)
        if self.metric == "err":
            stops = gains / (self.gains.max() + 1)
            return np.sum(stops * np.cumprod(1 - stops, axis=1) / (1 - stops) / ranks, axis=1)
        discount = 1 / np.log2(1 + ranks)
        ideal = (-np.sort(-self.gains, axis=1)[:, : len(ranks)] @ discount)[queries]
        return gains @ discount / np.where(ideal > 0, ideal, 1)

    def draw(self, n: int, seed: int) -> SimulatedLog:
        """`X` holds each row's query number."""
        rng = np.random.default_rng(seed)
        queries = rng.integers(len(self.gains), size=n)
        slates, propensity = draw_slates(np.tile(self.scores, (n, 1)), self.target.shape[1], rng)
        return SimulatedLog(queries, slates, self.reward(queries, slates), propensity)

    def value(self) -> float:
        return float(self.reward(np.arange(len(self.gains)), self.target).mean())
