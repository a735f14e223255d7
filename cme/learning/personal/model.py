"""The one model of the effect given the context. Personal effects and learned rules both read it.

    τ(x) = average + a · ridge(x) + b · (m(x, treatment) − m(x, control)),    each part centred

The ridge is the mean of three fits to the doubly robust pseudo-outcomes, each without a third of
the rows, and m is the outcome regression. Their shares a and b are those that best predict the
pseudo-outcomes out of fold.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cme.compute.blocks import map_blocks
from cme.data.units import Units
from cme.inference.scores import Scores
from cme.learning.personal.contrast import FOLDS, PairRows, centred_within
from cme.learning.personal.ridge import FEWEST_ROWS, EffectRidge
from cme.nuisance.stacking import stack

PRIOR_SHARES, SHARE_SPREADS = np.array([0.8, 0.1]), np.array([0.35, 0.35])
"""Of the ridge and the outcome regression. Held-out error is a noisy judge, so the ridge, which
shrinks by itself, keeps its share until the log says otherwise, and the other must earn one."""
MOST_RIDGES = 5  # with more pairs each has few rows, and the outcome regression alone pools them


@dataclass(frozen=True)
class EffectModel:
    """For each of some pairs of actions, its `ridges`; and the two `shares` that all pairs have.
    The held-out differences between rows stand `z` standard errors from none."""

    ridges: list[list[EffectRidge]]
    shares: np.ndarray
    z: float

    @classmethod
    def fit(cls, pairs: Sequence[PairRows], seed: int) -> EffectModel:
        has_ridges, ridges, tables = len(pairs) <= MOST_RIDGES, [], []
        for pair in pairs:
            training = [pair.third != third for third in range(3 if has_ridges else 0)]
            own, held_out = _fitted(pair, training, seed), np.zeros(len(pair.rows))
            for ridge, is_trained_on in zip(own, training, strict=True):
                if ridge and not is_trained_on.all():
                    held_out[~is_trained_on] = ridge.predict(pair.x[~is_trained_on])
            by_ridge = centred_within(held_out, pair.third, pair.weights)
            target = pair.centred(pair.pseudo_outcome)
            tables.append(np.column_stack([by_ridge, pair.outcome_effect, target]))
            ridges.append([ridge for ridge in own if ridge])

        table, precisions = np.vstack(tables), np.concatenate([p.precisions() for p in pairs])
        members, target = table[:, :-1], table[:, -1]
        shares = PRIOR_SHARES
        if len(table) >= FEWEST_ROWS:
            spreads = SHARE_SPREADS if has_ridges else np.ones(2)
            shares = _shares(members, target, precisions, spreads=spreads)
        agreement = Scores(precisions * (members @ shares) * target, Units.of_rows(len(table)))
        z = float(agreement.mean / (agreement.sampling_error or 1.0)) if len(table) else 0.0
        return cls(ridges, shares, z)

    def by_ridges(self, x: np.ndarray) -> np.ndarray:
        """(n, pairs), each up to a constant."""
        table = np.zeros((len(x), len(self.ridges)))
        for column, own in zip(table.T, self.ridges, strict=True):
            column += sum(ridge.predict(x) / len(own) for ridge in own)
        return table

    def predict(self, x: np.ndarray, outcome_effects: np.ndarray) -> np.ndarray:
        """The same for the whole model, given the outcome regression's (n, pairs) differences."""
        return self.shares[0] * self.by_ridges(x) + self.shares[1] * outcome_effects


def forward_ridges(pair: PairRows, seed: int) -> dict[int, EffectRidge | None]:
    """For each fold but the first, a ridge of the folds before it, for judging on that fold.

    Under cross-fitting each fold would predict every other, so a pattern of chance that two of them
    share would be counted twice, and a test would reject too often. Going forward, each fold's
    verdict is fresh noise given the earlier ones. The outcome regression has seen the later folds,
    so it and its terms stay out.
    """
    folds, pair = range(1, FOLDS), replace(pair, modifiers=())
    return dict(zip(folds, _fitted(pair, [pair.fold < f for f in folds], seed), strict=True))


def _fitted(pair: PairRows, masks: list[np.ndarray], seed: int) -> list[EffectRidge | None]:
    return list(map_blocks(lambda mask: EffectRidge.fit(pair[mask], seed), masks))


def _shares(
    members: np.ndarray, target: np.ndarray, precisions: np.ndarray, *, spreads: np.ndarray
) -> np.ndarray:
    """Least squares near the prior. A member is held closer to it if the rows on which the member
    is boldest are the noisiest, since then a few large outcomes could buy it a share."""
    free, _ = stack(members, target, precisions)
    misses = precisions * (target - members @ free) ** 2
    boldness = precisions[:, None] * members**2
    own_noise = misses @ boldness / np.maximum(boldness.sum(axis=0), np.finfo(float).tiny)
    pull = np.maximum(misses.mean(), own_noise) / precisions.mean() / spreads**2
    # The prior enters as two more rows.
    members, target = np.vstack([members, np.eye(2)]), np.append(target, PRIOR_SHARES)
    return stack(members, target, np.append(precisions, pull))[0]
