"""Learned rules on new rows: trees, costs, budgets, guardrails, doses and a large catalogue."""

from __future__ import annotations

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from _common import record, run_parts, seeds, show, summarise
from scipy.optimize import minimize_scalar

from cme import PolicyEvaluator, PolicyLearner
from evaluation.simulated.decisions import Customers, Marketplace, Newsletter
from evaluation.simulated.personal import WORLDS

ALIKE = WORLDS["one effect for all"]
TWO_SIDED = replace(
    ALIKE, effect=lambda X: np.where(X[:, 0] > 0, X[:, 1] > -0.5, X[:, 2] > 0.5) - 0.5
)


def _run(world: Any, n: int, seed: int, quick: bool, **parameters: Any) -> dict[str, Any]:
    """Learns a rule, and judges it by the true means of new rows."""
    log = world.draw(min(n, 200) if quick else n, seed)
    X = world.contexts(500 if quick else 20_000, np.random.default_rng([seed, 1]))
    learner = PolicyLearner(random_state=seed, **parameters).fit(log.X, log.y, log.action)
    means = world.means(X) if hasattr(world, "means") else np.outer(world.effect(X), [0, 1])
    costs = np.array([parameters.get("cost", {}).get(a, 0) for a in learner.actions_])
    net, budget = means - costs, parameters.get("budget", np.inf)
    chosen = learner.actions_.searchsorted(learner.predict(X))
    earned, single = net[np.arange(len(net)), chosen].mean(), net.mean(0)[costs <= budget].max()
    best = net.max(axis=1).mean()
    if np.isfinite(budget):  # of two actions: treat those who gain most, or as many at random
        gains, count = np.sort(net[:, 1] - net[:, 0])[::-1], int(budget / costs[1] * len(net))
        best = net[:, 0].mean() + gains[:count].clip(0).sum() / len(net)
        single = net[:, 0].mean() + max(gains.mean(), 0) * count / len(net)
    rival = learner.random_shares_ or {learner.best_single_: 1.0}
    others = net[:, learner.actions_.searchsorted(list(rival))] @ list(rival.values())
    truth = np.mean(net[np.arange(len(net)), chosen] - others)  # exactly 0 if the two are alike
    return record(learner.gain_over_single_, truth) | {
        "earned": (earned - single) / (best - single) if best > single + 1e-9 else np.nan,
        "right": np.mean(chosen == net.argmax(axis=1)),
        "one action": np.ptp(chosen) == 0,
        "spent": costs[chosen].mean() / budget,
    }


def _runs(options: argparse.Namespace, cases: dict[tuple, tuple], count: int = 30) -> Any:
    """`cases` maps (world's name, policy, rows) to the world and further parameters."""
    rows = [
        {"world": name, "policy": policy, "rows": n}
        | _run(world, n, seed, options.quick, policy=policy, **more)
        for (name, policy, n), (world, more) in list(cases.items())[: 1 if options.quick else None]
        for seed in seeds(options, count)
    ]
    return pd.DataFrame(rows).groupby(["world", "policy", "rows"], sort=False)


def _earnings(runs: Any) -> pd.DataFrame:
    columns = {"earned": ("earned", "mean"), "worst run": ("earned", "min")}
    return runs.agg(**columns, coverage=("covers", "mean"))


def _spending(runs: Any) -> pd.DataFrame:
    return runs.spent.agg(**{"spent": "mean", "most spent": "max"})


def trees(options: argparse.Namespace) -> None:
    worlds = {"customers": Customers(), "two-sided": TWO_SIDED, "steps": WORLDS["steps"]}
    cases = {(name, "tree", n): (w, {}) for name, w in worlds.items() for n in (2_000, 5_000)}
    show("Trees of depth 2", _earnings(_runs(options, cases)).droplevel("policy"))


