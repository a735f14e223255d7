"""What each discrete action is worth to each row, believed only as far as other rows bear it out.

A row's doubly robust scores are unbiased and very noisy; the outcome model's predictions are
steady, but their differences between rows are partly noise. So each action's value is its average
score, plus the multiple of the predicted differences that best predicts the held-out scores.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from cme.actions.targets import Choices
from cme.compute.blocks import row_slices
from cme.data.units import Units
from cme.inference.scores import ROUNDING, Scores
from cme.learning.rules.barred import Region, barred_table, find_regions
from cme.learning.rules.basis import BLOCK_ROWS
from cme.learning.rules.forest import CautiousBoosting, RegressionTree
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.nuisance.weights import weigh

ON_SCORES = CautiousBoosting(rounds=20, depth=4, rate=0.5, level=0.01)
"""Finds thresholds in the effect alone. The rate is high since nearly every cut is a real one."""
BOOSTING_FOLDS = 3  # their trees are averaged for new rows, so the rule grows with them
TIE_BREAK = 1e-3  # of the model's differences: if all gain alike, a budget must still pick some


@dataclass(frozen=True, eq=False)
class Evidence:
    """(n, K) tables in the outcome's units, greater when better, and net of cost.

    `values` is the sum of `modelled`, which holds the averages and the outcome model's part, and
    of the held-out predictions of `trees`. `z` is how many standard errors the differences between
    rows stand from none.
    """

    x: np.ndarray
    groups: np.ndarray | None
    weights: np.ndarray
    regions: dict[int, Region]
    barred: np.ndarray
    scores: np.ndarray
    modelled: np.ndarray
    values: np.ndarray
    trees: tuple[RegressionTree, ...]
    z: float

    @classmethod
    def fit(
        cls,
        nuisances: Nuisances,
        rows: np.ndarray,
        x: np.ndarray,
        costs: np.ndarray,
        rng: np.random.Generator,
    ) -> Evidence:
        """On these rows of the model's log, whose encoded contexts are `x`."""
        log, folds, regions = (
            nuisances.log,
            nuisances.data.folds.codes[rows],
            find_regions(nuisances.support),
        )
        groups, weights = None if log.groups is None else log.groups[rows], log.weights[rows]
        barred = barred_table(regions, x, len(costs))
        unit = nuisances.outcome.scale * (1 if nuisances.settings.greater_is_better else -1)
        predicted = _predictions(nuisances, x, folds)
        predicted -= predicted.mean(axis=1, keepdims=True)
        noise = _corrections(nuisances, rows)

        # Least squares, in which an action whose scores are noisy counts for less.
        spread = noise.std(axis=0) + noise.std() + ROUNDING
        trust = weights[:, None] * ~barred

        def mean(table: np.ndarray) -> np.ndarray:
            return np.sum(trust * table, axis=0) / np.maximum(trust.sum(axis=0), ROUNDING)

        def contrasts(table: np.ndarray) -> np.ndarray:
            table = table - mean(table)
            return table - np.average(table, axis=1, weights=spread**-2.0, keepdims=True)

        target = contrasts(predicted + noise)
        boosted, trees = _boost(x, target * ~barred / spread, folds % BOOSTING_FOLDS, rng)
        members = contrasts(predicted), contrasts(boosted * spread)
        root = np.sqrt(trust) / spread
        shares = nnls(
            np.column_stack([np.ravel(m * root) for m in members]), np.ravel(target * root)
        )[0]
        fitted = shares[0] * members[0] + shares[1] * members[1]
        agreement = Scores.of(
            np.sum(fitted * target * root**2, axis=1), Units.of_rows(len(x), clusters=groups)
        )

        personal = max(shares[0], TIE_BREAK) * predicted, shares[1] * boosted * spread
        averages = mean(predicted + noise - personal[0] - personal[1])
        modelled = unit * (averages + personal[0]) - costs
        factor = unit * shares[1] * spread / BOOSTING_FOLDS
        return cls(
            x, groups, weights, regions, barred,
            scores=unit * (predicted + noise) - costs,
            modelled=modelled,
            values=modelled + unit * personal[1],
            trees=tuple(tree.times(factor) for tree in trees if shares[1]),
            z=float(agreement.mean / (agreement.sampling_error or 1.0)),
        )  # fmt: skip

    @property
    def averages(self) -> np.ndarray:
        """Each action's mean value where it is not barred, and −∞ if that is nowhere."""
        trust = self.weights[:, None] * ~self.barred
        totals, seen = np.sum(trust * self.values, axis=0), trust.sum(axis=0)
        return np.divide(totals, seen, out=np.full(len(seen), -np.inf), where=seen > 0)

    def advantage(
        self, table: np.ndarray, actions: np.ndarray | int, over: np.ndarray | int
    ) -> Scores:
        """The mean by which one choice of actions beats another, in one of the tables."""
        rows = np.arange(len(table))
        units = Units.of_rows(len(table), weights=self.weights, clusters=self.groups)
        return Scores.of(table[rows, actions] - table[rows, over], units)


def _predictions(nuisances: Nuisances, x: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """m(x, a) for every action, standardised, by the fit that never saw the row's fold."""
    table, predictor = np.empty((len(x), nuisances.space.n_cells)), nuisances.outcome.predictor
    for rows in row_slices(len(x), BLOCK_ROWS):
        phi = predictor.features(x[rows], x[rows, :0])
        for cell in range(table.shape[1]):
            table[rows, cell] = predictor(x[rows], np.full(len(phi), cell), folds[rows], phi)
    return table


def _corrections(nuisances: Nuisances, rows: np.ndarray) -> np.ndarray:
    """weight × residual, standardised, in each row's logged action's column. The weights of a
    policy that takes all actions alike are, times their count, those of each action for all."""
    log, count = nuisances.log, nuisances.space.n_cells
    alike = Choices(np.arange(count), np.broadcast_to(1 / count, (log.n_rows, count)))
    question = Question.for_target(nuisances, log, alike)
    if log.propensity is None:
        question = question.with_estimated_propensities(nuisances)
    totals = (
        count
        * weigh(nuisances, [question])[0].weights
        * nuisances.outcome.residuals
        / nuisances.outcome.scale
    )
    weights, table = log.weights[rows], np.zeros((len(rows), count))
    table[np.arange(len(rows)), log.action[rows]] = totals[rows] / np.where(weights, weights, 1)
    # The rows that are left out of the table still count in its means.
    means = np.bincount(log.action, totals, count) / log.n_rows
    return table + means - np.average(table, axis=0, weights=weights)


def _boost(
    x: np.ndarray, target: np.ndarray, folds: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, list[RegressionTree]]:
    """Held-out predictions, and the trees of all the folds."""
    predicted, trees = np.zeros_like(target), []
    for held in (folds == fold for fold in range(BOOSTING_FOLDS)):
        own = ON_SCORES.fit(x[~held], target[~held], rng)
        predicted[held] = sum(tree(x[held]) for tree in own)
        trees += own
    return predicted, trees
