"""Questions to a log that has a clock, or in which not every action was open to every row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import bdtr

from cme.checks.overlap import MAX_UNSUPPORTED, Gap
from cme.checks.size import MIN_EFFECTIVE_ROWS
from cme.findings import Finding
from cme.inference.scores import Scores, effective_size
from cme.nuisance.circumstances import (
    action_counts,
    normalised,
    period_codes,
    period_weights,
    with_even_periods,
)
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import ESTIMATED_PENALTY, Question
from cme.nuisance.support import STRAY_ROWS

NOTED_UNEVENNESS = 1.1  # of the periods' weights: their mean square, past which the user is told
CHANGE_ERRORS = 2.6  # standard errors; a steady effect passes it once in a hundred tests
LACKING_LEVEL = 1e-3  # the chance of so few outcomes in a period, below which it is no accident
EVEN_ROWS, EVEN_SHARE = 100, 0.25
"""Even periods must leave so many effective rows, or this share of those under uneven ones."""
ASKED_SHARE = 0.02  # an action with less of a policy's mass need not be told from its period


def with_circumstances(
    nuisances: Nuisances, questions: Sequence[Question], *, evenly: bool = False
) -> list[Question]:
    """The questions, starting from propensities that know the period and the open actions. All
    share one weight for each period, so that a drift cancels in their differences.

    With `evenly`, all the periods that show the actions count alike, if that leaves enough
    effective rows. So they do for an effect on the treated or the like, whose population itself
    says how much each period counts.
    """
    log = nuisances.log
    recorded = nuisances.outcome.seen / nuisances.recorded_shares
    inverse = normalised(log, recorded / nuisances.logged_propensities)
    questions = [
        replace(each, inverse=inverse if each.may_estimate else each.inverse * recorded)
        for each in questions
    ]
    by_period = np.ones(log.n_rows)
    if log.periods is not None:
        squares = sum(_masses(nuisances, question, power=2) for question in questions)
        by_period = period_weights(log, np.asarray(squares), inverse)
        if not by_period.any():  # no period shows all the actions that are asked about
            by_period = np.ones(log.n_rows)
        elif evenly or not questions[0].may_estimate:
            by_period = _evened(nuisances, questions, by_period)
    return [
        replace(
            question,
            rows=question.rows * by_period,
            penalty=ESTIMATED_PENALTY,
            period_weights=by_period,
        )
        for question in questions
    ]


def _evened(
    nuisances: Nuisances, questions: Sequence[Question], by_period: np.ndarray
) -> np.ndarray:
    """(n,), of mean 1: the same weight for all the periods that count in `by_period`. Where that
    would leave a question too few effective rows, as in a bandit's log, it is `by_period`."""
    log = nuisances.log
    even = (by_period > 0) / np.average(by_period > 0, weights=log.weights)
    for question in questions:
        start = question.rows * question.inverse * _masses(nuisances, question, power=1)[log.action]
        enough = min(EVEN_ROWS, EVEN_SHARE * effective_size(start * by_period))
        if effective_size(start * even) < enough:
            return by_period
    return even


def _masses(nuisances: Nuisances, question: Question, *, power: int) -> np.ndarray:
    """(K,): the mean of each action's probability, to a power."""
    target, _ = question.sampled()
    means = np.mean(target.probabilities**power, axis=0)
    return np.bincount(target.cells, means, nuisances.space.n_cells)


def fixed_by_period(nuisances: Nuisances, question: Question) -> list[Finding]:
    """A finding if the time all but fixes an action that is asked about.

    An action is told from its period only by periods that hold other actions too. Its rows in
    those are counted as Σ n (1 − n / N), where n of a period's N rows have the action.
    """
    if nuisances.log.periods is None or nuisances.space.n_cells < 2:
        return []
    counts = action_counts(nuisances.log)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    comparable_rows = np.sum(counts * (1 - shares), axis=0)
    is_asked = _masses(nuisances, question, power=1) > ASKED_SHARE
    if np.all(comparable_rows[is_asked] >= MIN_EFFECTIVE_ROWS / 2):
        return []
    problem = (
        "The time all but fixes the action, so its effect cannot be told from a change over time. "
        "Log the actions side by side."
    )
    return [Finding("no_overlap", problem)]


def unrecorded_periods(nuisances: Nuisances, question: Question) -> list[Gap]:
    """The share of the log's population in periods that have almost no outcome."""
    log, seen = nuisances.log, nuisances.outcome.seen
    if log.periods is None or seen.all():
        return []
    n_seen = np.bincount(log.periods.codes, seen).astype(int)
    by_chance = bdtr(n_seen, np.bincount(log.periods.codes), seen.mean())
    is_lacking = (n_seen <= STRAY_ROWS) & (by_chance < LACKING_LEVEL)
    population = question.population if nuisances.data.is_log(question.population) else log
    share = float(np.mean(population.weights * is_lacking[log.periods.codes]))
    what = "fall in periods whose outcomes are almost never recorded"
    return [Gap.of_missing_outcomes(share, MAX_UNSUPPORTED, what)]


def changing_effect(
    nuisances: Nuisances,
    question: Question,
    *,
    weights: np.ndarray,
    by_period: np.ndarray,
    error: float,
) -> list[Finding]:
    """A finding if an action adds more, or less, in the periods that count least.

    An estimate has the (n,) `weights` w and the sampling `error`, and its periods weigh v. If they
    all counted alike, it would move by the mean of (w / v − w) × residual. That is 0 apart from
    chance, unless the effect changes over time. The move is measured again from the effect's
    trend, which also reaches the periods that do not count at all.
    """
    log = nuisances.log
    if log.periods is None:
        return []
    population = question.population if nuisances.data.is_log(question.population) else log
    along_trend = _along_trend(log.periods.times, population.weights, by_period=by_period)
    changes = with_even_periods(weights, by_period) - weights, weights * along_trend
    moves = [Scores(change * nuisances.outcome.residuals, log.units) for change in changes]
    if all(abs(move.mean) <= max(CHANGE_ERRORS * move.sampling_error, error) for move in moves):
        return []
    problem = (
        "What an action adds changes over time, so the periods that show the actions evenly do not "
        "speak for the others. Fit each stretch of time by itself."
    )
    return [Finding("changing_effect", problem)]


def _along_trend(times: np.ndarray, population: np.ndarray, *, by_period: np.ndarray) -> np.ndarray:
    """(n,): the factor (t − t̄) Δ / Var(t), which turns a mean into Δ times its slope in the time t.

    t̄ and Var(t) are those of the `population` as its periods count. Δ is its own mean time less t̄.
    """
    counted = population * by_period
    if not counted.any() or np.ptp(times[counted > 0]) == 0:
        return np.zeros(len(times))
    centred = times - np.average(times, weights=counted)
    variance = np.average(centred**2, weights=counted)
    return np.asarray(centred * np.average(centred, weights=population) / variance)


def period_notes(nuisances: Nuisances, question: Question) -> list[str]:
    """A note, if the periods count so unevenly that the user should know."""
    weights = question.period_weights
    if weights is None or np.mean(weights**2) < NOTED_UNEVENNESS:
        return []
    return [
        f"Of the {period_codes(nuisances.log).max() + 1:,} periods, those that show the actions "
        "more evenly count for more. An action is taken to add as much in the others."
    ]
