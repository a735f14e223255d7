"""The outcome regression under each of some discrete actions, on any rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cme.compute.blocks import row_slices
from cme.compute.products import Block, Featurizer, Split
from cme.data.categories import INDICATED_LEVELS
from cme.nuisance.featured import FeaturedLog
from cme.nuisance.levels import LevelEffects
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.predictor import Predictor

BLOCK_ROWS = 8_192  # predicted at a time, so that their features stay small


@dataclass(frozen=True)
class ArmOutcomes:
    """m(x, a) for each of some `actions`, in the outcome's units and less its mean. It holds no
    logged row, and travels to Dask workers."""

    predictor: Predictor
    featurizer: Featurizer
    scale: float
    actions: np.ndarray

    @classmethod
    def of(cls, nuisances: Nuisances, actions: Sequence[int]) -> ArmOutcomes:
        predictor = nuisances.outcome.predictor
        featurizer = Featurizer(predictor.features, dtype=nuisances.data.design.featurizer.dtype)
        return cls(predictor, featurizer, nuisances.outcome.scale, np.array(actions))

    def with_shared_levels(self) -> ArmOutcomes:
        """With a large category's level effects averaged over the actions; or itself, if they
        are the same under all."""
        parts = self.predictor.level_effects.parts
        apart = [p for p in parts if p.table.shape[2] > 1 and len(p.levels) > INDICATED_LEVELS]
        if not apart:
            return self
        shared = {part: replace(part, table=part.table.mean(2, keepdims=True)) for part in apart}
        levels = LevelEffects(tuple(shared.get(part, part) for part in parts))
        return replace(self, predictor=replace(self.predictor, level_effects=levels))

    def __call__(self, x: np.ndarray, fold: np.ndarray | None = None) -> np.ndarray:
        """(n, actions), by the fit without each row's `fold`, or else by the mean of all fits."""
        table = np.empty((len(x), len(self.actions)))
        for rows in row_slices(len(x), BLOCK_ROWS):
            own = None if fold is None else fold[rows]
            folds = None if own is None else Split(own, (len(self.predictor.coefficients),))
            block = Block(self.featurizer, x[rows], classes=folds)
            linear = block.apply(self._coefficients(folds), folds)
            table[rows] = self._finished(linear, x[rows], own)
        return table

    def on_log(
        self, data: FeaturedLog, rows: np.ndarray, x: np.ndarray, *, held_out: bool = True
    ) -> np.ndarray:
        """The same for some logged `rows`, whose contexts are x. It reads their features, if the
        log's design has kept them."""
        folds, fold = (data.folds, data.folds.codes[rows]) if held_out else (None, None)
        if not data.design.is_kept:
            return self(x, fold)
        linear = data.design.apply(self._coefficients(folds), folds).value.joined()
        return self._finished(linear[rows], x, fold)

    def _coefficients(self, folds: Split | None) -> np.ndarray:
        """(folds, r, actions); or with no `folds` their mean, (r, actions)."""
        by_fold = self.predictor.coefficients[..., 0][:, self.actions].swapaxes(1, 2)
        return by_fold.mean(axis=0) if folds is None else by_fold

    def _finished(self, linear: np.ndarray, x: np.ndarray, fold: np.ndarray | None) -> np.ndarray:
        """From the kernel's `linear` part Φβ to the predictions."""
        predictor = self.predictor
        linear = linear + predictor.level_effects(x, self.actions[None], fold)
        table = predictor.blend[0] * predictor.link(linear)
        if regressor := predictor.regressor:
            for column, action in zip(table.T, self.actions, strict=True):
                column += predictor.blend[1] * regressor.predict(x, np.full(len(x), action), fold)
        return self.scale * np.asarray(table, float)


def difference(table: np.ndarray) -> np.ndarray:
    """(n,): the first of two actions' predictions less the second's."""
    return np.asarray(table[:, 0] - table[:, 1])
