"""Several outcomes side by side: the answer to `--outcome a,b`, for levels or for policies."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cme import Estimate, PolicyEvaluator, Scorecard, TreatmentEffect
from cme.checks.size import MIN_ACTION_ROWS
from cme.errors import Message
from evaluation.report import basis, headline, wording
from evaluation.report.blocks import KeyFigure, Summary, Table
from evaluation.report.disclosure import FEWEST_ROWS, left_out, too_few_rows
from evaluation.report.effects import common_levels_of
from evaluation.report.headline import AveragedOver
from evaluation.report.levels import arm_rows, averaged_over
from evaluation.report.logs import LogColumns
from evaluation.report.policies import LEADING, NOT_TRAINED_ON_LOG, NamedPolicy
from evaluation.report.shares import followers
from evaluation.report.verdicts import UNCLEAR, Comparison, compared

SHOWN = 15
"""Of more outcomes than this, a summary shows the clearest. The report and JSON have them all."""
NAMED = 3  # outcomes in a sentence
_NUMBER = re.compile(r"\d+(?:\.\d+)?")


class Side(NamedTuple):
    """One side of a comparison, as a sentence names it, and a mask of the rows behind it."""

    name: str
    rows: np.ndarray


class Asked(NamedTuple):
    """The library's `scorecard` of a `target` against a `baseline`. `key` names it in JSON."""

    key: Any
    target: Side
    baseline: Side
    population: AveragedOver | None
    scorecard: Scorecard


class OutcomeChange(NamedTuple):
    """One outcome's change and its two means. A ratio has no `population` to be added up over."""

    change: Comparison
    target: Estimate
    baseline: Estimate
    population: AveragedOver | None


@dataclass(frozen=True)
class ComparisonCard:
    """Every outcome under one level or policy, against the baseline."""

    asked: Asked
    metrics: dict[str, OutcomeChange]

    def with_verdict(self, verdict: str) -> list[str]:
        """The outcomes that have this verdict, the clearest first."""
        return [name for name in self.clearest() if self.metrics[name].change.verdict == verdict]

    def clearest(self) -> list[str]:
        """The outcomes by the size of their change in standard errors, the unreliable last."""

        def place(name: str) -> tuple[bool, float]:
            change = self.metrics[name].change.estimate
            return not change.reliable, -abs(change.value) / (change.stderr or np.inf)

        return sorted(self.metrics, key=place)

    def shown(self) -> list[str]:
        return list(self.metrics) if len(self.metrics) <= SHOWN else self.clearest()[:SHOWN]

    def answer(self) -> str:
        target, baseline = self.asked.target.name, self.asked.baseline.name
        unclear, unreliable = self.with_verdict(UNCLEAR), self.with_verdict(wording.UNRELIABLE)
        if len(unreliable) == len(self.metrics):
            return f"This log cannot compare {target} with {baseline}."
        parts = [
            f"{verdict} on {_some_of(names)}"
            for verdict in ("better", "worse")
            if (names := self.with_verdict(verdict))
        ]
        if parts:
            text = f"Against {baseline}, {target} is {', but '.join(parts)}."
            if unclear:
                text += f" There is {UNCLEAR} on {_some_of(unclear)}."
        else:
            text = f"Against {baseline}, {target} shows {UNCLEAR} on {_some_of(unclear)}."
        if unreliable:
            text += f" The log cannot speak for {_some_of(unreliable)}."
        return text

    def table(self, names: Sequence[str], *, caption: str) -> Table:
        """For some of the outcomes. Where directions differ, those to be lowered are marked."""
        metrics = {name: self.metrics[name] for name in names}
        aims = {each.change.estimate.greater_is_better for each in self.metrics.values()}
        rows = []
        for name, (change, _, baseline, population) in metrics.items():
            is_marked = len(aims) > 1 and not change.estimate.greater_is_better
            row = [
                f"{name} ↓" if is_marked else name,
                wording.number(baseline),
                wording.plus_minus(change.estimate, change.interval),
                headline.lift_cell(change),
                headline.total_cell(change, population) if population else "",
                wording.verdict(change),
            ]
            rows.append(row)
        sentences = [
            f"Each mean under {self.asked.target.name}, against {self.asked.baseline.name}."
        ]
        if self.asked.population:
            sentences.append(f"Total adds the change up over {self.asked.population.name}.")
        if len(aims) > 1:
            sentences.append("Lower is better where marked ↓, and else higher.")
        else:
            sentences.append(wording.direction(aims.pop()))
        header = ["Outcome", "Baseline", "Change", "Lift", "Total", "Verdict"]
        doubtful = wording.doubtful(each.change.estimate for each in metrics.values())
        return wording.table(header, rows, " ".join([*sentences, caption]), doubtful)

    def to_dict(self) -> dict[str, Any]:
        outcomes = [
            metric.change.to_dict()
            | headline.change_data(metric.change, metric.population)
            | {"name": name, "means": [metric.target.to_dict(), metric.baseline.to_dict()]}
            for name, metric in self.metrics.items()
        ]
        return {"name": self.asked.key, "outcomes": outcomes}


