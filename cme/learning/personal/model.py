"""The one model of the effect given the context. Personal effects and learned rules both read it.

    τ(x) = average + risk(x) + a · ridge(x) + b · (m(x, treatment) − m(x, control))

Each part is centred. A risk score comes first, where it predicts outcomes better than the outcome
regression m alone. The ridge is the mean of three fits to what it leaves of the doubly robust
pseudo-outcomes, each without a third of the rows. The shares a and b are those that best predict
that out of fold.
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
from cme.learning.personal.risk import RiskEffect
from cme.nuisance.stacking import stack

PRIOR_SHARES, SHARE_STDS = np.array([0.8, 0.1]), np.array([0.35, 0.35])
"""The prior on the shares of the ridge and the outcome regression. Held-out error is noisy, so the
ridge, which shrinks by itself, keeps its share until the log says otherwise."""
MOST_RIDGES = 5  # with more pairs each has few rows, and the outcome regression alone pools them


@dataclass(frozen=True)
class EffectModel:
    """The effect's model for some pairs of actions.

    Each pair has one of the `risks`, and up to three `ridges`. The two `shares` are the same for
    all pairs. `z` is the z statistic of the held-out predictions' covariance with the
    pseudo-outcomes.
    """

    risks: list[RiskEffect]
    ridges: list[list[EffectRidge]]
    shares: np.ndarray
    z: float

    @classmethod
    def fit(
        cls,
        pairs: Sequence[PairRows],
        seed: int,
        prior_shares: np.ndarray = PRIOR_SHARES,
        share_stds: np.ndarray = SHARE_STDS,
    ) -> EffectModel:
        """Cross-fits each pair's ridges on thirds of its rows, and then fits the two shares."""
        has_ridges = len(pairs) <= MOST_RIDGES
        risks, ridges, tables, rests = [], [], [], []
        for whole in pairs:
            risk, pair, by_risk = RiskEffect.fit(whole) if has_ridges else RiskEffect.none(whole)
            training = [pair.third != third for third in range(3 if has_ridges else 0)]
            fitted = _fitted(pair, training, seed)
            held_out = np.zeros(len(pair.rows))
            for ridge, is_trained_on in zip(fitted, training, strict=True):
                if ridge and not is_trained_on.all():
                    held_out[~is_trained_on] = ridge.predict(pair.x[~is_trained_on])
            by_ridge = centred_within(held_out, pair.third, pair.weights)
            target = pair.centred(pair.pseudo_outcome)
            tables.append(np.column_stack([by_ridge, pair.outcome_effect, target, by_risk]))
            risks.append(risk)
            rests.append(pair)
            ridges.append([ridge for ridge in fitted if ridge])

        table = np.vstack(tables)
        precisions = np.concatenate([p.precisions() for p in rests])
        members, target, by_risk = table[:, :2], table[:, 2], table[:, 3]
        shares = prior_shares
        if len(table) >= FEWEST_ROWS:
            prior_stds = share_stds if has_ridges else np.ones(2)
            shares = _shares(members, target, precisions, prior=prior_shares, prior_stds=prior_stds)
        products = (by_risk + members @ shares) * (by_risk + target)
        agreement = Scores(precisions * products, Units.of_rows(len(table)))
        z = float(agreement.mean / (agreement.sampling_error or 1.0)) if len(table) else 0.0
        return cls(risks, ridges, shares, z)

    def by_ridges(self, x: np.ndarray) -> np.ndarray:
        """The mean of each pair's ridges at x, (n, pairs), each up to a constant."""
        table = np.zeros((len(x), len(self.ridges)))
        for column, of_pair in zip(table.T, self.ridges, strict=True):
            column += sum(ridge.predict(x) / len(of_pair) for ridge in of_pair)
        return table

    def predict(self, x: np.ndarray, outcome_effects: np.ndarray) -> np.ndarray:
        """τ(x) up to a constant, (n, pairs), given the outcome regression's (n, pairs)
        differences."""
        by_risk = np.column_stack([risk.predict(x) for risk in self.risks])
        left = 1 - np.array([risk.share for risk in self.risks])
        return (
            by_risk + self.shares[0] * self.by_ridges(x) + self.shares[1] * left * outcome_effects
        )


def forward_ridges(pair: PairRows, seed: int) -> dict[int, EffectRidge | None]:
    """For each fold but the first, a ridge of the folds before it, for judging on that fold.

    Under cross-fitting each fold would predict every other, so a pattern of chance that two of them
    share would be counted twice, and a test would reject too often. Going forward, each fold's
    verdict is fresh noise given the earlier ones. The outcome regression has seen the later folds,
    so it and its terms stay out.
    """
    folds = range(1, FOLDS)
    pair = replace(pair, modifiers=())
    return dict(zip(folds, _fitted(pair, [pair.fold < f for f in folds], seed), strict=True))


def _fitted(pair: PairRows, masks: list[np.ndarray], seed: int) -> list[EffectRidge | None]:
    return list(map_blocks(lambda mask: EffectRidge.fit(pair[mask], seed), masks))


def _shares(
    members: np.ndarray,
    target: np.ndarray,
    precisions: np.ndarray,
    *,
    prior: np.ndarray,
    prior_stds: np.ndarray,
) -> np.ndarray:
    """The two members' shares, by weighted least squares with a normal prior.

    `members` is (n, 2). A member is held closer to its prior if the rows on which it is largest are
    the noisiest, since then a few large outcomes could buy it a share.
    """
    free, _ = stack(members, target, precisions)
    squared_errors = precisions * (target - members @ free) ** 2
    squared_members = precisions[:, None] * members**2
    member_noise = (
        squared_errors
        @ squared_members
        / np.maximum(squared_members.sum(axis=0), np.finfo(float).tiny)
    )
    prior_weights = (
        np.maximum(squared_errors.mean(), member_noise) / precisions.mean() / prior_stds**2
    )
    # The prior enters as two more rows.
    members = np.vstack([members, np.eye(2)])
    target = np.append(target, prior)
    return stack(members, target, np.append(precisions, prior_weights))[0]
