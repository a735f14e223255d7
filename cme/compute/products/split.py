"""A division of the rows into classes, within which sums are taken."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import numpy as np


@dataclass(frozen=True)
class Split:
    """The rows in classes, such as folds.

    `codes` (n,) holds each row's class, as a flat index into an array of `shape`. With F folds and
    C cells, `folds * cells` has the shape (F, C), and the codes fold · C + cell.
    """

    codes: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def of(cls, codes: np.ndarray) -> Split:
        """The split with these (n,) class numbers, which count from 0."""
        return cls(codes, (int(codes.max()) + 1,))

    def __getitem__(self, rows: slice | np.ndarray) -> Split:
        return Split(self.codes[rows], self.shape)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """The sum of (n,) values within each class, as an array of `shape`."""
        sums = np.bincount(self.codes, weights=values, minlength=prod(self.shape))
        return sums.reshape(self.shape)

    def __mul__(self, other: Split) -> Split:
        shape = self.shape + other.shape
        kind = np.int16 if prod(shape) < 2**15 else np.int32  # short codes sort in linear time
        return Split(self.codes.astype(kind) * prod(other.shape) + other.codes.astype(kind), shape)
