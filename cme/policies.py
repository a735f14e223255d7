"""Stochastic policies: a sampler, three parametric families, and the protocol for your own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from math import perm
from typing import Any, ClassVar, Protocol

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import BaseEstimator

from cme.compute.backend import to_host
from cme.data.columns import MOST_LISTED, ColumnLike, check_aligned, numbers, to_pandas
from cme.data.table import TableLike
from cme.errors import InputError, Row

__all__ = [
    "ActionDraws",
    "GaussianPolicy",
    "ParametricPolicy",
    "PlackettLucePolicy",
    "Sampler",
    "SoftmaxPolicy",
]


PolicyLike = Any
"""A policy in any of the forms that `PolicyEvaluator` lists."""

ROUNDED, EXACT = 1.001e-3, 1e-12  # how far from 1 a row may sum: in a rounded export, and as it is


def check_probabilities(values: ColumnLike) -> np.ndarray:
    """(n, K) probabilities. Rows within 0.001 of 1, as rounded exports are, are rescaled."""
    array = numbers(values, "policy", "Give probabilities.")
    totals = array.sum(axis=1, keepdims=True)
    bad = (np.abs(totals[:, 0] - 1) > ROUNDED) | (array.min(axis=1) < 0)
    if bad.any():
        row = bad.argmax()
        names = list(getattr(values, "columns", ()))
        named = f" (these are for {', '.join(map(repr, names[:MOST_LISTED]))})" if names else ""
        raise InputError(
            "The policy's probabilities must be at least 0 and sum to 1, but those in ",
            Row(int(row)),
            f" sum to {totals[row, 0]:.6g} and the least is {array[row].min():.3g}. "
            f"Give a column for each action that it takes{named}; if they are weights, divide "
            "each row by its sum.",
            argument="policy",
        )
    return array if np.allclose(totals, 1, rtol=0, atol=EXACT) else array / totals


def returned(values: ColumnLike, X: TableLike) -> ColumnLike:
    """The values that a function of X gave, checked to be aligned with X.

    A default index matches by position; any other must be X's.
    """
    values = to_pandas(values)
    indexed = all(isinstance(side, pd.Series | pd.DataFrame) for side in (values, X))
    if indexed and not values.index.equals(pd.RangeIndex(len(values))):
        check_aligned(len(X), X=X, policy=values)
    return values


def applied(function: Callable[[TableLike], ColumnLike], X: TableLike) -> ColumnLike:
    """function(X). A scikit-learn model's method cannot read a device's rows, and gets a copy."""
    on_host = isinstance(getattr(function, "__self__", None), BaseEstimator)
    return function(to_host(X) if on_host else X)


class ActionDraws:
    """Several actions for each row, (n, S, ...), with their (n, S) probabilities.

    Without probabilities, they are taken as independent samples. `names` labels the dimensions
    of a dose.

    Examples:
        >>> ActionDraws([["call", "none"], ["call", "call"]]).probabilities
        array([[0.5, 0.5],
               [0.5, 0.5]])
    """

    def __init__(
        self, actions: ColumnLike, probabilities: ColumnLike = None, names: ColumnLike = None
    ) -> None:
        self.actions = np.asarray(to_host(actions))
        self.names = names
        shape = self.actions.shape[:2]
        if len(shape) < 2 or (probabilities is not None and np.shape(probabilities) != shape):
            raise ValueError("Draws need actions of shape (n, S, ...) and probabilities of (n, S).")
        self.sampled = probabilities is None
        self.probabilities = (
            np.full(shape, 1 / shape[1])
            if probabilities is None
            else check_probabilities(probabilities)
        )

    def advantages(self, values: np.ndarray) -> np.ndarray:
        """(n, S) values less their row's mean. A sample is left out of its own mean, which keeps
        a gradient unbiased."""
        count = values.shape[1]
        if count == 1:
            return values
        centred = values - np.sum(self.probabilities * values, axis=1, keepdims=True)
        return centred * count / (count - self.sampled)


class ParametricPolicy(Protocol):
    """What `PolicyEvaluator.gradient` needs of a policy."""

    parameters: np.ndarray

    def draw(self, X: TableLike, rng: np.random.Generator) -> ActionDraws:
        """Actions that stand for π(·|x) on each row: all of them, quadrature nodes or samples."""

    def score(self, X: TableLike, actions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Σᵢₛ weights[i, s] ∇ log π(actions[i, s] | xᵢ), shaped like `parameters`."""


