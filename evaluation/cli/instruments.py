"""The flags with which `cme effect` allows for a hidden confounder: an instrument, or proxies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from evaluation.cli.options import as_flag, flag, given_flags, split
from evaluation.cli.roles import ReadAs, Role

if TYPE_CHECKING:
    import pandas as pd

CURVE_QUANTILES = [0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95]
"""Without --doses, the curve is given at these quantiles of the logged doses."""
FEW_DOSES = 50
"""Up to this many different doses are shown as logged. More are rounded."""


@dataclass(frozen=True, kw_only=True)
class HiddenConfounderFlags:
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
    def given(self) -> bool:
        return bool(given_flags(self))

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
        if unused:
            raise ValueError(f"{unused[0]} does not go with an instrument or proxies. Drop it.")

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

    def curve_doses(self, treatment: "pd.Series", is_amount: bool) -> list[float]:
        """Where to give the dose-response curve. A treatment of levels has none."""
        import numpy as np

        from evaluation.report.disclosure import LoggedValues

        if not is_amount:
            if self.doses is not None or self.shift is not None:
                raise ValueError("--doses and --shift need a --treatment of amounts, not levels.")
            return []
        if self.doses is None:
            quantiles = treatment.quantile(CURVE_QUANTILES, interpolation="nearest")
            doses = LoggedValues(treatment).top_coded(quantiles)
            if treatment.nunique() > FEW_DOSES:  # to two digits of their standard deviation
                doses = doses.round(1 - math.floor(math.log10(treatment.std())))
            return list(np.unique(doses).tolist())
        try:
            return sorted({float(item) for item in split(self.doses) or [""]})
        except ValueError:
            raise ValueError(f"--doses takes numbers, such as 10,20, not {self.doses!r}.") from None
