"""Every column of the outcome under two targets, from one set of weights and one solve.

The kernel is learned once, for the columns' first principal component, and its ridge regression is
solved for all of them together. Plain curves and surfaces that a column's residuals still show are
added to its predictions. If a pattern is left even then, the column is fitted alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cme.actions.targets import Target
from cme.checks.size import few_events
from cme.checks.tails import heavy_tail
from cme.compute.blocks import one_blas_thread
from cme.compute.design import Design, PerRow, together
from cme.compute.products import Block, Split
from cme.compute.ridge import Ridge
from cme.data.columns import Label
from cme.data.log import Log
from cme.estimation.allowance import LEARNED_SHARE
from cme.estimation.analysis import difference, estimate
from cme.estimation.counterfactual import Counterfactual, self_normalised
from cme.estimation.distributions import function_coefficients, predicted_under
from cme.estimation.fitting import Outcomes
from cme.features.choice import PILOT_OUTCOMES
from cme.features.search.rounds import SEARCHED_COLUMNS
from cme.features.search.sample import SearchSample
from cme.features.search.screens import plain_patterns
from cme.features.terms import TermFeatures
from cme.inference.bias import Allowance
from cme.inference.scores import Scores
from cme.nuisance.circumstances import has_circumstances
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.outcome import mean_bounds
from cme.results.estimate import Estimate
from cme.results.scorecard import OutcomeEffect

PATTERN_SHARE = 0.03  # of a column's residual variance: less cannot bias it by a standard error
SCREENED_ROWS = 4_000  # on which a pattern of that size is plain

Sides = Callable[[Nuisances], Sequence[Counterfactual]]
"""From a fit to its answers under the target and under the baseline."""


def metrics(outcomes: Outcomes, sides: Sides) -> dict[Label, OutcomeEffect]:
    """For each column of y, in order."""
    log, found = outcomes.first.log, dict[int, OutcomeEffect]()
    for columns in _sharing_weights(outcomes.first):
        found |= _together(outcomes.first, columns, sides)
    for column, name in enumerate(log.outcome_names):
        if column not in found:
            first, second = sides(outcomes[name])
            change = difference(first, second, str(name))
            found[column] = OutcomeEffect(
                change, estimate(first, str(name)), estimate(second, str(name))
            )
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
def _together(first: Nuisances, columns: np.ndarray, sides: Sides) -> dict[int, OutcomeEffect]:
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

    found, patterns = {}, Patterns.of(nuisances)
    for place, column in enumerate(columns.tolist()):
        centre, scale = centres[place], scales[place]
        if (added := patterns.fit(residuals[:, place]) if patterns else 0.0) is None:
            continue
        target, baseline = (
            _mean(
                part,
                name=str(log.outcome_names[column]),
                y=np.ascontiguousarray(log.y[:, column]),
                predicted=centre + scale * (added + query.value.joined()[:, place].astype(float)),
                residuals=scale * (residuals[:, place] - added) * outcome.seen,
            )
            for part, query in zip(parts, under, strict=True)
        )
        change = replace(target - baseline, name=target.name)
        rows = (parts[0].weights != 0) | (parts[1].weights != 0)
        assert change.by_row is not None
        checks = change.diagnostics.with_findings(heavy_tail(log.y[:, column], change.by_row, rows))
        found[column] = OutcomeEffect(replace(change, diagnostics=checks), target, baseline)
    return found


@dataclass(frozen=True, eq=False)
class Patterns:
    """Screens residuals on a `sample` of the log's `rows`, and fits what shows on all of them."""

    nuisances: Nuisances
    sample: SearchSample
    rows: np.ndarray

    @classmethod
    def of(cls, nuisances: Nuisances) -> Patterns | None:
        """None in an experiment, where what the model misses costs no bias."""
        log = nuisances.log
        usable = np.flatnonzero(nuisances.outcome.seen[log.sample])
        if log.groups is not None and not log.names_groups:  # a group's rows share their noise
            firsts = np.unique(log.groups[log.sample[usable]], return_index=True)[1]
            usable = usable[np.sort(firsts)]
        x = nuisances.data.sample_x[usable[:SCREENED_ROWS]].astype(np.float32)
        searched = np.setdiff1d(np.flatnonzero(np.ptp(x, axis=0)), [*log.encoder.keys.values()])
        if log.randomized or log.propensity is not None or not len(searched):
            return None
        sample = SearchSample.of(x, searched[:SEARCHED_COLUMNS], n_context=x.shape[1], groups=None)
        return cls(nuisances, sample, rows=log.sample[usable[:SCREENED_ROWS]])

    def fit(self, residuals: np.ndarray) -> np.ndarray | float | None:
        """(n,): the plain patterns in the residuals. None if they leave too much of a pattern."""
        terms, _ = plain_patterns(self.sample, residuals[self.rows])
        if not terms:
            return 0.0
        data, seen = self.nuisances.data, self.nuisances.outcome.seen
        featurizer = replace(data.design.featurizer, features=TermFeatures(terms))
        design = Design(data.design.source, featurizer, budget=data.settings.budget)
        gram, cross = design.gram(1.0 * seen), design.cross(residuals[:, None])
        together("Fitting a pattern", gram, cross)
        fitted = design.apply(Ridge.factor(gram.value, 1.0).solve(cross.value)).value.joined()[:, 0]
        _, share_left = plain_patterns(self.sample, (residuals - fitted)[self.rows])
        return fitted if share_left < PATTERN_SHARE else None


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
