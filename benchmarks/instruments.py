"""Instruments and proxies, against linear two-stage least squares on the same draws."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from _common import record, rmse, run_parts, seeds, show, summarise

from cme import Estimate, InstrumentalEffect, ProximalEffect
from evaluation.linear import LinearTwoStage
from evaluation.simulated import hidden_causes as worlds
from evaluation.simulated.hidden_causes import InstrumentLog, ProxyLog

World = Callable[[int, int], InstrumentLog | ProxyLog]
QUANTILES = [0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95]
PRICES = np.linspace(10, 25, 7)  # the range on which Singh et al. (2019) judge the demand world
HOUSEHOLD = "age inc fsize educ db marr twoearn pira hown"
PATIENT = """age sex race edu income ninsclas cat1 cat2 ca dnr1 surv2md1 das2d3pc aps1 scoma1
    meanbp1 wblc1 hrt1 resp1 temp1 alb1 bili1 crea1 sod1 pot1 wtkilo1 cardiohx chfhx dementhx
    psychhx chrpulhx renalhx liverhx gibledhx malighx immunhx transhx amihx resp card neuro gastr
    renal meta hema seps trauma ortho"""


def fit(log: InstrumentLog | ProxyLog, seed: int) -> InstrumentalEffect | ProximalEffect:
    estimator = InstrumentalEffect if isinstance(log, InstrumentLog) else ProximalEffect
    return estimator(random_state=seed).fit(**columns(log))


def columns(log: InstrumentLog | ProxyLog) -> dict[str, Any]:
    return {name: value for name, value in vars(log).items() if name != "truth"}


def compare(world: World, n: int, seed: int) -> Iterator[dict[str, Any]]:
    """The effect of a yes/no treatment, or else the mean outcome at seven doses."""
    log = world(n, seed)
    model, slope = fit(log, seed), LinearTwoStage().fit(**columns(log)).effect_.value
    if model.treatments_ is not None:
        truth = float(log.truth(np.ones(1))[0])
        yield record(model.effect_, truth, linear=slope - truth)
        return
    doses = PRICES if world is worlds.demand else np.quantile(log.treatment, QUANTILES)
    line = log.y.mean() + slope * (doses - log.treatment.mean())
    curve, truths = model.dose_response(doses), log.truth(doses)
    _, lower, upper = curve.band()
    band = bool(np.all(((lower <= truths) & (truths <= upper))[curve.reliable]))
    for estimate, truth, linear in zip(curve.estimates, truths, line, strict=True):
        yield record(estimate, truth, linear=linear - truth, band=band)


def family(title: str, members: dict[str, World], options: argparse.Namespace) -> None:
    n, rows = 300 if options.quick else 4000, []
    for name, world in list(members.items())[: 1 if options.quick else None]:
        for seed in seeds(options, 30):
            rows += [row | {"world": name} for row in compare(world, n, seed)]
    runs = pd.DataFrame(rows)
    by_world = runs.groupby("world", sort=False)
    table = by_world.apply(summarise)[["RMSE", "reliable", "coverage if reliable"]]
    table.insert(1, "linear", by_world.linear.agg(rmse))
    show(title, table)
    if "band" in runs:
        show(f"{title}: bands", by_world.band.mean().dropna().to_frame("band holds"))


def curves(options: argparse.Namespace) -> None:
    members = {shape: partial(worlds.cost_shock, shape=shape) for shape in worlds.SHAPES}
    members["line, 3 weaker shocks"] = partial(worlds.cost_shock, strength=0.4, n_instruments=3)
    family("Dose curves from an instrument", {"demand": worlds.demand, **members}, options)


def jump(options: argparse.Namespace) -> None:
    """The outcome jumps by 1.5 at a dose that differs by run."""
    rows, n = [], 300 if options.quick else 4000
    distances = np.array([-1, -0.3, -0.05, 0.05, 0.3, 1])
    for seed in seeds(options, 30):
        log, place = worlds.cost_shock(n, seed), np.random.default_rng(seed).uniform(-0.5, 0.5)
        model = fit(replace(log, y=log.y + 1.5 * (log.treatment > place)), seed)
        truths = log.truth(place + distances) + 1.5 * (distances > 0)
        found = zip(
            model.dose_response(place + distances).estimates, truths, distances, strict=True
        )
        rows += [record(each, truth, distance=abs(distance)) for each, truth, distance in found]
    table = pd.DataFrame(rows).groupby("distance").apply(summarise)
    show("Beside a jump", table[["RMSE", "stderr", "reliable", "coverage if reliable"]])


def proxies(options: argparse.Namespace) -> None:
    members: dict[str, World] = {
        f"{kind}, {shape}": partial(worlds.two_proxies, continuous=kind == "dose", curved=curved)
        for kind in ("yes/no", "dose")
        for shape, curved in (("curved", True), ("linear", False))
    }
    members["yes/no, curved, 3 of each"] = partial(worlds.two_proxies, n_proxies=3)
    for strength in 0.25, 0.1:
        members[f"two causes, strength {strength}"] = partial(worlds.two_causes, strength=strength)
    family("Proxies", members, options)


def compliers(options: argparse.Namespace) -> None:
    members: dict[str, World] = {
        "curved": worlds.encouragement,
        "linear": partial(worlds.encouragement, curved=False),
        **{f"curved, strength {s}": partial(worlds.encouragement, strength=s) for s in (0.3, 0.1)},
    }
    family("The effect on compliers", members, options)


def tables(options: argparse.Namespace) -> None:
    members: dict[str, World] = {
        "an instrument": worlds.random_instrument,
        "proxies": worlds.random_proxies,
    }
    family("Random tables, a new one each run", members, options)


def coverage(options: argparse.Namespace) -> None:
    """The worlds above share their draws, and so miss together. Here each run has its own."""
    members: list[tuple[str, World]] = [
        ("curved", worlds.encouragement),
        ("linear", partial(worlds.encouragement, curved=False)),
        ("curved, strength 0.3", partial(worlds.encouragement, strength=0.3)),
    ]
    rows = [
        row | {"world": name}
        for seed, (name, world) in zip(seeds(options, 240), cycle(members))
        for row in compare(world, 300 if options.quick else 1000, 1000 + seed)
    ]
    table = pd.DataFrame(rows).groupby("world", sort=False).apply(summarise)
    show("The intervals for compliers", table[["coverage", "reliable", "coverage if reliable"]])


def checks(options: argparse.Namespace) -> None:
    members: dict[str, World] = {
        "a shock that moves no one": partial(worlds.cost_shock, shape="wave", strength=0),
        "an offer that moves no one": partial(worlds.encouragement, strength=0),
        "a proxy of pure noise": partial(worlds.two_proxies, strength=0),
        "3 sound shocks": partial(worlds.cost_shock, shape="wave", n_instruments=3),
        "3 shocks, one leaking": partial(
            worlds.cost_shock, shape="wave", n_instruments=3, leak=0.15
        ),
    }
    rows = []
    for name, world in list(members.items())[: 1 if options.quick else None]:
        for seed in seeds(options, 40):
            model = fit(world(300 if options.quick else 2000, seed), seed)
            test = getattr(model, "agreement_", None)
            marked = not model.effect_.diagnostics.reliable
            rows.append((name, marked, model.strength_, test.pvalue < 0.05 if test else np.nan))
    runs = pd.DataFrame(rows, columns=["world", "unreliable", "mean F", "disagree at 5%"])
    show("The checks", runs.set_index("world").astype(float).groupby("world", sort=False).mean())


def speed(options: argparse.Namespace) -> None:
    members: dict[str, World] = {
        "shock": partial(worlds.cost_shock, shape="wave"),
        "offer": worlds.encouragement,
        "proxies, yes/no": worlds.two_proxies,
        "proxies, dose": partial(worlds.two_proxies, continuous=True),
    }
    table = pd.DataFrame(
        index=pd.Index(list(members)[: 1 if options.quick else None], name="world")
    )
    for name in table.index:
        for n in (300,) if options.quick else (20_000, 200_000):
            log, start = members[name](n, 0), time.process_time()
            model = fit(log, 0)
            if model.effect_ and model.treatments_ is None:
                model.dose_response(np.quantile(log.treatment, QUANTILES))
            table.loc[name, f"{n:,} rows"] = time.process_time() - start
    show("CPU seconds to fit, with the effect and, for doses, a curve of seven", table)


def _show_study(title: str, estimates: dict[str, Estimate]) -> None:
    rows = [(name, each.value, *each.interval()) for name, each in estimates.items()]
    show(title, pd.DataFrame(rows, columns=["method", "effect", "lower", "upper"]))


def studies(options: argparse.Namespace) -> None:
    """Two public studies, which need --data."""
    if options.data is None or options.quick:
        return
    homes = pd.read_csv(options.data / "sipp401k" / "sipp1991.csv.gz")
    plain = {"X": homes[HOUSEHOLD.split()], "y": homes.net_tfa, "treatment": homes.p401}
    offered = plain | {"instrument": homes.e401}
    estimates = {
        "plain difference": LinearTwoStage().fit(**plain | {"X": None}).effect_,
        "linear two-stage least squares": LinearTwoStage().fit(**offered).effect_,
        "InstrumentalEffect": InstrumentalEffect(random_state=0).fit(**offered).effect_,
    }
    _show_study("401(k) plans", estimates)

    patients = pd.read_csv(options.data / "rhc" / "rhc.csv.gz")
    has_catheter = 1 * (patients.swang1 == "RHC")
    plain = {"X": patients[PATIENT.split()], "y": patients.t3d30, "treatment": has_catheter}
    tested = plain | {
        "treatment_proxy": patients[["pafi1", "paco21"]],
        "outcome_proxy": patients[["ph1", "hema1"]],
    }
    estimates = {
        "least squares, on the context alone": LinearTwoStage().fit(**plain).effect_,
        "linear proximal two-stage least squares": LinearTwoStage().fit(**tested).effect_,
        "ProximalEffect": ProximalEffect(random_state=0).fit(**tested).effect_,
    }
    _show_study("Heart catheters", estimates)


if __name__ == "__main__":
    parts = [curves, jump, proxies, compliers, tables, coverage, checks, speed, studies]
    run_parts(__doc__, {part.__name__: part for part in parts})
