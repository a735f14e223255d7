"""A test's witness function as a curve, for plots and for JSON."""

import numpy as np

from cme import TestResult


def witness_curve(test: TestResult, points: int = 101) -> tuple[np.ndarray, np.ndarray]:
    """Outcomes across the range of the test's, less the far tails, and the witness at each."""
    outcomes = np.asarray(test.witness.outcomes)
    if outcomes.size != len(outcomes):
        raise ValueError("A witness curve needs one outcome. For several, call test.witness(y).")
    low, high = np.quantile(outcomes, [0.005, 0.995])
    if np.mean(outcomes == low) > 0.5 and low < outcomes.max():  # mostly zeros
        high = np.quantile(outcomes[outcomes > low], 0.95)
    y = np.linspace(low, high, points)
    return y, np.asarray(test.witness(y))
