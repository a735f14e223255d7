"""Personal effects: error beside EconML's, intervals, and the tests' level and power."""

from __future__ import annotations

import argparse
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from _common import geometric_mean, parser, rmse, seeds, show
from _personal import draw, econml_errors, hillstrom

from cme import TreatmentEffect
from evaluation.simulated.personal import WORLDS, PersonalWorld

DATA_RUNS = {"IHDP": 30, "ACIC 2016": 10, "Hillstrom, shuffled": 5}
RIVALS = ["LinearDML", "CausalForestDML", "X-learner"]
QUICK_ROWS = 150


def _rivals(options: argparse.Namespace, name: str, seed: int) -> dict[str, float]:
    """EconML's errors, from the file of `--rivals` if it has them, and added to it if not."""
    path = options.rivals
    if path and path.exists():
        known = pd.read_csv(path, index_col=["world", "seed"])
        if (name, seed) in known.index:
            return dict(known.loc[name, seed])
    if options.quick or not find_spec("econml"):
        return dict.fromkeys(RIVALS, np.nan)
    found = econml_errors(name, seed, options.data)
    if path:
        row = pd.DataFrame([{"world": name, "seed": seed} | found])
        row.to_csv(path, mode="a", header=not path.exists(), index=False)
    return found


def errors(options: argparse.Namespace) -> None:
    rows, worlds = [], dict.fromkeys(WORLDS, 30) | (DATA_RUNS if options.data else {})
    for name, runs in list(worlds.items())[: 1 if options.quick else None]:
        for seed in seeds(options, runs)[:runs]:
            case = draw(name, seed, options.data, QUICK_ROWS if options.quick else None)
            effect = TreatmentEffect(random_state=seed).fit(case.X, case.y, case.treated)
            average = effect.effect_.value
            error = rmse(effect.predict(case.fresh) - case.truth)
            low, high = effect.predict_interval(case.fresh).T
            row = {"world": name, "predict": error, "average": rmse(average - case.truth)}
            row |= {"coverage": np.mean((low <= case.truth) & (case.truth <= high))}
            row |= {"reach": np.mean(high - low) / 2}
            row |= {"unsupported": np.mean(~effect.supported(case.fresh))}
            rows.append(row | _rivals(options, name, seed))
    table = pd.DataFrame(rows).groupby("world", sort=False).mean()
    table["ratio"] = table.predict / table[RIVALS].min(axis=1)
    table["reach"] /= table.predict
    rmses = table[["predict", "average", *RIVALS, "ratio"]].copy()
    if table.ratio.notna().any():
        rmses.loc["geometric mean", "ratio"] = geometric_mean(table.ratio.dropna())
    show("RMSE on fresh rows", rmses)
    show("95% intervals", table[["coverage", "reach", "unsupported"]].round(3))


def stores(options: argparse.Namespace) -> None:
    """Each of 300 stores has an effect of its own, and is named by a number or by a text."""
    rows, (n, n_stores) = [], (QUICK_ROWS, 10) if options.quick else (4_000, 300)
    cases = [(1.0, "number"), (1.0, "text"), (0.5, "number"), (0.2, "number"), (0.0, "number")]
    for spread, kind in cases[: 1 if options.quick else None]:
        for seed in seeds(options, 10):
            rng = np.random.default_rng([seed, 6])
            store, x = rng.integers(n_stores, size=2 * n), rng.standard_normal(2 * n)
            baseline, departure = rng.standard_normal((2, n_stores))[:, store]
            truth, treated = 1 + x / 2 + spread * departure, x / 2 + rng.logistic(size=2 * n) > 0
            y = baseline + x + treated * truth + rng.standard_normal(2 * n)
            names = store if kind == "number" else np.char.mod("store %d", store)
            X = pd.DataFrame({"x": x, "store": names})
            effect = TreatmentEffect(random_state=seed).fit(X[:n], y[:n], treated[:n])
            (low, high), truth = effect.predict_interval(X[n:]).T, truth[n:]
            row = {"spread": spread, "named by": kind, "RMSE": rmse(effect.predict(X[n:]) - truth)}
            rows.append(row | {"coverage": np.mean((low <= truth) & (truth <= high))})
    table = pd.DataFrame(rows).groupby(["spread", "named by"], sort=False).mean()
    show("An effect of its own in each of 300 stores, n = 4,000", table)


def _null_fit(seed: int, n: int) -> tuple[str, TreatmentEffect]:
    """One effect for all, in one of five designs."""
    rng, fit = np.random.default_rng([seed, 3]), TreatmentEffect(random_state=seed).fit
    design = ("one effect for all", "Nie-Wager C", "rare events", "groups", "three arms")[seed % 5]
    log = WORLDS.get(design, WORLDS["one effect for all"]).draw(n, seed)
    if design == "rare events":
        treated = rng.random(n) < 0.3
        buys = rng.random(n) < 0.03 + 0.06 * (log.X[:, 0] > 0)
        return design, fit(log.X, buys * rng.lognormal(size=n), treated)
    if design == "groups":
        first = np.arange(n) // 4 * 4
        y = log.y[first] + rng.standard_normal(n)
        return design, fit(log.X[first], y, log.action[first], groups=first)
    arm = np.where(rng.random(n) < 1 / 3, 2, log.action) if design == "three arms" else log.action
    return design, fit(log.X, log.y, arm)


