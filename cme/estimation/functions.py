"""Doubly robust scores of many functions f(y) of the outcome, from one set of weights.

A CDF is the mean of 1[y ≤ t] for each t, and a kernel mean embedding is the mean of the kernel's
features. The ridge regression is refitted to each function, from the Gram matrices at hand. The
rows are summed into buckets as they are read, so that nothing of size rows × functions is held.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from cme.actions.targets import Target
from cme.compute.design import together
from cme.compute.products import Block, Split
from cme.data.population import Population
from cme.data.units import Units, by_cluster
from cme.estimation.counterfactual import Counterfactual, self_normalised
from cme.inference.bootstrap import BUCKETS
from cme.inference.scores import Scores
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.regression import Functions

TUNING_FUNCTIONS = 5  # the penalties are chosen on so many functions, spread evenly among all


def function_scores(answers: Sequence[Counterfactual], f: Functions, y: np.ndarray) -> list[Scores]:
    """For each answer, the scores (buckets, m) of E[f(Y)] under its target, with its weights.

    The answers share one fit and one population. `f` takes some rows of `y` to (rows, m) values.
    """
    outcome = answers[0].nuisances.outcome
    population = answers[0].question.population
    log = outcome.data.log

    # The regression of each function on the features.
    centre = f(y[log.sample]).mean(axis=0)
    centred = partial(_centred, f, centre)
    beta = function_coefficients(outcome, centred, y)

    # One pass sums the predictions under each target, and the weighted residuals, by bucket.
    population_design, population_folds = outcome.data.on(population)
    population_buckets = _buckets(population)
    log_buckets = _buckets(log)
    predictions = [
        population_design.sum(
            partial(_summed_predictions, beta=beta),
            target=each.question.target,
            folds=population_folds,
            weights=population.weights,
            buckets=population_buckets,
        )
        for each in answers
    ]
    corrections = [
        outcome.data.design.sum(
            partial(_summed_residuals, f=centred, beta=beta),
            y=y,
            by=outcome.regression.by,
            weights=each.weights_for_functions,
            buckets=log_buckets,
        )
        for each in answers
    ]
    together("Estimating the distribution", *predictions, *corrections)

    # A bucket is one unit, with its rows' summed weight and their weighted mean residual.
    log_units = _bucket_units(log, log_buckets)
    population_units = _bucket_units(population, population_buckets)
    found = []
    for each, prediction, correction in zip(answers, predictions, corrections, strict=True):
        weights = log_buckets.sums(each.weights_for_functions)
        scores = self_normalised(
            log_units,
            direct=Scores.of_totals(prediction.value, population_units),
            weights=weights * len(weights) / log.n_rows,
            residuals=correction.value / np.where(weights, weights, 1)[:, None],
        )
        found.append(scores + centre)
    return found


def function_coefficients(outcome: OutcomeRegression, f: Functions, y: np.ndarray) -> np.ndarray:
    """The ridge coefficients for m centred functions f(y), as (folds, cells, features, m). Each
    fold's come from the other folds' rows."""
    sums = outcome.regression.sums(f, y)
    if outcome.data.is_plain:
        return outcome.cross_fit.means(sums.cross)
    spaced = np.linspace(0, len(sums.squares) - 1, TUNING_FUNCTIONS + 2).astype(int)
    tuned = np.unique(spaced[1:-1])
    penalties = outcome.cross_fit.tune(
        sums.cross[..., tuned], square=sums.squares[tuned].sum(), n_rows=len(y)
    )
    return outcome.cross_fit.coefficients(sums.cross, penalties)


def predicted_under(block: Block, *, beta: np.ndarray, target: Target, folds: Split) -> np.ndarray:
    """Σₐ π(a | x) φ(x, a)ᵀβ, (rows, m): a block's held-out predictions under a target. `beta` is as
    `function_coefficients` gives it."""
    return np.asarray(
        sum(
            target.probabilities[:, columns][:, [i]] * layer.apply(beta[:, cell], folds)
            for layer, columns in block.under(target)
            for i, cell in enumerate(target.cells)
        )
    )


def _summed_predictions(
    block: Block,
    *,
    beta: np.ndarray,
    target: Target,
    folds: Split,
    weights: np.ndarray,
    buckets: Split,
) -> np.ndarray:
    """(buckets, m): the sums of sample weight × prediction under the target, on one block."""
    predictions = predicted_under(block, beta=beta, target=target, folds=folds)
    return by_cluster(weights[:, None] * predictions, buckets.codes, count=buckets.shape[0])


def _summed_residuals(
    block: Block,
    *,
    f: Functions,
    beta: np.ndarray,
    y: np.ndarray,
    by: Split,
    weights: np.ndarray,
    buckets: Split,
) -> np.ndarray:
    """(buckets, m): the sums of weight × held-out residual, on one block. `by` is folds × cells."""
    residuals = f(y) - block.apply(beta, by)
    return by_cluster(weights[:, None] * residuals, buckets.codes, count=buckets.shape[0])


def _centred(f: Functions, centre: np.ndarray, y: np.ndarray) -> np.ndarray:
    return f(y) - centre


def _buckets(rows: Population) -> Split:
    """The rows in at most `BUCKETS` independent sets. A group's rows stay together."""
    if rows.groups is None:
        return Split.of(rows.random_split(BUCKETS))
    return Split.of((rows.groups % BUCKETS).astype(np.int16))


def _bucket_units(rows: Population, buckets: Split) -> Units:
    """The buckets as units, each with its rows' summed sample weight."""
    weights = buckets.sums(rows.weights)
    return Units.of_rows(len(weights), table=("buckets", rows.digest), weights=weights)
