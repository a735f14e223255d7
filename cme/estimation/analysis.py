"""Counterfactuals as `Estimate`s, with what those compute on first use."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cme.checks.misfit import missed_pattern
from cme.checks.tails import heavy_tail
from cme.data.columns import Label, suggest
from cme.errors import InputError
from cme.estimation import distributions
from cme.estimation.answers import answer
from cme.estimation.counterfactual import Counterfactual, logged
from cme.nuisance.nuisances import Nuisances
from cme.results.distribution import OutcomeDistribution
from cme.results.embedding import Embedding
from cme.results.estimate import Details, Estimate
from cme.results.sensitivity import STRONGEST, Sensitivity

LEAST_IMBALANCE = 0.01  # so that in a balanced log, the column that moves the outcome most leads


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
        nuisances, (sigma, nu), strengths = self._nuisances, self._moments(), {}
        for column in self._benchmark_columns(benchmark):
            log = replace(nuisances.log, encoder=replace(nuisances.log.encoder, withheld=(column,)))
            short = Nuisances.fit(
                log, nuisances.space, nuisances.settings, nuisances.outcome.column
            )
            again = [
                logged(short) if s.is_logged else answer(short, [s.question])[0]
                for s in self._sides
            ]
            sigma_short, nu_short = Analysis(*again)._moments()
            gains = sigma_short / (sigma or np.inf) - 1, nu / (nu_short or np.inf) - 1
            strengths[column] = np.clip(gains, 0, STRONGEST)
        return Sensitivity(
            estimate.value,
            estimate.interval(),
            (0.0 if self.baseline else nuisances.outcome.centre) if null is None else null,
            (sigma * nu) ** 0.5,
            pd.DataFrame.from_dict(strengths, orient="index", columns=["outcome", "action"]),
            estimate.diagnostics.reliable,
        )

    def _benchmark_columns(self, benchmark: Label) -> list[Label]:
        nuisances = self._nuisances
        owners, x = nuisances.log.encoder.owners, nuisances.data.sample_x
        if benchmark is False or benchmark is None or (benchmark is True and not owners):
            return []
        if benchmark is True:  # the column that is most tied to both the action and the outcome
            listed = np.delete(np.arange(len(owners)), list(nuisances.log.encoder.keys.values()))
            owners, x = [owners[j] for j in listed], x[:, listed]
            tables = [s.diagnostics.balance for s in self._sides]
            gaps = sum(np.abs(t.before.to_numpy()[: x.shape[1]]) for t in tables if t is not None)
            pull = np.abs(
                x.T @ (nuisances.outcome.y[nuisances.log.sample] - nuisances.outcome.centre)
            ) / x.std(axis=0)
            return [owners[np.argmax(pull * (gaps + LEAST_IMBALANCE))]]
        columns = list(benchmark) if pd.api.types.is_list_like(benchmark) else [benchmark]
        for column in columns:
            if column not in owners:
                hint = suggest(column, dict.fromkeys(owners))
                problem = f"{column!r} is not a varying context column. {hint}"
                raise InputError(problem, argument="benchmark", column=column)
        return columns
