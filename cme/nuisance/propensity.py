"""Step 4 of the method: the propensities of discrete actions, from the sums already at hand.

They only set where the weights start, since those are balanced afterwards.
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

CALIBRATION_ROWS = 10_000  # ample for the softmax's two numbers
CALIBRATION_SCORES = 1_000_000  # at most: rows × actions
SHARPNESS = (0.0, 60.0)  # at the top, the softmax of scores in [0, 1] is a step
LOG_ODDS_OF_EXPLORING = (-4.0, 3.0)  # the least exploration, 1.8%, bounds the starting weights
USUAL_LOG_ODDS, LOG_ODDS_STD = -3.0, 2.0
"""Their normal prior. Without it, noise in the scores may be read as a step with much exploring."""


@dataclass(frozen=True)
class PropensityModel:
    """The chance of each of K discrete actions:

        p(a | x) = (1 − exploration) · softmax(sharpness · φ(x)ᵀB)ₐ + exploration / K

    Each column of B is the ridge regression of one action's indicator. `coefficients` holds B,
    (F, r, K): for each of F folds, the fit to the others.
    """

    coefficients: np.ndarray
    sharpness: float
    exploration: float

    @classmethod
    def fit(
        cls, sums: CrossFit, sample: Block, *, action: np.ndarray, folds: Split, weights: np.ndarray
    ) -> PropensityModel:
        """B from the whole log's Gram `sums`, and the two numbers by likelihood on a `sample` of
        its rows. The other arguments are those rows'."""
        pooled = CrossFit(sums.gram.sum(axis=1, keepdims=True), sums.blocks)
        # The first feature is constant, so an action's Gram matrix starts with Φᵀ(its indicator).
        cross = sums.gram[:, None, :, 0].swapaxes(2, 3) / INTERCEPT  # (F, 1, r, K)
        n_rows = cross[:, :, 0].sum() / INTERCEPT  # it is also the indicators' sum of squares
        penalties = pooled.tune(cross, square=n_rows, n_rows=round(n_rows))
        coefficients = pooled.coefficients(cross, penalties)[:, 0]
        sharpness, exploration = _calibrate(sample.apply(coefficients, folds), action, weights)
        return cls(coefficients, sharpness=sharpness, exploration=exploration)

    def of_all(self, block: Block, folds: Split) -> PerRow:
        """(b, K): every action's propensity on a block, by the fit without each row's fold."""
        greedy = softmax(block.apply(self.sharpness * self.coefficients, folds), axis=1)
        return PerRow([(1 - self.exploration) * greedy + self.exploration / greedy.shape[1]])

    def held_out(self, block: Block, action: np.ndarray, folds: Split) -> PerRow:
        """(b,): the propensity of each row's logged action, by the fit without its fold."""
        if "propensities" not in block.kept:  # policies share them
            xp = block.featurizer.backend.xp
            put = block.featurizer.backend.put
            scores = block.predict(self.sharpness * self.coefficients, folds)
            leads = scores - xp.take_along_axis(scores, put(action[:, None], "int64"), axis=1)
            # 1 / softmax is Σ exp(lead). The cap keeps that within float32.
            inverse = exp_in_place(xp.clip(leads, max=50.0)) @ xp.ones_like(leads[0, :])
            even = self.exploration / scores.shape[1]
            block.kept["propensities"] = to_host((1 - self.exploration) / double(inverse) + even)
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
        """From the outcome regression's Gram `sums`, whose rows count by the (n,) `weights`."""
        log = data.log
        folds = data.folds
        few = log.sample[: min(CALIBRATION_ROWS, CALIBRATION_SCORES // data.space.n_cells)]
        featurizer = replace(data.design.featurizer, encode=None)  # `sample_x` is encoded already
        block = Block(featurizer, data.sample_x[: len(few)], classes=folds[few])
        model = PropensityModel.fit(
            sums, block, action=log.action[few], folds=folds[few], weights=weights[few]
        )
        rows = sampled.rows
        query = sampled.design.sum(model.held_out, action=log.action[rows], folds=folds[rows])
        return cls(data, model, on_sample=query.value.joined()[sampled.order])

    @cached_property
    def table(self) -> np.ndarray:
        """(n, K): every action's propensity on each logged row, held out."""
        return self.data.design.sum(self.model.of_all, folds=self.data.folds).value.joined()

    @cached_property
    def by_row(self) -> np.ndarray:
        """(n,): the propensity of each row's logged action, held out."""
        data = self.data
        query = data.design.sum(self.model.held_out, action=data.log.action, folds=data.folds)
        return query.value.joined()


def _calibrate(
    scores: np.ndarray, action: np.ndarray, weights: np.ndarray | float = 1.0
) -> tuple[float, float]:
    """The sharpness and the exploration under which the (n,) actions are likeliest, given their
    (n, K) `scores`. See `PropensityModel`."""
    rows = np.arange(len(action))
    even = 1 / scores.shape[1]
    scores = scores.astype(float)

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        sharpness, log_odds = parameters
        exploration = expit(log_odds)
        greedy = softmax(sharpness * scores, axis=1)
        taken = greedy[rows, action]
        lead = scores[rows, action] - np.sum(greedy * scores, axis=1)
        chance = (1 - exploration) * taken + exploration * even
        slopes = (1 - exploration) * np.array([taken * lead, exploration * (even - taken)]) / chance
        surprise = (log_odds - USUAL_LOG_ODDS) / LOG_ODDS_STD
        loss = surprise**2 / 2 - np.sum(weights * np.log(chance))
        return loss, np.array([0, surprise / LOG_ODDS_STD]) - np.sum(weights * slopes, axis=1)

    with one_blas_thread():
        sharpness, log_odds = minimize(
            loss_and_gradient,
            x0=(4.0, -2.0),  # near a logistic logger's: a unit of probability is 4 of log odds
            jac=True,
            bounds=[SHARPNESS, LOG_ODDS_OF_EXPLORING],
            tol=1e-12,  # tight, so that blocks of any size give one answer
        ).x
    return float(sharpness), float(expit(log_odds))
