"""The share of a policy's decisions whose outcome the log almost never records."""

from __future__ import annotations

import numpy as np

from cme.actions.targets import Choices, thin
from cme.checks.overlap import Gap, thin_region
from cme.compute.design import bound
from cme.inference.scores import effective_size
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.nuisance.weights import Weighting


def unrecorded(nuisances: Nuisances, question: Question, weighting: Weighting) -> list[Gap]:
    """The overlap check, with being recorded as the action, and the action as a context column."""
    if nuisances.outcome.seen.all():
        return []
    support, population, log = nuisances.recording, question.population, nuisances.log
    rows, frame = population.sample[: support.size], population.sample_frame.iloc[: support.size]
    target, draws = bound(question.target[rows], frame), np.random.default_rng(support.seed)
    drawn = thin(target.probabilities, 1, draws.random(len(rows))).argmax(axis=1)
    x = np.column_stack([log.encoder(frame), target.actions[np.arange(len(rows)), drawn]])
    halves = nuisances.data.folds.codes[rows] % 2 if nuisances.data.is_log(population) else 0 * rows
    share, limit, column = thin_region(
        support,
        x,
        support.rankers(x, halves),
        Choices(np.ones(1, dtype=int), np.zeros(len(x), dtype=int)),
        population.weights[rows],
        weighting.share * (question.rows > 0) * nuisances.outcome.seen,
        log.sample[: support.size],
        effective_size(weighting.weights),
    )
    cause = "" if column is None else f" Whether it is recorded depends most on {column!r}."
    advice = "Record the outcome there, or leave those rows out of the question."
    what = "fall where the outcome is almost never recorded"
    return [Gap(share, limit, what, cause=cause, advice=advice, code="outcome_not_recorded")]
