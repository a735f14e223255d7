"""Each row's effects of all the actions against the commonest one, for choosing among them.

The model of personal effects reads two actions' rows at a time. With more actions that misses what
they have in common, such as one age at which the best action changes. So its two members are then
weighed again on all the actions' scores at once, beside shallow trees that are fitted to those.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls
from scipy.special import chdtri

from cme.features.screening import coarsened
from cme.learning.personal.contrast import ALL_ROWS, FITS, PairRows
from cme.learning.personal.model import EffectModel
from cme.learning.rules.forest import SMALLEST_LEAF, TREE_ROWS, RegressionTree

PAIR_SHARES, PAIR_STDS = np.array([0.5, 0.5]), np.array([0.2, 0.2])
"""The prior on the shares of the ridge and of the outcome regression. It is firmer than that of
personal effects. Where the signal is faint, noise can take both shares near 0, which costs little
in squared error, but costs a rule all that it might gain."""
JOINT_SHARES, JOINT_STD = np.array([0.3, 0.6, 0.2]), 0.25  # the same, with the trees' share last
TREE_ROUNDS, TREE_DEPTH, TREE_RATE = 20, 4, 0.5  # the rate is high, as nearly every cut is real
TREE_LEVEL = 0.01  # of the test that a cut must pass, after the search among the columns


def effects_by_fit(
    pairs: Sequence[PairRows],
    *,
    usual: int,
    x: np.ndarray,
    thirds: np.ndarray,
    predicted: np.ndarray,
    scores: np.ndarray,
    counted: np.ndarray,
    seed: int,
) -> tuple[np.ndarray, float]:
    """(`FITS`, n, K): the effects by each fit, each column up to a constant. And the z statistic
    of their differences between rows.

    Args:
        pairs: For each action but the `usual` one, its rows and those of that.
        x: The contexts of n rows, and `thirds` their thirds.
        predicted: (n, K): the outcome regression's held-out predictions.
        scores: (n, K), doubly robust.
        counted: (n, K): each row's weight, or 0 where the action is barred.
    """
    model = EffectModel.fit(pairs, PAIR_SHARES, PAIR_STDS)
    others = np.delete(np.arange(scores.shape[1]), usual)
    fixed, ridges, outcomes = np.zeros((3, FITS, *scores.shape))
    for pair, action in zip(model.pairs, others, strict=True):
        fixed[:, :, action] = pair.by_risk_and_levels(x).T
        ridges[:, :, action] = pair.by_ridge(x).T
        difference = predicted[:, action] - predicted[:, usual]
        departure = pair.discount.trust(x) * (difference - difference.mean())
        outcomes[:, :, action] = (1 - pair.risk.share) * departure
    if len(others) == 1:
        return fixed + model.shares[0] * ridges + model.shares[1] * outcomes, model.z

    def contrasts(table: np.ndarray) -> np.ndarray:
        """Less each action's mean and each row's, and 0 where the action is barred."""
        table = table - np.sum(counted * table, axis=0) / np.maximum(counted.sum(axis=0), 1e-12)
        return (table - table.mean(axis=1, keepdims=True)) * (counted > 0)

    rng, target = np.random.default_rng(seed), contrasts(scores)
    trees = np.zeros_like(fixed)
    for third in range(3):
        rows = np.flatnonzero(thirds != third)[:TREE_ROWS]
        for tree in _significant_trees(coarsened(x[rows]), target[rows], rng):
            trees[third] += tree(x)
    trees[ALL_ROWS] = trees[:ALL_ROWS].mean(axis=0)

    members, own_third = np.array([ridges, outcomes, trees]), (thirds, np.arange(len(x)))
    root = np.sqrt(counted / (counted.mean() or 1.0)) / (target.std() or 1.0)
    held_out = np.column_stack([np.ravel(root * contrasts(each[own_third])) for each in members])
    left = np.ravel(root * (target - contrasts(fixed[own_third])))
    prior_rows = np.eye(len(members)) / JOINT_STD
    shares, _ = nnls(np.vstack([held_out, prior_rows]), np.append(left, prior_rows @ JOINT_SHARES))
    return fixed + np.tensordot(shares, members, axes=1), model.z


def _significant_trees(
    x: np.ndarray, y: np.ndarray, rng: np.random.Generator
) -> list[RegressionTree]:
    """Boosts an (n, K) table whose rows sum to about 0. On noise alone it grows no tree."""
    trees: list[RegressionTree] = []
    leaf, degrees = max(SMALLEST_LEAF, len(x) // 50), y.shape[1] - 1
    if len(x) < 2 * leaf or not x.shape[1]:
        return trees
    residuals, critical = y - y.mean(axis=0), chdtri(degrees, TREE_LEVEL / x.shape[1])
    for seed in rng.integers(2**31, size=TREE_ROUNDS).tolist():
        least = critical / degrees * residuals.var() / len(x)
        tree = RegressionTree.fit(
            x, residuals, depth=TREE_DEPTH, leaf=leaf, seed=seed, min_impurity_decrease=least
        )
        if not tree.depth:
            break
        trees.append(tree.times(TREE_RATE))
        residuals -= trees[-1](x)
    return trees
