"""The first stage of E[y − Φh | Ψ] = 0: B = (ΨᵀΨ + λ₁)⁻¹ΨᵀΦ, from sums by fold.

Each fold's B comes from the other folds, so that no row helps to predict its own treatment: that is
the bias of many instruments.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cme.compute.crossfit import without_each_fold
from cme.compute.ridge import Ridge
from cme.features.two_stage.stages import FeatureKinds, Part

FIRST_PENALTIES = 10 ** np.arange(-1, 4.1, 0.7)  # tried for λ₁; the error is flat near its least
LEAST_PENALTY = 1e-3  # on the context and the plain columns, only to part collinear ones
STEADY = 3_000  # × noise / rows. In a short log, a free context curve can throw a rare row far off
TERMS_STEADY = 0.2  # of that, on the learned terms: the log showed a need for them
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
        """The sums with a ridge of STEADY · σ² / n added on the context's curves, and a part of
        that on its learned terms. Few rows fix their faintest directions, as in a column's tail.

        Added to the sums, it penalises both stages alike, and so makes no instrument of the
        context. σ² is the mean squared residual of y's ordinary regression on Φ.
        """
        is_curve = self.blocks.of(Part.CONTEXT, "curves")
        shares = is_curve + TERMS_STEADY * self.blocks.of(Part.CONTEXT, "found")
        phi = self.model
        ridge = Ridge.factor(self.total[np.ix_(phi, phi)], 1.0)
        ordinary = ridge.solve(self.cross.sum(axis=0)[phi, 0])
        penalty = STEADY * max(self.mean_square(ordinary), LEAST_NOISE) / self.total[0, 0]
        return replace(self, gram=self.gram + np.diag(shares) * penalty / len(self.gram))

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
        return (self.blocks.part != Part.CONTEXT) & ~self.blocks.are_plain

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
        plain_gains = gains[:, sums.blocks.are_plain[endogenous]]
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


def zero_padded(coefficients: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """(F, r, m) coefficients of the masked features, with zeros for the others."""
    whole = np.zeros((len(coefficients), len(mask), coefficients.shape[2]))
    whole[:, mask] = coefficients
    return whole
