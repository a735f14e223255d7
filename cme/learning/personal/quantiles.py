"""The outcome's whole distribution for people like a row, under each level.

Two numbers sum a row up: the outcome regression's mean m(x, a), and a spread s(x, a), which the
learned kernel fits to its held-out residuals. The conditional embedding weighs the arm's logged
rows by how near their two numbers lie. Those rows' outcomes are then moved to the row's own mean
and spread, unless they predict better as they stand, as counts and outcomes that are often 0 do.
An outcome with a long upper tail, such as revenue or wealth, is first put on a log scale.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from cme.compute.blocks import one_blas_thread
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.outcome import OutcomeRegression
from cme.nuisance.predictor import Predictor

POINTS = 400  # of each CDF
KNOTS = ((1, 1), (1, 3), (3, 1), (3, 3), (6, 2), (12, 3), (24, 2))  # along the mean and the spread
LEAST_SPREAD = 0.05  # of the mean spread
PRIOR_ROWS = 1.0  # of the whole arm, at each knot, so that an empty one has a distribution
SKEWED, LONG_TAIL = 1.5, 5.0
"""An outcome is put on a log scale if its residuals' skewness is over `SKEWED`. If it can be
negative, its 99th percentile must also lie `LONG_TAIL` interquartile ranges above its median."""
CAPPED = 0.01  # the share of the largest residuals, or the fitted spread would peak at each of them
JUDGED_LEVELS = np.linspace(0.05, 0.95, 7)
JUDGED_ROWS, TRIAL_ROWS, ARM_ROWS = 2_000, 20_000, 100_000


@dataclass(frozen=True)
class LocalCDFs:
    """One arm's weighted CDFs at the sorted `points`, (knots, points), on a grid of `knots` along
    the mean and the spread. If `is_moved`, the points are values of (y − mean) / spread."""

    knots: tuple[np.ndarray, np.ndarray]
    points: np.ndarray
    table: np.ndarray
    is_moved: bool

    @classmethod
    def fit(cls, rows: ArmRows, counts: tuple[int, int], *, is_moved: bool) -> LocalCDFs:
        values = (rows.y - rows.mean) / rows.spread if is_moved else rows.y
        shares = (np.arange(POINTS) + 0.5) / POINTS
        points = np.unique(np.quantile(values, [*shares, 1], method="inverted_cdf"))
        along_mean, along_spread = (
            np.unique(np.quantile(each, np.linspace(0, 1, count) if count > 1 else [0.5]))
            for each, count in zip((rows.mean, rows.spread), counts, strict=True)
        )
        places, weights = points.searchsorted(values), rows.weights / rows.weights.mean()
        nearness = _nearness((along_mean, along_spread), rows.mean, rows.spread)
        masses = np.array([np.bincount(places, weights * own, len(points)) for own in nearness.T])
        masses += PRIOR_ROWS * masses.sum(axis=0) / masses.sum()
        table = np.cumsum(masses, axis=1) / masses.sum(axis=1, keepdims=True)
        return cls((along_mean, along_spread), points, table, is_moved)

    @classmethod
    def best(cls, rows: ArmRows) -> LocalCDFs:
        """With the grid and the form whose fit to half the rows has the least pinball loss on the
        other half. A finer one must win by more than a standard error."""
        halves = rows[:TRIAL_ROWS:2], rows[1:TRIAL_ROWS:2]
        choices, losses = list(product(KNOTS, (True, False))), []
        for counts, is_moved in choices:
            fits = [cls.fit(half, counts, is_moved=is_moved) for half in halves]
            pairs = zip(fits, halves[::-1], strict=True)
            losses.append(np.concatenate([fit.loss(half[:JUDGED_ROWS]) for fit, half in pairs]))
        gaps = np.array(losses) - min(losses, key=np.mean)
        is_near_best = gaps.mean(axis=1) <= gaps.std(axis=1) / gaps.shape[1] ** 0.5
        counts, is_moved = choices[is_near_best.argmax()]
        return cls.fit(rows, counts, is_moved=is_moved)

    def loss(self, rows: ArmRows) -> np.ndarray:
        errors = rows.y[:, None] - self.quantiles(rows.mean, rows.spread, JUDGED_LEVELS)
        return rows.weights * np.mean(errors * (JUDGED_LEVELS - (errors < 0)), axis=1)

    def quantiles(self, mean: np.ndarray, spread: np.ndarray, q: np.ndarray) -> np.ndarray:
        """(n, len(q))."""
        cdfs = _nearness(self.knots, mean, spread) @ self.table
        found = self.points[np.column_stack([np.sum(cdfs[:, :-1] < each, axis=1) for each in q])]
        return mean[:, None] + spread[:, None] * found if self.is_moved else found

    def exceedance(self, mean: np.ndarray, spread: np.ndarray, threshold: float) -> np.ndarray:
        """(n,): P(y > threshold)."""
        cut = (threshold - mean) / spread if self.is_moved else np.full(len(mean), threshold)
        below = np.pad(self.table, [(0, 0), (1, 0)])[:, self.points.searchsorted(cut, "right")]
        return np.clip(1 - np.vecdot(_nearness(self.knots, mean, spread), below.T), 0, 1)


def _nearness(knots: tuple[np.ndarray, ...], mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """(n, knots): the weights of bilinear interpolation, which add up to 1."""
    first, second = (
        np.column_stack([np.interp(values, own, peak) for peak in np.eye(len(own))])
        for own, values in zip(knots, (mean, spread), strict=True)
    )
    return (first[:, :, None] * second[:, None, :]).reshape(len(mean), -1)


@dataclass(frozen=True)
class ArmRows:
    """An arm's outcomes, with their held-out `mean` and `spread`, in random order."""

    y: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    weights: np.ndarray

    def __getitem__(self, rows: slice) -> ArmRows:
        return ArmRows(**{name: column[rows] for name, column in vars(self).items()})


