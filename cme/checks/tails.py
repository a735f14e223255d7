"""A mean that hangs on outcomes too rare to have been logged."""

from __future__ import annotations

import numpy as np

from cme.findings import Finding
from cme.inference.scores import Scores

FEWEST = 10  # values in a tail, for its shape to be judged
HEAVY = 0.9  # a Pareto shape at which a mean barely exists; below it, intervals were seen to hold
BASE = 0.1  # a tail is measured from this quantile of the other end, which stands for zero
MANY_TERMS = 30  # if so many share the variance, the tail is explained, or has been logged


def tail_shape(y: np.ndarray) -> float:
    """Hill's estimate of the Pareto shape of y's upper tail: the mean of log(height / threshold).

    As in Pareto smoothed importance sampling, the tail is the largest 3 √n values, and a fifth of
    all at most. The threshold is the next one. With too short a tail, the shape is 0.
    """
    heights = np.sort(y - np.quantile(y, BASE))
    heights = heights[heights > 0]
    size = int(min(3 * len(heights) ** 0.5, 0.2 * len(heights)))
    if size < FEWEST:
        return 0.0
    return float(np.mean(np.log(heights[-size:] / heights[-size - 1])))


def heavy_tail(
    y: np.ndarray, scores: Scores, rows: np.ndarray | slice = slice(None)
) -> list[Finding]:
    """A finding if a few of the `scores` make most of their variance, and either tail of the
    outcomes behind them, `y[rows]`, is very heavy."""
    effective_terms = 1 / (scores.variance.concentration or np.inf)
    if not 0 < effective_terms < MANY_TERMS:
        return []
    y = np.asarray(y)[rows]
    if not len(y):
        return []
    shape = max(tail_shape(y), tail_shape(-y))
    if shape < HEAVY:
        return []
    problem = (
        f"The outcome has a very heavy tail (Pareto shape {shape:.1f}), and a few rows make most "
        "of the error. Larger values that the log has not met could move the mean far outside its "
        "interval. Cap the outcome, take its logarithm, or compare quantiles."
    )
    return [Finding("heavy_tail", problem)]
