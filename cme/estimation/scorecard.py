"""Every column of the outcome under two targets, from one set of weights and one solve.

The kernel is learned once, for the columns' first principal component, and its ridge regression is
solved for all of them together. A column whose residuals still show a pattern is fitted alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from cme.actions.targets import Target
from cme.checks.size import few_events
from cme.checks.tails import heavy_tail
from cme.compute.blocks import one_blas_thread
from cme.compute.design import PerRow, together
from cme.compute.products import Block, Split
from cme.data.columns import Label
from cme.data.log import Log
from cme.estimation.allowance import LEARNED_SHARE
from cme.estimation.analysis import difference, estimate
from cme.estimation.counterfactual import Counterfactual, self_normalised
from cme.estimation.distributions import function_coefficients, predicted_under
from cme.estimation.fitting import Outcomes
from cme.features.choice import PILOT_OUTCOMES
from cme.features.search.screens import patterned_shares
from cme.inference.bias import Allowance
from cme.inference.scores import Scores
from cme.nuisance.circumstances import has_circumstances
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.outcome import mean_bounds
from cme.results.estimate import Estimate
from cme.results.scorecard import Metric

PATTERN_SHARE = 0.03  # of a column's residual variance: less cannot bias it by a standard error
SCREENED_ROWS = 4_000  # on which a pattern of that size is plain

Sides = Callable[[Nuisances], Sequence[Counterfactual]]
"""From a fit to its answers under the target and under the baseline."""


def metrics(outcomes: Outcomes, sides: Sides) -> dict[Label, Metric]:
    """For each column of y, in order."""
    log, found = outcomes.first.log, dict[int, Metric]()
    for columns in _sharing_weights(outcomes.first):
        found |= _together(outcomes.first, columns, sides)
    for column, name in enumerate(log.outcome_names):
        if column not in found:
            first, second = sides(outcomes[name])
            change = difference(first, second, str(name))
            found[column] = Metric(change, estimate(first, str(name)), estimate(second, str(name)))
    return {name: found[column] for column, name in enumerate(log.outcome_names)}


def _sharing_weights(nuisances: Nuisances) -> Iterator[np.ndarray]:
    """Sets of several columns that are recorded in the same rows. There are none where a column's
    answer takes more than a ridge and weights."""
    log = nuisances.log
    is_own_model = not isinstance(nuisances.settings.outcome_model, str)
    if is_own_model or has_circumstances(log) or log.sources or not isinstance(log.y, np.ndarray):
        return
    patterns = np.array([hash(column.tobytes()) for column in np.packbits(log.seen, axis=0).T])
    for pattern in dict.fromkeys(patterns):
        if len(columns := np.flatnonzero(patterns == pattern)) > 1:
            yield columns


def _principal_log(log: Log, columns: np.ndarray, y: np.ndarray) -> Log:
    """The log with the principal components of the standardised `y` as its outcomes."""
    sample = y[log.sample[:SCREENED_ROWS]]
    axes = np.linalg.eigh(sample.T @ sample)[1][:, ::-1][:, :PILOT_OUTCOMES]
    names: list[Label] = list(range(axes.shape[1]))
    seen = np.broadcast_to(log.seen[:, columns[:1]], (log.n_rows, len(names)))
    return replace(log, y=y @ axes, outcome_names=names, seen=seen)


def _by_row(beta: np.ndarray, block: Block, target: Target, folds: Split) -> PerRow:
    return PerRow([predicted_under(beta, block, target, folds)])


@one_blas_thread()
def _together(first: Nuisances, columns: np.ndarray, sides: Sides) -> dict[int, Metric]:
    """Of those of the `columns` that the shared features serve."""
    log, y = first.log, first.log.y[:, columns]
    centres, scales = y.mean(axis=0), np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1.0)
    y = (y - centres) / scales
    nuisances = Nuisances.of_kernel(_principal_log(log, columns, y), first.space, first.settings)
    parts, data, outcome = sides(nuisances), nuisances.data, nuisances.outcome

    beta = function_coefficients(outcome, np.asarray, y)
    fitted = data.design.apply(beta, outcome.regression.by)
    under = [
        data.design.sum(partial(_by_row, beta), target=part.question.target, folds=data.folds)
        for part in parts
    ]
    together("Predicting the outcomes", fitted, *under)
    residuals = np.asfortranarray((y - fitted.value.joined()) * outcome.seen[:, None])

    found = {}
    for place in np.flatnonzero(~_is_patterned(nuisances, residuals)):
        column, centre, scale = int(columns[place]), centres[place], scales[place]
        target, baseline = (
            _mean(
                part,
                name=str(log.outcome_names[column]),
                y=np.ascontiguousarray(log.y[:, column]),
                predicted=centre + scale * query.value.joined()[:, place].astype(float),
                residuals=scale * residuals[:, place],
            )
            for part, query in zip(parts, under, strict=True)
        )
        change = replace(target - baseline, name=target.name)
        rows = (parts[0].weights != 0) | (parts[1].weights != 0)
        assert change.by_row is not None
        checks = change.diagnostics.with_findings(heavy_tail(log.y[:, column], change.by_row, rows))
        found[column] = Metric(replace(change, diagnostics=checks), target, baseline)
    return found


def _is_patterned(nuisances: Nuisances, residuals: np.ndarray) -> np.ndarray:
    """For each column. In an experiment, what the model misses costs no bias."""
    log = nuisances.log
    if log.randomized or log.propensity is not None or not log.encoder.labels:
        return np.zeros(residuals.shape[1], bool)
    usable = np.flatnonzero(nuisances.outcome.seen[log.sample])
    if log.groups is not None and not log.names_groups:  # a group's rows share their noise
        usable = usable[np.sort(np.unique(log.groups[log.sample[usable]], return_index=True)[1])]
    usable = usable[:SCREENED_ROWS]
    x = np.delete(nuisances.data.sample_x[usable], list(log.encoder.keys.values()), axis=1)
    return patterned_shares(x, residuals[log.sample[usable]]) > PATTERN_SHARE


def _mean(
    part: Counterfactual, *, name: str, y: np.ndarray, predicted: np.ndarray, residuals: np.ndarray
) -> Estimate:
    """One column's mean, with the weights and the checks of `part`."""
    log, seen, weights = part.nuisances.log, part.nuisances.outcome.seen, part.weights
    bounds = mean_bounds(y, seen)
    if part.is_logged and seen.all():
        scores = Scores.of(y, log.units)
    else:
        direct = Scores.of(predicted, part.question.population.units)
        scores = self_normalised(log.units, direct, weights, residuals)
        scores += np.clip(scores.mean, *bounds) - scores.mean
        scores = replace(scores, allowance=_allowance(part, y, residuals, float(scores.mean)))
    checks = part.diagnostics.with_findings(few_events(y, weights, seen))
    aim = part.nuisances.settings.greater_is_better
    return Estimate.of(scores, checks, name, aim, bounds=bounds)


def _allowance(
    part: Counterfactual, y: np.ndarray, residuals: np.ndarray, value: float
) -> Allowance:
    """From the column's own correction and its move from the plain average. What the shared fit
    allows for thin overlap is scaled to this column's residuals."""
    weights, shared, log = part.weights, part.scores.allowance, part.nuisances.log
    correction = float(np.mean(weights * residuals))
    allowance = Allowance.of(weights, (residuals - correction) * (weights != 0), log.groups)
    matching = log.weights * (weights != 0)
    is_adjusted = shared.signs.adjustment != 0 and matching.any()
    size = np.linalg.norm(residuals) / (np.linalg.norm(part.nuisances.outcome.residuals) or 1.0)
    signs = replace(
        allowance.signs,
        correction=LEARNED_SHARE * correction,
        adjustment=value - float(np.average(y, weights=matching)) if is_adjusted else 0.0,
        imbalance=size * shared.signs.imbalance,
    )
    return replace(allowance, signs=signs, faintness=shared.faintness)
