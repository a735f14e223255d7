"""A fit of its own for each context that recurs, such as a search query.

Its features seldom tell which slates suit one query, but that query's other rows do.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.linalg.blocks import groups_of

FEWEST_ROWS = 4  # with fewer, a context's own fit says nothing of its slates
PENALTIES = np.array([0.003, 0.03, 0.3, 3.0])  # in rows: from an exact outcome to a click
MAX_NUMBERS = 4_000_000  # coefficients in all; past it, the rarer contexts go without
SAME = 1e-4  # encoded contexts that differ by less are one, as float32 sees them
TIER = 4  # contexts whose numbers of rows are within this factor share one level of trust


def _keys(x: np.ndarray) -> np.ndarray:
    """One number a row, the same for equal rows wherever they stand in memory."""
    return np.sum(x * np.random.default_rng(0).standard_normal(x.shape[1]), axis=1)


def _ridges(design: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Coefficients for each of `PENALTIES` and each row of `weights`."""
    basis, reduced = np.linalg.qr(design.T)  # as few unknowns as rows
    weighted = reduced * weights[:, None]
    systems = weighted @ reduced.T + PENALTIES[:, None, None, None] * np.eye(len(reduced))
    return np.linalg.solve(systems, (weighted @ y)[..., None])[..., 0] @ basis.T


@dataclass(frozen=True)
class RecurringContexts:
    """A ridge regression on the action's vector for each of `contexts`, sorted by their keys.

    `coefficients` is (contexts, folds, 1 + p), each fold's from the other folds. `trust` is
    (contexts, folds): how far another model's prediction moves toward this one's.
    """

    contexts: np.ndarray
    coefficients: np.ndarray
    trust: np.ndarray
    tiers: np.ndarray

    @classmethod
    def fit(
        cls, x: np.ndarray, v: np.ndarray, y: np.ndarray, weights: np.ndarray, fold: np.ndarray
    ) -> RecurringContexts | None:
        """None if no context recurs across folds. It is trusted nowhere until `against`."""
        _, codes, counts = np.unique(_keys(x), return_inverse=True, return_counts=True)
        folds, width = np.arange(fold.max() + 1)[:, None], v.shape[1]
        common = np.argsort(-counts, kind="stable")[: MAX_NUMBERS // len(folds) // (1 + width)]
        kept = np.flatnonzero(np.isin(codes, common[counts[common] >= FEWEST_ROWS]))
        contexts, fits, sizes, errors = [], [], [], np.zeros(len(PENALTIES))
        for _, own in groups_of(codes[kept]) if len(kept) else ():
            if not np.ptp(fold[rows := kept[own]]):
                continue
            centre, others = v[rows].mean(axis=0), fold[rows] != folds
            design = np.column_stack([np.ones(len(rows)), (v[rows] - centre) / width**0.5])
            beta = _ridges(design, y[rows], others * weights[rows])
            errors += (y[rows] - np.vecdot(beta[:, fold[rows]], design)) ** 2 @ weights[rows]
            beta[..., 1:] /= width**0.5
            beta[..., 0] -= beta[..., 1:] @ centre
            contexts.append(x[rows[0]])
            fits.append(beta)
            sizes.append(others.sum(axis=1))
        if not fits:
            return None
        tiers = (np.log2(sizes) // np.log2(TIER)).astype(int)
        best = np.array([beta[errors.argmin()] for beta in fits])
        return cls(np.array(contexts), best, np.zeros(tiers.shape), tiers)

    def against(
        self,
        other: np.ndarray,
        x: np.ndarray,
        v: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        fold: np.ndarray,
    ) -> RecurringContexts:
        """With the trust that best mends the `other` model's held-out predictions."""
        rows, found = self._find(x)
        step = self._predict(found, v[rows], fold[rows]) - other[rows]
        tiers, count = self.tiers[found, fold[rows]], self.tiers.max() + 1
        gain, size = (
            np.bincount(tiers, weights[rows] * step * part, count)
            for part in ((y - other)[rows], step)
        )
        return replace(self, trust=np.clip(gain / np.where(size > 0, size, 1), 0, 1)[self.tiers])

    def mend(
        self, other: np.ndarray, x: np.ndarray, v: np.ndarray, fold: np.ndarray | None
    ) -> np.ndarray:
        """`other`, moved where the context is known: by the fit without `fold`, or else by all."""
        if fold is None:
            each = (np.full(len(x), number) for number in range(self.trust.shape[1]))
            return np.mean([self.mend(other, x, v, own) for own in each], axis=0)
        (rows, found), mended = self._find(x), other.copy()
        step = self._predict(found, v[rows], fold[rows]) - other[rows]
        mended[rows] += self.trust[found, fold[rows]] * step
        return mended

    def _find(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows whose context is known, and which it is."""
        keys = _keys(self.contexts)
        nearest = np.searchsorted((keys[1:] + keys[:-1]) / 2, _keys(x))
        rows = np.flatnonzero(np.all(np.abs(x - self.contexts[nearest]) < SAME, axis=1))
        return rows, nearest[rows]

    def _predict(self, found: np.ndarray, v: np.ndarray, fold: np.ndarray) -> np.ndarray:
        beta = self.coefficients[found, fold]
        return beta[:, 0] + np.vecdot(beta[:, 1:], v)
