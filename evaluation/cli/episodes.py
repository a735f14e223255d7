"""`cme evaluate --episode` and `cme learn --episode`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from evaluation.cli.options import flag, split
from evaluation.cli.running import complain, running
from evaluation.tables import ReadOptions

if TYPE_CHECKING:
    import pandas as pd

    from cme import SequentialEvaluator, SequentialLearner
    from evaluation.report.episodes import EpisodeColumns

Episode = Annotated[str | None, flag("COL", "Labels each row's episode, for whole episodes.")]
Step = Annotated[str | None, flag("COL", "Each row's step within its --episode.")]
Terminal = Annotated[str | None, flag("COL", "True or 1 on a row that ends its --episode.")]
Horizon = Annotated[int | None, flag("H", "The steps that a return counts; by default, as logged.")]
Discount = Annotated[float | None, flag("G", "Each later reward counts this much less; default 1.")]


@dataclass(frozen=True)
class Timeline:
    """What the five flags say."""

    episode: str | None
    step: str | None
    terminal: str | None
    horizon: int | None
    discount: float | None

    @property
    def asked(self) -> bool:
        return any(value is not None for value in vars(self).values())

    def parameters(self, fitting: dict[str, Any], unused: Mapping[str, Any]) -> dict[str, Any]:
        """The estimator's, if the flags agree. `unused` holds those of no use here."""
        from cme.data.timeline import check_horizon

        if self.episode is None or self.step is None:
            raise ValueError("Whole episodes need both --episode and --step.")
        given = {f"--{name.replace('_', '-')}": v for name, v in fitting.items() if v != "auto"}
        del given["--random-state"]
        for name, value in {**unused, **given}.items():
            if value is not None and value is not False and value != []:
                raise ValueError(f"{name} does not apply to whole episodes. Leave it out.")
        discount = 1.0 if self.discount is None else self.discount
        check_horizon(self.horizon, discount)
        return {
            "horizon": self.horizon,
            "discount": discount,
            "random_state": fitting["random_state"],
        }


@dataclass(frozen=True)
class _Source:
    """A log's file, and the columns that the flags name."""

    path: Path
    reading: ReadOptions
    timeline: Timeline
    context: list[str]
    actions: list[str]
    outcome: str
    propensity: str | None
    groups: str | None
    weight: str | None

    @property
    def roles(self) -> list[str | None]:
        time = self.timeline.episode, self.timeline.step, self.timeline.terminal
        return [
            *self.context,
            *self.actions,
            self.outcome,
            self.propensity,
            self.groups,
            self.weight,
            *time,
        ]

    def load(
        self, doses: bool = False, rules: Sequence[str] = (), prefixes: Sequence[str] = ()
    ) -> tuple[EpisodeColumns, pd.DataFrame]:
        """`rules` and `prefixes` name the columns of policies."""
        from cme.data.table import is_dask
        from evaluation.cli import logs, policies
        from evaluation.report.episodes import EpisodeColumns

        time = self.timeline
        if not self.context:
            raise ValueError("--context is empty. Name the columns that make up the state.")
        roles: dict[str, Sequence[str | None]] = {
            "--action": self.actions,
            "--outcome": [self.outcome],
            "--episode": [time.episode],
        }
        roles |= {"--terminal": [time.terminal], "--propensity": [self.propensity]}
        logs.refuse_shared_columns({"--context": self.context, **roles})
        logs.refuse_shared_columns({**roles, "--step": [time.step]})
        named = (policies.policy_columns(text, len(self.actions)) for text in rules)
        chosen = [*self.actions, *(name for names in named for name in names)]
        X, frame = logs.load(
            self.path,
            self.reading,
            self.context,
            numeric=[self.outcome, self.propensity, self.weight, *(chosen if doses else [])],
            labels=[time.episode, self.groups, *([] if doses else chosen)],
            prefixes=prefixes,
            extra=[time.step, time.terminal],
        )
        log = EpisodeColumns(
            X.compute().set_axis(frame.index) if is_dask(X) else X,
            frame[self.outcome],
            policies.one_or_many(frame, self.actions),
            *map(frame.get, (self.propensity, self.groups, self.weight)),
            episode=frame[time.episode],
            step=frame[time.step],
            terminal=frame.get(time.terminal),
        )
        return log, frame


