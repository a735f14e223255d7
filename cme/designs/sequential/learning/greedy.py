"""Fitted Q iteration that keeps to what the log supports."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from cme.compute.crossfit import OWN
from cme.compute.ridge import Ridge
from cme.data.encoder import Encoder
from cme.designs.sequential.model import EpisodeModel
from cme.designs.sequential.pilot import EpisodeFeatures
from cme.designs.sequential.recursion import backward
from cme.designs.sequential.steady import Iterate, up_to
from cme.designs.sequential.steps import BLOCK_ROWS, Decisions
from cme.features.adaptive import INTERCEPT
from cme.nuisance.regions import Regions
from cme.storage import storable

RARE = 0.1  # of an even share: a smooth fit of the propensity says little about rarer actions
LEAST_DISCOUNTING, LEAST_TOTAL_DISCOUNTING = 0.02, 0.5
"""Planning discounts at least this much a step, or this much over a long horizon. With time to
spare, waiting is as good as acting, and a policy that never sees the clock would wait for ever."""


class ActionEvidence(NamedTuple):
    """What the log says of each action at each state, as (n, K) arrays.

    `supported` marks the actions that it shows there. `error` is Q's standard error less that of
    the best known action, for a noise variance of 1.
    """

    supported: np.ndarray
    error: np.ndarray


@storable("episode policy")
@dataclass(frozen=True, eq=False)
class GreedyPolicy:
    """The supported action of greatest lower bound, sign · Q − margin · error.

    A maximum over noisy values picks the noise, and iterating compounds that, hence the bound. An
    action's error is the ridge's, had it been taken everywhere as often as it is at this state.

    Attributes:
        covariances: (2, r, r), the ridge's for an action that is always taken, and for a rare one.
        propensity_coefficients: (r, K), of a linear model of the logging policy.
        sign: −1 where lower is better, and else 1.
        q_coefficients: (r, K). Q is clipped from `low` to `high`.
    """

    features: EpisodeFeatures
    regions: Regions
    covariances: np.ndarray
    propensity_coefficients: np.ndarray
    sign: float
    q_coefficients: np.ndarray
    margin: float = 0.0
    low: float = 0.0
    high: float = 0.0

    @classmethod
    def fit(cls, model: EpisodeModel, caution: float, greater_is_better: bool) -> GreedyPolicy:
        """Fitted Q iteration. The margin is `caution` times the residuals' standard deviation."""
        assert model.behaviour is not None
        steps = model.steps
        gram = model.systems.gram.sum(axis=0)
        grams = np.stack([gram, gram * RARE / len(steps.cells)])
        identity = np.broadcast_to(np.eye(len(gram)), grams.shape)
        covariances = Ridge.factor(grams, model.penalties[OWN]).solve(identity)
        propensities = Ridge.factor(gram, 1.0).solve(steps.cross(np.ones(len(steps))).T)
        sign = 1.0 if greater_is_better else -1.0
        policy = cls(
            features=model.features,
            regions=model.behaviour.regions,
            covariances=covariances,
            propensity_coefficients=propensities,
            sign=sign,
            q_coefficients=0 * propensities,
        )
        support = policy.support(steps.x, steps.phi)

        least_discounting = min(LEAST_DISCOUNTING, LEAST_TOTAL_DISCOUNTING / model.horizon)
        discount = min(model.discount, 1 - least_discounting)
        bounds = model.log.bounds(discount)

        def backups() -> Iterator[Iterate]:
            values = np.zeros(len(steps))
            for low, high in zip(bounds.low[1:], bounds.high[1:], strict=True):
                fit = model.systems.backup(steps.reward, discount * values)
                later = np.where(steps.cut, steps.apply(fit.linked), discount * steps.ahead(values))
                residuals = steps.reward + later - steps.apply(fit.every)
                margin = caution * float(np.average(residuals**2, weights=steps.weight)) ** 0.5
                now = replace(policy, q_coefficients=fit.every.T, margin=margin, low=low, high=high)
                values = sign * now.lower_bounds(steps.phi, support).max(axis=1)
                yield Iterate(values, {"q": now.q_coefficients, "margin": margin})

        by_steps_left = up_to(model.horizon, backups())
        return replace(
            policy,
            q_coefficients=by_steps_left["q"][..., -1].copy(),
            margin=max(float(by_steps_left["margin"][-1]), 0.0),
            low=bounds.low[-1],
            high=bounds.high[-1],
        )

    def support(self, x: np.ndarray, phi: np.ndarray) -> ActionEvidence:
        """The support at states x, with features phi.

        The variance is interpolated, on a log scale, between that of a sure action and that of a
        rare one.
        """
        usual, rare = np.abs(np.einsum("knr,nr->kn", phi @ self.covariances.astype(phi.dtype), phi))
        least = RARE / self.propensity_coefficients.shape[1]
        propensities = phi @ self.propensity_coefficients.astype(phi.dtype)
        rarity = np.log(np.clip(propensities, least, 1)) / np.log(least)
        error = np.sqrt(usual[:, None] ** (1 - rarity) * rare[:, None] ** rarity)
        return ActionEvidence(self.regions.supported(x), error - error.min(axis=1, keepdims=True))

    def lower_bounds(self, phi: np.ndarray, support: ActionEvidence) -> np.ndarray:
        """sign · Q − margin · error, (n, K), and −∞ for an unsupported action."""
        values = np.clip(phi @ self.q_coefficients.astype(phi.dtype), self.low, self.high)
        return np.where(
            support.supported, self.sign * values - self.margin * support.error, -np.inf
        )

    def lower_bounds_at(self, x: np.ndarray) -> np.ndarray:
        phi = self.features(x, x[:, :0])
        return self.lower_bounds(phi, self.support(x, phi))

    def choices_at(self, x: np.ndarray) -> np.ndarray:
        return self.lower_bounds_at(x).argmax(axis=1)


