"""How much bias may be left in a one-step estimate, measured from its model and its weights."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cme.actions import Continuous, Discrete
from cme.compute.design import bound
from cme.compute.products import FeatureMap
from cme.data.log import Log, searched_rows
from cme.features.learned import LearnedFeatures
from cme.inference.bias import CORRECTION_SHARE, Allowance, BiasSigns
from cme.inference.kink import kink_bias
from cme.nuisance.featured import FeaturedLog
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.question import Question
from cme.nuisance.weights import Weighting
from cme.results.diagnostics import Diagnostics

CHI2_A_COLUMN, MOST_COLUMNS, CHI2_A_FEATURE = 1.9, 24, 0.35  # see `faintness`
LEARNED_SHARE = 0.05  # of the correction; less than usual, since what is missed is also measured
GUESS_ERROR, STRAY_ROWS = 0.8, 4
"""Where the log has almost no example of an action, the model is taken to err by this many of the
residuals' standard deviations. So many rows' worth seem to lie there by chance."""
SLATE_SHARE = 0.05
"""Of the move from the plain average. The log seldom shows the target's own slates, and in
simulated worlds 2% to 6% of the move is missed, however many rows there are."""


def allowance_for(
    outcome: OutcomeRegression,
    question: Question,
    weighting: Weighting,
    checks: Diagnostics,
    *,
    value: float,
) -> Allowance:
    """For the answer `value` to a question."""
    weights, residuals = weighting.weights, outcome.residuals
    correction = float(np.mean(weights * residuals))
    # Rows that all have one outcome say nothing of how large another would be.
    usable = (question.rows > 0) & outcome.seen
    if np.where(usable, outcome.y, -np.inf).max() > np.where(usable, outcome.y, np.inf).min():
        residuals = (residuals - correction) * usable
    signs = _signs(outcome, question, weighting, value=value, correction=correction)
    if isinstance(outcome.data.space, Discrete):
        guessed = checks.unsupported_share - STRAY_ROWS / max(checks.effective_sample_size, 1)
        error = GUESS_ERROR * float(np.sqrt(np.mean(outcome.residuals**2)))
        signs = replace(signs, imbalance=max(guessed, 0) * error * weighting.under.cell_mass)
    return replace(
        Allowance.of(weights, residuals, outcome.data.log.groups),
        faintness=faintness(
            outcome.data.log, outcome.predictor.features, outcome.regression.weights
        ),
        signs=signs,
    )


def faintness(log: Log, features: FeatureMap, weights: np.ndarray) -> float:
    """The bias, in standard errors, that terms too faint for the search can add. The rows count
    where their `weights` are not 0.

    Missed terms whose χ² on the search's m rows add up to c bias an estimate from n rows by at most
    c √n / 2m standard errors. Going by random worlds, c is 1.9 for each of the first 24 columns,
    and 0.35 for each feature that the search found.
    """
    found = len(features.scales) if isinstance(features, LearnedFeatures) else 0
    chi2 = CHI2_A_COLUMN * min(len(log.encoder.labels), MOST_COLUMNS) + CHI2_A_FEATURE * found
    counted = int(np.count_nonzero(weights[log.sample]))
    n, m = log.n_rows * counted / len(log.sample), min(counted, searched_rows(log.n_rows))
    return float(chi2 * n**0.5 / (2 * m))


def _signs(
    outcome: OutcomeRegression,
    question: Question,
    weighting: Weighting,
    *,
    value: float,
    correction: float,
) -> BiasSigns:
    data, weights, under = outcome.data, weighting.weights, weighting.under
    centre, scale, counts = outcome.centre, outcome.scale, question.rows * outcome.seen
    share = LEARNED_SHARE if data.settings.is_learned else CORRECTION_SHARE
    signs = BiasSigns(correction=share * correction, leftover=scale * weighting.leftover)
    if outcome.predictor.regressor and data.settings.outcome_model == "auto":
        left = outcome.y - centre - scale * outcome.kernel_predictions
        by_kernel = centre + scale * under.kernel_mean + np.mean(weights * left)
        signs = replace(signs, boosting=value - float(np.clip(by_kernel, *outcome.bounds)))
    if total := float((matching := weighting.share * counts).sum()):
        move = value - float(matching @ outcome.y) / total
        if data.space.kind == "slate":
            signs = replace(signs, extrapolation=SLATE_SHARE * move)
        elif not question.given:  # the logger's own propensities miss nothing of the move
            signs = replace(signs, adjustment=move)
    if (dose := _fixed_dose(data, question)) is not None:
        change = outcome.y - centre - scale * under.direct.joined()
        kink = kink_bias(data.log.action[:, 0] - dose, change, weights, counts)
        signs = replace(signs, kink=kink)
    return signs


def _fixed_dose(data: FeaturedLog, question: Question) -> float | None:
    """The encoded dose, if the question gives every logged row the same one. Doses that vary
    seldom all fall on a corner."""
    if not isinstance(data.space, Continuous) or not data.is_log(question.population):
        return None
    doses = bound(question.target[data.log.sample], data.log.sample_frame).actions
    return float(doses.flat[0]) if doses.shape[2] == 1 and not np.ptp(doses) else None
