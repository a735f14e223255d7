"""The ridge engine: from a design's sums, factor once and solve often.

With Φᵀy on the right, the solution is a regression's coefficients. With a target's summed
features on the right, Φ times the solution is the counterfactual mean embedding's weights.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.cholesky import Cholesky


@dataclass(frozen=True)
class Ridge:
    """One system (gram + diag(penalty)) θ = right, or a stack of them.

    `factors` has one for each system, or None where the system is all zeros.
    """

    factors: list[Cholesky | None]

    @classmethod
    def factor(cls, gram: np.ndarray, penalty: float | np.ndarray) -> Ridge:
        """Factors `gram` (..., r, r) plus the diagonal `penalty`, which broadcasts to (..., r).

        A system with no rows and no penalty gets the solution 0.
        """
        width = gram.shape[-1]
        penalties = np.broadcast_to(penalty, gram.shape[:-1]).reshape(-1, width)
        systems = zip(gram.reshape(-1, width, width), penalties, strict=True)
        return cls([Cholesky(G, ridge) if ridge.any() or G.any() else None for G, ridge in systems])

    def solve(self, right: np.ndarray) -> np.ndarray:
        """θ, shaped like `right`, which is (..., r) or (..., r, m)."""
        width = max((len(factor.lower) for factor in self.factors if factor), default=1)
        sides = right.reshape(len(self.factors), width, -1)
        solutions = [
            factor.solve(side) if factor else 0 * side
            for factor, side in zip(self.factors, sides, strict=True)
        ]
        return np.reshape(solutions, right.shape)
