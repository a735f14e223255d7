"""On a long log, Gram matrices come from a sample of the rows.

A row whose weight w is below its cell's floor is kept with chance w / floor, and then weighs the
floor. That leaves every sum unbiased, and the heavy rows and the rare actions exact. The imbalance,
the residuals and the scores are still those of every row.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.products import Split

FEWEST_ROWS = 100_000  # the whole matrix of a shorter log takes a fraction of a second
LEAST_SHARE = 0.15  # of a cell's rows, so that the sketch's error falls as the sampling error does


@dataclass(frozen=True)
class Sketch:
    """A sample that keeps about `rows_a_feature` rows for each feature in each cell.

    `scramble` is a prime. A row's uniform number times it, modulo 1, is free of the row's fold and
    of other sketches.
    """

    rows_a_feature: int
    scramble: int

    def floors(self, weights: np.ndarray, cells: Split, *, n_rows: int, width: int) -> np.ndarray:
        """Each cell's floor, for `width` features. A floor of 0 keeps every row.

        `weights` and `cells` are those of a sample of the log's `n_rows`.
        """
        totals = cells.sums(weights) * n_rows / len(weights)
        counts = cells.sums(weights > 0) * n_rows / len(weights)
        kept = np.maximum(self.rows_a_feature * width, LEAST_SHARE * counts)
        return np.where(counts > kept, totals / kept, 0.0)

    def __call__(self, weights: np.ndarray, floor: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """Weights with the same expectation, each of them 0 or at least its `floor`."""
        return np.maximum(weights, floor) * (weights > uniforms * self.scramble % 1 * floor)


OF_MODEL = Sketch(100, 104_729)  # the fit's noise then adds under 1% to the sampling error
OF_WEIGHTS = Sketch(50, 7_919)  # a Newton step then leaves about 1 / √50 of the imbalance
