"""Staggered rollouts: error and coverage on random panels, and two real ones (with --data)."""

from __future__ import annotations

import argparse
import time
from typing import Any

import pandas as pd
from _common import record, run_parts, seeds, show, summarise

from cme import PanelEffect
from evaluation.simulated.rollouts import rollout

WORLDS: dict[str, dict[str, Any]] = {
    "300 units": {"n_units": 300},
    "3,000 units": {"n_units": 3_000},
    "60 units, no context": {"n_units": 60, "confounding": 0.0},
    "300 units, a trend of their own": {"n_units": 300, "drift": 0.15},
}


def errors(options: argparse.Namespace) -> None:
    rows = []
    for name, world in list(WORLDS.items())[: 1 if options.quick else None]:
        for seed in seeds(options, 40):
            log, start = rollout(seed=seed, **world), time.process_time()
            X = None if world.get("confounding") == 0 else log.X
            found = PanelEffect(random_state=seed).fit(X, log.y, **log.roles()).effect_
            seconds = time.process_time() - start
            plain = PanelEffect().fit(None, log.y, **log.roles()).effect_.value - log.effect
            rows.append(record(found, log.effect, world=name, plain=plain**2, seconds=seconds))
    worlds = pd.DataFrame(rows).groupby("world", sort=False)
    table = worlds.apply(summarise)
    table["RMSE with no context"] = worlds.plain.mean() ** 0.5
    table["CPU seconds"] = worlds.seconds.mean()
    show("The effect on the treated", table)


def real(options: argparse.Namespace) -> None:
    if options.data is None:
        return
    counties = pd.read_csv(next(options.data.rglob("mpdta*.csv*")))
    is_on = (counties["first.treat"] > 0) & (counties.year >= counties["first.treat"])
    roles = {"treatment": is_on, "unit": counties.countyreal, "time": counties.year}
    fits = {
        "minimum wage, no context": PanelEffect().fit(None, counties.lemp, **roles),
        "minimum wage": PanelEffect(random_state=0).fit(counties[["lpop"]], counties.lemp, **roles),
    }
    people = pd.read_csv(next(options.data.rglob("nsw_panel.csv*")))
    people = people[(people.treated == 0) | (people["sample"] == 2)]
    context = people[["age", "educ", "black", "married", "nodegree", "hisp", "re74"]]
    is_on = (people.experimental == 1) & (people.year == 1978)
    fits["no one was trained"] = PanelEffect(random_state=0).fit(
        context, people.re, treatment=is_on, unit=people.id, time=people.year
    )
    rows = {
        name: (fit.effect_.value, fit.effect_.stderr, fit.effect_.diagnostics.reliable)
        for name, fit in fits.items()
    }
    show("Real panels", pd.DataFrame(rows, ["effect", "stderr", "reliable"]).T)


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (errors, real)})
