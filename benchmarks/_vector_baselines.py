"""Baselines for doses and slates."""

from __future__ import annotations

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor


def direct_method(
    x: np.ndarray, logged: np.ndarray, y: np.ndarray, targets: list[np.ndarray], seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """By 3-fold gradient boosting on the context and the action's features: the residuals, and
    the mean prediction for each array of target actions."""
    folds = np.random.default_rng(seed).permutation(len(y)) % 3
    residuals, totals = np.empty(len(y)), np.zeros(len(targets))
    for held in (folds == fold for fold in range(3)):
        model = HistGradientBoostingRegressor(random_state=seed)
        model.fit(np.column_stack([x, logged])[~held], y[~held])
        residuals[held] = y[held] - model.predict(np.column_stack([x, logged])[held])
        totals += [model.predict(np.column_stack([x, t])[held]).sum() for t in targets]
    return residuals, totals / len(y)


def self_normalised(weights: np.ndarray, values: np.ndarray) -> float:
    """With no matching row, the plain mean."""
    return float(weights @ values / weights.sum() if weights.sum() else values.mean())
