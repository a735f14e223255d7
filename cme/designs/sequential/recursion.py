"""The two recursions through time: values backward, and weights forward.

A row that is cut off shows a reward, and that its episode went on, but not where to. Dropping it
would over-count endings. So rewards and endings are fitted to every row, and what follows to the
linked rows alone, whose fit then stands in for the cut rows' next states.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.pooled import Pooled
from cme.designs.sequential.log import Bounds
from cme.designs.sequential.steps import Decisions, Steps
from cme.inference.scores import effective_size

SPENT = 1e-5  # steps that keep less of the first step's mass, discounted, are not worth a pass
RUNAWAY = 10.0  # weights whose sizes sum to this many times the episodes are held there


@dataclass(frozen=True)
class Pair:
    """Coefficients (C, r, ...) of a fit to `every` row, and of one to the `linked` rows."""

    every: np.ndarray
    linked: np.ndarray

    @classmethod
    def stack(cls, pairs: list[Pair]) -> Pair:
        return cls(np.stack([p.every for p in pairs], -1), np.stack([p.linked for p in pairs], -1))


@dataclass(frozen=True, eq=False)
class Systems:
    """The ridge systems of some rows, each row counting by its `share`. They serve every step."""

    steps: Steps
    share: np.ndarray
    gram: np.ndarray
    cut_gram: np.ndarray
    every: Pooled
    linked: Pooled

    @classmethod
    def factor(cls, steps: Steps, share: np.ndarray, penalties: np.ndarray) -> Systems:
        donors, cut = steps.gram(share * steps.donors), steps.gram(share * steps.cut)
        gram = donors + cut + steps.gram(share * (steps.terminal & ~steps.donors))
        every, linked = Pooled.factor(gram, penalties), Pooled.factor(donors, penalties)
        return cls(steps, share, gram, cut_gram=cut, every=every, linked=linked)

    def backup(self, reward: np.ndarray, values: np.ndarray) -> Pair:
        """Q, fitted to the reward plus the next state's value; and that value alone, given that
        the episode goes on."""
        steps, both = self.steps, np.column_stack([reward, self.steps.ahead(values)])
        now, later = np.moveaxis(steps.cross(self.share[:, None] * both), 2, 0)
        onward = self.linked.solve(later)
        return Pair(self.every.solve(now + later + _times(self.cut_gram, onward)), onward)

    def balance(self, embedding: np.ndarray) -> Pair:
        """The weights that give the rows these summed features; and those that hand the cut rows'
        weight on to linked rows like them."""
        every = self.every.solve(embedding)
        return Pair(every, self.linked.solve(_times(self.cut_gram, every)))

    def weights(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        """Each row's weight, and the mass that it carries to its next state."""
        both = self.steps.apply(np.concatenate(np.atleast_3d(pair.every, pair.linked), axis=2))
        own, handed = np.split(self.share[:, None] * both, 2, axis=1)
        return own, self.steps.carried(own + handed)


def _times(matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (matrices @ np.atleast_3d(right)).reshape(right.shape)


def backward(
    systems: Systems, policy: Decisions, bounds: Bounds, horizon: int, discount: float
) -> Pair:
    """Fitted Q evaluation. The last axis of the result runs from the first step to the last."""
    fits, values = [], np.zeros(len(systems.steps))
    for left in range(1, horizon + 1):
        fits.append(systems.backup(systems.steps.reward, discount * values))
        values = policy.values(fits[-1].every[..., None], bounds.low[left], bounds.high[left])[:, 0]
    return Pair.stack(fits[::-1])


@dataclass(frozen=True, eq=False)
class Flow:
    """Where a policy goes. `coefficients` give the weights; the other arrays have an entry a step.

    `going` and `reward` are means over the episodes that start. `unsupported` is a share of the
    decisions, `swing` the weights' summed sizes, and `difference` the largest standardised one
    between the weighted rows' states and the policy's. `imbalance` is the features that the weights
    fail to match, discounted and summed over the steps.
    """

    coefficients: Pair
    going: np.ndarray
    reward: np.ndarray
    effective_size: np.ndarray
    unsupported: np.ndarray
    swing: np.ndarray
    difference: np.ndarray
    imbalance: np.ndarray


def forward(
    systems: Systems, policy: Decisions, unsupported: np.ndarray, horizon: int, discount: float
) -> Flow:
    """Balance the log against the first states under the policy, carry each row's weight to its
    next state, and repeat. It stops early when nothing is left."""
    steps, pairs, table = systems.steps, [], []
    mass, imbalance = (steps.step == 0) * 1.0, np.zeros(systems.gram.shape[:2])
    episodes = steps.weight @ mass
    for step in range(horizon):
        here = steps.weight * mass / episodes
        if discount**step * np.abs(here).sum() < SPENT:
            break
        embedding = policy.embed(steps.weight * mass) / max(np.abs(here).sum() / RUNAWAY, 1)
        pairs.append(systems.balance(embedding))
        own, mass = (column[:, 0] for column in systems.weights(pairs[-1]))
        weights = steps.weight * own / episodes
        imbalance += discount**step * (embedding - _times(systems.gram, pairs[-1].every)) / episodes
        lacking = np.abs(here) @ unsupported / np.abs(here).sum()
        size, swing = effective_size(weights), np.abs(weights).sum()
        gaps = (weights - here).astype(steps.x.dtype) @ steps.x / max(here.sum(), SPENT)
        table.append((here.sum(), weights @ steps.reward, size, lacking, swing, np.abs(gaps).max()))
    going, reward, sizes, shares, swings, differences = np.transpose(table)
    return Flow(
        coefficients=Pair.stack(pairs),
        going=going,
        reward=reward,
        effective_size=sizes,
        unsupported=shares,
        swing=swings,
        difference=differences,
        imbalance=imbalance,
    )