@dataclass(frozen=True)
class MeanFunction:
    """A regression in its outcome's units. It is small, and travels to Dask workers."""

    predictor: Predictor
    centre: float
    scale: float
    offsets: MeanFunction | None = None

    @classmethod
    def of(
        cls, outcome: OutcomeRegression, offsets: OutcomeRegression | None = None
    ) -> MeanFunction:
        """The `outcome`'s regression, plus any of its periods' `offsets` on the context."""
        of_offsets = None if offsets is None else cls.of(offsets)
        return cls(outcome.predictor, outcome.centre, outcome.scale, of_offsets)

    def __call__(self, x: np.ndarray, arm: int) -> np.ndarray:
        offsets = self.offsets(x, arm=0) if self.offsets else 0.0
        return self.centre + self.scale * self.predictor(x, np.full(len(x), arm)) + offsets


@dataclass(frozen=True)
class Scale:
    """The outcome as it is or, with a `unit`, as ± log(1 + |y| / unit). Quantiles carry over."""

    unit: float | None = None

    @classmethod
    def of(cls, outcome: OutcomeRegression) -> Scale:
        rows = outcome.data.log.sample[outcome.seen[outcome.data.log.sample]]
        y, residuals = outcome.y[rows], outcome.residuals[rows]
        is_skewed = np.mean(residuals**3) > SKEWED * np.mean(residuals**2) ** 1.5
        low, median, high, top = np.quantile(y, [0.25, 0.5, 0.75, 0.99])
        is_long = outcome.bounds[1] == np.inf and top - median > LONG_TAIL * (high - low)
        if is_skewed and (is_long or outcome.bounds == (0, np.inf)):
            return cls(float(np.median(np.abs(y[y != 0]))))
        return cls()

    def __call__(self, y: np.ndarray) -> np.ndarray:
        return y if self.unit is None else np.sign(y) * np.log1p(np.abs(y) / self.unit)

    def inverse(self, values: np.ndarray) -> np.ndarray:
        if self.unit is None:
            return values
        y = np.sign(values) * self.unit * np.expm1(np.abs(values))
        return np.round(y, 9) + 0.0  # the very outcomes that were logged


