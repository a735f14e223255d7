"""A logger that learns from its own log, day by day, while the base rate may drift."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from evaluation.simulated.discrete import draw_actions

POSTERIOR_DRAWS = 2_000


@dataclass(frozen=True)
class Bandit:
    """Each day's rows get their actions by what the earlier days' mean outcomes show.

    Attributes:
        effects: What each action adds to the outcome.
        method: "thompson" samples from the posterior, and "greedy" takes the best so far.
        exploration: The share of even exploration.
        drift: How far the base rate rises over all the days, with a weekly wave beside it.
    """

    effects: tuple[float, ...] = (0.0, 0.15, 0.3)
    method: str = "thompson"
    exploration: float = 0.003
    drift: float = 1.0
    n_days: int = 30

    def draw(self, n: int, seed: int) -> pd.DataFrame:
        """Columns x0, x1, day, action, propensity and y."""
        rng, count, size = np.random.default_rng(seed), len(self.effects), n // self.n_days
        sums, sizes, days = np.zeros(count), np.ones(count), []
        for day in range(self.n_days):
            spread = sizes**-0.5 * (self.method == "thompson" or not day)
            draws = sums / sizes + spread * rng.standard_normal((POSTERIOR_DRAWS, count))
            chances = np.bincount(draws.argmax(axis=1), minlength=count) / POSTERIOR_DRAWS
            chances = (1 - self.exploration) * chances + self.exploration / count
            x, action = (
                rng.standard_normal((size, 2)),
                draw_actions(np.tile(chances, (size, 1)), rng),
            )
            base = self.drift * (day / self.n_days + 0.2 * np.sin(day))
            y = base + np.take(self.effects, action) + 0.5 * x[:, 0] + rng.standard_normal(size)
            sums, sizes = (
                sums + np.bincount(action, y, count),
                sizes + np.bincount(action, None, count),
            )
            columns = {"day": day, "action": action, "propensity": chances[action], "y": y}
            days.append(pd.DataFrame(x, columns=["x0", "x1"]).assign(**columns))
        return pd.concat(days, ignore_index=True)
