"""Time, peak memory and error, beside each peer on the same data.

Each contestant runs in a process of its own. Memory is the peak beyond what the data takes.
"""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
import psutil
from _common import rmse, run_parts, show
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from cme import CounterfactualMeanEmbedding, PolicyEvaluator, TreatmentEffect, mmd_test
from cme.kernels import Gaussian
from evaluation.baselines import Baseline
from evaluation.simulated.discrete import Smooth
from evaluation.simulated.effects import confounded_trial

BANDWIDTH, RIDGE = 6.0, 1e-6
Job = Callable[[], Any]


def measure(job: Job) -> tuple[dict[str, float], Any]:
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.01):
            seen.append(process.memory_info().rss)

    watcher, start = threading.Thread(target=watch, daemon=True), time.perf_counter()
    watcher.start()
    busy = time.process_time()
    result, seconds, busy = job(), time.perf_counter() - start, time.process_time() - busy
    done.set()
    return {"seconds": seconds, "CPU seconds": busy, "MiB": (max(seen) - seen[0]) / 2**20}, result


def apart(options: argparse.Namespace, contestant: Callable[..., Any], *arguments: Any) -> Any:
    if options.quick:
        return contestant(*arguments)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(contestant, *arguments).result()


def versus(title: str, ours: dict[str, float], peer: dict[str, float], name: str) -> None:
    table = pd.DataFrame([ours, peer], index=pd.Index(["ours", name], name="who"))
    table.loc["peer / ours"] = table.iloc[1] / table.iloc[0]
    show(title, table)


def against_products(n: int, rank: int, turns: int) -> pd.DataFrame:
    """The low-rank fit and a float32 matrix product take turns, since a shared machine's speed
    drifts. The fit is credited with ΦᵀΦ's n·rank² operations alone."""
    rng, size = np.random.default_rng(0), 3 * rank
    X, y = rng.standard_normal((n, 20)), rng.standard_normal(n)
    A, B = rng.standard_normal((2, size, size), "float32")
    model = CounterfactualMeanEmbedding(Gaussian(BANDWIDTH), None, RIDGE, rank, random_state=0)
    jobs = {"fit": lambda: model.fit(X, y), "product": lambda: A @ B}
    seconds = [
        {name: measure(job)[0]["seconds"] for name, job in jobs.items()} for _ in range(turns)
    ]
    rates = np.array([n * rank**2, 2 * size**3]) / 1e9 / pd.DataFrame(seconds)
    rates["share"] = rates["fit"] / rates["product"]
    return rates.agg(["min", "median", "max"]).rename_axis("of the turns")


def regression(
    who: str, n: int, rank: int | None, landmarks: np.ndarray | None = None
) -> tuple[dict[str, float], np.ndarray | None]:
    """The cost and the error; and our landmarks, to be given to the peer, since their draw moves
    the error by several percent."""
    world, gamma = Smooth(20), 0.5 / BANDWIDTH**2
    X = world.contexts(n + 2000, np.random.default_rng(0))
    mean = world.means(X)[:, 0]
    y = mean + np.random.default_rng(1).standard_normal(len(X))
    model: Any = CounterfactualMeanEmbedding(Gaussian(BANDWIDTH), None, RIDGE, rank, bool(rank), 0)
    if who == "peer" and rank:
        features = Nystroem(gamma=gamma, n_components=rank).fit(landmarks)
        model = make_pipeline(FrozenEstimator(features), Ridge(n * RIDGE))
    elif who == "peer":
        model = KernelRidge(n * RIDGE, kernel="rbf", gamma=gamma)
    cost = measure(lambda: model.fit(X[:n], y[:n]))[0]
    cost["RMSE"] = rmse(model.predict(X[n:]) - mean[n:])
    return cost, model.solver_.columns.points if who == "ours" else None


def solves(options: argparse.Namespace) -> None:
    n, rank, exact = (2000, 50, 300) if options.quick else (200_000, 1000, 8000)
    ours, landmarks = apart(options, regression, "ours", n, rank)
    peer = apart(options, regression, "peer", n, rank, landmarks)[0]
    fits = {f"{n:,} rows at rank {rank:,}, ours": ours, "the same by Nystroem and Ridge": peer}
    for who, name in ("ours", f"{exact:,} rows exactly, ours"), ("peer", "the same by KernelRidge"):
        fits[name] = apart(options, regression, who, exact, None)[0]
    show("The embedding's solves, on 20 columns", pd.DataFrame(fits).T.rename_axis("fit"))


def rate(options: argparse.Namespace) -> None:
    n, rank, turns = (2000, 50, 1) if options.quick else (200_000, 1000, 9)
    show("GFLOP/s", apart(options, against_products, n, rank, turns))


