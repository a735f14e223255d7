"""What each discrete action is worth to each row.

A row's doubly robust scores are unbiased and very noisy. So each action's value is its average
score, plus the row's departure from that by the model of the effect, against the commonest action.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.actions.targets import Choices
from cme.data.log import Log
from cme.data.units import Units
from cme.estimation.over_time import with_circumstances
from cme.inference.scores import ROUNDING, Scores
from cme.learning.discrete.effects import effects_by_fit
from cme.learning.personal.contrast import ALL_ROWS, PairRows
from cme.learning.personal.outcomes import ArmOutcomes
from cme.learning.rules.barred import Region, barred_table
from cme.nuisance.circumstances import has_circumstances
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.nuisance.weights import weigh

TIE_BREAK = 1e-3  # of the outcome regression: if all gain alike, a budget must still pick some


@dataclass(frozen=True, eq=False)
class Evidence:
    """For n rows, whose encoded contexts are `x`. The (n, K) tables are in the outcome's units.

    A table's column has the mean outcome under its action as its mean. Single rows hold only the
    differences between actions, and not the level that the actions share there.

    Attributes:
        regions: Where each action is `barred`, since the log has too few examples of it.
        scores: Doubly robust.
        values: By the model of the effect, and `held_out` by the fits that left each row out.
        z: How many standard errors the differences between rows stand from none.
    """

    x: np.ndarray
    units: Units
    weights: np.ndarray
    regions: dict[int, Region]
    barred: np.ndarray
    scores: np.ndarray
    values: np.ndarray
    held_out: np.ndarray
    z: float

    @classmethod
    def fit(
        cls, nuisances: Nuisances, rows: np.ndarray, x: np.ndarray, regions: dict[int, Region]
    ) -> Evidence:
        """On these `rows` of the log."""
        log, outcome, n_actions = nuisances.log, nuisances.outcome, nuisances.space.n_cells
        weights = log.weights[rows]
        barred = barred_table(regions, x, n_actions)
        if log.allowed is not None:
            barred |= ~log.allowed[rows]

        # The scores.
        balancing = _balancing_weights(nuisances)
        outcomes = ArmOutcomes.of(nuisances, range(n_actions))
        predicted = outcomes.on_log(nuisances.data, rows, x)
        shared = predicted.mean(axis=1, keepdims=True)
        offsets = np.broadcast_to(outcome.offsets, log.n_rows)[rows]
        level = outcome.centre + np.average(shared[:, 0] + offsets, weights=weights)
        predicted -= shared
        scores = level + predicted + _corrections(nuisances, balancing * outcome.residuals, rows)

        # Each row's effects against the commonest action, up to a constant for each.
        usual = int(np.bincount(log.action).argmax())
        others = [action for action in range(n_actions) if action != usual]
        signed = np.where(log.action == usual, -balancing, balancing)
        pairs = [PairRows.of(nuisances, (action, usual), signed) for action in others]
        counted, thirds = weights[:, None] * ~barred, log.folds(3)[rows]
        pooled = outcomes.with_shared_levels()
        by_fit, z = effects_by_fit(
            pairs,
            usual=usual,
            x=x,
            thirds=thirds,
            predicted=predicted if pooled is outcomes else pooled.on_log(nuisances.data, rows, x),
            scores=scores,
            counted=counted,
            seed=nuisances.settings.seed,
        )

        def as_values(effects: np.ndarray) -> np.ndarray:
            """With those constants, from the rows to which each action is open."""
            personal = TIE_BREAK * predicted + effects
            personal -= personal.mean(axis=1, keepdims=True)
            totals = np.sum(counted * (scores - level - personal), axis=0)
            return level + personal + totals / np.maximum(counted.sum(axis=0), ROUNDING)

        return cls(
            x=x,
            units=units_of(log, rows),
            weights=weights,
            regions=regions,
            barred=barred,
            scores=scores,
            values=as_values(by_fit[ALL_ROWS]),
            held_out=as_values(by_fit[thirds, np.arange(len(rows))]),
            z=z,
        )

    def signed(self, sign: int, *, less: np.ndarray | float = 0.0) -> Evidence:
        """With each table times `sign`, and then `less` some costs."""
        return replace(
            self,
            scores=sign * self.scores - less,
            values=sign * self.values - less,
            held_out=sign * self.held_out - less,
        )

    @property
    def averages(self) -> np.ndarray:
        """Each action's mean value where it is not barred, and −∞ if that is nowhere."""
        counted = self.weights[:, None] * ~self.barred
        totals, seen = np.sum(counted * self.values, axis=0), counted.sum(axis=0)
        return np.divide(totals, seen, out=np.full(len(seen), -np.inf), where=seen > 0)

    def advantage(
        self, table: np.ndarray, actions: np.ndarray | int, over: np.ndarray | int
    ) -> Scores:
        """The mean by which one choice of actions beats another, in one of the tables."""
        rows = np.arange(len(table))
        return Scores.of(table[rows, actions] - table[rows, over], self.units)


def units_of(log: Log, rows: np.ndarray) -> Units:
    """Some rows of a log, with their weights and groups."""
    groups = None if log.groups is None else log.groups[rows]
    return Units.of_rows(len(rows), weights=log.weights[rows], clusters=groups)


def _balancing_weights(nuisances: Nuisances) -> np.ndarray:
    """Each logged row's weight in the value of its own action for everyone. That is its weight
    under a policy that takes all its open actions alike, times their count."""
    log, count = nuisances.log, nuisances.space.n_cells
    is_open = np.broadcast_to(True, (log.n_rows, count)) if log.allowed is None else log.allowed
    shares = is_open / is_open.sum(axis=1, keepdims=True)
    question = Question.for_target(nuisances, log, Choices(np.arange(count), shares))
    if has_circumstances(log):
        [question] = with_circumstances(nuisances, [question])
    elif log.propensity is None:
        question = question.with_estimated_propensities(nuisances)
    return is_open.sum(axis=1) * weigh(nuisances, [question])[0].weights


def _corrections(nuisances: Nuisances, products: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(rows, K): each logged row's weight × residual, in the column of its action."""
    log, count = nuisances.log, nuisances.space.n_cells
    weights, table = log.weights[rows], np.zeros((len(rows), count))
    table[np.arange(len(rows)), log.action[rows]] = products[rows] / np.where(weights, weights, 1)
    # The rows that are left out of the table still count in its means.
    means = np.bincount(log.action, products, count) / log.n_rows
    return table + means - np.average(table, axis=0, weights=weights)
