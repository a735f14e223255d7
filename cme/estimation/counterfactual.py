"""The estimator: ψ = E_π m(x, a) + w (y − m(x, logged action)), with its checks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cme.actions import Continuous
from cme.checks import balance, items, levels, missing, overlap, size
from cme.checks.propensities import wrong_propensities
from cme.compute.design import bound
from cme.features.learned import LearnedFeatures
from cme.inference.kink import kink_bias
from cme.inference.scores import CORRECTION_SHARE, Correction, Doubts, Scores, effective_size
from cme.nuisance.kernel import searched_rows
from cme.nuisance.outcome import OutcomeModel
from cme.nuisance.question import Question
from cme.nuisance.weights import Weighting, weigh
from cme.results.diagnostics import NOT_CHECKED, Diagnostics

ROW_BYTES, SUM_BYTES = 80, 24  # that a question holds at its peak: a logged row, an entry of ΦᵀΦ
CHI2_A_COLUMN, MOST_COLUMNS, CHI2_A_FEATURE = 1.9, 24, 0.35  # see `_faintness`
LEARNED_SHARE = 0.05  # of the correction; less than usual, since what is missed is also measured
SLATE_SHARE = 0.05
"""Of the move from the plain average. The log seldom shows the target's own slates, and in
simulated worlds 2% to 6% of the move is missed, however many rows there are."""


@dataclass(frozen=True, eq=False)
class Counterfactual:
    """The answer to a question. `is_logged` marks the log's own outcomes."""

    model: OutcomeModel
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

    def warned(self, warning: str) -> Counterfactual:
        return replace(self, diagnostics=self.diagnostics.warned(warning))

    def noted(self, note: str) -> Counterfactual:
        notes = (*self.diagnostics.notes, note)
        return replace(self, diagnostics=replace(self.diagnostics, notes=notes))


def doubly_robust(
    direct: Scores, correction: np.ndarray, weights: np.ndarray, log: Scores
) -> Scores:
    """The model's mean under the target, plus the mean of weight × residual over the log.

    `log` is any scores of the logged rows. Where the target's rows are others, the two parts are
    independent. The `weights` have a fixed sum, so the residuals' common level adds no noise.
    """
    rows = direct if direct.rows is log.rows else log
    assert rows.weights is not None
    total = correction.sum(axis=0)
    centred = correction - np.multiply.outer(weights / (weights.sum() or 1.0), total)
    fix = Scores.of_totals(centred, rows.groups, rows.weights, rows.rows)
    fix += total / rows.weights.sum()
    return direct + fix if rows is direct else fix.plus_independent(direct)


def logged(model: OutcomeModel) -> Counterfactual:
    """What did happen."""
    log, weights = model.log, 1 * model.log.weights
    question = Question.for_target(model, log, model.space.repeat(log.action))
    if not model.seen.all():
        return replace(
            counterfactuals(model, [replace(question, inverse=1.0, given=False)])[0], is_logged=True
        )
    problems = (*size.few_events(model.y, weights), *size.few_groups(log.groups, weights))
    diagnostics = Diagnostics(not problems, problems, effective_size(weights), 0.0)
    return Counterfactual(
        model, question, weights, _outcomes(model), _of_log(model, diagnostics), True
    )


