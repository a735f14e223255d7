"""Where the weights start: π(a | x) / p(a | x), for each logged action and the logging policy p.

Smooth features cannot follow the sharp edge of a policy, and this ratio carries it. The weights are
balanced afterwards, so p need only be a guess.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from cme.designs.sequential.heldout import Halves
from cme.designs.sequential.steps import Steps
from cme.nuisance.regions import Regions

EXPLORATION = 0.02  # of even exploration in the guess, which bounds the starting weights
LEAST_SCORE = 0.25  # of an even share: a ridge fit says little about smaller probabilities
CALIBRATION_ROWS = 3_000  # ample for four coefficients


@dataclass(frozen=True, eq=False)
class Behaviour:
    """A model of the logging policy's K discrete actions: a softmax of four predictors.

    `coefficients` is (2, r, K): for each half of the episodes, ridge regressions of the actions'
    indicators, fitted to the other half. `regions` is a tree of the actions.
    """

    coefficients: np.ndarray
    regions: Regions

    @classmethod
    def fit(cls, states: Steps, blocks: np.ndarray, regions: Regions) -> Behaviour:
        taken = np.eye(regions.counts.shape[1], dtype=np.float32)[states.cell]
        halves = Halves.of(states, blocks, np.ones(len(states), bool))
        return cls(halves.coefficients(taken, halves.tune(taken))[:, 0], regions)

    def _predictors(self, steps: Steps, policy: np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
        """For each action, (n, K, 4): its ridge score, that score's log, its log share in the row's
        region, and its probability under the `policy`, which may share the logging policy's
        edges."""
        first, second = steps.phi[rows] @ self.coefficients.astype(steps.phi.dtype)
        scores = np.where(steps.half[rows, None], second, first)
        logs = np.log(np.maximum(scores, LEAST_SCORE / scores.shape[1]))
        shares = np.log(self.regions.shares(steps.x[rows]))
        return np.stack([scores, logs, shares, policy[rows]], axis=2, dtype=np.float32)

    def calibrate(self, steps: Steps, policy: np.ndarray) -> np.ndarray:
        """The predictors' (4,) coefficients in the softmax, by penalised likelihood."""
        rows = steps.sample(CALIBRATION_ROWS, np.random.default_rng(0))
        predictors = self._predictors(steps, policy, rows).astype(float)
        seen = predictors[np.arange(len(predictors)), steps.cell[rows]].sum(axis=0)

        def cost(beta: np.ndarray) -> tuple[float, np.ndarray]:
            """The negative log likelihood plus ½‖β‖², a row; and its gradient."""
            logits = predictors @ beta
            totals = logsumexp(logits, axis=1, keepdims=True)
            expected = np.tensordot(np.exp(logits - totals), predictors, axes=2)
            value = totals.sum() - seen @ beta + beta @ beta / 2
            return value / len(rows), (expected - seen + beta) / len(rows)

        return np.asarray(minimize(cost, np.zeros(len(seen)), jac=True).x)

    def propensities(self, steps: Steps, policy: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """The probability of each row's logged action, (n,), for `beta` from `calibrate`."""
        probabilities = softmax(
            self._predictors(steps, policy, slice(None)) @ beta.astype(np.float32), axis=1
        )
        taken = probabilities[np.arange(len(steps)), steps.cell].astype(float)
        return (1 - EXPLORATION) * taken + EXPLORATION / probabilities.shape[1]
