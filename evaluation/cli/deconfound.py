"""`cme deconfound`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from evaluation.cli import options
from evaluation.cli.options import flag, split
from evaluation.cli.running import running
from evaluation.tables import ReadOptions

if TYPE_CHECKING:
    import pandas as pd

MANY_INTEGERS = 20


def deconfound(
    path: options.LogPath,
    *,
    episode: Annotated[str, flag("COL", "Labels the rows of one patient, user or run.")],
    step: Annotated[str, flag("COL", "Orders an episode's rows: a number or a date.")],
    context: options.Context,
    action: Annotated[str, flag("COL", "The column of actions.")],
    outcome: options.Outcome,
    terminal: Annotated[
        str | None, flag("COL", "True on a row after which the episode ended, as by leaving.")
    ] = None,
    action_type: Annotated[
        str, flag("TYPE", "discrete, continuous, or auto (the default): fractions are amounts.")
    ] = "auto",
    strata: Annotated[str, flag("N", "How many hidden strata, or auto (the default).")] = "auto",
    horizon: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Steps that a return counts; by default, the log's."),
    ] = None,
    effort: Annotated[
        float, typer.Option(metavar="X", min=0.001, max=1000, help="Scales the length of training.")
    ] = 1.0,
    minimize: options.Minimize = False,
    report: options.Report = None,
    as_json: options.Json = False,
    seed: options.Seed = 0,
    reading: ReadOptions,
) -> None:
    """Find a hidden confounder in episodes, and train and score agents."""
    from evaluation.cli import logs, output

    columns = split(*context)
    with running() as notes:
        if strata != "auto" and not (strata.isdecimal() and int(strata) > 0):
            raise ValueError(f"--strata takes auto or a whole number from 1, not {strata!r}.")
        if action_type not in ("auto", "discrete", "continuous"):
            raise ValueError(
                f"--action-type takes auto, discrete or continuous, not {action_type!r}."
            )
        roles = {"--episode": [episode], "--action": [action], "--outcome": [outcome]}
        roles["--terminal"] = [terminal] if terminal else []
        logs.refuse_shared_columns({"--context": columns, **roles})
        logs.refuse_shared_columns({"--step": [step], **roles})
        output.check_report_path(report, path)
        if path.is_dir():
            raise ValueError("cme deconfound holds its log in memory. Give a file, not a folder.")
        try:
            from drl import Trajectories
        except ModuleNotFoundError as error:
            raise ValueError(str(error)) from None
        from evaluation.sequences.findings import SequenceFindings, estimators
        from evaluation.sequences.report import SequenceReport

        labels, loose = [episode, action], [step] if step not in columns else []
        numeric = [outcome, terminal]
        _, frame = logs.load(path, reading, columns, numeric=numeric, labels=labels, extra=loose)
        frame[action] = _typed(frame[action], action_type)
        data = Trajectories.from_frame(
            frame,
            episode=episode,
            step=step,
            context=columns,
            action=action,
            outcome=outcome,
            terminal=terminal,
        )
        n_strata: int | Literal["auto"] = "auto" if strata == "auto" else int(strata)
        model, agent = estimators(n_strata, effort, not minimize, seed)
        findings = SequenceFindings.of(data, model, agent, horizon)
        told = SequenceReport(findings, action, outcome)
    output.show(told.summary(), findings.to_dict(), notes, as_json)
    if report:
        title, facts = f"What {action} does to {outcome}, step by step", told.facts(path, seed)
        output.write_report(report, title, told.summary(), told.sections, facts, notes)


def _typed(actions: "pd.Series", action_type: str) -> "pd.Series":
    """Floats for amounts, and anything else for labels."""
    kind = actions.dtype.kind
    if action_type == "continuous":
        if kind not in "iuf":
            raise ValueError(f"--action-type continuous needs numbers in {actions.name!r}.")
        return actions.astype(float)
    if action_type == "auto" and kind in "iu" and actions.nunique() > MANY_INTEGERS:
        raise ValueError(
            f"{actions.name!r} holds {actions.nunique():,} different whole numbers. Say whether "
            "they are amounts or labels: pass --action-type continuous or --action-type discrete."
        )
    return actions.astype(str) if action_type == "discrete" and kind == "f" else actions
