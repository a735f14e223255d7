"""The bias of smooth weights at a corner in a dose response."""

from __future__ import annotations

import numpy as np

DEGREE = 3  # of the smooth bend that a corner is told from; more would take the corner's place
SIDE_ROWS = 30  # on each side of the dose; with fewer, a corner cannot be measured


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
    regressors = [np.abs(offset), *(offset**power for power in range(DEGREE + 1))]
    local_weights = counts * np.exp(-0.5 * offset**2)
    both = np.column_stack([*regressors, change])
    sums = np.array([(local_weights * regressor) @ both for regressor in regressors])
    # The system is singular where the doses are so few that a polynomial passes through them all.
    coefficients = np.linalg.lstsq(sums[:, :-1], sums[:, -1], rcond=1e-10)[0]
    return float(coefficients[0] * np.mean(weights * regressors[0]))
