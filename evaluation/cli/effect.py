"""`cme effect`: what a treatment does, by adjustment, despite a hidden confounder, or over time."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evaluation.cli import options
from evaluation.cli.instruments import HiddenConfounderFlags
from evaluation.cli.options import FitFlags, flag, split
from evaluation.cli.over_time import PanelFlags, SurvivalFlags
from evaluation.cli.pipeline import CommandResult, Findings
from evaluation.cli.roles import ReadAs, Role, Roles
from evaluation.cli.scorecards import ScorecardFlags
from evaluation.cli.shared_flags import EstimatorCommand

if TYPE_CHECKING:
    import pandas as pd

    from cme import TreatmentEffect
    from evaluation.cli.logs import LoadedLog
    from evaluation.report.logs import LogColumns

MAX_LEVELS = 50
QUANTILES = [0.1, 0.25, 0.5, 0.75, 0.9]
_ADJUSTED_ONLY = ("quantiles", "propensity", "counts", "allowed")


@dataclass(kw_only=True)
class EffectCommand(EstimatorCommand):
    """Estimate a treatment's effect: on an outcome, on the time to an event, or in a rollout."""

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
        str | None,
        flag(
            "NAME",
            "Whom to average over: ate (everyone, the default), att (the treated), atc (the "
            "controls) or overlap (those who could have had either).",
        ),
    ] = None
    groups_before: options.GroupsBefore = None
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
    panel: PanelFlags
    hidden: HiddenConfounderFlags
    fitting: FitFlags

    @property
    def _estimand(self) -> str:
        return "ate" if self.estimand is None else self.estimand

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
            unused = [*_ADJUSTED_ONLY, "randomized", "time"]
            if self._estimand != "ate":
                unused.append("estimand")
            self.hidden.check(unused=options.given_flags(self, unused))
            return
        if self.panel.given:
            self.panel.check(self.time)
            unused = [*_ADJUSTED_ONLY, "randomized", "control", "by", "ignore_date"]
            self._refuse(unused, beside="--unit")
            if self.estimand not in (None, "att"):
                raise ValueError("A panel gives the effect on the treated alone. Drop --estimand.")
            return
        if self.survival.given:
            self.survival.check()
            unused = [*_ADJUSTED_ONLY, "missing_outcome", "time"]
            self._refuse(unused, beside="--event")
        options.check_choice("--estimand", self._estimand, ["ate", "att", "atc", "overlap"])
        options.require_context(split(*self.context or []), randomized=self.randomized)
        _parse_quantiles(self.quantiles or "")

    def _refuse(self, names: list[str], *, beside: str) -> None:
        """Refuse the flags of these names, which mean nothing `beside` another."""
        options.refuse_unused(options.given_flags(self, names), beside=beside)

    def roles(self) -> Roles:
        is_adjusted = not (self.survival.given or self.panel.given or self.hidden.given)
        read_as: ReadAs = "label"
        if self.hidden.given:  # it may be an amount
            read_as = "any"
        elif self.panel.given:  # it is yes or no
            read_as = "number"
        return self._roles(
            context=split(*self.context or []),
            action=Role.single("--treatment", self.treatment, read_as),
            outcome=self.outcome,
            groups_before=self.groups_before,
            others=[
                Role("--by", self.by or [], "any"),
                *self.hidden.roles(),
                *self.survival.roles(),
                *self.panel.roles(),
            ],
            outcome_may_be_missing=self.missing_outcome == "adjust" or self.panel.given,
            outcome_may_be_many=is_adjusted,
            checks_dates=not self.panel.given,
            action_may_be_crossed=read_as == "label",
            randomized=self.randomized,
        )

    def analyse(self, log: "LoadedLog") -> CommandResult:
        from evaluation.cli.stray_rows import treated_without_strays
        from evaluation.cli.subgroups import subgroups

        if not (self.survival.given or self.panel.given or self.hidden.given):
            _check_level_count(log.columns.action)
            log = treated_without_strays(log, control=self.control)
        facts = log.columns.facts(self.path, seed=self.fitting.seed)
        if log.roles.metrics:
            title = f"The effect of {self.treatment} on several outcomes"
            return CommandResult.of(self._scorecard(log), title=title, facts=facts)

        self.scorecard.refuse_for_one_outcome()
        title = f"The effect of {self.treatment} on {self.outcome}"
        by = [subgroups(log.frame[name]) for name in self.by or []]
        findings: Findings
        if self.survival.given:
            _check_level_count(log.columns.action)
            parameters = self._parameters(control=self.control, estimand=self._estimand)
            findings = self.survival.findings(log, parameters=parameters, by=by)
            title = f"The effect of {self.treatment} on the time to an event"
            facts |= self.survival.facts()
        elif self.panel.given:
            findings = self.panel.findings(log, parameters=self._parameters())
            facts |= self.panel.facts()
        elif self.hidden.given:
            parameters = self._parameters(control=self.control)
            findings = self.hidden.findings(
                log, parameters=parameters, missing_outcome=self.missing_outcome, by=by
            )
            facts |= self.hidden.facts()
        else:
            findings = self._adjusted(log, by=by)
        return CommandResult.of(findings, title=title, facts=facts)

    def _parameters(self, **own: Any) -> dict[str, Any]:
        """The parameters that every design's estimator has, and one's `own`."""
        return self.fitting.parameters | {"greater_is_better": not self.minimize} | own

    def _fitted(self, log: "LoadedLog") -> "tuple[TreatmentEffect, LogColumns]":
        """The model that adjusts for the context, and the log with what its dates show."""
        from cme import TreatmentEffect
        from evaluation.cli.dates import with_date_checks
        from evaluation.report.answers.levels import withhold_sparse_arm_cells

        columns = log.columns
        model = TreatmentEffect(
            estimand=self._estimand,
            control=self.control,
            missing_outcome=self.missing_outcome,
            **self._parameters(),
        )
        model.fit(
            columns.context,
            columns.all_outcomes,
            treatment=columns.action,
            randomized=self.randomized,
            **columns.fit_arguments,
        )
        withhold_sparse_arm_cells(model, columns)
        return model, with_date_checks(log, model.outcomes_)

    def _scorecard(self, log: "LoadedLog") -> Findings:
        """The effect of each level on each of several outcomes."""
        from evaluation.report.answers.scorecards import ScorecardFindings, without_sparse_outcomes

        self._refuse(["by", "quantiles"], beside="several outcomes")
        request = self.scorecard.request(log.roles.metrics)
        columns, request = without_sparse_outcomes(log.columns, request, by_arm=True)
        model, columns = self._fitted(replace(log, columns=columns))
        return ScorecardFindings.of_levels(model, columns, request)

    def _adjusted(self, log: "LoadedLog", *, by: "list[pd.Series]") -> Findings:
        """The effect of each level, where the context holds every confounder."""
        from evaluation.report.answers.effects import EffectFindings

        model, columns = self._fitted(log)
        for labels in by:
            model.check_assignment(labels)
        quantiles = self._quantile_levels(columns.outcome)
        return EffectFindings.of(model, log=columns, quantiles=quantiles, by=by)

    def _quantile_levels(self, outcome: "pd.Series") -> list[float]:
        """By default there are none where most quantiles would be one and the same value."""
        if self.quantiles is not None:
            return _parse_quantiles(self.quantiles)
        shares = outcome.value_counts(normalize=True)
        return QUANTILES if len(shares) > 2 and shares.max() < max(QUANTILES) else []


def _check_level_count(treatment: "pd.Series") -> None:
    """Refuse a treatment with so many levels that it is probably an amount or an id."""
    n_levels = treatment.nunique()
    if n_levels > min(MAX_LEVELS, max(len(treatment) // 2, 5)):
        raise ValueError(
            f"--treatment has {n_levels:,} levels in {len(treatment):,} rows, too many "
            f"(the limit is {MAX_LEVELS}). Merge some or, for amounts, use cme evaluate."
        )


def _parse_quantiles(text: str) -> list[float]:
    levels = options.number_list("--quantiles", text, example="0.1,0.5,0.9")
    if not all(0 < level < 1 for level in levels):
        raise ValueError(f"--quantiles takes numbers between 0 and 1, not {text!r}.")
    return levels