@dataclass(frozen=True)
class ScorecardFindings:
    """The intervals of all the `cards` hold together. `assumed` adds to the usual assumptions."""

    log: LogColumns
    cards: list[ComparisonCard]
    assumed: Sequence[str] = ()

    @classmethod
    def of_levels(
        cls, model: TreatmentEffect, log: LogColumns, arguments: Mapping[str, Any]
    ) -> ScorecardFindings:
        """Each level against the control. The `arguments` are those of `scorecard`."""
        control = model.control_
        asked = [
            Asked(
                key=level,
                target=Side(log.named(level), arm_rows(log, level, control)),
                baseline=Side(log.named(control), arm_rows(log, control, level)),
                population=averaged_over(log, model.estimand, level, control),
                scorecard=model.scorecard(level, **arguments),
            )
            for level in common_levels_of(model, log)
        ]
        return cls(log, _cards(asked, log, ratios=arguments["ratios"]))

    @classmethod
    def of_policies(
        cls,
        evaluator: PolicyEvaluator,
        log: LogColumns,
        arguments: Mapping[str, Any],
        *,
        policies: Mapping[str, Any],
        baseline: NamedPolicy | None,
    ) -> ScorecardFindings:
        """Each policy against the baseline, or else the log."""
        everyone = log.informative.to_numpy()

        def side(name: str, policy: Any) -> Side:
            is_discrete = evaluator.action_type_ == "discrete"
            return Side(f"“{name}”", followers(log, policy) & everyone if is_discrete else everyone)

        reference = side(*baseline) if baseline else Side("the log", everyone)
        against = baseline.policy if baseline else None
        asked = [
            Asked(
                key=name,
                target=side(name, policy),
                baseline=reference,
                population=log.population(),
                scorecard=evaluator.scorecard(policy, against, **arguments),
            )
            for name, policy in policies.items()
            if not (baseline and name == baseline.name)
        ]
        return cls(log, _cards(asked, log, ratios=arguments["ratios"]), [NOT_TRAINED_ON_LOG])

    @property
    def caption(self) -> str:
        return wording.intervals(sum(len(card.metrics) for card in self.cards), "changes")

    @property
    def leading(self) -> list[ComparisonCard]:
        """The few cards with the most gains, less losses. The unreliable come last."""

        def place(card: ComparisonCard) -> tuple[bool, int]:
            counts = Counter(metric.change.verdict for metric in card.metrics.values())
            is_unreliable = counts[wording.UNRELIABLE] == len(card.metrics)
            return is_unreliable, counts["worse"] - counts["better"]

        return sorted(self.cards, key=place)[:LEADING]

    def _key_figures(self) -> list[KeyFigure]:
        """For one card: its count of each verdict, and the sizes of its two sides."""
        card, *others = self.cards
        counts = Counter(metric.change.verdict for metric in card.metrics.values())
        if others or counts[wording.UNRELIABLE] == len(card.metrics):
            return []
        figures = [
            KeyFigure(
                verdict.capitalize(), f"{counts[verdict]}", f"of {len(card.metrics)} outcomes"
            )
            for verdict in ("better", "worse", UNCLEAR)
        ]
        return figures + [
            KeyFigure(self.log.row_noun.capitalize(), f"{side.rows.sum():,}", f"behind {side.name}")
            for side in (card.asked.target, card.asked.baseline)
        ]

    def summary(self) -> Summary:
        blocks: list[str | Table] = []
        changes: dict[str, Estimate] = {}
        for card in self.leading:
            caption = self.caption
            if len(card.metrics) > SHOWN:
                caption += f" These are the {SHOWN} clearest; the report and --json have the rest."
            blocks.append(card.table(card.shown(), caption=caption))
            whose = f" under {card.asked.target.name}" * (len(self.cards) > 1)
            changes |= {name + whose: each.change.estimate for name, each in card.metrics.items()}
        if len(self.cards) > LEADING:
            blocks.append(f"These {LEADING} of {len(self.cards)} gain most. --json has them all.")
        summary = wording.summarise(
            " ".join(card.answer() for card in self.leading),
            changes,
            blocks,
            key_figures=self._key_figures(),
            basis=basis.adjusted(self.log, *self.assumed),
        )
        return replace(summary, notes=_grouped_notes(changes))

    def to_dict(self) -> dict[str, Any]:
        return {
            "scorecards": [card.to_dict() for card in self.cards],
            "rows": len(self.log.outcome),
            "randomized": self.log.randomized,
            "anytime": self.log.anytime,
        }


