"""Instruments and proxies, against linear two-stage least squares on the same draws."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from _common import record, rmse, run_parts, seeds, show, summarise

from cme import InstrumentalEffect, ProximalEffect
from evaluation.linear import LinearTwoStage
from evaluation.simulated import hidden_causes as worlds
from evaluation.simulated.hidden_causes import InstrumentLog, ProxyLog

World = Callable[[int, int], InstrumentLog | ProxyLog]
QUANTILES = [0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95]
PRICES = np.linspace(10, 25, 7)  # the range on which Singh et al. (2019) judge the demand world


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
    table = by_world.apply(summarise).rename(columns={"runs": "estimates"})
    table["linear RMSE"] = by_world.linear.agg(rmse)
    table["ratio"] = table.RMSE / table["linear RMSE"]
    if "band" in runs:
        table["band holds"] = by_world.band.mean()
    covered = runs.covers[runs.reliable].mean()
    show(f"{title}. Of all the reliable intervals, {covered:.1%} cover", table)


def curves(options: argparse.Namespace) -> None:
    members = {shape: partial(worlds.cost_shock, shape=shape) for shape in worlds.SHAPES}
    members["line, 3 weaker shocks"] = partial(worlds.cost_shock, strength=0.4, n_instruments=3)
    family("Dose curves from an instrument", {"demand": worlds.demand, **members}, options)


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
    show("The intervals for compliers", table)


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


if __name__ == "__main__":
    parts = [curves, proxies, compliers, tables, coverage, checks, speed]
    run_parts(__doc__, {part.__name__: part for part in parts})