def _fit(estimator: SequentialEvaluator | SequentialLearner, log: EpisodeColumns) -> None:
    course = log.episode, log.step, log.terminal
    estimator.fit(
        log.context, log.outcome, log.action, *course, log.propensity, log.groups, log.weight
    )


def evaluate(
    path: Path,
    timeline: Timeline,
    *,
    context: list[str] | None,
    action: str,
    outcome: str,
    always: list[str] | None,
    policy: list[str] | None,
    policy_probs: list[str] | None,
    baseline: str | None,
    propensity: str | None,
    groups: str | None,
    weight: str | None,
    action_type: str,
    minimize: bool,
    unused: Mapping[str, Any],
    report: Path | None,
    as_json: bool,
    fitting: dict[str, Any],
    reading: ReadOptions,
) -> None:
    from cme import SequentialEvaluator
    from cme.designs.sequential.log import kind_of
    from evaluation.cli import output, policies
    from evaluation.report.episodes import Returns, evaluation_sections
    from evaluation.report.policies import PolicyFindings

    actions = split(action)
    source = _Source(
        path, reading, timeline, split(*context or []), actions, outcome, propensity, groups, weight
    )
    with running(hold=True) as notes:
        parameters = timeline.parameters(fitting, unused)
        output.check_report_path(report, path)
        asked = policies.Asked(always or [], policy or [], policy_probs or [], baseline)
        action_type = "continuous" if len(actions) > 1 else action_type
        load = partial(source.load, action_type == "continuous", prefixes=asked.prefixes)
        log, frame = load(asked.rules)
        kind = kind_of(log.action, action_type)
        if asked.prefixes and kind == "continuous":
            raise ValueError("--policy-probs needs discrete actions. For doses, use --policy.")
        targets = asked.policies(frame, actions, kind, [*source.roles, *asked.rules])
        reference = asked.reference(targets, actions, kind, frame, lambda rules: load(rules)[1])

        evaluator = SequentialEvaluator(
            action_type=kind, greater_is_better=not minimize, **parameters
        )
        _fit(evaluator, log)
        findings = PolicyFindings.of(cast(Any, evaluator), log, targets, False, reference)
        returns = Returns(log, evaluator.horizon_, evaluator.discount, evaluator.memory_)
        summary = returns.explained(findings.summary())
    output.show(summary, findings.to_dict() | returns.to_dict(), notes, as_json)
    if report:
        title, facts = (
            f"Returns of policies on {path.name}",
            log.facts(path, fitting["random_state"]),
        )
        sections = partial(evaluation_sections, findings, returns)
        output.write_report(report, title, summary, sections, facts, notes)


def learn(
    path: Path,
    timeline: Timeline,
    *,
    context: list[str] | None,
    action: str,
    outcome: str,
    save: Path,
    propensity: str | None,
    groups: str | None,
    weight: str | None,
    minimize: bool,
    unused: Mapping[str, Any],
    report: Path | None,
    as_json: bool,
    fitting: dict[str, Any],
    reading: ReadOptions,
) -> None:
    from cme import SequentialLearner
    from evaluation.cli import output
    from evaluation.report.episodes import LearnedReturns, Returns

    source = _Source(
        path,
        reading,
        timeline,
        split(*context or []),
        split(action),
        outcome,
        propensity,
        groups,
        weight,
    )
    with running(hold=True) as notes:
        learner = SequentialLearner(
            greater_is_better=not minimize, **timeline.parameters(fitting, unused)
        )
        output.check_report_path(report, path)
        log = source.load()[0]
        _fit(learner, log)
        learner.save(save)
        found = LearnedReturns.of(
            learner, Returns(log, learner.horizon_, learner.discount, learner.memory_)
        )
        summary = found.summary()
    output.show(summary, found.to_dict() | {"saved": str(save)}, notes, as_json)
    complain(str(save), "Policy")
    if report:
        title, facts = (
            f"A policy learned from {path.name}",
            log.facts(path, fitting["random_state"]),
        )
        output.write_report(report, title, summary, found.sections, facts, notes)
