"""The few directions of the context in which a hole is sought, and a first guess at one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

N_CELLS = 28  # along each side of a grid
CELL = 0.17  # its width in standard deviations: a thinner band seldom shows
NORMAL_SCORES = np.linspace(-3.5, 3.5, 29)  # at which a skewed column's quantiles are kept


@dataclass(frozen=True)
class View:
    """The terms of a score: the `basis` times 1, some `columns` of x and, if it `is_curved`, their
    products. Those of the columns that have `quantiles` are first replaced by normal scores."""

    columns: list[int]
    basis: np.ndarray
    quantiles: dict[int, np.ndarray]
    is_curved: bool

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """(k, n): the terms of the contexts x (n, d)."""
        z = np.vstack([np.ones(len(x)), x.T[self.columns]])
        for place, column in enumerate(self.columns, start=1):
            if column in self.quantiles:  # like logarithms, normal scores make a ratio a sum
                z[place] = np.interp(z[place], self.quantiles[column], NORMAL_SCORES)
        return self.basis @ (quadratic_terms(z[1:]) if self.is_curved else z)


class Guess(NamedTuple):
    """The contexts whose score, `curve` · `view`(x), lies between −`width` and 0. The score is
    about a distance in standard deviations. The width may be infinite."""

    view: View
    curve: np.ndarray
    width: float


def cells_of(values: np.ndarray) -> np.ndarray:
    """The cell of each value along a side of the grid."""
    return np.clip(values / CELL + N_CELLS / 2, 0, N_CELLS - 1).astype(np.intp)


def quadratic_terms(z: np.ndarray) -> np.ndarray:
    """1, the k rows of z (k, n), and their products. For two: 1, a, b, a², ab and b²."""
    first, second = np.triu_indices(len(z))
    return np.vstack([np.ones(z.shape[1]), z, z[first] * z[second]])


def sphere(centres: np.ndarray) -> np.ndarray:
    """The squared distance from each of the (m, k) `centres`, on the `quadratic_terms`."""
    squares = np.equal(*np.triu_indices(centres.shape[1]))
    return np.column_stack([np.sum(centres**2, 1), -2 * centres, [squares] * len(centres)])
