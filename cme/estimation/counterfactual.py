"""Steps 6 and 7 of the method: the mean outcome under a target, as the mean of the scores

ψᵢ = Σₐ π(a | xᵢ) m(xᵢ, a) + wᵢ (yᵢ − m(xᵢ, aᵢ))
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cme.checks import size
from cme.data.units import Units
from cme.estimation.allowance import allowance_for
from cme.estimation.diagnose import diagnose, with_log_remarks
from cme.estimation.kink import Kink
from cme.findings import Finding
from cme.inference.scores import Scores, doubly_robust, effective_size
from cme.nuisance.circumstances import has_circumstances, offset_weights, with_even_periods
from cme.nuisance.doses.moves import Moves
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.pooling import evened_by_source
from cme.nuisance.question import Question
from cme.nuisance.weights import Weighting, weigh
from cme.results.diagnostics import Diagnostics

DISAGREEMENT = 2.5  # standard errors, beyond which two estimates of one value disagree
ROW_BYTES = 80  # the most memory that one question takes for each logged row
GRAM_BYTES = 24  # and for each entry of the Gram matrices


@dataclass(frozen=True, eq=False)
class Counterfactual:
    """The answer to one question: the mean outcome that a target would have had on a population.

    Attributes:
        nuisances: The fit that answered it.
        question: What was asked.
        weights: (n,), of mean 1: the balancing weight of each logged row.
        scores: One for each logged row, and then one for each row of any other population.
        diagnostics: What the checks found.
        is_logged: Whether the target is the logger itself, so that this is what did happen.
        period_weights: (n,), if the log has periods: how much each row's counts for. They depend
            on the questions that came with this one.
        moves: For a dose, how the outcome moves with the offset from the target's.
        estimated_weights: (n,), with given propensities: the weights that do without them.
    """

    nuisances: Nuisances
    question: Question
    weights: np.ndarray
    scores: Scores
    diagnostics: Diagnostics
    is_logged: bool = False
    period_weights: np.ndarray | None = None
    moves: Moves | None = None
    estimated_weights: np.ndarray | None = None

    @property
    def value(self) -> float:
        return float(self.scores.mean)

    @cached_property
    def weights_with_offsets(self) -> np.ndarray:
        """(n,): weights under which any function of the outcome gets an offset for each period and
        for the open actions, as the mean does. Where a period hardly shows the target's action,
        its other rows give its level."""
        log, population = self.nuisances.log, self.question.population
        if not has_circumstances(log):
            return self.weights
        wanted = population.weights
        if not self.nuisances.data.is_log(population):  # its periods are those of rows like it
            wanted = with_even_periods(self.weights, self.period_weights)
        gap = wanted * (self.weights.sum() / wanted.sum()) - self.weights
        return self.weights + offset_weights(log, gap, self.nuisances.outcome.regression.weights)

    @cached_property
    def weights_for_functions(self) -> np.ndarray:
        """(n,): the weights for a distribution or a test. For a dose they are calibrated further,
        in place of the mean's `Kink`."""
        if self.moves is None:
            return self.weights_with_offsets
        outcome = self.nuisances.outcome
        y = np.asarray((outcome.y - outcome.centre) / outcome.scale)
        return self.moves.calibrated(np.asarray(self.weights_with_offsets), y)

    def gap_from(self, other: Counterfactual) -> tuple[float, float]:
        """This value less the `other`, and the standard error of that paired difference."""
        error = np.linalg.norm((self.scores - other.scores).terms)
        return self.value - other.value, float(error)

    def about(self, subject: str) -> Counterfactual:
        """The same answer, with each warning and note headed by a `subject`, such as its arm."""
        return replace(self, diagnostics=self.diagnostics.about(subject))

    def with_findings(self, findings: Sequence[Finding]) -> Counterfactual:
        return replace(self, diagnostics=self.diagnostics.with_findings(findings))

    def warned(self, code: str, message: str) -> Counterfactual:
        """The same answer, with a warning that leaves it reliable."""
        return self.with_findings([Finding(code, message, unreliable=False)])

    def noted(self, note: str) -> Counterfactual:
        """The same answer, with a note."""
        return replace(self, diagnostics=self.diagnostics.with_notes(note))


