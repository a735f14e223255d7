"""The flags with which `cme effect` reads times to an event, or a panel."""

from dataclasses import dataclass
from typing import Annotated

from evaluation.cli.options import check_choice, flag, given_flags
from evaluation.cli.roles import Role


@dataclass(frozen=True, kw_only=True)
class SurvivalFlags:
    """With these, --outcome is the time to an event or to censoring."""

    event: Annotated[
        str | None,
        flag("COL", "--outcome is a time, and this is 0 if it was censored, or else its cause."),
    ] = None
    horizon: Annotated[
        float | None, flag("TIME", "With --event: compare the arms up to this time.")
    ] = None

    @property
    def given(self) -> bool:
        return bool(given_flags(self))

    def check(self) -> None:
        if self.event is None:
            raise ValueError(
                "--horizon goes with --event, the column that tells events from censoring."
            )
        if self.horizon is None:
            raise ValueError(
                "--event needs --horizon: the time up to which the arms are compared, in the unit "
                "of --outcome."
            )

    def roles(self) -> list[Role]:
        return [Role.single("--event", self.event, "number")]


@dataclass(frozen=True, kw_only=True)
class PanelFlags:
    """With these, each row is a unit in a period, and --treatment says if it has started."""

    unit: Annotated[
        str | None, flag("COL", "The log is a panel of these units: difference in differences.")
    ] = None
    controls: Annotated[
        str | None, flag("WHICH", "With --unit: not_yet (the default) treated, or never treated.")
    ] = None

    @property
    def given(self) -> bool:
        return bool(given_flags(self))

    def check(self, time: str | None) -> None:
        """`time` is the column of --time."""
        if self.unit is None:
            raise ValueError("--controls goes with --unit. To name the control arm, use --control.")
        if time is None:
            raise ValueError("--unit needs --time: the column with each row's period.")
        check_choice("--controls", self.controls or "not_yet", ["not_yet", "never"])

    def roles(self) -> list[Role]:
        return [Role.single("--unit", self.unit, "label")]
