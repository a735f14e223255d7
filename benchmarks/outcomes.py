"""Many outcomes at once, and each person's distribution."""

from __future__ import annotations

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from _common import rmse, run_parts, seeds, show
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingRegressor

from cme import TreatmentEffect
from evaluation.simulated.outcomes import UnevenNoise, many_outcomes

LEVELS = np.array([0.1, 0.5, 0.9])


def scorecards(options: argparse.Namespace) -> None:
    rows, q = [], 4 if options.quick else 50
    for n, own, runs in (
        [(300, 0, 1)] if options.quick else [(2_000, 0, 60), (20_000, 0, 15), (2_000, 0.5, 15)]
    ):
        for seed in seeds(options, runs):
            log, truth = many_outcomes(n, q, seed, own)
            start = time.process_time()
            TreatmentEffect(random_state=seed).fit(log.X, log.y[:, 0], log.action).effect()
            middle = time.process_time()
            table = (
                TreatmentEffect(random_state=seed).fit(log.X, log.y, log.action).scorecard().table()
            )
            rows.append(
                {
                    "rows": n,
                    "own shapes": own,
                    "all covered": np.all((table.lower <= truth) & (truth <= table.upper)),
                    "reliable": np.mean(table.verdict != "unreliable"),
                    "RMSE": rmse(table.change - truth),
                    "time over one outcome's": (time.process_time() - middle) / (middle - start),
                }
            )
    show(f"{q} outcomes", pd.DataFrame(rows).groupby(["rows", "own shapes"]).mean())


def quantiles(options: argparse.Namespace) -> None:
    rows, n = [], 300 if options.quick else 4_000
    for kind in ("normal", "skewed", "spend")[: 1 if options.quick else None]:
        for seed in seeds(options, 8):
            world = UnevenNoise(kind, seed)
            log, fresh = world.draw(n, 0), world.draw(n, 1).X
            effect = TreatmentEffect(random_state=seed).fit(log.X, log.y, log.action)
            for arm in (1,) if options.quick else (0, 1):
                truth = np.column_stack([world.quantile(fresh, arm, q) for q in LEVELS])
                ours, own = (
                    effect.predict_quantiles(fresh, LEVELS, treatment=arm),
                    log.action == arm,
                )
                boosters = (
                    HistGradientBoostingRegressor(
                        loss="quantile", quantile=q, early_stopping=True, random_state=0
                    )
                    for q in LEVELS
                )
                boosted = np.column_stack(
                    [b.fit(log.X[own], log.y[own]).predict(fresh) for b in boosters]
                )
                y = world.quantile(fresh, arm, np.random.default_rng(seed).random(n))
                held = pd.Series((ours[:, 0] <= y) & (y <= ours[:, -1]))
                thirds = pd.qcut(world.spread(fresh, arm), 3, ["quiet", "middle", "noisy"])
                errors = {"ours": rmse(ours - truth), "boosting": rmse(boosted - truth)}
                rows.append(
                    {"world": kind} | errors | dict(held.groupby(thirds, observed=True).mean())
                )
    title = "RMSE of three quantiles, and the outcomes in the 80% range by third of the noise"
    show(title, pd.DataFrame(rows).groupby("world").mean())


CHANGES = {
    "none": lambda X, noise: 0.0,
    "shifts that cancel": lambda X, noise: 0.25 * np.sign(X[:, 2]),
    "spreads that cancel": lambda X, noise: 0.2 * np.sign(X[:, 2]) * noise,
}


def anyone(options: argparse.Namespace) -> None:
    rows, n = [], 200 if options.quick else 1_500
    for name, change in list(CHANGES.items())[: 1 if options.quick else None]:
        for seed in seeds(options, 100 if name == "none" else 20):
            rng = np.random.default_rng(seed)
            X, noise = rng.normal(size=(n, 6)), rng.normal(size=n)
            treated = rng.random(n) < expit(X[:, 0] + 0.5 * np.sin(2 * X[:, 1]))
            y = (
                X[:, 0]
                + np.sin(2 * X[:, 1])
                + noise * np.exp(0.3 * X[:, 0])
                + treated * change(X, noise)
            )
            effect = TreatmentEffect(random_state=seed).fit(X, y, treated)
            found = {"test_anyone": effect.test_anyone(), "test": effect.test()}
            rows.append({"change": name} | {k: test.pvalue <= 0.05 for k, test in found.items()})
    show(
        "The share of logs in which each test rejects at 5%",
        pd.DataFrame(rows).groupby("change").mean(),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(__doc__, {"scorecards": scorecards, "quantiles": quantiles, "anyone": anyone})
