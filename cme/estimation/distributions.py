"""Counterfactual outcome distributions, and the test of whether two differ."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from cme.estimation.counterfactual import Counterfactual
from cme.estimation.functionals import Means, bucketed, estimate_means, multipliers
from cme.kernels import standard_gaussians
from cme.linalg.nystrom import Nystrom, choose_landmarks
from cme.results.distribution import OutcomeDistribution
from cme.results.embedding import Embedding
from cme.results.two_sample import BANDWIDTHS, TestResult, combined_pvalue

GRID = 64
DRAWS = 999


def _grid(y: np.ndarray, parts: Sequence[Counterfactual]) -> np.ndarray:
    """Logged outcomes at which to estimate the CDF: quantiles of the weighted rows, denser in the
    tails, with the value just below each, so that an atom keeps its own mass."""
    values, codes = np.unique(y, return_inverse=True)
    if len(values) <= GRID:
        return values
    mass = np.bincount(codes, 0.1 + sum(np.abs(part.weights) for part in parts))
    atoms = np.flatnonzero(mass > mass.sum() / GRID)
    mass[atoms] = 0
    levels = (1 - np.cos(np.linspace(0, np.pi, GRID))) / 2
    points = np.searchsorted(np.cumsum(mass), levels * mass.sum())
    return values[np.unique(np.clip(np.r_[points, atoms, atoms - 1, len(y)], 0, len(values) - 1))]


def _at_most(grid: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (y[:, None] <= grid).astype(np.float32)


def distributions(parts: Sequence[Counterfactual]) -> list[OutcomeDistribution]:
    """Their bootstrap draws are paired, so that differences between them have intervals."""
    model = parts[0].model
    grid, ordered = _grid(model.y, parts), np.sort(model.y)
    if len(grid) <= 2:  # the mean says it all, and has the better outcome model
        span = np.ptp(grid) or 1.0
        means = [
            Means(np.array([(grid[-1] - p.value) / span]), -bucketed(p.terms())[:, None] / span)
            for p in parts
        ]
    else:
        means = estimate_means(parts, partial(_at_most, grid[:-1]), model.y)
    signs = multipliers(DRAWS, len(means[0].terms), model.settings.seed)
    return [
        OutcomeDistribution(
            ordered,
            grid,
            m.values[: len(grid) - 1],
            (signs @ m.terms)[:, : len(grid) - 1],
            model.settings.seed,
            part.diagnostics,
        )
        for m, part in zip(means, parts, strict=True)
    ]


def embedding(part: Counterfactual) -> Embedding:
    """The balancing weights on the logged outcomes, all columns together."""
    log = part.model.log
    outcomes = log.y if log.y.shape[1] > 1 else log.y[:, 0]
    return Embedding(outcomes, part.weights / log.n_rows, standard_gaussians(log.y[log.sample])[0])


def _kernel_features(bases: list[Nystrom], y: np.ndarray) -> np.ndarray:
    return np.hstack([basis(y) for basis in bases])


def test(first: Counterfactual, second: Counterfactual) -> TestResult:
    """An MMD test: the estimator on kernel features of the outcome, with a wild bootstrap."""
    log, seed = first.model.log, first.model.settings.seed
    sample = log.y[log.sample]
    landmarks = choose_landmarks(
        sample, 32 if sample.shape[1] == 1 else 64, np.random.default_rng(seed)
    )
    kernels = standard_gaussians(sample, BANDWIDTHS)
    bases = [Nystrom(kernel, landmarks, 1e-4) for kernel in kernels]
    a, b = estimate_means([first, second], partial(_kernel_features, bases), log.y)
    terms = a.terms - b.terms
    draws = np.vstack([a.values - b.values, multipliers(DRAWS, len(terms), seed) @ terms])
    starts = np.cumsum([0] + [basis.rank for basis in bases[:-1]])
    statistics = np.add.reduceat(draws**2, starts, axis=1)
    statistics[statistics < 1e-14] = 0  # a policy against itself differs by rounding alone
    pvalue, best = combined_pvalue(statistics)
    witness = embedding(first) - embedding(second)
    return TestResult(
        float(statistics[0, best] - np.add.reduceat(np.sum(terms**2, axis=0), starts)[best]),
        pvalue,
        Embedding(witness.outcomes, witness.weights, kernels[best]),
        first.diagnostics.merged(second.diagnostics),
    )
