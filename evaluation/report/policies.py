"""Policies against the log or another baseline: the answer of `cme evaluate`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cme import DoseResponse, Estimate
from cme.results.display import rounded
from evaluation.report import shares, wording
from evaluation.report.blocks import Summary, Table
from evaluation.report.logs import LogColumns
from evaluation.report.ratios import Ratios
from evaluation.report.verdicts import Comparison, compared

THE_LOG = "(the log)"
_OF_A_DIFFERENCE = (
    *("value", "stderr", "interval", "relative", "pvalue", "verdict"),
    *("simultaneous_interval", "sampling_error", "bias_allowance"),
)


class NamedPolicy(NamedTuple):
    name: str
    policy: Any


@dataclass(frozen=True)
class PolicyFindings:
    """`estimates` has the keys of `policies`, and so has `gains`, less the baseline.

    `reference` is the value that the gains are counted from: the `baseline`'s, or else the log's.
    """

    log: LogColumns
    action_type: str
    policies: dict[str, Any]
    estimates: dict[str, Estimate]
    logged: Estimate
    baseline: NamedPolicy | None
    reference: Estimate
    gains: dict[str, Comparison]
    curve: DoseResponse | None

    @classmethod
    def of(
        cls,
        evaluator: Any,
        *,
        log: LogColumns,
        policies: dict[str, Any],
        baseline: NamedPolicy | None = None,
        as_curve: bool = False,
    ) -> PolicyFindings:
        """With `as_curve`, the policies are doses for everyone, and get a joint band."""
        response = evaluator.dose_response(list(policies.values())) if as_curve else None
        found = response.estimates if response else evaluator.evaluate_many(policies).values()
        estimates = {n: replace(e, name=n) for n, e in zip(policies, found, strict=True)}
        logged = reference = evaluator.logged()
        if baseline:
            name = baseline.name
            reference = estimates.get(name) or evaluator.evaluate_many(dict([baseline]))[name]
        others = {name: e for name, e in estimates.items() if e is not reference}
        if baseline:
            reference = replace(reference, diagnostics=reference.diagnostics.about("Baseline"))
        gains = compared({name: estimate - reference for name, estimate in others.items()})
        kind = evaluator.action_type_
        return cls(log, kind, policies, estimates, logged, baseline, reference, gains, response)

    @property
    def differences(self) -> dict[str, Estimate]:
        return {name: gain.estimate for name, gain in self.gains.items()}

    @property
    def order(self) -> list[str]:
        return wording.ranked(self.differences)

    @property
    def shown(self) -> dict[str, Comparison]:
        """From best to worst or, along a curve, by dose."""
        return self.gains if self.curve else {name: self.gains[name] for name in self.order}

    @property
    def against(self) -> str:
        return f"“{self.baseline.name}”" if self.baseline else "the log"

    @property
    def _every_policy(self) -> dict[str, Any]:
        baseline = [self.baseline] if self.baseline else []
        return self.policies | dict(baseline) | {THE_LOG: self.log.action}

    @cached_property
    def shares(self) -> pd.DataFrame | None:
        discrete = self.action_type == "discrete"
        return shares.action_shares(self.log, self._every_policy) if discrete else None

    @cached_property
    def ratios(self) -> Ratios | None:
        rates = {name: (self.estimates[name], self.reference) for name in self.shown}
        return Ratios.of(rates) if self.logged.bounds == (0, 1) and self.log.yes_or_no else None

    def _total(self, gain: Estimate, value: float) -> str:
        return wording.signed(rounded(value * self.log.size, gain.stderr * self.log.size))

    def answer(self) -> str:
        leader, *others = self.order
        best, gain, outcome = self.estimates[leader], self.gains[leader], self.log.outcome_name
        if not gain.estimate.diagnostics.reliable:
            subject = f"any of these {len(others) + 1} policies" if others else f"“{leader}”"
            aim = f"gain over {self.against}" if self.baseline else "earn"
            return f"This log cannot say what {subject} would {aim}."
        rivals = [name for name in others if self.differences[name].diagnostics.reliable]
        lead = f" {wording.standing(gain.estimate)}, with" if rivals else " gives"
        positive = min(best.value, self.reference.value - 4 * self.reference.stderr) > 0
        lift = f" ({gain.estimate.relative:+z.1%})" if positive else ""
        usual = wording.number(self.reference)
        usual = f"{usual} under {self.against}" if self.baseline else f"the log's {usual}"
        text = (
            f"“{leader}”{lead} a mean {outcome} of {wording.with_interval(best)}, against "
            f"{usual}{lift}. {gain.sentence(self.against)}"
        )
        if gain.verdict == "better":
            total, low, high = (
                self._total(gain.estimate, v) for v in (gain.estimate.value, *gain.interval)
            )
            text += f" Over {self.log.extent} it comes to {total} ({low} to {high})."
        if rivals and (best - self.estimates[rivals[0]]).verdict != "better":
            text += f" It is not clearly ahead of “{rivals[0]}”."
        return text

    def _value_table(self) -> Table:
        rows = [
            [
                name,
                wording.plus_minus(self.estimates[name]),
                wording.plus_minus(gain.estimate, gain.interval),
                self._total(gain.estimate, gain.estimate.value),
                wording.verdict(gain),
                wording.effective_rows(self.estimates[name]),
            ]
            for name, gain in self.shown.items()
        ]
        references = {f"{self.baseline.name} (baseline)": self.reference} if self.baseline else {}
        for name, value in (references | {THE_LOG: self.logged}).items():
            rows.append([name, wording.plus_minus(value), *[""] * 3, wording.effective_rows(value)])
        return Table(
            ["Policy", f"Mean {self.log.outcome_name}", "Change", "Total", "Verdict", "Eff. rows"],
            rows,
            f"Change is against {self.against}, and Total adds it up over {self.log.extent}. "
            f"{wording.intervals(len(self.gains), 'changes')} "
            f"{'Higher' if self.logged.greater_is_better else 'Lower'} is better. "
            + wording.EFFECTIVE_ROWS,
            wording.doubtful(gain.estimate for gain in self.shown.values()),
        )

    def _action_table(self) -> Table:
        """A policy of one action for everyone says it all in its name, and is left out."""
        varied = {
            name: policy
            for name, policy in self._every_policy.items()
            if isinstance(policy, pd.Series | pd.DataFrame)
        }
        if self.shares is None:
            return shares.dose_table(self.log, varied)
        return shares.share_table(self.shares.loc[list(varied)], self.log.action_name)

    def summary(self) -> Summary:
        leader = self.order[0]
        sources = wording.source_table(f"“{leader}”", self.estimates[leader])
        ratios = [self.ratios.table("Policy", self.against)] if self.ratios else []
        blocks = [self._value_table(), *ratios, self._action_table(), *sources]
        shown = {name: gain.estimate for name, gain in self.shown.items()}
        return wording.summarise(self.answer(), shown, blocks)

    def _entry(self, name: str, estimate: Estimate) -> dict[str, Any]:
        if self.shares is None:
            return estimate.to_dict()
        return estimate.to_dict() | {"shares": self.shares.loc[name].to_dict()}

    def to_dict(self) -> dict[str, Any]:
        policies = []
        for name, estimate in self.estimates.items():
            gain = self.gains.get(name) or Comparison(estimate - estimate, (0.0, 0.0), 1)
            against = {key: gain.to_dict()[key] for key in _OF_A_DIFFERENCE}
            against["total"] = gain.estimate.value * self.log.size
            against["total_interval"] = np.multiply(gain.interval, self.log.size)
            ratios = self.ratios.to_dict(name) if self.ratios else {}
            policies.append(self._entry(name, estimate) | {"difference": against} | ratios)
        leader = self.order[0]
        return {
            "policies": policies,
            "logged": self._entry(THE_LOG, self.logged),
            "baseline": self.baseline and self._entry(self.baseline.name, self.reference),
            "leader": leader if self.differences[leader].diagnostics.reliable else None,
            "rows": len(self.log.outcome),
            "action_type": self.action_type,
            "randomized": self.log.randomized,
        } | ({"dose_response": self.curve.to_dict()} if self.curve else {})