@dataclass(frozen=True)
class ArmDistribution:
    """y given x under one `arm`. `root_spread` predicts √|residual|, which a few large outcomes
    cannot sway. Quantiles keep within `bounds`."""

    arm: int
    mean: MeanFunction
    root_spread: MeanFunction
    cdfs: LocalCDFs
    scale: Scale
    bounds: tuple[float, float]

    def _summary(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.mean(x, self.arm), _spread(
            self.root_spread(x, self.arm), self.root_spread.centre
        )

    def quantiles(self, x: np.ndarray, q: np.ndarray) -> np.ndarray:
        mean, spread = self._summary(x)
        return np.clip(self.scale.inverse(self.cdfs.quantiles(mean, spread, q)), *self.bounds)

    def exceedance(self, x: np.ndarray, threshold: float) -> np.ndarray:
        if not self.bounds[0] <= threshold < self.bounds[1]:
            return np.full(len(x), float(threshold < self.bounds[0]))
        mean, spread = self._summary(x)
        return self.cdfs.exceedance(mean, spread, float(self.scale(np.asarray(threshold))))


def _spread(root: np.ndarray, usual_root: float) -> np.ndarray:
    return np.maximum(np.maximum(root, 0) ** 2, LEAST_SPREAD * usual_root**2 or 1.0)


@dataclass(frozen=True, eq=False)
class ConditionalOutcomes:
    """The regressions of the outcome on its `scale`, and of the root of its residuals' size."""

    outcome: OutcomeRegression
    offset_model: OutcomeRegression | None
    root_spread: OutcomeRegression
    scale: Scale
    bounds: tuple[float, float]
    arms: dict[int, ArmDistribution] = field(default_factory=dict)

    @classmethod
    def fit(cls, nuisances: Nuisances) -> ConditionalOutcomes:
        logged, settings = nuisances.outcome, replace(nuisances.settings, outcome_model="kernel")

        def regression(y: np.ndarray) -> Nuisances:
            seen = logged.seen[:, None]
            log = replace(nuisances.log, y=np.asarray(y)[:, None], outcome_names=["y"], seen=seen)
            return Nuisances.of_kernel(log, nuisances.space, settings)

        scale = Scale.of(logged)
        fit = nuisances if scale.unit is None else regression(scale(logged.y))
        roots = np.sqrt(np.abs(fit.outcome.residuals))
        largest = np.quantile(roots[logged.seen], 1 - CAPPED)
        root_spread = regression(np.minimum(roots, largest)).outcome
        return cls(fit.outcome, fit.offset_model, root_spread, scale, logged.bounds)

    @one_blas_thread()
    def __getitem__(self, arm: int) -> ArmDistribution:
        if arm not in self.arms:
            outcome, root, log = self.outcome, self.root_spread, self.outcome.data.log
            rows = np.flatnonzero((log.action == arm) & outcome.seen & (log.weights > 0))
            rows = rows[np.argsort(log.uniforms[rows])[:ARM_ROWS]]
            # A new row has no period, and so only the offset that its context predicts.
            mean = (outcome.y - outcome.residuals - outcome.offsets)[rows]
            if self.offset_model:
                mean = mean + self.offset_model.on_rows_of(log)[rows]
            spread = _spread((root.y - root.residuals - root.offsets)[rows], root.centre)
            self.arms[arm] = ArmDistribution(
                arm,
                mean=MeanFunction.of(outcome, self.offset_model),
                root_spread=MeanFunction.of(root),
                cdfs=LocalCDFs.best(ArmRows(outcome.y[rows], mean, spread, log.weights[rows])),
                scale=self.scale,
                bounds=self.bounds,
            )
        return self.arms[arm]
