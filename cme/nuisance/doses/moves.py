"""Weights for the outcome's distribution under a dose policy.

The weights spread over offsets u from the policy's dose, and each row's outcome is *moved* by the
curve f(u). A mean needs only the mean of those moves taken out. A distribution is also widened and
skewed by them, even if f is smooth. So the weights are calibrated until the moves are distributed
as the policy's own are.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from cme.compute.blocks import by_row, row_slices
from cme.compute.ridge import Ridge
from cme.nuisance.doses.offset_curve import BLOCK_ROWS, OffsetCurve

N_STEPS = 12  # smooth steps along each curve, whose means the weights are to match
WIDTH = 0.5  # of a step, in standard deviations of y − f
LEAST_SPREAD = 0.01  # of y − f, in y's: an outcome without noise still gets steps of some width
REACH = 3.0  # widths, by which the steps run beyond the policy's own moves
PENALTY = 0.1  # in effective rows


class Moves(NamedTuple):
    """The `curve` at the logged rows' `offsets`, and at the policy's `own`, which have those
    `chances`."""

    curve: OffsetCurve
    offsets: np.ndarray
    own: np.ndarray
    chances: np.ndarray

    def calibrated(self, weights: np.ndarray, y: np.ndarray) -> np.ndarray:
        """(n,) weights w + |w| hᵀφ, of the same sum, for outcomes y in standard units.

        A CDF is about F(t − f), so φ holds smooth steps in f. It has steps in the model's own curve
        s too, since the model's part must stay balanced. h is the ridge solution that brings φ's
        weighted mean to the policy's. If both curves are flat, the weights stay as they are.
        """
        rows = np.flatnonzero(weights)
        if len(rows) < 2:
            return weights
        total = weights.sum()
        w = weights[rows] / total
        size = np.abs(w)
        moves = np.asarray(by_row(self.curve.both, self.offsets))[rows]
        own = self.curve.both(self.own)
        spread = float(np.cov(y[rows] - moves[:, 0], aweights=size, ddof=0)) ** 0.5
        width = WIDTH * max(spread, LEAST_SPREAD)
        places = np.linspace(own.min(0) - REACH * width, own.max(0) + REACH * width, N_STEPS)

        def steps(moves: np.ndarray) -> np.ndarray:
            """φ, (m, 2 × steps), at (m, 2) values of f and s."""
            return np.asarray(ndtr((places - moves[:, None]) / width).reshape(len(moves), -1))

        blocks = row_slices(len(rows), BLOCK_ROWS)
        centre = sum(size[b] @ steps(moves[b]) for b in blocks) / size.sum()
        gap = self.chances @ steps(own) - centre
        gram = np.zeros((len(gap), len(gap)))
        for b in blocks:
            centred = steps(moves[b]) - centre
            gap -= w[b] @ centred
            gram += centred.T * size[b] @ centred
        h = Ridge.factor(gram, PENALTY * float(w @ w)).solve(gap)

        found = weights.astype(float)
        for b in blocks:
            found[rows[b]] += total * size[b] * ((steps(moves[b]) - centre) @ h)
        return found
