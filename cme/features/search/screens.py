"""Cheap tests that point to the columns and the pairs of columns in which residuals have a pattern.

A test that is beyond chance is a *lead*. Each screen turns its leads into *candidates*: terms, each
with a *cost*, the log of the number of like terms that were searched. `selection` then judges them
exactly. The screens take (n,) residuals of mean 0 and variance 1.
"""

from __future__ import annotations

from itertools import combinations, product
from math import comb

import numpy as np
from scipy.special import log_ndtr

from cme.compute.blocks import add_up, map_blocks, row_slices
from cme.features.search.cuts import new_cut
from cme.features.search.sample import BINS, WAVES, SearchSample, binned
from cme.features.terms import Bumps, Covariate, Factor, Line, Step, Term

Candidates = dict[Term, float]
Interactions = dict[tuple[int, int], float]
"""Pairs of the searched columns, by their places, each with its χ²."""

COARSER = (4, 8, BINS)  # the numbers of bins in which a histogram is tested
FALSE_LEADS = 2.0  # that a screen may give on pure noise
FEWEST_TESTS = 8  # a screen of fewer tests is judged as if it had this many
# Knots along each variable, each with the χ² that a lead needs to be tried with so many.
CURVE_KNOTS = {6: -np.inf, 12: 0, 24: 45}
SURFACE_KNOTS = {4: 0, 7: 60}
SOLID_KNOTS = 4  # for three variables
MOST_LEADS = {"curves": 16, "pairs": 12, "triples": 2, "grown": 8}  # of each screen, in one round
MOST_FACTORS = 4  # of a term that is grown from another
WIDEST_GROWN = 100  # features of such a term
TRIPLE_COLUMNS = 80  # the triples grow as the cube of the columns
TRIPLE_ROWS = 12_000  # on which they are screened
CUT_COST = 2.0  # about seven cuts of a column are as different as independent trials
PLAIN_EXCESS = 35.0  # the χ², less its degrees of freedom, that chance could hardly give
PRODUCT_ROWS = 4_096  # multiplied at once, so that they stay in the cache


