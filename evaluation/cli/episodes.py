"""The flags with which `cme evaluate` and `cme learn` take a log as whole episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from evaluation.cli.options import ModelFlags, OptionalFlags, check_choice, flag, given_flags
from evaluation.cli.roles import Role

if TYPE_CHECKING:
    from evaluation.cli.logs import LoadedLog
    from evaluation.report.answers.episodes import EpisodeColumns


@dataclass(frozen=True, kw_only=True)
class EpisodeFlags(OptionalFlags):
    """Which rows make an episode, and how its rewards add up to a return."""

    episode: Annotated[
        str | None, flag("COL", "Labels each row's episode, for whole episodes.")
    ] = None
    step: Annotated[str | None, flag("COL", "Each row's step within its --episode.")] = None
    terminal: Annotated[str | None, flag("COL", "True or 1 on a row that ends its --episode.")] = (
        None
    )
    stopped: Annotated[
        str | None, flag("HOW", "In place of --terminal: every episode was 'ended', or 'cut' off.")
    ] = None
    history: Annotated[
        str | None, flag("KIND", "Summaries of the past to adjust for: auto, none or full.")
    ] = None
    horizon: Annotated[
        int | None, flag("H", "The steps that a return counts; by default, as logged.")
    ] = None
    discount: Annotated[
        float | None, flag("G", "Each later reward counts this much less; default 1.")
    ] = None

    @property
    def parameters(self) -> dict[str, Any]:
        """These flags as parameters of `SequentialEvaluator` and `SequentialLearner`."""
        discount = 1.0 if self.discount is None else self.discount
        return {"horizon": self.horizon, "discount": discount, "history": self.history or "auto"}

    def check(self, fitting: ModelFlags, unused: Sequence[str]) -> None:
        """`unused` lists the flags that were given, but apply to single decisions alone."""
        from cme.data.timeline import check_horizon

        if self.episode is None or self.step is None:
            raise ValueError("Whole episodes need both --episode and --step.")
        unused = [*unused, *given_flags(fitting, ["outcome_model", "device", "memory_limit"])]
        if unused:
            raise ValueError(f"{unused[0]} does not apply to whole episodes. Leave it out.")
        if self.stopped is not None and self.terminal is not None:
            raise ValueError("--stopped and --terminal both say how episodes end. Give one.")
        check_choice("--stopped", self.stopped or "cut", ["ended", "cut"])
        check_choice("--history", self.history or "auto", ["auto", "none", "full"])
        check_horizon(self.horizon, self.parameters["discount"])

    def roles(self) -> list[Role]:
        return [
            Role.single("--episode", self.episode, "label"),
            Role.single("--step", self.step, "any"),
            Role.single("--terminal", self.terminal, "any"),
        ]

    def columns(self, log: "LoadedLog") -> "EpisodeColumns":
        """The log as episodes, with its context in memory even if it came from a folder."""
        from evaluation.report.answers.episodes import EpisodeColumns

        context = log.columns.context
        if log.path.is_dir():
            context = context.compute().set_axis(log.frame.index)
        return EpisodeColumns(
            context=context,
            outcome=log.columns.outcome,
            action=log.columns.action,
            propensity=log.columns.propensity,
            groups=log.columns.groups,
            weight=log.columns.weight,
            anytime=log.columns.anytime,
            redactor=log.columns.redactor,
            episode=log.frame[self.episode],
            step=log.frame[self.step],
            terminal=log.frame.get(self.terminal),
            all_ended=None if self.stopped is None else self.stopped == "ended",
        )
