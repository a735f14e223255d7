"""`cme evaluate`: the value of other policies, for single decisions or for whole episodes."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from evaluation.cli import options, vw
from evaluation.cli.options import FitFlags, flag, split
from evaluation.cli.pipeline import CommandResult, Findings
from evaluation.cli.roles import Role, Roles
from evaluation.cli.scorecards import ScorecardFlags
from evaluation.cli.shared_flags import PolicyCommand

if TYPE_CHECKING:
    from evaluation.cli.logs import LoadedLog
    from evaluation.cli.policies import PolicyRequest
    from evaluation.report.answers.episodes import EpisodeColumns
    from evaluation.report.answers.policies import NamedPolicy, PolicyFindings
    from evaluation.report.answers.scorecards import ScorecardFindings

_ONE_STEP_ONLY = (
    "source",
    "randomized",
    "scheduler",
    "missing_outcome",
    "time",
    "counts",
    "allowed",
    "ignore_date",
)


@dataclass(kw_only=True)
class EvaluateCommand(PolicyCommand):
    """Estimate what other policies would have earned.

    With no policy named, it evaluates each action for everyone, or a range of doses.
    """

    context: options.OptionalContext = None
    outcome: options.Outcomes = ""
    scorecard: ScorecardFlags
    always: Annotated[
        list[str] | None, flag("ACTION", "One action or dose for everyone. Repeatable.")
    ] = None
    policy: Annotated[
        list[str] | None, flag("COL", "A column with an action for each row. Repeatable.")
    ] = None
    policy_probs: Annotated[
        list[str] | None,
        flag("PREFIX", "Columns of probabilities, each named PREFIX and an action. Repeatable."),
    ] = None
    baseline: Annotated[
        str | None, flag("NAME", "An action, dose or policy to compare with, in place of the log.")
    ] = None
    groups_before: options.GroupsBefore = None
    missing_outcome: options.MissingOutcome = "refuse"
    source: Annotated[str | None, flag("COL", "Labels the log that each row came from.")] = None
    randomized: Annotated[
        list[str] | None,
        flag(
            options.OPTIONAL_NAME,
            "The log was an experiment; or, with a NAME, that --source was. Repeatable.",
        ),
    ] = None
    fitting: FitFlags

    @property
    def _policies(self) -> "PolicyRequest":
        from evaluation.cli.policies import PolicyRequest

        return PolicyRequest(
            always=self.always or [],
            columns=self.policy or [],
            prefixes=self.policy_probs or [],
            baseline=self.baseline,
        )

    def check_flags(self) -> None:
        self._note_vw_log()
        if not self.is_vw:
            options.require_context(split(*self.context or []), randomized=bool(self.randomized))
        if self.episodes.given:
            self.episodes.check(self.fitting, unused=options.given_flags(self, _ONE_STEP_ONLY))
        self.scorecard.check(minimize=self.minimize)
        self._policies.check(self._action_type)
        if any(self.randomized or []) and self.source is None:
            raise ValueError("--randomized names a source, so pass --source as well.")
        options.check_choice("--missing-outcome", self.missing_outcome, ["refuse", "adjust"])

    def roles(self) -> Roles:
        return self._roles(
            context=split(*self.context or []),
            action=self._action_role,
            outcome=self.outcome,
            groups_before=self.groups_before,
            others=[
                Role.single("--source", self.source, "label"),
                self._policies.role(self._action_role),
                *self.episodes.roles(),
            ],
            prefixes=self._policies.prefixes,
            outcome_may_be_missing=self.missing_outcome == "adjust",
            outcome_may_be_many=not self.episodes.given,
            checks_dates=not self.episodes.given,
            randomized=bool(self.randomized),
        )

    def analyse(self, log: "LoadedLog") -> CommandResult:
        if not log.roles.metrics:
            self.scorecard.refuse_for_one_outcome()
        if self.episodes.given:
            episodes = self.episodes.columns(log)
            return CommandResult.of(
                self._returns(log, episodes),
                title=f"Returns of policies on {self.path.name}",
                facts=episodes.facts(self.path, seed=self.fitting.seed),
            )
        findings = self._values(log)
        return CommandResult.of(
            findings,
            title=f"Policies evaluated on {self.path.name}",
            facts=findings.log.facts(self.path, seed=self.fitting.seed),
        )

    def _values(self, log: "LoadedLog") -> "PolicyFindings | ScorecardFindings":
        """Each policy's mean outcome, where each row is a decision of its own."""
        import numpy as np

        from cme import PolicyEvaluator
        from cme.actions import action_kind
        from evaluation.cli.dates import with_date_checks
        from evaluation.report.answers.policies import PolicyFindings
        from evaluation.report.answers.scorecards import ScorecardFindings, without_sparse_outcomes
        from evaluation.report.parts.shares import followers
        from evaluation.report.privacy.disclosure import refuse_rare_levels
        from evaluation.report.privacy.sparse_cells import withhold_sparse_cells

        columns = log.columns
        request = self.scorecard.request(log.roles.metrics)
        if log.roles.metrics:
            columns, request = without_sparse_outcomes(columns, request, by_arm=False)
            log = replace(log, columns=columns)
        action_type = action_kind(columns.action, self._action_type, item_features=None)
        log, policies, baseline = self._resolved(log, action_type)
        columns = log.columns
        if self.source is not None:
            refuse_rare_levels("--source", log.frame[self.source][columns.informative])
        evaluator = PolicyEvaluator(
            action_type=action_type,
            greater_is_better=not self.minimize,
            missing_outcome=self.missing_outcome,
            **self.fitting.parameters,
        )
        evaluator.fit(
            columns.context,
            columns.all_outcomes,
            action=columns.action,
            source=log.frame.get(self.source),
            randomized=self._randomized_sources(log),
            **columns.fit_arguments,
        )
        columns = with_date_checks(log, evaluator.outcomes_)
        arms = [np.ones(len(columns.outcome), bool)]
        if action_type == "discrete":
            every = [*policies.values(), *([baseline.policy] if baseline else [])]
            arms += [followers(columns, policy) for policy in every]
        withhold_sparse_cells(columns, evaluator.outcomes_.first.log, arms)
        if log.roles.metrics:
            return ScorecardFindings.of_policies(
                evaluator, columns, request, policies=policies, baseline=baseline
            )
        return PolicyFindings.of(
            evaluator,
            log=columns,
            policies=policies,
            baseline=baseline,
            as_curve=self._policies.is_empty and action_type == "continuous",
        )

    def _resolved(
        self, log: "LoadedLog", action_type: str
    ) -> "tuple[LoadedLog, dict[str, Any], NamedPolicy | None]":
        """The log without any stray rows, the policies and the baseline.

        With no policy named, a file for `vw --eval` brings its own.
        """
        from evaluation.cli.policies import where_open
        from evaluation.cli.stray_rows import evaluated_without_strays

        request = self._policies
        if request.is_empty and log.is_vw and vw.POLICY in log.frame:
            request = replace(request, columns=[vw.POLICY])
        policies, baseline = request.resolve(log, action_type)
        if action_type == "discrete":
            log, policies, baseline = evaluated_without_strays(log, policies, baseline)
        if request.is_empty and log.columns.allowed is not None:
            policies = where_open(policies, log.columns)
        return log, policies, baseline

    def _randomized_sources(self, log: "LoadedLog") -> list[Any] | bool | None:
        """The `randomized` of `PolicyEvaluator.fit`. A bare --randomized means the whole log."""
        if "" not in (self.randomized or []):
            return self.randomized
        return True if self.source is None else log.frame[self.source].unique().tolist()

    def _returns(self, log: "LoadedLog", columns: "EpisodeColumns") -> Findings:
        """Each policy's mean return over an episode."""
        from cme import SequentialEvaluator
        from cme.designs.sequential.log import kind_of
        from evaluation.report.answers.episodes import ReturnFindings, Returns
        from evaluation.report.answers.policies import PolicyFindings

        action_type = kind_of(columns.action, self._action_type)
        policies, baseline = self._policies.resolve(log, action_type)
        evaluator = SequentialEvaluator(
            action_type=action_type,
            greater_is_better=not self.minimize,
            random_state=self.fitting.seed,
            **self.episodes.parameters,
        )
        returns = Returns.fit(evaluator, columns)
        findings = PolicyFindings.of(evaluator, log=columns, policies=policies, baseline=baseline)
        returns.withhold_bounds(findings.logged)
        return ReturnFindings(findings, returns)
