"""A sigmoid on a linear fit's predictions, for outcomes that level off at their bounds."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import leastsq

from cme.compute.backend import Array, namespace

BINS = 200  # of the predictions: the sigmoid is all but straight within one


@dataclass(frozen=True)
class Link:
    """middle + half_range · tanh(shift + slope · m), or m itself when `half_range` is 0.

    Ridge regression extends a trend past a click rate of 1, and so do the weights that balance
    its features. Two more numbers, fitted to held-out predictions, stop both.
    """

    middle: float = 0.0
    half_range: float = 0.0
    shift: float = 0.0
    slope: float = 1.0

    @classmethod
    def fit(cls, predicted: np.ndarray, y: np.ndarray, weights: np.ndarray | float = 1.0) -> Link:
        """The sigmoid between the extremes of `y`, by least squares; or none, if a line does as
        well.

        The rows are first averaged within `BINS` bins of the (n,) predictions.
        """
        middle = float(y.max() + y.min()) / 2
        half_range = float(np.ptp(y)) / 2
        if not half_range or not np.ptp(predicted):
            return cls()
        weights = np.broadcast_to(weights, len(y))
        bins = ((predicted - predicted.min()) * (BINS / np.ptp(predicted))).astype(np.intp)
        sizes, *sums = (np.bincount(bins, weights * each) for each in (1.0, predicted, y))
        x, means = (total[sizes > 0] / sizes[sizes > 0] for total in sums)
        root = np.sqrt(sizes[sizes > 0])
        if len(root) <= 2:
            return cls()

        def errors(parameters: np.ndarray) -> np.ndarray:
            shift, slope = parameters
            return root * (cls(middle, half_range, shift, slope)(x) - means)

        start = np.arctanh((y.mean() - middle) / half_range), 1 / half_range
        shift, slope = leastsq(errors, start, full_output=True)[0].tolist()
        line_error = np.linalg.lstsq(np.column_stack([root, root * x]), root * means)[1].sum()
        # By Akaike's criterion, as if the sigmoid had one more number than the line.
        noise = (weights @ y**2 - (root * means) @ (root * means) + line_error) / len(y)
        is_better = np.sum(errors(np.array([shift, slope])) ** 2) < line_error - 2 * noise
        return cls(middle, half_range, shift, slope) if is_better and slope > 0 else cls()

    def stretched(self, factor: float, centre: float) -> Link:
        """The same link, for predictions that lie `factor` times as far from a `centre`."""
        slope = self.slope / factor
        return replace(self, shift=self.shift + (self.slope - slope) * centre, slope=slope)

    def __call__(self, predicted: Array) -> Array:
        if not self.half_range:
            return predicted
        bent = namespace(predicted).tanh(self.shift + self.slope * predicted)
        return self.middle + self.half_range * bent
