"""What a model of items' features leaves out: the items' own effects, and changes it cannot see."""

from __future__ import annotations

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from cme.actions import Slate
from cme.actions.targets import Target, Vectors
from cme.data.units import by_cluster
from cme.features.search.rounds import EXACT
from cme.findings import Finding
from cme.inference.scores import BEYOND_CHANCE
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.question import Question

MOST_ERROR = 0.6  # of the sampling error: with more unaccounted for, under 90% of intervals cover
TARGET_ROWS = 10_000  # enough to tell how a policy's decisions are spread over the items
MOST_NUMBERS = 5_000_000  # rows × columns of a log's slates that are read for one answer


def usable_rows(outcome: OutcomeRegression, *, n_columns: int) -> np.ndarray:
    """The logged rows with an outcome and a weight, or a random part of them in a long log."""
    n_rows = outcome.data.log.n_rows
    rng = np.random.default_rng(outcome.data.settings.seed)
    rows = np.sort(rng.choice(n_rows, min(n_rows, MOST_NUMBERS // n_columns), replace=False))
    return rows[outcome.regression.weights[rows] > 0]


def own_effects(
    outcome: OutcomeRegression, question: Question, weights: np.ndarray
) -> list[Finding]:
    """A finding if the items' own effects add much error that the interval does not allow for.

    A residual is taken to be Σⱼ Zᵢⱼ uⱼ + noise, where Zᵢⱼ is item j's share of row i's slate and uⱼ
    is its own effect. The estimate then errs by Σⱼ gapⱼ uⱼ, where gapⱼ is the item's share of the
    target less its share of the `weights`. That is taken to be the larger of τ ‖gap‖, where τ² is
    the variance of the effects, and of what the residuals show of this target's own items.
    """
    log, space = outcome.data.log, outcome.data.space
    if not isinstance(space, Slate) or not space.shares_items:
        return []
    target, population_weights = question.sampled(TARGET_ROWS)
    if not isinstance(target, Vectors) or target.contents is None or log.contents is None:
        return []
    rows = usable_rows(outcome, n_columns=space.length)
    residuals = outcome.residuals[rows]
    if np.mean(residuals**2) < (EXACT * outcome.scale) ** 2:  # the features miss nothing
        return []
    groups = None if log.groups is None else log.groups[rows]
    shares = _shares(space, log.contents.items[rows])

    mass = np.ravel(target.probabilities * population_weights[:, None])
    gaps = (mass / mass.sum()) @ _shares(space, target.contents.items)
    gaps -= (weights[rows] / (weights[rows].sum() or 1.0)) @ shares
    error = max(
        _deviation(shares, residuals, groups) * float(np.linalg.norm(gaps)),
        _measured_bias(shares, residuals, groups, gaps=gaps),
    )
    if error <= MOST_ERROR * np.linalg.norm(weights * outcome.residuals) / len(weights):
        return []
    problem = (
        "Items differ in ways that their features do not show, and this policy leans on some of "
        f"them, so the estimate may be off by a further {2 * error:.2g}. Add features that tell "
        "the items apart, or spread over more items."
    )
    return [Finding("item_effects", problem)]


def _shares(space: Slate, items: np.ndarray) -> sparse.csr_array:
    """Z, (n S, n_items): each item's share of the discounts in the (n, S, length) slates."""
    n_slates = items.size // space.length
    values = np.tile(space.discounts / space.discounts.sum(), n_slates)
    places = np.repeat(np.arange(n_slates), space.length), items.ravel()
    return sparse.csr_array((values, places), shape=(n_slates, len(space.ids)))


def _summed_by_group(values: sparse.csr_array, groups: np.ndarray | None) -> sparse.csr_array:
    if groups is None:
        return values
    n = len(groups)
    return sparse.csr_array((np.ones(n), (groups, np.arange(n)))) @ values


def _pairs(values: sparse.csr_array) -> float:
    """Σⱼ Σ vᵢⱼ vₖⱼ, over all pairs of different rows i and k."""
    return float(np.sum(values.sum(axis=0) ** 2) - values.power(2).sum())


def _deviation(shares: sparse.csr_array, residuals: np.ndarray, groups: np.ndarray | None) -> float:
    """τ, or 0 if it is within chance. τ² is the slope of rᵢ rₖ on Σⱼ Zᵢⱼ Zₖⱼ, over the pairs of
    rows from different groups."""
    squares = shares.power(2)
    if (n_pairs := _pairs(squares)) <= 0:
        return 0.0
    # Two rows may have several items in common, and their product then counts several times.
    repeats = ((shares.T @ shares).power(2).sum() - np.sum(squares.sum(axis=1) ** 2)) / n_pairs
    sums = _summed_by_group(shares.multiply(residuals[:, None]).tocsr(), groups)
    products = _pairs(sums)
    by_chance = 2 * repeats * _pairs(sums.power(2))
    if not products > BEYOND_CHANCE * max(by_chance, 0) ** 0.5 > 0:
        return 0.0
    return float(np.sqrt(products / (repeats * _pairs(_summed_by_group(squares, groups)))))


def _measured_bias(
    shares: sparse.csr_array, residuals: np.ndarray, groups: np.ndarray | None, *, gaps: np.ndarray
) -> float:
    """|Σⱼ gapⱼ ûⱼ|, where ûⱼ = Σᵢ Zᵢⱼ rᵢ / Σᵢ Zᵢⱼ². If the sum is within chance, only the items
    that stand out count, each at its share gapⱼ² / ‖gap‖² of the test's level.

    A variance is the larger of the sandwich and the pooled one, since a few rows may all be alike.
    """
    sizes = shares.power(2).sum(axis=0)
    factors = gaps / np.where(sizes > 0, sizes, np.inf)
    pooled = np.mean(residuals**2)

    by_row = shares @ factors
    terms = by_cluster(by_row * residuals, groups)
    if terms.sum() ** 2 > BEYOND_CHANCE**2 * max(terms @ terms, pooled * (by_row @ by_row)):
        return float(abs(terms.sum()))

    sums = _summed_by_group(shares.multiply(residuals[:, None]).tocsr(), groups)
    totals = sums.sum(axis=0)
    errors = np.sqrt(np.maximum(sums.power(2).sum(axis=0), pooled * sizes))
    tails = ndtr(-np.abs(totals) / np.where(errors > 0, errors, np.inf))
    stands_out = tails * (gaps @ gaps) < ndtr(-BEYOND_CHANCE) * gaps**2
    return float(abs(factors[stands_out] @ totals[stands_out]))


def unseen_change(first: Target, second: Target) -> list[Finding]:
    """A finding if two targets have the same vectors on most of the rows where their slates differ.
    Their difference there is 0 by assumption."""
    if not (isinstance(first, Vectors) and isinstance(second, Vectors)):
        return []
    if first.contents is None or second.contents is None:
        return []

    def are_alike(of_first: np.ndarray, of_second: np.ndarray) -> np.ndarray:
        return np.isclose(first.average(of_first), second.average(of_second)).all(axis=1)

    # The sine of an item's number stands for it, since no two sets of those have the same mean.
    has_same_items = are_alike(
        np.sin(1.0 + first.contents.items), np.sin(1.0 + second.contents.items)
    )
    differs = ~(
        has_same_items & np.isclose(first.contents.pooled, second.contents.pooled).all(axis=1)
    )
    is_unseen = differs & are_alike(first.actions, second.actions)
    if 2 * is_unseen.sum() <= differs.sum():
        return []
    problem = (
        "The two policies differ mostly in ways that the model does not see: in the order of items "
        "that it pools evenly, or in items with the same features. It takes that to change "
        'nothing. To measure it, set slate_kernel="concatenation", or add features that tell the '
        "items apart."
    )
    return [Finding("unseen_change", problem)]
