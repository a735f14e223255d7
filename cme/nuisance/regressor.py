"""The second outcome model: cross-fitted boosting, or the user's own regressor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.utils.validation import has_fit_parameter

from cme.actions import ActionSpace, Slate
from cme.compute.blocks import groups_of, map_blocks, one_openmp_thread
from cme.compute.design import progress
from cme.errors import Argument, InputError
from cme.nuisance.recurring import RecurringContexts
from cme.nuisance.stacking import stack

FOLDS = 5  # at most; each costs a fit
WORTHWHILE = 0.01  # of the held-out error, which a model must remove to be kept under "auto"
LARGE_ROWS = 10_000  # past this, trees can be deeper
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
    of their own, which `centre` and `scale` take to the standard ones. On the host, several blocks
    of rows run at once and `share_cores`; on a GPU, one runs at a time."""

    models: Sequence[BaseEstimator]
    columns: Callable[[np.ndarray], np.ndarray]
    centre: float = 0.0
    scale: float = 1.0
    recurring: RecurringContexts | None = None
    share_cores: bool = True

    def predict(self, x: np.ndarray, action: np.ndarray, fold: np.ndarray | None) -> np.ndarray:
        """By the model without each row's `fold`, or else the mean of all."""
        design, predicted = np.column_stack([x, self.columns(action)]), np.empty(len(x))
        with one_openmp_thread(unless=not self.share_cores and len(x) > LARGE_ROWS):
            if fold is None:
                predicted = np.mean([_expected(model, design) for model in self.models], axis=0)
            else:
                for own, rows in groups_of(fold % len(self.models)):
                    predicted[rows] = _expected(self.models[own], design[rows])
        if self.recurring:
            fold = None if fold is None else fold % len(self.models)
            predicted = self.recurring.mend(predicted, x, action, fold)
        return (predicted - self.centre) / self.scale


def _expected(model: BaseEstimator, design: np.ndarray) -> np.ndarray:
    if hasattr(model, "predict_proba") and is_classifier(model):
        predicted = model.predict_proba(design) @ model.classes_
    else:
        predicted = np.ravel(model.predict(design))
    if len(predicted) != len(design) or not np.isfinite(predicted).all():
        problem = " must predict one finite number a row, for any action. Use another model."
        raise InputError(Argument("outcome_model"), problem)
    return predicted


@dataclass(frozen=True)
class Training:
    """The sample on which a regressor is trained; `y` is the outcome as logged."""

    space: ActionSpace
    x: np.ndarray
    action: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    folds: np.ndarray
    seed: int

    def _held_out(self) -> list[np.ndarray]:
        return [self.folds % FOLDS == fold for fold in range(min(FOLDS, self.folds.max() + 1))]

    def _fitted(
        self, model: BaseEstimator, design: np.ndarray, y: np.ndarray, held: np.ndarray
    ) -> BaseEstimator:
        weighs = np.ptp(self.weights) > 0 and has_fit_parameter(model, "sample_weight")
        more = {"sample_weight": self.weights[~held]} if weighs else {}
        model.fit(design[~held], y[~held], **more)
        return model

    def fit(
        self,
        choice: str | BaseEstimator,
        kernel: np.ndarray,
        centre: float,
        scale: float,
        *,
        is_missing_some: bool,
    ) -> Regressor | None:
        """`kernel` holds the kernel fit's predictions, in the units of `centre` and `scale`. Under
        "auto", boosting is tried only if that fit `is_missing_some` of the outcome's pattern."""
        if choice == "kernel":
            return None
        progress.info("Fitting the second outcome model (%s rows)", f"{len(self.y):,}")
        if choice == "auto" and isinstance(self.space, Slate):
            return self._of_slates((self.y - centre) / scale, kernel, is_missing_some)
        if choice == "auto":
            return self._boosted((self.y - centre) / scale, kernel) if is_missing_some else None
        if isinstance(choice, str):
            return self._boosted((self.y - centre) / scale)
        if is_classifier(choice) and np.any(self.y % 1):
            problem = " is a classifier, but the outcome is not a whole number. Use a regressor."
            raise InputError(Argument("outcome_model"), problem)
        design, models = np.column_stack([self.x, self.space.indicators(self.action)]), []
        unset = [k for k, v in choice.get_params().items() if "random_state" in k and v is None]
        for held in self._held_out():
            fresh = clone(choice).set_params(**dict.fromkeys(unset, self.seed))
            models.append(self._fitted(fresh, design, self.y, held))
        return Regressor(models, self.space.indicators, centre, scale)

    def _of_slates(
        self, y: np.ndarray, kernel: np.ndarray, is_missing_some: bool
    ) -> Regressor | None:
        """Boosting, mended by the recurring contexts' own fits if those add to the `kernel`."""
        x, v, fold = self.x, self.action, self.folds % FOLDS
        columns = x, v, y, self.weights, fold
        if recurring := RecurringContexts.fit(*columns):
            mended = recurring.against(kernel, *columns).mend(kernel, x, v, fold)
            alone, both = ((y - each) ** 2 @ self.weights for each in (kernel, mended))
            if both < (1 - WORTHWHILE) * alone and (boosted := self._boosted(y)):
                predicted = boosted.predict(x, v, fold)
                return replace(boosted, recurring=recurring.against(predicted, *columns))
        return self._boosted(y, kernel) if is_missing_some else None

    def _boosted(self, y: np.ndarray, kernel: np.ndarray | None = None) -> Regressor | None:
        """Boosting, or None if on the first fold it adds too little to the `kernel` predictions."""
        model, first = self._first_fold(y), self._held_out()[0]
        if kernel is not None:
            both = np.column_stack([kernel[first], model.predict(self._design[first])])
            alone, stacked = (stack(both[:, :k], y[first], self.weights[first])[1] for k in (1, 2))
            if stacked >= (1 - WORTHWHILE) * alone:
                return None
        return self._all_folds(model, y)

    @cached_property
    def _design(self) -> np.ndarray:
        return np.column_stack([self.x, self.action])

    def _first_fold(self, y: np.ndarray) -> BaseEstimator:
        """Boosting without the first fold, whose error stops it."""
        design, first, trees = self._design, self._held_out()[0], TREES[len(y) > LARGE_ROWS]
        labels = [self.x.shape[1]] if 2 < self.space.n_cells <= MAX_CATEGORIES else None
        model = HistGradientBoostingRegressor(
            **BOOSTING, **trees, categorical_features=labels, random_state=self.seed
        )
        weights = self.weights if np.ptp(self.weights) else None
        own, held = (None if weights is None else weights[rows] for rows in (~first, first))
        check = {"X_val": design[first], "y_val": y[first], "sample_weight_val": held}
        with one_openmp_thread():
            return model.fit(design[~first], y[~first], own, **check)

    def _all_folds(self, first: BaseEstimator, y: np.ndarray) -> Regressor:
        """The `first` fold's model, and one with as many trees for each of the others."""
        model = clone(first).set_params(early_stopping=False, max_iter=first.n_iter_)

        def fit(held: np.ndarray) -> BaseEstimator:
            with one_openmp_thread():
                return self._fitted(clone(model), self._design, y, held)

        return Regressor([first, *map_blocks(fit, self._held_out()[1:])], np.asarray)
