"""A rule that imitates an array of doses, so that it can be applied to the logged rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

from cme.actions import Continuous
from cme.compute.blocks import one_openmp_thread
from cme.compute.ridge import Ridge
from cme.data.encoder import Encoder
from cme.data.table import TableLike, as_frame
from cme.nuisance.regressor import SMALL_TREES

FEWEST_ROWS = 40  # fewer show neither a rule nor its miss, which is then infinite


@dataclass(frozen=True)
class StandInRule:
    """A line in the context, and boosting on what that leaves. `miss` is its held-out RMSE.

    It only says where in the log to look for a corner or a jump. The user's doses are evaluated.
    """

    space: Continuous
    encoder: Encoder
    slopes: np.ndarray
    boosting: HistGradientBoostingRegressor
    miss: float = np.inf

    @classmethod
    def fit(
        cls, space: Continuous, encoder: Encoder, *, X: pd.DataFrame, doses: np.ndarray
    ) -> StandInRule:
        """From contexts X and their (n,) encoded `doses`, of which every fourth is held out."""
        x, is_held = encoder(X), np.arange(len(doses)) % 4 == 1
        centred = x[~is_held] - x[~is_held].mean(axis=0)
        slopes = Ridge.factor(centred.T @ centred, 1e-3).solve(centred.T @ doses[~is_held])
        boosting = HistGradientBoostingRegressor(**SMALL_TREES, random_state=0)
        with one_openmp_thread():
            boosting.fit(x[~is_held], (doses - x @ slopes)[~is_held])
        rule = cls(space, encoder, slopes, boosting)
        if len(doses) < FEWEST_ROWS:
            return rule
        misses = (doses - rule._encoded(x))[is_held]
        return replace(rule, miss=float(np.sqrt(np.mean(misses**2))))

    def _encoded(self, x: np.ndarray) -> np.ndarray:
        with one_openmp_thread():
            return np.asarray(x @ self.slopes + self.boosting.predict(x))

    def __call__(self, X: TableLike) -> np.ndarray:
        return self.space.decode(self._encoded(self.encoder(as_frame(X)))[:, None])
