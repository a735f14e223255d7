"""`cme effect` with an instrument, or with proxies."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from evaluation.cli.options import flag, split
from evaluation.cli.running import running
from evaluation.tables import ReadOptions

if TYPE_CHECKING:
    import pandas as pd

Instrument = Annotated[
    list[str] | None, flag("COLS", "Columns that move the outcome only through the treatment.")
]
TreatmentProxy = Annotated[
    list[str] | None, flag("COLS", "Measures of a hidden cause that do not move the outcome.")
]
OutcomeProxy = Annotated[
    list[str] | None, flag("COLS", "Measures of a hidden cause that the treatment does not move.")
]
Doses = Annotated[
    str | None, flag("LIST", "With an instrument or proxies: where to give the dose curve.")
]
Shift = Annotated[
    float | None, flag("AMOUNT", "With an instrument or proxies: add this to everyone's dose.")
]

CURVE_QUANTILES = [0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95]  # of the logged doses, without --doses
FEW_DOSES = 50  # so few are a menu, and are shown as logged


@dataclass(frozen=True)
class Remedy:
    """The flags that ask for an answer despite a hidden confounder."""

    instrument: list[str] | None
    treatment_proxy: list[str] | None
    outcome_proxy: list[str] | None
    doses: str | None
    shift: float | None

    @property
    def asked(self) -> bool:
        return any(value is not None for value in vars(self).values())

    def roles(self) -> dict[str, list[str]]:
        """The columns for each argument of the estimator's `fit`."""
        names = "instrument", "treatment_proxy", "outcome_proxy"
        roles = {name: split(*given) for name in names if (given := getattr(self, name))}
        for name, columns in roles.items():
            if not columns:
                raise ValueError(f"{_flag(name)} is empty. Name at least one column.")
        if not roles:
            raise ValueError(
                "--doses and --shift go with --instrument, or with proxies. Where nothing is "
                "hidden, use cme evaluate for amounts."
            )
        if "instrument" in roles and len(roles) > 1:
            raise ValueError("Give --instrument or the two kinds of proxy, and not both.")
        if "instrument" not in roles and len(roles) == 1:
            raise ValueError(
                "--treatment-proxy and --outcome-proxy go together: one noisy measure cannot "
                "remove a hidden cause. Give at least one column of each kind."
            )
        return roles

    def curve(self, treatment: "pd.Series", has_doses: bool) -> list[float]:
        if not has_doses:
            if self.doses is not None or self.shift is not None:
                raise ValueError("--doses and --shift need a --treatment of amounts, not levels.")
            return []
        if self.doses is None:
            doses = treatment.quantile(CURVE_QUANTILES, interpolation="nearest")
            if treatment.nunique() > FEW_DOSES:  # to two digits of their spread
                doses = doses.round(1 - math.floor(math.log10(treatment.std())))
            return doses.unique().tolist()
        try:
            return sorted({float(item) for item in split(self.doses) or [""]})
        except ValueError:
            raise ValueError(f"--doses takes numbers, such as 10,20, not {self.doses!r}.") from None


def _flag(argument: str) -> str:
    return "--" + argument.replace("_", "-")


def run(
    path: Path,
    remedy: Remedy,
    *,
    context: Sequence[str] | None,
    treatment: str,
    outcome: str,
    control: str | None,
    groups: str | None,
    weight: str | None,
    minimize: bool,
    unused: Mapping[str, object],
    report: Path | None,
    as_json: bool,
    scheduler: str | None,
    fitting: dict[str, Any],
    reading: ReadOptions,
) -> None:
    """`unused` holds the flags of a plain effect, with what each was given."""
    from cme import InstrumentalEffect, ProximalEffect
    from evaluation.cli import logs, output
    from evaluation.report.instruments import HiddenCauseFindings
    from evaluation.report.logs import LogColumns

    columns = split(*context or ())
    with ExitStack() as stack:
        with running(hold=True) as notes:
            roles = remedy.roles()
            if extra := [name for name, given in unused.items() if given]:
                raise ValueError(f"{extra[0]} does not go with an instrument or proxies. Drop it.")
            flags = {"--context": columns, "--treatment": [treatment], "--outcome": [outcome]}
            flags |= {_flag(name): own for name, own in roles.items()}
            logs.refuse_shared_columns({**flags, "--weight": [weight]})
            output.check_report_path(report, path)

            # Proxies are also context, for the adjusted estimate that they are set against.
            stack.enter_context(logs.cluster(path, scheduler))
            own = [name for names in roles.values() for name in names]
            measured = columns if "instrument" in roles else columns + own
            numeric, extra = [outcome, weight], [treatment, *own]
            known, frame = logs.load(
                path, reading, measured, numeric=numeric, labels=[groups], extra=extra
            )
            X = known[columns] if columns else None
            log = LogColumns(
                X, frame[outcome], frame[treatment], None, frame.get(groups), frame.get(weight)
            )
            given = {name: frame[names] for name, names in roles.items()}

            parameters = {"control": control, "greater_is_better": not minimize, **fitting}
            model: InstrumentalEffect | ProximalEffect
            if "instrument" in roles:
                model = InstrumentalEffect(**parameters)
            else:
                model = ProximalEffect(
                    **{k: v for k, v in parameters.items() if k != "outcome_model"}
                )
            model.fit(
                X, log.outcome, log.action, groups=log.groups, sample_weight=log.weight, **given
            )
            doses = remedy.curve(log.action, model.treatments_ is None)
            findings = HiddenCauseFindings.of(
                model, log, given, known, parameters, doses, remedy.shift
            )
        output.show(findings.summary(), findings.to_dict(), notes, as_json)
        if report:
            named = {
                _flag(k)[2:].replace("-", " ").capitalize(): ", ".join(v) for k, v in roles.items()
            }
            facts = log.facts(path, fitting["random_state"]) | named
            title = f"The effect of {treatment} on {outcome}"
            output.write_report(report, title, findings.summary(), findings.sections, facts, notes)
