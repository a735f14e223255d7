"""The one model of the effect given the context. Personal effects and learned rules both read it.

    τ(x) = average + risk(x) + a · ridge(x) + b · (m(x, treatment) − m(x, control)) + levels(x)

Each part is centred. A risk score comes first, where it predicts outcomes better than the outcome
regression m alone. The ridge is fitted to what it leaves of the doubly robust pseudo-outcomes. The
shares a and b are those that best predict that out of fold. Last, each level of a category gets its
own departure, if the levels are shown to differ. Where the outcome is far noisier than elsewhere,
rows count for less in the ridge and the shares, and m's part is shrunk.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cme.compute.blocks import map_blocks
from cme.data.units import Units
from cme.inference.scores import Scores
from cme.learning.personal.contrast import ALL_ROWS, FITS, FOLDS, PairRows
from cme.learning.personal.levels import LevelDepartures
from cme.learning.personal.noise import NoiseDiscount
from cme.learning.personal.ridge import FEWEST_ROWS, EffectRidge
from cme.learning.personal.risk import RiskEffect
from cme.nuisance.stacking import stack

PRIOR_SHARES, SHARE_STDS = np.array([0.8, 0.1]), np.array([0.35, 0.35])
"""The prior on the shares of the ridge and the outcome regression. Held-out error is noisy, so the
ridge, which shrinks by itself, keeps its share until the log says otherwise."""
MOST_RIDGES = 5  # with more pairs each has few rows, and the outcome regression alone pools them


@dataclass(frozen=True)
class PairModel:
    """The parts of one pair's effect. It has no `ridge` if its rows are too few."""

    risk: RiskEffect
    ridge: EffectRidge | None
    discount: NoiseDiscount
    levels: tuple[LevelDepartures, ...] = ()

    def by_ridge(self, x: np.ndarray) -> np.ndarray:
        """(n, `FITS`), each up to a constant."""
        return self.ridge.predict(x) if self.ridge else np.zeros((len(x), FITS))

    def by_risk_and_levels(self, x: np.ndarray) -> np.ndarray:
        """(n, `FITS`): the parts that have no share."""
        return sum((part.predict(x) for part in self.levels), start=self.risk.predict(x))

    def with_levels(self, pair: PairRows, residuals: np.ndarray) -> PairModel:
        """With the departures of each category's levels, from what the other parts leave."""
        levels = []
        for category in pair.categories if len(pair.rows) else ():
            residuals = pair.centred(residuals)
            if found := LevelDepartures.fit(category, pair, residuals):
                levels.append(found)
                residuals = residuals - found.predict(pair.x)[:, ALL_ROWS]
        return replace(self, levels=tuple(levels))


@dataclass(frozen=True)
class EffectModel:
    """The effect's model for some `pairs` of actions.

    The two `shares` are the same for all pairs. `z` is the z statistic of the held-out predictions'
    covariance with the pseudo-outcomes.
    """

    pairs: list[PairModel]
    shares: np.ndarray
    z: float

    @classmethod
    def fit(
        cls,
        pairs: Sequence[PairRows],
        prior_shares: np.ndarray = PRIOR_SHARES,
        share_stds: np.ndarray = SHARE_STDS,
    ) -> EffectModel:
        """Fits each pair's risk score and ridge, then the two shares, and then the levels."""
        has_ridges = len(pairs) <= MOST_RIDGES
        models, rests, by_ridges, by_risks = [], [], [], []
        for whole in pairs:
            discount = NoiseDiscount.fit(whole)
            risk, rest, by_risk = (
                RiskEffect.fit(whole, discount(whole.x)) if has_ridges else RiskEffect.none(whole)
            )
            if risk.scores:  # they leave less noise
                discount = NoiseDiscount.fit(rest)
            ridge = EffectRidge.fit(rest, discount(rest.x), by_thirds=True) if has_ridges else None
            models.append(PairModel(risk, ridge, discount))
            damped = discount.trust(rest.x) * rest.outcome_effect
            rests.append(replace(rest, outcome_effect=rest.centred(damped)))
            by_ridges.append(models[-1].by_ridge(rest.x))
            by_risks.append(by_risk)

        held_out = [rest.held_out(table) for rest, table in zip(rests, by_ridges, strict=True)]
        by_outcomes = np.concatenate([rest.outcome_effect for rest in rests])
        members = np.column_stack([np.concatenate(held_out), by_outcomes])
        target = np.concatenate([rest.centred(rest.pseudo_outcome) for rest in rests])
        discounts = [model.discount(rest.x) for model, rest in zip(models, rests, strict=True)]
        precisions = np.concatenate(
            [rest.precisions() * d for rest, d in zip(rests, discounts, strict=True)]
        )
        shares = prior_shares
        if len(target) >= FEWEST_ROWS:
            prior_stds = share_stds if has_ridges else np.ones(2)
            shares = _shares(members, target, precisions, prior=prior_shares, prior_stds=prior_stds)

        by_levels = []
        for number, (rest, by_ridge) in enumerate(zip(rests, by_ridges, strict=True)):
            fitted = shares @ [by_ridge[:, ALL_ROWS], rest.outcome_effect]
            models[number] = model = models[number].with_levels(rest, rest.pseudo_outcome - fitted)
            parts = [rest.held_out(part.predict(rest.x)) for part in model.levels]
            by_levels.append(sum(parts, start=np.zeros(len(fitted))))

        by_risk = np.concatenate(by_risks)
        products = (by_risk + members @ shares + np.concatenate(by_levels)) * (by_risk + target)
        agreement = Scores(precisions * products, Units.of_rows(len(target)))
        z = float(agreement.mean / (agreement.sampling_error or 1.0)) if len(target) else 0.0
        return cls(models, shares, z)


def forward_ridges(pair: PairRows) -> dict[int, EffectRidge | None]:
    """For each fold but the first, a ridge of the folds before it, for judging on that fold.

    Under cross-fitting each fold would predict every other, so a pattern of chance that two of them
    share would be counted twice, and a test would reject too often. Going forward, each fold's
    verdict is fresh noise given the earlier ones. The outcome regression has seen the later folds,
    so it and its terms stay out.
    """

    def before(fold: int) -> EffectRidge | None:
        earlier = replace(pair[pair.fold < fold], modifiers=())
        return EffectRidge.fit(earlier, NoiseDiscount.fit(earlier)(earlier.x), by_thirds=False)

    folds = range(1, FOLDS)
    return dict(zip(folds, map_blocks(before, folds), strict=True))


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
