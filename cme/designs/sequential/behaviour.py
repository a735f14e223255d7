"""Where the weights start: π(a | x) / p(a | x), for each logged action and the logging policy p.

Smooth features cannot follow the sharp edge of a policy, and this ratio carries it. The weights are
balanced afterwards, which mends the smooth part of p's error. What p misses of the logging policy's
own edges stays, and biases the estimate where Q is rough at the same places.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax
from sklearn.ensemble import ExtraTreesClassifier

from cme.designs.sequential.heldout import Halves
from cme.designs.sequential.state.metric import Metric
from cme.designs.sequential.steps import Steps
from cme.nuisance.regions import Regions

EXPLORATION = 0.02  # of even exploration in the guess, which bounds the starting weights
LEAST_SCORE = 0.25  # of an even share: a ridge fit says little about smaller probabilities
CALIBRATION_ROWS = 3_000  # ample for a few coefficients
TREES, LEAF_ROWS = 20, 10  # a leaf also has a row for each action
FOREST_ROWS = 20_000
FOREST_DIRECTIONS = 4  # of the metric's; along more, the rows are too sparse to trace an edge


@dataclass(frozen=True, eq=False)
class ActionForests:
    """For each half of the episodes, a forest of the actions that is fitted to the other half.

    It splits along the `metric`'s leading directions. An edge of the logging policy that lies along
    others does not bear on what is earned.
    """

    metric: Metric
    forests: list[ExtraTreesClassifier]
    n_actions: int

    @classmethod
    def fit(cls, steps: Steps, metric: Metric, *, order: np.ndarray, seed: int) -> ActionForests:
        """From the first rows of a random `order`."""
        coordinates = metric.coordinates(steps)[:, :FOREST_DIRECTIONS]
        n_actions = len(steps.cells)
        forests = []
        for half in 0, 1:
            rows = order[steps.half[order] != half][: FOREST_ROWS // 2]
            rows = rows if len(rows) else order  # one long episode may be all that is held
            forest = ExtraTreesClassifier(
                n_estimators=TREES,
                min_samples_leaf=max(LEAF_ROWS, n_actions),
                max_features=None,
                random_state=seed,
            )
            forests.append(forest.fit(coordinates[rows], steps.cell[rows]))
        return cls(metric, forests, n_actions)

    def shares(self, steps: Steps, rows: slice | np.ndarray) -> np.ndarray:
        """(n, K): how often each action was taken near each of the `rows`."""
        coordinates = self.metric.coordinates(steps)[rows, :FOREST_DIRECTIONS]
        shares = np.zeros((len(coordinates), self.n_actions), np.float32)
        for half, forest in enumerate(self.forests):
            if (is_own := steps.half[rows] == half).any():
                shares[np.ix_(is_own, forest.classes_)] = forest.predict_proba(coordinates[is_own])
        return shares


@dataclass(frozen=True, eq=False)
class Behaviour:
    """A model of the logging policy's K discrete actions: a softmax of six predictors.

    `coefficients` is (2, r, K): for each half of the episodes, ridge regressions of the actions'
    indicators, fitted to the other half. `regions` is a tree of the actions.
    """

    coefficients: np.ndarray
    regions: Regions
    forests: ActionForests

    @classmethod
    def fit(
        cls, states: Steps, blocks: np.ndarray, regions: Regions, forests: ActionForests
    ) -> Behaviour:
        taken = np.eye(regions.counts.shape[1], dtype=np.float32)[states.cell]
        halves = Halves.of(states, blocks, np.ones(len(states), bool))
        return cls(halves.coefficients(taken, halves.tune(taken))[:, 0], regions, forests)

    def _predictors(self, steps: Steps, policy: np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
        """For each action, (n, K, 6): its ridge score, and that score's log; its log share in the
        row's region; its share nearby, and whether that is the largest, as a logging policy is
        often a rule with noise; and its probability under the `policy`, which may share that rule's
        edges."""
        first, second = steps.phi[rows] @ self.coefficients.astype(steps.phi.dtype)
        scores = np.where(steps.half[rows, None], second, first)
        logs = np.log(np.maximum(scores, LEAST_SCORE / scores.shape[1]))
        shares = np.log(self.regions.shares(steps.x[rows]))
        nearby = self.forests.shares(steps, rows)
        is_commonest = nearby == nearby.max(axis=1, keepdims=True)
        predictors = [scores, logs, shares, nearby, is_commonest, policy[rows]]
        return np.stack(predictors, axis=2, dtype=np.float32)

    def calibrate(self, steps: Steps, policy: np.ndarray) -> np.ndarray:
        """The predictors' (6,) coefficients in the softmax, by penalised likelihood."""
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
