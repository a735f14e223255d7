"""Continuous actions, against kernel-smoothed IPS with the true density and the direct method."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from _common import USUAL, parser, record, rmse, seeds, show, summarise
from _vector_baselines import direct_method, self_normalised
from scipy.stats import norm

from cme import PolicyEvaluator
from cme.policies import Sampler
from evaluation.simulated.discrete import SimulatedLog
from evaluation.simulated.doses import dose_curve, dose_curve_truth


def compare(
    log: SimulatedLog, rules: dict[str, tuple[np.ndarray, float]], seed: int, rivals: bool
) -> Iterator[dict[str, Any]]:
    """`rules` maps a name to each row's dose and the true value."""
    evaluator = PolicyEvaluator(random_state=seed).fit(log.X, log.y, log.action)
    ours = evaluator.evaluate_many({name: doses for name, (doses, _) in rules.items()})
    if not rivals:
        yield from (record(ours[name], truth, rule=name) for name, (_, truth) in rules.items())
        return
    x = pd.get_dummies(pd.DataFrame(log.X), dummy_na=True).to_numpy(float)
    direct = direct_method(x, log.action, log.y, [doses for doses, _ in rules.values()], seed)[1]
    for (name, (doses, truth)), value in zip(rules.items(), direct, strict=True):
        row = record(ours[name], truth, rule=name) | {"direct": value - truth}
        for factor in (0.25, 0.5, 1, 2):
            bandwidth = factor * log.action.std() * len(doses) ** -0.2
            weights = norm.pdf(log.action, doses, bandwidth) / log.propensity
            row[f"ips {factor}"] = self_normalised(weights, log.y) - truth
        yield row


def report(title: str, rows: list[dict[str, Any]]) -> None:
    runs = pd.DataFrame(rows)
    runs = pd.concat([runs, runs.assign(rule="all")])
    table = runs.groupby("rule", sort=False).apply(summarise)[USUAL]
    if "direct" in runs:
        rivals = runs.filter(regex="^ips|^direct").groupby(runs.rule, sort=False).agg(rmse)
        table["direct RMSE"] = rivals.direct
        table["IPS RMSE"] = rivals.filter(like="ips").min(axis=1)
        title += "; IPS has the best of four bandwidths, with hindsight"
    show(title, table)


def curve(options: argparse.Namespace) -> None:
    rows, n = [], 300 if options.quick else 2000
    doses = (-0.5, 0, 0.25, 0.5, 0.75, 1, 1.5)
    for seed in seeds(options, 30):
        rules = {f"dose {d}": (np.full(n, float(d)), dose_curve_truth(d)) for d in doses}
        rows += compare(dose_curve(n, seed), rules, seed, not options.ours_only)
    report("The dose curve", rows)


def corner(options: argparse.Namespace) -> None:
    """The response is `slope` times the distance from a best dose, which differs by run."""
    rows, n = [], 300 if options.quick else 2000
    for slope in (2,) if options.quick else (0, 1, 2):
        for seed in seeds(options, 50):
            rng = np.random.default_rng([seed, slope])
            X, noise, best = rng.normal(size=(n, 4)), rng.normal(size=n), rng.uniform(-0.5, 0.5)
            dose = 0.5 * X[:, 0] + noise
            y = slope * np.abs(dose - best) + X[:, 0] + 0.5 * X[:, 1] + rng.normal(size=n)
            evaluator = PolicyEvaluator(random_state=seed).fit(X, y, dose)
            for step in (0, 0.3):
                estimate, rule = evaluator.evaluate(best + step), f"slope {slope}, {step} away"
                rows.append(record(estimate, slope * step, rule=rule))
    report("At and beside a corner", rows)


def _best_dose(X: np.ndarray) -> np.ndarray:
    return np.sin(X[:, 0]) + 0.3 * X[:, 1] * X[:, 2]


