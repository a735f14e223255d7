"""Cross-fitted ridge regression from sums alone.

Each cell's coefficients are a part shared by all cells plus a part of its own, which is the
kernel (constant + delta) on a discrete action. Every block of features has its own penalties.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from cme.linalg.backend import Array, Backend, Cholesky, double, namespace
from cme.linalg.blocks import one_blas_thread

SHARED, OWN = 0, 1


def groups_of(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each key that occurs, with its rows."""
    order = np.argsort(keys, kind="stable")
    found, starts = np.unique(keys[order], return_index=True)
    return zip(found.tolist(), np.split(order, starts[1:]), strict=False)


def products(keys: np.ndarray, n_keys: int, left: Array, right: Array | None = None) -> Array:
    """leftᵀ right within each key, (n_keys, r, m), in float64. Without `right`, leftᵀ left."""
    backend = Backend.of(left)
    width = (left if right is None else right).shape[1]
    sums = backend.put(np.zeros((n_keys, left.shape[1], width)))
    for key, rows in groups_of(keys):
        part = backend.take(left, rows)
        sums[key, ...] = double(part.T @ (part if right is None else backend.take(right, rows)))
    return sums


def by_key(keys: np.ndarray, function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(key, *rows of the arrays)` for each key, put back in the rows' order."""
    backend, groups = Backend.of(arrays[0]), list(groups_of(keys))
    parts = [function(key, *(backend.take(a, rows) for a in arrays)) for key, rows in groups]
    return backend.take(
        backend.xp.concat(parts), np.argsort(np.concatenate([g[1] for g in groups]))
    )


@dataclass(frozen=True)
class Ridge:
    """`gram` is ΦᵀΦ by fold and cell, (F, C, r, r). `blocks` numbers each feature's block; block
    0 is the constant. Penalties are a (2, blocks) array: the shared parts', and the cells' own."""

    gram: Array
    blocks: np.ndarray

    def default_penalties(self) -> np.ndarray:
        penalties = np.array([[1.0], [3.0]]) * np.ones(self.blocks.max() + 1)
        penalties[:, 0] = 1e-3, 1.0
        return penalties

    def coefficients(self, cross: Array, penalties: np.ndarray) -> Array:
        """(F, C, r, m): for each fold, the fit to the other folds. `cross` is ΦᵀY likewise."""
        with one_blas_thread():
            folds = [_Fold(self, cross, f).fit(penalties) for f in range(cross.shape[0])]
        return namespace(cross).stack(folds)

    def tune(self, cross: Array, square: float) -> tuple[np.ndarray, float]:
        """The penalties of least held-out error, by a coordinate search, and that error as a share
        of `square`, which is ΣY²."""
        n_folds, n_cells = cross.shape[:2]
        folds = [_Fold(self, cross, f) for f in range(min(n_folds, max(1, 40 // n_cells)))]

        def error(penalties: np.ndarray) -> float:
            gain = sum(fold.gain(penalties) for fold in folds) * n_folds / len(folds)
            return 1 - float(gain) / (square or 1.0)

        parts = (OWN, SHARED) if n_cells > 1 else (SHARED,)
        axes = [(part, block) for block in np.unique(self.blocks)[:0:-1] for part in parts]
        with one_blas_thread():
            best = self.default_penalties()
            least = error(best)
            for axis in axes:
                for step in (5.0, 0.2):
                    before = least
                    for _ in range(4):
                        trial = best.copy()
                        trial[axis] *= step
                        if (found := error(trial)) > least - 3e-4 * abs(least):
                            break
                        best, least = trial, found
                    if least < before:
                        break
        return best, least


class _Fold:
    """The fit to all folds but one. It keeps the last factors, which a search mostly reuses."""

    def __init__(self, ridge: Ridge, cross: Array, fold: int) -> None:
        xp = namespace(cross)
        self.blocks, self.held_gram, self.held_cross = (
            ridge.blocks,
            ridge.gram[fold, ...],
            cross[fold, ...],
        )
        self.gram = xp.sum(ridge.gram, axis=0) - self.held_gram
        self.cross = xp.sum(cross, axis=0) - self.held_cross
        self.systems = {SHARED: xp.sum(self.gram, axis=0, keepdims=True), OWN: self.gram}
        self.factors: dict[int, tuple[bytes, list[Cholesky]]] = {}

    def _solve(self, part: int, penalties: np.ndarray, right: Array) -> Array:
        systems, key = self.systems[part], penalties[part].tobytes()
        if self.factors.get(part, (b"",))[0] != key:
            ridge = penalties[part][self.blocks]
            self.factors[part] = (
                key,
                [Cholesky(systems[c, ...], ridge) for c in range(systems.shape[0])],
            )
        factors = self.factors[part][1]
        return namespace(right).stack([f.solve(right[c, ...]) for c, f in enumerate(factors)])

    def fit(self, penalties: np.ndarray) -> Array:
        xp, gram, cross = namespace(self.cross), self.gram, self.cross
        if gram.shape[0] == 1:
            return self._solve(SHARED, penalties, cross)
        # Backfitting, from each cell's mean, so that the shared part does not absorb the cells.
        means = cross[:, :1, :] / (gram[:, :1, :1] + 1)
        own = xp.concat([means, xp.zeros_like(cross[:, 1:, :])], axis=1)
        for _ in range(3):
            shared = self._solve(
                SHARED, penalties, xp.sum(cross - gram @ own, axis=0, keepdims=True)
            )
            own = self._solve(OWN, penalties, cross - gram @ shared)
        return shared + own

    def gain(self, penalties: np.ndarray) -> Array:
        """The fall in the held-out fold's squared error, against predicting zero."""
        fitted = self.fit(penalties)
        return namespace(fitted).sum(fitted * (2 * self.held_cross - self.held_gram @ fitted))
