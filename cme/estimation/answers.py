"""Steps 6 to 8 of the method for any log: which rows and which propensities answer a question."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from cme.actions import Discrete
from cme.compute.blocks import by_row, one_blas_thread
from cme.data.given import Sources
from cme.estimation.counterfactual import DISAGREEMENT, Counterfactual, counterfactuals
from cme.estimation.over_time import with_circumstances
from cme.estimation.sources import combined_with_experiment, with_source_table
from cme.inference.scores import Scores
from cme.nuisance.circumstances import has_circumstances
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.results.display import shown

NEGLIGIBLE_GAP = 0.5  # of an answer's own standard error: a smaller gap changes no decision
FIRM_PENALTY = 1_000.0  # in rows: under this λ, balancing leaves the starting weights as they are


@one_blas_thread()
def answer(nuisances: Nuisances, questions: Sequence[Question]) -> list[Counterfactual]:
    """The mean outcome, with its scores and checks, for each of some questions on one population.

    Where a log allows two estimates of one value, both are made, and are tested against each other.
    """
    log = nuisances.log
    if has_circumstances(log):  # it has periods, or actions that were not open to every row
        answers = counterfactuals(nuisances, with_circumstances(nuisances, questions))
    elif log.sources is not None and 0 < log.sources.randomized.mean() < 1:
        answers = _from_experiment_and_log(nuisances, questions, log.sources)
    elif log.propensity is not None:
        answers = _from_given_propensities(nuisances, questions)
    else:
        estimated = [question.with_estimated_propensities(nuisances) for question in questions]
        answers = counterfactuals(nuisances, estimated)
    if log.sources:
        answers = [with_source_table(each, log.sources) for each in answers]
    return [replace(each, question=asked) for each, asked in zip(answers, questions, strict=True)]


def _from_experiment_and_log(
    nuisances: Nuisances, questions: Sequence[Question], sources: Sources
) -> list[Counterfactual]:
    """Answers each question from the randomised rows and from the others, and combines the two."""
    is_randomized = by_row(partial(np.take, sources.randomized), sources.codes)
    both_ways = []
    for question in questions:
        both_ways += [question.using(is_randomized), question.using(~is_randomized)]
    answers = counterfactuals(nuisances, both_ways)
    return [
        combined_with_experiment(experiment=experiment, observational=observational)
        for experiment, observational in zip(answers[::2], answers[1::2], strict=True)
    ]


def _from_given_propensities(
    nuisances: Nuisances, questions: Sequence[Question]
) -> list[Counterfactual]:
    """Answers each question with the user's propensities, and checks it against estimated ones."""
    both_ways = []
    for question in questions:
        both_ways += [question, question.with_estimated_propensities(nuisances)]
    answers = counterfactuals(nuisances, both_ways)
    return [
        _cross_checked(given=given, estimated=estimated)
        for given, estimated in zip(answers[::2], answers[1::2], strict=True)
    ]


def disagrees(gap: float, *, error: float, given: Scores) -> bool:
    """Whether the `gap` from the answer with `given` propensities to that with estimated ones is
    beyond its standard `error`, and large enough to matter."""
    return abs(gap) > max(DISAGREEMENT * error, NEGLIGIBLE_GAP * given.sampling_error)


def _cross_checked(*, given: Counterfactual, estimated: Counterfactual) -> Counterfactual:
    """The answer from `given` propensities, with a warning if `estimated` ones disagree."""
    gap, error = estimated.gap_from(given)
    if not disagrees(gap, error=error, given=given.scores):
        return replace(given, estimated_weights=estimated.weights)
    # Balancing trims the heaviest weights, whose rows are the ones that show a hidden cause. Only
    # for discrete actions do the propensities reach the target without it.
    if isinstance(given.nuisances.space, Discrete) and given.question.on_log is not None:
        [given] = counterfactuals(given.nuisances, [replace(given.question, penalty=FIRM_PENALTY)])
    return given.warned(
        "propensities_disagree",
        f"Without the propensities the estimate would be {shown(estimated.value)}, not "
        f"{shown(given.value)}. Either the logger saw something that the context lacks, and "
        "they correct for it, or the propensities are wrong: check them.",
    )