def without_sparse_outcomes(
    log: LogColumns, arguments: Mapping[str, Any], *, by_arm: bool
) -> tuple[LogColumns, dict[str, Any]]:
    """The log and the `arguments` of `scorecard`, less the outcomes that too few rows have for a
    fit: in the whole log or, `by_arm`, in any arm that is not rare itself."""
    assert log.metrics is not None
    recorded = log.metrics.notna()[log.informative]
    sizes = recorded.sum()
    is_kept = sizes >= FEWEST_ROWS
    if by_arm:
        arms = recorded.groupby(log.action[log.informative], observed=True)
        in_common_arms = arms.sum()[arms.size() >= FEWEST_ROWS]
        is_kept &= (in_common_arms >= MIN_ACTION_ROWS).all()
    if is_kept.all() or not is_kept.any():
        return log, dict(arguments)

    _warn_of_rare_outcomes(list(sizes.index[~is_kept]))
    metrics = log.metrics.loc[:, is_kept]
    ratios = {
        name: parts for name, parts in arguments["ratios"].items() if is_kept[list(parts)].all()
    }
    lower = arguments["minimize"]
    lower = lower and [name for name in lower if name in metrics or name in ratios]
    log = replace(log, metrics=metrics, outcome=metrics.iloc[:, 0])
    return log, {"ratios": ratios, "minimize": lower}


def _warn_of_rare_outcomes(names: Sequence[str]) -> None:
    what = f"{wording.listed(list(map(repr, names)))}, where so few rows of a side have it"
    warnings.warn(left_out(what), stacklevel=4)


def _some_of(names: Sequence[str]) -> str:
    """A few outcomes by name, and more by their number."""
    if len(names) > NAMED:
        return f"{len(names)} outcomes"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _grouped_notes(changes: Mapping[str, Estimate]) -> list[str]:
    """One line for all the notes that differ only in a number. It has the largest number."""
    groups: dict[str, dict[str, str]] = {}
    for name, change in changes.items():
        for note in change.diagnostics.notes:
            groups.setdefault(_NUMBER.sub("", note), {})[name] = note
    lines = []
    for notes in groups.values():
        numbers = {name: list(map(float, _NUMBER.findall(note))) for name, note in notes.items()}
        first, *others = sorted(notes, key=numbers.__getitem__, reverse=True)
        if len(notes) == len(changes) and len(set(notes.values())) == 1:
            lines.append(notes[first])
        else:
            alike = f" Likewise {wording.listed(others)}." if others else ""
            lines.append(Message(f"{first}: ", notes[first], alike))
    return lines


def _cards(
    asked: Sequence[Asked], log: LogColumns, *, ratios: Mapping[str, tuple[str, str]]
) -> list[ComparisonCard]:
    """The scorecards as one family, without any outcome that too few rows of a side have."""
    assert log.metrics is not None
    recorded = log.metrics.notna()
    for name, parts in ratios.items():
        recorded[name] = recorded[list(parts)].all(axis=1)
    changes, rare = {}, {}
    for number, each in enumerate(asked):
        sizes = pd.concat(
            [recorded[side.rows].sum() for side in (each.target, each.baseline)], axis=1
        )
        for name, change in each.scorecard.items():
            own = sizes.loc[name]
            if own.between(1, FEWEST_ROWS - 1).any():
                rare[name] = own[own > 0].min()
            else:
                changes[number, name] = log.judged(change)
    if not changes:
        name, size = rare.popitem()
        raise too_few_rows(f"The outcome {name!r}", size)
    if rare:
        _warn_of_rare_outcomes(list(rare))

    family, cards = compared(changes), []
    for number, each in enumerate(asked):
        metrics = {
            str(name): OutcomeChange(
                change=family[number, name],
                target=log.judged(each.scorecard.target[name]),
                baseline=log.judged(each.scorecard.baseline[name]),
                population=None if name in ratios else each.population,
            )
            for name in each.scorecard
            if (number, name) in family
        }
        cards += [ComparisonCard(each, metrics)] if metrics else []
    return cards