@dataclass
class Sampler:
    """A stochastic rule. `function(X, rng)` returns one action for each row; it is called
    `n_draws` times.

    Examples:
        >>> coin = Sampler(lambda X, rng: rng.choice(["call", "none"], len(X)), n_draws=4)
        >>> coin.draw(np.zeros((10, 2)), np.random.default_rng(0)).actions.shape
        (10, 4)
    """

    function: Callable[[TableLike, np.random.Generator], ColumnLike]
    n_draws: int = 16

    def draw(self, X: TableLike, rng: np.random.Generator) -> ActionDraws:
        draws = [returned(self.function(X, rng), X) for _ in range(self.n_draws)]
        if not draws or np.ndim(draws[0]) == 0:
            raise ValueError(
                "A Sampler needs n_draws ≥ 1, and a function that gives an action a row."
            )
        return ActionDraws(np.stack(draws, axis=1), names=getattr(draws[0], "columns", None))


@dataclass(eq=False)
class _Linear:
    """A policy whose scores are features(x) @ parameters."""

    parameters: np.ndarray

    @property
    def _theta(self) -> np.ndarray:
        return np.asarray(to_host(self.parameters))

    def _design(self, X: TableLike) -> np.ndarray:
        """(n, d): features(X), or X itself if the policy has no `features`."""
        features = getattr(self, "features", None)
        design = numbers(applied(features, X) if features else X, "X", "Give the policy features=.")
        design = design.reshape(len(design), -1)
        if design.shape[1] != len(self._theta):
            raise ValueError(
                f"The policy's parameters have {len(self._theta)} rows, but its features have "
                f"{design.shape[1]} columns. Give one row for each; there is no intercept."
            )
        return design


