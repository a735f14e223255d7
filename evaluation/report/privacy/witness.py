"""What a test's witness function shows, as far as it may be shared."""

import numpy as np
import pandas as pd

from cme import TestResult
from evaluation.report.privacy.disclosure import FEWEST_ROWS, LoggedValues

POINTS = 101
TYPICAL_SHARE = 0.1
"""The share of the rows, at each end of the witness, that count as typical."""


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


def typical_outcomes(test: TestResult) -> pd.DataFrame:
    """Each column's mean over the logged rows most typical of the `first` distribution, and over
    those most typical of the `second`."""
    examples = test.examples(len(test.witness.weights)).iloc[:, 1:]  # from first to second
    if len(examples) < 2 * FEWEST_ROWS:
        raise ValueError(f"Examples are means of {FEWEST_ROWS} rows a side, and there are fewer.")
    n_rows = max(FEWEST_ROWS, round(TYPICAL_SHARE * len(examples)))
    means = {"first": examples.head(n_rows).mean(), "second": examples.tail(n_rows).mean()}
    return pd.DataFrame(means)


def _span(test: TestResult) -> tuple[float, float]:
    outcomes = np.asarray(test.witness.outcomes)
    if outcomes.size != len(outcomes):
        raise ValueError("A witness curve needs one outcome. For several, call test.witness(y).")
    low, high = np.quantile(outcomes, [0.005, 0.995])
    if np.mean(outcomes == low) > 0.5 and low < outcomes.max():  # mostly zeros
        high = np.quantile(outcomes[outcomes > low], 0.95)
    return float(low), float(high)
