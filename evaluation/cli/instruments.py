"""`cme effect` despite a hidden confounder: the flags of an instrument or proxies, and the fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from evaluation.cli.options import OptionalFlags, as_flag, flag, number_list, refuse_unused, split
from evaluation.cli.roles import ReadAs, Role

if TYPE_CHECKING:
    import pandas as pd

    from evaluation.cli.logs import LoadedLog
    from evaluation.report.answers.instruments import HiddenCauseFindings

CURVE_QUANTILES = [0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95]
"""Without --doses, the curve is given at these quantiles of the logged doses."""


@dataclass(frozen=True, kw_only=True)
class HiddenConfounderFlags(OptionalFlags):
    """The columns that identify the effect, and for a treatment of amounts, what to ask of it."""

    instrument: Annotated[
        list[str] | None, flag("COLS", "Columns that move the outcome only through the treatment.")
    ] = None
    treatment_proxy: Annotated[
        list[str] | None, flag("COLS", "Measures of a hidden cause that do not move the outcome.")
    ] = None
    outcome_proxy: Annotated[
        list[str] | None,
        flag("COLS", "Measures of a hidden cause that the treatment does not move."),
    ] = None
    doses: Annotated[
        str | None, flag("LIST", "With an instrument or proxies: where to give the dose curve.")
    ] = None
    shift: Annotated[
        float | None, flag("AMOUNT", "With an instrument or proxies: add this to everyone's dose.")
    ] = None

    @property
    def columns(self) -> dict[str, list[str]]:
        """The names of the columns, by the argument of the estimator's `fit` that takes them."""
        lists = {
            "instrument": self.instrument,
            "treatment_proxy": self.treatment_proxy,
            "outcome_proxy": self.outcome_proxy,
        }
        return {argument: split(*texts) for argument, texts in lists.items() if texts}

    def check(self, unused: Sequence[str]) -> None:
        """`unused` lists the flags that were given, but apply only where nothing is hidden."""
        for argument, names in self.columns.items():
            if not names:
                raise ValueError(f"{as_flag(argument)} is empty. Name at least one column.")
        if not self.columns:
            raise ValueError(
                "--doses and --shift go with --instrument, or with proxies. Where nothing is "
                "hidden, use cme evaluate for amounts."
            )
        if self.instrument and (self.treatment_proxy or self.outcome_proxy):
            raise ValueError("Give --instrument or the two kinds of proxy, and not both.")
        if bool(self.treatment_proxy) != bool(self.outcome_proxy):
            raise ValueError(
                "--treatment-proxy and --outcome-proxy go together: one noisy measure cannot "
                "remove a hidden cause. Give at least one column of each kind."
            )
        refuse_unused(unused, beside="an instrument or proxies")

    def roles(self) -> list[Role]:
        """Proxies are covariates too, for the adjusted estimate that they are compared with."""
        read_as: ReadAs = "any" if self.instrument else "covariate"
        return [Role(as_flag(argument), names, read_as) for argument, names in self.columns.items()]

    def facts(self) -> dict[str, str]:
        """The columns, as a report lists them."""
        return {
            argument.replace("_", " ").capitalize(): ", ".join(names)
            for argument, names in self.columns.items()
        }

    def findings(
        self,
        log: "LoadedLog",
        *,
        parameters: Mapping[str, Any],
        missing_outcome: str,
        by: "Sequence[pd.Series]",
    ) -> "HiddenCauseFindings":
        """The effect by the instrument or the proxies, beside the estimates that use neither."""
        from cme import InstrumentalEffect, ProximalEffect
        from evaluation.cli.dates import with_two_stage_date_checks
        from evaluation.report.answers.instruments import HiddenCauseFindings
        from evaluation.report.answers.simpler_methods import simpler_methods
        from evaluation.report.privacy.disclosure import refuse_rare_levels

        columns = log.columns
        identifying = {role: log.frame[names] for role, names in self.columns.items()}
        model: InstrumentalEffect | ProximalEffect
        if self.instrument:
            model = InstrumentalEffect(missing_outcome=missing_outcome, **parameters)
        else:
            own = {name: value for name, value in parameters.items() if name != "outcome_model"}
            model = ProximalEffect(missing_outcome=missing_outcome, **own)
        model.fit(
            columns.context,
            columns.outcome,
            treatment=columns.action,
            groups=columns.groups,
            sample_weight=columns.weight,
            **identifying,
        )
        doses = self._curve_doses(columns.action, is_amount=model.treatments_ is None)
        if model.treatments_ is not None:
            refuse_rare_levels("--treatment", columns.action[columns.informative])
        for _, instrument in identifying.get("instrument", {}).items():
            if instrument.nunique() == 2:  # its own effect is given too
                refuse_rare_levels("--instrument", instrument[columns.informative])
        simpler = simpler_methods(
            model,
            log=columns,
            identifying=identifying,
            covariates=log.covariates,
            parameters=parameters,
        )
        return HiddenCauseFindings.of(
            model,
            log=with_two_stage_date_checks(log, model, instrument=identifying.get("instrument")),
            identifying=identifying,
            simpler=simpler,
            doses=doses,
            shift=self.shift,
            by=by,
        )

    def _curve_doses(self, treatment: "pd.Series", *, is_amount: bool) -> list[float]:
        """Where to give the dose-response curve. A treatment of levels has none."""
        from evaluation.report.privacy.disclosure import LoggedValues

        if not is_amount:
            if self.doses is not None or self.shift is not None:
                raise ValueError("--doses and --shift need a --treatment of amounts, not levels.")
            return []
        if self.doses is None:
            return list(LoggedValues(treatment).quantiles(CURVE_QUANTILES).tolist())
        return number_list("--doses", self.doses, example="10,20")
