"""Several outcomes side by side: the answer to `--outcome a,b`, for levels or for policies."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd

from cme import Estimate, PolicyEvaluator, TreatmentEffect
from cme.checks.size import MIN_ACTION_ROWS
from evaluation.report.answers.cards import SHOWN, CardSubject, ComparisonCard, OutcomeChange, Side
from evaluation.report.answers.levels import averaged_over, common_levels_of
from evaluation.report.answers.policies import NOT_TRAINED_ON_LOG, NamedPolicy
from evaluation.report.blocks import KeyFigure, Section, Summary, Table
from evaluation.report.logs import LogColumns, is_yes_or_no
from evaluation.report.parts.shares import followers
from evaluation.report.privacy.disclosure import FEWEST_ROWS, is_few, left_out, too_few_rows
from evaluation.report.text import basis, trust, wording
from evaluation.report.text.units import AMOUNT, RATE
from evaluation.report.text.verdicts import UNCLEAR, compared
from evaluation.report.text.wording import LEADING

_NUMBER = re.compile(r"\d+(?:\.\d+)?")


class ScorecardRequest(NamedTuple):
    """The arguments of the estimators' `scorecard`.

    Attributes:
        ratios: By name, the outcomes that are the numerator and the denominator.
        minimize: The outcomes and ratios for which lower is better. None leaves that to the fit.
    """

    ratios: dict[str, tuple[str, str]]
    minimize: list[str] | None


@dataclass(frozen=True)
class ScorecardFindings:
    """A card for each level or policy. The intervals of all the cards hold together.

    `model` is the fitted estimator if the cards are of a treatment's levels, and else None.
    """

    log: LogColumns
    cards: list[ComparisonCard]
    model: TreatmentEffect | None

    @classmethod
    def of_levels(
        cls, model: TreatmentEffect, log: LogColumns, request: ScorecardRequest
    ) -> ScorecardFindings:
        """Each level against the control."""
        control = model.control_
        subjects = [
            CardSubject(
                key=level,
                target=Side(log.named(level), log.arm_rows(level, control)),
                baseline=Side(log.named(control), log.arm_rows(control, level)),
                population=averaged_over(log, model.estimand, level=level, control=control),
                scorecard=model.scorecard(level, ratios=request.ratios, minimize=request.minimize),
            )
            for level in common_levels_of(model, log)
        ]
        return cls(log, _cards(subjects, log, ratios=request.ratios), model=model)

    @classmethod
    def of_policies(
        cls,
        evaluator: PolicyEvaluator,
        log: LogColumns,
        request: ScorecardRequest,
        *,
        policies: Mapping[str, Any],
        baseline: NamedPolicy | None,
    ) -> ScorecardFindings:
        """Each policy against the baseline, or else the log."""
        everyone = log.informative.to_numpy()

        def side(name: str, policy: Any) -> Side:
            is_discrete = evaluator.action_type_ == "discrete"
            return Side(f"“{name}”", followers(log, policy) & everyone if is_discrete else everyone)

        reference = side(baseline.name, baseline.policy) if baseline else Side("the log", everyone)
        against = baseline.policy if baseline else None
        subjects = [
            CardSubject(
                key=name,
                target=side(name, policy),
                baseline=reference,
                population=log.population(),
                scorecard=evaluator.scorecard(
                    policy, against, ratios=request.ratios, minimize=request.minimize
                ),
            )
            for name, policy in policies.items()
            if not (baseline and name == baseline.name)
        ]
        return cls(log, _cards(subjects, log, ratios=request.ratios), model=None)

    @property
    def caption(self) -> str:
        return wording.intervals(sum(len(card.metrics) for card in self.cards), "changes")

    @property
    def leading(self) -> list[ComparisonCard]:
        """The few cards with the most gains, less losses. The unreliable come last."""

        def place(card: ComparisonCard) -> tuple[bool, int]:
            losses, gains = card.with_verdict("worse"), card.with_verdict("better")
            return card.is_unreliable, len(losses) - len(gains)

        return sorted(self.cards, key=place)[:LEADING]

    def _key_figures(self) -> list[KeyFigure]:
        """For one card: its count of each verdict, and the sizes of its two sides."""
        card, *others = self.cards
        if others or card.is_unreliable:
            return []
        figures = [
            KeyFigure(
                verdict.capitalize(),
                f"{len(card.with_verdict(verdict))}",
                f"of {len(card.metrics)} outcomes",
            )
            for verdict in ("better", "worse", UNCLEAR)
        ]
        return figures + [
            KeyFigure(self.log.row_noun.capitalize(), f"{side.rows.sum():,}", f"behind {side.name}")
            for side in (card.subject.target, card.subject.baseline)
        ]

    def summary(self) -> Summary:
        blocks: list[str | Table] = []
        changes: dict[str, Estimate] = {}
        for card in self.leading:
            caption = self.caption
            if len(card.metrics) > SHOWN:
                caption += f" These are the {SHOWN} clearest; the report and --json have the rest."
            whose = ""
            if len(self.cards) > 1:
                whose = f" under {card.subject.target.name}"
                blocks.append(card.heading(self.log.row_noun))
            blocks.append(card.table(card.shown(), caption=caption))
            changes |= {name + whose: each.change.estimate for name, each in card.metrics.items()}
        if len(self.cards) > LEADING:
            blocks.append(f"These {LEADING} of {len(self.cards)} gain most. --json has them all.")
        assumed = [] if self.model else [NOT_TRAINED_ON_LOG]
        summary = trust.summarise(
            " ".join(card.answer() for card in self.leading),
            changes,
            blocks,
            key_figures=self._key_figures(),
            basis=basis.adjusted(self.log, *assumed),
        )
        return replace(summary, notes=_grouped_notes(changes))

    def sections(self) -> list[Section]:
        from evaluation.report.sections.scorecards import scorecard_sections

        return scorecard_sections(self)

    def to_dict(self) -> dict[str, Any]:
        data = {
            "scorecards": [card.to_dict() for card in self.cards],
            "rows": len(self.log.outcome),
            "randomized": self.log.randomized,
            "anytime": self.log.anytime,
        }
        if self.model:
            return data | {"control": self.model.control_, "estimand": self.model.estimand}
        return data


def without_sparse_outcomes(
    log: LogColumns, request: ScorecardRequest, *, by_arm: bool
) -> tuple[LogColumns, ScorecardRequest]:
    """The log and the request, less the outcomes that too few rows have for a fit.

    That is judged in the whole log and, with `by_arm`, in each arm that is not rare itself.
    """
    assert log.metrics is not None
    recorded = log.metrics.notna()[log.informative]
    sizes = recorded.sum()
    is_kept = sizes >= FEWEST_ROWS
    if by_arm:
        arms = recorded.groupby(log.action[log.informative], observed=True)
        in_common_arms = arms.sum()[arms.size() >= FEWEST_ROWS]
        is_kept &= (in_common_arms >= MIN_ACTION_ROWS).all()
    if is_kept.all() or not is_kept.any():
        return log, request

    _warn_of_rare_outcomes(list(sizes.index[~is_kept]))
    metrics = log.metrics.loc[:, is_kept]
    ratios = {name: parts for name, parts in request.ratios.items() if is_kept[list(parts)].all()}
    minimize = request.minimize and [
        name for name in request.minimize if name in [*metrics, *ratios]
    ]
    log = replace(log, metrics=metrics, outcome=metrics.iloc[:, 0])
    return log, ScorecardRequest(ratios=ratios, minimize=minimize)


def _warn_of_rare_outcomes(names: Sequence[str]) -> None:
    what = f"{wording.listed(list(map(repr, names)))}, which too few rows of a side have"
    warnings.warn(left_out(what), stacklevel=4)


def _grouped_notes(changes: Mapping[str, Estimate]) -> list[str]:
    """One line for all the notes that differ only in a number. It has the largest number."""
    groups: dict[str, dict[str, str]] = {}
    for name, change in changes.items():
        for note in change.diagnostics.notes:
            groups.setdefault(_NUMBER.sub("", note), {})[name] = note
    lines = []
    for notes in groups.values():
        numbers = {name: list(map(float, _NUMBER.findall(note))) for name, note in notes.items()}
        by_size = sorted(notes, key=numbers.__getitem__, reverse=True)
        lines.append(
            trust.one_line({name: notes[name] for name in by_size}, n_estimates=len(changes))
        )
    return lines


def _cards(
    subjects: Sequence[CardSubject], log: LogColumns, *, ratios: Mapping[str, tuple[str, str]]
) -> list[ComparisonCard]:
    """The scorecards as one family, without any outcome that too few rows of a side have."""
    assert log.metrics is not None
    recorded = log.metrics.notna()
    for name, parts in ratios.items():
        recorded[name] = recorded[list(parts)].all(axis=1)
    changes = {}
    rare = {}
    for number, each in enumerate(subjects):
        sizes = pd.concat(
            [recorded[side.rows].sum() for side in (each.target, each.baseline)], axis=1
        )
        for name, change in each.scorecard.items():
            own = sizes.loc[name]
            if is_few(own).any():
                rare[name] = own[own > 0].min()
            else:
                changes[number, name] = log.as_shown(change)
    if not changes:
        name, size = rare.popitem()
        raise too_few_rows(f"The outcome {name!r}", size)
    if rare:
        _warn_of_rare_outcomes(list(rare))

    family = compared(changes)
    rates = [name for name, outcome in log.metrics.items() if is_yes_or_no(outcome)]
    cards = []
    for number, each in enumerate(subjects):
        metrics = {
            str(name): OutcomeChange(
                change=family[number, name],
                target=log.as_shown(each.scorecard.target[name]),
                baseline=log.as_shown(each.scorecard.baseline[name]),
                population=None if name in ratios else each.population,
                scale=RATE if name in rates else AMOUNT,
            )
            for name in each.scorecard
            if (number, name) in family
        }
        if metrics:
            cards.append(ComparisonCard(each, metrics))
    return cards
