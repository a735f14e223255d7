"""Cross-fitted ridge regression from sums alone.

A cell is a discrete action. Its coefficients are a part shared by all cells plus a part of its
own, which is the kernel (constant + delta) on the action. Every block of features has its own
penalties.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, log
from typing import NamedTuple

import numpy as np

from cme.compute.blocks import add_up, one_blas_thread
from cme.compute.ridge import Ridge

SHARED, OWN = 0, 1
FIRST_PENALTIES = (1.0, 3.0)  # shared and own, in rows; cells start out more alike than not
CONSTANT_PENALTIES = (1e-3, 1.0)  # the grand mean is free, and a cell's is drawn in by a row
SEARCH_STRIDE = log(5)  # held-out error is flat in a penalty's logarithm, so strides are long
SEARCH_STEPS = 4  # at most
SEARCH_TOLERANCE = 4e-4  # a smaller share of the error is noise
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
        by_feature = penalties[:, self.blocks]
        with one_blas_thread():
            folds = self._folds(cross, len(cross))
            return np.stack([_System.of(f.gram, by_feature).solve(f.cross).total for f in folds])

    def means(self, cross: np.ndarray) -> np.ndarray:
        """Coefficients that give each cell its mean over all folds: the fit for no context."""
        beta = np.zeros_like(cross)
        sizes = self.gram[:, :, :1, :1].sum(axis=0)
        beta[:, :, :1] = cross[:, :, :1].sum(axis=0) / np.where(sizes > 0, sizes, 1)
        return beta

    def tune(self, cross: np.ndarray, square: float, n_rows: int = 1) -> np.ndarray:
        """The (2, blocks) penalties of least held-out squared error.

        All of them stride downhill at once, and a stride is halved when its slope changes sign
        (Rprop). `cross` is ΦᵀY by fold and cell, (F, C, r, m), and `square` is ΣY². Where the
        number of rows `n_rows` is given and large, fewer folds judge each trial.
        """
        n_folds, n_cells = cross.shape[:2]
        enough = min(SEARCH_SYSTEMS // n_cells, ceil(n_folds * SEARCH_ROWS / n_rows))
        folds = list(self._folds(cross, min(n_folds, max(1, enough))))
        unit = n_folds / len(folds)

        penalties = np.outer(FIRST_PENALTIES, np.ones(self.blocks.max() + 1))
        penalties[:, 0] = CONSTANT_PENALTIES
        strides = np.full(penalties.shape, SEARCH_STRIDE)
        strides[:, 0] = 0  # the constant's stay
        last_moves = np.zeros(penalties.shape)
        best, least = penalties, np.inf
        with one_blas_thread():
            for _ in range(1 + SEARCH_STEPS):
                gain, slopes = add_up(fold.gain(penalties, self.blocks) for fold in folds)
                error = square - unit * gain
                if error < least:
                    best, least = penalties, error
                strides[last_moves * slopes < 0] /= 2
                is_worthwhile = unit * strides * np.abs(slopes) > SEARCH_TOLERANCE * abs(error)
                if not is_worthwhile.any():
                    break
                last_moves = strides * np.sign(slopes) * is_worthwhile
                penalties = penalties * np.exp(last_moves)
        return best

    def _folds(self, cross: np.ndarray, count: int) -> Iterator[_Fold]:
        """The first `count` folds, each with the sums of the others."""
        all_gram = self.gram.sum(axis=0)
        all_cross = cross.sum(axis=0)
        for gram, held_cross in zip(self.gram[:count], cross[:count], strict=True):
            yield _Fold(
                all_gram - gram, all_cross - held_cross, held_gram=gram, held_cross=held_cross
            )


@dataclass(frozen=True)
class _Fold:
    """The `gram` (C, r, r) and `cross` (C, r, m) of all folds but one, and those of that one."""

    gram: np.ndarray
    cross: np.ndarray
    held_gram: np.ndarray
    held_cross: np.ndarray

    def gain(self, penalties: np.ndarray, blocks: np.ndarray) -> tuple[float, np.ndarray]:
        """The fall in the held-out squared error, against predicting zero, and its (2, blocks)
        slopes in the logarithm of each penalty λ. With Gᶜ and bᶜ the held-out sums,

            gain = Σᶜ βᶜᵀ(2bᶜ − Gᶜβᶜ),    slope = −2λ αᵀβ, over one part and block

        where α is the solution for the held-out residuals' sums bᶜ − Gᶜβᶜ.
        """
        system = _System.of(self.gram, penalties[:, blocks])
        beta = system.solve(self.cross)
        residual_cross = self.held_cross - self.held_gram @ beta.total
        alpha = system.solve(residual_cross)
        shared = np.sum(alpha.shared * beta.shared, axis=1)
        own = np.sum((alpha.total - alpha.shared) * (beta.total - beta.shared), axis=(0, 2))
        slopes = -2 * penalties * [np.bincount(blocks, each) for each in (shared, own)]
        return float(np.sum(beta.total * (self.held_cross + residual_cross))), slopes


class _Coefficients(NamedTuple):
    """The `shared` part (r, m), and each cell's `total` (C, r, m) of that and its own part."""

    shared: np.ndarray
    total: np.ndarray


@dataclass(frozen=True)
class _System:
    """The factored equations of the shared part (`pooled`) and of each cell's own (`by_cell`), for
    a `gram` (C, r, r) and each feature's two `penalties` (2, r). A single cell has no own part."""

    gram: np.ndarray
    penalties: np.ndarray
    pooled: Ridge
    by_cell: Ridge | None

    @classmethod
    def of(cls, gram: np.ndarray, penalties: np.ndarray) -> _System:
        by_cell = Ridge.factor(gram, penalties[OWN]) if len(gram) > 1 else None
        return cls(gram, penalties, Ridge.factor(gram.sum(axis=0), penalties[SHARED]), by_cell)

    def solve(self, cross: np.ndarray) -> _Coefficients:
        """The coefficients for `cross` (C, r, m), by backfitting the two parts.

        With Gᶜ and bᶜ a cell's `gram` and `cross`, and Λ₀ and Λ₁ the two penalties, it alternates

            shared = (Σᶜ Gᶜ + Λ₀)⁻¹ Σᶜ (bᶜ − Gᶜ ownᶜ)
            shared + ownᶜ = (Gᶜ + Λ₁)⁻¹ (bᶜ + Λ₁ shared)
        """
        if self.by_cell is None:
            total = self.pooled.solve(cross)
            return _Coefficients(shared=total[0], total=total)
        gram = self.gram
        penalty = self.penalties[:, :, None]
        # The own parts start at each cell's mean, so that the shared part does not absorb those.
        means = cross[:, :1] / (gram[:, :1, :1] + 1)
        residual_cross = np.sum(cross - gram[:, :, :1] * means, axis=0)  # Φᵀ(y − Φ own)
        # Each part's own equation gives its product with the Gram matrix, so none is formed.
        for _ in range(BACKFITS):
            shared = self.pooled.solve(residual_cross)
            total = self.by_cell.solve(cross + penalty[OWN] * shared)
            residual_cross += penalty[OWN] * np.sum(total - shared, axis=0)
            residual_cross -= penalty[SHARED] * shared
        return _Coefficients(shared, total)