def level(options: argparse.Namespace) -> None:
    rows = []
    for seed in seeds(options, 1000):
        design, effect = _null_fit(seed, QUICK_ROWS if options.quick else 800)
        ranking = effect.ranking(treatment=1)
        outside = (ranking.curve.advantage_lower > 0) | (ranking.curve.advantage_upper < 0)
        row = {"design": design, "heterogeneity": effect.heterogeneity(1).pvalue <= 0.05}
        row |= {
            "area": ranking.area.pvalue <= 0.05,
            "top 30%": ranking.advantage(0.3).pvalue <= 0.05,
        }
        rows.append(row | {"band": outside.any()})
    runs = pd.DataFrame(rows).set_index("design")
    show("Rejections at 0.05 with one effect for all, n = 800", runs.mean().to_frame().T)
    show("The same by design", runs.groupby("design", sort=False).mean())


def _own_ranking(effect: TreatmentEffect, world: PersonalWorld, seed: int) -> dict[str, bool]:
    """Whether the intervals for a ranking by the first column hold its true gains."""
    X, ranking = world.contexts(200_000, np.random.default_rng([seed, 4])), effect.ranking(0)
    gains = np.cumsum(world.effect(X)[np.argsort(-X[:, 0])]) / len(X)
    curve, (low, high) = ranking.curve, ranking.area.interval()
    true = gains[np.round(curve.index * len(X)).astype(int) - 1]
    return {
        "own: area covers": low <= gains.mean() - gains[-1] / 2 <= high,
        "own: band covers": bool(np.all((curve.lower <= true) & (true <= curve.upper))),
    }


def power(options: argparse.Namespace) -> None:
    rows = []
    for name in ["Nie-Wager A", "Nie-Wager B", "Nie-Wager D", "steps"][: 1 if options.quick else 4]:
        for seed in seeds(options, 50):
            log = WORLDS[name].draw(QUICK_ROWS if options.quick else 800, seed)
            effect = TreatmentEffect(random_state=seed).fit(log.X, log.y, log.action)
            row = {"world": name, "heterogeneity": effect.heterogeneity().differs}
            row |= {"area": effect.ranking().area.verdict == "better"}
            rows.append(row | _own_ranking(effect, WORLDS[name], seed))
    show("Differences found, n = 800", pd.DataFrame(rows).groupby("world").mean())


def subgroups(options: argparse.Namespace) -> None:
    rows = []
    for name in ["one effect for all", "Nie-Wager B", "steps"][: 1 if options.quick else 3]:
        for seed in seeds(options, 20):
            log = WORLDS[name].draw(QUICK_ROWS if options.quick else 1000, seed)
            effect = TreatmentEffect(random_state=seed).fit(log.X, log.y, log.action)
            X, own = log.X, effect.predict(log.X)
            high = own > np.median(own)
            worth = own * np.random.default_rng([seed, 5]).uniform(0.5, 1.5, len(own))
            labels = {
                "quartiles": pd.qcut(own, 4, labels=False, duplicates="drop"),
                "top tenth": own > np.quantile(own, 0.9),
                "crossed": 2 * high + (X[:, 5] > 0),
                "times a worth": worth > np.median(worth),
                "one column": X[:, 0] > 0,
                "two columns": X[:, 0] + X[:, 1] > 0,
            }
            found = {key: effect.subgroups(by).values() for key, by in labels.items()}
            marked = {
                key: any("ranking()" in w for e in each for w in e.diagnostics.warnings)
                for key, each in found.items()
            }
            rows.append({"world": name} | marked)
    show("Labels marked as made from predictions", pd.DataFrame(rows).groupby("world").mean())


def campaign(options: argparse.Namespace) -> None:
    if not options.data:
        return
    (X, table), rows = hillstrom(options.data), []
    for seed in [None, *seeds(options, 3)]:
        arm = (
            table.segment
            if seed is None
            else np.random.default_rng(seed).permutation(table.segment)
        )
        effect = TreatmentEffect(control="No E-Mail", random_state=seed or options.first_seed)
        effect.fit(X, table[["visit", "spend"]], arm)
        for mail in ("Mens E-Mail", "Womens E-Mail"):
            for outcome in ("visit", "spend"):
                asked = {"treatment": mail, "outcome": outcome}
                found, ranking = effect.heterogeneity(**asked), effect.ranking(**asked)
                row = {"shuffled": seed is not None, "mail": mail, "outcome": outcome}
                row |= {"average": effect.effect(**asked).value}
                row |= {"spread": effect.predict(X, **asked).std(), "p": found.pvalue}
                row |= {"columns": ", ".join(found.carriers), "area": ranking.area.value}
                row |= {"area's p": ranking.area.pvalue, "top 30%": ranking.gain(0.3).value}
                rows.append(row)
    runs = pd.DataFrame(rows)
    show("Hillstrom", runs[~runs.shuffled].drop(columns="shuffled"))
    shuffled = runs[runs.shuffled].groupby("outcome")
    rejected = shuffled[["p", "area's p"]].agg(lambda p: f"{np.sum(p <= 0.05)} of {len(p)}")
    show("Hillstrom, shuffled: p at most 0.05", rejected.assign(spread=shuffled.spread.mean()))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (errors, stores, level, power, subgroups, campaign)}
    arguments = parser(__doc__, parts)
    arguments.add_argument("--rivals", type=Path, help="a CSV file that keeps EconML's errors")
    chosen = arguments.parse_args()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the tables count what is flagged
        for part in chosen.only or parts:
            parts[part](chosen)
