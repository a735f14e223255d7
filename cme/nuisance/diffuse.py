"""A pattern in the residuals that is spread over more columns than any term can hold.

Customer segments, a deep tree of rules or a neural network are only partly fitted by terms on a few
columns, and no one further term is beyond chance. But rows that are alike still share a little of
their residuals r. So each row gets

    fᵢ = Σ over the rows j of other folds of k(xᵢ, xⱼ) rⱼ

The kernel k is the sum of two. One is quadratic in the fit's own parts and columns, and sees broad
shapes. The other counts the random boxes that hold both rows, and sees edges.

This f predicts too little to mend the model. But weights that fail to give it the population's mean
also fail to balance the whole pattern, so that gap measures the bias.
"""

from __future__ import annotations

import numpy as np

from cme.compute.blocks import groups_of
from cme.features.learned import LearnedFeatures
from cme.features.terms import LevelTable, Line, Term, Values

LEADING = 30  # the strongest parts of the fit, and as many columns
RELEVANCE_SHARE = 0.1  # so that a column counts though no term reads it
PREFERENCE = 0.15  # the power of its importance by which each is scaled; a weak one may hide more
BOXES = 64  # random partitions of the rows
BOX_ROWS = 6  # on average, if the cuts were independent
CUT_SPREAD = 0.7  # of the cuts' places, in a column's standard deviations
FOLDS = 16  # which keep groups whole
LARGEST_RESIDUAL = 4.0  # in standard deviations
UNSEEN = 0.6
"""Times √(1 + the curved terms): the whole bias over the part that f shows, as seen in simulated
worlds. The more the fit needed, the less of what is left any one kernel sees."""


def diffuse_pattern(
    features: LearnedFeatures,
    coefficients: np.ndarray,
    *,
    x: np.ndarray,
    residuals: np.ndarray,
    clusters: np.ndarray,
) -> np.ndarray:
    """f, (n,) and of mean 0, scaled so that its imbalance stands for the whole bias.

    Args:
        features: Those of the fit, which gives them the (r,) `coefficients`.
        x: (n, d) encoded contexts.
        residuals: (n,), held out, and 0 for a row that has none.
        clusters: (n,) whole numbers, equal for rows that are not independent.
    """
    values = Values(np.asfortranarray(x, np.float32))
    parts = features.parts(coefficients, values)
    # A level's features are means of its own rows, so they would tie those together by themselves.
    parts = {term: part for term, part in parts.items() if not _is_of_levels(term)}
    importances = _importances(parts, relevance=features.geometry.relevance[: x.shape[1]])
    importances *= np.ptp(values.z, axis=0) > 0
    if not residuals.any() or not importances.any():
        return np.zeros(len(x))
    spread = float(np.sqrt(np.mean(residuals[residuals != 0] ** 2)))
    r = np.clip(residuals / spread, -LARGEST_RESIDUAL, LARGEST_RESIDUAL).astype(np.float32)
    folds = (clusters % FOLDS).astype(np.intp)

    # The leading columns and parts. Both have importances that sum to 1.
    leading = np.argsort(-importances, kind="stable")[: min(LEADING, np.count_nonzero(importances))]
    columns = _standardised(values.z.T[leading])
    importances = importances[leading] / importances[leading].sum()
    curved = [part for term, part in parts.items() if not _is_line(term) and np.ptp(part) > 0]
    curved = sorted(curved, key=np.var, reverse=True)[:LEADING]
    variances = np.array([part.var() for part in curved])
    u = _whitened(
        np.vstack([columns, *(_standardised(part) for part in curved)]),
        importances=np.append(importances, variances / variances.sum()),
    )

    broad = _by_quadratic(u, r, folds)
    sharp = _by_boxes(columns, r, folds, chances=importances**0.5)
    f = _standardised(_standardised(broad) + _standardised(sharp))
    return UNSEEN * (1 + len(curved)) ** 0.5 * spread * f.astype(float)


def _importances(parts: dict[Term, np.ndarray], *, relevance: np.ndarray) -> np.ndarray:
    """Each column's share in the variance of the `parts`, and a little for its `relevance`."""
    variances = np.zeros(len(relevance))
    for term, part in parts.items():
        variances[list(term.columns)] += part.var() / len(term.columns)
    return variances / (variances.sum() or 1.0) + RELEVANCE_SHARE * relevance / relevance.sum()


def _is_of_levels(term: Term) -> bool:
    return any(isinstance(factor, LevelTable) for factor in term.factors)


def _is_line(term: Term) -> bool:
    return len(term.factors) == 1 and isinstance(term.factors[0], Line)


def _standardised(values: np.ndarray) -> np.ndarray:
    """With a mean of 0 and a variance of 1 along the last axis, unless they are constant."""
    centred = values - values.mean(axis=-1, keepdims=True)
    return centred / np.maximum(centred.std(axis=-1, keepdims=True), 1e-20)


def _whitened(variables: np.ndarray, *, importances: np.ndarray) -> np.ndarray:
    """(k, n) standardised variables with their tails drawn in, and partly decorrelated, since parts
    and columns overlap: (C + I)^(−1/2) u, for the covariance C of the scaled variables u."""
    scales = importances**PREFERENCE
    u = _standardised(np.tanh(variables)) * (scales / scales.mean()).astype(np.float32)[:, None]
    variances, axes = np.linalg.eigh((u @ u.T).astype(float) / u.shape[1])
    return (axes / np.sqrt(variances + 1)).T.astype(u.dtype) @ u


def _by_quadratic(u: np.ndarray, r: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Σⱼ (uᵢᵀuⱼ)² rⱼ over the other folds, as the quadratic form of Σ r u uᵀ."""
    weighted = u * r
    total = weighted @ u.T
    f = np.empty_like(r)
    for _, rows in groups_of(folds):
        own = u[:, rows]
        f[rows] = np.sum(((total - weighted[:, rows] @ own.T) @ own) * own, axis=0)
    return f


def _by_boxes(
    columns: np.ndarray, r: np.ndarray, folds: np.ndarray, *, chances: np.ndarray
) -> np.ndarray:
    """Over random partitions: the other folds' residuals in a row's box, over the root of its size.

    A partition cuts a few of the (k, n) `columns`, which it draws in proportion to their `chances`.
    """
    rng = np.random.default_rng(0)
    n_cuts = max(int(np.log2(len(r) / BOX_ROWS)), 1)
    drawn = rng.choice(len(columns), (BOXES, n_cuts), p=chances / chances.sum())
    places = CUT_SPREAD * columns[drawn, rng.integers(len(r), size=drawn.shape)]
    powers = 2 ** np.arange(n_cuts, dtype=np.float32)
    weights = r.astype(float)
    f = np.zeros(len(r))
    for cut, at in zip(drawn, places, strict=True):
        boxes = (powers @ (columns[cut] > at[:, None])).astype(np.intp)
        in_fold = boxes * FOLDS + folds
        others = np.bincount(boxes, weights)[boxes] - np.bincount(in_fold, weights)[in_fold]
        f += others / np.sqrt(np.bincount(boxes))[boxes]
    return f
