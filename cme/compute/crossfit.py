"""Cross-fitted ridge regression from sums alone.

A cell is a discrete action. Its coefficients are a part shared by all cells plus a part of its
own, which is the kernel (constant + delta) on the action. Every block of features has its own
penalties.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from math import ceil

import numpy as np

from cme.compute.blocks import one_blas_thread
from cme.compute.ridge import Ridge

SHARED, OWN = 0, 1
FIRST_PENALTIES = (1.0, 3.0)  # shared and own, in rows; cells start out more alike than not
CONSTANT_PENALTIES = (1e-3, 1.0)  # the grand mean is free, and a cell's is drawn in by a row
SEARCH_FACTOR = 5.0  # held-out error is flat in a penalty, so strides are long
SEARCH_STEPS = 4  # strides in one direction, at most
SEARCH_TOLERANCE = 3e-4  # a smaller share of the error is noise
SEARCH_SYSTEMS = 40  # folds × cells that a trial may solve; past it, fewer folds judge it
SEARCH_ROWS = 2_000  # held out; with more, a trial is judged by fewer folds too
BACKFITS = 3  # rounds between the shared and the own parts; a fourth changes little


def without_each_fold(sums: np.ndarray, axis: int = 0) -> np.ndarray:
    """From sums by fold: for each fold, the total of the others."""
    return sums.sum(axis=axis, keepdims=True) - sums


@dataclass(frozen=True)
class CrossFit:
    """Ridge regressions for F folds and C cells on r features, each fitted to the other folds.

    `gram` is ΦᵀΦ by fold and cell, (F, C, r, r). `blocks` (r,) numbers each feature's block; block
    0 is the constant. Penalties are a (2, blocks) array: the shared part's, and each cell's own.
    """

    gram: np.ndarray
    blocks: np.ndarray

    def coefficients(self, cross: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        """For each fold, the fit to the other folds, (F, C, r, m). `cross` is ΦᵀY in that shape."""
        with one_blas_thread():
            return np.stack([fold.fit(penalties) for fold in self._folds(cross, len(cross))])

    def means(self, cross: np.ndarray) -> np.ndarray:
        """Coefficients that give each cell its mean over all folds: the fit for no context."""
        beta = np.zeros_like(cross)
        sizes = self.gram[:, :, :1, :1].sum(axis=0)
        beta[:, :, :1] = cross[:, :, :1].sum(axis=0) / np.where(sizes > 0, sizes, 1)
        return beta

    def tune(self, cross: np.ndarray, square: float, n_rows: int = 1) -> np.ndarray:
        """The (2, blocks) penalties of least held-out squared error, by a coordinate search.

        `cross` is ΦᵀY by fold and cell, (F, C, r, m), and `square` is ΣY². Where the number of
        rows `n_rows` is given and large, fewer folds judge each trial.
        """
        n_folds, n_cells = cross.shape[:2]
        enough = min(SEARCH_SYSTEMS // n_cells, ceil(n_folds * SEARCH_ROWS / n_rows))
        folds = list(self._folds(cross, min(n_folds, max(1, enough))))

        def error(penalties: np.ndarray) -> float:
            """The held-out squared error, as a share of ΣY²."""
            gain = sum(fold.gain(penalties) for fold in folds) * n_folds / len(folds)
            return 1 - gain / (square or 1.0)

        best = np.outer(FIRST_PENALTIES, np.ones(self.blocks.max() + 1))
        best[:, 0] = CONSTANT_PENALTIES
        parts = (OWN, SHARED) if n_cells > 1 else (SHARED,)
        with one_blas_thread():
            least = error(best)
            searched = np.unique(self.blocks)[:0:-1]  # last first, and never the constant
            for block, part in product(searched, parts):
                for factor in (SEARCH_FACTOR, 1 / SEARCH_FACTOR):
                    before = least
                    for _ in range(SEARCH_STEPS):
                        trial = best.copy()
                        trial[part, block] *= factor
                        for fold in folds:
                            fold.keep_only(best)
                        trial_error = error(trial)
                        if trial_error > least - SEARCH_TOLERANCE * abs(least):
                            break
                        best = trial
                        least = trial_error
                    if least < before:  # a larger penalty helped, so a smaller one will not
                        break
        return best

    def _folds(self, cross: np.ndarray, count: int) -> Iterator[_Fold]:
        """The first `count` folds, each with the sums of the others."""
        all_gram = self.gram.sum(axis=0)
        all_cross = cross.sum(axis=0)
        for gram, held_cross in zip(self.gram[:count], cross[:count], strict=True):
            yield _Fold(
                self.blocks,
                gram=all_gram - gram,
                cross=all_cross - held_cross,
                held_gram=gram,
                held_cross=held_cross,
            )


@dataclass(frozen=True)
class _Fold:
    """The fit to all folds but one, from their `gram` (C, r, r) and `cross` (C, r, m).

    The `held_` sums are those of the fold that is left out. Factors are cached, since a trial of
    the search changes the penalties of one part alone.
    """

    blocks: np.ndarray
    gram: np.ndarray
    cross: np.ndarray
    held_gram: np.ndarray
    held_cross: np.ndarray
    factors: dict[tuple[int, bytes], Ridge] = field(default_factory=dict)

    @cached_property
    def _pooled(self) -> np.ndarray:
        """The Gram matrix of all the cells together, (r, r)."""
        return self.gram.sum(axis=0)

    def _ridge(self, part: int, penalties: np.ndarray) -> Ridge:
        """The factored system of the `SHARED` part, or those of each cell's `OWN`."""
        key = (part, penalties[part].tobytes())
        if key not in self.factors:
            gram = self.gram if part == OWN else self._pooled
            self.factors[key] = Ridge.factor(gram, penalties[part][self.blocks])
        return self.factors[key]

    def keep_only(self, penalties: np.ndarray) -> None:
        """Drops the cached factors of any other penalties."""
        wanted = {(part, penalties[part].tobytes()) for part in (SHARED, OWN)}
        for key in self.factors.keys() - wanted:
            del self.factors[key]

    def fit(self, penalties: np.ndarray) -> np.ndarray:
        """Each cell's coefficients, shared + own, (C, r, m), by backfitting the two parts.

        With Gᶜ and bᶜ a cell's `gram` and `cross`, and Λ₀ and Λ₁ the two penalties, it alternates

            shared = (Σᶜ Gᶜ + Λ₀)⁻¹ Σᶜ (bᶜ − Gᶜ ownᶜ)
            shared + ownᶜ = (Gᶜ + Λ₁)⁻¹ (bᶜ + Λ₁ shared)
        """
        gram = self.gram
        cross = self.cross
        pooled = self._ridge(SHARED, penalties)
        if len(gram) == 1:
            return pooled.solve(cross)
        by_cell = self._ridge(OWN, penalties)
        penalty = penalties[:, self.blocks]
        # The own parts start at each cell's mean, so that the shared part does not absorb those.
        means = cross[:, :1] / (gram[:, :1, :1] + 1)
        residual_cross = np.sum(cross - gram[:, :, :1] * means, axis=0)  # Φᵀ(y − Φ own)
        # Each part's own equation gives its product with the Gram matrix, so none is formed.
        for _ in range(BACKFITS):
            shared = pooled.solve(residual_cross)
            fitted = by_cell.solve(cross + penalty[OWN, :, None] * shared)
            residual_cross += penalty[OWN, :, None] * np.sum(fitted - shared, axis=0)
            residual_cross -= penalty[SHARED, :, None] * shared
        return fitted

    def gain(self, penalties: np.ndarray) -> float:
        """The fall in the held-out fold's squared error, against predicting zero.

        It is Σᶜ βᶜᵀ(2bᶜ − Gᶜβᶜ), where Gᶜ and bᶜ are the held-out sums.
        """
        fitted = self.fit(penalties)
        return float(np.sum(fitted * (2 * self.held_cross - self.held_gram @ fitted)))