def counterfactuals(model: OutcomeModel, questions: Sequence[Question]) -> list[Counterfactual]:
    """Answers questions on one population, in passes that they share as far as memory allows."""
    rows = model.log.n_rows if isinstance(model.y, np.ndarray) else 0  # else the workers hold them
    held = ROW_BYTES * rows + SUM_BYTES * model.sums.gram[0].size
    step, found = max(1, model.settings.budget // held), []
    for batch in (questions[start : start + step] for start in range(0, len(questions), step)):
        for question, weighting in zip(batch, weigh(model, batch), strict=True):
            scores = _scores(model, question, weighting)
            diagnostics = _diagnose(model, question, weighting)
            found.append(Counterfactual(model, question, weighting.weights, scores, diagnostics))
    return found


def _outcomes(model: OutcomeModel) -> Scores:
    return Scores.of(model.y, model.log.groups, model.log.weights, model.log.uniforms)


def _scores(model: OutcomeModel, question: Question, weighting: Weighting) -> Scores:
    rows, weights = question.population, weighting.weights
    predicted = model.centre + model.scale * weighting.under.direct.joined()
    direct = Scores.of(predicted, rows.groups, rows.weights, rows.uniforms)
    log, weighted = model.log, weights * model.residuals
    scores = doubly_robust(
        direct, weighted, weights, Scores(model.y, log.groups, log.weights, log.uniforms)
    )
    scores += np.clip(scores.mean, *model.bounds) - scores.mean
    # Rows that all have one outcome say nothing of how large another would be.
    usable, shift = (question.rows > 0) & model.seen, float(np.mean(weighted))
    varies = np.where(usable, model.y, -np.inf).max() > np.where(usable, model.y, np.inf).min()
    residuals = (model.residuals - shift) * usable if varies else model.residuals
    correction = replace(
        Correction.of(weights, residuals, model.log.groups),
        faintness=_faintness(model),
        doubts=_doubts(model, question, weighting, value=float(scores.mean), correction=shift),
    )
    return replace(scores, correction=correction)


def _faintness(model: OutcomeModel) -> float:
    """The bias, in standard errors, that terms too faint for the search can add.

    Missed terms whose χ² on the search's m rows add up to c bias an estimate from n rows by at most
    c √n / 2m standard errors. Going by random worlds, c is 1.9 for each of the first 24 columns,
    and 0.35 for each feature that the search found.
    """
    features, log = model.predictor.features, model.log
    found = len(features.scales) if isinstance(features, LearnedFeatures) else 0
    chi2 = CHI2_A_COLUMN * min(len(log.encoder.labels), MOST_COLUMNS) + CHI2_A_FEATURE * found
    counted = int(np.count_nonzero(model.regression.weights[log.sample]))
    n, m = log.n_rows * counted / len(log.sample), min(counted, searched_rows(log))
    return float(chi2 * n**0.5 / (2 * m))


def _doubts(
    model: OutcomeModel,
    question: Question,
    weighting: Weighting,
    *,
    value: float,
    correction: float,
) -> Doubts:
    weights, under, counts = weighting.weights, weighting.under, question.rows * model.seen
    share = LEARNED_SHARE if model.settings.is_learned else CORRECTION_SHARE
    doubts = Doubts(correction=share * correction, leftover=model.scale * weighting.leftover)
    if model.predictor.regressor and model.settings.outcome_model == "auto":
        left = model.y - model.centre - model.scale * model.predictions
        by_kernel = model.centre + model.scale * under.summaries[1] + np.mean(weights * left)
        doubts = replace(doubts, boosting=value - float(np.clip(by_kernel, *model.bounds)))
    if total := float((matching := weighting.share * counts).sum()):
        move = value - float(matching @ model.y) / total
        if model.space.kind == "slate":
            doubts = replace(doubts, extrapolation=SLATE_SHARE * move)
        elif not question.given:  # the logger's own propensities miss nothing of the move
            doubts = replace(doubts, adjustment=move)
    if (dose := _fixed_dose(model, question)) is not None:
        change = model.y - model.centre - model.scale * under.direct.joined()
        kink = kink_bias(model.log.action[:, 0] - dose, change, weights, counts)
        doubts = replace(doubts, kink=kink)
    return doubts


def _fixed_dose(model: OutcomeModel, question: Question) -> float | None:
    """The encoded dose, if the question gives every logged row the same one. Doses that vary
    seldom all fall on a corner."""
    log = model.log
    if not isinstance(model.space, Continuous) or not model.is_log(question.population):
        return None
    doses = bound(question.target[log.sample], log.sample_frame).actions
    return float(doses.flat[0]) if doses.shape[2] == 1 and not np.ptp(doses) else None


def _diagnose(model: OutcomeModel, question: Question, weighting: Weighting) -> Diagnostics:
    log, weights, rows = model.log, weighting.weights, effective_size(weighting.weights)
    table = balance.balance_table(model, weighting)
    gaps = overlap.gaps(model, question, weighting) + missing.unrecorded(model, question, weighting)
    gaps += levels.gaps(model, question)
    clustering = model.support.clustering
    problems = [
        *(finding for gap in gaps for finding in gap.findings()),
        *size.few_rows(weights),
        *items.own_effects(model, question, weights),
        *balance.unbalanced(table, rows / clustering),
        *size.few_events(model.y, weights, model.seen),
        *size.few_groups(log.groups, weights),
    ]
    if question.given and question.on_log is not None and model.space.n_cells > 1:
        problems += wrong_propensities(weighting.share * log.weights / log.propensity, clustering)
    measures = rows, float(max(gap.share for gap in gaps)), balance.imbalance(table), table
    return _of_log(model, Diagnostics(not problems, tuple(problems), *measures))


def _of_log(model: OutcomeModel, diagnostics: Diagnostics) -> Diagnostics:
    """Adds what is true of every answer from this log."""
    log, notes, assumption = model.log, [], NOT_CHECKED
    if not model.seen.all():
        notes.append(
            f"The outcome is missing in {1 - model.seen.mean():.1%} of the rows. They are taken to "
            "be like the others with the same context and action, which is not checked."
        )
    notes += [
        f"The values of {name!r} act as codes, so each of its {len(part.levels):,} is adjusted for "
        "as a level of its own."
        for name, part in model.codes.items()
    ]
    if log.randomized:
        assumption = "The actions are taken to have been assigned at random."
    elif log.sources and log.sources.randomized.any():
        assumption = "The experiment's actions are taken to have been assigned at random."
    elif not log.encoder.columns and log.propensity is None:
        assumption = "With no context, this holds only if the actions were assigned at random."
    diagnostics = diagnostics.warned(*log.warnings, reliable=log.sound)
    return replace(diagnostics, notes=tuple(notes), assumption=assumption)