@dataclass(eq=False)
class SoftmaxPolicy(_Linear):
    """π(a|x) ∝ exp(features(x) · parameters[:, a]), with `parameters` of shape (d, K).

    `actions` names the columns. Left out, they are the evaluator's `actions_`.

    Examples:
        >>> policy = SoftmaxPolicy(np.array([[np.log(3), 0]]), actions=["call", "none"])
        >>> policy.predict_proba([[1.0]]), policy.predict([[1.0], [-1.0]]).tolist()
        (array([[0.75, 0.25]]), ['call', 'none'])
    """

    actions: ColumnLike = None
    features: Callable[[TableLike], TableLike] | None = None
    action_type: ClassVar[str] = "discrete"

    def predict_proba(self, X: TableLike) -> np.ndarray:
        if np.ndim(self.parameters) != 2:
            raise ValueError("A softmax's parameters must have shape (features, actions).")
        return softmax(self._design(X) @ self._theta, axis=1)

    def _labels(self) -> np.ndarray:
        count = np.shape(self.parameters)[1]
        actions = to_host(self.actions)
        if actions is not None and len(actions) != count:
            raise ValueError(f"The policy has {count} columns for {len(actions)} actions.")
        return np.arange(count) if actions is None else np.asarray(actions)

    def predict(self, X: TableLike) -> np.ndarray:
        return self._labels()[self.predict_proba(X).argmax(axis=1)]

    def draw(self, X: TableLike, rng: np.random.Generator) -> ActionDraws:
        probabilities = self.predict_proba(X)
        return ActionDraws(np.broadcast_to(self._labels(), probabilities.shape), probabilities)

    def score(self, X: TableLike, actions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Σᵢₛ weights[i, s] ∇ log π, where ∇ log π(a|x) = features(x) (one-hot a − π(·|x))ᵀ."""
        taken = np.column_stack([np.sum(weights * (actions == a), axis=1) for a in self._labels()])
        expected = self.predict_proba(X) * weights.sum(axis=1, keepdims=True)
        return self._design(X).T @ (taken - expected)


@dataclass(eq=False)
class GaussianPolicy(_Linear):
    """dose ~ N(features(x) · parameters, scale²), with `parameters` of shape (d,) or (d, p).

    Examples:
        >>> GaussianPolicy(np.array([2.0, 1.0]), scale=0.5).predict([[1, 3]])  # the mean dose
        array([5.])
    """

    scale: float | np.ndarray = 1.0
    features: Callable[[TableLike], TableLike] | None = None
    n_draws: int = 12
    action_type: ClassVar[str] = "continuous"

    def predict(self, X: TableLike) -> np.ndarray:
        return self._design(X) @ self._theta

    def draw(self, X: TableLike, rng: np.random.Generator) -> ActionDraws:
        """Gauss–Hermite nodes for one dose; mirrored samples for several."""
        scale = np.asarray(to_host(self.scale))
        if not np.all(scale > 0):
            raise ValueError("scale must be positive. For a deterministic rule, pass its .predict.")
        mean = self.predict(X)[:, None]
        if mean[0].size == 1:
            nodes, mass = np.polynomial.hermite_e.hermegauss(self.n_draws)
            doses = mean + scale * nodes.reshape(-1, *mean.shape[2:])
            return ActionDraws(doses, np.broadcast_to(mass / mass.sum(), doses.shape[:2]))
        noise = rng.standard_normal((len(mean), (self.n_draws + 1) // 2, mean.shape[2]))
        doses = mean + scale * np.concatenate([noise, -noise], axis=1)
        return ActionDraws(doses, np.full(doses.shape[:2], 1 / doses.shape[1]))

    def score(self, X: TableLike, actions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Σᵢₛ weights[i, s] ∇ log π, where ∇ log π(a|x) = features(x) (a − mean)ᵀ / scale²."""
        slopes = (actions - self.predict(X)[:, None]) / np.square(to_host(self.scale))
        return self._design(X).T @ np.einsum("ns,ns...->n...", weights, slopes)


@dataclass(eq=False)
class PlackettLucePolicy(_Linear):
    """Slates drawn without replacement, by the scores features(x) · parameters · item.

    `parameters` is (d, m). `item_features` is (n_items, m), a data frame indexed by item id, or
    (n, n_items, m). If there are at most `n_draws` possible slates, all are listed exactly.

    Examples:
        >>> items = pd.DataFrame({"price": [5, 9, 7]}, index=["a", "b", "c"])
        >>> PlackettLucePolicy(np.ones((1, 1)), items, length=2).predict([[1], [-1]]).tolist()
        [['b', 'c'], ['a', 'c']]
    """

    item_features: TableLike
    length: int
    features: Callable[[TableLike], TableLike] | None = None
    n_draws: int = 16
    action_type: ClassVar[str] = "slate"

    def _items(self) -> tuple[np.ndarray, np.ndarray]:
        """The items' features as numbers, and their ids."""
        items = numbers(self.item_features, "item_features")
        if items.ndim < 2:
            raise ValueError("item_features must have a row for each item, and a column or more.")
        n_items, width = items.shape[-2:]
        if np.shape(self.parameters)[1:] != (width,) or not 0 < self.length <= n_items:
            raise ValueError(
                f"With {n_items} items of {width} features, parameters must have shape "
                f"(d, {width}) and length be from 1 to {n_items}."
            )
        named = isinstance(self.item_features, pd.DataFrame)
        return items, self.item_features.index.to_numpy() if named else np.arange(n_items)

    def scores(self, X: TableLike) -> np.ndarray:
        """Each item's score on each row, (n, n_items)."""
        items, _ = self._items()
        tastes = self._design(X) @ self._theta  # (n, m)
        return (items @ tastes[:, :, None])[:, :, 0]

    def predict(self, X: TableLike) -> np.ndarray:
        """(n, length): the ids of each row's likeliest slate."""
        _, ids = self._items()
        return ids[self._top(self.scores(X))]

    def _top(self, scores: np.ndarray) -> np.ndarray:
        """(n, length): the positions of each row's highest scores, in order."""
        return np.argsort(-scores, axis=1)[:, : self.length]

    def draw(self, X: TableLike, rng: np.random.Generator) -> ActionDraws:
        """Every slate with its probability, if they are few; else samples, by Gumbel noise."""
        scores = self.scores(X)
        _, ids = self._items()
        if perm(len(ids), self.length) > self.n_draws:
            noisy = (scores + rng.gumbel(size=scores.shape) for _ in range(self.n_draws))
            return ActionDraws(ids[np.stack([self._top(each) for each in noisy], axis=1)])
        every = np.array(list(permutations(range(len(ids)), self.length)))
        slates = np.broadcast_to(every, (len(scores), *every.shape))
        chances = [slate_probability(scores, slates[:, s])[0] for s in range(len(every))]
        return ActionDraws(ids[slates], np.column_stack(chances))

    def score(self, X: TableLike, actions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Σᵢₛ weights[i, s] ∇ log π, by the chain rule through the items' scores."""
        items, ids = self._items()
        scores = self.scores(X)
        order = np.argsort(ids)
        slates = order[np.searchsorted(ids[order], actions)]  # positions in place of ids
        slopes = np.zeros_like(scores)
        for s in range(slates.shape[1]):
            slopes += weights[:, s, None] * slate_probability(scores, slates[:, s])[1]
        return self._design(X).T @ (slopes[:, None, :] @ items)[:, 0]


def slate_probability(scores: np.ndarray, slates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each slate's Plackett–Luce probability (n,), and the gradient of its log in the scores.

    `scores` is (n, n_items), and `slates` (n, length) holds positions among the items.
    """
    rows = np.arange(len(scores))
    remaining = scores.astype(float)
    probability = np.ones(len(scores))
    gradient = np.zeros_like(remaining)
    for item in slates.T:
        next_item = softmax(remaining, axis=1)
        probability *= next_item[rows, item]
        gradient -= next_item
        gradient[rows, item] += 1
        remaining[rows, item] = -np.inf
    return probability, gradient
