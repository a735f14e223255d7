"""The second outcome model: cross-fitted boosting, or the user's own regressor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from inspect import signature

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.pipeline import Pipeline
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
SMALL_TREES = {"max_leaf_nodes": 8, "min_samples_leaf": 8}
LARGE_TREES = {"max_leaf_nodes": 24, "min_samples_leaf": 20}
MAX_CATEGORIES = 255  # scikit-learn's limit


@dataclass(frozen=True)
class Regressor:
    """One fitted model for each fold, trained without that fold.

    They read [x, columns(action)], and (prediction − centre) / scale is in the outcome's standard
    units. With `share_cores`, several blocks of rows run at once, so each gets one thread.
    """

    models: Sequence[BaseEstimator]
    columns: Callable[[np.ndarray], np.ndarray]
    centre: float = 0.0
    scale: float = 1.0
    recurring: RecurringContexts | None = None
    share_cores: bool = True

    def predict(self, x: np.ndarray, action: np.ndarray, fold: np.ndarray | None) -> np.ndarray:
        """(n,) predictions: by the model without each row's `fold`, or else the mean of all."""
        design = np.column_stack([x, self.columns(action)])
        predicted = np.empty(len(x))
        with one_openmp_thread(unless=not self.share_cores and len(x) > LARGE_ROWS):
            if fold is None:
                predicted = np.mean([_expected(model, design) for model in self.models], axis=0)
            else:
                for number, rows in groups_of(fold % len(self.models)):
                    predicted[rows] = _expected(self.models[number], design[rows])
        if self.recurring:
            fold = None if fold is None else fold % len(self.models)
            predicted = self.recurring.blend(predicted, x, action, fold)
        return (predicted - self.centre) / self.scale


def _weight_argument(model: BaseEstimator) -> str | None:
    """The name under which a model's `fit` takes sample weights, through any pipeline or search."""
    if isinstance(model, Pipeline):
        name, last = model.steps[-1]
        argument = _weight_argument(last)
        return f"{name}__{argument}" if argument else None
    if has_fit_parameter(model, "sample_weight"):
        return "sample_weight"
    inner = getattr(model, "estimator", None) or getattr(model, "regressor", None)
    passes_on = any(p.kind == p.VAR_KEYWORD for p in signature(model.fit).parameters.values())
    return _weight_argument(inner) if inner is not None and passes_on else None


def _is_classifier(model: BaseEstimator) -> bool:
    return hasattr(model, "__sklearn_tags__") and is_classifier(model)


def _seeded(model: BaseEstimator, seed: int) -> BaseEstimator:
    """A fresh copy of a model, with the `seed` for any random state that it leaves unset. Any
    object with `fit` and `predict` will do."""
    if not hasattr(model, "get_params"):
        return deepcopy(model)
    unset = [k for k, v in model.get_params().items() if "random_state" in k and v is None]
    return clone(model).set_params(**dict.fromkeys(unset, seed))


def _expected(model: BaseEstimator, design: np.ndarray) -> np.ndarray:
    """A model's mean outcome for each row: a classifier's comes from its probabilities."""
    if hasattr(model, "predict_proba") and _is_classifier(model):
        predicted = model.predict_proba(design) @ model.classes_
    else:
        predicted = np.ravel(model.predict(design))
    if len(predicted) != len(design) or not np.isfinite(predicted).all():
        problem = " must predict one finite number a row, for any action. Use another model."
        raise InputError(Argument("outcome_model"), problem)
    return predicted


