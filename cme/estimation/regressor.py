"""The second outcome model: cross-fitted boosting, or the user's own regressor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import nnls
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor

from cme.actions import ActionSpace
from cme.estimation.ridge import groups_of
from cme.linalg.blocks import one_openmp_thread

FOLDS = 5
WORTHWHILE = 0.01
"""The share of the held-out error that boosting must remove, to be kept under "auto"."""


@dataclass(frozen=True)
class Regressor:
    """One fitted model for each fold, trained without that fold."""

    models: list[Any]
    columns: Callable[[np.ndarray], np.ndarray]

    def predict(self, x: np.ndarray, action: np.ndarray, folds: np.ndarray) -> np.ndarray:
        design, predicted = np.column_stack([x, self.columns(action)]), np.empty(len(x))
        with one_openmp_thread():  # the blocks already share the cores
            for fold, rows in groups_of(folds % len(self.models)):
                predicted[rows] = np.ravel(self.models[fold].predict(design[rows]))
        return predicted


def stack(predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Non-negative weights of held-out predictions, by least squares."""
    return nnls(predictions, y)[0]


@dataclass(frozen=True)
class _InOwnUnits:
    """A user's regressor sees the outcome as it was logged; the estimator sees it standardised."""

    model: Any
    centre: float
    scale: float

    def predict(self, design: np.ndarray) -> np.ndarray:
        return (self.model.predict(design) - self.centre) / self.scale


@dataclass(frozen=True)
class Training:
    """The sample on which a regressor is trained; `y` is standardised."""

    space: ActionSpace
    x: np.ndarray
    action: np.ndarray
    y: np.ndarray
    folds: np.ndarray
    seed: int

    def _held_out(self) -> list[np.ndarray]:
        return [self.folds % FOLDS == fold for fold in range(min(FOLDS, self.folds.max() + 1))]

    def given(self, model: Any, centre: float, scale: float) -> Regressor:
        design, models = np.column_stack([self.x, self.space.indicators(self.action)]), []
        for held in self._held_out():
            fresh = clone(model)
            unset = [
                k for k, v in fresh.get_params().items() if k.endswith("random_state") and v is None
            ]
            fresh.set_params(**dict.fromkeys(unset, self.seed))
            fresh.fit(design[~held], self.y[~held] * scale + centre)
            models.append(_InOwnUnits(fresh, centre, scale))
        return Regressor(models, self.space.indicators)

    def boosted(self, rival: np.ndarray | None) -> Regressor | None:
        """Boosting, or None if on the first fold it adds too little to the `rival` predictions."""
        design, y = np.column_stack([self.x, self.action]), self.y
        large, (first, *others) = len(y) > 10_000, self._held_out()
        model = HistGradientBoostingRegressor(
            learning_rate=0.15,
            max_iter=150,
            max_leaf_nodes=24 if large else 8,
            min_samples_leaf=20 if large else 8,
            max_bins=255,
            categorical_features=[self.x.shape[1]] if 2 < self.space.n_cells <= 255 else None,
            early_stopping=True,
            tol=3e-4,
            random_state=self.seed,
        )
        with one_openmp_thread(unless=large):
            model.fit(design[~first], y[~first], X_val=design[first], y_val=y[first])
            if rival is not None:
                both = np.column_stack([rival[first], model.predict(design[first])])
                alone, stacked = (nnls(m, y[first])[1] ** 2 for m in (both[:, :1], both))
                if stacked >= (1 - WORTHWHILE) * alone:
                    return None
            rest = clone(model).set_params(early_stopping=False, max_iter=model.n_iter_)
            models = [model] + [clone(rest).fit(design[~held], y[~held]) for held in others]
        return Regressor(models, np.asarray)
