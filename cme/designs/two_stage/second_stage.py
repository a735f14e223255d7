"""The second stage of E[y − Φh | Ψ] = 0: the model h, and the weights.

With the first stage's B and S = ΦᵀΨB, the model is h = (S + λ₂)⁻¹BᵀΨᵀy, and the weights for target
features T are ΨB(S + λ₂)⁻¹ΣᵢTᵢ. Each fold's come from the other folds.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cme.compute.crossfit import without_each_fold
from cme.compute.ridge import Ridge
from cme.designs.two_stage.first_stage import LEAST_PENALTY, FirstStage, zero_padded
from cme.designs.two_stage.outline import Outline
from cme.designs.two_stage.prior import choose_prior

SECOND_PENALTY_FACTOR = 2.5  # the scores fit the residuals again, and so undo a larger λ₂
PLAIN_SPREAD = 1.0  # what a plain column's standardised coefficient may err by, with no evidence


class Balanced(NamedTuple):
    """The weights for m targets.

    `coefficients` (F, R, m) give them from all the features, by fold. Each column of `bias` has as
    its norm the error that the imbalance left could plausibly cause.
    """

    coefficients: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class PlainRefit:
    """The coefficients of the p plain endogenous columns, fitted again to held-out moments.

    S counts the first stage's overfitting as strength. So where a column is barely predicted, h
    leans toward least squares, and the weights leave the column unbalanced. With a prior standard
    deviation τ = `PLAIN_SPREAD` on h's error, the correction is the posterior mean

        step = D · gain · Zᵀ(y − Φh),    gain = τ² Aᵀ(σ² ZᵀZ + τ² AAᵀ)⁻¹,    A = ZᵀΦD

    Attributes:
        directions: D, (F, r, p). Each moves one plain coefficient by 1, and the rest as S says.
        instruments: (F, Ψ's width, p), the coefficients of Z, which predicts ΦD from Ψ.
        gain: (p, p).
        missed: I − gain · A, the share of h's error that the step leaves.
    """

    directions: np.ndarray
    instruments: np.ndarray
    gain: np.ndarray
    missed: np.ndarray

    @classmethod
    def fit(cls, first: FirstStage, ridge: Ridge, noise: float) -> PlainRefit:
        """The refit for the second stage's factored `ridge`, with σ² = `noise`."""
        sums = first.sums
        plain = (sums.blocks.are_plain & ~sums.exogenous)[sums.model]
        units = np.eye(len(plain))[:, plain]
        identity = np.eye(plain.sum())
        directions = ridge.solve(np.tile(units, (len(sums.gram), 1, 1)))
        directions = directions @ np.linalg.inv(directions[:, plain])
        moved = without_each_fold(first.moments)[:, :, :-1] @ directions
        z = sums.factor(sums.instruments, first.plain_penalty).solve(moved)
        relevance = np.sum(z.mT @ first.moments[:, :, :-1] @ directions, axis=0)
        z_gram = np.sum(z.mT @ sums.between(sums.instruments, sums.instruments) @ z, axis=0)
        covariance = (
            noise * (z_gram + LEAST_PENALTY * identity) + PLAIN_SPREAD**2 * relevance @ relevance.T
        )
        gain = PLAIN_SPREAD**2 * np.linalg.solve(covariance, relevance).T
        return cls(directions, z, gain, identity - gain @ relevance)

    def step(self, first: FirstStage, h: np.ndarray) -> np.ndarray:
        """The correction to each fold's coefficients h, (F, r, 1)."""
        moments = first.moments[:, :, -1:] - first.moments[:, :, :-1] @ h
        return self.directions @ self.gain @ np.sum(self.instruments.mT @ moments, axis=0)


@dataclass(frozen=True)
class SecondStage:
    """h = (S + λ₂)⁻¹BᵀΨᵀy for each fold, from the others, after the `refit`: (F, r, 1).

    `ridge` is the factored S + λ₂. `error_root` (m, r) is a root of h's mean squared error.
    """

    first: FirstStage
    ridge: Ridge
    h: np.ndarray
    error_root: np.ndarray
    refit: PlainRefit

    @classmethod
    def fit(cls, first: FirstStage, outline: Outline) -> SecondStage:
        """Picks each block's λ₂ by marginal likelihood, and solves for h."""
        prior, sums = choose_prior(first, outline), first.sums
        factors = np.where(sums.penalised[sums.model], SECOND_PENALTY_FACTOR, 1)
        projected = without_each_fold(first.moments)[:, :, :-1].mT @ first.coefficients
        ridge = prior.factor(projected[:, :, :-1], stiffer=factors)
        h = ridge.solve(projected[:, :, -1:])

        refit = PlainRefit.fit(first, ridge, prior.noise)
        h = h + refit.step(first, h)

        return cls(first=first, ridge=ridge, h=h, error_root=prior.error_root(first), refit=refit)

    def balance(self, targets: np.ndarray) -> Balanced:
        """The weights w = ΨB(S + λ₂)⁻¹ n T, whose mean of Φ is near each target T of (r, m)."""
        first, refit = self.first, self.refit
        counts = first.sums.gram[:, :1, :1]

        def imbalance(on_psi: np.ndarray) -> np.ndarray:
            """nT − Φᵀw in each fold, for weights w = Ψ on_psi."""
            return counts * targets - first.moments[:, :, :-1].mT @ on_psi

        B = first.coefficients[:, :, :-1]
        on_psi = B @ self.ridge.solve(without_each_fold(counts) * targets)

        # The weights follow the refit of the plain columns.
        gap = np.sum(refit.directions.mT @ imbalance(on_psi), axis=0)
        on_psi += refit.instruments @ refit.gain.T @ gap

        from_imbalance = self.error_root @ imbalance(on_psi).sum(axis=0)
        from_refit = PLAIN_SPREAD * refit.missed.T @ gap
        return Balanced(
            coefficients=zero_padded(on_psi, first.sums.instruments),
            bias=np.vstack([from_imbalance, from_refit]) / counts.sum(),
        )
