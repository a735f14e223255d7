"""A test's witness function as a curve, for plots and for JSON."""

import numpy as np

from cme import TestResult
from evaluation.report.disclosure import LoggedValues

POINTS = 101


def witness_curve(
    test: TestResult, span: tuple[float, float] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced outcomes, and the witness at each.

    They run across `span`: by default the test's outcomes, less the far tails.
    """
    low, high = span or _span(test)
    y = np.linspace(low, high, POINTS)
    return y, np.asarray(test.witness(y))


def shareable_span(test: TestResult) -> tuple[float, float]:
    """The default span, narrowed so that it neither ends at nor shows a single row's outcome."""
    low, high = LoggedValues(np.ravel(test.witness.outcomes)).top_coded(_span(test))
    return float(low), float(high)


def _span(test: TestResult) -> tuple[float, float]:
    outcomes = np.asarray(test.witness.outcomes)
    if outcomes.size != len(outcomes):
        raise ValueError("A witness curve needs one outcome. For several, call test.witness(y).")
    low, high = np.quantile(outcomes, [0.005, 0.995])
    if np.mean(outcomes == low) > 0.5 and low < outcomes.max():  # mostly zeros
        high = np.quantile(outcomes[outcomes > low], 0.95)
    return float(low), float(high)
