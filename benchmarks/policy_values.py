"""Error and coverage of policy values with discrete actions, beside the baselines."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from _common import USUAL, geometric_mean, parser, record, rmse, seeds, show, summarise
from scipy.special import ndtri

from cme import PolicyEvaluator
from evaluation.baselines import Baseline
from evaluation.simulated.classes import Classes
from evaluation.simulated.discrete import Rough, SimulatedLog, Smooth, kang_schafer

TABLES = ("vehicle", "yeast", "page-blocks", "optdigits", "letter")
LOGGERS = ("linear", "forest")
SIMULATED = ("smooth", "rough", "smooth-20000", "poor-overlap", "hidden-logger", "kang-schafer")
SIMULATED += ("slanted-hole",)
Draw = tuple[str, int, SimulatedLog, Any, float]


def slanted_hole(n: int, seed: int) -> SimulatedLog:
    """A coin picks the action, but never 1 in the 6% of rows where the sum of three columns is
    highest. There it would earn 5, and elsewhere 1: so 1.24 in all."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, 5))
    barred = X[:, :3].sum(axis=1) > 3**0.5 * ndtri(0.94)
    action = (rng.random(n) < 0.5) * ~barred * 1
    y = X[:, 0] + action * (1 + 4 * barred) + rng.standard_normal(n)
    return SimulatedLog(X, action, y, np.where(barred, 1, 0.5))


def draws(name: str, options: argparse.Namespace) -> Iterator[Draw]:
    first = options.first_seed
    if name in TABLES:
        table = pd.read_csv(options.data / "uci" / f"{name}.csv.gz").drop(
            columns="id", errors="ignore"
        )
        X = table.drop(columns="label").to_numpy(float)
        for weak in options.loggers:
            for seed in seeds(options, 30):
                if seed == first or options.new_splits:
                    classes = Classes(X, table.label, weak, seed)
                yield f"{name}, {weak}", seed, classes.draw(seed), classes.target, classes.value()
    elif name == "kang-schafer":
        for seed in seeds(options, 30):
            yield name, seed, kang_schafer(1000, seed), 1, 210.0
    elif name == "slanted-hole":
        for seed in seeds(options, 30):
            yield name, seed, slanted_hole(300 if options.quick else 2000, seed), 1, 1.24
    else:
        world = {
            "rough": Rough(seed=first),
            "poor-overlap": Smooth(n_columns=20, sharpness=4, seed=first),
            "hidden-logger": Smooth(hidden=1, seed=first),
        }.get(name, Smooth(seed=first))
        n = 300 if options.quick else 20_000 if name == "smooth-20000" else 2000
        truth = world.value(n=10_000 if options.quick else 2_000_000)
        # Coverage alone is the claim on two worlds, and it needs many runs.
        for seed in seeds(options, 200 if name in ("poor-overlap", "hidden-logger") else 30):
            yield name, seed, world.draw(n, seed), world.target, truth


def runs(name: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for world, seed, log, policy, truth in draws(name, options):
        evaluator = PolicyEvaluator(action_type="discrete", random_state=seed)
        given = log.propensity if name == "hidden-logger" else None
        estimate = evaluator.fit(log.X, log.y, log.action, given).evaluate(policy)
        yield record(estimate, truth, world=world, method="ours")
        if seed < options.first_seed + 30 and not options.ours_only:
            baseline = Baseline(random_state=seed).fit(log.X, log.y, log.action)
            for method, estimate in baseline.evaluate_methods(policy).items():
                yield record(estimate, truth, world=world, method=method)
            baseline.nuisances_.propensity = log.propensity  # keeps the fitted outcome model
            for method, estimate in baseline.evaluate_methods(
                policy, ("snips", "dr", "sndr", "ips")
            ).items():
                yield record(estimate, truth, world=world, method=f"{method}, true")


def main() -> None:
    arguments = parser(__doc__, SIMULATED + TABLES)
    arguments.add_argument("--ours-only", action="store_true", help="leave out the baselines")
    arguments.add_argument(
        "--new-splits", action="store_true", help="split each table anew for every run"
    )
    arguments.add_argument("--loggers", nargs="+", choices=LOGGERS, default=LOGGERS)
    options = arguments.parse_args()
    names = options.only or SIMULATED + (TABLES if options.data else ())
    results = pd.DataFrame([run for name in names for run in runs(name, options)])
    ours = results[results.method == "ours"]
    table = ours.groupby("world", sort=False).apply(summarise)[USUAL]
    table["reliable and wrong"] = (ours.reliable & ~ours.covers).groupby(ours.world).mean()
    show("Coverage and checks", table)
    if options.ours_only:
        return
    same = results.groupby(["world", "method"], sort=False).head(30)
    errors = same.pivot_table("error", "world", "method", rmse, sort=False)
    rivals = errors.drop(columns="ours").filter(regex="^[^,]*$")
    beside = table[["RMSE", "coverage", "reliable"]].assign(
        **{"best rival": rivals.idxmin(axis=1)},
        **{"ours over it": errors.ours / rivals.min(axis=1), "true DR": errors["dr, true"]},
    )
    beside.loc["geometric mean", "ours over it"] = geometric_mean(beside["ours over it"])
    show("Policy values, beside the best rival", beside)
    show("RMSE on the same draws; 'true' marks true propensities", errors)
    show("Bias", same.pivot_table("error", "world", "method", np.mean, sort=False))
    show("Coverage", same.pivot_table("covers", "world", "method", np.mean, sort=False))


if __name__ == "__main__":
    main()
