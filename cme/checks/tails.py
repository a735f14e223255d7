"""A mean that hangs on outcomes too rare to have been logged."""

from __future__ import annotations

import numpy as np

from cme.inference.scores import Scores, effective_size

TAIL_ROOTS, TAIL_SHARE = 3, 0.2  # the tail is 3 √n values, and a fifth at most, as in PSIS
FEWEST = 10  # values in a tail, for its shape to be judged
HEAVY = 0.7  # a Pareto shape past which a mean settles too slowly for any normal interval
MANY_TERMS = 30  # if so many share the variance, the tail is explained, or has been logged


def tail_shape(y: np.ndarray) -> float:
    """Hill's estimate of the Pareto shape of the distances from the median."""
    distances = np.sort(np.abs(y - np.median(y)))
    distances = distances[distances > 0]
    size = int(min(TAIL_ROOTS * len(distances) ** 0.5, TAIL_SHARE * len(distances)))
    return float(np.mean(np.log(distances[-size:] / distances[-size - 1]))) if size >= FEWEST else 0


def heavy_tail(y: np.ndarray, scores: Scores) -> list[str]:
    """`y` holds the outcomes behind the scores, or a sample of them."""
    terms = effective_size((scores.terms / (np.linalg.norm(scores.terms) or 1.0)) ** 2)
    if not 0 < terms < MANY_TERMS or (shape := tail_shape(y)) < HEAVY:
        return []
    return [
        f"The outcome has a very heavy tail (Pareto shape {shape:.1f}), and a few rows make most "
        "of the error. Larger values that the log has not met could move the mean far outside its "
        "interval. Cap the outcome, take its logarithm, or compare quantiles."
    ]
