"""The flags that `cme effect`, `cme evaluate` and `cme learn` have in common."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from evaluation.cli import options, vw
from evaluation.cli.episodes import EpisodeFlags
from evaluation.cli.options import FitFlags, ModelFlags, flag, split
from evaluation.cli.pipeline import Command
from evaluation.cli.roles import Role, Roles

if TYPE_CHECKING:
    from evaluation.cli.logs import LoadedLog


@dataclass(kw_only=True)
class EstimatorCommand(Command):
    """A command that fits one of `cme`'s estimators. Its flags say how the log came about.

    Attributes:
        is_vw: Whether `check_flags` found a Vowpal Wabbit log. It is no flag.
    """

    propensity: Annotated[
        str | None, flag("COL", "The logger's probability of the action that each row got.")
    ] = None
    groups: Annotated[
        str | None, flag("COL", "Labels rows that are dependent, such as one user's.")
    ] = None
    weight: Annotated[
        str | None, flag("COL", "A survey's weights. They add no evidence: for that, see --counts.")
    ] = None
    counts: Annotated[
        str | None, flag("COL", "For a table of cell counts: the number of people in each row.")
    ] = None
    time: Annotated[
        str | None, flag("COL", "Each row's date or period. It is adjusted for, if the log drifts.")
    ] = None
    ignore_date: Annotated[
        list[str] | None,
        flag("COLS", "Date columns recorded after the action, which need no check. Repeatable."),
    ] = None
    allowed: options.Allowed = None
    scheduler: Annotated[str | None, flag("ADDRESS", "A Dask scheduler, for a Parquet folder.")] = (
        None
    )
    fitting: ModelFlags
    is_vw: bool = field(default=False, init=False)

    @property
    def is_anytime(self) -> bool:
        return isinstance(self.fitting, FitFlags) and self.fitting.anytime

    def _roles(self, *, others: list[Role], **own: Any) -> Roles:
        """The roles of these flags, with a command's `others` and its `own` fields of `Roles`."""
        return Roles(
            propensity=self.propensity,
            groups=self.groups,
            weight=self.weight,
            counts=self.counts,
            allowed=self.allowed,
            ignored_dates=split(*self.ignore_date or []),
            others=[Role.single("--time", self.time, "any"), *others],
            **own,
        )

    def load(self, roles: Roles, until_reported: ExitStack) -> "LoadedLog":
        from evaluation.cli import logs

        until_reported.enter_context(logs.cluster(self.path, self.scheduler))
        return logs.load(self.path, self.reading, roles, anytime=self.is_anytime, is_vw=self.is_vw)


@dataclass(kw_only=True)
class PolicyCommand(EstimatorCommand):
    """A command about policies, whose actions may be labels or doses, in episodes or not."""

    path: options.DecisionLogPath
    action: Annotated[
        str, flag("COL", "The column of actions; several, for a vector of doses.")
    ] = ""
    outcome: options.Outcome = ""
    action_type: Annotated[str, flag("TYPE", "auto (the default), discrete or continuous.")] = (
        "auto"
    )
    episodes: EpisodeFlags

    @property
    def _action_type(self) -> str:
        """--action-type, checked. Several columns of --action are always doses."""
        n_columns = len(split(self.action))
        if self.action_type not in ("auto", "discrete", "continuous"):
            raise ValueError(
                f"--action-type takes auto, discrete or continuous, not {self.action_type!r}. "
                "Slates are evaluated from Python."
            )
        if n_columns == 0 or (n_columns > 1 and self.action_type == "discrete"):
            raise ValueError("--action takes one column, or several for continuous doses.")
        return "continuous" if n_columns > 1 else self.action_type

    @property
    def _action_role(self) -> Role:
        are_doses = self._action_type == "continuous"
        return Role("--action", split(self.action), "number" if are_doses else "label")

    def _note_vw_log(self) -> None:
        """Set `is_vw` and, for such a log, the flags that it has no need of."""
        self.is_vw = vw.is_vw_log(self)
        if self.is_vw:
            self.action, self.outcome, self.action_type = vw.ACTION, vw.REWARD, "discrete"
