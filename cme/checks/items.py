"""Items' own effects, which their features do not show and the estimate therefore leaves out."""

from __future__ import annotations

import numpy as np

from cme.actions import Catalogue
from cme.compute.blocks import by_row
from cme.findings import Finding
from cme.inference.scores import BEYOND_CHANCE
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.question import Question

MOST_ERROR = 0.6  # of the sampling error: with more unaccounted for, under 90% of intervals cover
TARGET_ROWS = 10_000  # enough to tell how a policy's decisions are spread over the items


def own_effects(
    outcome: OutcomeRegression, question: Question, weights: np.ndarray
) -> list[Finding]:
    """A finding if the items' own effects add much error that the interval does not allow for.

    With τ² their variance, that error is τ ‖each item's share of the target − of the `weights`‖.
    It is small over many items, or where the weights fall on the policy's own items.
    """
    space = outcome.data.space
    if not isinstance(space, Catalogue):
        return []
    residuals = outcome.residuals
    target, population_weights = question.sampled(TARGET_ROWS)

    # An item is known by its features alone, so one number made from those tells items apart.
    mixing = np.sin(1 + np.arange(space.width))
    logged_keys = np.sum(outcome.data.log.action * mixing, axis=1)
    chosen_keys = np.sum(target.actions.reshape(-1, space.width) * mixing, axis=1)
    keys = np.union1d(np.unique(logged_keys), np.unique(chosen_keys))
    logged = by_row(keys.searchsorted, logged_keys)
    chosen = by_row(keys.searchsorted, chosen_keys)

    # τ² is the mean product of the residuals of two rows that show the same item.
    counts = np.bincount(logged)
    n_pairs = max(int(counts @ (counts - 1)), 1)
    variance = (np.sum(np.bincount(logged, residuals) ** 2) - residuals @ residuals) / n_pairs
    if variance <= BEYOND_CHANCE * residuals.std() ** 2 * np.sqrt(2 / n_pairs):
        return []

    mass = np.ravel(target.probabilities * population_weights[:, None])
    gaps = np.bincount(chosen, mass / mass.sum(), len(keys))
    gaps -= np.bincount(logged, weights / len(weights), len(keys))
    error = np.sqrt(variance * (gaps @ gaps))
    if error <= MOST_ERROR * np.linalg.norm(weights * residuals) / len(weights):
        return []
    problem = (
        f"Items differ in ways that their features do not show, by about {variance**0.5:.2g}, and "
        f"this policy leans on few items, so the estimate may be off by a further "
        f"{2 * error:.2g}. Add features that tell the items apart, or spread over more items."
    )
    return [Finding("item_effects", problem)]
