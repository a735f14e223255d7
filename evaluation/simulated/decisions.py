"""Logs whose best rule is known: a shallow tree, a large catalogue, and a guardrail."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from evaluation.simulated.discrete import SimulatedLog, draw_actions


class Customers:
    """Three actions, on columns in everyday units, with a category and gaps. The best rule is a
    tree of depth 2: from the age of 50 a call unless income is low, and below it an e-mail in two
    of five regions. The wrong action loses what the right one gains, half the noise's spread."""

    actions = np.array(["call", "email", "none"])

    def contexts(self, n: int, rng: np.random.Generator) -> pd.DataFrame:
        income = np.round(rng.lognormal(10.5, 0.5, n), -1)
        frame = pd.DataFrame(
            {
                "age": rng.integers(18, 81, n),
                "income": np.where(rng.random(n) < 0.1, np.nan, income),
                "region": rng.choice(["north", "south", "east", "west", "islands"], n),
                "visits": rng.poisson(3, n),
            }
        )
        return frame.join(pd.DataFrame(rng.standard_normal((n, 4))).add_prefix("noise"))

    def means(self, X: pd.DataFrame) -> np.ndarray:
        """(n, 3), in the order of `actions`."""
        call = (X.age >= 50) & ~(X.income < 28_000)
        email = (X.age < 50) & X.region.isin(["north", "islands"])
        effects = np.column_stack([call - 0.5, email - 0.5, np.zeros(len(X))])
        return effects + (np.sin(X.age / 10) + 0.3 * X.visits).to_numpy()[:, None]

    def draw(self, n: int, seed: int) -> SimulatedLog:
        rng, rows = np.random.default_rng(seed), np.arange(n)
        X = self.contexts(n, rng)
        scores = np.column_stack([0.2 * (X.visits - 3), (45 - X.age) / 40, np.zeros(n)])
        chances = softmax(scores, axis=1)
        taken = draw_actions(chances, rng)
        y = self.means(X)[rows, taken] + rng.standard_normal(n)
        return SimulatedLog(X, self.actions[taken], y, chances[rows, taken])


class Marketplace:
    """One item of a large catalogue for each visitor. Visitors like items near their own taste,
    and the logger leans toward those. `quirks` is the spread of the items' own effects, which
    their features do not show."""

    def __init__(self, n_items: int = 3_000, quirks: float = 0.0, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        self.items, self.tastes = rng.standard_normal((n_items, 5)), rng.normal(0, 0.3, (6, 5))
        self.own = quirks * rng.standard_normal(n_items)

    def contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((n, len(self.tastes)))

    def means(self, X: np.ndarray) -> np.ndarray:
        """(n, n_items)."""
        appeal = 0.2 * self.items[:, 0] - 0.1 * np.sum(self.items**2, axis=1) + self.own
        return 0.4 * X @ self.tastes @ self.items.T + appeal + np.sin(X[:, :1])

    def chances(self, X: np.ndarray, lean: float = 0.2) -> np.ndarray:
        """(n, n_items): the logger's or, with another `lean`, another policy's."""
        return softmax(lean * X @ self.tastes @ self.items.T, axis=1)

    def draw(self, n: int, seed: int) -> SimulatedLog:
        rng, rows = np.random.default_rng(seed), np.arange(n)
        X = self.contexts(n, rng)
        chances = self.chances(X)
        taken = draw_actions(chances, rng)
        y = self.means(X)[rows, taken] + rng.standard_normal(n)
        return SimulatedLog(X, taken, y, chances[rows, taken])


class Newsletter:
    """Three kinds of mailing, which earn `revenue` and make some readers leave. Those who buy most
    from a mailing are also likelier to leave over it, so a guardrail on `left` binds. The logger
    leans toward them."""

    actions = np.array(["daily", "none", "weekly"])

    def contexts(self, n: int, rng: np.random.Generator) -> pd.DataFrame:
        return pd.DataFrame(rng.standard_normal((n, 5))).add_prefix("x")

    def means(self, X: pd.DataFrame) -> dict[str, np.ndarray]:
        """By outcome, (n, 3) in the order of `actions`."""
        appetite = (0.6 + 0.5 * X.x0 + 0.3 * (X.x2 > 0)).to_numpy()[:, None]
        annoyance = expit(1.5 * X.x1 + 0.7 * X.x0).to_numpy()[:, None]
        revenue = np.sin(X.x3).to_numpy()[:, None] + appetite * [1.0, 0.0, 0.6]
        return {"revenue": revenue, "left": 0.03 + annoyance * [0.2, 0.0, 0.08]}

    def draw(self, n: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
        """The contexts, both outcomes, and the actions."""
        rng, rows = np.random.default_rng(seed), np.arange(n)
        X = self.contexts(n, rng)
        taken = draw_actions(softmax(np.outer(X.x0, [0.4, -0.4, 0]), axis=1), rng)
        means = {name: table[rows, taken] for name, table in self.means(X).items()}
        revenue = means["revenue"] + rng.standard_normal(n)
        left = 1 * (rng.random(n) < means["left"])
        return X, pd.DataFrame({"revenue": revenue, "left": left}), self.actions[taken]
