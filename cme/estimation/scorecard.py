"""Every column of the outcome under two targets, from one set of weights and one solve.

The kernel is learned once, for the columns' first principal component, and its ridge regression is
solved for all of them together. Plain curves and surfaces that a column's residuals still show are
added to its predictions. If a pattern is left even then, plain or diffuse, the column is fitted
alone. So it is if given propensities and estimated ones disagree about it.

Also fitted alone are a column that is missing in other rows than the rest, and every column of a
log with doses, slates, items, `time`, `allowed`, `source`, a model of the user's own, or Dask
partitions that stay on the workers.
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
from cme.estimation.analysis import Analysis, difference, estimate
from cme.estimation.answers import disagrees
from cme.estimation.counterfactual import Counterfactual, self_normalised, within_bounds
from cme.estimation.fitting import Outcomes
from cme.estimation.functions import function_coefficients, predicted_under
from cme.estimation.patterns import SCREENED_ROWS, PatternScreen
from cme.features.choice import PILOT_OUTCOMES
from cme.inference.bias import Allowance, BiasSigns
from cme.inference.scores import BEYOND_CHANCE, Scores
from cme.nuisance.circumstances import has_circumstances
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.outcome import mean_bounds
from cme.results.estimate import Estimate
from cme.results.scorecard import OutcomeEffect

Sides = Callable[[Nuisances], Sequence[Counterfactual]]
"""From a fit to its two answers: under the target, and under the baseline."""


def metrics(outcomes: Outcomes, sides: Sides) -> dict[Label, OutcomeEffect]:
    """For each column of y, in order: its means under target and baseline, and their difference."""
    names = outcomes.first.log.outcome_names
    effects: dict[int, OutcomeEffect] = {}
    for columns in _sharing_weights(outcomes.first):
        effects |= _fitted_together(outcomes.first, columns, sides)
    for column, name in enumerate(names):
        if column not in effects:
            target, baseline = sides(outcomes[name])
            effects[column] = OutcomeEffect(
                change=difference(target, baseline, str(name)),
                target=estimate(target, str(name)),
                baseline=estimate(baseline, str(name)),
            )
    return {name: effects[column] for column, name in enumerate(names)}


def _sharing_weights(nuisances: Nuisances) -> Iterator[np.ndarray]:
    """The numbers of each set of several columns that are recorded in the same rows, and so can
    share their weights. There are none where an answer takes more than a ridge and weights."""
    log = nuisances.log
    is_own_model = not isinstance(nuisances.settings.outcome_model, str)
    # Each column may bend in its own way about a dose, and need its own encoding of the items.
    if nuisances.space.kind != "discrete":
        return
    if is_own_model or has_circumstances(log) or log.sources or not isinstance(log.y, np.ndarray):
        return
    patterns = np.array([hash(column.tobytes()) for column in np.packbits(log.seen, axis=0).T])
    for pattern in dict.fromkeys(patterns):
        if len(columns := np.flatnonzero(patterns == pattern)) > 1:
            yield columns


def _principal_log(log: Log, columns: np.ndarray, y: np.ndarray) -> Log:
    """The log, with the leading principal components of some `columns` as its outcomes. `y` holds
    those columns, standardised."""
    sample = y[log.sample[:SCREENED_ROWS]]
    _, axes = np.linalg.eigh(sample.T @ sample)
    axes = axes[:, ::-1][:, :PILOT_OUTCOMES]
    names: list[Label] = list(range(axes.shape[1]))
    seen = np.broadcast_to(log.seen[:, columns[:1]], (log.n_rows, len(names)))
    return replace(log, y=y @ axes, outcome_names=names, seen=seen)


def _predicted_by_row(block: Block, *, beta: np.ndarray, target: Target, folds: Split) -> PerRow:
    return PerRow([predicted_under(block, beta=beta, target=target, folds=folds)])


@one_blas_thread()
def _fitted_together(
    first: Nuisances, columns: np.ndarray, sides: Sides
) -> dict[int, OutcomeEffect]:
    """The effects on some `columns` of y, by column number. A column that the shared features do
    not serve is left out. `first` is the fit to the log's first column."""
    log = first.log
    y = log.y[:, columns]
    centres = y.mean(axis=0)
    scales = np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1.0)
    y = (y - centres) / scales

    # The features and the weights, from the first principal component.
    shared = Nuisances.of_kernel(_principal_log(log, columns, y), first.space, first.settings)
    answers = sides(shared)
    if any("propensities_disagree" in each.diagnostics.codes for each in answers):
        return {}  # that changed the weights, and it need not hold of every column
    design = shared.data.design
    seen = shared.outcome.seen

    # Every column's held-out predictions: as logged, and under each side's target.
    beta = function_coefficients(shared.outcome, np.asarray, y)
    as_logged = design.apply(beta, shared.outcome.regression.by)
    step = partial(_predicted_by_row, beta=beta)
    under_sides = [
        design.sum(step, target=each.question.target, folds=shared.data.folds) for each in answers
    ]
    together("Predicting the outcomes", as_logged, *under_sides)
    residuals = np.asfortranarray((y - as_logged.value.joined()) * seen[:, None])

    effects = {}
    of_difference = Analysis(*answers).findings()
    screen = PatternScreen.of(shared)
    measures = [_diffuse_measure(each) for each in answers]
    for j, column in enumerate(columns.tolist()):
        pattern = screen.fit(residuals[:, j]) if screen else 0.0
        if pattern is None:
            continue
        name = str(log.outcome_names[column])
        own_y = np.ascontiguousarray(log.y[:, column])
        left = scales[j] * (residuals[:, j] - pattern) * seen
        diffuse = [measure(left * log.weights) for measure in measures]
        if any(map(_is_beyond_chance, [*diffuse, diffuse[0] - diffuse[1]])):
            continue
        means = []
        for each, under_side, parts in zip(answers, under_sides, diffuse, strict=True):
            standard = pattern + under_side.value.joined()[:, j].astype(float)
            predicted = centres[j] + scales[j] * standard
            means.append(
                _mean(each, name=name, y=own_y, predicted=predicted, residuals=left, diffuse=parts)
            )
        if any(map(partial(_propensities_disagree, residuals=left), answers, means)):
            continue
        target, baseline = means
        change = replace(target - baseline, name=name).with_findings(of_difference)
        effects[column] = OutcomeEffect(
            change=_with_tail_check(change, own_y, answers),
            target=_with_tail_check(target, own_y, answers[:1]),
            baseline=_with_tail_check(baseline, own_y, answers[1:]),
        )
    return effects