def costs(options: argparse.Namespace) -> None:
    prices = {"Nie-Wager A": 0.5, "Nie-Wager B": 0.8, "Nie-Wager D": 0.5, "steps": 0.3}
    cases = {(n, "kernel", 5_000): (WORLDS[n], {"cost": {1: c}}) for n, c in prices.items()}
    cases["customers", "kernel", 5_000] = Customers(), {"cost": {"call": 0.2, "email": 0.05}}
    cases["weak signal", "kernel", 20_000] = WORLDS["weak signal"], {"cost": {1: 1.0}}
    show("The kernel policy, net of cost", _earnings(_runs(options, cases)).droplevel("policy"))


def budgets(options: argparse.Namespace) -> None:
    cases = {
        (f"{name}, treating {share:.0%}", policy, 5_000): (
            WORLDS[name],
            {"cost": {1: 0.2}, "budget": 0.2 * share},
        )
        for name, share in (("Nie-Wager B", 0.05), ("steps", 0.2), ("one effect for all", 0.1))
        for policy in ("kernel", "tree")
    }
    runs = _runs(options, cases)
    table = _spending(runs).join(runs.agg(earned=("earned", "mean"), coverage=("covers", "mean")))
    show("Rules within a budget", table.droplevel("rows"))


def _best_within(values: np.ndarray, usage: np.ndarray, bound: float) -> float:
    """The most that any rule earns with mean(usage) ≤ bound: the least of the Lagrangian dual."""

    def dual(price: float) -> float:
        return float(np.max(values - price * (usage - bound), axis=1).mean())

    return float(minimize_scalar(dual, bounds=(0, 1000), method="bounded").fun)


def guardrails(options: argparse.Namespace) -> None:
    world, rows = Newsletter(), []
    X = world.contexts(500 if options.quick else 50_000, np.random.default_rng(2**31))
    revenue, left = world.means(X).values()
    revenue, each = revenue - revenue[:, [1]], np.arange(len(X))
    cases = [("kernel", 20_000, 0.06), ("tree", 20_000, 0.06), ("kernel", 5_000, 0.06)]
    for policy, n, bound in [("tree", 400, 0.1)] if options.quick else cases:
        for seed in seeds(options, 10):
            learner = PolicyLearner(random_state=seed, policy=policy, max_depth=3)
            learner.set_params(guardrails={"left": bound}).fit(*world.draw(n, seed))
            chosen = world.actions.searchsorted(learner.predict(X))
            mean = left[each, chosen].mean()
            earned = revenue[each, chosen].mean() / _best_within(revenue, left, bound)
            found = {"policy": policy, "rows": n, "used": mean / bound, "earned": earned}
            rows.append(record(learner.guardrails_["left"], mean) | found)
    runs = pd.DataFrame(rows).groupby(["policy", "rows"], sort=False)
    used = runs.used.agg(**{"used": "mean", "most used": "max"})
    show("Rules within a guardrail", used.join(_earnings(runs)))


def doses(options: argparse.Namespace) -> None:
    """A discount of 0 to 30 earns appetite × √discount, and each unit of it costs 0.05."""

    def appetite(X: np.ndarray) -> np.ndarray:
        return 0.1 + 0.4 * (X[:, 0] > 0) + 0.2 * (X[:, 1] > 0.5)

    rows, grid, budget = [], np.linspace(0, 30, 121), 0.4
    new = np.random.default_rng(2**31).standard_normal((20_000, 4))
    values = np.outer(appetite(new), np.sqrt(grid)) - 0.05 * grid
    best, single = _best_within(values, 0.05 * grid, budget), values.mean(0)[grid <= 8].max()
    for policy in ("tree",) if options.quick else ("kernel", "tree"):
        for seed in seeds(options, 10):
            rng, n = np.random.default_rng(seed), 200 if options.quick else 5_000
            X = rng.standard_normal((n, 4))
            dose = np.clip(rng.uniform(-3, 30, n) + 2 * X[:, 2], 0, 30)
            y = X[:, 2] + appetite(X) * np.sqrt(dose) + rng.standard_normal(n)
            learner = PolicyLearner(random_state=seed, policy=policy, cost=0.05, budget=budget)
            given = learner.fit(X, y, dose).predict(new)
            net = np.mean(appetite(new) * np.sqrt(given) - 0.05 * given)
            spent, earned = 0.05 * given.mean() / budget, (net - single) / (best - single)
            rows.append({"policy": policy, "spent": spent, "earned": earned})
    runs = pd.DataFrame(rows).groupby("policy")
    earned = runs.earned.agg(**{"earned": "mean", "worst run": "min"})
    show("A discount within a budget", _spending(runs).join(earned))


