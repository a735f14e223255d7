"""What each study design checks in the log, and what it must assume."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cme import Estimate, Finding
from evaluation.report.blocks import CheckResult
from evaluation.report.logs import LogColumns
from evaluation.report.text import wording


class Check(NamedTuple):
    """`passed` says what holds if no estimate has a finding with one of the `codes`."""

    name: str
    passed: str
    codes: set[str]


OVERLAP = Check(
    "Overlap",
    "The log shows each action on rows of every kind that would get it.",
    {
        "no_overlap",
        "dose_not_moved",
        "dose_at_jump",
        "unknown_rule",
        "own_curve",
        "item_effects",
        "unseen_change",
        "outside_bounds",
    },
)
SIZE = Check(
    "Size",
    "Enough rows, events and independent units carry the answer.",
    {"few_rows", "few_events", "few_groups", "few_treated_units", "few_control_units"},
)
BALANCE = Check(
    "Balance",
    "Weighting leaves no large difference in the context, beyond chance.",
    {"unbalanced", "missed_pattern"},
)
OUTLIERS = Check(
    "Outliers", "No handful of outcomes decides the answer.", {"heavy_tail", "odd_outcome"}
)
LEAKS = Check(
    "Leaks",
    "No context column is a copy of the action or the outcome.",
    {"action_in_context", "outcome_in_context"},
)
PROPENSITIES = Check(
    "Propensities",
    "They fit how often each action was taken.",
    {"wrong_propensities", "sample_ratio"},
)
FOLLOW_UP = Check(
    "Follow-up", "Enough rows were followed up to the horizon.", {"few_at_risk", "not_followed"}
)
MEMORY = Check(
    "Memory", "Earlier rows add nothing that the state leaves out.", {"memory", "late_rewards"}
)
STRENGTH = Check(
    "Strength",
    "The instrument or the proxies are strong enough to go by.",
    {"weak_instrument", "weak_proxies", "faint_cause"},
)
AGREEMENT = Check("Agreement", "The instruments give like answers.", {"instruments_disagree"})
EARLIER_TRENDS = Check(
    "Earlier trends", "Before their start, the treated moved as the others did.", {"pretrend"}
)
ATTRITION = Check(
    "Attrition", "The treated show no sign of dropping out once they start.", {"attrition"}
)
UNUSED_DATE = "unused_date"
NO_INTERFERENCE = (
    "One row's action does not change another's outcome, and the future is like the log."
)


@dataclass(frozen=True)
class Premises:
    """The checks that a design makes, and the sentences that say what it assumes."""

    checks: Sequence[Check]
    assumed: Sequence[str]

    def checked(self, estimates: Mapping[str, Estimate]) -> list[CheckResult]:
        """How the estimates fared. A fault that no check covers gets a line of its own."""
        findings = [
            (name, finding)
            for name, estimate in estimates.items()
            for finding in estimate.diagnostics.warnings
            if isinstance(finding, Finding)
        ]
        known = set[str]().union(*(check.codes for check in self.checks))
        others = {finding.code for _, finding in findings if finding.unreliable} - known
        checks = list(self.checks)
        if others:
            checks.append(Check("Other checks", passed="", codes=others))
        results = []
        for check in checks:
            own = [(name, finding) for name, finding in findings if finding.code in check.codes]
            failed = list(dict.fromkeys(name for name, finding in own if finding.unreliable))
            if failed:
                whose = "" if len(failed) == len(estimates) else f" for {wording.listed(failed)}"
                results.append(
                    CheckResult(check.name, "failed", f"Failed{whose}: see the warning.")
                )
            elif own:
                results.append(CheckResult(check.name, "warned", "See the warning."))
            else:
                results.append(CheckResult(check.name, "passed", check.passed))
        return results


def adjusted(log: LogColumns, *more: str, checks: Sequence[Check] = (OUTLIERS,)) -> Premises:
    """The premises of single decisions that are adjusted for the context.

    `more` are a design's own assumptions, and `checks` its own checks.
    """
    made = [OVERLAP, SIZE, *checks]
    if log.context is not None:
        made += [BALANCE, LEAKS]
    if log.propensity is not None:
        made.append(PROPENSITIES)
    made += dates(log)

    if log.propensity is not None:
        assumed = [f"The column {log.propensity.name} holds the true chance of each logged action."]
    elif log.randomized:
        causes = "chance" if log.context is None else "chance and the context"
        assumed = [f"The actions were assigned at random: {causes} alone decided them."]
    else:
        known = "the context" if log.time is None else f"the context or {log.time.name}"
        assumed = [
            f"No hidden confounding: all that drove both the action and the outcome is in {known}."
        ]
    if log.context is not None:
        assumed.append("Each context column was known before the action.")
    return Premises(made, [*assumed, *of_rows(log), *more])


def dates(log: LogColumns, cause: str = "action") -> list[Check]:
    """The check of the date columns that nothing adjusts for, if there are any."""
    names = wording.listed(log.unused_dates)
    passed = f"The {cause} and the outcome do not drift together with {names}."
    return [Check("Dates", passed, {UNUSED_DATE})] if names else []


def of_rows(log: LogColumns) -> list[str]:
    """What every design of single decisions assumes of the rows."""
    assumed = [independence(log), NO_INTERFERENCE]
    if log.all_outcomes.isna().any(axis=None):
        return ["Given the context and the action, which outcomes are missing is chance.", *assumed]
    return assumed


def independence(log: LogColumns) -> str:
    """Which rows the standard errors take to be independent."""
    if log.groups is None:
        return f"The {log.row_noun} are independent. Pass --groups if one user has several."
    return f"Rows with different values of {log.groups.name} are independent."