def _diffuse_measure(shared: Counterfactual) -> Callable[[np.ndarray], np.ndarray]:
    """From a column's (n,) weighted residuals to the parts of its bias from a diffuse pattern. They
    are 0 where the `shared` answer measures none."""
    pattern = shared.nuisances.outcome.diffuse if shared.scores.allowance.signs.diffuse else None
    if pattern is None:
        return lambda residuals: np.zeros(1)
    return pattern.bias_of_others(shared.weights - shared.question.population.weights)


def _is_beyond_chance(parts: np.ndarray) -> bool:
    """Whether the sum of some independent parts is."""
    return bool(abs(parts.sum()) > BEYOND_CHANCE * np.linalg.norm(parts))


def _propensities_disagree(
    shared: Counterfactual, mean: Estimate, *, residuals: np.ndarray
) -> bool:
    """Whether one column's `mean` would move if the given propensities were estimated instead."""
    if shared.estimated_weights is None or mean.by_row is None:
        return False
    terms = (shared.estimated_weights - shared.weights) * residuals
    gap = Scores.of(terms, shared.nuisances.log.units.weighted(None))
    return disagrees(float(gap.mean), error=gap.sampling_error, given=mean.by_row)


def _with_tail_check(result: Estimate, y: np.ndarray, sides: Sequence[Counterfactual]) -> Estimate:
    """With any finding of a heavy tail in the (n,) outcomes of the rows that its `sides` weigh."""
    assert result.by_row is not None
    is_weighted = (sides[0].weights != 0) | (sides[-1].weights != 0)
    findings = heavy_tail(y, result.by_row, is_weighted)
    return replace(result, diagnostics=result.diagnostics.with_findings(findings))


def _mean(
    shared: Counterfactual,
    *,
    name: str,
    y: np.ndarray,
    predicted: np.ndarray,
    residuals: np.ndarray,
    diffuse: np.ndarray,
) -> Estimate:
    """One column's mean, from its own (n,) values, predictions under the target and residuals, and
    the parts of its `diffuse` bias. The weights and their checks are the `shared` answer's."""
    log = shared.nuisances.log
    seen = shared.nuisances.outcome.seen
    bounds = mean_bounds(y, seen)
    if shared.is_logged and seen.all():
        scores = Scores.of(y, log.units)
    else:
        direct = Scores.of(predicted, shared.question.population.units)
        scores = self_normalised(log.units, direct, weights=shared.weights, residuals=residuals)
        scores = within_bounds(scores, bounds)
        allowance = _allowance(shared, name, y=y, residuals=residuals, value=float(scores.mean))
        key = shared.nuisances.outcome.key  # one for all columns, whose parts are of the same rows
        signs = replace(allowance.signs, diffuse={key: diffuse} if diffuse.any() else {})
        scores = replace(scores, allowance=replace(allowance, signs=signs))
    return Estimate.of(
        scores,
        shared.diagnostics.with_findings(few_events(y, shared.weights, seen)),
        name=name,
        greater_is_better=shared.nuisances.settings.greater_is_better,
        bounds=bounds,
    )


def _allowance(
    shared: Counterfactual, name: str, *, y: np.ndarray, residuals: np.ndarray, value: float
) -> Allowance:
    """One column's allowance for bias, from its own correction and its move from the plain average.
    The `shared` answer's imbalance is scaled to this column's residuals."""
    log = shared.nuisances.log
    weights = shared.weights
    shared_signs = shared.scores.allowance.signs
    correction = float(np.mean(weights * residuals))
    matching = log.weights * (weights != 0)
    is_adjusted = shared_signs.adjustment != 0 and matching.any()
    shared_size = np.linalg.norm(shared.nuisances.outcome.residuals) or 1.0
    imbalances = (shared_signs * float(np.linalg.norm(residuals) / shared_size)).imbalance
    signs = BiasSigns(
        correction=LEARNED_SHARE * correction,
        adjustment=value - float(np.average(y, weights=matching)) if is_adjusted else 0.0,
        imbalance={(fit, name): each for fit, each in imbalances.items()},
    )
    centred = (residuals - correction) * (weights != 0)
    allowance = Allowance.of(weights, centred, log.groups, shared.scores.allowance.faintness)
    return replace(allowance, signs=signs)
