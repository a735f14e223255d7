"""Slates on the simulated recommender, against weighted IPS, DR and the direct method."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from _common import geometric_mean, parser, record, seeds, show, summarise
from _vector_baselines import direct_method, self_normalised
from matplotlib.figure import Figure

from cme import PolicyEvaluator
from cme.policies import slate_probability
from evaluation.simulated.slates import Recommender

METHODS = ["ours", "direct", "weighted IPS", "DR"]


def run(n: int, alpha: float, seed: int, rivals: bool) -> dict[str, Any]:
    """The baselines get the true propensities, and ours gets none."""
    world = Recommender(seed)
    log, truth = world.draw(n, alpha, seed), world.value()
    evaluator = PolicyEvaluator(random_state=seed).fit(
        log.X, log.y, log.action, item_features=world.items
    )
    row = record(evaluator.evaluate(world.target), truth, n=n, alpha=alpha)
    if not rivals:
        return row | {"ours": row["error"] ** 2}
    slates = world.target.draw(log.X, np.random.default_rng(seed)).actions[:, :4]
    targets = list(world.items[slates].mean(axis=2).swapaxes(0, 1))
    residuals, direct = direct_method(
        log.X, world.items[log.action].mean(axis=1), log.y, targets, seed
    )
    weights = slate_probability(world.target.scores(log.X), log.action)[0] / log.propensity
    dr = direct.mean() + self_normalised(weights, residuals)
    errors = (
        row["error"],
        *(v - truth for v in (direct.mean(), self_normalised(weights, log.y), dr)),
    )
    return row | dict(zip(METHODS, np.square(errors), strict=True))


def plot(by_alpha: pd.DataFrame, by_size: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    by_alpha.plot(
        ax=left, logy=True, marker="o", xlabel="α (n = 5,000)", ylabel="mean squared error"
    )
    by_size.plot(ax=right, loglog=True, marker="o", xlabel="n (α = −0.3)", legend=False)
    right.set_xticks(by_size.index, [f"{n:,}" for n in by_size.index])
    right.set_xticks([], minor=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    arguments = parser(__doc__, ["alpha", "size"])
    arguments.add_argument("--plot", type=Path, help="where to save the figure")
    arguments.add_argument("--ours-only", action="store_true", help="leave out the baselines")
    arguments.add_argument("--alphas", type=float, nargs="+", default=[-0.9, -0.3, 0.3, 0.9])
    options = arguments.parse_args()
    n, parts = 300 if options.quick else 5000, options.only or ["alpha", "size"]
    settings = [(n, alpha) for alpha in options.alphas if "alpha" in parts]
    settings += [(size, -0.3) for size in (n // 10, n // 3) if "size" in parts]
    settings = settings[1::3] if options.quick else settings
    runs = pd.DataFrame(
        [run(*s, seed, not options.ours_only) for s in settings for seed in seeds(options, 30)]
    )
    table = runs.groupby(["n", "alpha"]).apply(summarise)[["coverage", "reliable"]]
    errors = runs.groupby(["n", "alpha"])[METHODS[:1] if options.ours_only else METHODS].mean()
    show("Mean squared error, and our coverage", errors.join(table))
    if "alpha" in parts:
        show("Geometric mean over α", errors.loc[n].apply(geometric_mean).to_frame().T)
    if options.plot:
        plot(errors.loc[n], errors.xs(-0.3, level="alpha"), options.plot)


if __name__ == "__main__":
    main()
