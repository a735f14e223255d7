"""The gain from treating the top of a ranking, from the average effect's scores."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.checks import size
from cme.compute.blocks import groups_of
from cme.data.columns import ColumnLike, numbers
from cme.errors import Argument, InputError
from cme.inference.bias import Allowance
from cme.inference.bootstrap import draw_peaks, pointwise_level
from cme.inference.scores import Scores
from cme.nuisance.nuisances import Nuisances
from cme.results.estimate import Estimate

WINDOW = 0.1  # of the rows on each side of a cut, which measure the effect at the cut


def priorities(by: ColumnLike) -> np.ndarray:
    """A user's ranking, checked."""
    values = numbers(by, "by")
    if values.size != len(values):
        raise InputError(Argument("by"), f" must hold one number a row, not shape {values.shape}.")
    return values.ravel()


@dataclass(frozen=True, eq=False)
class Qini:
    """Each row fills the stretch from `start` to `end` of its fold's ranking, counted from the top
    as a share of the population. Tied rows fill one stretch together, which breaks ties at random.

    `totals` are the effect's centred scores and `mass` the rows' weights in the population. Both
    are zero for rows that are not judged.
    """

    nuisances: Nuisances
    effect: Estimate
    judged: np.ndarray
    totals: np.ndarray
    mass: np.ndarray
    start: np.ndarray
    end: np.ndarray

    @classmethod
    def of(
        cls, nuisances: Nuisances, effect: Estimate, priority: np.ndarray, fold: np.ndarray
    ) -> Qini:
        """Rows are ranked within their `fold`, since different fits have different scales. Those
        whose `priority` is NaN are left out."""
        priority, fold = np.asarray(priority), np.asarray(fold)  # from the workers, if it is there
        scores, judged = effect.by_row, ~np.isnan(priority)
        assert scores is not None and scores.units.weights is not None
        mass = np.asarray(scores.units.weights / scores.units.weights.mean())
        start, end = np.zeros((2, len(fold)))
        for _, rows in groups_of(fold):
            rows = rows[judged[rows]]
            judged[rows] = mass[rows].any()
            if mass[rows].any():
                place = np.unique(-priority[rows], return_inverse=True)[1]
                bounds = np.append(0, np.bincount(place, mass[rows]).cumsum())
                start[rows], end[rows] = bounds[place] / bounds[-1], bounds[place + 1] / bounds[-1]
        totals, mass = judged * np.asarray(scores.values - scores.mean), judged * mass
        return cls(
            nuisances, effect, judged, totals - mass * totals.sum() / mass.sum(), mass, start, end
        )

    def top(self, share: float) -> np.ndarray:
        """How far each row belongs to the top `share`."""
        reached = (share - self.start) / np.maximum(self.end - self.start, np.finfo(float).eps)
        return self.judged * (np.clip(reached, 0, 1) if share < 1 else 1.0)

    def _scores(self, totals: np.ndarray, factor: np.ndarray) -> Scores:
        """`factor` is what each row's balancing weight was multiplied by."""
        units, weights = self.average.units, self.effect.weights * factor / self.mass.mean()
        allowance = Allowance.of(weights, self.nuisances.outcome.residuals, units.clusters)
        return replace(Scores.of_totals(totals, units.weighted(self.mass)), allowance=allowance)

    @property
    def average(self) -> Scores:
        assert self.effect.by_row is not None
        return self.effect.by_row

    def advantage_scores(self, share: float) -> Scores:
        """E[τ · (top − share)]. The cut is itself estimated, and taking the effect at the cut from
        every score allows for that; it leaves their mean alone."""
        near = self.top(share + WINDOW) - self.top(share - WINDOW)
        at_cut, factor = (
            near @ self.totals / (near @ self.mass),
            self.top(share) - share * self.judged,
        )
        return self._scores((self.totals - at_cut * self.mass) * factor, factor)

    def _estimate(self, scores: Scores, name: str, rows: np.ndarray, baseline: float) -> Estimate:
        """`rows` are those on which the answer rests, in each arm."""
        nuisances, weights, checks = (
            self.nuisances,
            self.effect.weights * rows,
            self.effect.diagnostics,
        )
        problems = [
            problem
            for arm in (np.maximum(weights, 0), np.maximum(-weights, 0))
            for problem in (
                *size.few_rows(arm),
                *size.few_events(nuisances.outcome.y, arm, nuisances.outcome.seen),
            )
        ]
        checks = checks.with_findings(problems[:1] if checks.reliable else [])
        return Estimate.of(scores, checks, name, self.effect.greater_is_better, baseline=baseline)

    def gain(self, share: float) -> Estimate:
        scores = self.average * share + self.advantage_scores(share)
        name = f"treating the top {100 * share:g}% − treating no one"
        return self._estimate(scores, name, self.top(share), self._untreated)

    def advantage(self, share: float) -> Estimate:
        name = f"treating the top {100 * share:g}% − as many at random"
        baseline = self._untreated + share * self.effect.value
        return self._estimate(self.advantage_scores(share), name, self.top(share), baseline)

    def between(self, low: float, high: float) -> Estimate:
        """The average effect of the rows between two shares."""
        slope = (self.advantage_scores(high) - self.advantage_scores(low)) * (1 / (high - low))
        rows = self.top(high) - self.top(low)
        return self._estimate(self.average + slope, "effect", rows, self._untreated)

    def area(self) -> Estimate:
        """The advantage, averaged over all shares. `curve` allows for the estimated cuts."""
        middle = (self.start + self.end) / 2
        place = np.unique(middle, return_inverse=True)[1]
        steps = np.bincount(place, self.totals) / self.mass.sum()
        curve, factor = (steps.cumsum() - steps / 2)[place], (0.5 - middle) * self.judged
        totals = self.totals * factor + self.mass * (curve - np.average(curve, weights=self.mass))
        name, baseline = "targeting − treating at random", self._untreated + self.effect.value / 2
        return self._estimate(self._scores(totals, factor), name, self.judged, baseline)

    def band_levels(self, shares: np.ndarray, level: float) -> tuple[float, float]:
        """The level of each share's interval at which all hold at once: for the gain, and for the
        advantage."""
        gains = (self.average * share + self.advantage_scores(share) for share in shares)
        first, second = (
            pointwise_level(draw_peaks(curve, self.nuisances.settings.seed), level)
            for curve in (gains, map(self.advantage_scores, shares))
        )
        return first, second

    @property
    def _untreated(self) -> float:
        return self.effect.baseline or 0.0
