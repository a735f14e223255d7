"""The share of a policy's decisions whose outcome the log almost never records."""

from __future__ import annotations

import numpy as np

from cme.actions.targets import Choices, thin
from cme.checks.overlap import Gap, thin_region
from cme.inference.scores import effective_size
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.nuisance.weights import Weighting


def unrecorded(nuisances: Nuisances, question: Question, weighting: Weighting) -> list[Gap]:
    """The overlap check, with being recorded as the action, and the action as a context column."""
    if nuisances.outcome.seen.all():
        return []
    support = nuisances.recording
    log = nuisances.log
    population = question.population
    sample = log.sample[: support.size]

    # The rows asked about, each with one action drawn from the target.
    target, weights = question.sampled(support.size)
    n_rows = len(weights)
    uniforms = np.random.default_rng(support.seed).random(n_rows)
    drawn = thin(target.probabilities, most=1, uniforms=uniforms).argmax(axis=1)
    contexts = log.encoder(population.sample_frame.iloc[: support.size])
    x = np.column_stack([contexts, target.actions[np.arange(n_rows), drawn]])
    if nuisances.data.is_log(population):
        expected = support.rankers(x, nuisances.data.folds.codes[sample] % 2)
    else:
        expected = support.expect(x)

    always_recorded = Choices(cells=np.ones(1, dtype=int), values=np.zeros(n_rows, dtype=int))
    share, limit, column = thin_region(
        support,
        always_recorded,
        x=x,
        expected=expected,
        weights=weights,
        matching=weighting.share * (question.rows > 0) * nuisances.outcome.seen,
        sample=sample,
        effective_rows=effective_size(weighting.weights),
    )
    cause = "" if column is None else f" Whether it is recorded depends most on {column!r}."
    what = "fall where the outcome is almost never recorded"
    return [Gap.of_missing_outcomes(share, limit, what, cause)]
