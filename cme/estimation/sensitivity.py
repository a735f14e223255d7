"""How strong a hidden confounder would have to be, to explain an estimate away.

By the omitted-variable bound, the bias is at most σ ν times a function of the confounder's two
strengths, where σ² is the mean squared residual and ν² the mean squared weight. Recorded columns
serve as benchmarks: their strengths are what σ² and ν² change by when they are withheld.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from cme.actions import Discrete
from cme.data.columns import Label, suggest
from cme.errors import InputError
from cme.estimation.answers import answer
from cme.estimation.counterfactual import Counterfactual, logged
from cme.inference.confounders import Columns, RecordedConfounders
from cme.nuisance.nuisances import Nuisances
from cme.results.estimate import Estimate
from cme.results.sensitivity import STRONGEST, RiskRatio, Sensitivity

JOINT_BENCHMARK = 3  # the default benchmarks are the strongest confounder, and so many together
MOST_NAMED = 5  # columns that a benchmark's name lists
LEAST_RATE = 1e-12  # a smaller rate is 0 but for rounding, and has no ratio


class _Moments(NamedTuple):
    """σ², the mean squared residual, and ν², the mean squared weight."""

    sigma2: float
    nu2: float

    @classmethod
    def of(cls, sides: Sequence[Counterfactual]) -> _Moments:
        """For one answer, or for the difference of two."""
        outcome = sides[0].nuisances.outcome
        sample_weights = sides[0].nuisances.log.weights
        weights = sides[0].weights - (sides[1].weights if len(sides) > 1 else 0)
        sigma2 = np.average(outcome.residuals**2, weights=sample_weights * outcome.seen)
        nu2 = np.mean(weights**2 / np.where(sample_weights > 0, sample_weights, 1))
        return cls(float(sigma2), float(nu2))


@dataclass(frozen=True, eq=False)
class HiddenConfounding:
    """The sensitivity analysis of one answer, or of the first of two `sides` less the second."""

    sides: Sequence[Counterfactual]

    @property
    def nuisances(self) -> Nuisances:
        return self.sides[0].nuisances

    @property
    def is_difference(self) -> bool:
        return len(self.sides) > 1

    def sensitivity(self, estimate: Estimate, null: float | None, benchmark: Label) -> Sensitivity:
        """`null` is the value to be explained away: by default 0 for a difference, and the log's
        mean outcome for a single answer. `benchmark` is as in `Estimate.sensitivity`."""
        if null is None:
            null = 0.0 if self.is_difference else self.nuisances.outcome.centre
        moments = _Moments.of(self.sides)
        strengths = {
            _benchmark_name(columns): self._strengths(columns)
            for columns in self._benchmarks(benchmark)
        }
        observed = pd.DataFrame.from_dict(strengths, orient="index", columns=["outcome", "action"])
        return Sensitivity(
            value=estimate.value,
            interval=estimate.interval(),
            null=null,
            scale=(moments.sigma2 * moments.nu2) ** 0.5,
            observed=observed,
            reliable=estimate.diagnostics.reliable,
            risk_ratio=self._risk_ratio(estimate, null),
        )

    def _risk_ratio(self, estimate: Estimate, null: float) -> RiskRatio | None:
        """For the E-value. Doses and slates have none."""
        outcome = self.nuisances.outcome
        if not isinstance(self.nuisances.space, Discrete):
            return None
        sd = None if outcome.bounds == (0, 1) else outcome.scale
        return as_risk_ratio(estimate, null, sd=sd)

    def _strengths(self, columns: Columns) -> np.ndarray:
        """(2,): the relative rise in σ² without some columns, and that in ν² with them.

        A refit without them sees any shape. But it tunes its penalties anew, which can hide a
        gain of several percent, so no strength is put below that of the linear fits.
        """
        nuisances = self.nuisances
        log = replace(nuisances.log, encoder=replace(nuisances.log.encoder, withheld=columns))
        refit = Nuisances.fit(log, nuisances.space, nuisances.settings, nuisances.outcome.column)
        # Periods are weighted by which questions come together, so both fits are asked alike.
        sides = self.sides if log.periods is None else self._answered_by(nuisances)
        if nuisances.is_borrowed:  # and both must learn from the same rows
            sides = self._answered_by(Nuisances.fit(nuisances.log, refit.space, refit.settings))
        full = _Moments.of(sides)
        without = _Moments.of(self._answered_by(refit))
        on_outcome = without.sigma2 / (full.sigma2 or np.inf) - 1
        on_action = full.nu2 / (without.nu2 or np.inf) - 1
        linear = self._linear_fits.strengths(columns)
        return np.minimum(np.maximum([on_outcome, on_action], linear), STRONGEST)

    def _answered_by(self, fit: Nuisances) -> list[Counterfactual]:
        return [
            logged(fit) if side.is_logged else answer(fit, [side.question])[0]
            for side in self.sides
        ]

    @cached_property
    def _linear_fits(self) -> RecordedConfounders:
        """Of the outcome and the action on the context, in the log's sample."""
        log = self.nuisances.log
        outcome = self.nuisances.outcome
        rows = log.sample
        return RecordedConfounders(
            self.nuisances.data.sample_x,
            log.encoder.owners,
            actions=self.nuisances.space.indicators(log.action[rows]),
            y=outcome.y[rows],
            weights=log.weights[rows] * outcome.seen[rows],
        )

    def _benchmarks(self, benchmark: Label) -> list[Columns]:
        """The sets of columns to withhold. `benchmark` is True for the strongest, False for none,
        a column's name, or a list whose items are names or lists of names."""
        names = self.nuisances.log.encoder.owners
        if benchmark is False or benchmark is None or (benchmark is True and not names):
            return []
        if benchmark is True:
            strongest = self._linear_fits.strongest(JOINT_BENCHMARK)
            return list(dict.fromkeys([strongest[0], sum(strongest, ())]))

        def as_tuple(item: Label) -> Columns:
            is_tuple_name = isinstance(item, tuple) and item in names
            is_several = pd.api.types.is_list_like(item) and not is_tuple_name
            return tuple(item) if is_several else (item,)

        sets = [columns for item in as_tuple(benchmark) if (columns := as_tuple(item))]
        for column in sum(sets, ()):
            if column not in names:
                hint = suggest(column, dict.fromkeys(names))
                problem = f"{column!r} is not a varying context column. {hint}"
                raise InputError(problem, argument="benchmark", column=column)
        return sets


def as_risk_ratio(estimate: Estimate, null: float, *, sd: float | None) -> RiskRatio | None:
    """A mean or a difference as a risk ratio, over the one that `null` stands for. An outcome that
    is not a risk is converted from its standard deviation `sd`, which is None for a risk."""
    if sd is not None:
        low, high = estimate.interval()
        return RiskRatio.of_standardised(
            value=(estimate.value - null) / sd, low=(low - null) / sd, high=(high - null) / sd
        )
    if estimate.operands:
        treated, control = estimate.operands
        if min(treated.value, control.value) <= LEAST_RATE:
            return None
        estimate = treated / control
        null = 1 + null / control.value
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
