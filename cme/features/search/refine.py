"""Better forms of the terms that a fit already has."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cme.features.search.cuts import with_moved_cuts
from cme.features.search.fit import FitState, TermFit
from cme.features.search.sample import TIE
from cme.features.search.screens import CUT_COST, Candidates
from cme.features.terms import Bumps, Level, Step, Term

MORE_KNOTS = 1.7  # times as many, along each variable
FINE_CURVE = 10  # the knots of a curve that may hide a jump
JUMP = 16.0  # the χ² that shows a jump
WIDEST = 150  # features in one term
EVIDENCE_A_FEATURE = 10.0  # in χ²: what a weaker term misses is too faint to be fitted


def finer(fit: TermFit, parts: dict[Term, np.ndarray]) -> Candidates:
    """Strong terms with more knots.

    `parts` holds each one's fit, in residual standard deviations.
    """
    found = {}
    for term, part in parts.items():
        factors = (
            fit.sample.bumps(f.variable, round(MORE_KNOTS * f.width)) if isinstance(f, Bumps) else f
            for f in term.factors
        )
        closer = replace(term, factors=tuple(factors))
        if term.width < closer.width <= min(WIDEST, part @ part / EVIDENCE_A_FEATURE):
            found[closer] = max(fit.costs[term], CUT_COST)
    return found


def jumps(fit: TermFit, state: FitState) -> Candidates:
    """Steps where a fine curve rounds off a jump. It overshoots on one side and falls short on
    the other, so residuals are compared over half a knot's rows either way (a Haar wavelet)."""
    sample = fit.sample
    found = {}
    for term, cost in fit.costs.items():
        if len(term.factors) > 1 or term.width < FINE_CURVE:
            continue
        variable = term.factors[0].variable
        rows = max(sample.n_rows // term.width // 2, 1)
        assert not isinstance(variable, Level)
        order = sample.order(variable)
        values = sample.values[variable][order]
        sums = state.residuals[order].cumsum(dtype=float)
        before = sums[: -2 * rows]
        middle = sums[rows:-rows]
        after = sums[2 * rows :]
        chi2 = (after - 2 * middle + before) ** 2 / (2 * rows * state.residual_std**2)
        chi2 *= np.diff(values)[rows : len(values) - rows] > TIE
        for _ in range(term.width // 2):
            place = chi2.argmax()
            if chi2[place] < JUMP:
                break
            cut = float(values[rows + place : rows + place + 2].mean(dtype=float))
            found[Term.of(Step(variable, cut))] = max(cost, 2 * CUT_COST)
            chi2[max(place - 2 * rows, 0) : place + 2 * rows] = 0
    return found


def moved_cuts(fit: TermFit, state: FitState) -> Candidates:
    """Terms with their cuts where the residuals point, if that gains more than a cut costs."""
    coefficients = fit.coefficients(state)

    def of_term(term: Term) -> Candidates:
        moved, gain = with_moved_cuts(fit.sample, term, coefficients[term], state.residuals)
        is_better = gain > CUT_COST * state.residual_std**2
        return {moved: max(fit.costs[term], 2 * CUT_COST)} if is_better else {}

    return fit.sample.gather(of_term, fit.costs)
