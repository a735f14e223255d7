"""The answer of `cme effect` with an instrument or proxies, beside the simpler estimates."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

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
from cme.designs.two_stage.strength import MIN_STRENGTH
from cme.results.display import Json, plain, rounded
from cme.results.instruments import Agreement, ComplierEffect, Compliers
from evaluation.linear import LinearTwoStage
from evaluation.report import wording
from evaluation.report.blocks import Block, Bullets, Section, Summary, Table
from evaluation.report.logs import LogColumns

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
            rows[-1].append("" if estimate.diagnostics.reliable else wording.NOT_RELIABLE)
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


def _subgroups(
    model: InstrumentalEffect | ProximalEffect, by: Sequence[pd.Series]
) -> Iterator[tuple[str, Estimates]]:
    has_many = model.treatments_ is not None and len(model.treatments_) > 2
    for labels in by:
        for level in model.effects_ if has_many else [None]:
            yield f"{labels.name}{f', for {level}' * has_many}", model.subgroups(labels, level)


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
        compliers: Like the next two, an attribute of `InstrumentalEffect`, where it applies.
    """

    log: LogColumns
    model: InstrumentalEffect | ProximalEffect
    methods: dict[str, Estimates]
    curve: DoseResponse | None
    shift: Estimate | None
    subgroups: dict[str, Estimates]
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
        return cls(
            log=log,
            model=model,
            methods={name: log.each_judged(effects) for name, effects in methods.items()},
            curve=log.curve_judged(model.dose_response(doses)) if doses else None,
            shift=None if shift is None else log.judged(model.shift(shift)),
            subgroups={title: log.each_judged(each) for title, each in _subgroups(model, by)},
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

    def _subject(self, level: object) -> str:
        """What an effect is the effect of, in words."""
        name = self.log.action_name
        if self.model.treatments_ is None:
            return f"one more unit of {name} (the average slope)"
        return f"{name} = {level}, against {self.model.control_}"

    def answer(self) -> str:
        sentences = []
        for level, effect in self.effects.items():
            subject = self._subject(level)
            if not effect.diagnostics.reliable:
                sentences.append(f"This log cannot give the effect of {subject}.")
                continue
            opening = METHODS[self.method]
            if isinstance(effect, ComplierEffect):
                opening = "Among those whom the instrument moves"
            if "," in subject:
                subject += ","
            sentences.append(
                f"{opening}, the effect on the mean {self.log.outcome_name} "
                f"of {subject} is {wording.with_interval(effect)}."
            )
        return " ".join(sentences)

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
            caption = "The mean outcome if everyone got each dose."
            values = f"Mean {self.log.outcome_name}"
            blocks.append(_table(doses, names=treatment, values=values, caption=caption))
            shown |= {f"dose {dose}": estimate for dose, estimate in doses.items()}
        if self.shift:
            shift = {self.shift.name: self.shift}
            caption = "The effect of adding that to everyone's own dose."
            blocks.append(_table(shift, names=treatment, values="Effect", caption=caption))
            shown |= shift
        for title, effects in self.subgroups.items():
            named = {str(label): effect for label, effect in effects.items()}
            caption = "The effect within each subgroup, fitted by itself."
            blocks.append(_table(named, names=title, values="Effect", caption=caption))
            shown |= {f"{title} = {label}": effect for label, effect in named.items()}
        blocks.append(self._evidence())
        summary = wording.summarise(self.answer(), shown, blocks)
        doubted = [name for name, e in shown.items() if not e.diagnostics.reliable]
        trust = {
            "all": "Reliable as to strength and overlap.",
            "some": f"Reliable as to strength and overlap, except {wording.listed(doubted)}.",
            "none": wording.DO_NOT_ACT,
        }
        assumptions = dict.fromkeys(e.diagnostics.assumption for e in shown.values())
        looks = [wording.ANYTIME] if summary.is_anytime and summary.reliable != "none" else []
        return replace(summary, trust=" ".join([trust[summary.reliable], *assumptions, *looks]))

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

        figures = []
        for level in self.effects:
            shown = self._side_by_side(level)
            bounded = {name: effect for name, effect in shown.items() if _is_bounded(effect)}
            label = f"effect on mean {self.log.outcome_name}"
            plot = partial(plots.plot_estimates, bounded, reference=0, label=label)
            caption = f"The effect of {self._subject(level)}, with 95% intervals."
            if len(bounded) < len(shown):
                caption += " An unbounded interval is left out."
            figures.append(draw(plot, caption, rows=len(bounded)))
        curve = []
        if self.curve:
            caption = "With a 95% band that holds at all the doses at once."
            curve.append(sections.dose_response(self.log, self.curve, caption))
        estimates = [*self.effects.values(), *self._doses().values()]
        assumptions = [
            *dict.fromkeys(estimate.diagnostics.assumption for estimate in estimates),
            "No context column was caused by the treatment or by an instrument.",
            sections.independence(self.log),
        ]
        return [
            Section("Side by side", figures),
            Section("Dose response", curve),
            Section("Who the compliers are", self._profile()),
            Section("Assumptions", [Bullets(assumptions)]),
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
            "effects": _by_level(self.effects),
            "control": plain(self.model.control_),
            "rows": len(self.log.outcome),
            "anytime": self.log.anytime,
            "strength": plain(self.model.strength_),
            "subgroups": {title: each.to_dict() for title, each in self.subgroups.items()},
            "comparison": {name: _by_level(effects) for name, effects in self.methods.items()},
            **{name: result.to_dict() if result else None for name, result in optional.items()},
        }


def _by_level(effects: Estimates) -> list[Json]:
    return [effect.to_dict() | {"treatment": plain(level)} for level, effect in effects.items()]
