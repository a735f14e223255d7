"""A counterfactual, or the difference of two, as an `Estimate` with everything behind it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cme.estimation import distributions
from cme.estimation.counterfactual import Counterfactual, answer, by_group, logged
from cme.estimation.model import OutcomeModel
from cme.inputs.columns import suggest
from cme.results.distribution import OutcomeDistribution
from cme.results.embedding import Embedding
from cme.results.estimate import Estimate
from cme.results.sensitivity import STRONGEST, Sensitivity

SLACK = 0.15
"""The weights are estimates too, so the correction that they make to the outcome model is taken to
be uncertain by this share of itself, up to the size of the sampling error. It allows for the bias
left when both are imperfect."""


@dataclass(frozen=True, eq=False)
class Analysis:
    policy: Counterfactual
    baseline: Counterfactual | None = None

    @property
    def weights(self) -> np.ndarray:
        return self.policy.weights - (self.baseline.weights if self.baseline else 0)

    def estimate(self, name: str) -> Estimate:
        policy, baseline, model = self.policy, self.baseline, self.policy.model
        value, terms, diagnostics = policy.value, policy.terms(), policy.diagnostics
        noise = policy.noise_weights
        if baseline:
            value, terms = value - baseline.value, terms - baseline.terms()
            if np.linalg.norm(terms) < 1e-9 * model.scale:  # one policy twice, apart by rounding
                value, terms = 0.0, np.zeros_like(terms)
            diagnostics = diagnostics.merged(baseline.diagnostics)
            noise = (noise - baseline.noise_weights) * terms.any()
        units = len(by_group(noise, model.log.groups))
        variance = terms @ terms * units / (units - 1)
        if baseline or not policy.is_logged:
            correction = np.mean(noise * model.residuals)
            variance += (
                min((SLACK * correction) ** 2, variance) + _one_more_event(model, noise) ** 2
            )
        # Satterthwaite: when a few terms make most of the variance, it is itself uncertain.
        excess = np.sum((terms / model.scale) ** 4) - (terms @ terms / model.scale**2) ** 2 / len(
            terms
        )
        freedom = 2 * (terms @ terms / model.scale**2) ** 2 / excess if excess > 0 else np.inf
        return Estimate(
            value,
            float(np.sqrt(variance)),
            diagnostics,
            name=name,
            degrees_of_freedom=float(min(max(freedom, 8), units - 1)),
            baseline=baseline.value if baseline else None,
            greater_is_better=model.settings.greater_is_better,
            details=self,
        )

    def minus(self, other: Any) -> Analysis:
        same = (
            isinstance(other, Analysis)
            and self.baseline is other.baseline is None
            and self.policy.model is other.policy.model
        )
        if same:
            first, second = (side.policy.request.population for side in (self, other))
            same = first is second or (first.is_log and second.is_log)
        if not same:
            raise ValueError(
                "Only two policy values from one fitted evaluator, on one population, can be "
                "subtracted. For another population, use compare(policy, baseline, X=...)."
            )
        return Analysis(self.policy, other.policy)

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
        return float(np.mean(self.policy.model.residuals**2)), float(np.mean(self.weights**2))

    def sensitivity(self, estimate: Estimate, null: float | None, benchmark: Any) -> Sensitivity:
        model, (sigma, nu) = self.policy.model, self._moments()
        if null is None:
            null = 0.0 if self.baseline else model.centre
        strengths = {}
        for column in self._benchmark_columns(benchmark):
            short = OutcomeModel(model.log, model.space, model.settings, model.column, (column,))
            again = [
                logged(short) if s.is_logged else answer(short, [s.request])[0] for s in self._sides
            ]
            sigma_short, nu_short = Analysis(*again)._moments()
            gains = sigma_short / (sigma or np.inf) - 1, nu / (nu_short or np.inf) - 1
            strengths[column] = np.clip(gains, 0, STRONGEST)
        observed = pd.DataFrame.from_dict(strengths, orient="index", columns=["outcome", "action"])
        return Sensitivity(
            estimate.value,
            estimate.interval(),
            null,
            (sigma * nu) ** 0.5,
            observed,
            estimate.diagnostics.reliable,
        )

    def _benchmark_columns(self, benchmark: Any) -> list[Any]:
        model = self.policy.model
        encoder, x = model.log.encoder, model.sample_x
        if benchmark is False or benchmark is None or (benchmark is True and not encoder.owners):
            return []
        if benchmark is True:  # the column that is most tied to both the action and the outcome
            rows = model.log.sample
            balances = [side.diagnostics.balance for side in self._sides]
            tilt = sum(
                np.abs(b["before"].to_numpy()[: x.shape[1]]) for b in balances if b is not None
            )
            pull = np.abs(x.T @ (model.y[rows] - model.centre)) / x.std(axis=0)
            return [encoder.owners[np.argmax(pull * (tilt + 0.01))]]
        columns = list(benchmark) if pd.api.types.is_list_like(benchmark) else [benchmark]
        for column in columns:
            if column not in encoder.owners:
                known = dict.fromkeys(encoder.owners)
                raise ValueError(
                    f"{column!r} is not a varying context column. {suggest(column, known)}"
                )
        return columns


def _one_more_event(model: OutcomeModel, weights: np.ndarray) -> float:
    """What one more large residual on a typically weighted row would add to the value.

    With rare outcomes, the heavy rows often hold no event, and the observed spread is too small.
    With ordinary ones this adds next to nothing.
    """
    groups = model.log.groups
    weights = by_group(weights, groups)
    residuals = by_group(model.residuals, groups) / by_group(np.ones(model.log.n_rows), groups)
    residuals = residuals / model.scale
    span = model.scale * np.sqrt(np.sum(residuals**4) / (residuals @ residuals or 1.0))
    return float(span * (weights @ weights) / (np.abs(weights).sum() or 1.0) / model.log.n_rows)
