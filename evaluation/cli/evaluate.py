"""`cme evaluate`."""

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from evaluation.cli import episodes, options
from evaluation.cli.options import flag, split
from evaluation.cli.running import running
from evaluation.tables import ReadOptions

if TYPE_CHECKING:
    import pandas as pd


def evaluate(
    path: options.LogPath,
    *,
    context: options.OptionalContext = None,
    action: Annotated[str, flag("COL", "The column of actions; several, for a vector of doses.")],
    outcome: options.Outcome,
    always: Annotated[
        list[str] | None, flag("ACTION", "One action or dose for everyone. Repeatable.")
    ] = None,
    policy: Annotated[
        list[str] | None, flag("COL", "A column with an action for each row. Repeatable.")
    ] = None,
    policy_probs: Annotated[
        list[str] | None,
        flag("PREFIX", "Columns of probabilities, each named PREFIX and an action. Repeatable."),
    ] = None,
    baseline: Annotated[
        str | None, flag("NAME", "An action, dose or policy to compare with, in place of the log.")
    ] = None,
    propensity: options.Propensity = None,
    groups: options.Groups = None,
    weight: options.Weight = None,
    missing_outcome: options.MissingOutcome = "refuse",
    source: Annotated[str | None, flag("COL", "Labels the log that each row came from.")] = None,
    randomized: Annotated[
        list[str] | None,
        flag(
            options.OPTIONAL_NAME,
            "The log was an experiment; or, with a NAME, that --source was. Repeatable.",
        ),
    ] = None,
    action_type: Annotated[
        str, flag("TYPE", "auto (the default), discrete or continuous.")
    ] = "auto",
    episode: episodes.Episode = None,
    step: episodes.Step = None,
    terminal: episodes.Terminal = None,
    horizon: episodes.Horizon = None,
    discount: episodes.Discount = None,
    minimize: options.Minimize = False,
    report: options.Report = None,
    as_json: options.Json = False,
    scheduler: options.Scheduler = None,
    fitting: dict[str, Any],
    reading: ReadOptions,
) -> None:
    """Estimate what other policies would have earned.

    With no policy named, it evaluates each action for everyone, or a range of doses.
    """
    from cme import PolicyEvaluator
    from cme.actions import action_kind
    from evaluation.cli import logs, output, policies
    from evaluation.report.logs import LogColumns
    from evaluation.report.policies import PolicyFindings

    columns, actions, prefixes = split(*context or []), split(action), policy_probs or []
    logs.require_context(columns, bool(randomized))
    if (timeline := episodes.Timeline(episode, step, terminal, horizon, discount)).asked:
        unused = {"--source": source, "--randomized": randomized, "--scheduler": scheduler}
        unused["--missing-outcome"] = None if missing_outcome == "refuse" else missing_outcome
        return episodes.evaluate(
            path, timeline, context=context or [], action=action, outcome=outcome, always=always,
            policy=policy, policy_probs=policy_probs, baseline=baseline, propensity=propensity,
            groups=groups, weight=weight, action_type=action_type, minimize=minimize, unused=unused,
            report=report, as_json=as_json, fitting=fitting, reading=reading,
        )  # fmt: skip

    with ExitStack() as stack:
        with running(hold=True) as notes:
            action_type = _checked_type(action_type, len(actions), bool(prefixes))
            if any(randomized or []) and source is None:
                raise ValueError("--randomized names a source, so pass --source as well.")
            roles = {"--context": columns, "--action": actions, "--outcome": [outcome]}
            logs.refuse_shared_columns({**roles, "--propensity": [propensity]})
            logs.refuse_shared_columns(
                {"--action": actions, "--outcome": [outcome], "--weight": [weight]}
            )
            gaps = [outcome] if options.adjusts(missing_outcome) else []
            output.check_report_path(report, path)
            asked = policies.Asked(always or [], policy or [], prefixes, baseline)
            stack.enter_context(logs.cluster(path, scheduler))

            def load(rules: list[str]) -> tuple[Any, "pd.DataFrame"]:
                named = (policies.policy_columns(text, len(actions)) for text in rules)
                chosen = [*actions, *(name for names in named for name in names)]
                doses, ids = (chosen, []) if action_type == "continuous" else ([], chosen)
                numeric, labels = [outcome, propensity, weight, *doses], [groups, source, *ids]
                return logs.load(
                    path,
                    reading,
                    columns,
                    numeric=numeric,
                    labels=labels,
                    prefixes=prefixes,
                    gaps=gaps,
                )

            X, frame = load(asked.rules)
            taken = policies.one_or_many(frame, actions)
            kind = _checked_type(
                action_kind(taken, action_type, None), len(actions), bool(prefixes)
            )
            others = [*columns, *actions, *asked.rules, outcome, propensity, weight, groups, source]
            targets = asked.policies(frame, actions, kind, others)
            reference = asked.reference(targets, actions, kind, frame, lambda rules: load(rules)[1])

            extras = frame.get(propensity), frame.get(groups), frame.get(weight)
            log = LogColumns(X, frame[outcome], taken, *extras, randomized=bool(randomized))
            trials: list[Any] | bool | None = randomized
            if "" in (randomized or []):  # the whole log
                trials = source is None or frame[source].unique().tolist()
            evaluator = PolicyEvaluator(
                action_type=kind,
                greater_is_better=not minimize,
                missing_outcome=missing_outcome,
                **fitting,
            )
            given = log.outcome, taken, log.propensity, log.groups, frame.get(source), trials
            evaluator.fit(X, *given, sample_weight=log.weight)
            curve = asked.nothing and kind == "continuous"
            findings = PolicyFindings.of(evaluator, log, targets, curve, reference)
            summary = findings.summary()
        output.show(summary, findings.to_dict(), notes, as_json)
        if report:
            from evaluation.report.contents import policy_sections

            seed, title = fitting["random_state"], f"Policies evaluated on {path.name}"
            sections, facts = partial(policy_sections, findings, seed), log.facts(path, seed)
            output.write_report(report, title, summary, sections, facts, notes)


def _checked_type(action_type: str, width: int, probabilities: bool) -> str:
    """The type of an action of `width` columns, if the other flags agree with it."""
    if action_type not in ("auto", "discrete", "continuous"):
        raise ValueError(
            f"--action-type takes auto, discrete or continuous, not {action_type!r}. "
            "Slates are evaluated from Python."
        )
    if width == 0 or (width > 1 and action_type == "discrete"):
        raise ValueError("--action takes one column, or several for continuous doses.")
    action_type = "continuous" if width > 1 else action_type
    if probabilities and action_type == "continuous":
        raise ValueError(
            "--policy-probs needs discrete actions, and these are doses. Use --policy, or pass "
            "--action-type discrete."
        )
    return action_type
