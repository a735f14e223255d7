"""The bias of smooth weights at a corner in a dose response."""

from __future__ import annotations

import numpy as np

DEGREE = 3  # of the smooth bend that a corner is told from; more would take the corner's place
SIDE_ROWS = 30  # on each side of the dose; with fewer, a corner cannot be measured
RCOND = 1e-10  # with few different doses, a polynomial passes through them all


def kink_bias(
    offset: np.ndarray, change: np.ndarray, weights: np.ndarray, counts: np.ndarray
) -> float:
    """The estimate's bias if the response has a corner right at the policy's dose.

    `offset` is the logged dose less the policy's, in standard deviations, and `change` is the
    outcome less its prediction at the policy's dose. The corner's size is the coefficient of
    |offset| in a local polynomial regression, whose rows count by `counts`. The `weights` round a
    corner off by their mean of |offset|, which is 0 under the policy.
    """
    if min(np.count_nonzero(counts * side) for side in (offset < 0, offset > 0)) < SIDE_ROWS:
        return 0.0
    terms = [np.abs(offset), *(offset**power for power in range(DEGREE + 1))]
    both, local = np.column_stack([*terms, change]), counts * np.exp(-0.5 * offset**2)
    sums = np.array([(local * term) @ both for term in terms])
    size = np.linalg.lstsq(sums[:, :-1], sums[:, -1], rcond=RCOND)[0][0]
    return float(size * np.mean(weights * terms[0]))
