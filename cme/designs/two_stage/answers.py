"""From a two-stage model's scores to checked estimates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from cme.checks import size
from cme.checks.bounds import impossible
from cme.checks.doses import at_a_jump
from cme.checks.tails import heavy_tail
from cme.data.log import Log
from cme.data.roles import RoleColumn
from cme.designs.two_stage.dose_support import DoseSupport
from cme.designs.two_stage.model import Intervention, TwoStageModel, WeightedScores
from cme.features.two_stage.curves import KNOTS
from cme.findings import Finding
from cme.inference.scores import Scores, effective_size
from cme.nuisance.settings import Settings
from cme.results.diagnostics import Diagnostics
from cme.results.estimate import Estimate

STEP = 0.05  # standard deviations of the dose, to either side, over which a slope is taken


class MeanOnly:
    """The `Details` of an estimate by an instrument or proxies: it has none, and says why."""

    def _refuse(self, *_: object) -> NoReturn:
        raise ValueError(
            "An instrument or proxies give a mean alone, and already allow for a hidden cause. For "
            "distributions, weights and sensitivity, use TreatmentEffect."
        )

    weights = property(_refuse)
    distribution = embedding = sensitivity = _refuse

    def minus(self, other: object) -> MeanOnly | None:
        return self if isinstance(other, MeanOnly) else None


def log_checks(log: Log, problems: Sequence[Finding], assumption: str) -> Diagnostics:
    """The diagnostics that hold for every answer. Each answer fills in its own sample size."""
    return Diagnostics.of(
        [*problems, *log.findings], effective_sample_size=0.0, assumption=assumption
    )


@dataclass(frozen=True, eq=False)
class TwoStageAnswers:
    """Turns a two-stage model's scores into checked estimates.

    Attributes:
        checks: The diagnostics that hold for every answer.
        bounds: The range of any mean of the outcome.
        dose_support: For doses, which of them the log can speak for.
        overlap: For levels, each level's own diagnostics, of which only the overlap counts.
    """

    model: TwoStageModel
    treatment: RoleColumn
    settings: Settings
    checks: Diagnostics
    bounds: tuple[float, float]
    dose_support: DoseSupport | None = None
    overlap: Sequence[Diagnostics] = ()

    def _estimate(
        self,
        found: WeightedScores,
        asked: np.ndarray,
        name: str,
        *,
        baseline: Scores | None = None,
        per: float = 1.0,
        shift: float | None = None,
    ) -> Estimate:
        """The estimate, checked at the doses or level codes that were `asked` about.

        An effect has a `baseline`. A slope is a change divided by `per` units of the dose. The
        doses may be everyone's own plus a `shift`.
        """
        log = self.model.log
        y, weights = log.y[:, 0], np.abs(found.weights)
        change = float(found.scores.mean) * per
        findings = [
            *size.few_rows(weights),
            *size.few_groups(log.groups, weights),
            *size.few_events(y, weights),
            *heavy_tail(y, found.scores),
            *impossible(change, self.bounds, is_effect=baseline is not None),
        ]
        checks = replace(self.checks, effective_sample_size=effective_size(weights))
        if self.dose_support:
            unlike = self._unlike_context(asked, shift)
            checks = replace(checks, unsupported_share=max(self.dose_support.share(asked), unlike))
            if checks.reliable:  # a weak instrument supports no dose, and its own warning says why
                findings += self.dose_support.findings(asked, unlike_context=unlike)
            # If few doses are logged, a jump lies between two of them.
            if shift is None and len(np.unique(self.dose_support.doses)) > KNOTS:
                jumps = self.model.outline.jumps * self.treatment.scale + self.treatment.centre
                findings += at_a_jump(asked, jumps)
        if self.overlap:
            arms = [self.overlap[code] for code in asked]
            checks = replace(checks, unsupported_share=max(arm.unsupported_share for arm in arms))
            for arm in arms:
                findings += [w for w in arm.warnings if w.code == "no_overlap"]
        estimate = Estimate.of(
            found.scores,
            checks.with_findings(findings),
            name,
            self.settings.greater_is_better,
            details=MeanOnly(),
        )
        return estimate if baseline is None else estimate.measured_from(baseline)

    def _unlike_context(self, doses: np.ndarray, shift: float | None) -> float:
        """The largest share of the contexts that never get one of the `doses`, or that `shift`."""
        assert self.dose_support is not None
        share = self.dose_support.by_context.share
        if shift is None:
            return max(share(dose, is_shift=False) for dose in doses)
        return share(shift, is_shift=True) if shift else 0.0

    def given_to_all(self, values: np.ndarray) -> list[Estimate]:
        """The mean outcome under each dose, or each level's code."""
        found = self.model.under([Intervention(v) for v in self.treatment.encode(values)])
        levels = self.treatment.levels
        names = [f"dose {v:g}" if levels is None else str(levels[v]) for v in values]
        return list(map(self._estimate, found, values[:, None], names))

    def contrast(self, first: float, second: float) -> Estimate:
        """The mean outcome under the `first` dose or level code, less that under the `second`."""
        values = np.array([first, second])
        levels = self.treatment.levels
        one, other = self.model.under([Intervention(v) for v in self.treatment.encode(values)])
        name = " − ".join(f"{v:g}" if levels is None else str(levels[v]) for v in values)
        gap = WeightedScores(one.scores - other.scores, one.weights - other.weights)
        return self._estimate(gap, values, name, baseline=other.scores)

    def shifted(self, start: float, end: float, name: str, per: float = 1.0) -> Estimate:
        """The change from adding `start` to everyone's dose to adding `end`, `per` some units."""
        steps = [Intervention(step / self.treatment.scale, shift=True) for step in (end, start)]
        one, other = self.model.under(steps)
        gap = WeightedScores((one.scores - other.scores) * (1 / per), one.weights - other.weights)
        assert self.dose_support is not None
        asked = self.dose_support.doses + start + end
        return self._estimate(gap, asked, name, baseline=other.scores, per=per, shift=start + end)

    def slope(self) -> Estimate:
        """The average derivative in the dose, by a central difference."""
        step = STEP * float(self.treatment.scale[0])
        return self.shifted(-step, step, "average slope", per=2 * step)
