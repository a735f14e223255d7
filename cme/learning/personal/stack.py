"""The learners of the effect, mixed by what each earns on rows that it did not see."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from cme.compute.blocks import groups_of, row_slices
from cme.learning.personal.boosting import EffectBoosting
from cme.learning.personal.contrast import BLOCK_ROWS, FOLDS, PairRows
from cme.learning.personal.ridge import EffectRidge

PRIOR_SHARES, SHARE_SPREADS = np.array([0.75, 0.2, 0.0]), np.array([0.3, 0.5, 0.15])
"""Of the ridge, the boosting and the outcome model. Held-out error is a noisy judge, so the two
that shrink by themselves keep a share until the log says otherwise, and the third must earn one."""
FEWEST_ROWS = 10  # with fewer there is no noise to measure a difference against


@dataclass(frozen=True)
class Learners:
    """A ridge and a boosting. Where the rows show nothing to fit, there is no ridge."""

    ridge: EffectRidge | None
    boosting: EffectBoosting

    @classmethod
    def fit(cls, contrast: PairRows, seed: int) -> Learners:
        if len(contrast.rows) < FEWEST_ROWS or not len(used := contrast.leading_features()):
            return cls(None, EffectBoosting(()))
        return cls(EffectRidge.fit(contrast, used, seed), EffectBoosting.fit(contrast, used))

    def predict(self, x: np.ndarray) -> np.ndarray:
        """(n, 2), each up to a constant."""
        both = np.zeros((len(x), 2))
        if self.ridge:
            for rows in row_slices(len(x), BLOCK_ROWS):
                both[rows, 0] = self.ridge.predict(x[rows])
                both[rows, 1] = self.boosting.predict(x[rows])
        return both


def shares(contrast: PairRows, held_out: np.ndarray) -> np.ndarray:
    """Non-negative shares of the (n, k) held-out predictions, by least squares near the prior.

    Each fold is centred by itself: its fits have a level of their own, which is high just when
    the fold's outcomes are low. A member is held closer to its prior if the rows on which it is
    boldest are the noisiest, since then a few large outcomes could buy it a share.
    """
    prior, spreads = PRIOR_SHARES[: held_out.shape[1]], SHARE_SPREADS[: held_out.shape[1]]
    if len(contrast.rows) < FEWEST_ROWS:
        return prior
    table, precisions = np.column_stack([held_out, contrast.pseudo_outcome]), contrast.precisions()
    for _, rows in groups_of(contrast.fold):
        table[rows] -= np.average(table[rows], axis=0, weights=precisions[rows])
    table *= np.sqrt(precisions)[:, None]
    members, target = table[:, :-1], table[:, -1]
    misses = (target - members @ nnls(members, target)[0]) ** 2
    own = misses @ members**2 / np.maximum(np.sum(members**2, axis=0), np.finfo(float).tiny)
    pull = np.sqrt(np.maximum(misses.mean(), own) / precisions.mean()) / spreads
    return nnls(np.vstack([members, np.diag(pull)]), np.append(target, pull * prior))[0]


@dataclass(frozen=True)
class Stack:
    """Learners with their shares. A third share, if there is one, is the outcome model's."""

    learners: Learners
    shares: np.ndarray

    @classmethod
    def cross_fitted(cls, contrast: PairRows, seed: int) -> Stack:
        """The ridge of all rows and the mean of the folds' boostings, for use on new rows."""
        held_out, boostings = np.empty((len(contrast.rows), 2)), []
        for fold, rows in groups_of(contrast.fold):
            fit = Learners.fit(contrast[contrast.fold != fold], seed)
            held_out[rows] = fit.predict(contrast.x[rows])
            boostings.append(fit.boosting)
        whole = Learners.fit(contrast, seed)
        learners = Learners(whole.ridge, EffectBoosting.average([whole.boosting, *boostings]))
        return cls(learners, shares(contrast, np.column_stack([held_out, contrast.outcome_effect])))

    @classmethod
    def forward(cls, contrast: PairRows, seed: int) -> dict[int, Stack]:
        """For each fold but the first, a stack of the folds before it, for judging on that fold.

        Under cross-fitting each fold would predict every other, so a pattern of chance that two
        of them share would be counted twice, and a test would reject too often. Going forward,
        each fold's verdict is fresh noise given the earlier ones. The outcome model has seen the
        later folds, and stays out.
        """
        held_out, stacks = np.empty((len(contrast.rows), 2)), {}
        for fold in range(1, FOLDS):
            past, now = contrast.fold < fold, contrast.fold == fold
            judged = past & (contrast.fold > 0)
            learners = Learners.fit(contrast[past], seed)
            stacks[fold] = cls(learners, shares(contrast[judged], held_out[judged]))
            held_out[now] = learners.predict(contrast.x[now])
        return stacks
