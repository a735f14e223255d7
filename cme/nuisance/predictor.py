"""The fitted outcome function m(x, a), which predicts single rows or a block of the log."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cme.actions import ActionSpace
from cme.compute.backend import Array, double, like, to_host
from cme.compute.design import PerRow
from cme.compute.products import Block, Split
from cme.features.given import KernelFeatures
from cme.features.learned import LearnedFeatures
from cme.features.link import Link
from cme.nuisance.levels import LevelEffects
from cme.nuisance.regressor import Regressor


class HeldOut(NamedTuple):
    """Each row's held-out prediction, in standard units: the `kernel`'s, and that of its blend with
    the second model. With no second model, `blended` is empty."""

    kernel: PerRow
    blended: PerRow


@dataclass(frozen=True)
class Predictor:
    """The fitted function, in the outcome's standard units:

        m(x, a) = blend₀ · link(φ(x, a)ᵀβₐ + level effects) + blend₁ · regressor(x, a)

    The first part is the kernel's prediction. `coefficients` holds β, (F, C, r, 1): for each of F
    folds the fit to the others, for C discrete actions and r features. It holds no column of the
    log, so it can travel to Dask workers.
    """

    features: LearnedFeatures | KernelFeatures
    space: ActionSpace
    coefficients: np.ndarray
    level_effects: LevelEffects
    link: Link
    regressor: Regressor | None = None
    blend: np.ndarray = field(default_factory=lambda: np.array([1.0, 0.0]))

    def __call__(
        self,
        x: np.ndarray,
        action: np.ndarray,
        fold: np.ndarray | None = None,
        phi: np.ndarray | None = None,
    ) -> np.ndarray:
        """m(x, a), (n,), for encoded contexts x (n, d) with one encoded action each.

        It is the fit without each row's `fold`, or else the mean of all folds' fits. Pass the
        rows' features as `phi`, if they are at hand.
        """
        if phi is None:
            phi = self.features(x, self.space.vectors(action))
        cells = self.space.cells(action)
        by_fold = self.coefficients[..., 0]
        beta = by_fold.mean(axis=0)[cells] if fold is None else by_fold[fold, cells]
        linear = np.vecdot(phi, beta) + self.level_effects(x, cells[:, None], fold)[:, 0]
        by_regressor = self.regressor.predict(x, action, fold) if self.regressor else 0.0
        return self.blend[0] * self.link(linear) + self.blend[1] * by_regressor

    def linked(self, linear: Array, block: Block, cells: np.ndarray, folds: Split) -> Array:
        """link(Φβ + level effects), (b, k), from `linear` = Φβ under k discrete actions. `cells`
        numbers those, as (b, k) or (1, k)."""
        if self.level_effects:
            linear = linear + like(self.level_effects(block.host_x, cells, folds.codes), linear)
        return self.link(linear)

    def held_out(self, block: Block, action: np.ndarray, folds: Split) -> HeldOut:
        """Predicts each row of a block under its `action`, by the fit without its fold."""
        cells = Split(self.space.cells(action), (self.space.n_cells,))
        linear = double(block.predict(self.coefficients, folds * cells))
        kernel = to_host(self.linked(linear, block, cells.codes[:, None], folds)[:, 0])
        if not self.regressor:
            return HeldOut(kernel=PerRow([kernel]), blended=PerRow())
        by_regressor = self.regressor.predict(block.host_x, action, folds.codes)
        blended = self.blend[0] * kernel + self.blend[1] * by_regressor
        return HeldOut(kernel=PerRow([kernel]), blended=PerRow([blended]))

    def across_actions(self, block: Block, folds: Split) -> PerRow:
        """(b, 2): the range and the mean of each row's held-out kernel predictions, over all the
        discrete actions."""
        linear = block.apply(self.coefficients[..., 0].swapaxes(1, 2), folds)
        table = self.linked(linear, block, np.arange(self.space.n_cells)[None], folds)
        return PerRow([np.column_stack([np.ptp(table, axis=1), table.mean(axis=1)]).astype(float)])
