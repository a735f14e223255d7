"""The ranking experiment, on MQ2008 or on any file in MSLR-WEB30K's format."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from _common import USUAL, parser, record, rmse, seeds, show, summarise
from _vector_baselines import direct_method, self_normalised

from cme import PolicyEvaluator
from evaluation.letor import Documents, read_letor
from evaluation.simulated.slates import Ranking, draw_slates


def made_up_mslr() -> Documents:
    """A small file with MSLR's 136 features and five grades, written and read back."""
    rng, lines = np.random.default_rng(0), []
    for row, features in enumerate(rng.standard_normal((240, 136))):
        grade = int(np.clip(1 + features[0] + features[100], 0, 4))
        pairs = " ".join(f"{j}:{value:.4f}" for j, value in enumerate(features, 1))
        lines.append(f"{grade} qid:{1 + row // 12} {pairs} \r\n")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "train.txt").write_text("".join(lines), newline="")
        return read_letor(Path(folder) / "train.txt")


def slots(slates: np.ndarray, n_candidates: int) -> np.ndarray:
    """One indicator for each pair of a position and a candidate."""
    return np.eye(n_candidates, dtype=np.float32)[slates].reshape(len(slates), -1)


def pseudo_inverse(world: Ranking, draws: int) -> np.ndarray:
    """Γ⁺ of Swaminathan et al. (2017), from the true logger's slates."""
    rng, count, moment = np.random.default_rng(0), len(world.scores), 0.0
    for _ in range(20):
        drawn = slots(
            draw_slates(np.tile(world.scores, (draws // 20, 1)), world.target.shape[1], rng)[0],
            count,
        )
        moment = moment + (drawn.T @ drawn).astype(float) / draws
    return np.linalg.pinv(moment, rcond=1e-9, hermitian=True)


def main() -> None:
    arguments = parser(__doc__, ["ndcg", "err"])
    arguments.add_argument("--file", type=Path, nargs="+", help="LETOR files, in place of MQ2008")
    arguments.add_argument("--candidates", type=int, default=10, help="100 for MSLR")
    arguments.add_argument("--length", type=int, default=5, help="10 for MSLR")
    arguments.add_argument("--rows", type=int, default=5000)
    options = arguments.parse_args()
    files = options.file or (sorted((options.data / "mq2008").glob("*.gz")) if options.data else [])
    parts = [read_letor(file) for file in files] or [made_up_mslr()]
    documents, rows = Documents(*map(np.concatenate, zip(*parts, strict=True))), []
    kernel = "mean" if options.quick else "auto"
    for metric in options.only or ["ndcg", "err"][options.quick :]:
        world = Ranking(documents, options.candidates, options.length, metric=metric)
        truth, inverse = world.value(), pseudo_inverse(world, 2000 if options.quick else 200_000)
        for seed in seeds(options, 30):
            log = world.draw(200 if options.quick else options.rows, seed)
            # A query is described by its candidates' mean features.
            X, target = world.features.mean(axis=1)[log.X], world.target[log.X]
            shown, wanted = (
                world.features[log.X[:, None], slates] for slates in (log.action, target)
            )
            evaluator = PolicyEvaluator(
                action_type="slate", random_state=seed, slate_kernel=kernel
            ).fit(X, log.y, shown)
            row = record(evaluator.evaluate(wanted), truth, metric=metric)
            discount = 1 / np.log2(2 + np.arange(options.length))
            residuals, (direct,) = direct_method(
                X, discount @ shown, log.y, [discount @ wanted], seed
            )
            exact = np.all(log.action == target, axis=1) / log.propensity
            weights = np.sum(
                slots(target, options.candidates) @ inverse * slots(log.action, options.candidates),
                axis=1,
            )
            values = {
                "direct": direct,
                "weighted IPS": self_normalised(exact, log.y),
                "DR": direct + self_normalised(exact, residuals),
                "pseudo-inverse": np.mean(weights * log.y),
                "weighted pseudo-inverse": self_normalised(weights, log.y),
                # The true rewards on the logged queries: their error is that of the sample alone.
                "oracle": world.reward(log.X, target).mean(),
            }
            rows.append(row | {name: value - truth for name, value in values.items()})
    runs = pd.DataFrame(rows).groupby("metric", sort=False)
    table = runs.apply(summarise)[USUAL].join(runs[list(values)].agg(rmse))
    show("Ours, and the baselines' RMSE", table)


if __name__ == "__main__":
    main()
