"""Step 9 of the method: an answer as an `Estimate`, with its interval and its further analyses."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cme.actions.targets import Target, Vectors
from cme.checks.items import TARGET_ROWS, unseen_change
from cme.checks.misfit import missed_pattern
from cme.checks.overlap import where_they_differ
from cme.checks.tails import heavy_tail
from cme.data.columns import Label
from cme.estimation import distributions
from cme.estimation.counterfactual import Counterfactual
from cme.estimation.over_time import changing_effect
from cme.estimation.sensitivity import HiddenConfounding
from cme.findings import Finding
from cme.results.distribution import OutcomeDistribution
from cme.results.embedding import Embedding
from cme.results.estimate import Details, Estimate
from cme.results.sensitivity import Sensitivity


def estimate(policy: Counterfactual, name: str) -> Estimate:
    """The mean of one answer's scores."""
    return _with_score_checks(_unchecked(policy, name), sides=[policy])


def difference(policy: Counterfactual, baseline: Counterfactual, name: str) -> Estimate:
    """The mean of the difference in two answers' scores. A heavy tail or a bias that they share
    cancels, so it is the difference whose scores are checked."""
    change = _unchecked(policy, name) - _unchecked(baseline, name)
    return _with_score_checks(replace(change, name=name), sides=[policy, baseline])


def _sampled_slates(answer: Counterfactual) -> Target:
    """The answer's target on the first rows of its population's sample, with its contents."""
    target, _ = answer.question.sampled(TARGET_ROWS)
    log = answer.nuisances.log
    if answer.is_logged and isinstance(target, Vectors) and log.contents is not None:
        return replace(target, contents=log.contents[log.sample[:TARGET_ROWS]])
    return target


def _unchecked(answer: Counterfactual, name: str) -> Estimate:
    """An answer as an estimate, before the checks of its scores."""
    result = Estimate.of(
        answer.scores,
        answer.diagnostics,
        name=name,
        greater_is_better=answer.nuisances.settings.greater_is_better,
        details=Analysis(answer),
        bounds=answer.nuisances.outcome.bounds,
    )
    outcomes = answer.nuisances.log.outcome_names
    if len(outcomes) == 1:
        return result
    column = outcomes[answer.nuisances.outcome.column]
    return replace(result, outcome=column if isinstance(column, str) else f"column {column}")


def _with_score_checks(result: Estimate, *, sides: list[Counterfactual]) -> Estimate:
    """With any finding of a heavy tail, of a large bias from a pattern that the model missed, or of
    an effect that changes over time."""
    scores = result.by_row
    assert scores is not None
    is_weighted = (sides[0].weights != 0) | (sides[-1].weights != 0)
    findings = heavy_tail(sides[0].nuisances.outcome.y, scores, is_weighted)
    findings += missed_pattern(scores)
    if timed := [side for side in sides if side.period_weights is not None]:
        findings += changing_effect(
            timed[0].nuisances,
            timed[0].question,
            weights=Analysis(*timed).weights,
            by_period=np.asarray(timed[0].period_weights),
            error=scores.sampling_error,
        )
    return replace(result, diagnostics=result.diagnostics.with_findings(findings))


@dataclass(frozen=True, eq=False)
class Analysis:
    """The `Details` behind an `Estimate`: what it computes on first use, from the answer under a
    `policy`, less that under any `baseline`."""

    policy: Counterfactual
    baseline: Counterfactual | None = None

    @property
    def weights(self) -> np.ndarray:
        """(n,): each logged row's weight in the estimate."""
        return self.policy.weights - (self.baseline.weights if self.baseline else 0)

    def findings(self) -> list[Finding]:
        """What is amiss in a difference, though it is in neither side: a lack of overlap among the
        few decisions in which they differ, or slates that differ in ways the model cannot see."""
        if self.baseline is None:
            return []
        sides = self.policy, self.baseline
        if sides[0].question.population is not sides[1].question.population:
            return []
        gaps = (
            gap
            for side, other in (sides, sides[::-1])
            if not side.is_logged and "no_overlap" not in side.diagnostics.codes
            for gap in where_they_differ(side.nuisances, side.question, other.question)
        )
        findings = [finding for gap in gaps for finding in gap.findings()][:1]
        if self.policy.nuisances.log.contents is not None:
            findings += unseen_change(*map(_sampled_slates, sides))
        return findings

    def minus(self, other: Details | None) -> Analysis | None:
        """The details of a difference. It has them only if both sides are values from one fit."""
        if not isinstance(other, Analysis) or self.baseline or other.baseline:
            return None
        if other.policy.nuisances is not self.policy.nuisances:
            return None
        return Analysis(policy=self.policy, baseline=other.policy)

    def distribution(self) -> OutcomeDistribution:
        return distributions.distributions([self._only_side()])[0]

    def embedding(self) -> Embedding:
        return distributions.embedding(self._only_side())

    def sensitivity(self, estimate: Estimate, null: float | None, benchmark: Label) -> Sensitivity:
        return self._hidden_confounding.sensitivity(estimate, null, benchmark)

    @cached_property
    def _hidden_confounding(self) -> HiddenConfounding:
        return HiddenConfounding([self.policy, self.baseline] if self.baseline else [self.policy])

    def _only_side(self) -> Counterfactual:
        if self.baseline:
            raise ValueError(
                "A difference has no outcome distribution: no row shows both outcomes. Take the "
                "distribution of each side, or use quantile effects."
            )
        return self.policy
