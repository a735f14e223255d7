"""A fit of its own for each context that recurs, such as a search query.

Its features seldom tell which slates suit one query, but that query's other rows do.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.compute.blocks import groups_of

FEWEST_ROWS = 4  # with fewer, a context's own fit says nothing of its slates
PENALTIES = np.array([0.001, 0.01, 0.1, 1.0, 3.0])  # in rows: from an exact outcome to a click
SHARED_PENALTY = 100.0  # in rows: the slope that all contexts start from must carry little noise
FLAT = 1e-4  # in standard units: along a direction that varies less, a context's slates are alike
MAX_NUMBERS = 4_000_000  # coefficients in all; past it, the rarer contexts go without
SAME = 1e-4  # encoded contexts that differ by less are one, as float32 sees them
TIER = 4  # contexts whose numbers of rows are within this factor share one level of trust


def _keys(x: np.ndarray) -> np.ndarray:
    """One number a row, the same for equal rows wherever they stand in memory."""
    return np.sum(x * np.random.default_rng(0).standard_normal(x.shape[1]), axis=1)


def _bounds(y: np.ndarray) -> tuple[float, float]:
    """An extreme that several rows share is taken to be a bound. A policy may pass any other."""
    low, high = (np.count_nonzero(y == end) > 1 for end in (y.min(), y.max()))
    return float(y.min()) if low else -np.inf, float(y.max()) if high else np.inf


def _shared(v: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The ridge slope for each row of `weights`, where `v` is centred within its contexts."""
    penalty = SHARED_PENALTY * np.eye(v.shape[1])
    return np.array([np.linalg.solve((v.T * w) @ v + penalty, (w * y) @ v) for w in weights])


def _ridges(v: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """One context's intercept and slopes, for each of `PENALTIES` and row of `weights` and `y`.

    Its few candidates look alike, yet each has a value of its own. So the penalty along a direction
    grows with the slates' standard deviation there, which is half way to whitening.
    """
    _, values, axes = np.linalg.svd(v, full_matrices=False)
    stds = values / len(v) ** 0.5
    basis = axes[stds > FLAT].T / np.sqrt(stds[stds > FLAT] * v.shape[1])
    design = np.vstack([np.ones(len(v)), (v @ basis).T])
    weighted = design * weights[:, None]
    systems = weighted @ design.T + PENALTIES[:, None, None, None] * np.eye(len(design))
    beta = np.linalg.solve(systems, weighted @ y[..., None])[..., 0]
    return np.concatenate([beta[..., :1], beta[..., 1:] @ basis.T], axis=-1)


@dataclass(frozen=True)
class RecurringContexts:
    """A ridge regression on the action's vector for each of `contexts`, sorted by their keys. All
    shrink toward one shared slope.

    `coefficients` is (contexts, folds, 1 + p), each fold's from the other folds. `trust` is
    (contexts, folds): how far another model's prediction moves toward this one's, which stays
    within `bounds`.
    """

    contexts: np.ndarray
    coefficients: np.ndarray
    trust: np.ndarray
    tiers: np.ndarray
    bounds: tuple[float, float]

    @classmethod
    def fit(
        cls, x: np.ndarray, v: np.ndarray, y: np.ndarray, weights: np.ndarray, fold: np.ndarray
    ) -> RecurringContexts | None:
        """The fits for contexts x (n, d), vectors v (n, p) and outcomes y; None if no context
        recurs.

        Its trust is 0 until `with_trust` sets it.
        """
        _, codes, counts = np.unique(_keys(x), return_inverse=True, return_counts=True)
        folds = np.arange(fold.max() + 1)[:, None]
        width = v.shape[1]
        common = np.argsort(-counts, kind="stable")[: MAX_NUMBERS // len(folds) // (1 + width)]
        kept = np.flatnonzero(np.isin(codes, common[counts[common] >= FEWEST_ROWS]))
        members = [kept[vectors] for _, vectors in groups_of(codes[kept])] if len(kept) else []
        if not (members := [rows for rows in members if np.ptp(fold[rows])]):
            return None
        centres = np.array([v[rows].mean(axis=0) for rows in members])
        centred = np.zeros(v.shape)
        for rows, centre in zip(members, centres, strict=True):
            centred[rows] = v[rows] - centre
        training = (fold != folds) * weights
        bounds = _bounds(y)
        shared = _shared(centred, y, training)
        fits, errors = [], np.zeros(len(PENALTIES))
        for rows in members:
            vectors = centred[rows]
            beta = _ridges(vectors, y[rows] - shared @ vectors.T, training[:, rows])
            beta[..., 1:] += shared
            fits.append(beta)
            predicted = beta[:, fold[rows], 0] + np.vecdot(beta[:, fold[rows], 1:], vectors)
            errors += (y[rows] - np.clip(predicted, *bounds)) ** 2 @ weights[rows]
        best = np.array([beta[errors.argmin()] for beta in fits])
        best[..., 0] -= np.vecdot(best[..., 1:], centres[:, None])
        sizes = [np.sum(fold[rows] != folds, axis=1) for rows in members]
        tiers = (np.log2(sizes) // np.log2(TIER)).astype(int)
        return cls(
            contexts=x[[rows[0] for rows in members]],
            coefficients=best,
            trust=np.zeros(tiers.shape),
            tiers=tiers,
            bounds=bounds,
        )

    def with_trust(
        self,
        other: np.ndarray,
        x: np.ndarray,
        v: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        fold: np.ndarray,
    ) -> RecurringContexts:
        """These fits, with the trust that best improves the `other` model's held-out predictions.

        In each tier, it is the slope of y − other on this model's prediction − other, within 0 and
        1.
        """
        rows, found = self._find(x)
        step = self._predict(found, v[rows], fold[rows]) - other[rows]
        tiers = self.tiers[found, fold[rows]]
        count = self.tiers.max() + 1
        gain, size = (
            np.bincount(tiers, weights[rows] * step * part, count)
            for part in ((y - other)[rows], step)
        )
        return replace(self, trust=np.clip(gain / np.where(size > 0, size, 1), 0, 1)[self.tiers])

    def blend(
        self, other: np.ndarray, x: np.ndarray, v: np.ndarray, fold: np.ndarray | None
    ) -> np.ndarray:
        """other + trust × (this model's prediction − other), where the context is known.

        The fit without each row's `fold` is used, or else the mean of all.
        """
        if fold is None:
            each = (np.full(len(x), number) for number in range(self.trust.shape[1]))
            return np.mean([self.blend(other, x, v, one) for one in each], axis=0)
        rows, found = self._find(x)
        blended = other.copy()
        step = self._predict(found, v[rows], fold[rows]) - other[rows]
        blended[rows] += self.trust[found, fold[rows]] * step
        return blended

    def _find(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows whose context is known, and which it is."""
        keys = _keys(self.contexts)
        nearest = np.searchsorted((keys[1:] + keys[:-1]) / 2, _keys(x))
        rows = np.flatnonzero(np.all(np.abs(x - self.contexts[nearest]) < SAME, axis=1))
        return rows, nearest[rows]

    def _predict(self, found: np.ndarray, v: np.ndarray, fold: np.ndarray) -> np.ndarray:
        beta = self.coefficients[found, fold]
        return np.clip(beta[:, 0] + np.vecdot(beta[:, 1:], v), *self.bounds)
