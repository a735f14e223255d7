"""The answer of `cme effect` with an instrument or proxies, beside the simpler estimates."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from cme import (
    DoseResponse,
    Estimate,
    Estimates,
    Finding,
    InstrumentalEffect,
    ProximalEffect,
    TreatmentEffect,
)
from cme.data.table import TableLike
from cme.designs.two_stage.answers import FEWEST_SUBGROUP_ROWS
from cme.designs.two_stage.strength import MIN_STRENGTH
from cme.results.display import Json, plain, rounded
from cme.results.instruments import Agreement, ComplierEffect, Compliers
from evaluation.linear import LinearTwoStage
from evaluation.report import basis, headline, wording
from evaluation.report.basis import Premises
from evaluation.report.blocks import Block, KeyFigure, Section, Summary, Table
from evaluation.report.disclosure import FEWEST_ROWS
from evaluation.report.headline import Arm
from evaluation.report.logs import LogColumns
from evaluation.report.subgroups import SubgroupEffects
from evaluation.report.verdicts import Comparison, compared

METHODS = {
    "plain": "Plain",
    "least_squares": "Adjusted, linear",
    "adjusted": "Adjusted",
    "linear_two_stage": "Two-stage, linear",
    "instrument": "By the instrument",
    "proxies": "By the proxies",
}
PROFILED = 12  # rows of the compliers' table, clearest differences first. JSON has them all


def _table(estimates: Mapping[str, Estimate], *, names: str, values: str, caption: str) -> Table:
    """A row for each estimate. `names` and `values` head the first two columns."""
    header = [names, values, "95% interval"]
    doubtful = wording.doubtful(estimates.values())
    rows = []
    for name, estimate in estimates.items():
        interval = wording.ends(estimate) if _is_bounded(estimate) else "unbounded"
        rows.append([name, wording.number(estimate), interval])
        if doubtful:
            rows[-1].append("" if estimate.diagnostics.reliable else wording.UNRELIABLE)
    return Table([*header, "Check"] if doubtful else header, rows, caption, doubtful)


def _is_bounded(estimate: Estimate) -> bool:
    return bool(np.isfinite(estimate.interval()).all())


def _simpler_methods(
    model: InstrumentalEffect | ProximalEffect,
    *,
    log: LogColumns,
    identifying: Mapping[str, pd.DataFrame],
    covariates: TableLike,
    parameters: Mapping[str, Any],
) -> dict[str, Estimates]:
    """The effects by each of the first four `METHODS` that applies. They read the rows that
    have an outcome."""
    outcome, weight = log.outcome, log.weight
    if outcome.isna().any():
        outcome, weight = outcome.fillna(0), outcome.notna() * (1.0 if weight is None else weight)

    def effects(
        estimator: LinearTwoStage | TreatmentEffect, X: TableLike, **more: Any
    ) -> Estimates:
        estimator.fit(
            X,
            outcome,
            treatment=log.action,
            groups=log.groups,
            sample_weight=weight,
            **more,
        )
        return estimator.effects_

    linear = LinearTwoStage(control=model.control_)
    with warnings.catch_warnings(action="ignore"):  # the model's own fit has given them
        methods = {"plain": effects(linear, None)}
        if covariates is not None:
            methods["least_squares"] = effects(linear, covariates)
        if covariates is not None and model.treatments_ is not None:
            methods["adjusted"] = effects(TreatmentEffect(**parameters), covariates)
        two_stage = effects(linear, log.context, **identifying)
    if model.strength_ < MIN_STRENGTH:  # a line through a weak first stage fares no better
        weak = Finding("weak_instrument", "The first stage is weak.")
        for level, effect in two_stage.items():
            checks = effect.diagnostics.with_findings([weak])
            two_stage[level] = replace(effect, diagnostics=checks)
    return methods | {"linear_two_stage": two_stage}


def _fit_for_subgroups(by: pd.Series, arms: Sequence[pd.Series], log: LogColumns) -> list[Any]:
    """The labels that have enough rows for a fit, and enough at each level of each of the `arms`
    for it to be shared."""
    labels = by[log.informative]
    is_kept = labels.value_counts() >= FEWEST_SUBGROUP_ROWS
    for column in arms:
        fewest = pd.crosstab(labels, column[log.informative]).min(axis=1)
        is_kept &= fewest.reindex(is_kept.index) >= FEWEST_ROWS
    if is_kept.sum() < by.nunique():
        rule = f"under {FEWEST_SUBGROUP_ROWS} rows, or under {FEWEST_ROWS} in an arm"
        warnings.warn(f"Left out: the subgroups by {by.name!r} that have {rule}.", stacklevel=4)
    return list(is_kept.index[is_kept])


def _subgroups(
    model: InstrumentalEffect | ProximalEffect,
    by: Sequence[pd.Series],
    *,
    log: LogColumns,
    identifying: Mapping[str, pd.DataFrame],
) -> dict[str, SubgroupEffects]:
    """By the column's name and, if there are several levels, the level."""
    has_many = model.treatments_ is not None and len(model.treatments_) > 2
    levels = list(model.effects_) if has_many else [None]
    arms = [] if model.treatments_ is None else [log.action]
    arms += [each for _, each in identifying.get("instrument", {}).items() if each.nunique() == 2]
    found = {}
    for labels in by:
        kept = _fit_for_subgroups(labels, arms, log)
        for level in levels:
            effects = log.each_judged(model.subgroups(labels, level, only=kept))
            found[f"{labels.name}{f', for {level}' * has_many}"] = SubgroupEffects.of(
                effects,
                column=str(labels.name),
                subject=log.named(level) if has_many else log.action_name,
                n_tests=len(by) * len(levels),
            )
    return found


