"""A sigmoid on the kernel's predictions, for outcomes that level off at their bounds."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from cme.linalg.backend import Array, namespace


@dataclass(frozen=True)
class Link:
    """middle + reach · tanh(shift + slope · m), or m itself when `reach` is 0.

    Ridge regression extends a trend past a click rate of 1, and so do the weights that balance
    its features. Two more numbers, fitted to held-out predictions, stop both.
    """

    middle: float = 0.0
    reach: float = 0.0
    shift: float = 0.0
    slope: float = 1.0

    @classmethod
    def fit(cls, predicted: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Link:
        """The sigmoid between the outcome's extremes, if it beats a straight line."""
        middle, reach, root = float(y.max() + y.min()) / 2, float(np.ptp(y)) / 2, np.sqrt(weights)
        if not reach or not np.ptp(predicted):
            return cls()
        start = np.arctanh((y.mean() - middle) / reach), 1 / reach
        found = least_squares(
            lambda p: root * (cls(middle, reach, *p)(predicted) - y), start, method="lm"
        )
        line = np.linalg.lstsq(np.column_stack([root, root * predicted]), root * y)[1].sum()
        # By Akaike's criterion, as if the sigmoid had one more number than the line.
        better = np.sum(found.fun**2) < line * (1 - 2 / len(y)) and found.x[1] > 0
        return cls(middle, reach, *found.x.tolist()) if better else cls()

    def __call__(self, predicted: Array) -> Array:
        if not self.reach:
            return predicted
        bent = namespace(predicted).tanh(self.shift + self.slope * predicted)
        return self.middle + self.reach * bent
