"""Tests of the residuals for level effects. An `add_` function says if it added any."""

from __future__ import annotations

from itertools import combinations, product

import numpy as np
import pandas as pd

from cme.features.levels import CODE_VALUES, Categories, LevelSums, LevelTerm
from cme.features.search.fit import FitState, TermFit
from cme.features.search.sample import indicator_matrix
from cme.features.terms import Crossing, Level, Term, Variable

# The standard errors that level effects must show. A category is expected to have some, and they
# cost little where it has none. Most whole numbers are counts, and slopes have many columns to try.
CATEGORY_ERRORS = 2.0
CODE_ERRORS = 4.0
SLOPE_ERRORS = 5.0
LEVEL_COLUMNS = 12  # of a category's indicators, the commonest are searched
MOST_CROSSINGS = 100  # pairs of categories that are tested
SLOPED_CODES = 25  # a whole number with fewer values gets its slopes from a surface
CLUSTERED = (0.02, 0.98)  # the share of a clustered column's variance between levels
MOST_CLUSTERED = 8  # such columns, at most
SLOPE_ROWS = 20_000  # on which slopes are tested


def add_any(fit: TermFit, state: FitState, categories: Categories) -> bool:
    """Adds to the fit whichever shifts and slopes by level the residuals show."""
    shifts = add_shifts(fit, state, categories.declared, CATEGORY_ERRORS)
    codes = add_shifts(fit, state, categories.possible, CODE_ERRORS)
    many = [level for level in categories.possible if fit.sample.codes(level).max() >= SLOPED_CODES]
    return add_slopes(fit, state, categories.declared + many) or shifts or codes


def add_shifts(fit: TermFit, state: FitState, levels: list[Level], least_errors: float) -> bool:
    """Adds a shift by level for each category whose effects show by over `least_errors` standard
    errors. The surest goes first, and the others are tested on what it leaves, since many may say
    the same."""
    before = len(fit.level_terms)
    residuals = state.residuals
    terms = [term for term in map(LevelTerm, levels) if term not in fit.level_terms]
    while terms:
        errors = {term: fit.sample.level_sums(term, residuals).errors for term in terms}
        terms = sorted((t for t in terms if errors[t] > least_errors), key=errors.__getitem__)
        if terms:
            fit.level_terms.append(surest := terms.pop())
            residuals = residuals - fit.level_effects(surest, residuals)
    return len(fit.level_terms) > before


def add_slopes(fit: TermFit, state: FitState, levels: list[Level]) -> bool:
    """Adds a slope by level for each category that shows one, along the surest column."""
    sample = fit.sample
    before = len(fit.level_terms)
    rows = slice(SLOPE_ROWS)
    logged = [term.factors[0].variable.columns[0] for term in fit.lines]
    carriers = [c for c in sample.forms if c.index in logged and c.index < sample.n_context]
    if not levels or not carriers:
        return False
    values = np.array([sample.values[carrier][rows] for carrier in carriers]).T
    values = np.ascontiguousarray(values)
    parts = LevelSums.parts(values * state.residuals[rows, None], values * values)
    for level in levels:
        by_level = indicator_matrix(sample.codes(level)[rows])
        errors = LevelSums(*(by_level @ part for part in parts)).errors
        terms = [LevelTerm(level, carrier) for carrier in carriers]
        errors[[term in fit.level_terms for term in terms]] = 0
        errors[[carrier.index in level.columns for carrier in carriers]] = 0
        if errors.max() <= SLOPE_ERRORS:
            continue
        # That screen takes the rows to be independent, so its choice is tested again.
        surest = terms[errors.argmax()]
        if sample.level_sums(surest, state.residuals).errors > SLOPE_ERRORS:
            fit.level_terms.append(surest)
    return len(fit.level_terms) > before


def add_crossings(fit: TermFit, state: FitState, categories: Categories) -> bool:
    """Adds a shift for each cell of two categories, where the cells differ beyond their sum.

    One of the two must have more levels than are searched, since products of indicators serve the
    rest. The other may also be a number with a few values. Slopes by level serve one with two.
    """
    sample = fit.sample
    fitted = [term.level for term in fit.level_terms]
    few_valued = [
        Level((column.index,))
        for column, count in zip(sample.columns, sample.n_values, strict=True)
        if column.index < sample.n_context and 2 < count <= CODE_VALUES
    ]
    levels = categories.declared + [each for each in categories.possible if each in fitted]
    sizes = {level: sample.codes(level).max() + 1 for level in levels}
    if max(sizes.values(), default=0) <= LEVEL_COLUMNS:
        return False
    pairs = [
        (first, second)
        for first, second in combinations(levels + few_valued, 2)
        if max(sizes.get(first, 0), sizes.get(second, 0)) > LEVEL_COLUMNS
    ]

    def shows(first: Level, second: Level) -> bool:
        """A screen that keeps nothing in memory, and takes the rows to be independent."""
        cells, _ = pd.factorize(sample.codes(second) * sizes[first] + sample.codes(first))
        return bool(LevelSums.of(cells, np.ones(len(cells)), state.residuals).errors > SLOPE_ERRORS)

    shown = [Crossing.of(*pair) for pair in pairs[:MOST_CROSSINGS] if shows(*pair)]
    return add_shifts(fit, state, list(shown), SLOPE_ERRORS)


def clustered_columns(fit: TermFit, lines: list[Term]) -> list[Variable]:
    """Of the variables of these `lines`, those that differ most between the levels that have
    effects. A line along such a column takes up part of those effects, and so is biased."""
    shares: dict[Variable, float] = {}
    for term, line in product(fit.level_terms, lines):
        variable = line.factors[0].variable
        if max(line.columns) < fit.sample.n_context and term.carrier is None:
            value = fit.sample.values[variable]
            sums = fit.sample.level_sums(term, value - value.mean())
            share = 1 / (1 + sums.penalty)  # of its variance, between the levels
            if sums.errors > SLOPE_ERRORS and CLUSTERED[0] < share < CLUSTERED[1]:
                shares[variable] = max(share, shares.get(variable, 0.0))
    return sorted(shares, key=shares.__getitem__, reverse=True)[:MOST_CLUSTERED]
