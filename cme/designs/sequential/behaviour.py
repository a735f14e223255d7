"""Where the weights start: the policy's probability of each logged action, over the logger's.

Smooth features cannot follow the sharp edge of a policy, and this ratio carries it. The weights
are balanced afterwards, so the logger's probability need only be a guess.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from cme.compute.ridge import Ridge
from cme.designs.sequential.heldout import Halves
from cme.designs.sequential.steps import Steps
from cme.nuisance.regions import Regions

EXPLORATION = 0.02  # of even exploration in the guess, which bounds the starting weights
LEAST_SCORE = 0.25  # of an even share: a ridge fit says little about smaller probabilities
CALIBRATION_ROWS, NEWTON_STEPS = 3_000, 8  # ample for four coefficients


@dataclass(frozen=True, eq=False)
class Behaviour:
    """Clues to the logger's discrete actions. `coefficients` is (2, r, K): for each half, ridge
    regressions of the actions' indicators on the other."""

    coefficients: np.ndarray
    regions: Regions

    @classmethod
    def fit(cls, states: Steps, blocks: np.ndarray, regions: Regions) -> Behaviour:
        taken = np.eye(regions.counts.shape[1], dtype=np.float32)[states.cell]
        halves = Halves.of(states, blocks, np.ones(len(states), bool))
        return cls(halves.coefficients(taken, halves.tune(taken))[:, 0], regions)

    def _clues(self, steps: Steps, policy: np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
        """(n, K, 4). A policy near the logger is itself a clue, and shares its edges."""
        first, second = steps.phi[rows] @ self.coefficients.astype(steps.phi.dtype)
        scores = np.where(steps.half[rows, None], second, first)
        logs = np.log(np.maximum(scores, LEAST_SCORE / scores.shape[1]))
        shares = np.log(self.regions.shares(steps.x[rows]))
        return np.stack([scores, logs, shares, policy[rows]], axis=2, dtype=np.float32)

    def calibrate(self, steps: Steps, policy: np.ndarray) -> np.ndarray:
        """The clues' coefficients in a softmax, by penalised likelihood."""
        rows = steps.sample(CALIBRATION_ROWS, np.random.default_rng(0))
        clues = self._clues(steps, policy, rows).astype(float)
        seen, flat = clues[np.arange(len(clues)), steps.cell[rows]], clues.reshape(-1, 4)

        def cost(mix: np.ndarray) -> float:
            return float(np.sum(logsumexp(clues @ mix, axis=1) - seen @ mix) + mix @ mix / 2)

        mix = np.zeros(4)
        for _ in range(NEWTON_STEPS):
            chances = softmax(clues @ mix, axis=1)
            means = np.einsum("nk,nkj->nj", chances, clues)
            curvature = (flat.T * chances.ravel()) @ flat - means.T @ means
            move = Ridge.factor(curvature, 1.0).solve(np.sum(seen - means, axis=0) - mix)
            mix = min((mix + length * move for length in (1, 0.25, 0)), key=cost)
        return mix

    def propensities(self, steps: Steps, policy: np.ndarray, mix: np.ndarray) -> np.ndarray:
        """Of the rows' logged actions."""
        chances = softmax(self._clues(steps, policy, slice(None)) @ mix.astype(np.float32), axis=1)
        taken = chances[np.arange(len(steps)), steps.cell].astype(float)
        return (1 - EXPLORATION) * taken + EXPLORATION / chances.shape[1]
