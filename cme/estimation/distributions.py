"""Counterfactual outcome distributions, their embeddings, and the test of whether two differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from cme.checks.size import few_rows
from cme.compute.blocks import one_blas_thread
from cme.compute.nystrom import Nystrom, choose_landmarks
from cme.errors import Argument, InputError
from cme.estimation.counterfactual import Counterfactual, counterfactuals
from cme.estimation.functions import function_scores
from cme.estimation.over_time import with_circumstances
from cme.findings import Finding
from cme.inference.bootstrap import draw_errors
from cme.inference.scores import effective_size
from cme.kernels import Kernel, standard_gaussians
from cme.nuisance.nuisances import Nuisances
from cme.results.diagnostics import Diagnostics
from cme.results.distribution import OutcomeDistribution
from cme.results.embedding import Embedding
from cme.results.two_sample import BANDWIDTHS, TestResult, combined_pvalue

GRID_POINTS = 64  # of a CDF; between them it is interpolated to well within its error
EVEN_MASS = 0.1  # added to each row's weight, so that the grid spans all the logged outcomes
MISPLACED_ERRORS = 2.0  # standard errors of a CDF; with no drift, chance gives about 1
TEST_LANDMARKS = 32  # of the test's outcome kernel: ample for power. Several outcomes get double
TEST_TOLERANCE = 1e-4  # of that kernel's largest eigenvalue: fainter features are dropped
ROUNDING = 1e-14  # a smaller statistic is 0, as when a policy is tested against itself


@one_blas_thread()
def distributions(answers: Sequence[Counterfactual]) -> list[OutcomeDistribution]:
    """The outcome's CDF under each of some answers that share a fit and a population.

    F(t) is the doubly robust mean of 1[y ≤ t], on a grid. The answers' bootstrap draws are paired,
    so that differences between them have intervals.
    """
    nuisances = answers[0].nuisances
    y = nuisances.outcome.y
    seed = nuisances.settings.seed
    rows = np.flatnonzero(nuisances.outcome.seen * nuisances.log.weights)
    is_binary = not np.any((y[rows] > y[rows].min()) & (y[rows] < y[rows].max()))
    if not is_binary:
        answers = [_over_all_periods(each) for each in answers]
    weights = np.abs([each.weights[rows] for each in answers]).sum(axis=0)
    grid = _grid(y[rows], weights)
    if is_binary:  # the mean says it all, and has the better outcome model
        cdfs = [(grid[-1] - each.scores) / (np.ptp(grid) or 1.0) for each in answers]
    else:
        cdfs = function_scores(answers, partial(_at_most, grid[:-1]), y)

    ordered = np.sort(y[rows])
    n_steps = len(grid) - 1  # at the last point the CDF is 1
    found = []
    for cdf, each in zip(cdfs, answers, strict=True):
        heights = np.atleast_1d(cdf.mean)[:n_steps]
        noise = draw_errors(np.c_[cdf.terms], seed)[:, :n_steps]
        doubts = []
        if not is_binary:
            error = float(noise.std(axis=0).max())
            doubts = _of_other_periods(each, grid[:-1], heights, error=error)
        checks = _diagnostics(each).with_findings(doubts)
        found.append(
            OutcomeDistribution(
                ordered, grid, steps=heights, noise=noise, seed=seed, diagnostics=checks
            )
        )
    return found


def _diagnostics(answer: Counterfactual) -> Diagnostics:
    """An answer's, with the effective size of the weights that a dose's distribution uses."""
    if answer.moves is None:
        return answer.diagnostics
    return _with_size_of(answer.weights_for_functions, answer.diagnostics)


def _with_size_of(weights: np.ndarray, diagnostics: Diagnostics) -> Diagnostics:
    """The diagnostics, with the effective size of other (n,) weights."""
    checks = replace(diagnostics, effective_sample_size=effective_size(weights))
    return checks.with_findings(few_rows(weights)) if checks.reliable else checks


def _over_all_periods(answer: Counterfactual) -> Counterfactual:
    """The answer again, with its periods counting alike if the log can bear that.

    An action may add as much to the mean in every period. What it adds to a CDF still changes with
    the outcome's level and spread, so some periods cannot speak for the others.
    """
    nuisances = answer.nuisances
    if nuisances.log.periods is None or answer.period_weights is None:
        return answer
    questions = with_circumstances(nuisances, [answer.question], evenly=True)
    [even] = counterfactuals(nuisances, questions)
    checks = _with_size_of(even.weights, answer.diagnostics)
    return replace(even, question=answer.question, diagnostics=checks)


def _of_other_periods(
    answer: Counterfactual, grid: np.ndarray, cdf: np.ndarray, *, error: float
) -> list[Finding]:
    """A finding if an answer's `cdf` on a `grid` leans too much on other actions' rows.

    Where periods hardly show the target's action, their offsets move the CDF by c(t). That is
    measured on the logged outcomes, but the target's have the same rank at another t'. So the CDF
    is off by about c(t) − c(t'), which is judged against its largest standard `error`.
    """
    outcome = answer.nuisances.outcome
    if answer.nuisances.log.periods is None:
        return []
    rows = np.flatnonzero(outcome.seen)
    rows = rows[np.argsort(outcome.y[rows])]
    moves = np.cumsum((answer.weights_with_offsets - answer.weights)[rows]) / len(outcome.y)
    at_same_value = np.searchsorted(outcome.y[rows], grid, side="right") - 1
    at_same_rank = (np.clip(cdf, 0, 1) * (len(rows) - 1)).astype(int)
    if np.abs(moves[at_same_value] - moves[at_same_rank]).max() <= MISPLACED_ERRORS * error:
        return []
    problem = (
        "Some periods hardly show an action, and the outcome's level or spread is different there. "
        "A mean allows for that, but the log cannot show the whole distribution in those periods."
    )
    return [Finding("uneven_periods", problem)]


def _grid(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sorted logged outcomes at which to estimate the CDF. They are quantiles of the weighted rows,
    denser in the tails. An atom enters with the value just below it, so that it keeps its mass."""
    values, codes = np.unique(y, return_inverse=True)
    if len(values) <= GRID_POINTS:
        return values
    mass = np.bincount(codes, EVEN_MASS + weights)
    atoms = np.flatnonzero(mass > mass.sum() / GRID_POINTS)
    mass[atoms] = 0
    levels = (1 - np.cos(np.linspace(0, np.pi, GRID_POINTS))) / 2
    quantiles = np.searchsorted(np.cumsum(mass), levels * mass.sum())
    last = len(values) - 1
    return values[np.unique(np.clip(np.r_[quantiles, atoms, atoms - 1, last], 0, last))]


def _at_most(grid: np.ndarray, y: np.ndarray) -> np.ndarray:
    """1[y ≤ t] for each t of the grid, (n, points)."""
    return (y[:, None] <= grid).astype(np.float32)


def embedding(answer: Counterfactual) -> Embedding:
    """The kernel mean embedding of the outcomes under an answer."""
    return _weighted_outcomes(_over_all_periods(answer))


def _weighted_outcomes(answer: Counterfactual) -> Embedding:
    """Σ wᵢ k(yᵢ, ·) / n: the balancing weights on the logged outcomes, all columns together."""
    log = answer.nuisances.log
    if np.any(log.seen != log.seen[:, :1]):
        problem = "'s columns are missing in different rows, so they have no joint distribution. "
        raise InputError(Argument("y"), problem, "Fit each column by itself.")
    outcomes = np.asarray(log.y if log.y.shape[1] > 1 else log.y[:, 0])  # gathered, if on workers
    weights = np.asarray(answer.weights_for_functions) / log.n_rows
    [kernel] = _outcome_kernels(answer.nuisances, bandwidths=[1.0])
    return Embedding(outcomes, weights, kernel)


@one_blas_thread()
def test(first: Counterfactual, second: Counterfactual) -> TestResult:
    """The maximum mean discrepancy (MMD) test of whether two answers' outcomes are alike.

    For each bandwidth, the statistic is ‖E₁ φ(Y) − E₂ φ(Y)‖², where φ holds the outcome kernel's
    features and both means are doubly robust. A wild bootstrap calibrates the least p-value.
    """
    log = first.nuisances.log
    seed = first.nuisances.settings.seed
    witness = _weighted_outcomes(first) - _weighted_outcomes(second)

    # The features of every bandwidth, side by side.
    rank = TEST_LANDMARKS * (2 if log.y.shape[1] > 1 else 1)
    landmarks = choose_landmarks(log.y[log.sample], rank, np.random.default_rng(seed))
    kernels = _outcome_kernels(first.nuisances, BANDWIDTHS)
    bases = [Nystrom(kernel, landmarks, TEST_TOLERANCE) for kernel in kernels]
    starts = np.cumsum([0] + [basis.rank for basis in bases[:-1]])
    of_first, of_second = function_scores([first, second], partial(_kernel_features, bases), log.y)
    gap = of_first - of_second

    # The statistics, (1 + draws, bandwidths): first as observed, and then under the null.
    draws = np.vstack([gap.mean, draw_errors(gap.terms, seed)])
    statistics = np.add.reduceat(draws**2, starts, axis=1)
    statistics[statistics < ROUNDING] = 0
    pvalue, best = combined_pvalue(statistics)

    # At the most telling bandwidth: the unbiased MMD², and the MMD's error by the delta method.
    of_best = slice(starts[best], starts[best] + bases[best].rank)
    terms = gap.terms[:, of_best]
    mean = gap.mean[of_best]
    return TestResult(
        statistic=float(statistics[0, best] - np.sum(terms**2)),
        pvalue=pvalue,
        witness=Embedding(witness.outcomes, witness.weights, kernels[best]),
        diagnostics=_diagnostics(first).merged(_diagnostics(second)),
        mmd_error=float(np.linalg.norm(terms @ mean) / (np.linalg.norm(mean) or 1.0)),
        null_error=float(statistics[1:, best].std()),
        names=tuple(log.outcome_names),
    )


def _outcome_kernels(nuisances: Nuisances, bandwidths: Sequence[float]) -> Sequence[Kernel]:
    """The user's outcome kernel alone, or else a Gaussian for each of these multiples of the median
    distance between outcomes."""
    log = nuisances.log
    given = nuisances.settings.outcome_kernel
    if given is None:
        return standard_gaussians(log.y[log.sample], bandwidths)
    return [given.resolve(log.y[log.sample], log.outcome_names)]


def _kernel_features(bases: list[Nystrom], y: np.ndarray) -> np.ndarray:
    return np.hstack([basis(y) for basis in bases])
