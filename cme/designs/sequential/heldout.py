"""Ridge fits to one half of the episodes, judged on the other."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.crossfit import CrossFit
from cme.designs.sequential.steps import Steps


@dataclass(frozen=True, eq=False)
class Halves:
    """Two-fold ridge regressions on the `used` rows of `steps`, for any (n, m) values."""

    steps: Steps
    used: np.ndarray
    sums: CrossFit

    @classmethod
    def of(cls, steps: Steps, blocks: np.ndarray, used: np.ndarray) -> Halves:
        gram = np.stack([steps.gram(used & (steps.half == half)) for half in (0, 1)])
        return cls(steps, used, CrossFit(gram, blocks))

    def _cross(self, values: np.ndarray) -> np.ndarray:
        masks = (self.used & (self.steps.half == half) for half in (0, 1))
        return np.stack([self.steps.cross(values * mask[:, None]) for mask in masks])

    def tune(self, values: np.ndarray) -> np.ndarray:
        """The penalties of least held-out error."""
        weights = self.used * self.steps.weight
        centred = values - weights @ values / weights.sum()
        return self.sums.tune(self._cross(centred), square=float(np.sum(weights @ centred**2)))

    def coefficients(self, values: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        """For each half, the coefficients that are fitted to the other, (2, C, r, m)."""
        return self.sums.coefficients(self._cross(values), penalties)

    def error(self, values: np.ndarray, penalties: np.ndarray) -> float:
        """The held-out sum of squares."""
        weights = self.used * self.steps.weight
        return float(np.sum(weights @ self.residuals(values, penalties) ** 2))

    def residuals(self, values: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        """Each row's values less their prediction from the other half, (n, m)."""
        first, second = map(self.steps.apply, self.coefficients(values, penalties))
        return values - np.where(self.steps.half[:, None], second, first)
