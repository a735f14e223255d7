"""The answer of `cme effect` with an instrument or proxies, beside the simpler estimates."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd
from sklearn.base import clone

from cme import DoseResponse, Estimate, Estimates, InstrumentalEffect, ProximalEffect, Scores
from cme.results.display import Json, plain
from cme.results.instruments import Agreement, ComplierEffect, Compliers
from evaluation.report.answers.instrument_figures import instrument_figures, total_on_compliers
from evaluation.report.answers.instrument_tables import evidence, instrument_tables
from evaluation.report.blocks import Section, Summary, Table
from evaluation.report.logs import LogColumns
from evaluation.report.parts.subgroups import SubgroupEffects, two_stage_subgroups
from evaluation.report.text import basis, headline, trust, wording
from evaluation.report.text.basis import Premises
from evaluation.report.text.verdicts import Comparison, compared

METHODS = {
    "plain": "Plain",
    "least_squares": "Adjusted, linear",
    "adjusted": "Adjusted",
    "linear_two_stage": "Two-stage, linear",
    "instrument": "By the instrument",
    "proxies": "By the proxies",
}


def _assumed(estimates: Mapping[str, Estimate]) -> list[str]:
    """A sentence for each clause of "No data can check that a, that b, or that c", once each."""
    clauses: list[str] = []
    for estimate in estimates.values():
        text = estimate.diagnostics.assumption.removeprefix("No data can check that ")
        clauses += re.split(", (?:or )?that ", text.removesuffix("."))
    return [f"{clause[0].upper()}{clause[1:]}." for clause in dict.fromkeys(clauses)]


def _untreated_compliers(
    model: InstrumentalEffect, log: LogColumns, identifying: Mapping[str, pd.DataFrame]
) -> InstrumentalEffect:
    """A fit whose effect is the compliers' mean outcome without the treatment.

    That is the treatment's effect, on them, on −y · 1[untreated] (Imbens and Rubin, 1997).
    """
    with warnings.catch_warnings(action="ignore"):  # the model's own fit has given them
        refitted: InstrumentalEffect = clone(model).fit(
            log.context,
            -log.outcome * (log.action == model.control_),
            treatment=log.action,
            groups=log.groups,
            sample_weight=log.weight,
            **identifying,
        )
    return refitted


@dataclass(frozen=True, kw_only=True)
class HiddenCauseFindings:
    """The effect by an instrument or by proxies, beside the simpler estimates.

    Attributes:
        methods: By key of `METHODS`, the effect of each level or, for an amount, the "slope". The
            model's own come last.
        curve: For an amount, the mean outcome at some doses.
        shift: The effect of adding --shift to everyone's dose.
        subgroups: By the title of a column of --by, the effects within its labels.
        baseline: For an effect on compliers, their mean outcome without the treatment.
        baseline_total: That mean times their share, as scores.
        compliers: Who they are, for an instrument and a treatment of two levels each.
        agreement: The test of several instruments. It holds for one look, so an anytime answer has
            none, though a failure is still among the warnings.
        intention_to_treat: The effect of an instrument of two levels on the outcome.
    """

    log: LogColumns
    model: InstrumentalEffect | ProximalEffect
    methods: dict[str, Estimates]
    curve: DoseResponse | None
    shift: Estimate | None
    subgroups: dict[str, SubgroupEffects]
    baseline: float | None
    baseline_total: Scores | None
    compliers: Compliers | None
    agreement: Agreement | None
    intention_to_treat: Estimate | None

    @classmethod
    def of(
        cls,
        model: InstrumentalEffect | ProximalEffect,
        *,
        log: LogColumns,
        identifying: Mapping[str, pd.DataFrame],
        simpler: Mapping[str, Estimates],
        doses: Sequence[float],
        shift: float | None,
        by: Sequence[pd.Series] = (),
    ) -> HiddenCauseFindings:
        """Ask a fitted model.

        Args:
            identifying: The instrument or the proxies, by the argument of `fit` that took them.
            simpler: The effects by the `simpler_methods`.
            doses: Where to give the curve. With none, there is no curve.
            shift: An amount to add to everyone's dose, or None.
            by: Columns of labels, within which the effect is given too.
        """
        methods = dict(simpler)
        own = Estimates({"slope": model.effect_}) if model.treatments_ is None else model.effects_
        methods["instrument" if isinstance(model, InstrumentalEffect) else "proxies"] = own
        compliers = getattr(model, "compliers_", None)
        intention_to_treat = getattr(model, "intention_to_treat_", None)
        baseline = baseline_total = None
        if compliers and isinstance(model, InstrumentalEffect) and model.effect_.reliable:
            untreated = _untreated_compliers(model, log, identifying)
            baseline = float(untreated.effect_.value)
            assert untreated.intention_to_treat_ and model.effect_.by_row
            baseline_total = Scores(
                untreated.intention_to_treat_.scores, model.effect_.by_row.units
            )
        return cls(
            log=log,
            model=model,
            methods={name: log.each_as_shown(effects) for name, effects in methods.items()},
            curve=log.curve_as_shown(model.dose_response(doses)) if doses else None,
            shift=None if shift is None else log.as_shown(model.shift(shift)),
            subgroups=two_stage_subgroups(
                model, by=by, log=log, instrument=identifying.get("instrument")
            ),
            baseline=baseline,
            baseline_total=baseline_total,
            compliers=compliers and replace(compliers, share=log.as_shown(compliers.share)),
            agreement=None if log.anytime else getattr(model, "agreement_", None),
            intention_to_treat=intention_to_treat and log.as_shown(intention_to_treat),
        )

    @property
    def method(self) -> str:
        """The model's own key in `methods`."""
        return list(self.methods)[-1]

    @property
    def effects(self) -> Estimates:
        return self.methods[self.method]

    @cached_property
    def comparisons(self) -> dict[Any, Comparison]:
        """The effects as one family. A single one keeps its own interval, which may be lopsided."""
        if len(self.effects) > 1:
            return compared(self.effects)
        return {level: Comparison.alone(effect) for level, effect in self.effects.items()}

    def subject(self, level: object) -> str:
        """What an effect is the effect of, in words."""
        if self.model.treatments_ is None:
            return f"one more unit of {self.log.action_name}"
        return f"{self.log.named(level)} against {self.log.named(self.model.control_)}"

    def _finding(self, level: object) -> str:
        """One effect in a sentence or two."""
        log, comparison = self.log, self.comparisons[level]
        effect = comparison.estimate
        if not effect.reliable:
            return f"This log cannot give the effect of {self.subject(level)}."
        opening = METHODS[self.method]
        if isinstance(effect, ComplierEffect):
            opening = "Among those whom the instrument moves"
        size = wording.with_interval(effect, comparison.interval, unit=log.scale.change)
        change = f"changes the {log.measure} by {size}"
        if self.model.treatments_ is None:
            return f"{opening}, {self.subject(level)} {change}, on average."
        verdict = comparison.sentence(log.named(self.model.control_))
        return f"{opening}, {log.named(level)} {change}. {verdict}"

    def answer(self) -> str:
        sentences = [self._finding(level) for level in wording.ranked(self.effects)]
        if self.shift and self.shift.reliable:
            size = wording.with_interval(self.shift, unit=self.log.scale.change)
            sentences.append(f"A {self.shift.name} for everyone changes it by {size}.")
        return " ".join(sentences)

    def _basis(self, shown: Mapping[str, Estimate]) -> Premises:
        checks = [basis.STRENGTH, basis.OVERLAP, basis.SIZE, basis.OUTLIERS]
        checks += [basis.AGREEMENT] if getattr(self.model, "agreement_", None) else []
        checks += basis.dates(self.log, "action" if self.method == "proxies" else "instrument")
        assumed = _assumed(shown)
        if self.log.context is not None:
            causes = "treatment" if self.method == "proxies" else "treatment or by an instrument"
            assumed.append(f"No context column was caused by the {causes}.")
        return Premises(checks, [*assumed, *basis.of_rows(self.log)])

    def side_by_side(self, level: object) -> dict[str, Estimate]:
        """The answer, and then the other methods' estimates, down to the plainest."""
        return {METHODS[name]: effects[level] for name, effects in reversed(self.methods.items())}

    @property
    def by_dose(self) -> dict[str, Estimate]:
        """The points of the curve, by dose."""
        if self.curve is None:
            return {}
        return dict(zip(map(wording.exact, self.curve.doses), self.curve.estimates, strict=True))

    def summary(self) -> Summary:
        shown = {self.subject(level): effect for level, effect in self.effects.items()}
        shown |= {f"dose {dose}": estimate for dose, estimate in self.by_dose.items()}
        if self.shift:
            shown[self.shift.name] = self.shift
        details: list[str | Table] = []
        for column in self.subgroups.values():
            details += column.blocks()
            prefix = f"{column.subject} in " if len(self.effects) > 1 else ""
            shown |= column.named_estimates(prefix)
        return trust.summarise(
            self.answer(),
            shown,
            [*instrument_tables(self), evidence(self)],
            details=details,
            key_figures=instrument_figures(self),
            json_answer=replace(self, log=self.log.in_own_units()).answer(),
            basis=self._basis(shown),
        )

    def sections(self) -> list[Section]:
        from evaluation.report.sections.instruments import instrument_sections

        return instrument_sections(self)

    def _effect_data(self, level: Any) -> Json:
        comparison = self.comparisons[level]
        data = comparison.to_dict() | {"treatment": plain(level)}
        if self.model.treatments_ is None:  # a slope has no baseline and no total
            return data
        total = total_on_compliers(self)
        if total:
            data["relative"] = plain(total.estimate.relative)
        return data | headline.change_data(comparison, self.log.population(), total=total)

    def to_dict(self) -> Json:
        optional = {
            "dose_response": self.curve,
            "shift": self.shift,
            "compliers": self.compliers,
            "agreement": self.agreement,
            "intention_to_treat": self.intention_to_treat,
        }
        return {
            "method": self.method,
            "effects": [self._effect_data(level) for level in self.comparisons],
            "control": plain(self.model.control_),
            "rows": len(self.log.outcome),
            "anytime": self.log.anytime,
            "strength": plain(self.model.strength_),
            "subgroups": {
                title: {str(name): group.to_dict() for name, group in column.groups.items()}
                for title, column in self.subgroups.items()
            },
            "subgroup_tests": [
                column.test_data() | {"by": title} for title, column in self.subgroups.items()
            ],
            "compliers_baseline": self.baseline,
            "comparison": {name: _by_level(effects) for name, effects in self.methods.items()},
            **{name: result.to_dict() if result else None for name, result in optional.items()},
        }


def _by_level(effects: Estimates) -> list[Json]:
    return [effect.to_dict() | {"treatment": plain(level)} for level, effect in effects.items()]
