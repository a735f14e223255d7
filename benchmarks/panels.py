"""Staggered rollouts: error and coverage on random panels, speed, and two real ones (with --data).

The part `peer` runs R's did package, and only when --only names it.
"""

from __future__ import annotations

import argparse
import time
from typing import Any

import numpy as np
import pandas as pd
from _common import USUAL, record, run_parts, seeds, show, summarise
from _rscript import as_numbers, run_r

from cme import PanelEffect
from evaluation.simulated.rollouts import rollout

WORLDS: dict[str, dict[str, Any]] = {
    "300 units": {"n_units": 300},
    "3,000 units": {"n_units": 3_000},
    "60 units, no context": {"n_units": 60, "confounding": 0.0},
}
RUNS = {"3,000 units": 40}  # and 200 of each other world
DRIFTS = 0.0, 0.05, 0.15  # a period, of the treated units from the others
DID = """
cells <- att_gt("y", "time", "unit", "start", xformla = reformulate(names(data)[-(1:4)]),
    data = data, control_group = "notyettreated", bstrap = FALSE, cband = FALSE);
average <- aggte(cells, type = "simple", na.rm = TRUE);
c(average$overall.att, average$overall.se)
"""


def errors(options: argparse.Namespace) -> None:
    rows = []
    for name, world in list(WORLDS.items())[: 1 if options.quick else None]:
        for seed in seeds(options, RUNS.get(name, 200)):
            log = rollout(seed=seed, **world)
            start = time.process_time()
            X = None if world.get("confounding") == 0 else log.X
            found = PanelEffect(random_state=seed).fit(X, log.y, **log.roles()).effect_
            seconds = time.process_time() - start
            plain = PanelEffect().fit(None, log.y, **log.roles()).effect_.value - log.effect
            rows.append(record(found, log.effect, world=name, plain=plain**2, seconds=seconds))
    worlds = pd.DataFrame(rows).groupby("world", sort=False)
    table = worlds.apply(summarise)[USUAL]
    table["RMSE with no context"] = worlds.plain.mean() ** 0.5
    table["CPU seconds"] = worlds.seconds.mean()
    show("The effect on the treated", table)


def drift(options: argparse.Namespace) -> None:
    """The treated have a trend of their own, which the test of earlier trends may miss."""
    rows = []
    for size in DRIFTS[-1:] if options.quick else DRIFTS:
        for seed in seeds(options, 100):
            log = rollout(300, seed, drift=size)
            model = PanelEffect(random_state=seed).fit(log.X, log.y, **log.roles())
            answers = {"effect": model.effect_, "detrended": model.pretrend().detrended}
            for name, found in answers.items():
                rows.append(record(found, log.effect, drift=size, estimate=name))
    table = pd.DataFrame(rows).groupby(["drift", "estimate"], sort=False).apply(summarise)
    columns = ["RMSE", "bias", "reliable", "coverage if reliable"]
    show("Trends that are not parallel, with 300 units", table[columns])


def peer(options: argparse.Namespace) -> None:
    """did's default: doubly robust, with linear models. It takes no gaps, so they get the mean."""
    if "peer" not in (options.only or ()):
        return
    rows = []
    for n_units in 300, 3_000:
        for seed in seeds(options, 30):
            log = rollout(n_units, seed)
            table = pd.DataFrame({"y": log.y, "time": log.time + 1, "unit": log.unit})
            starts = table.time.where(log.treatment).groupby(log.unit).transform("min")
            X = as_numbers(log.X, most_levels=3)
            X = X.fillna(X.mean()).loc[:, X.std() > 0]
            theirs = run_r("did", DID, table.assign(start=starts.fillna(0)).join(X))
            rows.append({"units": n_units, "method": "did", **theirs.record(log.effect)})
            if np.isfinite(theirs.value):  # both are judged on the panels where it answers
                ours = PanelEffect(random_state=seed).fit(log.X, log.y, **log.roles()).effect_
                rows.append(record(ours, log.effect, units=n_units, method="ours"))
    answered = pd.DataFrame(rows).dropna(subset="error")
    table = answered.groupby(["units", "method"]).apply(summarise)
    show("Against the did package", table[["runs", "RMSE", "bias", "coverage"]])


def speed(options: argparse.Namespace) -> None:
    rows = []
    for n_units, n_periods in [(100, 8)] if options.quick else [(125_000, 8), (20_000, 50)]:
        for seed in seeds(options, 3):
            log = rollout(n_units, seed, n_periods=n_periods, n_starts=n_periods // 2)
            seconds = []
            for X in None, log.X:
                start = time.process_time()
                PanelEffect(random_state=seed).fit(X, log.y, **log.roles())
                seconds.append(time.process_time() - start)
            rows.append((n_units, n_periods, log.X.shape[1], *seconds))
    names = ["units", "periods", "columns", "without them", "with them"]
    show("CPU seconds for a million unit-periods", pd.DataFrame(rows, columns=names))


def real(options: argparse.Namespace) -> None:
    if options.data is None:
        return
    counties = pd.read_csv(next(options.data.rglob("mpdta*.csv*")))
    is_on = (counties["first.treat"] > 0) & (counties.year >= counties["first.treat"])
    roles = {"treatment": is_on, "unit": counties.countyreal, "time": counties.year}
    never = PanelEffect(controls="never").fit(None, counties.lemp, **roles)
    cells = {
        (start, year): f"{each.value:.4f}"
        for (start, year), each in never.cohort_effects().items()
        if year >= start
    }
    table = pd.Series(cells).unstack(fill_value="").rename(index=str, columns=str)
    show("The effect on log employment, by year", table.rename_axis("start"))
    fits = {
        "minimum wage, no context": never,
        "minimum wage, given the population": PanelEffect(random_state=0).fit(
            counties[["lpop"]], counties.lemp, **roles
        ),
    }
    people = pd.read_csv(next(options.data.rglob("nsw_panel.csv*")))
    people = people[(people.treated == 0) | (people["sample"] == 2)]
    context = people[["age", "educ", "black", "married", "nodegree", "hisp", "re74"]]
    is_on = (people.experimental == 1) & (people.year == 1978)
    fits["LaLonde, where no one was trained"] = PanelEffect(random_state=0).fit(
        context, people.re, treatment=is_on, unit=people.id, time=people.year
    )
    rows = {
        name: (fit.effect_.value, fit.effect_.stderr, fit.effect_.diagnostics.reliable)
        for name, fit in fits.items()
    }
    show(
        "Average effects",
        pd.DataFrame(rows, ["effect", "stderr", "reliable"]).T.rename_axis("panel"),
    )


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (errors, drift, peer, speed, real)})
