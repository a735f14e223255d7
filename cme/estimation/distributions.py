"""Outcome distributions, and the test of whether two differ: scores of functions of the outcome."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from cme.actions.targets import Target
from cme.compute.blocks import one_blas_thread
from cme.compute.design import together
from cme.compute.nystrom import Nystrom, choose_landmarks
from cme.compute.products import Block, Split
from cme.data.log import Population
from cme.data.units import Units, by_cluster
from cme.errors import Argument, InputError
from cme.estimation.counterfactual import Counterfactual, self_normalised
from cme.inference.bootstrap import BUCKETS, draw_errors
from cme.inference.scores import Scores
from cme.kernels import Kernel, standard_gaussians
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.regression import Functions
from cme.results.distribution import OutcomeDistribution
from cme.results.embedding import Embedding
from cme.results.two_sample import BANDWIDTHS, TestResult, combined_pvalue

GRID = 64  # points of a CDF; between them it is interpolated to well within its error
EVEN_MASS = 0.1  # added to each row's weight, so that the grid spans all the logged outcomes
TUNED = 5  # functions, spread among all, on which the penalties are chosen
TEST_RANKS, TEST_TOLERANCE = (32, 64), 1e-4  # for one outcome and for several: ample for power
ROUNDING = 1e-14  # a policy against itself differs by no more


def predicted_under(beta: np.ndarray, block: Block, target: Target, folds: Split) -> np.ndarray:
    """(b, m): each row's held-out predictions, averaged over the target's actions."""
    return np.asarray(
        sum(
            target.probabilities[:, own][:, [i]] * layer.apply(beta[:, cell], folds)
            for layer, own in block.under(target)
            for i, cell in enumerate(target.cells)
        )
    )


def _direct(
    beta: np.ndarray, block: Block, target: Target, folds: Split, weights: np.ndarray, into: Split
) -> np.ndarray:
    totals = weights[:, None] * predicted_under(beta, block, target, folds)
    return by_cluster(totals, into.codes, *into.shape)


def _correction(
    f: Functions,
    beta: np.ndarray,
    block: Block,
    y: np.ndarray,
    by: Split,
    weights: np.ndarray,
    into: Split,
) -> np.ndarray:
    return by_cluster(weights[:, None] * (f(y) - block.apply(beta, by)), into.codes, *into.shape)


def _centred(f: Functions, centre: np.ndarray, y: np.ndarray) -> np.ndarray:
    return f(y) - centre


def _buckets(rows: Population) -> Split:
    codes = (
        rows.places(BUCKETS) if rows.groups is None else (rows.groups % BUCKETS).astype(np.int16)
    )
    return Split.of(codes)


def _bucket_units(rows: Population, into: Split) -> Units:
    """Each bucket weighs as much as its rows do."""
    weights = into.sums(rows.weights)
    return Units.of_rows(len(weights), table=("buckets", rows.digest), weights=weights)


def function_coefficients(outcome: OutcomeRegression, f: Functions, y: np.ndarray) -> np.ndarray:
    """(F, C, r, m): the kernel model refitted to the m centred functions f(y), in one solve."""
    _, cross, squares = outcome.regression.sums(f, y)
    if outcome.data.is_plain:
        return outcome.cross_fit.means(cross)
    few = np.unique(np.linspace(0, len(squares) - 1, TUNED + 2).astype(int)[1:-1])
    penalties = outcome.cross_fit.tune(cross[..., few], square=squares[few].sum(), n_rows=len(y))
    return outcome.cross_fit.coefficients(cross, penalties)


def function_scores(parts: Sequence[Counterfactual], f: Functions, y: np.ndarray) -> list[Scores]:
    """The scores of E[f(Y)], by bucket, under counterfactuals that share a model and a population.

    The weights are theirs, and the kernel model is refitted to f(y).
    """
    outcome, population = parts[0].nuisances.outcome, parts[0].question.population
    log, design, by = outcome.data.log, outcome.data.design, outcome.regression.by
    centre = f(y[log.sample]).mean(axis=0)
    f = partial(_centred, f, centre)
    beta = function_coefficients(outcome, f, y)

    (theirs, folds), into, own = outcome.data.on(population), _buckets(population), _buckets(log)
    direct = partial(theirs.sum, partial(_direct, beta), folds=folds, into=into)
    correction = partial(design.sum, partial(_correction, f, beta), y=y, by=by, into=own)
    directs = [direct(target=p.question.target, weights=population.weights) for p in parts]
    corrections = [correction(weights=part.weights) for part in parts]
    together("Estimating the distribution", *directs, *corrections)
    logged, asked, found = _bucket_units(log, own), _bucket_units(population, into), []
    for part, totals, products in zip(parts, directs, corrections, strict=True):
        # A bucket is one unit, with its rows' summed weight and their weighted mean residual.
        weights = own.sums(part.weights)
        residuals = products.value / np.where(weights, weights, 1)[:, None]
        weights = weights * len(weights) / log.n_rows
        predicted = Scores.of_totals(totals.value, asked)
        found.append(self_normalised(logged, predicted, weights, residuals) + centre)
    return found


def _grid(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Logged outcomes at which to estimate the CDF: quantiles of the weighted rows, denser in the
    tails, with the value just below each, so that an atom keeps its own mass."""
    values, codes = np.unique(y, return_inverse=True)
    if len(values) <= GRID:
        return values
    mass = np.bincount(codes, EVEN_MASS + weights)
    atoms = np.flatnonzero(mass > mass.sum() / GRID)
    mass[atoms] = 0
    levels = (1 - np.cos(np.linspace(0, np.pi, GRID))) / 2
    points = np.searchsorted(np.cumsum(mass), levels * mass.sum())
    return values[np.unique(np.clip(np.r_[points, atoms, atoms - 1, len(y)], 0, len(values) - 1))]


