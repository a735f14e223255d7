"""Adaptive logs: the best action against the worst, adjusted for the time."""

from __future__ import annotations

import argparse

import numpy as np
import pandas as pd
from _common import USUAL, record, rmse, run_parts, seeds, show, summarise

from cme import PolicyEvaluator
from evaluation.simulated.bandits import Bandit

WORLDS = {
    "Thompson, drift": Bandit(),
    "Thompson, no drift": Bandit(drift=0),
    "ε-greedy, drift": Bandit(method="greedy", exploration=0.1),
    "ε-greedy, no drift": Bandit(method="greedy", exploration=0.1, drift=0),
}


def unweighted(log: pd.DataFrame) -> float:
    """Doubly robust with the true propensities, and a linear model with a level for each day."""
    design = np.c_[np.eye(3)[log.action], log[["x0", "x1"]], pd.get_dummies(log.day)].astype(float)
    slopes = np.linalg.lstsq(design, log.y)[0]
    weights = (1.0 * (log.action == 2) - (log.action == 0)) / log.propensity
    return float(slopes[2] - slopes[0] + np.mean(weights * (log.y - design @ slopes)))


def errors(options: argparse.Namespace) -> None:
    rows = []
    for name, world in list(WORLDS.items())[: 1 if options.quick else None]:
        truth = world.effects[2] - world.effects[0]
        for seed in seeds(options, 100):
            log = world.draw(900 if options.quick else 9_000, seed)
            evaluator = PolicyEvaluator(random_state=seed)
            evaluator.fit(log[["x0", "x1"]], log.y, log.action, time=log.day)
            plain = unweighted(log) - truth
            rows.append(record(evaluator.compare(2, 0), truth, world=name, plain=plain))
    runs = pd.DataFrame(rows).groupby("world", sort=False)
    table = runs.apply(summarise)[USUAL]
    table["RMSE unweighted"] = runs.plain.agg(rmse)
    show("The best action against the worst", table)


if __name__ == "__main__":
    run_parts(__doc__, {"errors": errors})