def breaks(options: argparse.Namespace) -> None:
    """The outcome depends on the dose less a best one, which is 0 or differs from row to row."""
    shapes = {
        "smooth": lambda u: np.cos(1.5 * u),
        "corner": lambda u: -2 * np.abs(u),
        "jump": lambda u: 1.5 * (u > -0.1),
        "yes/no cusp": lambda u: 0.15 + 0.4 * np.exp(-1.5 * np.abs(u)),
    }
    bests = {"fixed": lambda X: np.zeros(len(X)), "by row": _best_dose}
    rows, n = [], 300 if options.quick else 3000
    for (shape, curve), (kind, best) in product(shapes.items(), bests.items()):
        for seed in seeds(options, 12):
            rng = np.random.default_rng([seed, len(shape), len(kind)])
            X, others = rng.normal(size=(n, 4)), rng.normal(0.2, 0.9, size=(n // 2, 4))
            dose = 0.5 * best(X) + 0.5 * X[:, 3] + rng.normal(size=n)
            mean = curve(dose - best(X)) + 0.1 * np.tanh(X[:, 3])
            y = 1.0 * (rng.random(n) < mean) if "yes/no" in shape else rng.normal(mean, 0.5)
            evaluator = PolicyEvaluator(random_state=seed).fit(X, y, dose)
            mix = Sampler(lambda X, rng, best=best: np.where(rng.random(len(X)) < 0.5, best(X), 1))
            questions = {
                "best": (best, None, curve(0)),
                "even mix": (mix, None, np.mean(curve(0) + curve(1 - best(X))) / 2),
                "array": (best(others), others, curve(0)),
            }
            for name, (policy, table, truth) in questions.items():
                truth += 0.1 * np.tanh((X if table is None else table)[:, 3]).mean()
                estimate = evaluator.evaluate(policy, X=table)
                rows.append(record(estimate, truth, shape=shape, best=kind, policy=name))
    table = pd.DataFrame(rows).groupby(["shape", "best", "policy"], sort=False).apply(summarise)
    show("Corners and jumps", table[["RMSE", "bias", "stderr", "reliable", "coverage if reliable"]])


def warfarin(options: argparse.Namespace) -> None:
    if not options.data:
        return
    table = pd.read_csv(options.data / "warfarin" / "iwpc.csv.gz", low_memory=False)
    table = table.dropna(subset=["Therapeutic Dose of Warfarin", "Weight (kg)", "Age"])
    right = table["Therapeutic Dose of Warfarin"].to_numpy()
    weight, age = table["Weight (kg)"].to_numpy(), table.Age.str[:2].astype(float).to_numpy()
    X = table.filter(
        regex="^(Gender|Race .OMB|Height|Weight|Amiodarone|CYP2C9 cons|VKORC1 +-1639 cons)"
    )
    X = X.assign(age=age)
    usual = 31 + 0.3 * (weight - weight.mean()) - 0.3 * (age - age.mean())
    gene = X.filter(like="VKORC1").iloc[:, 0].map({"A/A": -10, "G/G": 10}).fillna(0).to_numpy(float)
    rules = {f"{dose} mg": np.full(len(X), float(dose)) for dose in (20, 25, 30, 35, 40)}
    rules |= {"weight and age": usual, "with VKORC1": usual + gene}
    rows = []
    for seed in seeds(options, 30):
        noise = np.random.default_rng(seed).standard_normal(len(X))
        log = SimulatedLog(
            X, usual + 10 * noise, np.abs(usual + 10 * noise - right), norm.pdf(noise) / 10
        )
        known = {name: (doses, np.abs(doses - right).mean()) for name, doses in rules.items()}
        rows += compare(log, known, seed, not options.ours_only)
    report("Warfarin, in mg a week", rows)


if __name__ == "__main__":
    parts = {"curve": curve, "corner": corner, "breaks": breaks, "warfarin": warfarin}
    arguments = parser(__doc__, parts)
    arguments.add_argument("--ours-only", action="store_true", help="leave out the baselines")
    options = arguments.parse_args()
    for name in options.only or parts:
        parts[name](options)
