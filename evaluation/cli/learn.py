"""`cme learn`."""

import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evaluation.cli import episodes, options
from evaluation.cli.options import flag, split
from evaluation.cli.running import complain, running
from evaluation.tables import ReadOptions

if TYPE_CHECKING:
    import pandas as pd


def learn(
    path: options.LogPath,
    *,
    context: options.Context,
    action: Annotated[str, flag("COL", "The column of actions; several, for a vector of doses.")],
    outcome: options.Outcome,
    save: Annotated[Path, flag("FILE", "Where to store the policy, for cme apply.")],
    tree: Annotated[
        int | None,
        typer.Option(metavar="DEPTH", min=0, max=6, help="Learn a tree of at most this depth."),
    ] = None,
    cost: Annotated[
        list[str] | None, flag("ACTION=C", "An action's cost, in the outcome's units. Repeatable.")
    ] = None,
    budget: Annotated[float | None, flag("B", "The greatest mean cost a row.")] = None,
    caution: Annotated[
        float | None, flag("Z", "Standard errors by which an action must beat the safe one.")
    ] = None,
    safe_action: Annotated[
        str | None, flag("ACTION", "What caution falls back to. By default the cheapest.")
    ] = None,
    sql: Annotated[Path | None, flag("FILE", "Also write the tree as a SQL expression.")] = None,
    dialect: Annotated[
        str, flag("NAME", "Of the SQL: standard (the default) or mysql.")
    ] = "standard",
    items: Annotated[
        Path | None, flag("FILE", "A catalogue, with a column of ids named as the action's is.")
    ] = None,
    item_features: Annotated[
        list[str] | None, flag("COLS", "The catalogue's columns that describe an item.")
    ] = None,
    holdout: Annotated[
        float | None, flag("SHARE", "The share of rows kept to measure the gain, if not 0.25.")
    ] = None,
    propensity: options.Propensity = None,
    groups: options.Groups = None,
    weight: options.Weight = None,
    randomized: Annotated[
        bool, typer.Option("--randomized", help="The actions were assigned at random.")
    ] = False,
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
    """Learn who should get which action, and store the rule."""
    from cme import PolicyLearner
    from cme.files import write_atomically
    from cme.learning.rules.dialects import DIALECTS
    from evaluation.cli import logs, output, policies
    from evaluation.cli.evaluate import _checked_type
    from evaluation.report.logs import LogColumns
    from evaluation.report.rules import RuleFindings

    with running():
        others = {"the log": path, "the report": report, "the catalogue": items}
        check_target("--save", save, others)
        check_target("--sql", sql, others | {"the policy": save})
    if (timeline := episodes.Timeline(episode, step, terminal, horizon, discount)).asked:
        unused: dict[str, Any] = {"--tree": tree, "--cost": cost, "--budget": budget, "--sql": sql}
        unused |= {"--caution": caution, "--safe-action": safe_action, "--holdout": holdout}
        unused |= {"--items": items, "--item-features": item_features, "--randomized": randomized}
        unused["--scheduler"] = scheduler
        unused["--action-type continuous"] = action_type == "continuous"
        return episodes.learn(
            path, timeline, context=context, action=action, outcome=outcome, save=save,
            propensity=propensity, groups=groups, weight=weight, minimize=minimize, unused=unused,
            report=report, as_json=as_json, fitting=fitting, reading=reading,
        )  # fmt: skip

    columns, actions = split(*context), split(action)
    with running(hold=True) as notes, logs.cluster(path, scheduler):
        logs.require_context(columns)
        action_type = _checked_type(action_type, len(actions), False)
        roles = {"--context": columns, "--action": actions, "--outcome": [outcome]}
        logs.refuse_shared_columns({**roles, "--propensity": [propensity]})
        output.check_report_path(report, path)
        if sql and tree is None:
            raise ValueError("Only a tree can be SQL, so pass --tree as well.")
        if dialect not in DIALECTS:
            raise ValueError(f"--dialect takes {' or '.join(DIALECTS)}, not {dialect!r}.")
        wanted: dict[str, Any] = {"cost": _costs(cost), "budget": budget, "caution": caution}
        wanted |= {"safe_action": safe_action, "max_depth": tree, "holdout": holdout}
        learner = PolicyLearner(
            not minimize,
            policy="kernel" if tree is None else "tree",
            action_type=action_type,
            **{name: value for name, value in wanted.items() if value is not None},
            **fitting,
        )

        doses, ids = (actions, []) if action_type == "continuous" else ([], actions)
        numeric, labels = [outcome, propensity, weight, *doses], [groups, *ids]
        X, frame = logs.load(path, reading, columns, numeric=numeric, labels=labels)
        taken, get = policies.one_or_many(frame, actions), frame.get
        log = LogColumns(
            X, frame[outcome], taken, get(propensity), get(groups), get(weight), randomized
        )
        catalogue = _catalogue(items, action, split(*item_features or []), reading)
        narrow = log.propensity, log.groups, catalogue, log.weight
        learner.fit(X, log.outcome, taken, *narrow, randomized=randomized)

        findings = RuleFindings(learner, log, dialect)
        summary, data = findings.summary(), findings.to_dict() | {"saved": str(save)}
        learner.save(save)
        if sql:
            write_atomically(sql, f"{data['sql']}\n".encode())
    output.show(summary, data, notes, as_json)
    complain(str(save), "Policy")
    if report:
        from evaluation.report.rule_sections import rule_sections

        title, facts = f"A rule learned from {path.name}", log.facts(path, fitting["random_state"])
        sections = partial(rule_sections, findings, fitting)
        output.write_report(report, title, summary, sections, facts | {"Policy": save.name}, notes)


def check_target(name: str, target: Path | None, others: Mapping[str, Path | None]) -> None:
    """Refuse, before any work, a file that cannot be written or would replace one of `others`."""
    if target is None:
        return
    name, place = f"{name} {str(target)!r}", target.resolve()
    for what, other in others.items():
        if other and (other.resolve() == place or other.resolve() in place.parents):
            raise ValueError(f"{name} would overwrite or add to {what}. Give it another name.")
    if place.exists() and not place.is_file():
        raise ValueError(f"{name} is not a regular file. Give a file's name.")
    if not place.parent.is_dir():
        raise ValueError(f"{name} is in a folder that does not exist. Create it first.")
    if not all(os.access(each, os.W_OK) for each in (place, place.parent) if each.exists()):
        raise ValueError(f"{name} cannot be written. Choose a place where you may write.")


def _costs(texts: list[str] | None) -> dict[str, float] | None:
    costs: dict[str, float] = {}
    for text in texts or []:
        action, _, amount = text.rpartition("=")
        if re.search(r"=[\d.]+\s*[,;]", action):
            raise ValueError(f"--cost takes one action, not {text!r}. Repeat --cost for each.")
        try:
            number = float(amount if action.strip() else "")
        except ValueError:
            plain = " Write C as a plain number, with no unit and a point for decimals."
            problem = f"--cost takes ACTION=C, such as call=0.6, not {text!r}."
            raise ValueError(problem + plain * bool(action.strip())) from None
        if costs.setdefault(action.strip(), number) is not number:
            raise ValueError(f"--cost names {action.strip()!r} twice. Keep one.")
    return costs or None


def _catalogue(
    path: Path | None, ids: str, columns: list[str], reading: ReadOptions
) -> "pd.DataFrame | None":
    from dataclasses import replace

    from evaluation.tables import read_table

    if (path is None) != (not columns):
        raise ValueError("--items and --item-features go together. Pass both, or neither.")
    if path is None:
        return None
    as_text = [name for name in reading.categorical if name == ids]
    spelling = replace(reading, categorical=as_text, skip_rows=None, skip_footer=None, sheet=None)
    return read_table(path, context=columns, labels=[ids], options=spelling).set_index(ids)
