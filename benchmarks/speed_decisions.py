"""Time and memory of personal effects, trees and episodes, at the usual size and at ten times it,
beside EconML (if it is installed) and fitted Q evaluation by boosting."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Callable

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
        "episodes": part(episodes, 20_000, "fitted Q by boosting"),
    }
    run_parts(__doc__, parts)
