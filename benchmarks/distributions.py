"""The CDF against weighting by true propensities, and the plain embedding's convergence."""

from __future__ import annotations

import argparse

import numpy as np
import pandas as pd
from _common import run_parts, seeds, show

from cme import CounterfactualMeanEmbedding, PolicyEvaluator
from cme.kernels import Delta, Gaussian
from evaluation.simulated.discrete import Rough, Smooth, draw_actions

ON_Y = Gaussian(2.0)


def cdf(options: argparse.Namespace) -> None:
    rows = []
    for name, world in (
        ("smooth", Smooth(seed=options.first_seed)),
        ("rough", Rough(seed=options.first_seed)),
    ):
        outcomes = np.sort(world.outcomes(10_000 if options.quick else 1_000_000))
        points = np.quantile(outcomes, np.linspace(0.001, 0.999, 999))
        truth = np.searchsorted(outcomes, points, side="right") / len(outcomes)
        for seed in seeds(options, 30):
            log = world.draw(300 if options.quick else 2000, seed)
            ours = (
                PolicyEvaluator(random_state=seed)
                .fit(log.X, log.y, log.action)
                .evaluate(world.target)
            )
            weights = world.target(log.X)[np.arange(len(log.y)), log.action] / log.propensity
            weighted = weights @ (log.y[:, None] <= points) / weights.sum()
            grid, lower, upper = ours.distribution.band()
            on_grid = np.searchsorted(outcomes, grid, side="right") / len(outcomes)
            row = {"world": name, "ours": np.abs(ours.distribution.cdf(points) - truth).max()}
            row["self-normalised, true propensities"] = np.abs(weighted - truth).max()
            rows.append(row | {"95% band holds": np.all((lower <= on_grid) & (on_grid <= upper))})
    show("Mean of the CDF's largest error", pd.DataFrame(rows).groupby("world", sort=False).mean())


def slopes(title: str, rows: list[dict[str, float]]) -> None:
    table = pd.DataFrame(rows).groupby("n").mean()
    slope = np.polyfit(np.log(table.index), np.log(table), 1)[0]
    table = table.rename(index="{:,}".format)
    table.loc["slope"] = slope
    show(title, table)


def sizes(options: argparse.Namespace) -> tuple[int, ...]:
    return (100, 200) if options.quick else (250, 1000, 4000, 16_000)


def distance(outcomes: np.ndarray, weights: np.ndarray, truth: np.ndarray) -> float:
    """The MMD from a large sample. Outcomes are binned finely, which spares an n × n kernel."""
    edges = np.linspace(min(outcomes.min(), truth.min()), max(outcomes.max(), truth.max()), 1001)
    gap = np.histogram(outcomes, edges, weights=weights)[0]
    gap -= np.histogram(truth, edges)[0] / len(truth)
    return float(np.sqrt(gap @ ON_Y((edges[1:] + edges[:-1]) / 2) @ gap))


def theorem(options: argparse.Namespace) -> None:
    """A world that meets the theorem's assumptions with α = β = 1, so that the ridge n^(−1/3)
    promises a slope of −1/3 or steeper.

    x is an angle, and the kernel is Gaussian on the circle, so its eigenfunctions are sines and
    cosines. The ratio of the densities is 1 + cos x, and y is a mixture of two normals with the
    shares (1 ± cos x) / 2: both are sums of two eigenfunctions.
    """

    def draw(n: int, rng: np.random.Generator, tilted: bool) -> tuple[np.ndarray, np.ndarray]:
        x = rng.uniform(-np.pi, np.pi, n)
        x += np.pi * (tilted & (rng.random(n) > 1 + np.cos(x)))
        y = 3.0 * (rng.random(n) < (1 + np.cos(x)) / 2) + rng.standard_normal(n)
        return np.column_stack([np.cos(x), np.sin(x)]), y

    rows, truth = [], draw(1_000_000, np.random.default_rng(2**31), True)[1]
    for n in sizes(options):
        for seed in seeds(options, 30):
            rng = np.random.default_rng([seed, n])
            (X, y), (target, _) = draw(n, rng, False), draw(n, rng, True)
            # Thirty landmarks span this kernel to rounding, so the solve is the exact one.
            core = CounterfactualMeanEmbedding(Gaussian(1.0), ON_Y, 0.1 * n ** (-1 / 3), 30, False)
            weights = core.set_params(random_state=seed).fit(X, y).weights(target)
            rows.append({"n": n, "MMD": distance(y, weights, truth)})
    slopes("The published embedding's distance from the true one, under the theorem", rows)


def convergence(options: argparse.Namespace) -> None:
    world, rows = Smooth(seed=options.first_seed), []
    kernel = Gaussian(columns=range(6)) * Delta(columns=[6])
    truth = world.outcomes(10_000 if options.quick else 1_000_000)
    for n in sizes(options):
        for seed in seeds(options, 10):
            log, row = world.draw(n, seed), {}
            chosen = draw_actions(world.target(log.X), np.random.default_rng([seed, 1]))
            X, target = (np.column_stack([log.X, action]) for action in (log.action, chosen))
            core = CounterfactualMeanEmbedding(kernel, ON_Y, random_state=seed).fit(X, log.y)
            row["default"] = distance(log.y, core.weights(target), truth)
            ridges = {"predict's ridge": core.ridge_, "ridge 0.01 / √n": 0.01 * n**-0.5}
            for name, ridge in ridges.items():
                weights = core.set_params(ridge=ridge).fit(X, log.y).weights(target)
                row[name] = distance(log.y, weights, truth)
            rows.append(row | {"n": n})
    slopes("The embedding's distance from the true one, on smooth", rows)


if __name__ == "__main__":
    run_parts(__doc__, {"cdf": cdf, "theorem": theorem, "convergence": convergence})
