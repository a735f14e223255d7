"""Where a threshold lies: one scan along a variable's sorted values."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cme.features.search.sample import SearchSample
from cme.features.terms import Covariate, Direction, Step, Term

FEWEST_ROWS = 10  # on either side of a cut
TIE = 1e-5  # values that are closer are one, so that float32 and float64 agree on a row's side


def _best(
    sample: SearchSample, variable: Covariate | Direction, gains: np.ndarray, allowed: np.ndarray
) -> float | None:
    """The `allowed` cut of most gain, or None if there is none. `gains[i]` is the gain of a cut
    after the variable's i-th least value."""
    values = sample.values[variable][sample.order(variable)]
    allowed = allowed[:-1] & (np.diff(values) > TIE)
    if not allowed.any():
        return None
    place = np.where(allowed, gains[:-1], -np.inf).argmax()
    return (float(values[place]) + float(values[place + 1])) / 2


def new_cut(
    sample: SearchSample,
    variable: Covariate | Direction,
    residuals: np.ndarray,
    carrier: np.ndarray | None = None,
) -> float | None:
    """The cut of a variable at which the residuals' mean changes most, or None if it has none.

    With a `carrier` (n,), it is their slope on that which changes. The cut maximises

        (S − p Sₙ)² / (p (1 − p))

    where S sums carrier × residual below the cut, Sₙ sums it over all the rows, and p is the share
    of Σ carrier² below the cut.
    """
    order = sample.order(variable)
    if carrier is None:
        sums = np.cumsum(residuals[order], dtype=float)
        sizes = np.arange(1.0, len(order) + 1)
    else:
        sums = np.cumsum((carrier * residuals)[order], dtype=float)
        sizes = np.cumsum(np.square(carrier)[order], dtype=float)
    shares = sizes / (sizes[-1] or 1.0)
    balance = shares * (1 - shares)
    allowed = balance > FEWEST_ROWS / len(order)
    gains = (sums - shares * sums[-1]) ** 2 / np.where(allowed, balance, 1)
    return _best(sample, variable, gains, allowed)


def with_moved_cuts(
    sample: SearchSample, term: Term, coefficients: np.ndarray, residuals: np.ndarray
) -> tuple[Term, float]:
    """The term with each of its cuts where the squared error is least, and the fall in that error.

    The `coefficients` of its features are held as they are.
    """
    factors = list(term.factors)
    new_residuals = residuals
    for i, step in enumerate(factors):
        if not isinstance(step, Step):
            continue
        others = Term((*factors[:i], *factors[i + 1 :]))
        beta = coefficients.astype(new_residuals.dtype)
        height = beta @ others(sample.values) if others.factors else beta
        partial = new_residuals + height * step(sample.values)[0]
        # A row inside the cut has the error (partial − height)², in place of partial².
        falls = (height * (2 * partial - height))[sample.order(step.variable)].cumsum(dtype=float)
        cut = _best(sample, step.variable, -falls if step.is_above else falls, np.isfinite(falls))
        factors[i] = step if cut is None else replace(step, cut=cut)
        new_residuals = partial - height * factors[i](sample.values)[0]
    return Term(tuple(factors)), float((residuals - new_residuals) @ (residuals + new_residuals))
