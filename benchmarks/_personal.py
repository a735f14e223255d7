"""The draws on which personal effects are judged, and EconML's errors on them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from _common import rmse
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from evaluation.simulated.personal import WORLDS

ROWS = {"weak signal": 20_000}
USUAL_ROWS, FRESH_ROWS = 2_000, 2_000
ACIC_SETTINGS = 1, 2, 3, 4, 9


@dataclass(frozen=True)
class Draw:
    """A log, and rows outside it with their true effects."""

    X: pd.DataFrame
    y: np.ndarray
    treated: np.ndarray
    fresh: pd.DataFrame
    truth: np.ndarray


def hillstrom(data: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The customers' columns, and the whole table."""
    table = pd.read_csv(data / "hillstrom" / "hillstrom.csv.gz")
    return table.drop(columns=["segment", "visit", "conversion", "spend"]), table


def draw(name: str, seed: int, data: Path | None, rows: int | None = None) -> Draw:
    if name in WORLDS:
        world = WORLDS[name]
        log = world.draw(rows or ROWS.get(name, USUAL_ROWS), seed)
        fresh = world.contexts(FRESH_ROWS, np.random.default_rng([seed, 1]))
        return Draw(
            pd.DataFrame(log.X), log.y, log.action, pd.DataFrame(fresh), world.effect(fresh)
        )
    assert data is not None
    if name == "IHDP":
        with np.load(data / "ihdp" / "ihdp_100.npz") as ihdp:
            X, index = pd.DataFrame(ihdp["x"]), seed % 100
            y, treated = ihdp["y_factual"][index], ihdp["treatment"][index]
            truth = ihdp["mu1"][index] - ihdp["mu0"][index]
    elif name == "Hillstrom, shuffled":
        X, table = hillstrom(data)
        kept = table.segment != "Womens E-Mail"
        X, y, truth = X[kept], table.spend[kept].to_numpy(), np.zeros(kept.sum())
        treated = np.random.default_rng([seed, 2]).permutation(table.segment[kept] != "No E-Mail")
    else:
        X = pd.read_csv(data / "acic2016" / "x.csv.gz")
        table = pd.read_csv(data / "acic2016" / f"zymu_{ACIC_SETTINGS[seed % 5]}.csv.gz")
        y, treated = table.y1.where(table.z == 1, table.y0).to_numpy(), table.z.to_numpy()
        truth = (table.mu1 - table.mu0).to_numpy()
    held = np.random.default_rng(seed).permutation(len(X)) < len(X) // 5
    return Draw(X[~held], y[~held], treated[~held].astype(int), X[held], truth[held])


def econml_errors(name: str, seed: int, data: Path | None) -> dict[str, float]:
    """With boosting for the outcome, a logistic propensity, and leaves of 1% of the rows."""
    from econml.dml import CausalForestDML, LinearDML
    from econml.metalearners import XLearner

    case = draw(name, seed, data)
    both = pd.get_dummies(pd.concat([case.X, case.fresh]), drop_first=True).to_numpy(float)
    both = StandardScaler().fit_transform(both)
    X, fresh = both[: len(case.X)], both[len(case.X) :]
    boosting = HistGradientBoostingRegressor(
        max_depth=3, max_iter=80, max_bins=63, random_state=seed
    )
    logistic = LogisticRegression(max_iter=500)
    shared = {"model_y": boosting, "model_t": logistic, "discrete_treatment": True}
    shared |= {"cv": 3, "random_state": seed}
    rivals = {
        "LinearDML": LinearDML(**shared),
        "CausalForestDML": CausalForestDML(min_samples_leaf=len(X) // 100, n_jobs=1, **shared),
        "X-learner": XLearner(models=boosting, propensity_model=logistic),
    }
    return {
        rival: rmse(model.fit(case.y, case.treated, X=X).effect(fresh) - case.truth)
        for rival, model in rivals.items()
    }
