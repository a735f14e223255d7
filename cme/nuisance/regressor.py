"""The second outcome model: cross-fitted boosting, or the user's own regressor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.ensemble import HistGradientBoostingRegressor

from cme.actions import ActionSpace
from cme.linalg.blocks import groups_of, one_openmp_thread
from cme.linalg.design import Block, PerRow, logger

FOLDS = 5  # at most; each costs a fit
WORTHWHILE = 0.01  # of the held-out error, which boosting must remove to be kept under "auto"
LARGE_ROWS = 10_000  # past this, trees can be deeper, and threads pay
# Long strides and an early stop: the stack repairs the scale, and time matters.
BOOSTING = {"learning_rate": 0.15, "max_iter": 150, "early_stopping": True, "tol": 3e-4}
TREES = {
    False: {"max_leaf_nodes": 8, "min_samples_leaf": 8},
    True: {"max_leaf_nodes": 24, "min_samples_leaf": 20},
}
MAX_CATEGORIES = 255  # scikit-learn's limit


@dataclass(frozen=True)
class Regressor:
    """One fitted model for each fold, trained without that fold. They predict the outcome in units
    of their own, which `centre` and `scale` take to the standard ones."""

    models: list[BaseEstimator]
    columns: Callable[[np.ndarray], np.ndarray]
    centre: float = 0.0
    scale: float = 1.0

    def predict(self, x: np.ndarray, action: np.ndarray, fold: np.ndarray | None) -> np.ndarray:
        """By the model without each row's `fold`, or else the mean of all."""
        design, predicted = np.column_stack([x, self.columns(action)]), np.empty(len(x))
        with one_openmp_thread():  # the blocks already share the cores
            if fold is None:
                predicted = np.mean([_expected(model, design) for model in self.models], axis=0)
            else:
                for own, rows in groups_of(fold % len(self.models)):
                    predicted[rows] = _expected(self.models[own], design[rows])
        return (predicted - self.centre) / self.scale

    def held_out(self, block: Block, action: np.ndarray, fold: np.ndarray) -> PerRow:
        return PerRow([self.predict(block.x, action, fold)])


def _expected(model: BaseEstimator, design: np.ndarray) -> np.ndarray:
    if is_classifier(model):
        return model.predict_proba(design) @ model.classes_
    return np.ravel(model.predict(design))


def stack(predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Non-negative weights of held-out predictions, by least squares."""
    return nnls(predictions, y)[0]


@dataclass(frozen=True)
class Training:
    """The sample on which a regressor is trained; `y` is the outcome as logged."""

    space: ActionSpace
    x: np.ndarray
    action: np.ndarray
    y: np.ndarray
    folds: np.ndarray
    seed: int

    def _held_out(self) -> list[np.ndarray]:
        return [self.folds % FOLDS == fold for fold in range(min(FOLDS, self.folds.max() + 1))]

    def fit(
        self, choice: str | BaseEstimator, kernel: np.ndarray, centre: float, scale: float
    ) -> Regressor | None:
        """`kernel` holds the kernel fit's predictions, in the units of `centre` and `scale`."""
        if choice == "kernel":
            return None
        logger.info("Fitting the second outcome model (%s rows)", f"{len(self.y):,}")
        if isinstance(choice, str):
            return self._boosted((self.y - centre) / scale, kernel if choice == "auto" else None)
        design, models = np.column_stack([self.x, self.space.indicators(self.action)]), []
        unset = [k for k, v in choice.get_params().items() if "random_state" in k and v is None]
        for held in self._held_out():
            fresh = clone(choice).set_params(**dict.fromkeys(unset, self.seed))
            models.append(fresh)
            fresh.fit(design[~held], self.y[~held])
        return Regressor(models, self.space.indicators, centre, scale)

    def _boosted(self, y: np.ndarray, rival: np.ndarray | None) -> Regressor | None:
        """Boosting, or None if on the first fold it adds too little to the `rival` predictions."""
        design, (first, *others) = np.column_stack([self.x, self.action]), self._held_out()
        large = len(y) > LARGE_ROWS
        labels = [self.x.shape[1]] if 2 < self.space.n_cells <= MAX_CATEGORIES else None
        model = HistGradientBoostingRegressor(
            **BOOSTING, **TREES[large], categorical_features=labels, random_state=self.seed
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
