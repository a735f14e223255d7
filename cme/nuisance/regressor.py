"""The second outcome model: cross-fitted boosting or a surface, or the user's own regressor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.utils.validation import has_fit_parameter

from cme.actions import ActionSpace, Discrete, Slate
from cme.errors import Argument, InputError
from cme.linalg.blocks import groups_of, one_openmp_thread
from cme.linalg.design import logger
from cme.nuisance.recurring import RecurringContexts
from cme.nuisance.surface import Surface, fit_surfaces

FOLDS = 5  # at most; each costs a fit
WORTHWHILE = 0.01  # of the held-out error, which boosting must remove to be kept under "auto"
LARGE_ROWS = 10_000  # past this, trees can be deeper, and threads pay
LARGE_NUMBERS = 1_000_000  # rows × columns, past which threads pay on a short, wide log too
# Long strides and an early stop: the stack repairs the scale, and time matters.
BOOSTING = {"learning_rate": 0.15, "max_iter": 150, "early_stopping": True, "tol": 3e-4}
TREES = {
    False: {"max_leaf_nodes": 8, "min_samples_leaf": 8},
    True: {"max_leaf_nodes": 24, "min_samples_leaf": 20},
}
DEEPER = {"max_leaf_nodes": 24, "max_bins": 32}  # coarse bins make up the time that leaves cost
SURFACE_ACTIONS = 12  # each has a grid of its own, which more would leave too few rows to fill
MAX_CATEGORIES = 255  # scikit-learn's limit


@dataclass(frozen=True)
class Regressor:
    """One fitted model for each fold, trained without that fold. They predict the outcome in units
    of their own, which `centre` and `scale` take to the standard ones. On the host, several blocks
    of rows run at once and `share_cores`; on a GPU, one runs at a time."""

    models: Sequence[BaseEstimator | Surface]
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


def stack(predictions: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Non-negative shares of held-out predictions by least squares, and the squared error."""
    both = np.column_stack([predictions, y])
    values, axes = np.linalg.eigh([(weights * both[:, j]) @ both for j in range(both.shape[1])])
    root = np.sqrt(np.abs(values))[:, None] * axes.T  # as few rows with the same sums of products
    shares, error = nnls(root[:, :-1], root[:, -1])
    return shares, error**2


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
        self, choice: str | BaseEstimator, kernel: np.ndarray, centre: float, scale: float
    ) -> Regressor | None:
        """`kernel` holds the kernel fit's predictions, in the units of `centre` and `scale`."""
        if choice == "kernel":
            return None
        logger.info("Fitting the second outcome model (%s rows)", f"{len(self.y):,}")
        if choice == "auto" and isinstance(self.space, Slate):
            return self._of_slates((self.y - centre) / scale, kernel)
        if choice == "auto" and isinstance(self.space, Discrete):
            return self._of_labels((self.y - centre) / scale, kernel)
        if isinstance(choice, str):
            return self._boosted((self.y - centre) / scale, kernel if choice == "auto" else None)
        if is_classifier(choice) and np.any(self.y % 1):
            problem = " is a classifier, but the outcome is not a whole number. Use a regressor."
            raise InputError(Argument("outcome_model"), problem)
        design, models = np.column_stack([self.x, self.space.indicators(self.action)]), []
        unset = [k for k, v in choice.get_params().items() if "random_state" in k and v is None]
        for held in self._held_out():
            fresh = clone(choice).set_params(**dict.fromkeys(unset, self.seed))
            models.append(self._fitted(fresh, design, self.y, held))
        return Regressor(models, self.space.indicators, centre, scale)

    def _of_labels(self, y: np.ndarray, rival: np.ndarray) -> Regressor | None:
        """Boosting or, on a short log, a surface if that adds more to the `rival`."""
        boosted, fold, count = self._boosted(y, rival), self.folds % FOLDS, self.space.n_cells
        if len(y) > LARGE_ROWS or count > SURFACE_ACTIONS:
            return boosted
        if not (models := fit_surfaces(self.x, self.action, y, self.weights, fold, rival, count)):
            return boosted

        def error(second: Regressor | None) -> float:
            other = second.predict(self.x, self.action, fold) if second else 0 * rival
            return stack(np.column_stack([rival, other]), y, self.weights)[1]

        surface = Regressor(models, np.asarray)
        return surface if error(surface) < (1 - WORTHWHILE) * error(boosted) else boosted

    def _of_slates(self, y: np.ndarray, rival: np.ndarray) -> Regressor | None:
        """Boosting, mended by the recurring contexts' own fits if those add to the `rival`."""
        x, v, fold = self.x, self.action, self.folds % FOLDS
        columns = x, v, y, self.weights, fold
        if recurring := RecurringContexts.fit(*columns):
            mended = recurring.against(rival, *columns).mend(rival, x, v, fold)
            alone, both = ((y - each) ** 2 @ self.weights for each in (rival, mended))
            if both < (1 - WORTHWHILE) * alone and (boosted := self._boosted(y, None)):
                predicted = boosted.predict(x, v, fold)
                return replace(boosted, recurring=recurring.against(predicted, *columns))
        return self._boosted(y, rival)

    def _boosted(self, y: np.ndarray, rival: np.ndarray | None) -> Regressor | None:
        """Boosting, or None if on the first fold it adds too little to the `rival` predictions."""
        design, (first, *others) = np.column_stack([self.x, self.action]), self._held_out()
        large = len(y) > LARGE_ROWS
        labels = [self.x.shape[1]] if 2 < self.space.n_cells <= MAX_CATEGORIES else None
        model = HistGradientBoostingRegressor(
            **BOOSTING, **TREES[large], categorical_features=labels, random_state=self.seed
        )
        weights = self.weights if np.ptp(self.weights) else None
        own, held = (None if weights is None else weights[rows] for rows in (~first, first))
        check = {"X_val": design[first], "y_val": y[first], "sample_weight_val": held}
        with one_openmp_thread(unless=large or design.size > LARGE_NUMBERS):
            model.fit(design[~first], y[~first], own, **check)
            if rival is not None:
                both = np.column_stack([rival[first], model.predict(design[first])])
                alone, stacked = (
                    stack(both[:, :k], y[first], self.weights[first])[1] for k in (1, 2)
                )
                if stacked >= (1 - WORTHWHILE) * alone:
                    return None
            if model.n_iter_ == model.max_iter and not large:  # still gaining: too shallow
                deeper = clone(model).set_params(**DEEPER)
                deeper.max_bins = max(deeper.max_bins, self.space.n_cells if labels else 0)
                deeper.fit(design[~first], y[~first], own, **check)
                model = max(model, deeper, key=lambda each: each.validation_score_[-1])
            rest = clone(model).set_params(early_stopping=False, max_iter=model.n_iter_)
            models = [model] + [self._fitted(clone(rest), design, y, rows) for rows in others]
        return Regressor(models, np.asarray)
