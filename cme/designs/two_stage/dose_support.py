"""Doses that the log does not hold, or that the instrument moves no one to."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cme.checks.size import MIN_EFFECTIVE_ROWS
from cme.data.log import Log
from cme.designs.two_stage.model import Partialled, TwoStageModel
from cme.designs.two_stage.strength import f_statistic
from cme.findings import Finding

NEAR = 0.25  # standard deviations of the dose, within which a row speaks for another dose
SHIFTED_ROWS = 5  # near each of a shift's doses: fewer than one dose needs, as they are averaged
QUANTILES = np.array([1, 3, 7, 15, 25, 37, 50, 63, 75, 85, 93, 97, 99]) / 100  # probed for movement
MOVING_F = 4.0  # at which the instrument is taken to move people across a dose: 2 errors
MAX_UNSUPPORTED = 0.15  # of a shift's doses; any shift puts a thin tail past the log


@dataclass(frozen=True)
class DoseSupport:
    """Which doses the log can speak for.

    `doses` holds the sample's, sorted. With an instrument, `strengths` is its first-stage F for the
    indicator that a dose passes each of the `probes`.
    """

    doses: np.ndarray
    strengths: np.ndarray | None = None

    @classmethod
    def of(cls, log: Log, doses: np.ndarray) -> DoseSupport:
        return cls(np.sort(doses[log.sample][log.weights[log.sample] > 0]))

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
        near = logged.searchsorted(doses + width, "right") - logged.searchsorted(doses - width)
        least = SHIFTED_ROWS if len(doses) == len(logged) else MIN_EFFECTIVE_ROWS
        return (near < least) | (doses < logged[0]) | (doses > logged[-1])

    def unmoved(self, doses: np.ndarray) -> np.ndarray:
        """Which doses the instrument moves almost no one across."""
        if self.strengths is None:
            return np.zeros(len(doses), bool)
        return np.interp(doses, self.probes, self.strengths) < MOVING_F

    def share(self, doses: np.ndarray) -> float:
        """The share of the doses that are absent or unmoved."""
        return float(np.mean(self.absent(doses) | self.unmoved(doses)))

    def findings(self, doses: np.ndarray) -> list[Finding]:
        """A finding, if too many are unsupported. `doses` is one for everyone, or one a row."""
        if self.share(doses) <= MAX_UNSUPPORTED:
            return []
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
