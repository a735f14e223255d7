"""Counterfactuals as `Estimate`s, with what those compute on first use."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from cme.actions import Discrete
from cme.checks.misfit import missed_pattern
from cme.checks.tails import heavy_tail
from cme.data.columns import Label, suggest
from cme.errors import InputError
from cme.estimation import distributions
from cme.estimation.answers import answer
from cme.estimation.counterfactual import Counterfactual, logged
from cme.inference.confounders import Columns, RecordedConfounders
from cme.nuisance.nuisances import Nuisances
from cme.results.distribution import OutcomeDistribution
from cme.results.embedding import Embedding
from cme.results.estimate import Details, Estimate
from cme.results.sensitivity import STRONGEST, RiskRatio, Sensitivity

TOGETHER = 3  # confounders in the default joint benchmark
MOST_NAMED = 5  # columns in a benchmark's name
LEAST_RATE = 1e-12  # a smaller one is 0 but for rounding, and has no ratio


def estimate(policy: Counterfactual, name: str) -> Estimate:
    return _scores_checked(_estimate(policy, name), policy)


def difference(policy: Counterfactual, baseline: Counterfactual, name: str) -> Estimate:
    """A heavy tail that the context explains cancels, so the difference is judged by itself."""
    found = replace(_estimate(policy, name) - _estimate(baseline, name), name=name)
    return _scores_checked(found, policy, baseline)


def _estimate(part: Counterfactual, name: str) -> Estimate:
    aim, bounds = part.nuisances.settings.greater_is_better, part.nuisances.outcome.bounds
    return Estimate.of(
        part.scores, part.diagnostics, name, aim, details=Analysis(part), bounds=bounds
    )


def _scores_checked(found: Estimate, *parts: Counterfactual) -> Estimate:
    assert found.by_row is not None
    rows = (parts[0].weights != 0) | (parts[-1].weights != 0)
    findings = heavy_tail(parts[0].nuisances.outcome.y, found.by_row, rows) + missed_pattern(
        found.by_row
    )
    return replace(found, diagnostics=found.diagnostics.with_findings(findings))


@dataclass(frozen=True, eq=False)
class Analysis:
    """The `Details` of a value, or of a difference of two."""

    policy: Counterfactual
    baseline: Counterfactual | None = None

    @property
    def weights(self) -> np.ndarray:
        return self.policy.weights - (self.baseline.weights if self.baseline else 0)

    def minus(self, other: Details | None) -> Analysis | None:
        if isinstance(other, Analysis) and self.baseline is other.baseline is None:
            return (
                Analysis(self.policy, other.policy) if other._nuisances is self._nuisances else None
            )
        return None

    @property
    def _nuisances(self) -> Nuisances:
        return self.policy.nuisances

    @property
    def _sides(self) -> list[Counterfactual]:
        return [side for side in (self.policy, self.baseline) if side]

    def _single(self) -> Counterfactual:
        if self.baseline:
            raise ValueError(
                "A difference has no outcome distribution: no row shows both outcomes. Take the "
                "distribution of each side, or use quantile effects."
            )
        return self.policy

    def distribution(self) -> OutcomeDistribution:
        return distributions.distributions([self._single()])[0]

    def embedding(self) -> Embedding:
        return distributions.embedding(self._single())

    def _moments(self) -> tuple[float, float]:
        """σ² and ν²: the mean squared residual and the mean squared weight."""
        nuisances, own = self._nuisances, self._nuisances.log.weights
        sigma = np.average(nuisances.outcome.residuals**2, weights=own * nuisances.outcome.seen)
        return float(sigma), float(np.mean(self.weights**2 / np.where(own > 0, own, 1)))

    def sensitivity(self, estimate: Estimate, null: float | None, benchmark: Label) -> Sensitivity:
        if null is None:
            null = 0.0 if self.baseline else self._nuisances.outcome.centre
        sigma, nu = self._moments()
        strengths = {
            _benchmark_name(columns): self._strengths(columns)
            for columns in self._benchmarks(benchmark)
        }
        return Sensitivity(
            value=estimate.value,
            interval=estimate.interval(),
            null=null,
            scale=(sigma * nu) ** 0.5,
            observed=pd.DataFrame.from_dict(
                strengths, orient="index", columns=["outcome", "action"]
            ),
            reliable=estimate.diagnostics.reliable,
            risk_ratio=self._risk_ratio(estimate, null),
        )

    def _risk_ratio(self, estimate: Estimate, null: float) -> RiskRatio | None:
        """The estimate as a risk ratio, over the one that it would be at `null`."""
        outcome = self._nuisances.outcome
        if not isinstance(self._nuisances.space, Discrete):
            return None
        spread = None if outcome.bounds == (0, 1) else outcome.scale
        return as_risk_ratio(estimate, null, spread=spread)

    def _strengths(self, columns: Columns) -> np.ndarray:
        """What some columns add to the fit of the outcome, and to the weights' mean square.

        A refit without them sees any shape. But it tunes its penalties anew, which can hide a
        gain of several percent, so no strength is put below that of the linear fits.
        """
        nuisances = self._nuisances
        log = replace(nuisances.log, encoder=replace(nuisances.log.encoder, withheld=columns))
        short = Nuisances.fit(log, nuisances.space, nuisances.settings, nuisances.outcome.column)
        again = [
            logged(short) if side.is_logged else answer(short, [side.question])[0]
            for side in self._sides
        ]
        sigma, nu = self._moments()
        sigma_short, nu_short = Analysis(*again)._moments()
        gains = sigma_short / (sigma or np.inf) - 1, nu / (nu_short or np.inf) - 1
        return np.minimum(np.maximum(gains, self._confounders.strengths(columns)), STRONGEST)

    @cached_property
    def _confounders(self) -> RecordedConfounders:
        log, outcome = self._nuisances.log, self._nuisances.outcome
        rows = log.sample
        return RecordedConfounders(
            self._nuisances.data.sample_x,
            log.encoder.owners,
            actions=self._nuisances.space.indicators(log.action[rows]),
            y=outcome.y[rows],
            weights=log.weights[rows] * outcome.seen[rows],
        )

    def _benchmarks(self, benchmark: Label) -> list[Columns]:
        """The sets of columns to withhold."""
        owners = self._nuisances.log.encoder.owners
        if benchmark is False or benchmark is None or (benchmark is True and not owners):
            return []
        if benchmark is True:
            strongest = self._confounders.strongest(TOGETHER)
            return list(dict.fromkeys([strongest[0], sum(strongest, ())]))

        def listed(item: Label) -> Columns:
            is_one = not pd.api.types.is_list_like(item) or (
                isinstance(item, tuple) and item in owners
            )
            return (item,) if is_one else tuple(item)

        sets = [columns for item in listed(benchmark) if (columns := listed(item))]
        for column in sum(sets, ()):
            if column not in owners:
                hint = suggest(column, dict.fromkeys(owners))
                problem = f"{column!r} is not a varying context column. {hint}"
                raise InputError(problem, argument="benchmark", column=column)
        return sets


def as_risk_ratio(estimate: Estimate, null: float, *, spread: float | None) -> RiskRatio | None:
    """A mean or a difference as a risk ratio, over the one that it would be at `null`. `spread` is
    the outcome's standard deviation, and None if the outcome is a risk already."""
    if spread is not None:
        ends = (np.array([estimate.value, *estimate.interval()]) - null) / spread
        return RiskRatio.of_standardised(value=ends[0], low=ends[1], high=ends[2])
    if estimate.operands:
        treated, control = estimate.operands
        if min(treated.value, control.value) <= LEAST_RATE:
            return None
        estimate, null = treated / control, 1 + null / control.value
    if null <= 0:
        return None
    low, high = estimate.interval()
    return RiskRatio(estimate.value / null, low / null, high / null)


def _benchmark_name(columns: Columns) -> Label:
    """A column's own name, or one such as "age + stage" for several."""
    if len(columns) == 1:
        return columns[0]
    rest = [f"{len(columns) - MOST_NAMED} more"] if len(columns) > MOST_NAMED else []
    return " + ".join([*map(str, columns[:MOST_NAMED]), *rest])
