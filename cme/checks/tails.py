"""A mean that hangs on outcomes too rare to have been logged."""

from __future__ import annotations

import numpy as np

from cme.findings import Finding
from cme.inference.scores import Scores

TAIL_ROOTS, TAIL_SHARE = 3, 0.2  # the tail is 3 √n values, and a fifth at most, as in PSIS
FEWEST = 10  # values in a tail, for its shape to be judged
HEAVY = 0.9  # a Pareto shape at which a mean barely exists; below it, intervals were seen to hold
BASE = 0.1  # a tail is measured from this quantile of the other end, which stands for zero
MANY_TERMS = 30  # if so many share the variance, the tail is explained, or has been logged


def tail_shape(y: np.ndarray) -> float:
    """Hill's estimate of the Pareto shape of the upper tail."""
    heights = np.sort(y - np.quantile(y, BASE))
    heights = heights[heights > 0]
    size = int(min(TAIL_ROOTS * len(heights) ** 0.5, TAIL_SHARE * len(heights)))
    return float(np.mean(np.log(heights[-size:] / heights[-size - 1]))) if size >= FEWEST else 0.0


def heavy_tail(
    y: np.ndarray, scores: Scores, rows: np.ndarray | slice = slice(None)
) -> list[Finding]:
    """These `rows` of `y` are the outcomes behind the scores."""
    terms = 1 / (scores.variance.concentration or np.inf)
    if not (0 < terms < MANY_TERMS and len(y := np.asarray(y)[rows])):
        return []
    if (shape := max(tail_shape(y), tail_shape(-y))) < HEAVY:
        return []
    problem = (
        f"The outcome has a very heavy tail (Pareto shape {shape:.1f}), and a few rows make most "
        "of the error. Larger values that the log has not met could move the mean far outside its "
        "interval. Cap the outcome, take its logarithm, or compare quantiles."
    )
    return [Finding("heavy_tail", problem)]
