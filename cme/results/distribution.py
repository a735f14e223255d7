"""The distribution of an outcome under a policy."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import isotonic_regression

from cme.compute.backend import to_host
from cme.results.diagnostics import Diagnostics
from cme.results.display import Json, Result, check_level, plain, shown

ROUNDING = 1e-9  # keeps a level that lies on a step from falling to either side of it
DENSITY_POINTS = 2_000  # quantiles that stand for the distribution in its density


class Band(NamedTuple):
    """Lower and upper curves that hold at all points of `grid` at once."""

    grid: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def _proper(steps: np.ndarray) -> np.ndarray:
    """The nearest rising curve within [0, 1], closed with a 1."""
    return np.append(np.clip(isotonic_regression(steps).x, 0, 1), 1.0)


class OutcomeDistribution(Result):
    """A distribution on the logged outcomes.

    Its CDF is estimated at the points of `grid`. Between two of them, the mass is spread evenly
    over the logged outcomes there.
    """

    def __init__(
        self,
        ordered: np.ndarray,
        grid: np.ndarray,
        steps: np.ndarray,
        noise: np.ndarray,
        seed: int,
        diagnostics: Diagnostics,
    ) -> None:
        """From the sorted outcomes `ordered`, and the CDF's estimates `steps` at `grid[:-1]`.

        `noise` (draws, len(steps)) holds bootstrap draws of those estimates' errors.
        """
        self.grid = grid
        self.diagnostics = diagnostics
        self._ordered = ordered
        self._noise = noise
        self._seed = seed
        # The CDF is `_levels` where `_ranks` of the outcomes have been passed, and linear between.
        self._ranks = np.append(0, np.searchsorted(ordered, grid, side="right"))
        self._levels = np.append(0.0, _proper(steps))

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """P(Y ≤ y)."""
        y = to_host(y)
        ranks = np.where(np.isnan(y), np.nan, np.searchsorted(self._ordered, y, side="right"))
        return np.interp(ranks, self._ranks, self._levels)

    @property
    def _points(self) -> np.ndarray:
        return self.quantile((np.arange(DENSITY_POINTS) + 0.5) / DENSITY_POINTS)

    @property
    def bandwidth(self) -> float:
        """Silverman's bandwidth for the `density`, at the effective sample size."""
        points = self._points
        first, third = np.quantile(points, [0.25, 0.75])
        spread = min(points.std(), (third - first) / 1.34) if third > first else points.std()
        size = max(self.diagnostics.effective_sample_size, 1)
        return float(0.9 * spread * size**-0.2 or 1.0)

    def density(self, y: ArrayLike, bandwidth: float | None = None) -> np.ndarray:
        """A smooth density for plots: the quantiles, blurred by a Gaussian kernel."""
        bandwidth = self.bandwidth if bandwidth is None else bandwidth
        if not bandwidth > 0:
            raise ValueError(f"bandwidth must be positive, not {bandwidth!r}.")
        gaps = np.subtract.outer(np.asarray(to_host(y), float), self._points) / bandwidth
        return np.exp(-0.5 * gaps**2).mean(axis=-1) / (bandwidth * np.sqrt(2 * np.pi))

    def _invert(self, levels: np.ndarray, q: np.ndarray) -> np.ndarray:
        """The quantiles q of the CDF whose `levels` are 0 and then its values on the grid."""
        upper = np.searchsorted(levels, np.maximum(q, ROUNDING))
        part = (q - levels[upper - 1]) / (levels[upper] - levels[upper - 1])  # of the way there
        n_between = np.diff(self._ranks)[upper - 1]
        rank = self._ranks[upper - 1] + np.maximum(np.ceil(part * n_between - ROUNDING), 1)
        return self._ordered[rank.astype(int) - 1]

    def quantile(self, q: ArrayLike) -> np.ndarray:
        """The least outcome at which the CDF reaches q."""
        q = np.asarray(to_host(q), dtype=float)
        if not np.all((q >= 0) & (q <= 1)):
            raise ValueError(f"q must lie between 0 and 1, not {q}.")
        return self._invert(self._levels, q)

    def quantile_draws(self, q: ArrayLike) -> np.ndarray:
        """Bootstrap draws of the quantiles, (draws, len(q))."""
        q = np.atleast_1d(check_level(q, "q"))
        curves = self._levels[1:-1] + self._noise
        return np.array([self._invert(np.append(0.0, _proper(curve)), q) for curve in curves])

    def _tail_mean(self, start: float, stop: float) -> float:
        """The mean of the outcomes between two levels of the CDF."""
        levels = np.interp(np.arange(len(self._ordered) + 1), self._ranks, self._levels)
        return float(np.diff(np.clip(levels, start, stop)) @ self._ordered / (stop - start))

    def mean(self) -> float:
        """This distribution's mean. `Estimate.value` is the better estimate of it."""
        return self._tail_mean(0, 1)

    def cvar(self, alpha: float, tail: str = "lower") -> float:
        """The mean of the lowest, or with tail="upper" the highest, share `alpha` of outcomes."""
        if tail not in ("lower", "upper") or np.ndim(alpha) or not 0 < alpha <= 1:
            raise ValueError("alpha must be one number in (0, 1], and tail 'lower' or 'upper'.")
        return self._tail_mean(0, alpha) if tail == "lower" else self._tail_mean(1 - alpha, 1)

    def sample(self, n: int, random_state: int | np.random.Generator | None = None) -> np.ndarray:
        """Independent draws. Without `random_state`, the estimator's seed fixes them."""
        rng = np.random.default_rng(self._seed if random_state is None else random_state)
        return np.asarray(self.quantile(rng.random(n)))

    def band(self, level: float = 0.95) -> Band:
        """A confidence band for the whole CDF, of even width, by the multiplier bootstrap."""
        half_width = np.quantile(np.abs(self._noise).max(axis=1, initial=0), check_level(level))
        curve = self._levels[1:]
        return Band(self.grid, np.clip(curve - half_width, 0, 1), np.clip(curve + half_width, 0, 1))

    def lines(self) -> list[str]:
        levels = (0.05, 0.25, 0.5, 0.75, 0.95)
        return [
            "Outcome distribution",
            ", ".join(f"{q:.0%}: {shown(float(self.quantile(q)))}" for q in levels),
            *self.diagnostics.lines(),
        ]

    def to_frame(self) -> pd.DataFrame:
        """The CDF on its grid, with the 95% band."""
        grid, lower, upper = self.band()
        return pd.DataFrame(
            {"outcome": grid, "cdf": self.cdf(grid), "lower": lower, "upper": upper}
        )

    def to_dict(self) -> Json:
        return dict(
            plain(self.to_frame().to_dict("list") | {"reliable": self.diagnostics.reliable})
        )
