"""One ridge system for all actions: coefficients are a shared part plus a part for each cell."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.crossfit import OWN, SHARED
from cme.compute.ridge import Ridge


@dataclass(frozen=True, eq=False)
class Pooled:
    """Ridge regressions for C cells, with coefficients βᶜ = shared + ownᶜ.

    It minimises Σᶜ ‖yᶜ − Φᶜβᶜ‖² + sharedᵀ Λ₀ shared + Σᶜ ownᶜᵀ Λ₁ ownᶜ. With Gᶜ = ΦᶜᵀΦᶜ,
    eliminating the own parts leaves a Schur complement for the shared one:

        Aᶜ = (Gᶜ + Λ₁)⁻¹Λ₁
        shared = (Σᶜ Λ₁(I − Aᶜ) + Λ₀)⁻¹ Σᶜ AᶜᵀΦᶜᵀyᶜ
        βᶜ = (Gᶜ + Λ₁)⁻¹Φᶜᵀyᶜ + Aᶜ shared

    `shrinkage` holds A, (C, r, r). Unlike backfitting this is exact at any penalties, which matters
    where a recursion compounds the error of each solve.
    """

    own: Ridge
    shared: Ridge
    shrinkage: np.ndarray

    @classmethod
    def factor(cls, gram: np.ndarray, penalties: np.ndarray) -> Pooled:
        """Factors the systems of a (C, r, r) `gram`. `penalties` is (2, r): Λ₀, then Λ₁."""
        own = Ridge.factor(gram, penalties[OWN])
        shrinkage = own.solve(np.broadcast_to(np.diag(penalties[OWN]), gram.shape))
        total = shrinkage.sum(axis=0)
        schur = np.diag(len(gram) * penalties[OWN]) - penalties[OWN][:, None] * total
        return cls(own, Ridge.factor(schur, penalties[SHARED]), shrinkage)

    def solve(self, right: np.ndarray) -> np.ndarray:
        """Each cell's coefficients, shaped like `right`, which is (C, r) or (C, r, m)."""
        stacked = right.reshape(*right.shape[:2], -1)
        shared = self.shared.solve(np.sum(self.shrinkage.swapaxes(1, 2) @ stacked, axis=0))
        return self.own.solve(right) + (self.shrinkage @ shared).reshape(right.shape)

    def covariance(self) -> np.ndarray:
        """The posterior covariance of each βᶜ, (C, r, r), for a noise variance of 1."""
        own = self.own.solve(np.broadcast_to(np.eye(self.shrinkage.shape[1]), self.shrinkage.shape))
        return own + np.stack([A @ self.shared.solve(A.T) for A in self.shrinkage])