def _compliers_baseline(
    model: InstrumentalEffect, log: LogColumns, identifying: Mapping[str, pd.DataFrame]
) -> float:
    """The compliers' mean outcome without the treatment (Imbens and Rubin, 1997).

    It is the treatment's effect, on them, on −y · 1[untreated].
    """
    with warnings.catch_warnings(action="ignore"):  # the model's own fit has given them
        refitted = clone(model).fit(
            log.context,
            -log.outcome * (log.action == model.control_),
            treatment=log.action,
            groups=log.groups,
            sample_weight=log.weight,
            **identifying,
        )
    return float(refitted.effect_.value)


def _agreement(model: InstrumentalEffect | ProximalEffect, log: LogColumns) -> Agreement | None:
    """Its p-value holds for one look. If the test fails, the estimates' warnings still say so."""
    return None if log.anytime else getattr(model, "agreement_", None)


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
        compliers: Like the next two, an attribute of `InstrumentalEffect`, where it applies.
    """

    log: LogColumns
    model: InstrumentalEffect | ProximalEffect
    methods: dict[str, Estimates]
    curve: DoseResponse | None
    shift: Estimate | None
    subgroups: dict[str, SubgroupEffects]
    baseline: float | None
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
        covariates: TableLike,
        parameters: Mapping[str, Any],
        doses: Sequence[float],
        shift: float | None,
        by: Sequence[pd.Series] = (),
    ) -> HiddenCauseFindings:
        """Ask a fitted model, and fit the simpler methods.

        Args:
            identifying: The instrument or the proxies, by the argument of `fit` that took them.
            covariates: All that one could adjust for: the context, and any proxies.
            parameters: For the `TreatmentEffect` that adjusts for the covariates.
            doses: Where to give the curve. With none, there is no curve.
            shift: An amount to add to everyone's dose, or None.
            by: Columns of labels, within which the effect is given too.
        """
        methods = _simpler_methods(
            model, log=log, identifying=identifying, covariates=covariates, parameters=parameters
        )
        own = Estimates({"slope": model.effect_}) if model.treatments_ is None else model.effects_
        methods["instrument" if isinstance(model, InstrumentalEffect) else "proxies"] = own
        compliers = getattr(model, "compliers_", None)
        intention_to_treat = getattr(model, "intention_to_treat_", None)
        baseline = None
        if compliers and isinstance(model, InstrumentalEffect) and model.effect_.reliable:
            baseline = _compliers_baseline(model, log, identifying)
        return cls(
            log=log,
            model=model,
            methods={name: log.each_judged(effects) for name, effects in methods.items()},
            curve=log.curve_judged(model.dose_response(doses)) if doses else None,
            shift=None if shift is None else log.judged(model.shift(shift)),
            subgroups=_subgroups(model, by, log=log, identifying=identifying),
            baseline=baseline,
            compliers=compliers and replace(compliers, share=log.judged(compliers.share)),
            agreement=_agreement(model, log),
            intention_to_treat=intention_to_treat and log.judged(intention_to_treat),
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

    def _subject(self, level: object) -> str:
        """What an effect is the effect of, in words."""
        if self.model.treatments_ is None:
            return f"one more unit of {self.log.action_name}"
        return f"{self.log.named(level)} against {self.log.named(self.model.control_)}"

    def _finding(self, level: object) -> str:
        """One effect in a sentence or two."""
        log, comparison = self.log, self.comparisons[level]
        effect = comparison.estimate
        if not effect.reliable:
            return f"This log cannot give the effect of {self._subject(level)}."
        opening = METHODS[self.method]
        if isinstance(effect, ComplierEffect):
            opening = "Among those whom the instrument moves"
        size = wording.with_interval(effect, comparison.interval)
        change = f"changes the mean {log.outcome_name} by {size}"
        if self.model.treatments_ is None:
            return f"{opening}, {self._subject(level)} {change}, on average."
        verdict = comparison.sentence(log.named(self.model.control_))
        return f"{opening}, {log.named(level)} {change}. {verdict}"

    def answer(self) -> str:
        sentences = [self._finding(level) for level in wording.ranked(self.effects)]
        if self.shift and self.shift.reliable:
            size = wording.with_interval(self.shift)
            sentences.append(f"A {self.shift.name} for everyone changes it by {size}.")
        return " ".join(sentences)

    def key_figures(self) -> list[KeyFigure]:
        """Of the best level or, for an amount, of --shift. A slope has no baseline and no total."""
        log, level = self.log, wording.ranked(self.effects)[0]
        change, population, total = self.comparisons[level], log.population(), None
        effect = change.estimate
        everyone = log.counted(log.informative)
        if self.model.treatments_ is not None:
            target, baseline = (
                Arm(f"under {log.named(arm)}", f"{log.counted(log.action == arm)} got it")
                for arm in (level, self.model.control_)
            )
        elif self.shift:
            effect, change = self.shift, Comparison.alone(self.shift)
            target, baseline = Arm(f"after a {effect.name}", everyone), Arm("as logged", everyone)
        else:
            slope = KeyFigure("Change", wording.number(effect), f"for {self._subject(level)}")
            rows = KeyFigure(log.row_noun.capitalize(), f"{log.informative.sum():,}")
            return [slope, rows] if effect.reliable else []

        measure = f"mean {log.outcome_name}"
        if isinstance(effect, ComplierEffect) and self.intention_to_treat and self.compliers:
            # A plain estimate, since an effect on compliers knows no baseline of theirs.
            own = Estimate(effect.value, effect.stderr, effect.diagnostics, baseline=self.baseline)
            change = replace(change, estimate=log.judged(own))
            measure = f"compliers' {measure}"
            urged = self.intention_to_treat
            urged = urged if urged.value * effect.value >= 0 else -urged
            total = Comparison.alone(urged)
            population = population._replace(name=f"the compliers among {population.name}")
        return headline.key_figures(
            change,
            measure=measure,
            baseline=baseline,
            target=target,
            population=population,
            total=total,
        )

    def _basis(self, shown: Mapping[str, Estimate]) -> Premises:
        checks = [basis.STRENGTH, basis.OVERLAP, basis.SIZE, basis.OUTLIERS]
        checks += [basis.AGREEMENT] if getattr(self.model, "agreement_", None) else []
        checks += basis.dates(self.log, "action" if self.method == "proxies" else "instrument")
        assumed = [*dict.fromkeys(each.diagnostics.assumption for each in shown.values())]
        if self.log.context is not None:
            causes = "treatment" if self.method == "proxies" else "treatment or by an instrument"
            assumed.append(f"No context column was caused by the {causes}.")
        return Premises(checks, [*assumed, *basis.of_rows(self.log)])

    def _side_by_side(self, level: object) -> dict[str, Estimate]:
        return {METHODS[method]: effects[level] for method, effects in self.methods.items()}

    def _comparison(self, level: object) -> Table:
        known = "the context and the proxies" if self.method == "proxies" else "the context"
        caption = f"The effect of {self._subject(level)}. Plain adjusts for nothing. "
        if "least_squares" in self.methods:
            caption += f"Adjusted allows for {known}, as if nothing were hidden. "
        caption += "The last two rows remove a hidden cause."
        if isinstance(self.effects[level], ComplierEffect):
            caption += " They are for those whom the instrument moves; the rest are for everyone."
        return _table(self._side_by_side(level), names="Estimate", values="Effect", caption=caption)

    def _doses(self) -> dict[str, Estimate]:
        """The points of the curve, by dose."""
        if self.curve is None:
            return {}
        return dict(zip(map(wording.exact, self.curve.doses), self.curve.estimates, strict=True))

    def _evidence(self) -> str:
        """How strong the instrument or the proxies are, and what else the log shows of them."""
        subject = "The proxies'" if self.method == "proxies" else "The instrument's"
        lines = [
            f"{subject} strength is F = {self.model.strength_:,.1f}; {MIN_STRENGTH} is needed."
        ]
        lines += self.agreement.lines() if self.agreement else []
        lines += self.compliers.lines()[:1] if self.compliers else []
        if self.intention_to_treat:
            own = self.intention_to_treat
            lines.append(
                f"The instrument's own effect ({own.name}) is {wording.with_interval(own)}."
            )
        return " ".join(lines)

    def summary(self) -> Summary:
        treatment = self.log.action_name
        shown = {self._subject(level): effect for level, effect in self.effects.items()}
        blocks: list[str | Table] = [self._comparison(level) for level in self.effects]
        if doses := self._doses():
            caption = "The mean outcome if everyone got each dose. Each interval is for its own."
            values = f"Mean {self.log.outcome_name}"
            blocks.append(_table(doses, names=treatment, values=values, caption=caption))
            shown |= {f"dose {dose}": estimate for dose, estimate in doses.items()}
        if self.shift:
            shift = {self.shift.name: self.shift}
            caption = "The effect of adding that to everyone's own dose."
            blocks.append(_table(shift, names=treatment, values="Effect", caption=caption))
            shown |= shift
        blocks.append(self._evidence())
        for column in self.subgroups.values():
            blocks += column.blocks()
            shown |= column.named_estimates(f"{column.subject} in " * (len(self.effects) > 1))
        return wording.summarise(
            self.answer(), shown, blocks, key_figures=self.key_figures(), basis=self._basis(shown)
        )

    def _profile(self) -> list[Block]:
        """The context columns in which the compliers differ most clearly from the others."""
        if not (self.compliers and len(self.compliers.profile)):
            return []
        if not self.compliers.share.diagnostics.reliable:
            return ["They are not described, because the estimate is not reliable."]
        profile = self.log.redactor.table(self.compliers.profile)
        if profile.empty:
            return []
        clearest = (profile.difference / profile.stderr).abs().nlargest(PROFILED).index
        rows = [
            [str(row.Index), *(rounded(value, row.stderr) for value in row[1:])]
            for row in profile.loc[clearest].itertuples()
        ]
        header = ["Column", "Compliers", "Others", "Difference", "Standard error"]
        caption = "Means among compliers and everyone else. The effect on the others may differ."
        return [Table(header, rows, caption)]

    def sections(self) -> list[Section]:
        """The body of the report."""
        from evaluation import plots
        from evaluation.report import sections
        from evaluation.report.page import draw

        figures, label = [], f"effect on mean {self.log.outcome_name}"
        for level in self.effects:
            shown = self._side_by_side(level)
            bounded = {name: effect for name, effect in shown.items() if _is_bounded(effect)}
            plot = partial(plots.plot_estimates, bounded, reference=0, label=label)
            caption = "The bars are 95% intervals."
            if len(bounded) < len(shown):
                caption += " An unbounded interval is left out."
            title = f"The effect of {self._subject(level)}, by method"
            figures.append(draw(plot, caption, rows=len(bounded), title=title))
        curve = []
        if self.curve:
            caption = "With a 95% band that holds at all the doses at once."
            curve.append(sections.dose_response(self.log, self.curve, caption))
        subgroups = [block for column in self.subgroups.values() for block in column.figure(label)]
        return [
            Section("Side by side", figures),
            Section("Subgroups", subgroups),
            Section("Dose response", curve),
            Section("Who the compliers are", self._profile()),
        ]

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
            "effects": [
                each.to_dict() | {"treatment": plain(level)}
                for level, each in self.comparisons.items()
            ],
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
