"""Intervals and tests that hold however often one looks at a growing log.

An estimate from n rows that lies z standard errors from the truth has the likelihood ratio

    Λₘ = exp(z² r / 2(1 + r)) / √(1 + r),    r = n / m

against a normal mixture of other values (Robbins, 1970). As rows come in, Λₘ is a martingale of
mean 1, and so is its average Λ over several m. By Ville's inequality, the chance that Λ ever
reaches 1 / α is at most α. With an estimated standard error that holds as n grows (Waudby-Smith and
others, 2024).
"""

from __future__ import annotations

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri

MIXTURE_ROWS = np.array([50, 2_000, 80_000])
"""The values of m, fixed before any data. Each is sharpest near 8m rows. Together they keep a 95%
interval within 1.8 times its usual width from 200 effective rows to 5 million."""


def _log_likelihood_ratio(z: float, n_rows: float) -> float:
    """log Λ, for an estimate from `n_rows` that lies z standard errors from the truth."""
    r = max(n_rows, 1) / MIXTURE_ROWS
    each = z**2 * r / (2 * (1 + r)) - np.log1p(r) / 2
    return float(np.logaddexp.reduce(each) - np.log(len(r)))


def critical_value(level: float, n_rows: float) -> float:
    """The z at which Λ = 1 / (1 − level). It takes the place of 1.96."""
    threshold = -np.log1p(-level)
    return float(brentq(lambda z: _log_likelihood_ratio(z, n_rows) - threshold, 0, 1e3))


def single_look_level(level: float, n_rows: float) -> float:
    """The level of the ordinary interval that, taken at every look, always holds at `level`."""
    return float(1 - 2 * ndtr(-critical_value(level, n_rows)))


def anytime_pvalue(pvalue: float, n_rows: float) -> float:
    """1 / Λ, from the two-sided `pvalue` of a single look."""
    z = -ndtri(pvalue / 2)
    return float(np.minimum(np.exp(-_log_likelihood_ratio(z, n_rows)), 1))
