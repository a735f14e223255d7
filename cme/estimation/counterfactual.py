"""The mean outcome under a target, with its checks:

score = E_π m(x, a) + w (y − m(x, logged action))
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cme.checks import balance, items, levels, missing, overlap, size
from cme.checks.propensities import wrong_propensities
from cme.data.units import Units
from cme.estimation.allowance import allowance_for
from cme.estimation.over_time import fixed_by_period, period_notes
from cme.findings import Finding
from cme.inference.scores import Scores, doubly_robust, effective_size
from cme.nuisance.circumstances import has_circumstances
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.question import Question
from cme.nuisance.weights import Weighting, weigh
from cme.results.diagnostics import NOT_CHECKED, Diagnostics

ROW_BYTES, SUM_BYTES = 80, 24  # that a question holds at its peak: a logged row, an entry of ΦᵀΦ


@dataclass(frozen=True, eq=False)
class Counterfactual:
    """The answer to a question, with each logged row's weight in it. `is_logged` marks the log's
    own outcomes."""

    nuisances: Nuisances
    question: Question
    weights: np.ndarray
    scores: Scores
    diagnostics: Diagnostics
    is_logged: bool = False

    @property
    def value(self) -> float:
        return float(self.scores.mean)

    def about(self, subject: str) -> Counterfactual:
        return replace(self, diagnostics=self.diagnostics.about(subject))

    def warned(self, code: str, message: str) -> Counterfactual:
        """With a finding that leaves it reliable."""
        finding = Finding(code, message, unreliable=False)
        return replace(self, diagnostics=self.diagnostics.with_findings([finding]))

    def noted(self, note: str) -> Counterfactual:
        return replace(self, diagnostics=self.diagnostics.with_notes(note))


def self_normalised(
    units: Units, direct: Scores, weights: np.ndarray, residuals: np.ndarray
) -> Scores:
    """Doubly robust scores for `weights` of a fixed sum, with the sample weights already in them.
    The residuals' common level then moves the estimate, and adds no noise."""
    total = weights @ residuals
    centred = residuals - total / (weights.sum() or 1.0)
    scores = doubly_robust(units.weighted(None), direct, weights=weights, residuals=centred)
    return scores + total / len(units)


def logged(nuisances: Nuisances) -> Counterfactual:
    """What did happen."""
    log, outcome = nuisances.log, nuisances.outcome
    question = Question.for_target(nuisances, log, nuisances.space.repeat(log.action))
    if not outcome.seen.all():
        [found] = counterfactuals(nuisances, [replace(question, inverse=1.0, given=False)])
        return replace(found, is_logged=True)
    weights = 1 * log.weights
    diagnostics = Diagnostics.of(
        size.few_events(outcome.y, weights) + size.few_groups(log.groups, weights),
        effective_sample_size=effective_size(weights),
    )
    return Counterfactual(
        nuisances,
        question,
        weights=weights,
        scores=Scores.of(outcome.y, log.units),
        diagnostics=_with_log_remarks(diagnostics, nuisances),
        is_logged=True,
    )


