"""The answer of `cme effect` with an instrument or proxies, beside the simpler estimates."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from cme import (
    DoseResponse,
    Estimate,
    Estimates,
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


def _interval(estimate: Estimate) -> str:
    ends = estimate.interval()
    if not np.isfinite(ends).all():
        return "unbounded"
    return " to ".join(rounded(end, estimate.stderr) for end in ends)


def _row(name: str, estimate: Estimate) -> list[str]:
    remark = "" if estimate.diagnostics.reliable else "NOT RELIABLE"
    return [name, wording.number(estimate), _interval(estimate), remark]


def _table(first: str, second: str, estimates: Mapping[str, Estimate], caption: str) -> Table:
    rows, doubtful = (
        [_row(*item) for item in estimates.items()],
        wording.doubtful(estimates.values()),
    )
    width = None if doubtful else -1
    header = [first, second, "95% interval", "Check"][:width]
    return Table(header, [row[:width] for row in rows], caption, doubtful)


@dataclass(frozen=True)
class HiddenCauseFindings:
    """`methods` holds each of `METHODS`' effects, by level or as a "slope". Ours come last."""

    log: LogColumns
    model: InstrumentalEffect | ProximalEffect
    methods: dict[str, Estimates]
    curve: DoseResponse | None
    shift: Estimate | None
    compliers: Compliers | None
    agreement: Agreement | None
    intention_to_treat: Estimate | None

    @classmethod
    def of(
        cls,
        model: InstrumentalEffect | ProximalEffect,
        log: LogColumns,
        identifying: Mapping[str, pd.DataFrame],
        covariates: TableLike,
        parameters: Mapping[str, Any],
        doses: Sequence[float],
        shift: float | None,
    ) -> HiddenCauseFindings:
        """`covariates` is all that one could adjust for. `parameters` are `TreatmentEffect`'s."""
        y, t = log.outcome, log.action
        rest: dict[str, Any] = {"groups": log.groups, "sample_weight": log.weight}
        linear = partial(LinearTwoStage(model.control_).fit, y=y, treatment=t, **rest)
        with warnings.catch_warnings(action="ignore"):  # the model's own fit has given them
            methods = {"plain": linear(X=None).effects_}
            if covariates is not None:
                methods["least_squares"] = linear(X=covariates).effects_
            if covariates is not None and model.treatments_ is not None:
                methods["adjusted"] = (
                    TreatmentEffect(**parameters).fit(covariates, y, t, **rest).effects_
                )
            methods["linear_two_stage"] = linear(X=log.context, **identifying).effects_
        if model.strength_ < MIN_STRENGTH:  # a line through a weak first stage fares no better
            for level, effect in (lines := methods["linear_two_stage"]).items():
                checks = effect.diagnostics.warned("The first stage is weak.", reliable=False)
                lines[level] = replace(effect, diagnostics=checks)
        ours = Estimates({"slope": model.effect_}) if model.treatments_ is None else model.effects_
        methods["instrument" if isinstance(model, InstrumentalEffect) else "proxies"] = ours
        return cls(
            log,
            model,
            methods,
            model.dose_response(doses) if doses else None,
            None if shift is None else model.shift(shift),
            *(
                getattr(model, f"{n}_", None)
                for n in ("compliers", "agreement", "intention_to_treat")
            ),
        )

    @property
    def method(self) -> str:
        return list(self.methods)[-1]

    @property
    def effects(self) -> Estimates:
        return self.methods[self.method]

    def _subject(self, level: object) -> str:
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
            whom = "Among those whom the instrument moves" * isinstance(effect, ComplierEffect)
            sentences.append(
                f"{whom or METHODS[self.method]}, the effect on the mean {self.log.outcome_name} "
                f"of {subject}{',' * (',' in subject)} is {wording.with_interval(effect)}."
            )
        return " ".join(sentences)

    def _side_by_side(self, level: object) -> dict[str, Estimate]:
        return {METHODS[method]: effects[level] for method, effects in self.methods.items()}

    def _comparison(self, level: object) -> Table:
        known = "the context" + " and the proxies" * (self.method == "proxies")
        caption = f"The effect of {self._subject(level)}. Plain adjusts for nothing. "
        if "least_squares" in self.methods:
            caption += f"Adjusted allows for {known}, as if nothing were hidden. "
        caption += "The last two rows remove a hidden cause."
        if isinstance(self.effects[level], ComplierEffect):
            caption += " They are for those whom the instrument moves; the rest are for everyone."
        return _table("Estimate", "Effect", self._side_by_side(level), caption)

    def _doses(self) -> dict[str, Estimate]:
        if self.curve is None:
            return {}
        return dict(zip(map(wording.exact, self.curve.doses), self.curve.estimates, strict=True))

    def _evidence(self) -> str:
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
        log, shown = self.log, {self._subject(level): e for level, e in self.effects.items()}
        blocks: list[str | Table] = [self._comparison(level) for level in self.effects]
        if doses := self._doses():
            caption = "The mean outcome if everyone got each dose."
            blocks.append(_table(log.action_name, f"Mean {log.outcome_name}", doses, caption))
            shown |= {f"dose {dose}": estimate for dose, estimate in doses.items()}
        if self.shift:
            shown[self.shift.name] = self.shift
            caption = "The effect of adding that to everyone's own dose."
            blocks.append(_table(log.action_name, "Effect", {self.shift.name: self.shift}, caption))
        blocks.append(self._evidence())
        summary = wording.summarise(self.answer(), shown, blocks)
        doubted = [name for name, e in shown.items() if not e.diagnostics.reliable]
        trust = {
            "all": "Reliable as to strength and overlap.",
            "some": f"Reliable as to strength and overlap, except {wording.listed(doubted)}.",
            "none": "NOT RELIABLE: do not act on these numbers. The warnings say why.",
        }
        assumptions = dict.fromkeys(e.diagnostics.assumption for e in shown.values())
        return replace(summary, trust=" ".join([trust[summary.reliable], *assumptions]))

    def _profile(self) -> list[Block]:
        if not (self.compliers and len(self.compliers.profile)):
            return []
        if not self.compliers.share.diagnostics.reliable:
            return ["They are not described, because the estimate is not reliable."]
        profile = self.compliers.profile
        clearest = (profile.difference / profile.stderr).abs().nlargest(PROFILED).index
        rows = [
            [str(row.Index), *(rounded(value, row.stderr) for value in row[1:])]
            for row in profile.loc[clearest].itertuples()
        ]
        header = ["Column", "Compliers", "Others", "Difference", "Standard error"]
        caption = "Means among compliers and everyone else. The effect on the others may differ."
        return [Table(header, rows, caption)]

    def sections(self) -> list[Section]:
        from evaluation import plots
        from evaluation.report.page import draw

        log, figures = self.log, []
        for level in self.effects:
            shown = self._side_by_side(level)
            bounded = {n: e for n, e in shown.items() if np.isfinite(e.interval()).all()}
            label = f"effect on mean {log.outcome_name}"
            plot = partial(plots.plot_estimates, bounded, reference=0, label=label)
            caption = f"The effect of {self._subject(level)}, with 95% intervals."
            caption += " An unbounded interval is left out." * (len(bounded) < len(shown))
            figures.append(draw(plot, caption, len(bounded)))
        curve = []
        if self.curve:
            label = f"mean {log.outcome_name}"
            plot = partial(plots.plot_dose_response, self.curve, dose=log.action_name, label=label)
            curve.append(draw(plot, "With a 95% band that holds at all the doses at once."))
        assumptions = [
            *dict.fromkeys(
                e.diagnostics.assumption for e in [*self.effects.values(), *self._doses().values()]
            ),
            "No context column was caused by the treatment or by an instrument.",
            "Rows are independent. If one user has many rows, pass --groups."
            if log.groups is None
            else f"Rows with different values of {log.groups.name} are independent.",
        ]
        return [
            Section("Side by side", figures),
            Section("Dose response", curve),
            Section("Who the compliers are", self._profile()),
            Section("Assumptions", [Bullets(assumptions)]),
        ]

    def to_dict(self) -> Json:
        def listed(effects: Estimates) -> list[Json]:
            return [e.to_dict() | {"treatment": plain(level)} for level, e in effects.items()]

        names = "shift", "compliers", "agreement", "intention_to_treat"
        extras = {"dose_response": self.curve} | {name: getattr(self, name) for name in names}
        return {
            "method": self.method,
            "effects": listed(self.effects),
            "control": plain(self.model.control_),
            "rows": len(self.log.outcome),
            "strength": plain(self.model.strength_),
            "comparison": {name: listed(effects) for name, effects in self.methods.items()},
            **{name: result.to_dict() if result else None for name, result in extras.items()},
        }