def alike(options: argparse.Namespace) -> None:
    small = replace(ALIKE, effect=lambda X: np.full(len(X), 0.2))
    worlds = {"effect 0.5": (ALIKE, {}), "effect 0.2": (small, {})}
    worlds["effect 0.5, cost 0.7"] = ALIKE, {"cost": {1: 0.7}}
    cases = {(name, p, 2_000): case for name, case in worlds.items() for p in ("kernel", "tree")}
    cases["effect 0.5", "kernel", 100] = ALIKE, {}
    table = _runs(options, cases)[["right", "one action", "covers"]].mean()
    show("One effect for all", table.rename(columns={"covers": "coverage"}))


def catalogue(options: argparse.Namespace) -> None:
    rows, (n, n_items) = [], (200, 300) if options.quick else (10_000, 3_000)
    for quirks in (0.0, 0.3)[: 1 if options.quick else None]:
        for seed in seeds(options, 30):
            world = Marketplace(n_items, quirks, seed)
            log, X = world.draw(n, seed), world.contexts(n // 2, np.random.default_rng([seed, 1]))
            means, given = world.means(log.X), {"item_features": world.items}
            evaluator = PolicyEvaluator(random_state=seed).fit(log.X, log.y, log.action, **given)
            chances = world.chances(log.X, lean=0.8)
            truth = np.vecdot(chances, means).mean()
            rows.append(record(evaluator.evaluate(chances), truth, quirks=quirks, of="a softmax"))
            if options.quick:
                continue
            learner = PolicyLearner(random_state=seed).fit(log.X, log.y, log.action, **given)
            means = world.means(X)
            logger = np.vecdot(world.chances(X), means).mean()
            gain = means[np.arange(len(X)), learner.predict(X)].mean() - logger
            closed = gain / (means.max(axis=1).mean() - logger)
            with tempfile.TemporaryDirectory() as folder:
                learner.save(path := Path(folder, "policy.cme"))
                more = {"gap closed": closed, "kB": path.stat().st_size / 1000}
            rows.append(record(learner.gain_, gain, quirks=quirks, of="the learned gain") | more)
    runs = pd.DataFrame(rows).reindex(columns=rows[-1] | {"gap closed": 0, "kB": 0})
    groups = runs.groupby(["quirks", "of"], sort=False)
    table = groups.apply(summarise)[["RMSE", "stderr", "coverage"]].join(
        groups[["gap closed", "kB"]].mean()
    )
    show(f"{n_items:,} items in {n:,} rows", table)


def hillstrom(options: argparse.Namespace) -> None:
    if options.data is None:
        return
    table = pd.read_csv(options.data / "hillstrom" / "hillstrom.csv.gz")
    X = table[["recency", "history", "mens", "womens", "zip_code", "newbie", "channel"]]
    shuffled = np.random.default_rng(options.first_seed).permutation(table.segment)
    rows = []
    for arms, action in ("real", table.segment), ("shuffled", shuffled):
        learner = PolicyLearner(random_state=options.first_seed)
        learner.set_params(cost={"Mens E-Mail": 0.1, "Womens E-Mail": 0.1})
        learner.fit(X, table.spend, action)
        gain = learner.gain_over_safe_
        row = {"arms": arms, "share mailed": 1 - learner.shares_["No E-Mail"]}
        rows.append(row | {"net gain over no e-mail": gain.value, "stderr": gain.stderr})
    show("Hillstrom's spend, at 10 cents an e-mail", pd.DataFrame(rows))


if __name__ == "__main__":
    parts = trees, costs, budgets, guardrails, doses, alike, catalogue, hillstrom
    run_parts(__doc__, {part.__name__: part for part in parts})
