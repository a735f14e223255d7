"""Many outcomes at once, with intervals that hold together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from cme.data.columns import Label, suggest
from cme.errors import Argument, InputError
from cme.findings import Finding
from cme.results.display import printable
from cme.results.estimate import Estimate, Estimates

Ratios = Mapping[Label, tuple[Label, Label]]
"""From a ratio metric's name to its numerator and its denominator, two columns of the outcome."""


class OutcomeEffect(NamedTuple):
    """The `change` in one outcome: its mean under the `target`, less that under the `baseline`."""

    change: Estimate
    target: Estimate
    baseline: Estimate


class Scorecard(Estimates):
    """The change in each outcome, as `Estimates`. `table()` sets them out for a decision.

    Attributes:
        target: Each outcome's mean under the treatment or the policy.
        baseline: Its mean under the control or the baseline.
    """

    target: Estimates
    baseline: Estimates

    @classmethod
    def of(
        cls,
        metrics: Mapping[Label, OutcomeEffect],
        ratios: Ratios | None,
        minimize: Iterable[Label] | None,
    ) -> Scorecard:
        """`minimize` names the metrics for which lower is better. If it is given, higher is better
        for all the others."""
        found = dict(metrics)
        for name, parts in (ratios or {}).items():
            if name in found or np.shape(parts) != (2,):
                problem = " must give a new name to each pair (numerator, denominator)."
                raise InputError(Argument("ratios"), problem)
            _check_names(parts, metrics, "ratios")
            found[name] = _ratio(str(name), metrics[parts[0]], metrics[parts[1]])
        card = cls({name: metric.change for name, metric in found.items()})
        card.target = Estimates({name: metric.target for name, metric in found.items()})
        card.baseline = Estimates({name: metric.baseline for name, metric in found.items()})
        if minimize is not None:
            lower = [minimize] if np.isscalar(minimize) else list(minimize)
            _check_names(lower, found, "minimize")
            card |= {
                name: replace(e, greater_is_better=name not in lower) for name, e in card.items()
            }
        return card

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """For each outcome: the two means, the change, and the `lift`, which is the change over the
        baseline. The intervals all hold at once, and the verdicts follow them."""
        joint = self.simultaneous(level)
        is_good = (joint.value > 0) == [each.greater_is_better for each in self.values()]
        is_clear = (joint.lower > 0) | (joint.upper < 0)
        verdicts = np.where(is_clear, np.where(is_good, "better", "worse"), "no clear difference")
        columns = {
            "baseline": [each.value for each in self.baseline.values()],
            "target": [each.value for each in self.target.values()],
            "change": joint.value,
            "lower": joint.lower,
            "upper": joint.upper,
            "lift": [each.relative for each in self.values()],
            "verdict": np.where(joint.reliable, verdicts, "unreliable"),
        }
        return pd.DataFrame(columns, index=joint.index)

    def _shown(self) -> pd.DataFrame:
        return self.table().rename(index=printable)

    def _assumptions(self) -> str:
        return f"The 95% intervals hold all at once. {super()._assumptions()}"


def _check_names(
    names: Iterable[Label], known: Mapping[Label, OutcomeEffect], argument: str
) -> None:
    for name in names:
        if name not in known:
            problem = f" names {name!r}, which is not an outcome. {suggest(name, known)}"
            raise InputError(Argument(argument), problem)


def _ratio(name: str, top: OutcomeEffect, bottom: OutcomeEffect) -> OutcomeEffect:
    """A ratio of two means, such as revenue per order. Its error is by the delta method."""
    sides = []
    for numerator, denominator in (top.target, bottom.target), (top.baseline, bottom.baseline):
        assert numerator.by_row is not None and denominator.by_row is not None
        if not denominator.value:
            problem = f"The mean of {denominator.name!r} is 0, so {name!r} has no value."
            raise InputError(problem, argument="ratios")
        checks = numerator.diagnostics.merged(denominator.diagnostics)
        if denominator.may_be_zero:
            problem = (
                f"The mean of {denominator.name!r} may be 0, so the ratio could be of any size."
            )
            checks = checks.with_findings([Finding("ratio_unbounded", problem)])
        scores = numerator.by_row / denominator.by_row
        sides.append(
            Estimate.of(scores, checks, name=name, greater_is_better=numerator.greater_is_better)
        )
    target, baseline = sides
    return OutcomeEffect(replace(target - baseline, name=name), target, baseline)