def evaluation(who: str, n: int, n_actions: int, seed: int = 0) -> dict[str, float]:
    world = Smooth(20 if n > 2000 else 6, n_actions)
    log, truth = world.draw(n, seed), world.value(n=min(1000 * n, 40_000_000 // n_actions))
    policy = world.target(log.X)
    model = (
        PolicyEvaluator(action_type="discrete", random_state=0)
        if who == "ours"
        else Baseline("dr", 0)
    )
    cost, estimate = measure(lambda: model.fit(log.X, log.y, log.action).evaluate(policy))
    return cost | {"error": abs(estimate.value - truth), "sampling error": estimate.sampling_error}


def evaluations(options: argparse.Namespace) -> None:
    n, k = (300, 3) if options.quick else (1_000_000, 10)
    ours, peer = (apart(options, evaluation, who, n, k) for who in ("ours", "peer"))
    versus(f"A default evaluation: {n:,} rows, {k} actions", ours, peer, "DR, fitted propensities")


def small(options: argparse.Namespace) -> None:
    """The two take turns in one process, after a first run each that loads their modules."""
    n, count = (200, 1) if options.quick else (2000, 11)
    runs = [[evaluation(who, n, 4, seed) for who in ("ours", "peer")] for seed in range(count)]
    ours, peer = (pd.DataFrame(side[-10:]).median().to_dict() for side in zip(*runs, strict=True))
    versus(f"{n:,} rows, 4 actions; medians", ours, peer, "DR, fitted propensities")


def steps(n: int, n_columns: int, n_policies: int) -> dict[str, float]:
    world = Smooth(n_columns, 4)
    log, evaluator = world.draw(n, 0), PolicyEvaluator(random_state=0)
    cuts = np.linspace(-1, 1, n_policies)
    rules = {cut: np.where(log.X[:, 0] > cut, 3, log.X[:, 1] > 0) for cut in cuts}
    jobs = {
        "fit": lambda: evaluator.fit(log.X, log.y, log.action),
        "first policy": lambda: evaluator.evaluate(world.target),
        f"{n_policies} more": lambda: evaluator.evaluate_many(rules),
    }
    return {name: measure(job)[0]["seconds"] for name, job in jobs.items()}


def widths(options: argparse.Namespace) -> None:
    shapes = [(200, 60, 2)] if options.quick else [(10_000, 20, 100), (4000, 2000, 100)]
    rows = [{"rows": s[0], "columns": s[1]} | apart(options, steps, *s) for s in shapes]
    show("Seconds for each step; the first policy includes the overlap checks", pd.DataFrame(rows))


def sizes(options: argparse.Namespace) -> None:
    shapes = [(100_000, 10), (200_000, 1000)]
    rows = [
        {"rows": n, "actions": k} | apart(options, evaluation, "ours", n, k)
        for n, k in ([(300, 3)] if options.quick else shapes)
    ]
    show("A default evaluation at each size", pd.DataFrame(rows))


def quantiles(n: int) -> dict[str, float]:
    log, effect = confounded_trial(n, "spread", 0), TreatmentEffect(random_state=0)
    return measure(lambda: effect.fit(log.X, log.y, log.action).quantile_effects([0.1, 0.5, 0.9]))[
        0
    ]


def distributions(options: argparse.Namespace) -> None:
    n = 300 if options.quick else 100_000
    show(f"Quantile effects on {n:,} rows", pd.DataFrame([apart(options, quantiles, n)]))
    A, B = np.random.default_rng(0).standard_normal((2, 50 if options.quick else 4000, 5))
    ranks = {"default": "auto", "exact": None}
    times = {
        name: measure(lambda r=rank: mmd_test(A, B, 0, rank=r))[0]["seconds"]
        for name, rank in ranks.items()
    }
    if importlib.util.find_spec("hyppo") and not options.quick:
        from hyppo.ksample import MMD

        # Its time is linear in the permutations, and all 1,000 would take too long.
        MMD().test(A[:50], B[:50], reps=2, auto=False)
        few, more = (
            measure(lambda r=r: MMD().test(A, B, reps=r, auto=False))[0]["seconds"] for r in (1, 5)
        )
        times["hyppo, extended from 1 and 5 permutations"] = few + (more - few) / 4 * 999
    show(
        f"Seconds for mmd_test, 1,000 permutations of {len(A):,} + {len(B):,} rows",
        pd.DataFrame([times]),
    )


if __name__ == "__main__":
    parts = {"solves": solves, "evaluation": evaluations, "small": small, "widths": widths}
    run_parts(__doc__, parts | {"rate": rate, "sizes": sizes, "distributions": distributions})
