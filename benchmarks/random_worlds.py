"""Random confounded tables: error over the limit, coverage and time, beside LightGBM.

The limit is the standard error of the doubly robust score with the true model and propensities.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from _common import parser, record, rmse, seeds, show
from _lightgbm import doubly_robust_lightgbm
from speed import apart, measure
from threadpoolctl import threadpool_limits

from cme import Estimate, PolicyEvaluator, TreatmentEffect
from evaluation.simulated.discrete import SimulatedLog
from evaluation.simulated.random_worlds import DOSE_SHIFT, RandomWorld
from evaluation.simulated.shapes import HELD_BACK, INTRICATE

RUNS = {2_000: 100, 20_000: 40, 200_000: 14, 1_000_000: 6}  # for each kind of action
PEER_RUNS = {2_000: 8, 20_000: 8, 200_000: 3, 1_000_000: 3}  # the first so many of them
TIMED_RUNS = {2_000: 6, 20_000: 6, 200_000: 3, 1_000_000: 2}
KINDS = "two", "several", "dose"
OTHER_SHAPES = {"usual": (), "held-back": HELD_BACK, "intricate": INTRICATE}
QUICK_ROWS = 300


def world_of(kind: str, seed: int, shapes: str = "usual") -> RandomWorld:
    """Each kind has worlds of its own. Several actions are 3 to 10."""
    n_actions = {"two": 2, "several": 3 + seed % 8, "dose": None}[kind]
    return RandomWorld(len(KINDS) * seed + KINDS.index(kind), n_actions, OTHER_SHAPES[shapes])


def ours(log: SimulatedLog, seed: int = 0) -> Estimate:
    warnings.simplefilter("ignore")
    if log.action.dtype.kind == "f":
        evaluator = PolicyEvaluator(random_state=seed).fit(log.X, log.y, log.action)
        return evaluator.compare(log.action + DOSE_SHIFT)
    effect = TreatmentEffect(random_state=seed).fit(log.X, log.y, log.action)
    return effect.effect(log.action.max(), 0)


def peer(log: SimulatedLog, n_folds: int = 2, threads: int | None = None) -> tuple[float, float]:
    return doubly_robust_lightgbm(log.X, log.y, log.action, n_folds=n_folds, threads=threads)


def one_run(options: argparse.Namespace, job: tuple[int, str, int]) -> list[dict[str, Any]]:
    """On one thread. Errors are in units of the limit."""
    n, kind, seed = job
    with threadpool_limits(1):
        world = world_of(kind, seed, options.shapes)
        log, truth = world.draw(n), world.truth(n)
        labels = {"rows": n, "actions": kind, "seed": seed}
        rows = [record(ours(log, seed), truth.effect, **labels, method="ours")]
        error = world.oracle(n) - truth.effect
        found = {"error": error, "stderr": truth.limit, "covers": abs(error) < 1.96 * truth.limit}
        rows.append(labels | found | {"method": "true model", "reliable": True})
        is_compared = kind != "dose" and seed < options.first_seed + PEER_RUNS.get(n, 3)
        for n_folds in options.peer_folds if is_compared else ():
            value, stderr = peer(log, n_folds, threads=1)
            error = value - truth.effect
            found = {"error": error, "stderr": stderr, "covers": abs(error) < 1.96 * stderr}
            rows.append(labels | found | {"method": f"LightGBM, {n_folds} folds", "reliable": True})
    return [row | {name: row[name] / truth.limit for name in ("error", "stderr")} for row in rows]


def summary(runs: pd.DataFrame) -> pd.Series:
    return pd.Series(
        {
            "runs": len(runs),
            "RMSE": rmse(runs.error),
            "stderr": runs.stderr.mean(),
            "reliable": runs.reliable.mean(),
            "coverage if reliable": runs.covers[runs.reliable].mean() if runs.reliable.any() else 0,
        }
    )


def errors(options: argparse.Namespace) -> None:
    jobs = [
        (n, kind, seed)
        for n in options.rows
        for kind in options.kinds
        for seed in seeds(options, RUNS.get(n, 30))
    ]
    run = partial(one_run, options)
    if options.quick:
        found = list(map(run, jobs))
    else:
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            found = list(pool.map(run, jobs))
    runs = pd.DataFrame([row for rows in found for row in rows])
    if options.save:
        runs.to_csv(options.save, index=False)
    by_kind = runs[runs.method == "ours"].groupby(["rows", "actions"], sort=False)
    show("Our error by kind of action", by_kind.apply(summary))
    labels = runs[runs.actions != "dose"]
    if len(labels):
        show("Error over the limit", labels.groupby(["rows", "method"]).apply(summary))


def turns(options: argparse.Namespace, n: int, kind: str) -> Iterator[dict[str, Any]]:
    for seed in seeds(options, TIMED_RUNS.get(n, 3)):
        log = world_of(kind, seed).draw(n)
        ours_took, peer_took = (measure(partial(who, log))[0]["seconds"] for who in (ours, peer))
        time.sleep(0.2)  # the peer's threads spin on for a moment
        yield {"rows": n, "actions": kind, "ours": ours_took, "LightGBM": peer_took}


def speed(options: argparse.Namespace) -> None:
    """The two take turns in one process with the same cores, after a run that loads their code."""
    for who in ours, peer:
        who(world_of("two", 0).draw(QUICK_ROWS))
    kinds = [kind for kind in options.kinds if kind != "dose"]
    runs = pd.DataFrame([t for n in options.rows for k in kinds for t in turns(options, n, k)])
    table = runs.groupby(["rows", "actions"], sort=False).mean()
    show("Mean seconds, checks included", table.assign(ratio=table.LightGBM / table.ours))


def peak(n: int, kind: str, seed: int) -> dict[str, Any]:
    log = world_of(kind, seed).draw(n)
    return {"actions": kind, "columns": log.X.shape[1]} | measure(partial(ours, log))[0]


def memory(options: argparse.Namespace) -> None:
    n = options.rows[-1]
    rows = [apart(options, peak, n, kind, s) for kind in options.kinds for s in seeds(options, 3)]
    show(f"Peak memory beyond the data, at {n:,} rows", pd.DataFrame(rows))


def crowded(n: int, seed: int) -> dict[str, float]:
    """Seconds with every core, and then with this process's threads all moved onto one."""
    log, cores = world_of("two", seed).draw(n), os.sched_getaffinity(0)
    ours(log)
    found = {"free": measure(partial(ours, log))[0]["seconds"]}
    for allowed in {min(cores)}, cores:
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):  # the thread has just ended
                os.sched_setaffinity(int(thread.name), allowed)
        found.setdefault("on one core", measure(partial(ours, log))[0]["seconds"])
    return found


def sharing(options: argparse.Namespace) -> None:
    if not hasattr(os, "sched_setaffinity"):
        return
    rows = [{"rows": n} | apart(options, crowded, n, options.first_seed) for n in options.rows[:3]]
    table = pd.DataFrame(rows)
    show("Sharing one core", table.assign(ratio=table["on one core"] / table.free))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (errors, speed, memory, sharing)}
    arguments = parser(__doc__, parts)
    arguments.add_argument("--rows", type=int, nargs="+", default=list(RUNS))
    arguments.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS[:2])
    arguments.add_argument(
        "--shapes", choices=OTHER_SHAPES, default="usual", help="of half the terms"
    )
    arguments.add_argument("--peer-folds", type=int, nargs="*", default=[2])
    arguments.add_argument("--save", type=Path, help="a CSV file for every run's error")
    chosen = arguments.parse_args()
    if chosen.quick:
        chosen.rows, chosen.kinds = [QUICK_ROWS], KINDS
    for name in chosen.only or parts:
        parts[name](chosen)
