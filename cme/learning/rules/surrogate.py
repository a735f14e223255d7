"""A storable stand-in for a model that holds logged rows, fitted to that model's predictions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.learning.rules.basis import Basis
from cme.learning.rules.forest import Boosting, RegressionTree
from cme.storage import storable

STEPS = Boosting(rounds=25, depth=4, rate=0.4)
"""Picks up the thresholds that smooth features blur. Predictions hold no noise, so it is bold."""


@storable("surrogate")
@dataclass(frozen=True, eq=False)
class Surrogate:
    """(n, K) values of encoded contexts: basis(x) · coefficients, plus a sum of trees."""

    basis: Basis
    coefficients: np.ndarray
    trees: tuple[RegressionTree, ...] = ()

    @classmethod
    def fit(
        cls, x: np.ndarray, table: np.ndarray, basis: Basis, rng: np.random.Generator
    ) -> Surrogate:
        smooth = cls(basis, basis.regress(x, table))
        return cls(basis, smooth.coefficients, tuple(STEPS.fit(x, table - smooth(x), rng)))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return sum((tree(x) for tree in self.trees), self.basis.times(x, self.coefficients))
