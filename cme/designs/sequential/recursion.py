"""The two recursions through time: values backward, and weights forward.

A row that is cut off shows a reward, and that its episode went on, but not where to. Dropping it
would over-count endings. So rewards and endings are fitted to every row, and what follows to the
linked rows alone, whose fit then stands in for the cut rows' next states.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from cme.compute.pooled import Pooled
from cme.designs.sequential.log import Bounds
from cme.designs.sequential.steady import Iterate, up_to
from cme.designs.sequential.steps import Decisions, Steps
from cme.inference.scores import effective_size

LEAST_MASS = 1e-5  # of the first step's, discounted: a step with less is not worth a pass
MOST_MASS = 10.0  # Σ|w| is held to this many times the episodes


@dataclass(frozen=True)
class Coefficients:
    """Coefficients (C, r, ...) of a fit to `every` row, and of one to the `linked` rows."""

    every: np.ndarray
    linked: np.ndarray


@dataclass(frozen=True, eq=False)
class Systems:
    """The factored ridge systems of some rows, each weighted by its `share`. They serve every step.

    `gram` and `cut_gram` are (C, r, r), of every row and of the cut ones. `every` is the system of
    all the rows, and `linked` that of the rows which show a next state.
    """

    steps: Steps
    share: np.ndarray
    gram: np.ndarray
    cut_gram: np.ndarray
    every: Pooled
    linked: Pooled

    @classmethod
    def factor(cls, steps: Steps, share: np.ndarray, penalties: np.ndarray) -> Systems:
        """Sums and factors the systems, for (n,) shares and (2, r) penalties."""
        donors = steps.gram(share * steps.donors)
        cut = steps.gram(share * steps.cut)
        gram = donors + cut + steps.gram(share * (steps.terminal & ~steps.donors))
        every = Pooled.factor(gram, penalties)
        linked = Pooled.factor(donors, penalties)
        return cls(steps, share, gram, cut_gram=cut, every=every, linked=linked)

    def backup(self, reward: np.ndarray, values: np.ndarray) -> Coefficients:
        """One Bellman backup, for each state's discounted `values` V, (n,).

        `linked` is the regression of V(next state) on the linked rows. `every` is Q: the regression
        of reward + V(next state) on every row, where a cut row takes the `linked` prediction.
        """
        steps = self.steps
        both = np.column_stack([reward, self.steps.ahead(values)])
        now, later = np.moveaxis(steps.cross(self.share[:, None] * both), 2, 0)
        onward = self.linked.solve(later)
        return Coefficients(self.every.solve(now + later + _times(self.cut_gram, onward)), onward)

    def balance(self, embedding: np.ndarray) -> Coefficients:
        """The coefficients θ of weights w = share · Φθ for which Φᵀw ≈ `embedding`, (C, r, ...).

        The `linked` coefficients give further weights, which hand the cut rows' weight on to linked
        rows like them.
        """
        every = self.every.solve(embedding)
        return Coefficients(every, self.linked.solve(_times(self.cut_gram, every)))

    def weights(self, pair: Coefficients) -> tuple[np.ndarray, np.ndarray]:
        """Each row's weight, and the mass that its state gets from the row before; both (n, m)."""
        both = self.steps.apply(np.concatenate(np.atleast_3d(pair.every, pair.linked), axis=2))
        weights, handed = np.split(self.share[:, None] * both, 2, axis=1)
        return weights, self.steps.carried(weights + handed)


def _times(matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Each cell's (r, r) matrix times its part of `right`, which is (C, r) or (C, r, m)."""
    return (matrices @ np.atleast_3d(right)).reshape(right.shape)


def backward(
    systems: Systems, policy: Decisions, bounds: Bounds, horizon: int, discount: float
) -> Coefficients:
    """Fitted Q evaluation. The last axis of the result runs from the first step to the last."""

    def backups() -> Iterator[Iterate]:
        values = np.zeros(len(systems.steps))
        for low, high in zip(bounds.low[1:], bounds.high[1:], strict=True):
            fit = systems.backup(systems.steps.reward, discount * values)
            values = policy.values(fit.every[..., None], low, high)[:, 0]
            yield Iterate(values, {"every": fit.every, "linked": fit.linked})

    by_steps_left = up_to(horizon, backups())
    return Coefficients(by_steps_left["every"][..., ::-1], by_steps_left["linked"][..., ::-1])


@dataclass(frozen=True, eq=False)
class Flow:
    """The result of the forward recursion: where a policy goes, over T steps.

    Attributes:
        coefficients: Those of the weights, (C, r, T).
        going: (T,), the share of episodes that have not ended.
        reward: (T,), the mean reward over the episodes that start.
        effective_size: (T,), the weights' effective rows.
        unsupported: (T,), the share of decisions that the log does not support.
        absolute_sum: (T,), Σ|w|. It exceeds `going` where weights are negative.
        difference: (T,), the largest standardised difference in the state after weighting.
        imbalance: (C, r), the features that the weights fail to match, discounted and summed.
        visits: (n,), the absolute mass on each row's state, summed until the recursion settles.
    """

    coefficients: Coefficients
    going: np.ndarray
    reward: np.ndarray
    effective_size: np.ndarray
    unsupported: np.ndarray
    absolute_sum: np.ndarray
    difference: np.ndarray
    imbalance: np.ndarray
    visits: np.ndarray


def forward(
    systems: Systems, policy: Decisions, unsupported: np.ndarray, horizon: int, discount: float
) -> Flow:
    """The weights at each step, from the first to the last or until no mass is left.

    The log is balanced against the first states under the policy. Each row carries its weight to
    its next state, and those states are balanced in turn. `unsupported` (n,) is the policy's
    probability, at each row's state, of an action that the log lacks there.
    """
    steps = systems.steps
    n_episodes = steps.weight @ (steps.step == 0)
    visits = np.zeros(len(steps))

    def balancings() -> Iterator[Iterate]:
        mass = (steps.step == 0) * 1.0
        for step in count():
            here = steps.weight * mass / n_episodes
            total = np.abs(here).sum()
            if discount**step * total < LEAST_MASS:
                return
            visits[:] += np.abs(here)
            embedding = policy.embed(steps.weight * mass) / max(total / MOST_MASS, 1)
            pair = systems.balance(embedding)
            weights, mass = (column[:, 0] for column in systems.weights(pair))
            weights = steps.weight * weights / n_episodes
            gaps = (weights - here).astype(steps.x.dtype) @ steps.x / max(here.sum(), LEAST_MASS)
            kept = {
                "every": pair.every,
                "linked": pair.linked,
                "imbalance": (embedding - _times(systems.gram, pair.every)) / n_episodes,
                "going": here.sum(),
                "reward": weights @ steps.reward,
                "effective_size": effective_size(weights),
                "unsupported": np.abs(here) @ unsupported / total,
                "absolute_sum": np.abs(weights).sum(),
                "difference": float(np.abs(gaps).max()),
            }
            yield Iterate(mass, kept)

    by_step = up_to(horizon, balancings())
    coefficients = Coefficients(by_step.pop("every"), by_step.pop("linked"))
    imbalance = by_step.pop("imbalance") @ discount ** np.arange(len(by_step["going"]))
    return Flow(coefficients=coefficients, imbalance=imbalance, visits=visits, **by_step)
