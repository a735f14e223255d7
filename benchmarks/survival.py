"""Times to an event: error and coverage on censored worlds, speed, and real studies (with --data).

The part `peer` runs grf's causal survival forest in R, and only when --only names it.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from functools import cache

import numpy as np
import pandas as pd
from _common import USUAL, record, run_parts, seeds, show, summarise
from _rscript import as_numbers, run_r

from cme import SurvivalEffect
from evaluation.simulated.censored import HORIZON, CensoredLog, CensoredWorld, FirstEvents

WORLDS = {
    "censored": {},
    "censored, no effect": {"has_effect": False},
    "random": {"is_random": True},
}
DAYS = 365.25
FOREST = f"""
forest <- causal_survival_forest(data[-(1:3)], data$time, data$treatment, data$event,
    target = "RMST", horizon = {HORIZON}, num.threads = 1, seed = 1);
average_treatment_effect(forest)
"""


@cache
def _fixed_truth(has_effect: bool) -> FirstEvents:
    return CensoredWorld(0, has_effect=has_effect).truth()


def _truth(world: CensoredWorld) -> FirstEvents:
    return world.truth(100_000) if world.is_random else _fixed_truth(world.has_effect)


def _fit(log: CensoredLog, seed: int) -> tuple[SurvivalEffect, float]:
    """The fit, and the CPU seconds that it takes to give the restricted mean."""
    start = time.process_time()
    model = SurvivalEffect(HORIZON, random_state=seed)
    model.fit(log.X, log.time, event=log.event, treatment=log.treatment).effect()
    return model, time.process_time() - start


def _worlds(options: argparse.Namespace, runs: int) -> Iterator[tuple[str, CensoredWorld]]:
    for name in list(WORLDS)[: 1 if options.quick else None]:
        for seed in seeds(options, runs):
            yield name, CensoredWorld(seed, **WORLDS[name])


def errors(options: argparse.Namespace, n: int = 2_000, runs: int = 100) -> None:
    rows, whole = [], []
    for name, world in _worlds(options, runs):
        log, truth = world.draw(500 if options.quick else n), _truth(world)
        model, _ = _fit(log, world.seed)
        plain = SurvivalEffect(HORIZON).fit(None, log.time, log.event, log.treatment)
        gain = np.diff(truth.restricted_means())[0]
        answers = {
            "restricted mean": (model.effect_, gain),
            "the same by Kaplan–Meier": (plain.effect_, gain),
            "risk of cause 1 at 3": (model.risk_difference(3, 1), np.diff(truth.risks(3, 1))[0]),
            "risk of cause 2 at 5": (model.risk_difference(5, 2), np.diff(truth.risks(5, 2))[0]),
        }
        if world.has_effect:  # the other world has the same draws, and serves the test's level
            rows += [record(*answers[asked], world=name, question=asked) for asked in answers]
        band = model.curves()[1].band()
        curve = 1 - np.array([truth.risks(at)[1] for at in band.index])
        holds = ((band.lower <= curve) & (curve <= band.upper)).all()
        whole.append({"world": name, "band holds": holds, "p < 0.05": model.test().pvalue < 0.05})
    table = pd.DataFrame(rows).groupby(["world", "question"], sort=False).apply(summarise)
    show(f"Differences between the arms, with {n:,} patients", table[USUAL])
    show("Whole curves", pd.DataFrame(whole).groupby("world", sort=False).mean())


def larger(options: argparse.Namespace) -> None:
    if not options.quick:
        errors(options, n=20_000, runs=15)


def peer(options: argparse.Namespace) -> None:
    if "peer" not in (options.only or ()):
        return
    rows = []
    for name, world in _worlds(options, 30):
        if not world.has_effect:
            continue
        log, gain = world.draw(2_000), np.diff(_truth(world).restricted_means())[0]
        roles = pd.DataFrame({"time": log.time, "treatment": log.treatment, "event": log.event > 0})
        found = run_r("grf", FOREST, roles.astype(float).join(as_numbers(log.X, most_levels=10)))
        if np.isfinite(found.value):  # both are judged on the worlds where it answers
            model, seconds = _fit(log, world.seed)
            rows.append(record(model.effect_, gain, world=name, method="ours", seconds=seconds))
            rows.append({"world": name, "method": "grf", **found.record(gain)})
    methods = pd.DataFrame(rows).groupby(["world", "method"], sort=False)
    table = methods.apply(summarise)[["runs", "RMSE", "coverage"]]
    table["CPU seconds"] = methods.seconds.mean()
    show("The difference in restricted means, with 2,000 patients", table)


def speed(options: argparse.Namespace) -> None:
    worlds = [CensoredWorld(0), *(CensoredWorld(seed, is_random=True) for seed in range(4))]
    rows = []
    for world in worlds[: 1 if options.quick else None]:
        log = world.draw(500 if options.quick else 100_000)
        model, seconds = _fit(log, world.seed)
        start = time.process_time()
        model.curves().to_frame()
        rows.append((len(log.time), log.X.shape[1], seconds, time.process_time() - start))
    show("CPU seconds", pd.DataFrame(rows, columns=["patients", "columns", "effect", "curves"]))


def real(options: argparse.Namespace) -> None:
    if options.data is None:
        return
    women = pd.read_csv(next(options.data.rglob("rotterdam.csv*")))
    liver = pd.read_csv(next(options.data.rglob("pbc.csv*"))).dropna(subset="trt")
    tumour = women[["age", "nodes", "pgr"]]
    deaths = {"time": women.dtime / DAYS, "event": women.death, "treatment": women.hormon}
    trial = {"time": liver.time / DAYS, "event": liver.status == 2, "treatment": liver.trt == 1}
    # Each study's context, columns and estimand, and its published difference.
    studies = {
        "Rotterdam, crude": (None, deaths, "ate", ""),
        "Rotterdam, everyone": (tumour, deaths, "ate", "0.39 (0.12 to 0.67)"),
        "Rotterdam, the treated": (tumour, deaths, "att", ""),
        "PBC, crude": (None, trial, "ate", "-0.137 (-0.939 to 0.665)"),
        "PBC, adjusted": (liver[["age", "bili", "albumin"]], trial, "ate", "-0.21 (-0.88 to 0.46)"),
    }
    rows = []
    for name, (X, roles, estimand, published) in studies.items():
        model = SurvivalEffect(10, random_state=0, estimand=estimand).fit(X, **roles)
        found = model.effect_
        lower, upper = found.interval()
        rows.append(
            {
                "study": name,
                "difference": f"{found.value:.3f} ({lower:.3f} to {upper:.3f})",
                "reliable": found.reliable,
                "published": published,
            }
        )
    show("Mean years alive, of the first 10", pd.DataFrame(rows))


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (errors, larger, peer, speed, real)})