@storable("episode values")
@dataclass(frozen=True, eq=False)
class PolicyValues:
    """A policy's own Q, by fitted Q evaluation: with no caution in it, and no extra discount.

    Q is the features times the (r, K) `coefficients`, clipped from `low` to `high`.
    """

    policy: GreedyPolicy
    coefficients: np.ndarray
    low: float
    high: float

    @classmethod
    def fit(cls, model: EpisodeModel, policy: GreedyPolicy) -> PolicyValues:
        """Q with the whole horizon ahead, by the backward recursion under the policy."""
        steps = model.steps
        bounds = model.bounds
        n_cells = len(model.steps.cells)
        chosen = policy.lower_bounds(steps.phi, policy.support(steps.x, steps.phi)).argmax(axis=1)
        taken = np.eye(n_cells, dtype=steps.phi.dtype)[chosen]
        decisions = Decisions(steps.phi, np.arange(n_cells), taken, n_cells)
        q = backward(
            model.systems,
            policy=decisions,
            bounds=bounds,
            horizon=model.horizon,
            discount=model.discount,
        ).every
        # Laid out as a stored copy is, so that the two round alike.
        coefficients = q[..., 0].T.copy()
        coefficients[0] += model.offset / INTERCEPT  # the first feature is constant
        return cls(
            policy,
            coefficients,
            low=bounds.low[-1] + model.offset,
            high=bounds.high[-1] + model.offset,
        )

    def __call__(self, x: np.ndarray) -> np.ndarray:
        q = np.clip(self.policy.features(x, x[:, :0]) @ self.coefficients, self.low, self.high)
        return np.where(self.policy.regions.supported(x), q, np.nan)


def in_blocks(
    function: Callable[[np.ndarray], np.ndarray], encoder: Encoder, frame: pd.DataFrame
) -> np.ndarray:
    """A function of the encoded rows, without holding the features of them all."""
    starts = range(0, len(frame), BLOCK_ROWS)
    return np.concatenate([function(encoder(frame.iloc[s : s + BLOCK_ROWS])) for s in starts])
