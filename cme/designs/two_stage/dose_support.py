"""Doses that the log does not hold, that some contexts never get, or that no one is moved to."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cme.actions import Continuous
from cme.checks.overlap import rows_near
from cme.checks.size import MIN_EFFECTIVE_ROWS
from cme.data.log import Log
from cme.designs.two_stage.model import Partialled, TwoStageModel
from cme.designs.two_stage.strength import f_statistic
from cme.findings import Finding
from cme.nuisance.support import Support

NEAR = 0.25  # standard deviations of the dose, within which a row speaks for another dose
SHIFTED_ROWS = 5  # near each of a shift's doses: fewer than one dose needs, as they are averaged
QUANTILES = np.array([1, 3, 7, 15, 25, 37, 50, 63, 75, 85, 93, 97, 99]) / 100  # probed for movement
MOVING_F = 4.0  # at which the instrument is taken to move people across a dose: 2 errors
MAX_UNSUPPORTED = 0.15  # of a shift's doses; any shift puts a thin tail past the log
MAX_EXTRAPOLATED = 0.25  # of the contexts; where fewer lack a dose, it is seldom far from their own
CONTEXT_ROWS = 10_000  # of the sample, on which that share is measured


@dataclass(frozen=True)
class DoseSupport:
    """Which doses the log can speak for.

    `doses` holds the sample's, sorted. With an instrument, `strengths` is its first-stage F for the
    indicator that a dose passes each of the `probes`.
    """

    doses: np.ndarray
    by_context: DosesByContext
    strengths: np.ndarray | None = None

    @classmethod
    def of(cls, log: Log, doses: np.ndarray, seed: int) -> DoseSupport:
        logged = np.sort(doses[log.sample][log.weights[log.sample] > 0])
        return cls(logged, DosesByContext(log, doses, seed))

    @cached_property
    def probes(self) -> np.ndarray:
        return np.unique(np.quantile(self.doses, QUANTILES, method="nearest"))

    def passed(self, doses: np.ndarray) -> np.ndarray:
        """(n, probes): whether each of the (n,) `doses` passes each probe."""
        doses, probes = doses[:, None], self.probes
        # No one is above the highest dose, so there the question is who gets to it.
        return np.where(probes < self.doses[-1], doses > probes, doses >= probes)

    def by_instrument(self, model: TwoStageModel, first_stage: Partialled) -> DoseSupport:
        """This support, with the instrument's strengths from the first stage of `passed`."""
        products = first_stage.residuals * first_stage.predicted
        strengths = [f_statistic(model.scores(column)) for column in products.T]
        return replace(self, strengths=np.array(strengths))

    def absent(self, doses: np.ndarray) -> np.ndarray:
        """Which doses have few rows near. If few are logged, their neighbours count as near."""
        logged = self.doses
        steps = np.diff(np.unique(self.doses))
        width = max(NEAR * logged.std(), np.median(steps) if len(steps) else 0.0)
        least = SHIFTED_ROWS if len(doses) == len(logged) else MIN_EFFECTIVE_ROWS
        return (
            (rows_near(logged, doses, width) < least) | (doses < logged[0]) | (doses > logged[-1])
        )

    def unmoved(self, doses: np.ndarray) -> np.ndarray:
        """Which doses the instrument moves almost no one across."""
        if self.strengths is None:
            return np.zeros(len(doses), bool)
        return np.interp(doses, self.probes, self.strengths) < MOVING_F

    def share(self, doses: np.ndarray) -> float:
        """The share of the doses that are absent or unmoved."""
        return float(np.mean(self.absent(doses) | self.unmoved(doses)))

    def findings(self, doses: np.ndarray, *, unlike_context: float) -> list[Finding]:
        """A finding, if too many are unsupported. `doses` is one for everyone, or one a row, and a
        share `unlike_context` of the rows never get theirs."""
        if self.share(doses) <= MAX_UNSUPPORTED:
            return _extrapolated(unlike_context)
        what = "this dose" if len(doses) == 1 else f"{self.share(doses):.0%} of these doses"
        if self.absent(doses).mean() >= self.share(doses) / 2:
            problem = (
                f"The log has almost no rows near {what}, so the answer there is a guess. Its "
                f"doses run from {self.doses[0]:.4g} to {self.doses[-1]:.4g}."
            )
            return [Finding("no_overlap", problem)]
        problem = (
            f"The instrument does not reach {what}: it moves almost no one across, so the answer "
            "there is a guess. Ask about doses that it moves people between."
        )
        return [Finding("dose_not_moved", problem)]


@dataclass(frozen=True, eq=False)
class DosesByContext:
    """Which of a `log`'s contexts get which (n,) `doses`, by `PolicyEvaluator`'s overlap check."""

    log: Log
    doses: np.ndarray
    seed: int

    @cached_property
    def _rows(self) -> np.ndarray:
        sample = self.log.sample
        return sample[self.log.weights[sample] > 0][:CONTEXT_ROWS]

    @cached_property
    def _support(self) -> Support:
        log, rows = self.log, self._rows
        space, vectors = Continuous.of(self.doses[:, None], names=None)
        x = log.encoder(log.table.take(rows))
        folds = log.folds(2)[rows]
        return Support.fit(space, x, vectors[rows], folds=folds, owners=[], seed=self.seed)

    def share(self, dose: float, *, is_shift: bool) -> float:
        """The share of the contexts that almost never get this dose, or their own plus it."""
        if not self.log.encoder.labels:
            return 0.0
        weights = self.log.weights[self._rows]
        asked = dose + is_shift * self.doses[self._rows]
        target = self._support.space.from_values(asked, len(asked))
        return self._support.in_tail(
            target,
            expected=self._support.expected,
            mass=weights[:, None] / weights.sum(),
            counts=np.ones(len(asked)),
        )


def _extrapolated(share: float) -> list[Finding]:
    """A finding, if too large a `share` of the contexts never get the dose that is asked about."""
    if share <= MAX_EXTRAPOLATED:
        return []
    problem = (
        f"{share:.0%} of the rows have a context in which the log almost never shows such a dose, "
        "so their outcome is a guess. Ask about a small shift of everyone's own dose."
    )
    return [Finding("no_overlap", problem)]
