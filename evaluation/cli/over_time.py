"""`cme effect` on times to an event, and on a panel: the flags, and the fits that they ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from evaluation.cli.options import OptionalFlags, check_choice, flag
from evaluation.cli.roles import Role

if TYPE_CHECKING:
    import pandas as pd

    from evaluation.cli.logs import LoadedLog
    from evaluation.report.answers.panels import PanelFindings
    from evaluation.report.answers.survival import SurvivalFindings


@dataclass(frozen=True, kw_only=True)
class SurvivalFlags(OptionalFlags):
    """With these, --outcome is the time to an event or to censoring."""

    event: Annotated[
        str | None,
        flag("COL", "--outcome is a time, and this is 0 if it was censored, or else its cause."),
    ] = None
    horizon: Annotated[
        float | None, flag("TIME", "With --event: compare the arms up to this time.")
    ] = None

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

    def facts(self) -> dict[str, str]:
        """The flags, as a report lists them."""
        return {"Event": str(self.event), "Horizon": f"{self.horizon:g}"}

    def findings(
        self, log: "LoadedLog", *, parameters: Mapping[str, Any], by: "Sequence[pd.Series]"
    ) -> "SurvivalFindings":
        """The effect of each level on the time to an event. `by` labels some subgroups."""
        from cme import SurvivalEffect
        from evaluation.cli.dates import with_survival_date_checks
        from evaluation.report.answers.survival import SurvivalFindings
        from evaluation.report.privacy.disclosure import refuse_rare_levels

        columns, event = log.columns, log.frame[self.event]
        refuse_rare_levels("--treatment", columns.action[columns.informative])
        model = SurvivalEffect(self.horizon, **parameters)
        model.fit(
            columns.context,
            columns.outcome,
            event=event,
            treatment=columns.action,
            groups=columns.groups,
            sample_weight=columns.weight,
            randomized=columns.randomized,
        )
        columns = with_survival_date_checks(log, model)
        return SurvivalFindings.of(model, log=columns, event=event, by=by)


@dataclass(frozen=True, kw_only=True)
class PanelFlags(OptionalFlags):
    """With these, each row is a unit in a period, and --treatment says if it has started."""

    unit: Annotated[
        str | None, flag("COL", "The log is a panel of these units: difference in differences.")
    ] = None
    controls: Annotated[
        str | None, flag("WHICH", "With --unit: not_yet (the default) treated, or never treated.")
    ] = None

    def check(self, time: str | None) -> None:
        """`time` is the column of --time."""
        if self.unit is None:
            raise ValueError("--controls goes with --unit. To name the control arm, use --control.")
        if time is None:
            raise ValueError("--unit needs --time: the column with each row's period.")
        check_choice("--controls", self.controls or "not_yet", ["not_yet", "never"])

    def roles(self) -> list[Role]:
        return [Role.single("--unit", self.unit, "label")]

    def facts(self) -> dict[str, str]:
        """The flags, as a report lists them."""
        return {"Unit": str(self.unit)}

    def findings(self, log: "LoadedLog", *, parameters: Mapping[str, Any]) -> "PanelFindings":
        """The effect on the treated, by difference in differences."""
        from cme import PanelEffect
        from evaluation.report.answers.panels import PanelFindings

        columns = log.columns
        model = PanelEffect(controls=self.controls or "not_yet", **parameters)
        model.fit(
            columns.context,
            columns.outcome,
            treatment=columns.action,
            unit=log.frame[self.unit],
            time=columns.time,
            groups=columns.groups,
            sample_weight=columns.weight,
        )
        return PanelFindings.of(model, log=columns)
