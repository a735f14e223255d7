"""`cme effect`: what a treatment does, by adjustment, despite a hidden confounder, or over time."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evaluation.cli import options
from evaluation.cli.instruments import HiddenConfounderFlags
from evaluation.cli.messages import FLAGS
from evaluation.cli.options import FitFlags, flag, split
from evaluation.cli.over_time import PanelFlags, SurvivalFlags
from evaluation.cli.pipeline import Command, CommandResult
from evaluation.cli.roles import ReadAs, Role, Roles
from evaluation.cli.scorecards import ScorecardFlags
from evaluation.tables import ReadOptions

if TYPE_CHECKING:
    import pandas as pd

    from cme import TreatmentEffect
    from evaluation.cli.logs import LoadedLog
    from evaluation.report.logs import LogColumns

MAX_LEVELS = 50
QUANTILES = [0.1, 0.25, 0.5, 0.75, 0.9]
_ADJUSTED_ONLY = ("quantiles", "propensity", "counts", "allowed")


@dataclass(kw_only=True)
class EffectCommand(Command):
    """Estimate a treatment's effect: on an outcome, on the time to an event, or in a rollout."""

    path: options.LogPath
    context: options.OptionalContext = None
    treatment: Annotated[
        str, flag("COL", "The column of treatments; with several, each mix is an arm.")
    ]
    outcome: options.Outcomes
    scorecard: ScorecardFlags
    control: Annotated[
        str | None,
        typer.Option(
            "--control",
            "--baseline",
            metavar="LEVEL",
            help="The level to compare against. By default one named as a control, or the first.",
        ),
    ] = None
    estimand: Annotated[
        str,
        flag(
            "NAME",
            "Whom to average over: ate (everyone, the default), att (the treated), atc (the "
            "controls) or overlap (those who could have had either).",
        ),
    ] = "ate"
    propensity: options.Propensity = None
    groups: options.Groups = None
    groups_before: options.GroupsBefore = None
    weight: options.Weight = None
    counts: options.Counts = None
    allowed: options.Allowed = None
    missing_outcome: options.MissingOutcome = "refuse"
    randomized: Annotated[
        bool, typer.Option("--randomized", help="The treatment was assigned at random.")
    ] = False
    by: Annotated[
        list[str] | None, flag("COL", "Also give the effect in each subgroup. Repeatable.")
    ] = None
    quantiles: Annotated[
        str | None, flag("LIST", "Where to compare the distributions, such as 0.1,0.5,0.9.")
    ] = None
    survival: SurvivalFlags
    time: Annotated[
        str | None, flag("COL", "Each row's period, as a number or a date. It is adjusted for.")
    ] = None
    ignore_date: options.IgnoreDate = None
    panel: PanelFlags
    hidden: HiddenConfounderFlags
    minimize: options.Minimize = False
    report: options.Report = None
    as_json: options.Json = False
    scheduler: options.Scheduler = None
    fitting: FitFlags
    reading: ReadOptions

    def check_flags(self) -> None:
        options.check_choice("--missing-outcome", self.missing_outcome, ["refuse", "adjust"])
        designs = [flags for flags in (self.survival, self.panel, self.hidden) if flags.given]
        if len(designs) > 1:
            first, second = (options.given_flags(flags)[0] for flags in designs[:2])
            raise ValueError(f"{first} does not go with {second}. Drop one of them.")
        self.scorecard.check(minimize=self.minimize)
        if self.is_anytime and (self.survival.given or self.panel.given):
            raise ValueError(
                "--event and --unit have no --anytime intervals. Run it once, without."
            )
        if self.hidden.given:
            unused = [*_ADJUSTED_ONLY, "estimand", "randomized", "time"]
            self.hidden.check(unused=options.given_flags(self, unused))
            return
        if self.panel.given:
            self.panel.check(self.time)
            unused = [*_ADJUSTED_ONLY, "randomized", "control", "by", "ignore_date"]
            self._refuse(unused, beside="--unit")
            if self.estimand not in ("ate", "att") or "ate" in FLAGS.get({}).get("--estimand", []):
                raise ValueError("A panel gives the effect on the treated alone. Drop --estimand.")
            return
        if self.survival.given:
            self.survival.check()
            unused = [*_ADJUSTED_ONLY, "missing_outcome", "time"]
            self._refuse(unused, beside="--event")
        options.check_choice("--estimand", self.estimand, ["ate", "att", "atc", "overlap"])
        options.require_context(split(*self.context or []), randomized=self.randomized)
        _parse_quantiles(self.quantiles or "")

    def _refuse(self, names: list[str], *, beside: str) -> None:
        """Refuse the flags of these names, which mean nothing `beside` another."""
        if unused := options.given_flags(self, names):
            raise ValueError(f"{unused[0]} does not go with {beside}. Drop it.")

    def roles(self) -> Roles:
        is_adjusted = not (self.survival.given or self.panel.given or self.hidden.given)
        may_be_amount = self.hidden.given
        read_as: ReadAs = "any" if may_be_amount else "number" if self.panel.given else "label"
        return Roles(
            context=split(*self.context or []),
            action=Role.single("--treatment", self.treatment, read_as),
            outcome=self.outcome,
            propensity=self.propensity,
            groups=self.groups,
            groups_before=self.groups_before,
            weight=self.weight,
            counts=self.counts,
            allowed=self.allowed,
            others=[
                Role("--by", self.by or [], "any"),
                Role.single("--time", self.time, "any"),
                *self.hidden.roles(),
                *self.survival.roles(),
                *self.panel.roles(),
            ],
            outcome_may_be_missing=self.missing_outcome == "adjust" or self.panel.given,
            outcome_may_be_many=is_adjusted,
            checks_dates=not self.panel.given,
            ignored_dates=split(*self.ignore_date or []),
            action_may_be_crossed=read_as == "label",
            randomized=self.randomized,
        )

    def analyse(self, log: "LoadedLog") -> CommandResult:
        if log.roles.metrics:
            return self._scorecard(log)
        self.scorecard.refuse_for_one_outcome()
        if self.survival.given:
            return self._survival(log)
        if self.panel.given:
            return self._panel(log)
        return self._two_stage(log) if self.hidden.given else self._adjusted(log)

    @property
    def _title(self) -> str:
        return f"The effect of {self.treatment} on {self.outcome}"

    @property
    def _parameters(self) -> dict[str, Any]:
        """The parameters that `TreatmentEffect` and its like share."""
        own = {"control": self.control, "greater_is_better": not self.minimize}
        return own | self.fitting.parameters

    def _fitted(self, log: "LoadedLog") -> "tuple[TreatmentEffect, LogColumns]":
        """The model that adjusts for the context, and the log with what its dates show."""
        from cme import TreatmentEffect
        from evaluation.cli.dates import with_date_checks

        columns = log.columns
        _check_level_count(columns.action)
        model = TreatmentEffect(
            estimand=self.estimand, missing_outcome=self.missing_outcome, **self._parameters
        )
        model.fit(
            columns.context,
            columns.all_outcomes,
            treatment=columns.action,
            propensity=columns.propensity,
            groups=columns.groups,
            sample_weight=columns.weight,
            randomized=self.randomized,
            time=columns.time,
            counts=columns.counts,
            allowed=columns.allowed,
        )
        return model, with_date_checks(log, model.outcomes_)

    def _scorecard(self, log: "LoadedLog") -> CommandResult:
        """The effect of each level on each of several outcomes."""
        from evaluation.report.scorecards import ScorecardFindings, without_sparse_outcomes

        self._refuse(["by", "quantiles"], beside="several outcomes")
        arguments = self.scorecard.arguments(log.roles.metrics)
        columns, arguments = without_sparse_outcomes(log.columns, arguments, by_arm=True)
        model, columns = self._fitted(replace(log, columns=columns))
        findings = ScorecardFindings.of_levels(model, columns, arguments)

        def sections() -> list[Any]:
            from evaluation.report.scorecard_sections import level_sections

            return level_sections(findings, model)

        return CommandResult(
            summary=findings.summary(),
            data=findings.to_dict() | {"control": model.control_, "estimand": self.estimand},
            title=f"The effect of {self.treatment} on {len(log.roles.metrics)} outcomes",
            sections=sections,
            facts=columns.facts(self.path, seed=self.fitting.seed),
        )

    def _adjusted(self, log: "LoadedLog") -> CommandResult:
        """The effect of each level, where the context holds every confounder."""
        from evaluation.cli.subgroups import subgroups
        from evaluation.report.effects import EffectFindings

        by = [subgroups(log.frame[name]) for name in self.by or []]
        model, columns = self._fitted(log)
        for labels in by:
            model.check_assignment(labels)
        quantiles = self._quantile_levels(columns.outcome)
        findings = EffectFindings.of(model, log=columns, quantiles=quantiles, by=by)

        def sections() -> list[Any]:
            from evaluation.report.one_step_sections import effect_sections

            return effect_sections(findings)

        return CommandResult(
            summary=findings.summary(),
            report_summary=findings.summary(with_details=False),
            data=findings.to_dict(),
            title=self._title,
            sections=sections,
            facts=columns.facts(self.path, seed=self.fitting.seed),
        )

    def _quantile_levels(self, outcome: "pd.Series") -> list[float]:
        """By default there are none where most quantiles would be one and the same value."""
        if self.quantiles is not None:
            return _parse_quantiles(self.quantiles)
        shares = outcome.value_counts(normalize=True)
        return QUANTILES if len(shares) > 2 and shares.max() < 0.9 else []

    def _survival(self, log: "LoadedLog") -> CommandResult:
        """The effect of each level on the time to an event."""
        from cme import SurvivalEffect
        from evaluation.cli.dates import with_survival_date_checks
        from evaluation.cli.subgroups import subgroups
        from evaluation.report.disclosure import refuse_rare_levels
        from evaluation.report.survival import SurvivalFindings

        columns = log.columns
        _check_level_count(columns.action)
        refuse_rare_levels("--treatment", columns.action[columns.informative])
        model = SurvivalEffect(self.survival.horizon, estimand=self.estimand, **self._parameters)
        model.fit(
            columns.context,
            columns.outcome,
            event=log.frame[self.survival.event],
            treatment=columns.action,
            groups=columns.groups,
            sample_weight=columns.weight,
            randomized=self.randomized,
        )
        by = [subgroups(log.frame[name]) for name in self.by or []]
        findings = SurvivalFindings.of(model, log=with_survival_date_checks(log, model), by=by)
        own = {"Event": str(self.survival.event), "Horizon": f"{self.survival.horizon:g}"}
        return CommandResult(
            summary=findings.summary(),
            report_summary=findings.summary(with_details=False),
            data=findings.to_dict(),
            title=self._title,
            sections=findings.sections,
            facts=columns.facts(self.path, seed=self.fitting.seed) | own,
        )

    def _panel(self, log: "LoadedLog") -> CommandResult:
        """The effect on the treated, by difference in differences."""
        from cme import PanelEffect
        from evaluation.report.panels import PanelFindings

        columns, parameters = log.columns, self._parameters
        del parameters["control"]
        model = PanelEffect(controls=self.panel.controls or "not_yet", **parameters)
        model.fit(
            columns.context,
            columns.outcome,
            treatment=columns.action,
            unit=log.frame[self.panel.unit],
            time=log.frame[self.time],
            groups=columns.groups,
            sample_weight=columns.weight,
        )
        findings = PanelFindings.of(model, log=columns)
        own = {"Unit": str(self.panel.unit), "Time": str(self.time)}
        return CommandResult(
            summary=findings.summary(),
            report_summary=findings.summary(with_details=False),
            data=findings.to_dict(),
            title=self._title,
            sections=findings.sections,
            facts=columns.facts(self.path, seed=self.fitting.seed) | own,
        )

    def _two_stage(self, log: "LoadedLog") -> CommandResult:
        """The effect by an instrument or by proxies, beside the estimates that use neither."""
        from cme import InstrumentalEffect, ProximalEffect
        from evaluation.cli.dates import with_two_stage_date_checks
        from evaluation.cli.subgroups import subgroups
        from evaluation.report.disclosure import refuse_rare_levels
        from evaluation.report.instruments import HiddenCauseFindings

        columns = log.columns
        identifying = {role: log.frame[names] for role, names in self.hidden.columns.items()}
        model: InstrumentalEffect | ProximalEffect
        if self.hidden.instrument:
            model = InstrumentalEffect(missing_outcome=self.missing_outcome, **self._parameters)
        else:
            parameters = self._parameters
            del parameters["outcome_model"]
            model = ProximalEffect(missing_outcome=self.missing_outcome, **parameters)
        model.fit(
            columns.context,
            columns.outcome,
            treatment=columns.action,
            groups=columns.groups,
            sample_weight=columns.weight,
            **identifying,
        )
        if model.treatments_ is not None:
            refuse_rare_levels("--treatment", columns.action[columns.informative])
        for _, instrument in identifying.get("instrument", {}).items():
            if instrument.nunique() == 2:  # its own effect is given too
                refuse_rare_levels("--instrument", instrument[columns.informative])
        findings = HiddenCauseFindings.of(
            model,
            log=with_two_stage_date_checks(log, model, instrument=identifying.get("instrument")),
            identifying=identifying,
            covariates=log.covariates,
            parameters=self._parameters,
            doses=self.hidden.curve_doses(columns.action, is_amount=model.treatments_ is None),
            shift=self.hidden.shift,
            by=[subgroups(log.frame[name]) for name in self.by or []],
        )
        return CommandResult(
            summary=findings.summary(),
            data=findings.to_dict(),
            title=self._title,
            sections=findings.sections,
            facts=columns.facts(self.path, seed=self.fitting.seed) | self.hidden.facts(),
        )


def _check_level_count(treatment: "pd.Series") -> None:
    """Refuse a treatment with so many levels that it is probably an amount or an id."""
    n_levels = treatment.nunique()
    if n_levels > min(MAX_LEVELS, max(len(treatment) // 2, 5)):
        raise ValueError(
            f"--treatment has {n_levels:,} levels in {len(treatment):,} rows, too many "
            f"(the limit is {MAX_LEVELS}). Merge some or, for amounts, use cme evaluate."
        )


def _parse_quantiles(text: str) -> list[float]:
    problem = f"--quantiles takes numbers between 0 and 1, such as 0.1,0.5,0.9, not {text!r}."
    try:
        levels = sorted({float(item) for item in split(text)})
    except ValueError:
        raise ValueError(problem) from None
    if not all(0 < level < 1 for level in levels):
        raise ValueError(problem)
    return levels
