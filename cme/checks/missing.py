"""The share of a policy's decisions whose outcome the log almost never records."""

from __future__ import annotations

import numpy as np

from cme.actions.targets import Choices, thin
from cme.checks.overlap import Gap, thin_region
from cme.compute.design import bound
from cme.inference.scores import effective_size
from cme.nuisance.outcome import OutcomeModel
from cme.nuisance.question import Question
from cme.nuisance.weights import Weighting


def unrecorded(model: OutcomeModel, question: Question, weighting: Weighting) -> list[Gap]:
    """The overlap check, with being recorded as the action, and the action as a context column."""
    if model.seen.all():
        return []
    support, population, log = model.recording, question.population, model.log
    rows, frame = population.sample[: support.size], population.sample_frame.iloc[: support.size]
    target, draws = bound(question.target[rows], frame), np.random.default_rng(support.seed)
    drawn = thin(target.probabilities, 1, draws.random(len(rows))).argmax(axis=1)
    x = np.column_stack([log.encoder(frame), target.actions[np.arange(len(rows)), drawn]])
    halves = model.folds.codes[rows] % 2 if model.is_log(population) else 0 * rows
    share, limit, column = thin_region(
        support,
        x,
        support.rankers(x, halves),
        Choices(np.ones(1, dtype=int), np.zeros(len(x), dtype=int)),
        population.weights[rows],
        weighting.share * (question.rows > 0) * model.seen,
        log.sample[: support.size],
        effective_size(weighting.weights),
    )
    cause = "" if column is None else f" Whether it is recorded depends most on {column!r}."
    advice = "Record the outcome there, or leave those rows out of the question."
    return [Gap(share, limit, "fall where the outcome is almost never recorded", cause, advice)]
