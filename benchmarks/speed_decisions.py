"""CPU seconds of the learners and the commands, each beside a peer or beside itself at another
size. EconML's figures are left empty unless it is installed."""

from __future__ import annotations

import argparse
import compileall
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pandas as pd
from _common import parser, show
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression

import cme
import evaluation
from cme import (
    InstrumentalEffect,
    PolicyLearner,
    SequentialEvaluator,
    SequentialLearner,
    TreatmentEffect,
)
from evaluation.episode_baselines import EpisodeBaselines
from evaluation.simulated.control import Boat
from evaluation.simulated.decisions import Customers
from evaluation.simulated.hidden_causes import demand
from evaluation.simulated.personal import WORLDS

Job = Callable[[], object]
TURNS, LONG_SECONDS = 3, 8  # a pair of jobs gets no further turn once it has taken so long
# The models that EconML gets in the benchmark of errors.
BOOSTING = HistGradientBoostingRegressor(max_depth=3, max_iter=80, max_bins=63)
LOGISTIC = LogisticRegression()


class Pair(NamedTuple):
    """A `job`, and the `other` that it is set beside, if that can be run."""

    name: str
    job: Job
    other_name: str
    other: Job | None


def personal(n: int) -> Pair:
    log = WORLDS["Nie-Wager B"].draw(n, 0)

    def ours() -> object:
        return TreatmentEffect(random_state=0).fit(log.X, log.y, log.action).predict_interval(log.X)

    def forest() -> object:
        from econml.dml import CausalForestDML

        peer = CausalForestDML(model_y=BOOSTING, model_t=LOGISTIC, discrete_treatment=True, cv=3)
        peer.min_samples_leaf = n // 100
        return peer.fit(log.y, log.action, X=log.X).effect_interval(log.X)

    name = f"Personal effects with intervals, {n:,} rows"
    return Pair(name, ours, "`CausalForestDML`", forest if find_spec("econml") else None)


def tree(n: int) -> Pair:
    log = Customers().draw(n, 0)
    X = pd.get_dummies(log.X, dtype=float)
    X = ((X - X.mean()) / X.std()).fillna(0)

    def theirs() -> object:
        from econml.policy import DRPolicyTree

        peer = DRPolicyTree(model_regression=BOOSTING, model_propensity=LOGISTIC, max_depth=2, cv=3)
        return peer.fit(log.y, log.action, X=X)

    learner = PolicyLearner(policy="tree", max_depth=2, random_state=0)
    ours = partial(learner.fit, log.X, log.y, log.action)
    name = f"A tree of depth 2, {n:,} rows"
    return Pair(name, ours, "`DRPolicyTree`", theirs if find_spec("econml") else None)


def deep_tree(n: int) -> Pair:
    log = Customers().draw(n, 0)

    def fit(depth: int) -> object:
        learner = PolicyLearner(policy="tree", max_depth=depth, random_state=0)
        learner.set_params(cost={"call": 0.2, "email": 0.05}, budget=0.03)
        return learner.fit(log.X, log.y, log.action)

    name = f"A tree of depth 6 within a budget, {n:,} rows"
    return Pair(name, partial(fit, 6), "depth 4", partial(fit, 4))


