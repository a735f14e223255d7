"""What each part of the one-step estimator earns: the same logs, with that part taken out."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from _common import geometric_mean, record, rmse, run_parts, seeds, show

from cme import PolicyEvaluator, PolicyLearner, TreatmentEffect
from cme.features.link import Link
from cme.nuisance.levels import LevelFit
from evaluation.simulated.classes import Classes
from evaluation.simulated.discrete import Rough, SimulatedLog, Smooth, kang_schafer
from evaluation.simulated.doses import dose_curve, dose_curve_truth
from evaluation.simulated.random_worlds import RandomWorld
from evaluation.simulated.slates import Recommender

SEARCH = "cme.features.search."


def finding_nothing(name: str) -> Any:
    return lambda: patch(SEARCH + name, return_value={})


FITS = {
    "nothing": nullcontext,
    "curves": finding_nothing("screens.curves"),
    "pairs": finding_nothing("screens.pair_tests"),
    "triples": finding_nothing("screens.triples"),
    "growth": finding_nothing("screens.grown"),
    "directions": finding_nothing("directions.Pursuit.candidates"),
    "finer knots": finding_nothing("rounds.finer"),
    "moved cuts": finding_nothing("rounds.moved_cuts"),
    "level effects": lambda: patch("cme.nuisance.terms.fit_levels", return_value=LevelFit()),
    "the action's search": lambda: patch(SEARCH + "rounds._contrast", return_value=None),
    "the full Gaussian": lambda: patch("cme.nuisance.kernel.finds_more", return_value=False),
    "sigmoid": lambda: patch.object(Link, "fit", return_value=Link()),
}
# These need no new fit.
ANSWERS = {
    "propensities": lambda: patch("cme.nuisance.question.MOST_MATCHES", -np.inf),
    "summaries": lambda: patch("cme.nuisance.weights.FEW_ROWS", np.inf),
    "allowance": lambda: patch("cme.inference.bias.Allowance.for_bias", return_value=0.0),
}
SMALL_LOG_FITS = "nothing", "the full Gaussian", "sigmoid"
TABLES = {"vehicle": "linear", "yeast": "forest", "page-blocks": "linear"}


def logs(
    options: argparse.Namespace, seed: int
) -> Iterator[tuple[str, SimulatedLog, Any, float, Any]]:
    """A name, a log, a policy, its true value, and any item features."""
    yield "Kang–Schafer", kang_schafer(100 if options.quick else 1000, seed), 1, 210.0, None
    if options.quick:
        return
    for name, world in ("smooth", Smooth(seed=seed)), ("rough", Rough(seed=seed)):
        yield name, world.draw(2000, seed), world.target, world.value(n=200_000), None
    dose, shop = (-0.25, 0.5, 1.25)[seed % 3], Recommender(seed)
    yield "doses", dose_curve(1000, seed, 20), dose, dose_curve_truth(dose), None
    yield "slates", shop.draw(2000, 0.3, seed), shop.target, shop.value(repeats=500), shop.items
    for name, weak in TABLES.items() if options.data else ():
        table = pd.read_csv(options.data / "uci" / f"{name}.csv.gz")
        X = table.drop(columns=["id", "label"], errors="ignore").to_numpy(float)
        classes = Classes(X, table.label, weak, seed)
        yield name, classes.draw(seed), classes.target, classes.value(), None


def values(options: argparse.Namespace) -> None:
    rows = []
    for seed in seeds(options, 30):
        for world, log, policy, truth, items in logs(options, seed):
            for part in SMALL_LOG_FITS:
                evaluator = PolicyEvaluator(random_state=seed, slate_kernel="mean")
                with FITS[part]():
                    evaluator.fit(log.X, log.y, log.action, item_features=items)
                more = ANSWERS if part == "nothing" else {}
                for name, lacking in ({part: nullcontext} | more).items():
                    with lacking():
                        rows.append(
                            record(evaluator.evaluate(policy), truth, world=world, part=name)
                        )
    runs = pd.DataFrame(rows)
    errors = runs.pivot_table("error", "part", "world", rmse, sort=False)
    errors /= errors.loc["nothing"]
    errors["geometric mean"] = errors.apply(geometric_mean, axis=1)
    errors["coverage"] = runs.groupby("part").covers.mean()
    show("RMSE without each part, over that with all", errors)
    show("Coverage", runs.pivot_table("covers", "part", "world", sort=False))


def search(options: argparse.Namespace) -> None:
    """The error is taken from the true score's mean on the same log, which takes out its noise."""
    rows, n = [], 200 if options.quick else 10_000
    for seed in seeds(options, 30):
        world = RandomWorld(seed)
        log, limit = world.draw(n), world.truth(n).limit
        for part, without in FITS.items():
            with without():
                found = TreatmentEffect(random_state=seed).fit(log.X, log.y, log.action).effect_
            rows.append({"without": part, "error": (found.value - world.oracle(n)) / limit})
    errors = pd.DataFrame(rows).pivot_table("error", "without", aggfunc=rmse, sort=False)
    show("Random worlds: root mean square distance from the oracle, over the limit", errors)


def learning(options: argparse.Namespace) -> None:
    rows = []
    for seed in seeds(options, 10):
        for name, world in ("smooth", Smooth(seed=seed)), ("rough", Rough(seed=seed)):
            log, X = world.draw(200 if options.quick else 5000, seed), world.draw(5000, 2**31).X
            for part in ["nothing"] if options.quick else SMALL_LOG_FITS[:2]:
                with FITS[part]():
                    learner = PolicyLearner(random_state=seed).fit(log.X, log.y, log.action)
                earned = world.means(X)[np.arange(len(X)), learner.predict(X)]
                regret = np.mean(world.means(X).max(axis=1) - earned)
                rows.append({"world": name, "part": part, "regret": regret})
    show(
        "The learner's regret",
        pd.DataFrame(rows).pivot_table("regret", "part", "world", sort=False),
    )


if __name__ == "__main__":
    run_parts(__doc__, {"search": search, "values": values, "learning": learning})