@dataclass(frozen=True)
class RegressorRows:
    """The n rows on which a second model is trained: their encoded contexts `x` and actions, their
    outcomes `y` in the outcome's own units, and their `weights` and `folds`."""

    space: ActionSpace
    x: np.ndarray
    action: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    folds: np.ndarray
    seed: int

    def _held_out(self) -> list[np.ndarray]:
        """A mask of each fold's rows, with the folds merged into at most `FOLDS`."""
        return [self.folds % FOLDS == fold for fold in range(min(FOLDS, self.folds.max() + 1))]

    def _fitted(
        self, model: BaseEstimator, design: np.ndarray, y: np.ndarray, held: np.ndarray
    ) -> BaseEstimator:
        """The model, fitted to the rows that are not `held`, with sample weights if it takes
        them."""
        name = _weight_argument(model) if np.ptp(self.weights) else None
        more = {name: self.weights[~held]} if name else {}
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
        """The regressor that `outcome_model=choice` asks for, or None if the kernel fit is to stand
        alone.

        `kernel` (n,) holds that fit's held-out predictions of (y − centre) / scale. Under "auto",
        boosting is tried only if it `is_missing_some` of the outcome's pattern.
        """
        if choice == "kernel":
            return None
        progress.info("Fitting the second outcome model (%s rows)", f"{len(self.y):,}")
        standard_y = (self.y - centre) / scale
        if choice == "boosting":
            return self._boosted(standard_y)
        if choice == "auto" and isinstance(self.space, Slate):
            return self._of_slates(standard_y, kernel, is_missing_some)
        if choice == "auto":
            return self._boosted(standard_y, kernel) if is_missing_some else None

        # The user's own model is given the outcome as it was logged.
        if _is_classifier(choice) and np.any(self.y % 1):
            problem = " is a classifier, but the outcome is not a whole number. Use a regressor."
            raise InputError(Argument("outcome_model"), problem)
        design = np.column_stack([self.x, self.space.indicators(self.action)])
        models = [
            self._fitted(_seeded(choice, self.seed), design, self.y, held)
            for held in self._held_out()
        ]
        return Regressor(models, self.space.indicators, centre=centre, scale=scale)

    def _of_slates(
        self, y: np.ndarray, kernel: np.ndarray, is_missing_some: bool
    ) -> Regressor | None:
        """Boosting, blended with the recurring contexts' own fits if those add to the `kernel`."""
        x = self.x
        v = self.action
        weights = self.weights
        fold = self.folds % FOLDS
        recurring = RecurringContexts.fit(x, v, y, weights=weights, fold=fold)
        if recurring:
            with_trust = partial(recurring.with_trust, x=x, v=v, y=y, weights=weights, fold=fold)
            blended = with_trust(kernel).blend(kernel, x=x, v=v, fold=fold)
            kernel_error = (y - kernel) ** 2 @ weights
            blended_error = (y - blended) ** 2 @ weights
            if blended_error < (1 - WORTHWHILE) * kernel_error:
                boosted = self._all_folds(self._first_fold(y), y)
                return replace(boosted, recurring=with_trust(boosted.predict(x, v, fold)))
        return self._boosted(y, kernel) if is_missing_some else None

    def _boosted(self, y: np.ndarray, kernel: np.ndarray | None = None) -> Regressor | None:
        """Boosting, or None if on the first fold it adds too little to the `kernel` predictions."""
        model = self._first_fold(y)
        first = self._held_out()[0]
        if kernel is not None:
            both = np.column_stack([kernel[first], model.predict(self._design[first])])
            _, kernel_error = stack(both[:, :1], y[first], self.weights[first])
            _, stacked_error = stack(both, y[first], self.weights[first])
            if stacked_error >= (1 - WORTHWHILE) * kernel_error:
                return None
        return self._all_folds(model, y)

    @cached_property
    def _design(self) -> np.ndarray:
        return np.column_stack([self.x, self.action])

    def _first_fold(self, y: np.ndarray) -> BaseEstimator:
        """Boosting without the first fold, whose error stops it."""
        design = self._design
        first = self._held_out()[0]
        trees = LARGE_TREES if len(y) > LARGE_ROWS else SMALL_TREES
        labels = [self.x.shape[1]] if 2 < self.space.n_cells <= MAX_CATEGORIES else None
        model = HistGradientBoostingRegressor(
            **BOOSTING, **trees, categorical_features=labels, random_state=self.seed
        )
        is_weighted = np.ptp(self.weights) > 0
        with one_openmp_thread():
            return model.fit(
                design[~first],
                y[~first],
                sample_weight=self.weights[~first] if is_weighted else None,
                X_val=design[first],
                y_val=y[first],
                sample_weight_val=self.weights[first] if is_weighted else None,
            )

    def _all_folds(self, first: BaseEstimator, y: np.ndarray) -> Regressor:
        """The `first` fold's model, and one with as many trees for each of the others."""
        model = clone(first).set_params(early_stopping=False, max_iter=first.n_iter_)

        def fit(held: np.ndarray) -> BaseEstimator:
            with one_openmp_thread():
                return self._fitted(clone(model), self._design, y, held)

        return Regressor([first, *map_blocks(fit, self._held_out()[1:])], np.asarray)
