"""Items' own effects, which their features do not show and the estimate therefore leaves out."""

from __future__ import annotations

import numpy as np

from cme.actions import Catalogue
from cme.compute.blocks import by_row
from cme.compute.design import bound
from cme.findings import Finding
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.question import Question

CHANCE = 3.0  # standard errors by which one item's residuals must be alike
MOST_ERROR = 0.6  # of the sampling error: with more unaccounted for, under 90% of intervals cover
TARGET_ROWS = 10_000  # enough to tell how a policy's decisions are spread over the items


def own_effects(
    outcome: OutcomeRegression, question: Question, weights: np.ndarray
) -> list[Finding]:
    """Such effects cancel over many items, or where the weights fall on the policy's own items."""
    if not isinstance(outcome.data.space, Catalogue):
        return []
    population, residuals = question.population, outcome.residuals
    rows, frame = population.sample[:TARGET_ROWS], population.sample_frame.iloc[:TARGET_ROWS]
    target = bound(question.target[rows], frame)
    key = np.sin(1 + np.arange(outcome.data.space.width))
    vectors = outcome.data.log.action, target.actions.reshape(-1, outcome.data.space.width)
    marks = [np.sum(each * key, axis=1) for each in vectors]
    items = np.union1d(*map(np.unique, marks))
    logged, chosen = (by_row(items.searchsorted, each) for each in marks)

    counts = np.bincount(logged)
    pairs = max(int(counts @ (counts - 1)), 1)
    variance = (np.sum(np.bincount(logged, residuals) ** 2) - residuals @ residuals) / pairs
    if variance <= CHANCE * residuals.std() ** 2 * np.sqrt(2 / pairs):
        return []
    mass = np.ravel(target.probabilities * population.weights[rows, None])
    gaps = np.bincount(chosen, mass / mass.sum(), len(items))
    gaps -= np.bincount(logged, weights / len(weights), len(items))
    error = np.sqrt(variance * (gaps @ gaps))
    if error <= MOST_ERROR * np.linalg.norm(weights * residuals) / len(weights):
        return []
    problem = (
        f"Items differ in ways that their features do not show, by about {variance**0.5:.2g}, and "
        f"this policy leans on few items, so the estimate may be off by a further "
        f"{2 * error:.2g}. Add features that tell the items apart, or spread over more items."
    )
    return [Finding("item_effects", problem)]
