"""Policies against the log or another baseline: the answer of `cme evaluate`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from cme import DoseResponse, Estimate, ReturnEstimate
from cme.checks.control import NO_ACTION, control_rank
from evaluation.report.answers.policy_tables import policy_tables
from evaluation.report.blocks import KeyFigure, Section, Summary
from evaluation.report.logs import LogColumns
from evaluation.report.parts import shares
from evaluation.report.parts.ratios import Ratios
from evaluation.report.privacy.disclosure import common_levels
from evaluation.report.text import basis, headline, trust, wording
from evaluation.report.text.basis import Premises
from evaluation.report.text.headline import Arm
from evaluation.report.text.units import AMOUNT, OutcomeUnits
from evaluation.report.text.verdicts import Comparison, compared
from evaluation.report.text.wording import THE_LOG

NOT_TRAINED_ON_LOG = "No policy was trained on this log, which would flatter it."
_KEYS_OF_A_DIFFERENCE = (
    "value",
    "stderr",
    "interval",
    "relative",
    "pvalue",
    "verdict",
    "simultaneous_interval",
    "sampling_error",
    "bias_allowance",
)


class NamedPolicy(NamedTuple):
    name: str
    policy: Any


def _doing_nothing(log: LogColumns) -> NamedPolicy | None:
    """The one action with a name such as "none" or "control", if enough rows got it and it was open
    to all."""
    levels = common_levels(log.action[log.informative])
    named = [level for level in levels if control_rank(level) >= NO_ACTION]
    if len(named) != 1 or not log.open_to(named[0]).all():
        return None
    return NamedPolicy(f"always {named[0]}", named[0])


@dataclass(frozen=True, kw_only=True)
class PolicyFindings:
    """The values of some policies, and their differences from a reference.

    Attributes:
        evaluator: A fitted `PolicyEvaluator` or `SequentialEvaluator`.
        policies: By name, in the forms that the evaluator takes.
        estimates: Each policy's value.
        logged: The log's own mean outcome.
        baseline: The policy that the others are compared with, or None for the log.
        reference: The baseline's value, or else `logged`.
        gains: Each policy's value minus `reference`. The baseline itself has none.
        nothing: Without a baseline, the policy of doing nothing, if an action's name says so.
        over_nothing: Each policy's value minus that of `nothing`.
        curve: If the policies are a range of doses, their dose-response curve.
    """

    log: LogColumns
    evaluator: Any
    policies: dict[str, Any]
    estimates: dict[str, Estimate]
    logged: Estimate
    baseline: NamedPolicy | None
    reference: Estimate
    gains: dict[str, Comparison]
    nothing: NamedPolicy | None
    over_nothing: dict[str, Comparison]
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
        """Evaluate the policies with a fitted `PolicyEvaluator` or `SequentialEvaluator`.

        With `as_curve`, the policies are doses for everyone, and get a joint band.
        """
        curve = evaluator.dose_response(list(policies.values())) if as_curve else None
        curve = curve and log.curve_as_shown(curve)
        values = curve.estimates if curve else evaluator.evaluate_many(policies).values()
        estimates = {
            name: log.as_shown(replace(value, name=name))
            for name, value in zip(policies, values, strict=True)
        }
        logged = log.as_shown(evaluator.logged())

        def value_of(named: NamedPolicy) -> Any:
            if named.name in estimates:
                return estimates[named.name]
            return evaluator.evaluate_many({named.name: named.policy})[named.name]

        def against(reference: Estimate, named: NamedPolicy | None) -> dict[str, Comparison]:
            others = [name for name in estimates if named is None or name != named.name]
            return compared({name: estimates[name] - reference for name in others})

        reference, nothing = logged, None
        if baseline:
            reference = value_of(baseline)
            diagnostics = reference.diagnostics.about("Baseline")
            reference = log.as_shown(replace(reference, diagnostics=diagnostics))
        elif evaluator.action_type_ == "discrete":
            nothing = _doing_nothing(log)
        return cls(
            log=log,
            evaluator=evaluator,
            policies=policies,
            estimates=estimates,
            logged=logged,
            baseline=baseline,
            reference=reference,
            gains=against(reference, baseline),
            nothing=nothing,
            over_nothing=against(log.as_shown(value_of(nothing)), nothing) if nothing else {},
            curve=curve,
        )

    @property
    def action_type(self) -> str:
        return str(self.evaluator.action_type_)

    @property
    def scale(self) -> OutcomeUnits:
        """How the values are written. A return adds rewards up, and is no rate."""
        return AMOUNT if isinstance(self.logged, ReturnEstimate) else self.log.scale

    @property
    def measure(self) -> str:
        return self.scale.measure(self.log.outcome_name)

    @property
    def differences(self) -> dict[str, Estimate]:
        return {name: gain.estimate for name, gain in self.gains.items()}

    @property
    def order(self) -> list[str]:
        """The names of `gains` from best to worst, the unreliable last."""
        return wording.ranked(self.differences)

    @property
    def leading(self) -> dict[str, Estimate]:
        """The values of the best few policies."""
        return {name: self.estimates[name] for name in self.order[: wording.LEADING]}

    @property
    def shown(self) -> dict[str, Comparison]:
        """The gains in the order shown: from best to worst or, along a curve, by dose."""
        return self.gains if self.curve else {name: self.gains[name] for name in self.order}

    @property
    def against(self) -> str:
        """The reference, as a sentence names it."""
        return f"“{self.baseline.name}”" if self.baseline else "the log"

    @property
    def every_policy(self) -> dict[str, Any]:
        """The policies, the baseline and the logger."""
        baseline = {self.baseline.name: self.baseline.policy} if self.baseline else {}
        return self.policies | baseline | {THE_LOG: self.log.action}

    @cached_property
    def shares(self) -> pd.DataFrame | None:
        """Each policy's share of each action. Doses have none."""
        discrete = self.action_type == "discrete"
        return shares.action_shares(self.log, self.every_policy) if discrete else None

    @cached_property
    def ratios(self) -> Ratios | None:
        """Each policy's rate over the reference's, if the outcome is yes or no."""
        rates = {name: (self.estimates[name], self.reference) for name in self.shown}
        return Ratios.of(rates) if self.logged.bounds == (0, 1) and self.log.yes_or_no else None

    def _arm(self, name: str, policy: Any, value: Estimate) -> Arm:
        """A policy as the key figures name it, with the rows that stand behind it."""
        if self.action_type == "discrete" and not isinstance(value, ReturnEstimate):
            size = f"{self.log.counted(shares.followers(self.log, policy))} followed it"
        else:
            size = f"{wording.effective_rows(value)} effective rows"
        return Arm(f"under “{name}”", size)

    @property
    def _leader_over_nothing(self) -> Comparison | None:
        """What the best policy adds to doing nothing, if the log can say."""
        leader = self.order[0]
        change = self.over_nothing.get(leader)
        is_known = change and change.estimate.reliable and self.differences[leader].reliable
        return change if is_known else None

    def key_figures(self) -> list[KeyFigure]:
        leader = self.order[0]
        change, baseline = self.gains[leader], self.log.as_logged
        if self.baseline:
            baseline = self._arm(self.baseline.name, self.baseline.policy, self.reference)
        elif self.nothing and (over_nothing := self._leader_over_nothing):
            change, value = over_nothing, over_nothing.estimate.operands[1]
            baseline = self._arm(self.nothing.name, self.nothing.policy, value)
        return headline.key_figures(
            change,
            measure=self.measure,
            baseline=baseline,
            target=self._arm(leader, self.policies[leader], self.estimates[leader]),
            population=self.log.population(),
            scale=self.scale,
        )

    def answer(self) -> str:
        """The opening sentences: what the best policy earns, and whether that is a clear gain."""
        leader, *others = self.order
        best, gain = self.estimates[leader], self.gains[leader]
        if not gain.estimate.reliable:
            subject = f"any of these {len(others) + 1} policies" if others else f"“{leader}”"
            verb = f"gain over {self.against}" if self.baseline else "earn"
            return f"This log cannot say what {subject} would {verb}."

        runners_up = [name for name in others if self.differences[name].reliable]
        measure, scale = self.measure, self.scale
        if self.nothing and (change := self._leader_over_nothing):
            over_nothing, over_log = (
                wording.with_interval(each.estimate, each.interval, unit=scale.change)
                for each in (change, gain)
            )
            sentences = [f"“{leader}” leads."] if runners_up else []
            sentences += [
                f"Against “{self.nothing.name}”, {'it' if runners_up else f'“{leader}”'} changes "
                f"the {measure} by {over_nothing}.",
                f"Against the log, the change is {over_log}.",
            ]
        else:
            verb = f"{wording.standing(gain.estimate)}, with" if runners_up else "gives"
            usual = wording.number(self.reference, unit=scale.mean)
            usual = f"{usual} under {self.against}" if self.baseline else f"the log's {usual}"
            value = wording.with_interval(best, unit=scale.mean)
            article = "an" if measure[0].lower() in "aeio" else "a"
            sentences = [f"“{leader}” {verb} {article} {measure} of {value}, against {usual}."]
        sentences.append(gain.sentence(self.against))
        if runners_up and (best - self.estimates[runners_up[0]]).verdict != "better":
            sentences.append(f"“{leader}” is not clearly ahead of “{runners_up[0]}”.")
        return " ".join(sentences)

    def summary(self, design: Premises | None = None) -> Summary:
        """`design` is what was checked and assumed, if the decisions are not single ones."""
        shown = {name: gain.estimate for name, gain in self.shown.items()}
        return trust.summarise(
            self.answer(),
            shown,
            policy_tables(self),
            key_figures=self.key_figures(),
            json_answer=replace(self, log=self.log.in_own_units()).answer(),
            basis=design or basis.adjusted(self.log, NOT_TRAINED_ON_LOG),
        )

    def sections(self) -> list[Section]:
        from evaluation.report.sections.policies import policy_sections

        return policy_sections(self)

    def _value_data(self, name: str, estimate: Estimate) -> dict[str, Any]:
        if self.shares is None:
            return estimate.to_dict()
        return estimate.to_dict() | {"shares": self.shares.loc[name].to_dict()}

    def _gain_data(self, name: str) -> dict[str, Any]:
        gain = self.gains.get(name)
        if gain is None:  # the baseline, against itself
            zero = self.estimates[name] - self.estimates[name]
            gain = Comparison(zero, interval=(0.0, 0.0), family_size=1)
        return self._change_data(gain)

    def _change_data(self, gain: Comparison) -> dict[str, Any]:
        data = gain.to_dict()
        totals = headline.change_data(gain, self.log.population())
        return {key: data[key] for key in _KEYS_OF_A_DIFFERENCE} | totals

    def to_dict(self) -> dict[str, Any]:
        over_nothing = {
            name: self._change_data(change) | {"reliable": change.estimate.reliable}
            for name, change in self.over_nothing.items()
        }
        policies = [
            self._value_data(name, estimate)
            | {"difference": self._gain_data(name)}
            | {"over_nothing": over_nothing.get(name)}
            | (self.ratios.to_dict(name) if self.ratios else {})
            for name, estimate in self.estimates.items()
        ]
        leader = self.order[0]
        data = {
            "policies": policies,
            "logged": self._value_data(THE_LOG, self.logged),
            "baseline": self.baseline and self._value_data(self.baseline.name, self.reference),
            "leader": leader if self.differences[leader].reliable else None,
            "rows": len(self.log.outcome),
            "action_type": self.action_type,
            "randomized": self.log.randomized,
            "anytime": self.log.anytime,
        }
        if self.curve:
            data["dose_response"] = self.curve.to_dict()
        return data
