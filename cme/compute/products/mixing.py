"""A linear step of a feature map, which is cheaper to apply to sums than to every row."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Mixing:
    """M in Φ = ΨM. It is the identity, but for a square `matrix` on the features from `start`."""

    start: int = 0
    matrix: np.ndarray = field(default_factory=lambda: np.eye(0))

    @property
    def _span(self) -> slice:
        return slice(self.start, self.start + len(self.matrix))

    def of_cross(self, sums: np.ndarray) -> np.ndarray:
        """ΦᵀY = MᵀΨᵀY, from the (..., r, m) sums ΨᵀY. It may overwrite them."""
        sums = np.require(sums, float, "W")
        sums[..., self._span, :] = self.matrix.T @ sums[..., self._span, :]
        return sums

    def of_gram(self, sums: np.ndarray) -> np.ndarray:
        """ΦᵀΦ = MᵀΨᵀΨM, from the (..., r, r) sums ΨᵀΨ. It may overwrite them."""
        return self.of_cross(self.of_cross(sums).mT).mT

    def of_coefficients(self, beta: np.ndarray) -> np.ndarray:
        """Mβ, (..., r, m): the coefficients that give Φβ from Ψ."""
        mixed = beta.astype(float)
        mixed[..., self._span, :] = self.matrix @ beta[..., self._span, :]
        return mixed