def self_normalised(
    units: Units, direct: Scores, weights: np.ndarray, residuals: np.ndarray
) -> Scores:
    """Doubly robust scores for (n,) `weights` whose sum is fixed, as that of balancing weights is:

        ψᵢ = directᵢ + wᵢ (rᵢ − r̄) + Σ w r / n,    where r̄ = Σ w r / Σ w

    Their mean is the usual one, but the residuals' common level adds nothing to their spread. Any
    sample weights must already be in `weights`.
    """
    total = weights @ residuals
    centred = residuals - total / (weights.sum() or 1.0)
    scores = doubly_robust(units.weighted(None), direct, weights=weights, residuals=centred)
    return scores + total / len(units)


def logged(nuisances: Nuisances) -> Counterfactual:
    """The log's own mean outcome. It is a plain mean, unless some outcomes are missing."""
    log = nuisances.log
    outcome = nuisances.outcome
    question = Question.for_target(nuisances, log, nuisances.space.repeat(log.action))
    if not outcome.seen.all():
        [adjusted] = counterfactuals(nuisances, [replace(question, inverse=1.0, given=False)])
        return replace(adjusted, is_logged=True)
    weights = 1 * log.weights  # a copy, whether it is in memory or on Dask workers
    diagnostics = Diagnostics.of(
        size.few_events(outcome.y, weights) + size.few_groups(log.groups, weights),
        effective_sample_size=effective_size(weights),
    )
    return Counterfactual(
        nuisances,
        question,
        weights=weights,
        scores=Scores.of(outcome.y, log.units),
        diagnostics=with_log_remarks(diagnostics, nuisances),
        is_logged=True,
    )


def counterfactuals(nuisances: Nuisances, questions: Sequence[Question]) -> list[Counterfactual]:
    """Answers questions on one population, each from its own starting weights. As many as fit in
    the memory budget share their passes over the log."""
    batch_size = _questions_at_once(nuisances)
    answers = []
    for start in range(0, len(questions), batch_size):
        batch = questions[start : start + batch_size]
        for question, weighting in zip(batch, weigh(nuisances, batch), strict=True):
            weighting = evened_by_source(nuisances, question, weighting)
            kink = Kink.of(nuisances.outcome, question, weighting)
            diagnostics = diagnose(nuisances, question, weighting).with_findings(kink.findings)
            scores = _scores(nuisances, question, weighting, diagnostics, kink)
            found = Counterfactual(
                nuisances,
                question,
                weights=weighting.weights,
                scores=scores,
                diagnostics=diagnostics,
                period_weights=question.period_weights,
                moves=kink.moves,
            )
            answers.append(found)
    return answers


def _questions_at_once(nuisances: Nuisances) -> int:
    outcome = nuisances.outcome
    held_rows = len(outcome.y) if isinstance(outcome.y, np.ndarray) else 0  # else Dask holds them
    question_bytes = ROW_BYTES * held_rows + GRAM_BYTES * outcome.cross_fit.gram[0].size
    return max(1, nuisances.settings.budget // question_bytes)


def _scores(
    nuisances: Nuisances,
    question: Question,
    weighting: Weighting,
    diagnostics: Diagnostics,
    kink: Kink,
) -> Scores:
    """The scores ψ, with their mean kept within the outcome's bounds, and their bias allowance."""
    log, outcome = nuisances.log, nuisances.outcome
    population = question.population
    is_on_log = outcome.data.is_log(population)
    predicted = outcome.in_own_units(weighting.under.direct.joined())
    if is_on_log and has_circumstances(log):
        predicted = predicted + outcome.offsets
    elif nuisances.offset_model:
        predicted = predicted + nuisances.offset_model.on_rows_of(population)
    scores = self_normalised(
        log.units,
        direct=Scores.of(predicted, population.units),
        weights=weighting.weights,
        residuals=outcome.residuals,
    )
    if question.period_weights is not None and is_on_log:
        # The periods' levels are estimates too. Where periods count unevenly, that error stays.
        counted = question.rows / (question.rows.mean() or 1.0)
        uneven = (population.weights - counted) * outcome.residuals
        scores += Scores(uneven - uneven.mean(), scores.units)
    scores = within_bounds(scores, outcome.bounds)

    allowance = allowance_for(
        outcome, question, weighting, diagnostics, value=float(scores.mean), kink=kink.doubt
    )
    if kink.bias:
        scores = within_bounds(scores - kink.bias, outcome.bounds)
    if len(scores.units) > log.n_rows:  # another population's rows follow the log's
        allowance = allowance.placed(np.arange(log.n_rows), len(scores.units))
    return replace(scores, allowance=allowance)


def within_bounds(scores: Scores, bounds: tuple[float, float]) -> Scores:
    """The scores, all shifted so that their mean lies within the `bounds`."""
    low, high = bounds
    return scores + (np.clip(scores.mean, low, high) - scores.mean)
