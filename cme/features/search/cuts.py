"""Where a threshold lies: one scan along a variable's sorted values."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cme.features.search.sample import SearchSample
from cme.features.terms import Covariate, Direction, Step, Term

FEWEST_ROWS = 10  # on either side of a cut
MOST_CUTS = 8_192  # tried for a new threshold; a term's own cuts are later moved among all


def _cut_before(sample: SearchSample, variable: Covariate | Direction, place: int) -> float:
    """Halfway between the variable's `place` least values and the rest."""
    below, above = sample.values[variable][sample.order(variable)[place - 1 : place + 1]]
    return (float(below) + float(above)) / 2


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
    places = sample.rises(variable)
    places = places[:: 1 + len(places) // MOST_CUTS]
    if carrier is None:
        sums = _sums_below(residuals.take(order), places)
        sizes = np.append(places, len(order))
    else:
        carrier = carrier.take(order)
        sums = _sums_below(carrier * residuals.take(order), places)
        sizes = _sums_below(carrier * carrier, places)
    shares = sizes[:-1] / (sizes[-1] or 1.0)
    balance = shares * (1 - shares)
    allowed = np.flatnonzero(balance > FEWEST_ROWS / len(order))
    if not len(allowed):
        return None
    gains = (sums[:-1] - shares * sums[-1])[allowed] ** 2 / balance[allowed]
    return _cut_before(sample, variable, places[allowed[gains.argmax()]])


def _sums_below(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The sum of the `values` before each of the rising `places`, and then of all."""
    return np.add.reduceat(values, np.append(0, places)).cumsum(dtype=float)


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
        falls = (height * (2 * partial - height)).take(sample.order(step.variable))
        places = sample.rises(step.variable)
        gains = falls.cumsum(dtype=float).take(places - 1)
        best = places[gains.argmin() if step.is_above else gains.argmax()]
        factors[i] = replace(step, cut=_cut_before(sample, step.variable, best))
        new_residuals = partial - height * factors[i](sample.values)[0]
    return Term(tuple(factors)), float((residuals - new_residuals) @ (residuals + new_residuals))
