"""From the cohorts' sums to estimates with errors, and to what a steady drift would do to them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.checks.size import MIN_GROUPS
from cme.data.units import by_cluster
from cme.designs.panel import checks
from cme.designs.panel.cohort import Comparisons
from cme.designs.panel.context import ContextModel
from cme.designs.panel.table import Panel
from cme.estimation.allowance import LEARNED_SHARE
from cme.findings import Finding
from cme.inference.bias import Allowance, BiasSigns, WeightedResiduals
from cme.inference.scores import Scores, effective_size
from cme.results.diagnostics import OVERLAP_NOT_CHECKED, Diagnostics
from cme.results.estimate import Estimate

ASSUMPTION = (
    "Without the treatment, units of like context are taken to have moved in parallel, and no unit "
    "to have responded before its start."
)
WITHOUT_CONTEXT = (
    "Without the treatment, all units are taken to have moved in parallel, and none to have "
    f"responded before its start. {OVERLAP_NOT_CHECKED}"
)


@dataclass(frozen=True, eq=False)
class Averager:
    """Turns a `Comparisons.total` into an estimate. The `findings` go with every estimate. The
    estimates for periods from the start on allow for a bias of `drift` a period."""

    panel: Panel
    context: ContextModel | None
    greater_is_better: bool
    findings: tuple[Finding, ...] = ()
    drift: float = 0.0

    def estimate(self, sums: Comparisons, name: str) -> Estimate:
        """Σ (gains − noise) / Σ treated. It is a ratio of two means over the units, so its error
        allows for the cohorts' sizes being estimates too."""
        units = self.panel.units
        treated = Scores.of(sums.treated, units)
        scores = Scores.of(sums.gains - sums.noise, units) / treated
        scores = replace(scores, allowance=self._allowance(sums, value=float(scores.mean)))

        # The few on one side carry most of the error, however many the other side has.
        sizes = self._sizes(sums)
        smaller_side = min(sizes.values())
        scores = replace(scores, most_degrees=max(smaller_side - 1, 1))
        too_few = checks.few_units(sizes) or checks.few_changes(self.panel, sums, scores)
        diagnostics = Diagnostics.of(
            [*too_few, *self.findings],
            effective_sample_size=smaller_side,
            assumption=ASSUMPTION if self.context else WITHOUT_CONTEXT,
        )
        return Estimate.of(
            scores, diagnostics, name=name, greater_is_better=self.greater_is_better
        ).measured_from(Scores.of(sums.outcomes, units) / treated - scores)

    def dated_estimate(self, sums: Comparisons, name: str) -> Estimate:
        """For one lag or one cohort. Unlike the average effect, it needs the right starts."""
        findings = (*self.findings, *checks.doubtful_starts(self.panel, sums))
        return replace(self, findings=findings).estimate(sums, name)

    def steady_drift(
        self, before: Comparisons, after: Comparisons
    ) -> tuple[Estimate, Estimate] | tuple[None, None]:
        """The drift δ a period, and the effect without it. Neither, if too few were seen `before`.

        If the cohorts drift from their controls at a steady rate δ, a comparison over a time τ
        since the base period errs by δτ. The earlier ones show nothing else, so

            δ = the average before / its mean τ,    effect = the average after − δ × its mean τ
        """
        if not before.elapsed or min(self._sizes(before).values()) < MIN_GROUPS:
            return None, None
        drift = self.estimate(before, "drift") / before.mean_elapsed
        effect = self.estimate(after, "effect")
        detrended = effect - drift * after.mean_elapsed
        assert effect.baseline is not None
        detrended = replace(
            detrended,
            name="effect, allowing for a steady drift",
            baseline=effect.baseline + effect.value - detrended.value,
            operands=(),
        )
        return replace(drift, name="drift a period", baseline=None), detrended

    def allowing_for(self, drift: Estimate | None) -> Averager:
        """With the whole of an estimated `drift`. Nothing is taken off for chance: a panel passes
        the test of earlier trends when chance has made its drift look smaller, not larger."""
        return self if drift is None else replace(self, drift=drift.value)

    def _sizes(self, sums: Comparisons) -> dict[str, float]:
        """The effective number of independent units on each side."""
        weights, clusters = self.panel.weights, self.panel.units.clusters
        return {
            "treated": effective_size(by_cluster(weights * (sums.treated > 0), clusters)),
            "control": effective_size(by_cluster(weights * (sums.controls > 0), clusters)),
        }

    def _allowance(self, sums: Comparisons, value: float) -> Allowance:
        """For the bias that the adjustment for the context may leave, and for the drift."""
        drift = self.drift * max(sums.mean_elapsed, 0)
        if self.context is None:
            return Allowance(BiasSigns(drift=drift))
        total = sums.treated.sum()
        # The kernel was fitted to the units' trends, so what it missed of those is scaled to here.
        trends = self.context.nuisances.outcome
        square = (sums.treated + sums.matching) @ trends.residuals**2
        slope = (sums.gains + sums.noise) @ trends.residuals / (square or np.inf)
        excess = (sums.treated - sums.matching) * len(sums.treated) / total
        signs = BiasSigns(
            correction=LEARNED_SHARE * float(sums.correction / total),
            adjustment=float(value - sums.plain / total),
            drift=drift,
            diffuse={trends.key: slope * trends.diffuse.bias(excess)} if trends.diffuse else {},
        )
        noise = float(np.linalg.norm(by_cluster(sums.noise, self.panel.units.clusters)) / total)
        return Allowance(signs, terms={WeightedResiduals(noise, self.context.faintness): 1.0})