def counterfactuals(nuisances: Nuisances, questions: Sequence[Question]) -> list[Counterfactual]:
    """Answers questions on one population, in passes that they share as far as memory allows."""
    outcome = nuisances.outcome
    rows = len(outcome.y) if isinstance(outcome.y, np.ndarray) else 0  # else the workers hold them
    held_bytes = ROW_BYTES * rows + SUM_BYTES * outcome.cross_fit.gram[0].size
    at_once, found = max(1, nuisances.settings.budget // held_bytes), []
    for start in range(0, len(questions), at_once):
        batch = questions[start : start + at_once]
        for question, weighting in zip(batch, weigh(nuisances, batch), strict=True):
            checks = _diagnose(nuisances, question, weighting)
            scores = _scores(outcome, question, weighting, checks)
            found.append(Counterfactual(nuisances, question, weighting.weights, scores, checks))
    return found


def _scores(
    outcome: OutcomeRegression, question: Question, weighting: Weighting, checks: Diagnostics
) -> Scores:
    predicted = outcome.centre + outcome.scale * weighting.under.direct.joined()
    if outcome.data.is_log(question.population) and has_circumstances(outcome.data.log):
        predicted = predicted + outcome.offsets
    scores = self_normalised(
        outcome.data.log.units,
        direct=Scores.of(predicted, question.population.units),
        weights=weighting.weights,
        residuals=outcome.residuals,
    )
    if question.period_weights is not None and outcome.data.is_log(question.population):
        # The periods' levels are estimates too. Where periods count unevenly, that error stays.
        uneven = (
            question.population.weights - question.rows / question.rows.mean()
        ) * outcome.residuals
        scores += Scores(uneven - uneven.mean(), scores.units)
    scores += np.clip(scores.mean, *outcome.bounds) - scores.mean
    allowance = allowance_for(outcome, question, weighting, checks, value=float(scores.mean))
    if len(scores.units) > (n := outcome.data.log.n_rows):  # another population's rows follow
        allowance = allowance.placed(np.arange(n), len(scores.units))
    return replace(scores, allowance=allowance)


def _diagnose(nuisances: Nuisances, question: Question, weighting: Weighting) -> Diagnostics:
    log, outcome, weights = nuisances.log, nuisances.outcome, weighting.weights
    table, clustering = balance.balance_table(outcome.data, weighting), nuisances.support.clustering
    gaps = [
        *overlap.gaps(nuisances, question, weighting),
        *missing.unrecorded(nuisances, question, weighting),
        *levels.gaps(nuisances, question),
    ]
    findings = [
        *(finding for gap in gaps for finding in gap.findings()),
        *fixed_by_period(nuisances, question),
        *size.few_rows(weights),
        *items.own_effects(outcome, question, weights),
        *balance.unbalanced(table, effective_rows=effective_size(weights) / clustering),
        *size.few_events(outcome.y, weights, outcome.seen),
        *size.few_groups(log.groups, weights),
    ]
    # An adaptive logger's rarest actions may never be drawn, however true its propensities are.
    is_checked = question.given and question.on_log is not None and log.periods is None
    if is_checked and nuisances.space.n_cells > 1:
        findings += wrong_propensities(weighting.share * log.weights / log.propensity, clustering)
    diagnostics = Diagnostics.of(
        findings,
        effective_sample_size=effective_size(weights),
        unsupported_share=float(max(gap.share for gap in gaps)),
        imbalance=balance.imbalance(table),
        balance=table,
        notes=tuple(period_notes(nuisances, question)),
    )
    return _with_log_remarks(diagnostics, nuisances)


def _with_log_remarks(diagnostics: Diagnostics, nuisances: Nuisances) -> Diagnostics:
    """Adds what is true of every answer from this log."""
    log, outcome, notes, assumption = nuisances.log, nuisances.outcome, [], NOT_CHECKED
    if not outcome.seen.all():
        notes.append(
            f"The outcome is missing in {1 - outcome.seen.mean():.1%} of the rows. They are taken "
            "to be like the others with the same context and action, which is not checked."
        )
    notes += [
        f"The values of {name!r} act as codes, so each of its {len(part.levels):,} is adjusted for "
        "as a level of its own."
        for name, part in outcome.codes.items()
    ]
    if log.randomized:
        assumption = "The actions are taken to have been assigned at random."
    elif log.sources and log.sources.randomized.any():
        assumption = "The experiment's actions are taken to have been assigned at random."
    elif not log.encoder.columns and log.propensity is None:
        assumption = "With no context, this holds only if the actions were assigned at random."
    diagnostics = diagnostics.with_findings(log.findings).with_notes(*notes)
    return replace(diagnostics, assumption=assumption)
