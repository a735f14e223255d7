"""A test that several estimates of the same units are all zero."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from cme.inference.bootstrap import draw_peaks
from cme.results.estimate import Estimate


class LargestGap(NamedTuple):
    """The largest of the gaps from zero as a normal score, and the chance of one so large."""

    statistic: float
    pvalue: float


def largest_gap(estimates: Sequence[Estimate], *, seed: int) -> LargestGap:
    """The p-value allows for the number of estimates, and for their correlations."""
    least = min(each.pvalue for each in estimates)
    statistic = float(-ndtri(least / 2))
    peaks = draw_peaks((each.by_row for each in estimates if each.by_row), seed)
    # Past the draws' range, Bonferroni's bound is the more exact.
    by_draws = (1 + np.sum(peaks >= statistic)) / (1 + len(peaks))
    return LargestGap(statistic, float(np.clip(by_draws, least, least * len(estimates))))
