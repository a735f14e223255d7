"""Two arms of a log, as one weighted regression whose mean at x is the effect there."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.blocks import row_slices
from cme.data.units import by_cluster
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.predictor import Predictor

FOLDS = 5  # each fit sees most of the rows, and five fits stay cheap
ROWS, NUMBERS = (20_000, 200_000), 5_000_000  # rows learned from, and rows × features, for time
SCREENED = 100  # features that the learners get; their cost grows as its cube
BLOCK_ROWS = 8_192  # predicted at a time, so that their features stay small


def outcome_effect(
    predictor: Predictor, pair: tuple[int, int], x: np.ndarray, fold: np.ndarray | None = None
) -> np.ndarray:
    """The outcome model's difference between two arms, in its standard units."""
    effect = np.empty(len(x))
    for rows in row_slices(len(x), BLOCK_ROWS):
        block, own = x[rows], None if fold is None else fold[rows]
        phi = predictor.features(block, np.empty((len(block), 0)))
        first, second = (predictor(block, np.full(len(block), arm), own, phi) for arm in pair)
        effect[rows] = first - second
    return effect


@dataclass(frozen=True, eq=False)
class PairRows:
    """Rows of two arms, in random order. `rows` are their numbers in the log, `x` their encoded
    contexts, and `outcome_effect` the outcome model's held-out difference."""

    rows: np.ndarray
    x: np.ndarray
    pseudo_outcome: np.ndarray
    weights: np.ndarray
    fold: np.ndarray
    groups: np.ndarray | None
    outcome_effect: np.ndarray

    @classmethod
    def of(cls, nuisances: Nuisances, pair: tuple[int, int], balancing: np.ndarray) -> PairRows:
        """`balancing` is each logged row's weight in the average effect.

        With two arms this is the R-learner (Nie and Wager 2021): u = t − e(x), and rows weigh u².
        With more arms, or missing outcomes, the balancing weights make the pair an even trial, in
        which u = ±½.
        """
        log = nuisances.log
        sign = (log.action == pair[0]) * 1.0 - (log.action == pair[1])
        received = log.propensity
        if received is None and nuisances.propensities:
            received = nuisances.propensities.by_row
        if nuisances.space.n_cells == 2 and received is not None and nuisances.outcome.seen.all():
            u = sign * (1 - received)
            weights = log.weights * u**2
        else:
            u, weights = sign / 2, sign * balancing

        most = np.clip(NUMBERS // nuisances.data.sample_x.shape[1], *ROWS)
        rows = np.flatnonzero(weights > 0)
        rows = rows[np.argsort(log.uniforms[rows])[:most]]
        x = log.encoder(log.table.take(rows))
        effect = nuisances.outcome.scale * outcome_effect(
            nuisances.outcome.predictor, pair, x, nuisances.data.folds.codes[rows]
        )
        groups = None if log.groups is None else np.unique(log.groups[rows], return_inverse=True)[1]
        pseudo_outcome = effect + nuisances.outcome.residuals[rows] / u[rows]
        return cls(rows, x, pseudo_outcome, weights[rows], log.folds(FOLDS)[rows], groups, effect)

    def __getitem__(self, mask: np.ndarray) -> PairRows:
        return PairRows(*(None if v is None else v[mask] for v in vars(self).values()))  # type: ignore[arg-type]

    def centred(self, values: np.ndarray) -> np.ndarray:
        return values - self.weights @ values / (self.weights.sum() or 1.0)

    def precisions(self) -> np.ndarray:
        """The weights, scaled so that they sum to what the rows are worth: uneven weights and
        rows that move together in a group count for less."""
        weights = self.weights * len(self.rows) / (self.weights.sum() or 1.0)
        deviation = self.centred(self.pseudo_outcome)
        terms, independent = by_cluster(weights * deviation, self.groups), weights @ deviation**2
        return weights / max(terms @ terms / (independent or 1.0), 1.0)

    def leading_features(self) -> np.ndarray:
        """Up to `SCREENED` varying features, in falling order of their tie to the effect."""
        pull = self.weights * self.centred(self.pseudo_outcome)
        strength = np.zeros(self.x.shape[1])
        for j, column in enumerate(self.x.T):
            for shape in map(self.centred, (column, np.abs(column)) if np.ptp(column) else ()):
                spread = self.weights @ shape**2
                strength[j] = max(strength[j], (pull @ shape) ** 2 / (spread + np.finfo(float).eps))
        return np.argsort(-strength, kind="stable")[: min(SCREENED, np.count_nonzero(strength))]
