"""Time and memory of personal effects, trees and episodes, at the usual size and at ten times it,
beside EconML (if it is installed) and fitted Q evaluation by boosting."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from _common import run_parts, show
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from speed import apart, measure

from cme import PolicyLearner, SequentialEvaluator, TreatmentEffect
from evaluation.episode_baselines import EpisodeBaselines
from evaluation.simulated.control import Boat
from evaluation.simulated.decisions import Customers
from evaluation.simulated.personal import WORLDS

Costs = dict[str, float]


def _nuisances() -> tuple[HistGradientBoostingRegressor, LogisticRegression]:
    """Those that EconML gets in the benchmark of errors."""
    return HistGradientBoostingRegressor(
        max_depth=3, max_iter=80, max_bins=63
    ), LogisticRegression()


def personal(ours: bool, n: int) -> Costs:
    log = WORLDS["Nie-Wager B"].draw(n, 0)
    if ours:
        effect = TreatmentEffect(random_state=0)
        return measure(lambda: effect.fit(log.X, log.y, log.action).predict_interval(log.X))[0]
    from econml.dml import CausalForestDML

    outcome, treatment = _nuisances()
    forest = CausalForestDML(
        model_y=outcome, model_t=treatment, discrete_treatment=True, cv=3, min_samples_leaf=n // 100
    )
    return measure(lambda: forest.fit(log.y, log.action, X=log.X).effect_interval(log.X))[0]


def tree(ours: bool, n: int) -> Costs:
    log = Customers().draw(n, 0)
    if ours:
        learner = PolicyLearner(policy="tree", max_depth=2, random_state=0)
        return measure(lambda: learner.fit(log.X, log.y, log.action))[0]
    from econml.policy import DRPolicyTree

    X, (outcome, treatment) = pd.get_dummies(log.X, dtype=float), _nuisances()
    X = ((X - X.mean()) / X.std()).fillna(0)
    peer = DRPolicyTree(model_regression=outcome, model_propensity=treatment, max_depth=2, cv=3)
    return measure(lambda: peer.fit(log.y, log.action, X=X))[0]


def depths(options: argparse.Namespace) -> None:
    log, rows = Customers().draw(200 if options.quick else 20_000, 0), []
    for depth in (3,) if options.quick else (4, 6):
        learner = PolicyLearner(policy="tree", max_depth=depth, random_state=0)
        learner.set_params(cost={"call": 0.2, "email": 0.05}, budget=0.03)
        fit = partial(learner.fit, log.X, log.y, log.action)
        rows.append({"depth": depth} | measure(fit)[0])
    show("Trees within a budget", pd.DataFrame(rows))


def commands(options: argparse.Namespace) -> None:
    """Each job is a process of its own, so its imports count."""
    if options.quick:
        return
    world, cme = Customers(), "-m evaluation.cli"
    log, X = world.draw(100_000, 0), world.contexts(500_000, np.random.default_rng(1))
    learn = f"{cme} learn log.csv --context {','.join(X)} --action action --outcome y"
    jobs = {
        "learn, with its report": f"{learn} --save kernel.cme --report rule.html",
        "learn a tree, with its report": f"{learn} --tree 2 --save tree.cme --report rule.html",
        "start pandas": "-c 'import pandas'",
        "apply, 10 rows": f"{cme} apply kernel.cme ten.csv --out out.csv",
        "pandas reads and writes": """-c 'import pandas; pandas.read_csv("new.csv").to_csv("a")'""",
        "apply, 500,000 rows": f"{cme} apply kernel.cme new.csv --out out.csv",
        "apply a tree, 500,000 rows": f"{cme} apply tree.cme new.csv --out out.csv",
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        log.X.assign(action=log.action, y=log.y).to_csv(f"{folder}/log.csv", index=False)
        X.to_csv(f"{folder}/new.csv", index=False)
        X[:10].to_csv(f"{folder}/ten.csv", index=False)
        for name, job in jobs.items():
            before, command = os.times(), [sys.executable, *shlex.split(job)]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            rows.append({"job": name, "CPU seconds": sum(os.times()[2:4]) - sum(before[2:4])})
    show("The commands", pd.DataFrame(rows))


def episodes(ours: bool, n: int) -> Costs:
    world = Boat()
    log = world.draw(n // world.horizon, 0)
    policy, columns = world.toward_best(0.3)(log.X), {"X": log.X, "y": log.y, **log.roles()}
    if ours:
        evaluator = SequentialEvaluator(world.horizon, random_state=0)
        return measure(lambda: evaluator.fit(**columns).evaluate(policy))[0]
    return measure(lambda: EpisodeBaselines(**columns, horizon=world.horizon).fitted_q(policy))[0]


def part(job: Callable[[bool, int], Costs], n: int, peer: str) -> Callable[..., None]:
    def run(options: argparse.Namespace) -> None:
        missing = "EconML" in peer and not importlib.util.find_spec("econml")
        names = ["ours"] if missing or options.quick else ["ours", peer]
        rows = [
            {"who": who, "rows": size} | apart(options, job, who == "ours", size)
            for who in names
            for size in ([400] if options.quick else [n, 10 * n])
        ]
        show(job.__name__.capitalize(), pd.DataFrame(rows))

    return run


if __name__ == "__main__":
    parts = {
        "personal": part(personal, 5_000, "EconML's CausalForestDML"),
        "trees": part(tree, 5_000, "EconML's DRPolicyTree"),
        "depths": depths,
        "commands": commands,
        "episodes": part(episodes, 20_000, "fitted Q by boosting"),
    }
    run_parts(__doc__, parts)
