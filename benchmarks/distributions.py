"""The CDF against weighting by true propensities, and the plain embedding's convergence."""

from __future__ import annotations

import argparse

import numpy as np
import pandas as pd
from _common import run_parts, seeds, show

from cme import CounterfactualMeanEmbedding, Embedding, PolicyEvaluator
from cme.kernels import Delta, Gaussian
from evaluation.simulated.discrete import Rough, Smooth, draw_actions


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


def convergence(options: argparse.Namespace) -> None:
    world, rows = Smooth(seed=options.first_seed), []
    kernel, on_y = Gaussian(columns=range(6)) * Delta(columns=[6]), Gaussian(2.0)
    counts, edges = np.histogram(world.outcomes(10_000 if options.quick else 1_000_000), 1000)
    truth = Embedding((edges[1:] + edges[:-1]) / 2, counts / counts.sum(), on_y)
    for n in (100, 200) if options.quick else (125, 250, 500, 1000, 2000):
        for seed in seeds(options, 30):
            log = world.draw(n, seed)
            chosen = draw_actions(world.target(log.X), np.random.default_rng([seed, 1]))
            # The theorem's schedule n^(−1/2), which is its case α = β = 1/2.
            core = CounterfactualMeanEmbedding(kernel, on_y, 0.01 * n**-0.5, None, False)
            core.fit(np.column_stack([log.X, log.action]), log.y)
            rows.append({"n": n, "MMD": core.embed(np.column_stack([log.X, chosen])).mmd(truth)})
    table = pd.DataFrame(rows).groupby("n").mean()
    show("The published embedding's distance from the true one, on smooth", table)
    print(f"\nSlope on log scales: {np.polyfit(np.log(table.index), np.log(table.MMD), 1)[0]:.2f}")


if __name__ == "__main__":
    run_parts(__doc__, {"cdf": cdf, "convergence": convergence})
