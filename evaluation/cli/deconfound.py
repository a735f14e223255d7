"""`cme deconfound`: a hidden trait behind episodes, and agents that allow for it or not."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from evaluation.cli import options
from evaluation.cli.options import flag, split
from evaluation.cli.pipeline import Command, CommandResult
from evaluation.cli.roles import Role, Roles

if TYPE_CHECKING:
    import pandas as pd

    from evaluation.cli.logs import LoadedLog

MANY_INTEGERS = 20
"""More different whole numbers than this may be amounts as well as labels."""


@dataclass(kw_only=True)
class DeconfoundCommand(Command):
    """Find a hidden confounder in episodes, and train and score agents."""

    episode: Annotated[str, flag("COL", "Labels the rows of one patient, user or run.")]
    step: Annotated[str, flag("COL", "Orders an episode's rows: a number or a date.")]
    context: Annotated[list[str], flag("COLS", options.KNOWN_BEFORE)]
    action: Annotated[str, flag("COL", "The column of actions.")]
    outcome: options.Outcome
    terminal: Annotated[
        str | None, flag("COL", "True on a row after which the episode ended, as by leaving.")
    ] = None
    action_type: Annotated[
        str, flag("TYPE", "discrete, continuous, or auto (the default): fractions are amounts.")
    ] = "auto"
    strata: Annotated[str, flag("N", "How many hidden strata, or auto (the default).")] = "auto"
    horizon: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Steps that a return counts; by default, the log's."),
    ] = None
    effort: Annotated[
        float, typer.Option(metavar="X", min=0.001, max=1000, help="Scales the length of training.")
    ] = 1.0
    save: Annotated[Path | None, flag("FILE", "Where to store the agent, for cme apply.")] = None
    seed: options.Seed = 0

    def check_flags(self) -> None:
        if self.strata != "auto" and not (self.strata.isdecimal() and int(self.strata) > 0):
            raise ValueError(f"--strata takes auto or a whole number from 1, not {self.strata!r}.")
        options.check_choice("--action-type", self.action_type, ["auto", "discrete", "continuous"])
        if self.path.is_dir():
            raise ValueError("cme deconfound holds its log in memory. Give a file, not a folder.")
        try:
            from drl import Trajectories  # noqa: F401
        except ModuleNotFoundError as error:  # its message names the extra to install
            raise ValueError(str(error)) from None

    def roles(self) -> Roles:
        return Roles(
            context=split(*self.context),
            action=Role.single("--action", self.action, "label"),
            outcome=self.outcome,
            others=[
                Role.single("--episode", self.episode, "label"),
                Role.single("--step", self.step, "any"),
                Role.single("--terminal", self.terminal, "number"),
            ],
        )

    def outputs(self) -> dict[str, Path | None]:
        return super().outputs() | {"--save": self.save}

    def analyse(self, log: "LoadedLog") -> CommandResult:
        from drl import Trajectories
        from evaluation.cli.stored_agents import LogFormat, StoredAgent
        from evaluation.report.privacy.disclosure import common_levels, refuse_rare_levels
        from evaluation.sequences.findings import SequenceFindings, estimators
        from evaluation.sequences.report import SequenceReport

        frame = log.frame.copy(deep=False)
        context = list(log.roles.context)
        for name in context:
            frame[name] = _with_rare_levels_pooled(frame[name])
        roles = {"episode": self.episode, "step": self.step, "action": self.action}
        log_format = self.save and LogFormat.of(
            frame, self.path, self.reading, context=context, **roles
        )
        frame[self.action] = _typed(frame[self.action], self.action_type)
        episodes = Trajectories.from_frame(
            frame, context=context, outcome=self.outcome, terminal=self.terminal, **roles
        )
        if self.save and episodes.discrete:  # the file would name every action
            refuse_rare_levels("--action", frame[self.action])
        n_strata: int | Literal["auto"] = "auto" if self.strata == "auto" else int(self.strata)
        model, agent = estimators(
            n_strata, effort=self.effort, greater_is_better=not self.minimize, seed=self.seed
        )
        with warnings.catch_warnings():
            # Held-out rows are in the log's own units, and this warning would quote its extremes.
            warnings.filterwarnings("ignore", ".* lies well outside")
            findings = SequenceFindings.of(episodes, model, agent, horizon=self.horizon)
        if episodes.discrete:
            is_common = findings.rewards.index.isin(common_levels(frame[self.action]))
            findings = replace(findings, rewards=findings.rewards[is_common])
        report = SequenceReport(findings, action=self.action, outcome=self.outcome)
        saved = {}
        if self.save and log_format:
            verdict = str(findings.gain.verdict)
            StoredAgent(findings.agents["deconfounding"], log_format, verdict).save(self.save)
            saved["Agent"] = self.save
        return CommandResult(
            summary=report.summary(),
            data=findings.to_dict,
            title=f"What {self.action} does to {self.outcome}, step by step",
            sections=report.sections,
            facts=report.facts(self.path, seed=self.seed),
            saved=saved,
        )


def _with_rare_levels_pooled(column: "pd.Series") -> "pd.Series":
    """A category with one name for all its levels of under 10 rows, so that no answer and no file
    names them. One that is mostly such levels may be an id, and is left to be refused."""
    import pandas as pd

    from evaluation.report.privacy.disclosure import FEWEST_ROWS, OTHERS, common_levels

    if not isinstance(column.dtype, pd.CategoricalDtype):
        return column
    is_rare = column.notna() & ~column.isin(common_levels(column))
    if not 0 < is_rare.mean() < 0.5:
        return column
    note = f"The levels of {column.name!r} with under {FEWEST_ROWS} rows are pooled as {OTHERS}."
    warnings.warn(note, stacklevel=2)
    return column.astype(str).where(column.notna()).mask(is_rare, OTHERS).astype("category")


def _typed(actions: "pd.Series", action_type: str) -> "pd.Series":
    """The actions as `Trajectories` tells them apart: floats if they are amounts, else not."""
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