def _log_pvalues(chi2: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """log P(χ² > chi2), by Wilson and Hilferty's cube root.

    It keeps the order far into the tail.
    """
    degrees = np.maximum(degrees, 1)
    variance = 2 / (9 * degrees)
    return log_ndtr((1 - variance - np.cbrt(chi2 / degrees)) / np.sqrt(variance))


def _leads(log_pvalues: np.ndarray, *, most: int) -> np.ndarray:
    """The positions of up to `most` of the least p-values, if they are beyond chance."""
    order = np.argsort(log_pvalues, kind="stable")[:most]
    return order[log_pvalues[order] < np.log(FALSE_LEADS / max(len(log_pvalues), FEWEST_TESTS))]


def curve_knots(chi2: float) -> list[int]:
    """The numbers of knots worth trying for a curve of this strength."""
    return [count for count, least in CURVE_KNOTS.items() if chi2 >= least]


def _forms(column: Covariate) -> list[Covariate]:
    """A column as it is logged and, if that differs, as it is straightened."""
    return list(dict.fromkeys([Covariate(column.index), column]))


def _histogram_tests(sums: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tests k histograms of residuals, given as their (k, BINS) `sums` and `sizes`, by

        χ² = Σ over the bins of sum² / size

    It gives each one's least log p-value among its `COARSER` forms, and the finest form's χ² less
    its degrees of freedom.
    """
    least = np.zeros(len(sums))
    for count in COARSER:
        total = sums.reshape(-1, count, BINS // count).sum(axis=2)
        size = sizes.reshape(-1, count, BINS // count).sum(axis=2)
        chi2 = np.sum(total**2 / np.maximum(size, 1), axis=1)
        degrees = np.sum(size > 0, axis=1) - 1
        least = np.minimum(least, _log_pvalues(chi2, degrees))
    return least, chi2 - degrees


def tests_along(values: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tests whether the residuals' mean varies along each of (k, n) standardised variables.

    It gives each one's log p-value, and its χ² less the degrees of freedom.
    """
    bins = binned(values)
    sums = np.array([np.bincount(each, residuals, BINS) for each in bins])
    sizes = np.array([np.bincount(each, minlength=BINS) for each in bins])
    return _histogram_tests(sums, sizes)


def _column_tests(sample: SearchSample, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`tests_along` each column in `sample.histograms`, whose bins are known already."""
    bins, sizes = zip(*sample.histograms.values(), strict=True)
    weights = residuals.astype(float)
    sums = np.array([np.bincount(each, weights, BINS) for each in bins])
    return _histogram_tests(sums, np.array(sizes))


def curves(sample: SearchSample, residuals: np.ndarray) -> Candidates:
    """A curve, a step and a straightened line, for each column that the residuals vary along."""
    columns = list(sample.histograms)
    if not columns:
        return {}
    log_pvalues, chi2 = _column_tests(sample, residuals)
    cost = float(np.log(len(columns)))
    found = {}
    for lead in _leads(log_pvalues, most=MOST_LEADS["curves"]):
        column = columns[lead]
        for count in curve_knots(chi2[lead]):
            found[Term.of(sample.bumps(column, count))] = cost
        cut = new_cut(sample, column, residuals)
        if cut is not None:
            found[Term.of(Step(column, cut))] = cost + CUT_COST
        if column.width:  # it was straightened, so its line is new
            found[Term.of(Line(column))] = cost
    return found


def pair_tests(sample: SearchSample, residuals: np.ndarray) -> Interactions:
    """The pairs of columns that interact, strongest first, each with its χ².

    With B the columns' waves, each block of Bᵀ diag(r) B / √n holds up to 9 normal scores, whose
    squares sum to one pair's χ². The product of the two first waves is also tested alone.
    """
    d = len(sample.columns)
    is_used = np.arange(WAVES) < sample.n_waves[:, None]
    waves = sample.waves.reshape(d * WAVES, -1)
    used = np.flatnonzero(is_used)

    def products(rows: slice) -> np.ndarray:
        some = waves[used, rows]
        return (some * residuals[rows]) @ some.T

    sums = add_up(map_blocks(products, row_slices(sample.n_rows, PRODUCT_ROWS))).astype(float)
    squares = np.zeros((d * WAVES, d * WAVES))
    squares[np.ix_(used, used)] = sums**2 / sample.n_rows
    first, second = np.triu_indices(d, 1)
    chi2 = squares.reshape(d, WAVES, d, WAVES).sum(axis=(1, 3))[first, second]
    leading = squares[::WAVES, ::WAVES][first, second]
    tests = np.minimum(
        _log_pvalues(chi2, sample.n_waves[first] * sample.n_waves[second]),
        _log_pvalues(leading, np.ones(len(leading))),
    )
    leads = _leads(tests, most=MOST_LEADS["pairs"])
    return {(int(first[i]), int(second[i])): float(chi2[i]) for i in leads}


def plain_patterns(sample: SearchSample, residuals: np.ndarray) -> tuple[list[Term], float]:
    """The curves and surfaces that chance could hardly give, and the share of the residuals'
    variance that they explain. It is a quick stand-in for the whole search."""
    standardised = (residuals - residuals.mean()) / (residuals.std() or 1.0)
    residuals = np.clip(standardised, -3.0, 3.0)  # so that no outlier makes a pattern
    found = {}
    if sample.histograms:
        _, excesses = _column_tests(sample, residuals)
        for column, excess in zip(sample.histograms, excesses, strict=True):
            if excess > PLAIN_EXCESS:
                found[Term.of(sample.bumps(column, width=16))] = excess
    for pair, chi2 in pair_tests(sample, residuals.astype(sample.waves.dtype)).items():
        if chi2 - WAVES**2 > PLAIN_EXCESS:
            factors = (sample.bumps(sample.columns[j], width=4) for j in pair)
            found[Term.of(*factors)] = chi2 - WAVES**2
            found[Term.of(*(Line(sample.columns[j]) for j in pair))] = 0.0
    return list(found), sum(found.values()) / sample.n_rows


def pairs(sample: SearchSample, residuals: np.ndarray, leads: Interactions) -> Candidates:
    """For each pair that interacts: its product, its corners and a surface. For each triangle of
    such pairs: a function of all three."""
    found = {}
    column_cost = float(np.log(len(sample.columns)))
    cost = 2 * column_cost - np.log(2)  # there are about d² / 2 pairs
    sides = [(sample.columns[i], sample.columns[j]) for i, j in leads]
    corners = sample.map(lambda pair: _corner(sample, *pair, residuals), sides)
    for (left, right), cuts, chi2 in zip(sides, corners, leads.values(), strict=True):
        for count, least_chi2 in SURFACE_KNOTS.items():
            if chi2 >= least_chi2:
                found[Term.of(sample.bumps(left, count), sample.bumps(right, count))] = cost
        lefts = _factors(sample, left, cuts.get(left))
        rights = _factors(sample, right, cuts.get(right))
        for factors in product(lefts, rights):
            n_cuts = sum(isinstance(factor, Step) for factor in factors)
            if n_cuts or not any(isinstance(factor, Bumps) for factor in factors):
                found[Term.of(*factors)] = cost + CUT_COST * n_cuts
    linked = sorted({column for pair in leads for column in pair})
    triangles = [t for t in combinations(linked, 3) if set(combinations(t, 2)) <= leads.keys()]
    for triangle in triangles[: MOST_LEADS["triples"]]:
        curved = [sample.bumps(sample.columns[i], SOLID_KNOTS) for i in triangle]
        found[Term.of(*curved)] = cost + column_cost
    return found


def triples(sample: SearchSample, residuals: np.ndarray) -> Candidates:
    """Three columns that interact though no two of them do, by Σ r uᵢuⱼuₖ on their first waves."""
    d = min(len(sample.columns), TRIPLE_COLUMNS)
    if d < 3:
        return {}
    rows = slice(TRIPLE_ROWS)
    waves = sample.waves[:d, 0, rows].astype(np.float32)
    some_residuals = residuals[rows].astype(np.float32)
    chi2 = np.zeros((d, d, d), np.float32)
    for j in range(1, d - 1):
        sums = (waves[:j] * (waves[j] * some_residuals)) @ waves[j + 1 :].T
        chi2[:j, j, j + 1 :] = sums**2 / len(some_residuals)
    cost = float(np.log(comb(d, 3)))
    found = {}
    for _ in range(MOST_LEADS["triples"]):
        places = np.unravel_index(chi2.argmax(), chi2.shape)
        if chi2[places] > 2 * cost:
            columns = [sample.columns[i] for i in places]
            found[Term.of(*map(Line, columns))] = cost
            found[Term.of(*(sample.bumps(column, SOLID_KNOTS) for column in columns))] = cost
        chi2[places] = 0
    return found


def _corner(
    sample: SearchSample, left: Covariate, right: Covariate, residuals: np.ndarray
) -> dict[Covariate, float]:
    """The cuts at which two columns interact most. Each is found in turn, given the other."""
    carrier = sample.values[right] - sample.values[right].mean()
    cuts = {}
    for column in left, right, left:
        cut = new_cut(sample, column, residuals, carrier)
        if cut is None:
            break
        cuts[column] = cut
        step = Step(column, cut)(sample.values)[0]
        carrier = step - step.mean()
    return cuts


def _factors(sample: SearchSample, column: Covariate, cut: float | None) -> list[Factor]:
    """The ways in which a column may enter a product: a side of its cut, a line or a curve. For a
    column of two values, the sides are enough."""
    steps: list[Factor] = []
    if cut is not None:
        steps = [Step(column, cut, is_above=True), Step(column, cut, is_above=False)]
    if steps and sample.n_values[sample.columns.index(column)] == 2:
        return steps
    return [*steps, *map(Line, _forms(column)), sample.bumps(column, min(CURVE_KNOTS))]


def grown(
    sample: SearchSample,
    residuals: np.ndarray,
    parents: dict[Term, np.ndarray],
    costs: Candidates,
) -> Candidates:
    """Terms of the fit with one more factor, where their size changes along another column.

    `parents` holds each term's part of the fit, (n,), and `costs` what each term cost. The test is
    of that part times the other column's waves.
    """
    terms = [term for term in parents if len(term.factors) < MOST_FACTORS]
    if not terms:
        return {}
    carriers = np.array([parents[term] for term in terms])
    squares = np.vecdot(carriers, carriers)
    d = len(sample.columns)
    sums = (carriers * residuals) @ sample.waves.reshape(d * WAVES, -1).T
    chi2 = np.sum(sums.reshape(len(terms), d, WAVES) ** 2, axis=2) / squares[:, None]
    tests = _log_pvalues(chi2.astype(float), sample.n_waves)
    found = {}
    for lead in _leads(tests.ravel(), most=MOST_LEADS["grown"]):
        parent, place = divmod(int(lead), d)
        term = terms[parent]
        column = sample.columns[place]
        cut = new_cut(sample, column, residuals, carriers[parent])
        for factor in _factors(sample, column, cut):
            longer = Term.of(*term.factors, factor)
            if longer.width <= WIDEST_GROWN:
                found[longer] = costs[term] + np.log(d) + CUT_COST * isinstance(factor, Step)
    return found
