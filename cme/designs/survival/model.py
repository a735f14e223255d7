"""The fitted nuisances of a survival study, and the doubly robust mean of a loss in one arm:

score = V₀(x, arm) + w (Y* − V₀(x, arm))

V₀ and Y* are as in `arm.py`, and w is the arm's balancing weight.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.actions import Discrete
from cme.checks.misfit import missed_pattern
from cme.data.columns import Label
from cme.data.log import Log
from cme.designs.survival import checks
from cme.designs.survival.arm import ArmHazards, Completed, Loss
from cme.designs.survival.follow_up import FollowUp
from cme.designs.survival.risks import given_context
from cme.designs.survival.sensitivity import LossDetails
from cme.estimation.allowance import LEARNED_SHARE
from cme.estimation.analysis import Analysis
from cme.estimation.arms import Arms, Estimand
from cme.estimation.counterfactual import Counterfactual, self_normalised
from cme.estimation.encoding import Encoded
from cme.estimation.fitting import best_model
from cme.estimation.levels import Pair
from cme.inference.bias import Allowance
from cme.inference.scores import Scores
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.settings import Settings
from cme.results.diagnostics import Diagnostics
from cme.results.estimate import Estimate

CENSORING = "Censoring is taken to be unrelated to the event, within an arm and a context."


@dataclass(frozen=True, eq=False)
class SurvivalModel:
    """The `nuisances` are those of a one-step study whose outcome is the time lost to any cause,
    completed without the context. They give the kernel, the balancing weights and the checks of
    overlap."""

    nuisances: Nuisances
    arms: list[ArmHazards]

    @classmethod
    def fit(
        cls, log: Log, space: Discrete, follow_up: FollowUp, settings: Settings
    ) -> SurvivalModel:
        # Each arm's hazards with no context. They give the search complete outcomes: the time lost,
        # and each exit's martingale residual.
        weights = [log.weights * (log.action == code) for code in range(space.n_cells)]
        arms = [ArmHazards.fit(follow_up, own) for own in weights]
        time_lost = Loss.check(follow_up, is_time=True)
        y = np.zeros((log.n_rows, 1 + len(follow_up.exits)))
        for arm in arms:
            y[arm.rows, 0] = arm.complete(time_lost).values[arm.rows]
            y[arm.rows, 1:] = np.transpose([hazard.residuals(arm.rows) for hazard in arm.hazards])
        seen = np.ones(y.shape, bool)
        log = replace(log, y=y, seen=seen, outcome_names=list(range(y.shape[1])))

        # Step 2: the kernel, and the models from which the balancing weights start.
        nuisances = best_model([Encoded(log, space)], settings)

        # Step 3: the hazards given the context.
        if not nuisances.data.is_plain:
            arms = given_context(nuisances.outcome, arms)
        return cls(nuisances, arms)

    def within(self, rows: np.ndarray) -> SurvivalModel:
        """The model for a subgroup, given as a mask. As in a stratified Cox model, it keeps the
        relative risks, and has baseline hazards of its own, for the events and for censoring."""
        log, arms = self.nuisances.log, []
        for code, arm in enumerate(self.arms):
            weights = log.weights * (log.action == code) * rows
            risks = [hazard.risk for hazard in arm.hazards]
            arms.append(ArmHazards.fit(arm.follow_up, weights, risks) if weights.any() else arm)
        return replace(self, arms=arms)

    def balanced(self, estimand: Estimand, pair: Pair, one_step: Arms) -> dict[Label, BalancedArm]:
        """Two arms by name, the treatment's first, with the weights of their `one_step` answers."""
        return {
            estimand.levels.name(code): BalancedArm(self.arms[code], answer, estimand)
            for code, answer in zip(pair, one_step, strict=True)
        }


@dataclass(frozen=True, eq=False)
class BalancedArm:
    """An arm, with the weights and the population of its `one_step` answer."""

    arm: ArmHazards
    one_step: Counterfactual
    estimand: Estimand

    def mean(self, loss: Loss, level: Label) -> Estimate:
        """The mean loss, had the whole population been in this arm."""
        nuisances, weights = self.one_step.nuisances, self.one_step.weights

        # Step 4: the losses completed for censoring, and their scores.
        completed = self.arm.complete(loss)
        scores = self_normalised(
            nuisances.log.units,
            direct=Scores.of(completed.predicted, self.one_step.question.population.units),
            weights=weights,
            residuals=completed.residuals,
        )
        most = loss.at if loss.is_time else 1.0
        scores += np.clip(scores.mean, 0, most) - scores.mean  # into what is possible

        # Step 5: the interval, with its allowance for bias, and the checks.
        allowance = self._allowance(completed, value=float(scores.mean), most=most)
        scores = replace(scores, allowance=allowance)
        diagnostics = self._diagnostics(loss).with_findings(missed_pattern(scores))
        diagnostics = diagnostics.about(f"Under {level!r}")
        sd = float(completed.values[self.arm.rows].std()) if loss.is_time else None
        return Estimate.of(
            scores,
            diagnostics.with_findings(self.estimand.alternatives(diagnostics)),
            name=str(level),
            greater_is_better=not nuisances.settings.greater_is_better,
            details=LossDetails(Analysis(self.one_step), completed.residuals, sd),
            bounds=(0, most),
        )

    def _allowance(self, completed: Completed, *, value: float, most: float) -> Allowance:
        """The allowance for bias in a mean loss of this `value`, which is at `most` so large.

        The one-step study measured signs of bias in the time lost. They carry over, times the slope
        of this loss on that one. The two signs that need no model are measured anew. One more event
        is taken to cost half of the most.
        """
        one_step, rows = self.one_step, self.arm.rows
        log = one_step.nuisances.log
        known = one_step.scores.allowance
        y = completed.values[rows]
        time_lost = log.y[rows, 0] - log.y[rows, 0].mean()
        slope = float(y @ time_lost / (time_lost @ time_lost or 1.0))
        matching = one_step.question.rows[rows]
        signs = replace(
            known.signs * slope,
            correction=LEARNED_SHARE * float(np.mean(one_step.weights * completed.residuals)),
            adjustment=value - float(matching @ y / (matching.sum() or 1.0)),
        )
        allowance = Allowance.of(one_step.weights, completed.residuals, log.groups, known.faintness)
        event = most / 2 / log.n_rows
        return replace(allowance, signs=signs, event=event)

    def _diagnostics(self, loss: Loss) -> Diagnostics:
        """The one-step checks, but for its count of events, and those of the follow-up."""
        known, weights = self.one_step.diagnostics, self.one_step.weights
        population = self.one_step.question.population.weights
        findings = [
            *(finding for finding in known.warnings if finding.code != "few_events"),
            *checks.few_events(self.arm.follow_up, loss, weights),
            *checks.thin_follow_up(self.arm, loss.at, weights=weights, population=population),
        ]
        assumption = f"{known.assumption} {CENSORING}"
        cleared = replace(known, reliable=True, warnings=(), assumption=assumption)
        return cleared.with_findings(findings)
