"""Policies against the log: the answer of `cme evaluate`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from cme import DoseResponse, Estimate, PolicyEvaluator
from evaluation.report import wording
from evaluation.report.blocks import Summary, Table
from evaluation.report.logs import LogColumns

_OF_A_DIFFERENCE = ("value", "stderr", "interval", "relative", "pvalue", "verdict")


@dataclass(frozen=True)
class PolicyFindings:
    """`estimates` and `differences` have the keys of `policies`."""

    log: LogColumns
    action_type: str
    policies: dict[str, Any]
    estimates: dict[str, Estimate]
    logged: Estimate
    differences: dict[str, Estimate]
    curve: DoseResponse | None

    @classmethod
    def of(
        cls, evaluator: PolicyEvaluator, log: LogColumns, policies: dict[str, Any], curve: bool
    ) -> PolicyFindings:
        """With `curve`, the policies are doses for everyone, and get a joint band."""
        response = evaluator.dose_response(list(policies.values())) if curve else None
        found = response.estimates if response else evaluator.evaluate_many(policies).values()
        estimates = {n: replace(e, name=n) for n, e in zip(policies, found, strict=True)}
        logged = evaluator.logged()
        differences = {name: estimate - logged for name, estimate in estimates.items()}
        return cls(log, evaluator.action_type_, policies, estimates, logged, differences, response)

    @property
    def order(self) -> list[str]:
        return wording.ranked(self.differences)

    def answer(self) -> str:
        leader, *others = self.order
        best, gain, outcome = (
            self.estimates[leader],
            self.differences[leader],
            self.log.outcome_name,
        )
        if not gain.diagnostics.reliable:
            subject = f"any of these {len(others) + 1} policies" if others else f"“{leader}”"
            return f"This log cannot say what {subject} would earn."
        rivals = [name for name in others if self.differences[name].diagnostics.reliable]
        lead = " leads, with" if rivals else " gives"
        positive = min(best.value, self.logged.value - 4 * self.logged.stderr) > 0
        lift = f" ({gain.relative:+.1%})" if positive else ""
        text = (
            f"“{leader}”{lead} a mean {outcome} of {wording.with_interval(best)}, against the "
            f"log's {wording.number(self.logged)}{lift}. "
            + wording.judgement(gain, len(self.estimates), "the log")
        )
        if rivals and (best - self.estimates[rivals[0]]).verdict != "better":
            text += f" It is not clearly ahead of “{rivals[0]}”."
        return text

    def summary(self) -> Summary:
        names = list(self.estimates) if self.curve else self.order
        rows = [
            [
                name,
                wording.plus_minus(self.estimates[name]),
                wording.plus_minus(self.differences[name]),
                wording.verdict(self.differences[name]),
                wording.effective_rows(self.estimates[name]),
            ]
            for name in names
        ]
        size = wording.effective_rows(self.logged)
        table = Table(
            ["Policy", f"Mean {self.log.outcome_name}", "Against the log", "Verdict", "Eff. rows"],
            [*rows, ["(the log)", wording.plus_minus(self.logged), "", "", size]],
            f"{wording.INTERVALS} {'Higher' if self.logged.greater_is_better else 'Lower'} is "
            f"better. {wording.EFFECTIVE_ROWS}",
            wording.doubtful(self.differences[name] for name in names),
        )
        leader = self.order[0]
        blocks = [table, *wording.source_table(f"“{leader}”", self.estimates[leader])]
        return wording.summarise(self.answer(), {n: self.differences[n] for n in names}, blocks)

    def to_dict(self) -> dict[str, Any]:
        policies = []
        for name, estimate in self.estimates.items():
            difference = self.differences[name].to_dict()
            against = {key: difference[key] for key in _OF_A_DIFFERENCE}
            policies.append(estimate.to_dict() | {"difference": against})
        leader = self.order[0]
        return {
            "policies": policies,
            "logged": self.logged.to_dict(),
            "leader": leader if self.differences[leader].diagnostics.reliable else None,
            "rows": len(self.log.outcome),
            "action_type": self.action_type,
        } | ({"dose_response": self.curve.to_dict()} if self.curve else {})
