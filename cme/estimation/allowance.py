"""How much bias may be left in a one-step estimate, measured from its model and its weights."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from cme.actions import Discrete
from cme.compute.products import FeatureMap
from cme.data.log import Log, searched_rows
from cme.data.units import design_effect
from cme.estimation.order import order_bias
from cme.features.learned import LearnedFeatures
from cme.inference.bias import CORRECTION_SHARE, Allowance, BiasSigns
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.question import Question
from cme.nuisance.weights import Weighting
from cme.results.diagnostics import Diagnostics

# The χ² of the terms that the kernel's search is taken to miss, as seen in random worlds.
CHI2_A_COLUMN = 1.9  # for each context column
MOST_COLUMNS = 24  # further columns add none
CHI2_A_FEATURE = 0.35  # for each feature that the search found

LEARNED_SHARE = 0.05
"""The share of the correction that is in doubt under the learned kernel. It is less than
`CORRECTION_SHARE`, since what that kernel misses is also measured."""
GUESS_ERROR = 0.8  # in residual standard deviations: the model's error where the log has no example
STRAY_ROWS = 4  # so many rows' worth of the target seem to lie there by chance
SLATE_SHARE = 0.05
"""The share of a row's predicted change that is in doubt for slates. The log seldom shows the
target's own, and in simulated worlds 2% to 7% of that change is missed, at any size."""


def allowance_for(
    outcome: OutcomeRegression,
    question: Question,
    weighting: Weighting,
    diagnostics: Diagnostics,
    *,
    value: float,
    kink: float,
) -> Allowance:
    """What the error of an estimate, `value`, must allow for beyond the spread of its scores.
    `kink` is the doubt that a dose's `Kink` leaves."""
    log = outcome.data.log
    weights = weighting.weights
    residuals = outcome.residuals
    correction = float(np.mean(weights * residuals))
    # Rows that all have one outcome say nothing of how large another would be.
    is_usable = (question.rows > 0) & outcome.seen
    highest = np.where(is_usable, outcome.y, -np.inf).max()
    lowest = np.where(is_usable, outcome.y, np.inf).min()
    if highest > lowest:
        residuals = (residuals - correction) * is_usable

    share = LEARNED_SHARE if outcome.data.settings.is_learned else CORRECTION_SHARE
    move = _move_from_plain_average(outcome, question, weighting, value=value)
    is_slate = outcome.data.space.kind == "slate"
    slate_change = _change(outcome, question, weighting, move) if is_slate else 0.0
    if is_slate:
        unmatched = order_bias(outcome, question, weights)
    else:
        unmatched = _guessed(outcome, weighting, diagnostics)
    signs = BiasSigns(
        correction=share * correction,
        leftover=outcome.scale * weighting.leftover,
        boosting=_move_from_boosting(outcome, weighting, value=value),
        # The logger's own propensities miss nothing of the move.
        adjustment=0.0 if is_slate or question.given else move,
        extrapolation=SLATE_SHARE * slate_change,
        kink=kink,
        imbalance={outcome.key: unmatched},
        diffuse=_diffuse(outcome, question, weights),
    )
    unfound = faintness(log, outcome.predictor.features, outcome.regression.weights)
    if log.groups is not None:  # their rows show the search less than independent ones would
        unfound *= design_effect(weights * residuals, log.groups) ** 0.5
    return replace(Allowance.of(weights, residuals, log.groups, unfound), signs=signs)


def _diffuse(
    outcome: OutcomeRegression, question: Question, weights: np.ndarray
) -> dict[Hashable, np.ndarray]:
    """The bias from a diffuse pattern, as `BiasSigns` holds it. The logger's own propensities leave
    none, and slates have an allowance of their own."""
    population = question.population
    if question.given or outcome.data.space.kind == "slate" or not outcome.diffuse:
        return {}
    if outcome.data.is_log(population):
        return {outcome.key: outcome.diffuse.bias(weights - population.weights)}
    return {outcome.key: outcome.diffuse.bias_for(population, weights)}


def faintness(log: Log, features: FeatureMap, weights: np.ndarray) -> float:
    """The bias, in standard errors, from confounders too faint for the kernel's search to find.

    Missed terms whose χ² on the search's m rows add up to c bias an estimate from n rows by at most
    c √n / 2m standard errors. A row counts toward n and m if its entry in `weights` is not 0.
    """
    n_found = len(features.scales) if isinstance(features, LearnedFeatures) else 0
    chi2 = CHI2_A_COLUMN * min(len(log.encoder.labels), MOST_COLUMNS) + CHI2_A_FEATURE * n_found
    counted_in_sample = int(np.count_nonzero(weights[log.sample]))
    n = log.n_rows * counted_in_sample / len(log.sample)
    m = min(counted_in_sample, searched_rows(log.n_rows))
    return float(chi2 * n**0.5 / (2 * m))


def _move_from_plain_average(
    outcome: OutcomeRegression, question: Question, weighting: Weighting, *, value: float
) -> float:
    """The estimate less the mean outcome of the rows whose action matches the target's."""
    matching = weighting.share * (question.rows * outcome.seen)
    total = float(matching.sum())
    return value - float(matching @ outcome.y) / total if total else 0.0


def _change(
    outcome: OutcomeRegression, question: Question, weighting: Weighting, move: float
) -> float:
    """The root mean square of m(x, target) − m(x, logged action), with the sign of `move`.

    Gains and losses cancel in the `move` from the plain average, but the model's errors need not.
    Another population has no logged actions, so there it is the move itself.
    """
    rows = question.rows * outcome.seen
    if not outcome.data.is_log(question.population) or not (total := float(rows.sum())):
        return move
    under_target = outcome.centre + outcome.scale * weighting.under.direct.joined()
    change = under_target - (outcome.y - outcome.residuals)
    return float(np.copysign(np.sqrt(float(rows @ change**2) / total), move))


def _move_from_boosting(outcome: OutcomeRegression, weighting: Weighting, *, value: float) -> float:
    """The estimate less the kernel's own, where boosting was added because it missed a pattern."""
    if not outcome.predictor.regressor or outcome.data.settings.outcome_model != "auto":
        return 0.0
    residuals = outcome.y - outcome.centre - outcome.scale * outcome.kernel_predictions
    prediction = outcome.centre + outcome.scale * weighting.under.kernel_mean
    by_kernel = prediction + np.mean(weighting.weights * residuals)
    low, high = outcome.bounds
    return value - float(np.clip(by_kernel, low, high))


def _guessed(
    outcome: OutcomeRegression, weighting: Weighting, diagnostics: Diagnostics
) -> np.ndarray:
    """(K,): for each discrete action, the bias from the model's error where the log has almost no
    example of it. Doses and items get none."""
    if not isinstance(outcome.data.space, Discrete):
        return np.zeros(0)
    by_chance = STRAY_ROWS / max(diagnostics.effective_sample_size, 1)
    guessed_share = max(diagnostics.unsupported_share - by_chance, 0)
    error = GUESS_ERROR * float(np.sqrt(np.mean(outcome.residuals**2)))
    return guessed_share * error * weighting.under.cell_mass
