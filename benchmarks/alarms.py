"""How often the checks cry wolf on clean logs or miss a hole, and how hard outcomes fare."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from _common import record, run_parts, seeds, show, summarise
from scipy.special import expit, ndtri

from cme import PolicyEvaluator, TreatmentEffect
from cme.checks.overlap import MAX_UNSUPPORTED
from cme.nuisance.holes import Holes
from cme.results.diagnostics import Diagnostics
from evaluation.simulated.classes import Classes
from evaluation.simulated.discrete import Rough, Smooth, kang_schafer
from evaluation.simulated.doses import dose_curve
from evaluation.simulated.effects import confounded_trial
from evaluation.simulated.random_worlds import RandomWorld
from evaluation.simulated.slates import Recommender

TABLES = ("vehicle", "yeast", "page-blocks", "optdigits")


def clean_logs(options: argparse.Namespace, seed: int) -> Iterator[tuple[str, dict[str, Any], Any]]:
    """A name, the arguments of `fit`, and a policy."""

    def columns(log: Any) -> dict[str, Any]:
        return {"X": log.X, "y": log.y, "action": log.action}

    rng, trial = np.random.default_rng(seed), confounded_trial(600, "spread", seed)
    yield "trial", columns(trial), 1
    if options.quick:
        return
    seen = rng.random(600) < expit(1 + 0.7 * trial.X[:, 2])
    yield "missing outcomes", columns(trial) | {"y": np.where(seen, trial.y, np.nan)}, 1
    yield "coarse columns", columns(trial) | {"X": trial.X.round(), "y": trial.y > 0}, 1
    for name, world in ("smooth", Smooth(seed=seed)), ("rough", Rough(seed=seed)):
        yield name, columns(world.draw(2000, seed)), world.target
    yield "Kang–Schafer", columns(kang_schafer(1000, seed)), 1
    yield "doses", columns(dose_curve(1000, seed, 20)), 0.5
    shop = Recommender(seed)
    yield "slates", columns(shop.draw(2000, 0.9, seed)) | {"item_features": shop.items}, shop.target
    if options.data:
        table = pd.read_csv(options.data / "uci" / f"{TABLES[seed % len(TABLES)]}.csv.gz")
        X = table.drop(columns=["id", "label"], errors="ignore").to_numpy(float)
        classes = Classes(X, table.label, seed=seed)
        yield "classes", columns(classes.draw(seed)), classes.target
        mail = pd.read_csv(options.data / "hillstrom" / "hillstrom.csv.gz").sample(
            10_000, random_state=seed
        )
        outcome = mail[("visit", "conversion", "spend")[seed % 3]]
        yield (
            "Hillstrom",
            {"X": mail.iloc[:, :8], "y": outcome, "action": mail.segment},
            "No E-Mail",
        )
        people = pd.read_csv(options.data / "sipp401k" / "sipp1991.csv.gz").sample(
            5000, random_state=seed
        )
        X = people[["age", "inc", "educ", "fsize", "marr", "twoearn", "db", "pira", "hown"]]
        yield "401(k)", {"X": X, "y": people.net_tfa, "action": people.e401}, 1


def false_alarms(options: argparse.Namespace) -> None:
    rows = []
    for seed in seeds(options, 30):
        for world, columns, policy in clean_logs(options, seed):
            evaluator = PolicyEvaluator(
                random_state=seed, slate_kernel="mean", missing_outcome="adjust"
            )
            checks = evaluator.fit(**columns).evaluate(policy).diagnostics
            rows.append(alarms(checks, world=world))
    show_alarms("Alarms on clean logs", rows)


def random_worlds(options: argparse.Namespace) -> None:
    rows = []
    for n, runs in [(300, 1)] if options.quick else [(2_000, 100), (20_000, 30)]:
        for seed in seeds(options, runs):
            log = RandomWorld(seed).draw(n)
            effect = TreatmentEffect(random_state=seed).fit(log.X, log.y, log.action)
            rows.append(alarms(effect.effect_.diagnostics, world=f"{n:,} rows"))
    show_alarms("Alarms on random worlds", rows)


def alarms(checks: Diagnostics, *, world: str) -> dict[str, Any]:
    found = {"any warning": bool(checks.warnings), "unreliable": not checks.reliable}
    return {"world": world} | found | dict.fromkeys(checks.codes, True)


def show_alarms(title: str, rows: list[dict[str, Any]]) -> None:
    """The share of runs with an alarm, and then each world's share with each warning's code."""
    runs = pd.DataFrame(rows).set_index("world").eq(True)
    pooled = {"logs": len(runs)} | dict(runs[["any warning", "unreliable"]].mean())
    show(title, pd.DataFrame([pooled]))
    show(f"{title}, by world and code", runs.groupby("world", sort=False).mean())


def slanted_holes(options: argparse.Namespace) -> None:
    """The search for holes alone. The action is barred where a sum of three columns is highest,
    or else a ratio of two skewed ones, or in a disc or a thin stripe."""
    shapes = {  # rows, columns, the hole's share, and the logger's log odds: a constant and slopes
        "6% of 2,000 rows": (2000, 5, 0.06, [0]),
        "4% of 2,000 rows": (2000, 5, 0.04, [0]),
        "25% of 2,000 rows": (2000, 5, 0.25, [0]),
        "10% of 800 rows": (800, 5, 0.1, [0]),
        "among 20 columns": (2000, 20, 0.08, [0]),
        "of a rare action": (3000, 5, 0.08, [-1.4]),
        "along the logger's trend": (2000, 5, 0.06, [0, -0.5, 0, 0, 1]),
        "against the logger's trend": (2000, 5, 0.06, [0, 0.7]),
        "a ratio, in 8%": (2000, 5, 0.08, [0]),
        "a disc, in 8%": (2000, 5, 0.08, [0, 0.4]),
        "a thin ring, in 8%": (2000, 5, 0.08, [0, 0.4]),
        "a thin band, in 8%": (2000, 5, 0.08, [0, 0.4]),
        "a thin band across three columns, in 8%": (2000, 5, 0.08, [0, 0.4]),
        "a thin parabola, in 8%": (2000, 5, 0.08, [0, 0.4]),
    }
    rows = []
    for seed in seeds(options, 200):
        rng = np.random.default_rng(seed)
        for name, (n, width, share, odds) in shapes.items():
            x = rng.standard_normal((n, width))
            taken = rng.random(n) < expit(odds[0] + x[:, : len(odds) - 1] @ np.array(odds[1:]))
            barred = x[:, :3].sum(axis=1) > 3**0.5 * ndtri(1 - share)
            if "ratio" in name:
                x, barred = np.exp(x), x[:, 0] - x[:, 1] > 2**0.5 * ndtri(1 - share)
            if "disc" in name or "thin ring" in name:
                gaps = np.abs(np.hypot(x[:, 0] - 0.3, x[:, 1]) - ("ring" in name))
                barred = gaps < np.quantile(gaps, share)
            if "band" in name or "parabola" in name:
                first = x[:, 0] ** 2 if "parabola" in name else x[:, 0]
                gaps = np.abs(first + 0.7 * x[:, 1] - 0.8 * ("three" in name) * x[:, 2] - 0.3)
                barred = gaps < np.quantile(gaps, share)
            found, alarm = (
                Holes.fit(x, each, seed).contain(x).mean() > MAX_UNSUPPORTED
                for each in (taken & ~barred, taken)
            )
            rows.append({"hole": name, "found": found, "alarm without it": alarm})
    show("Slanted and curved holes", pd.DataFrame(rows).groupby("hole", sort=False).mean())


def hard_outcomes(options: argparse.Namespace) -> None:
    rows = []
    for seed in seeds(options, 200):
        rng, trial = np.random.default_rng(seed), confounded_trial(500, "none", seed)
        x, noise = trial.X[:, 0], rng.standard_normal(500)
        outcomes = {
            f"log-normal, σ = {s}": (np.exp(s * noise), np.exp(s**2 / 2)) for s in (1, 1.5, 2, 3)
        }
        outcomes["clicks at 4%"] = rng.random(500) < 0.08 * expit(x), 0.04
        for name, (y, truth) in outcomes.items():
            evaluator = PolicyEvaluator("kernel", random_state=seed).fit(trial.X, y, trial.action)
            rows.append(record(evaluator.evaluate(1), truth, world=name))
        school = np.arange(900) // 30
        arm, size, shock = (rng.permutation(30) % 2)[school], *rng.normal(size=(2, 30))[:, school]
        X, noise = np.column_stack([size, rng.normal(size=900)]), rng.normal(size=900)
        effect = TreatmentEffect(random_state=seed)
        effect.fit(X, arm + size + 0.5 * shock + noise, arm, groups=school)
        rows.append(record(effect.effect_, 1, world="30 randomised clusters"))
    runs = pd.DataFrame(rows)
    table = runs.groupby("world", sort=False).apply(summarise).filter(regex="runs|cover|reliable")
    table["reliable and wrong"] = (runs.reliable & ~runs.covers).groupby(runs.world).mean()
    show("Hard outcomes", table)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        parts = false_alarms, random_worlds, slanted_holes, hard_outcomes
        run_parts(__doc__, {part.__name__.replace("_", "-"): part for part in parts})
