"""The gradient against the simulator's, learned policies, and an experiment joined with a log."""

from __future__ import annotations

import argparse
import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from _common import record, run_parts, seeds, show, summarise
from scipy.special import expit, softmax
from scipy.stats import norm

from cme import Estimate, PolicyEvaluator, PolicyLearner
from cme.policies import GaussianPolicy, PlackettLucePolicy, SoftmaxPolicy
from evaluation.simulated.discrete import Rough, SimulatedLog, Smooth
from evaluation.simulated.doses import dose_curve
from evaluation.simulated.slates import Recommender


def _softmax(n: int, seed: int) -> tuple[PolicyEvaluator, Any, np.ndarray]:
    world, rng = Smooth(seed=seed), np.random.default_rng([seed, 1])
    log, X = world.draw(n, seed), world.contexts(40 * n, rng)
    policy = SoftmaxPolicy(0.3 * rng.standard_normal((6, 4)))
    chances, means = policy.predict_proba(X), world.means(X)
    truth = X.T @ (chances * (means - np.sum(chances * means, axis=1, keepdims=True)))
    return PolicyEvaluator(random_state=seed).fit(log.X, log.y, log.action), policy, truth


def _gaussian(n: int, seed: int) -> tuple[PolicyEvaluator, Any, np.ndarray]:
    log, X = dose_curve(n, seed, 6), dose_curve(40 * n, seed + 1, 6).X
    policy = GaussianPolicy(0.2 * np.random.default_rng([seed, 1]).standard_normal(6), 0.3)
    truth = X.T @ (1.2 + 2 * policy.predict(X) + X[:, 0])
    return PolicyEvaluator(random_state=seed).fit(log.X, log.y, log.action), policy, truth


def _plackett_luce(n: int, seed: int) -> tuple[PolicyEvaluator, Any, np.ndarray]:
    world, rng = Recommender(seed), np.random.default_rng([seed, 1])
    log = world.draw(n, 0.3, seed)
    policy = PlackettLucePolicy(0.05 * rng.standard_normal((10, 10)), world.items, world.length)
    draws = replace(policy, n_draws=n // 10).draw(world.users, rng)
    logits = np.einsum("ud,usd->us", world.users, world.items[draws.actions].mean(axis=2))
    clicks = expit(logits[..., None] + norm.ppf((np.arange(20) + 0.5) / 20)).mean(axis=-1)
    truth = policy.score(world.users, draws.actions, draws.advantages(clicks))
    evaluator = PolicyEvaluator(random_state=seed, slate_kernel="mean")
    return evaluator.fit(log.X, log.y, log.action, item_features=world.items), policy, truth


def gradients(options: argparse.Namespace) -> None:
    rows = []
    for name, make in (
        ("softmax", _softmax),
        ("Gaussian", _gaussian),
        ("Plackett–Luce", _plackett_luce),
    ):
        for seed in seeds(options, 10):
            evaluator, policy, truth = make(300 if options.quick else 10_000, seed)
            row: dict[str, Any] = {"policy": name}
            for label, corrected in ("plain", False), ("corrected", True):
                found = evaluator.gradient(policy, corrected)
                row[label] = np.sum(found * truth) / np.linalg.norm(found) / np.linalg.norm(truth)
            rows.append(row)
    runs = pd.DataFrame(rows).groupby("policy", sort=False)
    show(
        "Cosine with the true gradient, n = 10,000", runs.mean().assign(least=runs.corrected.min())
    )


def policies(options: argparse.Namespace) -> None:
    rows = []
    for name, world in (
        ("smooth", Smooth(seed=options.first_seed)),
        ("rough", Rough(seed=options.first_seed)),
    ):
        X = world.contexts(1000 if options.quick else 10_000, np.random.default_rng(2**31))
        means = world.means(X)
        logger = np.sum(softmax(world.logging_scores(X), axis=1) * means, axis=1).mean()
        for seed in seeds(options, 30):
            log = world.draw(300 if options.quick else 10_000, seed)
            learner = PolicyLearner(random_state=seed).fit(log.X, log.y, log.action)
            gain = means[np.arange(len(means)), learner.predict(X)].mean() - logger
            rows.append(
                record(
                    learner.gain_,
                    gain,
                    world=name,
                    closed=gain / (means.max(axis=1).mean() - logger),
                )
            )
    runs = pd.DataFrame(rows).groupby("world", sort=False)
    closed = runs.closed.agg(**{"gap closed": "mean", "worst run": "min"})
    errors = runs.apply(summarise)[["RMSE", "bias", "coverage", "reliable"]]
    show("The kernel policy against the logger, n = 10,000", closed.join(errors))


def _combined(world: Smooth, trial: SimulatedLog, log: SimulatedLog, seed: int) -> Estimate:
    columns = (np.concatenate([vars(trial)[c], vars(log)[c]]) for c in ("X", "y", "action"))
    source = np.repeat(["trial", "log"], [len(trial.y), len(log.y)])
    evaluator = PolicyEvaluator(random_state=seed).fit(*columns, source=source, randomized="trial")
    return evaluator.evaluate(world.target)


def _warns(estimate: Estimate) -> bool:
    return any("probably confounded" in warning for warning in estimate.diagnostics.warnings)


def sources(options: argparse.Namespace) -> None:
    rows, (small, large) = [], (100, 300) if options.quick else (500, 20_000)
    for hidden in (1.0,) if options.quick else (0.0, 0.3, 1.0):
        world = Smooth(hidden=hidden, seed=options.first_seed)
        truth = world.value(n=50 * large)
        for seed in seeds(options, 30):
            a, b = world.draw(small, 2 * seed, randomized=True), world.draw(large, 2 * seed + 1)
            alone = PolicyEvaluator(random_state=seed).fit(a.X, a.y, a.action)
            estimates = alone.evaluate(world.target), _combined(world, a, b, seed)
            for label, each in zip(("trial alone", "combined"), estimates, strict=True):
                rows.append(record(each, truth, hidden=hidden, estimate=label, warned=_warns(each)))
    runs = pd.DataFrame(rows).groupby(["hidden", "estimate"], sort=False)
    table = runs.apply(summarise)[["RMSE", "bias", "coverage"]].assign(warned=runs.warned.mean())
    show("500 randomised rows and 20,000 logged under a hidden confounder of each strength", table)


def hidden_bias(options: argparse.Namespace) -> None:
    """The test's level on a sound log. Then its power, on a new trial and log whose outcomes are
    raised by just the bias that the first answer's note says would show 4 times in 5."""
    rows, (small, large) = [], (100, 200) if options.quick else (500, 2000)
    for seed in seeds(options, 100):
        world, bias = Smooth(seed=seed), 0.0
        for number, kind in enumerate(("none", "the one stated")):
            trial = world.draw(small, 4 * seed + number, randomized=True)
            log = world.draw(large, 4 * seed + 2 + number)
            estimate = _combined(world, trial, replace(log, y=log.y + bias), seed)
            rows.append({"bias": kind, "size": bias, "warned": _warns(estimate)})
            if not (stated := re.search(r"of ([\d.]+) or more", str(estimate.diagnostics.notes))):
                break
            bias = float(stated[1])
    runs = pd.DataFrame(rows).groupby("bias", sort=False)
    show("Warnings of a hidden bias, with 500 + 2,000 rows", runs.mean().assign(runs=runs.size()))


if __name__ == "__main__":
    parts = {"gradients": gradients, "policies": policies, "sources": sources}
    run_parts(__doc__, parts | {"hidden-bias": hidden_bias})
