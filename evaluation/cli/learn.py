"""`cme learn`: who should get which action, for single decisions or for whole episodes."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evaluation.cli import options
from evaluation.cli.limits import CostFlags, allowed_columns, parse_guardrails
from evaluation.cli.options import flag, split
from evaluation.cli.pipeline import CommandResult
from evaluation.cli.roles import Role, Roles
from evaluation.cli.shared_flags import PolicyCommand

if TYPE_CHECKING:
    import pandas as pd

    from cme import PolicyLearner
    from cme.data.notation import Notation
    from cme.learning.rules.contexts import ContextColumns
    from cme.learning.rules.policy import Policy
    from evaluation.cli.logs import LoadedLog
    from evaluation.report.logs import LogColumns

_ONE_STEP_ONLY = (
    "tree",
    "cost",
    "budget",
    "caution",
    "safe_action",
    "sql",
    "items",
    "item_features",
    "holdout",
    "randomized",
    "scheduler",
    "time",
    "ignore_date",
    "allowed",
    "counts",
    "guardrail",
)


@dataclass(kw_only=True)
class LearnCommand(PolicyCommand):
    """Learn who should get which action, and store the rule."""

    context: Annotated[list[str] | None, flag("COLS", options.KNOWN_BEFORE)] = None
    save: Annotated[Path, flag("FILE", "Where to store the policy, for cme apply.")]
    tree: Annotated[
        int | None,
        typer.Option(metavar="DEPTH", min=0, max=6, help="Learn a tree of at most this depth."),
    ] = None
    cost: Annotated[
        list[str] | None,
        flag(
            "ACTION=C",
            "An action's cost in the outcome's units: a number, or a column with each row's own. "
            "Repeatable. For a dose, C alone is the cost of a unit.",
        ),
    ] = None
    budget: Annotated[float | None, flag("B", "The greatest mean cost a row.")] = None
    guardrail: Annotated[
        list[str] | None,
        flag("COL=MOST", "Keep another outcome's mean at most this, or 'COL>=LEAST'. Repeatable."),
    ] = None
    caution: Annotated[
        float | None, flag("Z", "Standard errors by which an action must beat the safe one.")
    ] = None
    safe_action: Annotated[
        str | None, flag("ACTION", "What caution falls back to. By default the cheapest.")
    ] = None
    sql: Annotated[Path | None, flag("FILE", "Also write the tree as a SQL expression.")] = None
    dialect: Annotated[
        str, flag("NAME", "standard (the default), sqlite, mysql, spark, bigquery or snowflake.")
    ] = "standard"
    items: Annotated[
        Path | None, flag("FILE", "A catalogue, with a column of ids named as the action's is.")
    ] = None
    item_features: Annotated[
        list[str] | None, flag("COLS", "The catalogue's columns that describe an item.")
    ] = None
    holdout: Annotated[
        float | None, flag("SHARE", "The share of rows kept to measure the gain, if not 0.25.")
    ] = None
    randomized: Annotated[
        bool, typer.Option("--randomized", help="The actions were assigned at random.")
    ] = False

    @property
    def _costs(self) -> CostFlags:
        return CostFlags.parse(self.cost)

    def check_flags(self) -> None:
        from cme.learning.rules.dialects import DIALECTS

        self._note_vw_log()
        if not self.is_vw:
            if self.context is None:
                options.require("--context")
            options.require_context(split(*self.context))
        if self.episodes.given:
            unused = options.given_flags(self, _ONE_STEP_ONLY)
            if self.action_type == "continuous":
                unused.append("--action-type continuous")
            self.episodes.check(self.fitting, unused=unused)
        if self.sql and self.tree is None:
            raise ValueError("Only a tree can be SQL, so pass --tree as well.")
        options.check_choice("--dialect", self.dialect, list(DIALECTS))
        if self.is_vw and (self.guardrail or self._costs.columns):
            raise ValueError("A Vowpal Wabbit log has no columns for guardrails or for costs.")
        if (self.items is None) != (not split(*self.item_features or [])):
            raise ValueError("--items and --item-features go together. Pass both, or neither.")

    def roles(self) -> Roles:
        return self._roles(
            context=split(*self.context or []),
            action=self._action_role,
            outcome=self.outcome,
            others=[
                Role("--guardrail", list(parse_guardrails(self.guardrail)), "number"),
                Role("--cost", list(self._costs.columns.values()), "number"),
                *self.episodes.roles(),
            ],
            checks_dates=not self.episodes.given,
            randomized=self.randomized,
        )

    def inputs(self) -> dict[str, Path | None]:
        return super().inputs() | {"the catalogue": self.items}

    def outputs(self) -> dict[str, Path | None]:
        return super().outputs() | {"--save": self.save, "--sql": self.sql}

    def analyse(self, log: "LoadedLog") -> CommandResult:
        result = self._sequential_policy(log) if self.episodes.given else self._rule(log)
        return replace(result, saved={"Policy": self.save})

    def _rule(self, log: "LoadedLog") -> CommandResult:
        """Learn and store a rule for single decisions."""
        from cme.actions import action_kind
        from cme.files import write_atomically
        from evaluation.report.answers.rules import RuleFindings

        columns, catalogue = log.columns, self._catalogue()
        if self.cost:
            with warnings.catch_warnings(action="ignore"):  # the fit gives them
                kind = action_kind(columns.action, self._action_type, catalogue)
            self._costs.check(are_doses=kind == "continuous")
        learner = self._learner()
        outcomes = list(dict.fromkeys([self.outcome, *parse_guardrails(self.guardrail)]))
        learner.fit(
            columns.context,
            log.frame[outcomes] if self.guardrail else columns.outcome,
            action=columns.action,
            item_features=catalogue,
            outcome=self.outcome if self.guardrail else None,
            cost=self._costs.table(log.frame),
            randomized=self.randomized,
            **columns.fit_arguments,
        )
        if not log.is_vw:
            learner.policy_ = self._tied_to_the_file(learner.policy_, log)
        findings = RuleFindings(learner, log=self._with_date_checks(log), dialect=self.dialect)
        facts = columns.facts(self.path, seed=self.fitting.seed) | {"Policy": self.save.name}
        result = CommandResult.of(
            findings, title=f"A rule learned from {self.path.name}", facts=facts
        )
        sql = learner.to_sql(self.dialect) if self.sql else ""  # if it is refused, nothing is saved
        learner.save(self.save)
        if self.sql:
            write_atomically(self.sql, f"{sql}\n".encode())
        return result

    def _with_date_checks(self, log: "LoadedLog") -> "LogColumns":
        """The log's columns, with any doubts about its unused dates. The learner has no fit to all
        the rows, so the check gets a quick one of its own."""
        columns = log.columns
        if not log.roles.unused_dates:
            return columns
        from cme import PolicyEvaluator
        from evaluation.cli.dates import has_dates_to_check, with_date_checks

        if not has_dates_to_check(log):
            return columns
        parameters: dict[str, Any] = self.fitting.parameters | {"outcome_model": "kernel"}
        evaluator = PolicyEvaluator(action_type=self._action_type, **parameters).fit(
            columns.context,
            columns.outcome,
            action=columns.action,
            item_features=self._catalogue(),
            **columns.fit_arguments | {"propensity": None},
        )
        return with_date_checks(log, evaluator.outcomes_)

    def _notations(self, contexts: "ContextColumns", log: "LoadedLog") -> dict[str, "Notation"]:
        """How the file wrote a rule's columns, for its SQL and for `cme apply`."""
        from evaluation.tables.like_the_log import log_notations

        measured = [*log.roles.context, *log.roles.names("number")]
        return log_notations(self.path, contexts.notations, others=measured, options=self.reading)

    def _tied_to_the_file(self, policy: "Policy", log: "LoadedLog") -> "Policy":
        """The policy with the file's notations, and its columns of costs and of open actions."""
        widest = policy.coverage.contexts if policy.coverage else policy.contexts
        policy = policy.written_as(self._notations(widest, log))
        allowed = {}
        if self.allowed is not None:
            names = [name for name in log.frame.columns if name not in log.roles.names()]
            allowed = allowed_columns(self.allowed, names, policy.actions)
        return replace(policy, cost_columns=self._costs.columns, allowed_columns=allowed)

    def _learner(self) -> "PolicyLearner":
        """The learner that the flags describe. A flag that is absent leaves its default."""
        from cme import PolicyLearner

        optional: dict[str, Any] = {
            "cost": self._costs.parameter,
            "guardrails": parse_guardrails(self.guardrail) or None,
            "budget": self.budget,
            "caution": self.caution,
            "safe_action": self.safe_action,
            "max_depth": self.tree,
            "holdout": self.holdout,
        }
        return PolicyLearner(
            greater_is_better=not self.minimize,
            policy="kernel" if self.tree is None else "tree",
            action_type=self._action_type,
            **{name: value for name, value in optional.items() if value is not None},
            **self.fitting.parameters,
        )

    def _catalogue(self) -> "pd.DataFrame | None":
        """The features of --items by item, read with the log's encoding and number format."""
        from evaluation.tables import read_table

        if self.items is None:
            return None
        reading = replace(
            self.reading,
            categorical=[name for name in self.reading.categorical if name == self.action],
            skip_rows=None,
            skip_footer=None,
            sheet=None,
        )
        features = split(*self.item_features or [])
        table = read_table(self.items, context=features, labels=[self.action], options=reading)
        return table.set_index(self.action)

    def _sequential_policy(self, log: "LoadedLog") -> CommandResult:
        """Learn and store a policy that looks a whole episode ahead."""
        from cme import SequentialLearner
        from evaluation.report.answers.episodes import Returns
        from evaluation.report.answers.learned_returns import LearnedReturns

        columns = self.episodes.columns(log)
        learner = SequentialLearner(
            greater_is_better=not self.minimize,
            random_state=self.fitting.seed,
            **self.episodes.parameters,
        )
        returns = Returns.fit(learner, columns)
        findings = LearnedReturns.of(learner, returns)
        learner.contexts_ = learner.contexts_.written_as(self._notations(learner.contexts_, log))
        learner.save(self.save)
        return CommandResult.of(
            findings,
            title=f"A policy learned from {self.path.name}",
            facts=columns.facts(self.path, seed=self.fitting.seed),
        )
