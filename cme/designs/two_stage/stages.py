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
ENTRY_EVIDENCE = 3.0  # in nats, for a block to enter; chance gives it about 1% of the time
PLAUSIBLE_EVIDENCE = 1.0  # below the best, within which a larger variance is allowed for
SWEEPS = 3  # over the blocks; the variances have settled by then
SECOND_PENALTY_FACTOR = 2.5  # the scores fit the residuals again, and so undo a larger λ₂
PLAIN_SPREAD = 1.0  # what a plain column's standardised coefficient may err by, with no evidence
LEAST_NOISE = 1e-6  # of the outcome's variance, so that an exact fit keeps some penalty


@dataclass(frozen=True)
class FoldSums:
    """The sums that both stages need, for F folds and R features, of which Φ's r come first.

    Attributes:
        gram: (F, R, R), the features' Gram matrix in each fold. Feature 0 is the constant 1.
        cross: (F, R, 1), their products with y.
        square: The mean of y².
        blocks: What kind each feature is.
    """

    gram: np.ndarray
    cross: np.ndarray
    square: float
    blocks: FeatureKinds

    def steadied(self) -> FoldSums:
        """The sums with a ridge of STEADY · σ² / n added on the context's curves.

        Added to the sums, it penalises both stages alike, and so makes no instrument of the
        context. σ² is the mean squared residual of y's ordinary regression on Φ.
        """
        is_curve = self.blocks.number == Context._fields.index("curves")
        phi = self.model
        ridge = Ridge.factor(self.total[np.ix_(phi, phi)], 1.0)
        ordinary = ridge.solve(self.cross.sum(axis=0)[phi, 0])
        penalty = STEADY * max(self.mean_square(ordinary), LEAST_NOISE) / self.total[0, 0]
        return replace(self, gram=self.gram + np.diag(is_curve) * penalty / len(self.gram))

    def mean_square(self, h: np.ndarray) -> float:
        """The mean of (y − Φh)², for (r,) coefficients h."""
        gram = self.total[: len(h), : len(h)]
        cross = self.cross[:, : len(h), 0].sum(axis=0)
        return float(self.square - h @ (2 * cross - gram @ h) / gram[0, 0])

    @cached_property
    def total(self) -> np.ndarray:
        """The Gram matrix of all the rows. Φ's features come first."""
        return np.asarray(self.gram.sum(axis=0))

    @property
    def model(self) -> np.ndarray:
        """Which features are in Φ, the outcome model's."""
        return self.blocks.part != Part.INSTRUMENT

    @property
    def exogenous(self) -> np.ndarray:
        """Which features are in both Φ and Ψ: the context's and, with proxies, the treatment's."""
        last = Part.TREATMENT if Part.OUTCOME_PROXY in self.blocks.part else Part.CONTEXT
        return self.blocks.part <= last

    @property
    def instruments(self) -> np.ndarray:
        """Which features are in Ψ: the exogenous ones and the instrument's."""
        return self.exogenous | ~self.model

    @property
    def penalised(self) -> np.ndarray:
        """Which features get a penalty: all but the plain columns and the context's.

        A function of the context that Φ lacked would serve as an instrument.
        """
        return (self.blocks.part != Part.CONTEXT) & ~self.blocks.linear

    def between(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The block of each fold's Gram matrix between two masks of features."""
        return self.gram.compress(left, axis=1).compress(right, axis=2)

    def factor(self, on: np.ndarray, penalty: float) -> Ridge:
        """For each fold, the other folds' ridge system on the features masked by `on`."""
        penalties = LEAST_PENALTY + penalty * self.penalised[on]
        return Ridge.factor(without_each_fold(self.between(on, on)), penalties)

    def held_out_gain(self, on: np.ndarray, predicted: np.ndarray, penalty: float) -> np.ndarray:
        """For each `predicted` feature, the fall in its squared error when the features `on`
        predict it out of fold."""
        cross = self.between(on, predicted)
        fitted = self.factor(on, penalty).solve(without_each_fold(cross))
        return np.sum(fitted * (2 * cross - self.between(on, on) @ fitted), axis=(0, 1))


class Prior(NamedTuple):
    """A normal prior on Φ's r coefficients.

    `variances` (r,) are the likeliest ones, and `plausible` (r,) the largest that the evidence
    allows. `noise` is the variance of a row's residual.
    """

    variances: np.ndarray
    plausible: np.ndarray
    noise: float


@dataclass(frozen=True)
class FirstStage:
    """The ridge regression of [Φ, y] on Ψ.

    `penalty` is λ₁, and `plain_penalty` the best one for the plain endogenous columns alone.
    `moments` is Ψᵀ[Φ, y] by fold, (F, Ψ's width, r + 1).
    """

    sums: FoldSums
    penalty: float
    plain_penalty: float
    moments: np.ndarray

    @classmethod
    def fit(cls, sums: FoldSums) -> FirstStage:
        """Picks the penalty that best predicts the endogenous features out of fold."""
        psi = sums.instruments
        endogenous = sums.model & ~sums.exogenous
        gains = np.array([sums.held_out_gain(psi, endogenous, p) for p in FIRST_PENALTIES])
        plain_gains = gains[:, sums.blocks.linear[endogenous]]
        return cls(
            sums=sums,
            penalty=FIRST_PENALTIES[gains.sum(axis=1).argmax()],
            plain_penalty=FIRST_PENALTIES[plain_gains.sum(axis=1).argmax()],
            moments=np.concatenate([sums.between(psi, sums.model), sums.cross[:, psi]], axis=2),
        )

    @cached_property
    def coefficients(self) -> np.ndarray:
        """(ΨᵀΨ + λ₁)⁻¹Ψᵀ[Φ, y] for each fold, from the others. Its first r columns are B."""
        ridge = self.sums.factor(self.sums.instruments, self.penalty)
        return ridge.solve(without_each_fold(self.moments))

    def regress(self, cross: np.ndarray, *, on: np.ndarray) -> np.ndarray:
        """The (F, R, m) out-of-fold coefficients of m other columns on the masked features.

        `cross` (F, R, m) holds those columns' products with the features, by fold.
        """
        ridge = self.sums.factor(on, self.penalty)
        return zero_padded(ridge.solve(without_each_fold(cross)[:, on]), on)

    @cached_property
    def _whole(self) -> tuple[Ridge, float]:
        """The fit to all the rows, and its degrees of freedom."""
        psi = self.sums.instruments
        gram = self.sums.total[np.ix_(psi, psi)]
        ridge = Ridge.factor(gram, LEAST_PENALTY + self.penalty * self.sums.penalised[psi])
        return ridge, float(np.trace(ridge.solve(gram)))

    @cached_property
    def projected(self) -> np.ndarray:
        """[S, BᵀΨᵀy] on all the rows, (r, r + 1), where S = ΦᵀΨB."""
        total = self.moments.sum(axis=0)
        return total[:, :-1].T @ self._whole[0].solve(total)

    def noise(self, h: np.ndarray) -> float:
        """The variance of a row's residual y − Φh.

        If the moments Ψᵀ(y − Φh) vary between folds by more than that explains, it is the variance
        that they imply: groups and sample weights make the rows worth less than their number.
        """
        sums = self.sums
        ridge, degrees = self._whole
        moments = self.moments @ np.append(-h, 1)
        fold_shares = sums.gram[:, 0, 0] / sums.total[0, 0]
        deviations = (moments - np.outer(fold_shares, moments.sum(axis=0))).T
        between = np.sum(deviations * ridge.solve(deviations)) / degrees / (1 - 1 / len(moments))
        return float(max(sums.mean_square(h), between, LEAST_NOISE))


def _evidence(first: FirstStage, block: np.ndarray, prior: Prior) -> np.ndarray:
    """The moments' log marginal likelihood for each of `VARIANCES` as one block's, given the rest.

    With the other blocks integrated out, let e be the eigenvalues of the block's information and s
    the signal along them. At a variance v it is ½ Σ (v s² / (1 + v e) − log(1 + v e)).
    """
    S = first.projected[:, :-1] / prior.noise
    b = first.projected[:, -1] / prior.noise
    shared = Ridge.factor(S[~block][:, ~block], 1 / prior.variances[~block]).solve(
        S[~block][:, block]
    )
    information, axes = np.linalg.eigh(S[block][:, block] - S[block][:, ~block] @ shared)
    signal = axes.T @ (b[block] - shared.T @ b[~block])
    ratio = 1 + VARIANCES[:, None] * np.maximum(information, 0)
    return np.sum(VARIANCES[:, None] * signal**2 / ratio - np.log(ratio), axis=1) / 2


def choose_prior(first: FirstStage) -> Prior:
    """The prior that starts from the linear model, and lets in each block with clear evidence."""
    sums, S, b = first.sums, first.projected[:, :-1], first.projected[:, -1]
    penalised, numbers = sums.penalised[sums.model], sums.blocks.number[sums.model]
    start = np.where(penalised, VARIANCES[0], VARIANCES[-1])
    prior = Prior(start, start.copy(), 1.0)

    def refitted(prior: Prior) -> Prior:
        h = Ridge.factor(S, prior.noise / prior.variances).solve(b)
        return prior._replace(noise=first.noise(h))

    for _ in range(SWEEPS):
        for block in (numbers == number for number in np.unique(numbers[penalised])):
            evidence = _evidence(first, block, prior := refitted(prior))
            best = evidence.argmax() if evidence.max() > evidence[0] + ENTRY_EVIDENCE else 0
            prior.variances[block] = VARIANCES[best]
            prior.plausible[block] = VARIANCES[evidence >= evidence.max() - PLAUSIBLE_EVIDENCE][-1]
    return refitted(prior)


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
        plain = (sums.blocks.linear & ~sums.exogenous)[sums.model]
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

    `ridge` is the factored S + λ₂. `error_root` (r, r) is a root of h's posterior covariance under
    the largest plausible prior.
    """

    first: FirstStage
    ridge: Ridge
    h: np.ndarray
    error_root: np.ndarray
    refit: PlainRefit

    @classmethod
    def fit(cls, first: FirstStage) -> SecondStage:
        """Picks each block's λ₂ by marginal likelihood, and solves for h."""
        prior, sums = choose_prior(first), first.sums
        factors = np.where(sums.penalised[sums.model], SECOND_PENALTY_FACTOR, 1)
        penalties = prior.noise / prior.variances * factors
        projected = without_each_fold(first.moments)[:, :, :-1].mT @ first.coefficients
        ridge = Ridge.factor(projected[:, :, :-1], penalties)
        h = ridge.solve(projected[:, :, -1:])

        refit = PlainRefit.fit(first, ridge, prior.noise)
        h = h + refit.step(first, h)

        prior_std = np.sqrt(prior.plausible)
        scaled = prior_std[:, None] * first.projected[:, :-1] * prior_std / prior.noise
        information, axes = np.linalg.eigh(scaled)
        error_root = (prior_std[:, None] * axes / np.sqrt(1 + np.maximum(information, 0))).T
        return cls(first=first, ridge=ridge, h=h, error_root=error_root, refit=refit)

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


def zero_padded(coefficients: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """(F, r, m) coefficients of the masked features, with zeros for the others."""
    whole = np.zeros((len(coefficients), len(mask), coefficients.shape[2]))
    whole[:, mask] = coefficients
    return whole
