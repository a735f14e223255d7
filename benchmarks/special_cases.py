"""Parts that serve one kind of log, each taken out on worlds that it was not built for."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from _common import record, run_parts, seeds, show, summarise
from scipy.special import expit

from cme import Estimate, InstrumentalEffect, PolicyEvaluator, SequentialEvaluator
from evaluation.simulated.discrete import Smooth
from evaluation.simulated.slates import draw_slates

Trial = Callable[[int, bool], Iterator[tuple[str, Estimate, float]]]


def compare(
    options: argparse.Namespace,
    trial: Trial,
    runs: int,
    removals: dict[str, Callable[[], AbstractContextManager[Any]]],
) -> None:
    warnings.simplefilter("ignore")
    rows = []
    for name, removal in ({"nothing": nullcontext} | removals).items():
        with removal():
            for seed in seeds(options, runs):
                for world, estimate, truth in trial(seed, options.quick):
                    rows.append(record(estimate, truth, world=world, without=name))
    table = pd.DataFrame(rows).groupby(["world", "without"]).apply(summarise)
    show(trial.__doc__ or "", table)


def restaurant(seed: int, *, n_guests: int, n: int) -> tuple[PolicyEvaluator, np.ndarray, float]:
    """A fit to n menus of 3 dishes in 12, a target's menus, and their true value. Guests have
    tastes that no column shows."""
    rng = np.random.default_rng(seed)
    dishes, guests = rng.normal(size=(12, 4)), rng.normal(size=(n_guests, 3))
    tastes = np.tanh(guests @ rng.normal(size=(3, 4))) + 0.7 * rng.normal(size=(n_guests, 4))
    liking = 0.5 * tastes @ dishes.T
    who = rng.integers(n_guests, size=n)
    known = np.tanh(guests @ rng.normal(size=(3, 12)))
    served, _ = draw_slates(known[who], 3, rng)
    wanted = np.argsort(-(liking if n_guests < n else -known)[who], axis=1)[:, :3]
    logged, target = (
        expit(liking[who[:, None], menu]) @ [1.0, 0.7, 0.5] for menu in (served, wanted)
    )
    evaluator = PolicyEvaluator(random_state=seed).fit(
        guests[who], logged + 0.3 * rng.normal(size=n), served, item_features=dishes
    )
    return evaluator, wanted, target.mean()


def regulars(seed: int, quick: bool) -> Iterator[tuple[str, Estimate, float]]:
    """Menus for guests who return"""
    evaluator, wanted, truth = restaurant(seed, n_guests=40, n=200 if quick else 2000)
    yield "40 guests", evaluator.evaluate(wanted), truth


RESPONSES = {
    "a ceiling": lambda d: np.minimum(2 * d, 0),
    "a soft threshold": lambda d: np.logaddexp(0, 6 * d) / 3,
    "a sigmoid": lambda d: np.tanh(2 * d),
}


def responses(seed: int, quick: bool) -> Iterator[tuple[str, Estimate, float]]:
    """One dose for everyone, where its response turns"""
    rng, n = np.random.default_rng(seed), 200 if quick else 2000
    for name, response in list(RESPONSES.items())[: 1 if quick else None]:
        X, turn = rng.normal(size=(n, 3)), rng.uniform(-0.5, 0.5)
        dose = np.tanh(X[:, 0]) + rng.logistic(0, 0.6, n)
        y = response(dose - turn) * (1 + 0.3 * X[:, 1]) + X[:, 0] + 0.7 * rng.normal(size=n)
        evaluator = PolicyEvaluator(random_state=seed).fit(X, y, dose)
        yield name, evaluator.evaluate(turn), response(0.0)


def many_actions(seed: int, quick: bool) -> Iterator[tuple[str, Estimate, float]]:
    """Many actions in a short log"""
    worlds = {
        "12 smooth actions": Smooth(n_actions=12, seed=seed),
        "6, with a sharp logger": Smooth(n_actions=6, sharpness=2.0, seed=seed),
    }
    for name, world in list(worlds.items())[: 1 if quick else None]:
        log = world.draw(300 if quick else 1500, seed)
        evaluator = PolicyEvaluator(random_state=seed).fit(log.X, log.y, log.action)
        yield name, evaluator.evaluate(world.target), world.value(n=200_000)


def judges(seed: int, quick: bool) -> Iterator[tuple[str, Estimate, float]]:
    """80 judges as the instrument, who differ a little in how often they detain"""
    rng, n = np.random.default_rng(seed), 400 if quick else 3000
    judge, X, hidden = rng.integers(80, size=n), rng.normal(size=(n, 3)), rng.normal(size=n)
    detained = rng.normal(0, 0.4, 80)[judge] + 0.5 * X[:, 0] + hidden + rng.normal(size=n) > 0
    y = detained + np.sin(X[:, 0]) + X[:, 1] + hidden + rng.normal(size=n)
    model = InstrumentalEffect(random_state=seed)
    model.fit(X, y, detained, instrument=pd.Categorical(judge))
    yield "judges", model.effect_, 1.0


def _shop(world: str, n: int, seed: int, always: int | None = None) -> pd.DataFrame:
    """Ten days of n shops. Action 0 is seldom taken when they are busy, and then earns least."""
    rng, days = np.random.default_rng(seed), []
    x = rng.normal(size=(n, 3))
    for day in range(10):
        action = (rng.random(n) < expit(2 * x[:, 0])) * rng.integers(1, 3, n)
        action = action if always is None else np.full(n, always)
        if world == "stock caps the sales":
            y = np.minimum(rng.poisson(np.exp(0.6 * x[:, 0] + 0.5)), np.array([2, 5, 20])[action])
        else:
            breaks = (x[:, 0] > 0.7) & (rng.random(n) < 0.5)
            y = (action > 0) * (1 - 5 * breaks) + 0.3 * (x[:, 1] > 0)
        days.append(pd.DataFrame(x).assign(action=action, y=1.0 * y, shop=np.arange(n), day=day))
        x = 0.7 * x + 0.7 * rng.normal(size=(n, 3)) + np.outer(action == 0, [0.15, 0, 0])
    return pd.concat(days, ignore_index=True)


def shops(seed: int, quick: bool) -> Iterator[tuple[str, Estimate, float]]:
    """Always taking an action that cannot earn what the others do"""
    for world in ["stock caps the sales", "an idle machine never breaks"][: 1 if quick else None]:
        n, n_true = (30, 30) if quick else (200, 20_000)
        log = _shop(world, n, seed)
        evaluator = SequentialEvaluator(random_state=seed)
        evaluator.fit(log[[0, 1, 2]], log.y, log.action, episode=log.shop, step=log.day)
        yield world, evaluator.evaluate(0), _shop(world, n_true, seed, always=0).y.sum() / n_true


def episodes(options: argparse.Namespace) -> None:
    removals = {"reward limits": lambda: patch("cme.designs.sequential.limits.EXPECTED", np.inf)}
    compare(options, shops, 15, removals)


def recurring(options: argparse.Namespace) -> None:
    fewest = "cme.nuisance.recurring.FEWEST_ROWS"
    compare(options, regulars, 10, {"recurring contexts": lambda: patch(fewest, np.inf)})


def slates(options: argparse.Namespace) -> None:
    fitted = cache(restaurant)  # the allowance needs no new fit

    def strangers(seed: int, quick: bool) -> Iterator[tuple[str, Estimate, float]]:
        """Menus that the logger seldom serves"""
        n = 200 if quick else 40_000
        evaluator, wanted, truth = fitted(seed, n_guests=n, n=n)
        yield f"{n:,} menus", evaluator.evaluate(wanted), truth

    share = "cme.estimation.allowance.SLATE_SHARE"
    compare(options, strangers, 10, {"the slate allowance": lambda: patch(share, 0.0)})


def doses(options: argparse.Namespace) -> None:
    removals = {
        "the corner allowance": lambda: patch("cme.nuisance.doses.offsets.SIDE_ROWS", np.inf)
    }
    compare(options, responses, 25, removals)


def labels(options: argparse.Namespace) -> None:
    summaries = "cme.nuisance.outcome.OutcomeRegression.across_actions"
    compare(options, many_actions, 40, {"the summaries": lambda: patch(summaries, None)})


def instruments(options: argparse.Namespace) -> None:
    spread = "cme.designs.two_stage.second_stage.PLAIN_SPREAD"
    compare(options, judges, 30, {"the refit": lambda: patch(spread, 0.0)})


if __name__ == "__main__":
    parts = recurring, slates, doses, labels, instruments, episodes
    run_parts(__doc__, {part.__name__: part for part in parts})
