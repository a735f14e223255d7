"""The gain from treating the top of a ranking, from the average effect's scores."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.checks import size
from cme.checks.overlap import Gap
from cme.compute.blocks import groups_of
from cme.data.columns import ColumnLike, numbers
from cme.data.units import by_cluster
from cme.errors import Argument, InputError
from cme.estimation.analysis import Analysis
from cme.findings import Finding
from cme.inference.bias import Allowance
from cme.inference.bootstrap import draw_peaks, pointwise_level
from cme.inference.scores import BEYOND_CHANCE, Scores
from cme.nuisance.nuisances import Nuisances
from cme.results.estimate import Estimate

WINDOW = 0.1  # of the rows on each side of a cut, which measure the effect at the cut
MOST_LACKING = 0.25  # of a part's weight in one arm: estimated weights may be off by less


def priorities(by: ColumnLike) -> np.ndarray:
    """A user's ranking, checked."""
    values = numbers(by, "by")
    if values.size != len(values):
        raise InputError(Argument("by"), f" must hold one number a row, not shape {values.shape}.")
    return values.ravel()


@dataclass(frozen=True, eq=False)
class Qini:
    """A ranking of the logged rows, with the average effect's scores. Each array is (n,).

    Attributes:
        judged: The rows that are ranked.
        totals: The effect's centred scores; 0 for a row that is not judged.
        mass: The rows' weights in the population; likewise.
        start: With `end`, the stretch that a row fills of its fold's ranking, from the top, as a
            share of the population. Tied rows fill one stretch together.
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
        """The ranking by `priority`, highest first. Rows whose priority is NaN are left out.

        Rows are ranked within their `fold`, since different fits have different scales.
        """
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
                start[rows] = bounds[place] / bounds[-1]
                end[rows] = bounds[place + 1] / bounds[-1]
        totals = judged * np.asarray(scores.values - scores.mean)
        mass = judged * mass
        totals = totals - mass * totals.sum() / mass.sum()
        return cls(nuisances, effect, judged=judged, totals=totals, mass=mass, start=start, end=end)

    def top(self, share: float) -> np.ndarray:
        """How far each row belongs to the top `share`."""
        inside = (share - self.start) / np.maximum(self.end - self.start, np.finfo(float).eps)
        return self.judged * (np.clip(inside, 0, 1) if share < 1 else 1.0)

    def _scores(self, totals: np.ndarray, factor: np.ndarray) -> Scores:
        """The scores with these totals. `factor` (n,) multiplied each row's balancing weight."""
        units = self.average.units
        weights = self.effect.weights * factor / self.mass.mean()
        allowance = Allowance.of(weights, self.nuisances.outcome.residuals, units.clusters)
        return replace(Scores.of_totals(totals, units.weighted(self.mass)), allowance=allowance)

    @property
    def average(self) -> Scores:
        assert self.effect.by_row is not None
        return self.effect.by_row

    def advantage_scores(self, share: float) -> Scores:
        """The scores of E[τ · (top − share)]: treating the top `share`, less as many at random.

        The cut is itself estimated. Taking the effect at the cut from every score allows for that,
        and leaves their mean alone.
        """
        near = self.top(share + WINDOW) - self.top(share - WINDOW)
        at_cut = near @ self.totals / (near @ self.mass)
        factor = self.top(share) - share * self.judged
        return self._scores((self.totals - at_cut * self.mass) * factor, factor)

    def _estimate(self, scores: Scores, name: str, rows: np.ndarray, baseline: float) -> Estimate:
        """The estimate, checked for few rows and events in each arm among the `rows` that it rests
        on."""
        nuisances = self.nuisances
        weights = self.effect.weights * rows
        checks = self.effect.diagnostics
        problems = [
            problem
            for arm in (np.maximum(weights, 0), np.maximum(-weights, 0))
            for problem in (
                *size.few_rows(arm),
                *size.few_events(nuisances.outcome.y, arm, nuisances.outcome.seen),
            )
        ]
        problems += self._unrepresented(rows)
        checks = checks.with_findings(problems[:1] if checks.reliable else [])
        return Estimate.of(scores, checks, name, self.effect.greater_is_better, baseline=baseline)

    def _unrepresented(self, rows: np.ndarray) -> list[Finding]:
        """A finding if an arm's weights among some `rows` fall short of those rows' own, beyond
        chance. The top of a list may lack an arm, though it is too small to matter in the whole."""
        analysis = self.effect.details
        if not isinstance(analysis, Analysis) or analysis.baseline is None:
            return []
        for arm in analysis.policy, analysis.baseline:
            wanted = self.mass * (1.0 if arm.period_weights is None else arm.period_weights)
            wanted = np.asarray(wanted * rows / wanted[self.judged].mean())
            lacking = wanted - np.asarray(arm.weights) * rows
            error = np.linalg.norm(by_cluster(lacking, self.average.units.clusters))
            if lacking.sum() > max(BEYOND_CHANCE * error, MOST_LACKING * wanted.sum()):
                what = "fall in a part of the ranking that has almost no example of one arm"
                return Gap(lacking.sum() / wanted.sum(), MOST_LACKING, what).findings()
        return []

    def gain(self, share: float) -> Estimate:
        """Treating the top `share`, less treating no one."""
        scores = self.average * share + self.advantage_scores(share)
        name = f"treating the top {100 * share:g}% − treating no one"
        return self._estimate(scores, name, self.top(share), self._untreated)

    def advantage(self, share: float) -> Estimate:
        """Treating the top `share`, less treating as many at random."""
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
        curve = (steps.cumsum() - steps / 2)[place]
        factor = (0.5 - middle) * self.judged
        totals = self.totals * factor + self.mass * (curve - np.average(curve, weights=self.mass))
        name = "targeting − treating at random"
        baseline = self._untreated + self.effect.value / 2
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