def _at_most(grid: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (y[:, None] <= grid).astype(np.float32)


@one_blas_thread()
def distributions(parts: Sequence[Counterfactual]) -> list[OutcomeDistribution]:
    """Their bootstrap draws are paired, so that differences between them have intervals."""
    y, seed = parts[0].nuisances.outcome.y, parts[0].nuisances.settings.seed
    rows = np.flatnonzero(parts[0].nuisances.outcome.seen * parts[0].nuisances.log.weights)
    grid, ordered = (
        _grid(y[rows], np.abs([p.weights[rows] for p in parts]).sum(0)),
        np.sort(y[rows]),
    )
    if len(grid) <= 2:  # the mean says it all, and has the better outcome model
        steps = [(grid[-1] - part.scores) / (np.ptp(grid) or 1.0) for part in parts]
    else:
        steps = function_scores(parts, partial(_at_most, grid[:-1]), y)
    found, kept = [], slice(len(grid) - 1)
    for step, part in zip(steps, parts, strict=True):
        cdf, noise = np.atleast_1d(step.mean), draw_errors(np.c_[step.terms], seed)
        found.append(
            OutcomeDistribution(ordered, grid, cdf[kept], noise[:, kept], seed, part.diagnostics)
        )
    return found


def _outcome_kernels(nuisances: Nuisances, bandwidths: Sequence[float]) -> Sequence[Kernel]:
    """The user's, or else Gaussians of these multiples of the median bandwidth."""
    log, given = nuisances.log, nuisances.settings.outcome_kernel
    if given is None:
        return standard_gaussians(log.y[log.sample], bandwidths)
    return [given.resolve(log.y[log.sample], log.outcome_names)]


def embedding(part: Counterfactual) -> Embedding:
    """The balancing weights on the logged outcomes, all columns together."""
    log = part.nuisances.log
    if np.any(log.seen != log.seen[:, :1]):
        problem = "'s columns are missing in different rows, so they have no joint distribution. "
        raise InputError(Argument("y"), problem, "Fit each column by itself.")
    outcomes = np.asarray(log.y if log.y.shape[1] > 1 else log.y[:, 0])  # gathered, if on workers
    weights = np.asarray(part.weights) / log.n_rows
    return Embedding(outcomes, weights, _outcome_kernels(part.nuisances, (1.0,))[0])


def _kernel_features(bases: list[Nystrom], y: np.ndarray) -> np.ndarray:
    return np.hstack([basis(y) for basis in bases])


@one_blas_thread()
def test(first: Counterfactual, second: Counterfactual) -> TestResult:
    """An MMD test: the estimator on kernel features of the outcome, with a wild bootstrap."""
    log, seed = first.nuisances.log, first.nuisances.settings.seed
    witness = embedding(first) - embedding(second)
    sample, rank = log.y[log.sample], TEST_RANKS[log.y.shape[1] > 1]
    landmarks = choose_landmarks(sample, rank, np.random.default_rng(seed))
    kernels = _outcome_kernels(first.nuisances, BANDWIDTHS)
    bases = [Nystrom(kernel, landmarks, TEST_TOLERANCE) for kernel in kernels]
    starts = np.cumsum([0] + [basis.rank for basis in bases[:-1]])
    a, b = function_scores([first, second], partial(_kernel_features, bases), log.y)
    gap = a - b
    draws = np.vstack([gap.mean, draw_errors(gap.terms, seed)])
    statistics = np.add.reduceat(draws**2, starts, axis=1)
    statistics[statistics < ROUNDING] = 0
    pvalue, best = combined_pvalue(statistics)
    own = slice(starts[best], starts[best] + bases[best].rank)
    terms, size = gap.terms[:, own], np.linalg.norm(gap.mean[own])
    return TestResult(
        statistic=float(statistics[0, best] - np.sum(terms**2)),
        pvalue=pvalue,
        witness=Embedding(witness.outcomes, witness.weights, kernels[best]),
        diagnostics=first.diagnostics.merged(second.diagnostics),
        mmd_error=float(np.linalg.norm(terms @ gap.mean[own]) / (size or 1.0)),
        null_error=float(statistics[1:, best].std()),
        names=tuple(log.outcome_names),
    )
