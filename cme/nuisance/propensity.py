"""The logger's propensities for discrete actions, estimated from the sums already at hand.

Ridge regressions of the actions' indicators give scores, and the estimate is a softmax of them
mixed with even exploration. It only sets where the weights start: they are balanced afterwards.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax

from cme.compute.backend import double, exp_in_place, to_host
from cme.compute.blocks import one_blas_thread
from cme.compute.crossfit import CrossFit
from cme.compute.design import PerRow
from cme.compute.products import Block, Split
from cme.features.adaptive import INTERCEPT
from cme.nuisance.featured import FeaturedLog, SampleDesign

CALIBRATION_ROWS, CALIBRATION_SCORES = 10_000, 1_000_000  # ample for the softmax's two numbers
SHARPNESS = (0.0, 60.0)  # at the top, the softmax of scores in [0, 1] is a step
LOG_ODDS_OF_EXPLORING = (-4.0, 3.0)  # the least exploration, 1.8%, bounds the starting weights
LONGEST_LEAD = 50.0  # in log odds: it leaves the exploration alone, and fits in float32
FIRST_TRY = (4.0, -2.0)  # near a logistic logger's: a unit of probability is 4 of log odds
CONVERGED = 1e-12  # tight, so that blocks of any size give one answer


@dataclass(frozen=True)
class PropensityModel:
    """`coefficients` is (folds, r, actions): for each fold, the fit to the others."""

    coefficients: np.ndarray
    sharpness: float
    exploration: float

    @classmethod
    def fit(
        cls, sums: CrossFit, sample: Block, action: np.ndarray, folds: Split, weights: np.ndarray
    ) -> PropensityModel:
        """`sums` are the whole log's. The other arguments are a sample of its rows."""
        pooled = CrossFit(sums.gram.sum(axis=1, keepdims=True), sums.blocks)
        # The first feature is constant, so a cell's first row holds Φᵀ(its indicator).
        cross = sums.gram[:, None, :, 0].swapaxes(2, 3) / INTERCEPT
        n_rows = cross[:, :, 0].sum() / INTERCEPT  # and the indicators' summed squares
        penalties = pooled.tune(cross, square=n_rows, n_rows=round(n_rows))
        coefficients = pooled.coefficients(cross, penalties)[:, 0]
        return cls(coefficients, *_calibrate(sample.apply(coefficients, folds), action, weights))

    def of_all(self, block: Block, folds: Split) -> PerRow:
        """(n, K), by the fit that never saw each row's fold."""
        greedy = softmax(block.apply(self.sharpness * self.coefficients, folds), axis=1)
        return PerRow([(1 - self.exploration) * greedy + self.exploration / greedy.shape[1]])

    def held_out(self, block: Block, action: np.ndarray, folds: Split) -> PerRow:
        """The propensity of each row's action, by the fit that never saw its fold."""
        if "propensities" not in block.kept:  # policies share them
            xp, put = block.featurizer.backend.xp, block.featurizer.backend.put
            scores = block.predict(self.sharpness * self.coefficients, folds)
            lead = scores - xp.take_along_axis(scores, put(action[:, None], "int64"), axis=1)
            odds = exp_in_place(xp.clip(lead, max=LONGEST_LEAD)) @ xp.ones_like(lead[0, :])
            even = self.exploration / scores.shape[1]
            block.kept["propensities"] = to_host((1 - self.exploration) / double(odds) + even)
        return PerRow([block.kept["propensities"]])


@dataclass(frozen=True, eq=False)
class Propensities:
    """A log's `model`, and the held-out propensities of its sample's actions."""

    data: FeaturedLog
    model: PropensityModel
    on_sample: np.ndarray

    @classmethod
    def fit(
        cls, data: FeaturedLog, sums: CrossFit, weights: np.ndarray, *, sampled: SampleDesign
    ) -> Propensities:
        """`sums` are those of the outcome regression, whose rows count by `weights`."""
        log, folds = data.log, data.folds
        few = log.sample[: min(CALIBRATION_ROWS, CALIBRATION_SCORES // data.space.n_cells)]
        featurizer = replace(data.design.featurizer, encode=None)
        block = Block(featurizer, data.sample_x[: len(few)], classes=folds[few])
        model = PropensityModel.fit(
            sums, block, action=log.action[few], folds=folds[few], weights=weights[few]
        )
        rows = sampled.rows
        query = sampled.design.sum(model.held_out, action=log.action[rows], folds=folds[rows])
        return cls(data, model, on_sample=query.value.joined()[sampled.order])

    @cached_property
    def table(self) -> np.ndarray:
        """(n, K): every action's, held out."""
        return self.data.design.sum(self.model.of_all, folds=self.data.folds).value.joined()

    @cached_property
    def by_row(self) -> np.ndarray:
        """(n,): each logged action's, held out."""
        data = self.data
        query = data.design.sum(self.model.held_out, action=data.log.action, folds=data.folds)
        return query.value.joined()


def _calibrate(
    scores: np.ndarray, action: np.ndarray, weights: np.ndarray | float = 1.0
) -> tuple[float, float]:
    """The likeliest sharpness and share of exploration."""
    rows, even, scores = np.arange(len(action)), 1 / scores.shape[1], scores.astype(float)

    def cost(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        greedy, share = softmax(parameters[0] * scores, axis=1), expit(parameters[1])
        taken, lead = greedy[rows, action], scores[rows, action] - np.sum(greedy * scores, axis=1)
        chance = (1 - share) * taken + share * even
        slopes = (1 - share) * np.array([taken * lead, share * (even - taken)]) / chance
        return -np.sum(weights * np.log(chance)), -np.sum(weights * slopes, axis=1)

    bounds = [SHARPNESS, LOG_ODDS_OF_EXPLORING]
    with one_blas_thread():
        sharpness, odds = minimize(cost, FIRST_TRY, jac=True, bounds=bounds, tol=CONVERGED).x
    return float(sharpness), float(expit(odds))