def instrument(n: int) -> Pair:
    def job(rows: int) -> Job:
        log, model = demand(rows, 0), InstrumentalEffect(random_state=0)
        columns = {name: value for name, value in vars(log).items() if name != "truth"}
        return lambda: model.fit(**columns).dose_response(np.linspace(10, 25, 7))

    return Pair(f"An instrument for a dose, {n:,} rows", job(n), f"{n // 10:,} rows", job(n // 10))


def episode_learner(steps: int) -> Pair:
    def job(length: int) -> Job:
        log = Boat(horizon=length).draw(20, 0)
        return partial(SequentialLearner(random_state=0).fit, log.X, log.y, **log.roles())

    name = f"The sequential learner, 20 episodes of {steps:,} steps"
    return Pair(name, job(steps), f"{steps // 10:,} steps", job(steps // 10))


def returns(n: int) -> Pair:
    world = Boat()
    log = world.draw(n // world.horizon, 0)
    policy, columns = world.toward_best(0.3)(log.X), {"X": log.X, "y": log.y, **log.roles()}
    evaluator = SequentialEvaluator(world.horizon, random_state=0)
    return Pair(
        f"A return over episodes, {n:,} rows",
        lambda: evaluator.fit(**columns).evaluate(policy),
        "fitted Q by boosting",
        lambda: EpisodeBaselines(**columns, horizon=world.horizon).fitted_q(policy),
    )


def commands(folder: str) -> list[Pair]:
    """Each job is a process of its own, so its imports count. The first stores the rule."""
    for package in cme, evaluation:  # as an install does, and as the peers are
        compileall.compile_dir(package.__path__[0], quiet=2)
    world = Customers()
    log, X = world.draw(100_000, 0), world.contexts(500_000, np.random.default_rng(1))
    log.X.assign(action=log.action, y=log.y).to_csv(f"{folder}/log.csv", index=False)
    X.to_csv(f"{folder}/new.csv", index=False)
    X[:10].to_csv(f"{folder}/ten.csv", index=False)

    def python(arguments: str) -> Job:
        line = [sys.executable, *shlex.split(arguments)]
        return partial(subprocess.run, line, cwd=folder, check=True, capture_output=True)

    roles = f"--context {','.join(X)} --action action --outcome y"
    return [
        Pair(
            "`cme learn` with its report, 100,000 rows",
            python(f"-m evaluation.cli learn log.csv {roles} --save rule.cme --report rule.html"),
            "importing its libraries",
            python("-c 'import pandas, sklearn.ensemble, matplotlib.figure'"),
        ),
        Pair(
            "`cme apply`, 10 rows",
            python("-m evaluation.cli apply rule.cme ten.csv --out out.csv"),
            "starting pandas",
            python("-c 'import pandas'"),
        ),
        Pair(
            "`cme apply`, 500,000 rows",
            python("-m evaluation.cli apply rule.cme new.csv --out out.csv"),
            "pandas reads and writes the file",
            python("""-c 'import pandas; pandas.read_csv("new.csv").to_csv("copy.csv")'"""),
        ),
    ]


def seconds(job: Job | None) -> float:
    """The CPU seconds of this process and its children."""
    if job is None:
        return np.nan
    before = sum(os.times()[:4])
    job()
    return sum(os.times()[:4]) - before


def timed(pair: Pair, turns: int) -> dict[str, object]:
    """The least time of each job. They take turns, since a shared machine's speed drifts."""
    times: list[list[float]] = []
    while len(times) < turns and np.nansum(times) < LONG_SECONDS:
        times.append([seconds(pair.job), seconds(pair.other)])
    own, other = np.min(times, axis=0).round(2)
    row = {"job": pair.name, "CPU seconds": own, "beside": pair.other_name}
    return row | {"its CPU seconds": other, "ratio": round(own / other, 2)}


def main(options: argparse.Namespace) -> None:
    sizes: dict[Callable[[int], Pair], list[int]] = {
        personal: [5_000, 50_000],
        tree: [5_000, 50_000],
        deep_tree: [20_000],
        instrument: [200_000],
        episode_learner: [1_000],
        returns: [20_000, 200_000],
    }
    if options.quick:
        sizes = {personal: [200], tree: [200], instrument: [200], episode_learner: [10]}
    asked = options.only or PARTS
    pairs = [make(n) for make, each in sizes.items() if make.__name__ in asked for n in each]
    with tempfile.TemporaryDirectory() as folder:
        if options.quick:
            pairs = [pair._replace(other=None) for pair in pairs]
        elif "commands" in asked:
            pairs += commands(folder)
        rows = [timed(pair, turns=1 if options.quick else TURNS) for pair in pairs]
    show("Speed", pd.DataFrame(rows))


PARTS = "personal", "tree", "deep_tree", "instrument", "episode_learner", "returns", "commands"

if __name__ == "__main__":
    main(parser(__doc__, PARTS).parse_args())
