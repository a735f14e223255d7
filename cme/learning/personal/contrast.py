"""Two arms of a log, as one weighted regression whose mean at x is the effect there."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from cme.data.units import by_cluster, design_effect
from cme.features.learned import LearnedFeatures
from cme.features.levels import Categories
from cme.features.terms import Level, Term
from cme.learning.personal.outcomes import ArmOutcomes, difference
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.terms import SHAPE_ROWS

FOLDS = 5  # all but the first are judged, and four fits stay cheap
ROWS = (20_000, 200_000)  # the range of the number of rows that are learned from
NUMBERS = 5_000_000  # within that range, rows × columns is held to this, for time
SCREENED = 100  # features that the learners get; their cost grows as its cube
INDEX_ROWS = 3_000  # to which a sparse sum of the columns is fitted
FITS, ALL_ROWS = 4, 3
"""Each part of the effect's model is fitted without each third of the rows. Its last fit, which
predicts new rows, draws on all of them."""


def centred_within(values: np.ndarray, folds: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The values less their fold's weighted mean.

    A fold's held-out fit has a level of its own, which is high just when the fold's outcomes are
    low.
    """
    totals = np.bincount(folds, weights)
    return values - (np.bincount(folds, weights * values) / np.where(totals, totals, 1))[folds]


@dataclass(frozen=True, eq=False)
class PairRows:
    """n rows of two arms, in random order.

    Attributes:
        rows: Their numbers in the log.
        x: Their encoded contexts.
        y: Their outcomes, and `residuals` the outcome regression's held-out errors.
        u: Each row's arm less its chance: positive in the first arm, and negative in the second.
        pseudo_outcome: Its mean at x, by `weights`, is the effect there.
        fold: One of `FOLDS`, for judging a ranking; `third` is one of three, for cross-fitting.
        outcome_effect: The outcome regression's held-out difference, centred in each of its folds.
            It leaves out what differs by level of a category, which is fitted apart.
        modifiers: The learned kernel's terms whose size differs by action.
        categories: The columns whose levels may have effects of their own, each with whether it
            is known to be a category. The others are whole numbers, and most of those are counts.
        names_groups: Whether one of those names the `groups`.
    """

    rows: np.ndarray
    x: np.ndarray
    y: np.ndarray
    residuals: np.ndarray
    u: np.ndarray
    pseudo_outcome: np.ndarray
    weights: np.ndarray
    fold: np.ndarray
    third: np.ndarray
    groups: np.ndarray | None
    outcome_effect: np.ndarray
    modifiers: tuple[Term, ...] = ()
    categories: dict[Level, bool] = field(default_factory=dict)
    names_groups: bool = False

    @classmethod
    def of(cls, nuisances: Nuisances, pair: tuple[int, int], balancing: np.ndarray) -> PairRows:
        """The pair's pseudo-outcomes, τ̂(x) + residual / u, for the outcome model's effect τ̂.

        With two arms this is the R-learner (Nie and Wager 2021): u = t − e(x), and rows weigh u².
        With more arms, or missing outcomes, the `balancing` weights of the average effect make the
        pair an even trial, in which u = ±½.
        """
        log, outcome = nuisances.log, nuisances.outcome
        sign = (log.action == pair[0]) * 1.0 - (log.action == pair[1])
        has_model = nuisances.propensities or log.propensity is not None or log.periods
        if nuisances.space.n_cells == 2 and has_model and outcome.seen.all():
            u = sign * (1 - nuisances.logged_propensities)
            weights = log.weights * u**2
        else:
            u = sign / 2
            weights = sign * balancing

        most = np.clip(NUMBERS // nuisances.data.sample_x.shape[1], *ROWS)
        rows = np.flatnonzero(weights > 0)
        rows = rows[np.argsort(log.uniforms[rows])[:most]]
        x = log.encoder(log.table.take(rows))
        fold = nuisances.data.folds.codes[rows]
        outcomes = ArmOutcomes.of(nuisances, pair)
        effect = without_levels = difference(outcomes.on_log(nuisances.data, rows, x))
        if (shared := outcomes.with_shared_levels()) is not outcomes:
            without_levels = difference(shared.on_log(nuisances.data, rows, x))
        features = outcome.predictor.features
        categories = Categories.of(log.encoder, nuisances.data.sample_x[:SHAPE_ROWS])
        known = [*categories.declared, *(part.term.level for part in outcome.codes.values())]
        return cls(
            rows=rows,
            x=x,
            y=(outcome.y - outcome.offsets)[rows],
            residuals=outcome.residuals[rows],
            u=u[rows],
            pseudo_outcome=effect + outcome.residuals[rows] / u[rows],
            weights=weights[rows],
            fold=log.folds(FOLDS)[rows],
            third=log.folds(3)[rows],
            groups=None if log.groups is None else np.unique_inverse(log.groups[rows])[1],
            outcome_effect=centred_within(without_levels, fold, weights[rows]),
            modifiers=tuple(features.modifiers) if isinstance(features, LearnedFeatures) else (),
            categories={level: level in known for level in (*known, *categories.possible)},
            names_groups=log.names_groups,
        )

    def __getitem__(self, mask: np.ndarray) -> PairRows:
        columns = {k: v[mask] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **columns)

    def centred(self, values: np.ndarray) -> np.ndarray:
        """The (n,) values less their weighted mean."""
        return values - self.weights @ values / (self.weights.sum() or 1.0)

    def held_out(self, fits: np.ndarray) -> np.ndarray:
        """From (n, `FITS`) predictions, each row's by the fit without its third, centred there."""
        own = fits[np.arange(len(fits)), self.third]
        return centred_within(own, self.third, self.weights)

    def precisions(self) -> np.ndarray:
        """The weights, scaled to sum to the number of independent rows that they are worth.

        Uneven weights, and rows that move together in a group, count for less.
        """
        weights = self.weights * len(self.rows) / (self.weights.sum() or 1.0)
        deviation = self.centred(self.pseudo_outcome)
        terms = by_cluster(weights * deviation, self.groups)
        independent = weights @ deviation**2
        return weights / max(terms @ terms / (independent or 1.0), 1.0)

    @property
    def design_effect(self) -> float:
        """How far the groups raise the variance of the pseudo-outcome's mean."""
        return design_effect(self.weights * self.centred(self.pseudo_outcome), self.groups)

    def leading_features(self) -> np.ndarray:
        """Up to `SCREENED` columns of x, by falling correlation of x or |x| with the
        pseudo-outcome."""
        weighted_deviation = self.weights * self.centred(self.pseudo_outcome)
        strength = np.zeros(self.x.shape[1])
        for j, column in enumerate(self.x.T):
            for shape in map(self.centred, (column, np.abs(column)) if np.ptp(column) else ()):
                square = self.weights @ shape**2
                strength[j] = max(
                    strength[j], (weighted_deviation @ shape) ** 2 / (square + np.finfo(float).eps)
                )
        return np.argsort(-strength, kind="stable")[: min(SCREENED, np.count_nonzero(strength))]
