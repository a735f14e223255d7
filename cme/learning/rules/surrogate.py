"""A storable stand-in for a model that holds logged rows, fitted to that model's predictions."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.compute.blocks import row_slices
from cme.learning.rules.basis import BLOCK_ROWS, Basis
from cme.learning.rules.forest import TREE_ROWS, Boosting, RegressionTree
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
        """A copy of the (n, K) `table`, for contexts x in random order."""
        x, table = x[:TREE_ROWS], table[:TREE_ROWS]  # there is no noise for more to average out
        smooth = cls(basis, basis.regress(x, table))
        return cls(basis, smooth.coefficients, tuple(STEPS.fit(x, table - smooth(x), rng)))

    @classmethod
    def constant(cls, values: np.ndarray, n_features: int) -> Surrogate:
        """The same (K,) values for every row."""
        return cls(Basis.linear(0.0), np.vstack([values, np.zeros((n_features, len(values)))]))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        table = self.basis.times(x, self.coefficients)
        for rows in row_slices(len(x), 8 * BLOCK_ROWS) if self.trees else ():
            block = np.ascontiguousarray(x[rows])
            for tree in self.trees:
                table[rows] += tree(block)
        return table

    def times(self, factor: float) -> Surrogate:
        trees = tuple(tree.times(factor) for tree in self.trees)
        return replace(self, coefficients=factor * self.coefficients, trees=trees)
