"""The fitted outcome function, and its questions to a block of logged rows."""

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
    """Predictions of the logged outcomes, in standard units: the kernel's, and the blend's."""

    kernel: PerRow
    blended: PerRow


@dataclass(frozen=True)
class Predictor:
    """The fitted function, in standard units. It holds no column of the log, and travels to Dask
    workers. `coefficients` is (F, C, r, 1), and `blend` mixes the kernel fit and the regressor."""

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
        """For one encoded action a row: by the fit without `fold`, or else the mean of all.
        `phi` saves computing their features again."""
        phi = self.features(x, self.space.vectors(action)) if phi is None else phi
        cells, beta = self.space.cells(action), self.coefficients[..., 0]
        beta = beta.mean(axis=0)[cells] if fold is None else beta[fold, cells]
        other = self.regressor.predict(x, action, fold) if self.regressor else 0.0
        index = np.vecdot(phi, beta) + self.level_effects(x, cells[:, None], fold)[:, 0]
        return self.blend[0] * self.link(index) + self.blend[1] * other

    def linked(self, linear: Array, block: Block, cells: np.ndarray, folds: Split) -> Array:
        """The kernel's predictions (n, k), from the features' part. `cells` is (n, k) or (1, k)."""
        if self.level_effects:
            linear = linear + like(self.level_effects(block.host_x, cells, folds.codes), linear)
        return self.link(linear)

    def held_out(self, block: Block, action: np.ndarray, folds: Split) -> HeldOut:
        """By the fits that never saw each row's fold. With no regressor, `blended` is empty."""
        cells = Split(self.space.cells(action), (self.space.n_cells,))
        linear = double(block.predict(self.coefficients, folds * cells))
        kernel = to_host(self.linked(linear, block, cells.codes[:, None], folds)[:, 0])
        if not self.regressor:
            return HeldOut(PerRow([kernel]), PerRow())
        other = self.regressor.predict(block.host_x, action, folds.codes)
        return HeldOut(PerRow([kernel]), PerRow([self.blend[0] * kernel + self.blend[1] * other]))

    def across_actions(self, block: Block, folds: Split) -> PerRow:
        """(n, 2): the range and the mean of the kernel's held-out predictions for a row."""
        linear = block.apply(self.coefficients[..., 0].swapaxes(1, 2), folds)
        each = self.linked(linear, block, np.arange(self.space.n_cells)[None], folds)
        return PerRow([np.column_stack([np.ptp(each, axis=1), each.mean(axis=1)]).astype(float)])
