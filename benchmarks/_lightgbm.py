"""The peer on random worlds: doubly robust estimation with LightGBM's defaults for both models."""

from __future__ import annotations

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.model_selection import StratifiedKFold

LEAST_PROPENSITY = 0.01  # where DoubleML trims


def doubly_robust_lightgbm(
    X: pd.DataFrame, y: np.ndarray, action: np.ndarray, *, n_folds: int, threads: int | None = None
) -> tuple[float, float]:
    """The effect of the last action against the first, and its standard error.

    EconML's `DRLearner` takes two folds, and one outcome model with the action among its columns.
    DoubleML takes five.
    """
    scores, last = np.empty(len(y)), action.max()
    for train, test in StratifiedKFold(n_folds, shuffle=True, random_state=0).split(X, action):
        seen, held = X.iloc[train], X.iloc[test]
        logger = LGBMClassifier(n_jobs=threads, verbose=-1).fit(seen, action[train])
        model = LGBMRegressor(n_jobs=threads, verbose=-1)
        model.fit(seen.assign(action=action[train]), y[train])
        chances, arms = np.maximum(logger.predict_proba(held), LEAST_PROPENSITY), []
        for arm in last, 0:
            predicted = model.predict(held.assign(action=arm))
            weights = (action[test] == arm) / chances[:, arm]
            arms.append(predicted + weights * (y[test] - predicted))
        scores[test] = arms[0] - arms[1]
    return float(scores.mean()), float(scores.std() / len(y) ** 0.5)
