"""The outcome regression under each of some discrete actions, on any rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cme.compute.blocks import row_slices
from cme.compute.products import Block, Featurizer, Split
from cme.data.categories import INDICATED_LEVELS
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
            table[rows] = self._standard(x[rows], None if fold is None else fold[rows])
        return self.scale * table

    def difference(self, x: np.ndarray, fold: np.ndarray | None = None) -> np.ndarray:
        """(n,): the first of two actions' prediction less the second's."""
        first, second = self(x, fold).T
        return np.asarray(first - second)

    def _standard(self, x: np.ndarray, fold: np.ndarray | None) -> np.ndarray:
        predictor = self.predictor
        by_fold = predictor.coefficients[..., 0][:, self.actions].swapaxes(1, 2)
        if fold is None:
            linear = Block(self.featurizer, x).apply(by_fold.mean(axis=0))
        else:
            folds = Split(fold, (len(by_fold),))
            linear = Block(self.featurizer, x, classes=folds).apply(by_fold, folds)
        linear = linear + predictor.level_effects(x, self.actions[None], fold)
        table = predictor.blend[0] * predictor.link(linear)
        if regressor := predictor.regressor:
            for column, action in zip(table.T, self.actions, strict=True):
                column += predictor.blend[1] * regressor.predict(x, np.full(len(x), action), fold)
        return np.asarray(table)
