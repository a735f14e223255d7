"""The two ridge solves for E[y − Φh | Ψ] = 0, from sums by fold, and the choice of their penalties.

With B = (ΨᵀΨ + λ₁)⁻¹ΨᵀΦ and S = ΦᵀΨB, the model is h = (S + λ₂)⁻¹BᵀΨᵀy, and the weights for
target features T are ΨB(S + λ₂)⁻¹ΣᵢTᵢ. Each fold's B, h and weights come from the other folds, so
that no row helps to predict its own treatment: that is the bias of many instruments.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cme.compute.crossfit import without_each_fold
from cme.compute.ridge import Ridge
from cme.features.two_stage import Context, FeatureKinds, Part

FIRST_PENALTIES = 10 ** np.arange(-1, 4.1, 0.7)  # tried for λ₁; the error is flat near its least
LEAST_PENALTY = 1e-3  # on the context and the plain columns, only to part collinear ones
STEADY = 3_000  # × noise / rows. In a short log, a free context curve can throw a rare row far off
VARIANCES = 10 ** np.arange(-7, 2.1, 0.25)  # of a block's coefficients: from absent to unpenalised
ENTRY = 3.0  # log evidence that a block needs to enter; chance gives it about 1% of the time
PLAUSIBLE = 1.0  # log evidence below the best, within which a larger variance is allowed for
SWEEPS = 3  # over the blocks; the variances have settled by then
TWICING = 2.5  # the scores fit the residuals again, which undoes a penalty this much larger
PLAIN_SPREAD = 1.0  # what a plain column's standardised coefficient may err by, with no evidence
LEAST_NOISE = 1e-6  # of the outcome's variance, so that an exact fit keeps some penalty


@dataclass(frozen=True)
class Sums:
    """By fold: `gram` of all the features, and their `cross` with y. `square` is the mean of y²."""

    gram: np.ndarray
    cross: np.ndarray
    square: float
    blocks: FeatureKinds

    def steadied(self) -> Sums:
        """With a little evidence that each curve of the context is 0. Added to the
        sums, it penalises both stages alike, and so makes no instrument of the context."""
        curves, phi = self.blocks.number == Context._fields.index("curves"), self.model
        plain = Ridge.factor(self.total[np.ix_(phi, phi)], 1.0).solve(
            self.cross.sum(axis=0)[phi, 0]
        )
        rows = STEADY * max(self.mean_square(plain), LEAST_NOISE) / self.total[0, 0]
        return replace(self, gram=self.gram + np.diag(curves) * rows / len(self.gram))

    def mean_square(self, h: np.ndarray) -> float:
        """Of y − Φh."""
        gram, cross = self.total[: len(h), : len(h)], self.cross[:, : len(h), 0].sum(axis=0)
        return float(self.square - h @ (2 * cross - gram @ h) / gram[0, 0])

    @cached_property
    def total(self) -> np.ndarray:
        """The Gram matrix of all the rows. Φ's features come first."""
        return np.asarray(self.gram.sum(axis=0))

    @property
    def model(self) -> np.ndarray:
        """The mask of Φ."""
        return self.blocks.part != Part.INSTRUMENT

    @property
    def exogenous(self) -> np.ndarray:
        """What Φ and Ψ share: the context and, with proxies, the treatment."""
        last = Part.TREATMENT if Part.OUTCOME_PROXY in self.blocks.part else Part.CONTEXT
        return self.blocks.part <= last

    @property
    def instruments(self) -> np.ndarray:
        """The mask of Ψ."""
        return self.exogenous | ~self.model

    @property
    def penalised(self) -> np.ndarray:
        """Never the context: a function of it that Φ lacked would serve as an instrument."""
        return (self.blocks.part != Part.CONTEXT) & ~self.blocks.linear

    def between(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return self.gram.compress(left, axis=1).compress(right, axis=2)

    def factor(self, on: np.ndarray, penalty: float) -> Ridge:
        """For each fold, the other folds' regression on some features."""
        penalties = LEAST_PENALTY + penalty * self.penalised[on]
        return Ridge.factor(without_each_fold(self.between(on, on)), penalties)

    def held_out_gain(self, on: np.ndarray, predicted: np.ndarray, penalty: float) -> np.ndarray:
        """The fall in each one's squared error when some features predict out of fold."""
        cross = self.between(on, predicted)
        fitted = self.factor(on, penalty).solve(without_each_fold(cross))
        return np.sum(fitted * (2 * cross - self.between(on, on) @ fitted), axis=(0, 1))


class Prior(NamedTuple):
    """For each feature of Φ, the likeliest variance of its coefficient, and the largest plausible
    one. `noise` is the variance of a row's residual."""

    variances: np.ndarray
    plausible: np.ndarray
    noise: float


@dataclass(frozen=True)
class FirstStage:
    """The regression of [Φ, y] on Ψ. `moments` is Ψᵀ[Φ, y] by fold."""

    sums: Sums
    penalty: float
    plain_penalty: float
    moments: np.ndarray

    @classmethod
    def fit(cls, sums: Sums) -> FirstStage:
        """λ₁ is the penalty that best predicts the endogenous features out of fold. Their
        plain columns alone may do best with another."""
        psi, endogenous = sums.instruments, sums.model & ~sums.exogenous
        gains = np.array([sums.held_out_gain(psi, endogenous, p) for p in FIRST_PENALTIES])
        penalty, plain = (
            FIRST_PENALTIES[own.sum(axis=1).argmax()]
            for own in (gains, gains[:, sums.blocks.linear[endogenous]])
        )
        moments = np.concatenate([sums.between(psi, sums.model), sums.cross[:, psi]], axis=2)
        return cls(sums, penalty, plain, moments)

    @cached_property
    def coefficients(self) -> np.ndarray:
        """[B, b] for each fold, from the others."""
        return self.sums.factor(self.sums.instruments, self.penalty).solve(
            without_each_fold(self.moments)
        )

    @cached_property
    def _whole(self) -> tuple[Ridge, float]:
        """The fit to all the rows, and its degrees of freedom."""
        psi = self.sums.instruments
        gram = self.sums.total[np.ix_(psi, psi)]
        ridge = Ridge.factor(gram, LEAST_PENALTY + self.penalty * self.sums.penalised[psi])
        return ridge, float(np.trace(ridge.solve(gram)))

    @cached_property
    def projected(self) -> np.ndarray:
        """[S, BᵀΨᵀy], on all the rows."""
        total = self.moments.sum(axis=0)
        return total[:, :-1].T @ self._whole[0].solve(total)

    def noise(self, h: np.ndarray) -> float:
        """The residuals' variance or, if more, the one that the moments' spread between folds
        implies: groups and sample weights make the rows worth less than their number."""
        sums, (ridge, degrees) = self.sums, self._whole
        moments = self.moments @ np.append(-h, 1)
        spread = (moments - np.outer(sums.gram[:, 0, 0] / sums.total[0, 0], moments.sum(axis=0))).T
        between = np.sum(spread * ridge.solve(spread)) / degrees / (1 - 1 / len(moments))
        return float(max(sums.mean_square(h), between, LEAST_NOISE))


def _evidence(first: FirstStage, own: np.ndarray, prior: Prior) -> np.ndarray:
    """The moments' log marginal likelihood at each of `VARIANCES` for one block, given the rest."""
    S, b = first.projected[:, :-1] / prior.noise, first.projected[:, -1] / prior.noise
    shared = Ridge.factor(S[~own][:, ~own], 1 / prior.variances[~own]).solve(S[~own][:, own])
    information, axes = np.linalg.eigh(S[own][:, own] - S[own][:, ~own] @ shared)
    signal = axes.T @ (b[own] - shared.T @ b[~own])
    ratio = 1 + VARIANCES[:, None] * np.maximum(information, 0)
    return np.sum(VARIANCES[:, None] * signal**2 / ratio - np.log(ratio), axis=1) / 2


def choose_prior(first: FirstStage) -> Prior:
    """Starts from the linear model, and lets in each block that the evidence calls for."""
    sums, S, b = first.sums, first.projected[:, :-1], first.projected[:, -1]
    penalised, numbers = sums.penalised[sums.model], sums.blocks.number[sums.model]
    start = np.where(penalised, VARIANCES[0], VARIANCES[-1])
    prior = Prior(start, start.copy(), 1.0)

    def refitted(prior: Prior) -> Prior:
        h = Ridge.factor(S, prior.noise / prior.variances).solve(b)
        return prior._replace(noise=first.noise(h))

    for _ in range(SWEEPS):
        for own in (numbers == number for number in np.unique(numbers[penalised])):
            evidence = _evidence(first, own, prior := refitted(prior))
            best = evidence.argmax() if evidence.max() > evidence[0] + ENTRY else 0
            prior.variances[own] = VARIANCES[best]
            prior.plausible[own] = VARIANCES[evidence >= evidence.max() - PLAUSIBLE][-1]
    return refitted(prior)


class Balanced(NamedTuple):
    """For m targets: by fold, the `coefficients` of their weights on all the features; and
    (r, m) `bias`, whose norm is the error that the imbalance left could plausibly cause."""

    coefficients: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class Recheck:
    """The coefficients of the p plain endogenous columns, fitted again to held-out moments.

    S counts the first stage's overfitting as strength. So where a column is barely predicted, h
    leans toward least squares, and the weights leave the column unbalanced.

    By fold, `directions` (F, r, p) move one coefficient each, and `instruments` (F, Ψ, p) predict
    what that moves. `gain` turns their moments into a step, which leaves `missed` of the error.
    """

    directions: np.ndarray
    instruments: np.ndarray
    gain: np.ndarray
    missed: np.ndarray

    @classmethod
    def fit(cls, first: FirstStage, ridge: Ridge, noise: float) -> Recheck:
        sums = first.sums
        plain = (sums.blocks.linear & ~sums.exogenous)[sums.model]
        units, identity = np.eye(len(plain))[:, plain], np.eye(plain.sum())
        directions = ridge.solve(np.tile(units, (len(sums.gram), 1, 1)))
        directions = directions @ np.linalg.inv(directions[:, plain])
        moved = without_each_fold(first.moments)[:, :, :-1] @ directions
        z = sums.factor(sums.instruments, first.plain_penalty).solve(moved)
        pull = np.sum(z.mT @ first.moments[:, :, :-1] @ directions, axis=0)
        spread = np.sum(z.mT @ sums.between(sums.instruments, sums.instruments) @ z, axis=0)
        covariance = noise * (spread + LEAST_PENALTY * identity) + PLAIN_SPREAD**2 * pull @ pull.T
        gain = PLAIN_SPREAD**2 * np.linalg.solve(covariance, pull).T
        return cls(directions, z, gain, identity - gain @ pull)

    def step(self, first: FirstStage, h: np.ndarray) -> np.ndarray:
        moments = first.moments[:, :, -1:] - first.moments[:, :, :-1] @ h
        return self.directions @ self.gain @ np.sum(self.instruments.mT @ moments, axis=0)


@dataclass(frozen=True)
class SecondStage:
    """`h` is (F, r, 1). `doubt` is a root of h's posterior covariance under the plausible prior."""

    first: FirstStage
    ridge: Ridge
    h: np.ndarray
    doubt: np.ndarray
    recheck: Recheck

    @classmethod
    def fit(cls, first: FirstStage) -> SecondStage:
        prior, sums = choose_prior(first), first.sums
        penalties = prior.noise / prior.variances * np.where(sums.penalised[sums.model], TWICING, 1)
        projected = without_each_fold(first.moments)[:, :, :-1].mT @ first.coefficients
        ridge = Ridge.factor(projected[:, :, :-1], penalties)
        spread = np.sqrt(prior.plausible)
        scaled = spread[:, None] * first.projected[:, :-1] * spread / prior.noise
        information, axes = np.linalg.eigh(scaled)
        doubt = (spread[:, None] * axes / np.sqrt(1 + np.maximum(information, 0))).T
        h, recheck = ridge.solve(projected[:, :, -1:]), Recheck.fit(first, ridge, prior.noise)
        return cls(first, ridge, h + recheck.step(first, h), doubt, recheck)

    def balance(self, targets: np.ndarray) -> Balanced:
        """The weights whose mean of Φ is near each of the (r, m) `targets`."""
        first, recheck, counts = self.first, self.recheck, self.first.sums.gram[:, :1, :1]

        def shortfall(on_psi: np.ndarray) -> np.ndarray:
            return counts * targets - first.moments[:, :, :-1].mT @ on_psi

        on_psi = first.coefficients[:, :, :-1] @ self.ridge.solve(
            without_each_fold(counts) * targets
        )
        gap = np.sum(recheck.directions.mT @ shortfall(on_psi), axis=0)
        on_psi += recheck.instruments @ recheck.gain.T @ gap
        bias = self.doubt @ shortfall(on_psi).sum(axis=0), PLAIN_SPREAD * recheck.missed.T @ gap
        return Balanced(widened(on_psi, first.sums.instruments), np.vstack(bias) / counts.sum())


def widened(coefficients: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """(F, r, m) coefficients of the masked features, with zeros for the others."""
    whole = np.zeros((len(coefficients), len(mask), coefficients.shape[2]))
    whole[:, mask] = coefficients
    return whole
