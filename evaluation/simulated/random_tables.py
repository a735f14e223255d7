"""The contexts of a random world: correlated columns of every ordinary kind."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri
from scipy.stats import poisson

KINDS = {"normal": 0.45, "skewed": 0.2, "count": 0.15, "yes/no": 0.2}
FACTORS = 3  # hidden ones, through which the columns are correlated
LARGEST = 4.0  # in standard deviations: the terms see a skewed column cut off there


@dataclass(frozen=True)
class Rows:
    """`logged` (n, d) is what the log shows, with NaN for a gap. `numbers` (n, d) is what the
    terms read: the same on a standard scale, with 0 for a gap, so that the log hides nothing.
    `levels` (n, categories) numbers each row's levels."""

    logged: np.ndarray
    numbers: np.ndarray
    levels: np.ndarray


class RandomTable:
    """8 to 60 numeric columns, and up to two categories of 5 to 1,000 levels of unequal sizes."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.n_numbers = d = int(rng.integers(8, 61))
        self.kinds = rng.choice(list(KINDS), d, p=list(KINDS.values()))
        self.kinds[:4] = "normal", "skewed", "normal", "normal"
        self.loadings = rng.normal(0, rng.uniform(0.1, 0.5), (FACTORS, d))
        self.shapes = rng.uniform(0.2, 1, d)  # a skew, a count's mean or a flag's share
        self.gaps = rng.uniform(0.02, 0.2, d) * (rng.random(d) < 0.15)
        self.acts_by_logarithm = rng.random(d) < 0.5
        sizes = np.exp(rng.uniform(np.log(5), np.log(1000), rng.integers(3))).astype(int)
        masses = [np.arange(1, size + 1) ** -rng.uniform(0.3, 1.1) for size in sizes]
        self.level_shares = [rng.permutation(mass / mass.sum()) for mass in masses]
        self.is_numbered = (
            rng.random(len(sizes)) < 0.25
        )  # logged as whole numbers, as postcodes are

    @property
    def amounts(self) -> np.ndarray:
        """The columns of more than two values."""
        return np.flatnonzero(self.kinds != "yes/no")

    def draw(self, n: int, rng: np.random.Generator) -> Rows:
        factors = rng.standard_normal((FACTORS, n))
        logged, numbers = (np.empty((n, self.n_numbers), order="F") for _ in range(2))
        for j, loadings in enumerate(self.loadings.T):
            normal = (loadings @ factors + rng.standard_normal(n)) / np.hypot(1, _norm(loadings))
            logged[:, j], numbers[:, j] = self._column(j, normal)
            if self.gaps[j]:
                missing = rng.random(n) < self.gaps[j]
                logged[missing, j], numbers[missing, j] = np.nan, 0
        levels = [rng.choice(len(shares), n, p=shares) for shares in self.level_shares]
        return Rows(logged, numbers, np.array(levels, dtype=int).reshape(-1, n).T)

    def _column(self, j: int, normal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As it is logged, and as the terms read it."""
        shape = self.shapes[j]
        if self.kinds[j] == "normal":
            return 50 + 10 * normal, normal
        if self.kinds[j] == "skewed":
            amount, mean = np.exp(shape * normal), np.exp(shape**2 / 2)
            plain = np.minimum((amount / mean - 1) / np.sqrt(np.expm1(shape**2)), LARGEST)
            return 1000 * amount, normal if self.acts_by_logarithm[j] else plain
        if self.kinds[j] == "count":
            mean = 8 * shape**2
            count = np.searchsorted(ndtri(poisson.cdf(np.arange(25), mean)), normal)
            return count, (count - mean) / np.sqrt(mean)
        share = shape / 2
        flag = normal < ndtri(share)
        return flag, (flag - share) / np.sqrt(share * (1 - share))

    def frame(self, rows: Rows) -> pd.DataFrame:
        frame = pd.DataFrame(rows.logged, copy=False).add_prefix("x")
        for j, levels in enumerate(rows.levels.T):
            names = [f"level {level}" for level in range(len(self.level_shares[j]))]
            labels = pd.Categorical.from_codes(levels, names)
            frame[f"category{j}"] = 10_000 + 7 * levels if self.is_numbered[j] else labels
        return frame


def _norm(vector: np.ndarray) -> float:
    return float(np.linalg.norm(vector))
