"""`cme effect`."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evaluation.cli import instruments, options
from evaluation.cli.options import flag, split
from evaluation.cli.running import running
from evaluation.tables import ReadOptions
from evaluation.tables.names import SeveralColumns

if TYPE_CHECKING:
    import pandas as pd

MAX_LEVELS = 50
MAX_NUMBERED_SUBGROUPS = 12
QUANTILES = [0.1, 0.25, 0.5, 0.75, 0.9]


def effect(
    path: options.LogPath,
    *,
    context: options.OptionalContext = None,
    treatment: Annotated[
        str, flag("COL", "The column of treatments; with several, each mix is an arm.")
    ],
    outcome: options.Outcome,
    control: Annotated[
        str | None,
        typer.Option(
            "--control",
            "--baseline",
            metavar="LEVEL",
            help="The level to compare against. By default the first, sorted.",
        ),
    ] = None,
    estimand: Annotated[
        str, flag("NAME", "ate (the default) averages over everyone, and att over the treated.")
    ] = "ate",
    propensity: options.Propensity = None,
    groups: options.Groups = None,
    weight: options.Weight = None,
    missing_outcome: options.MissingOutcome = "refuse",
    randomized: Annotated[
        bool, typer.Option("--randomized", help="The treatment was assigned at random.")
    ] = False,
    by: Annotated[
        list[str] | None, flag("COL", "Also give the effect in each subgroup. Repeatable.")
    ] = None,
    quantiles: Annotated[
        str | None, flag("LIST", "Where to compare the distributions, such as 0.1,0.5,0.9.")
    ] = None,
    instrument: instruments.Instrument = None,
    treatment_proxy: instruments.TreatmentProxy = None,
    outcome_proxy: instruments.OutcomeProxy = None,
    doses: instruments.Doses = None,
    shift: instruments.Shift = None,
    minimize: options.Minimize = False,
    report: options.Report = None,
    as_json: options.Json = False,
    scheduler: options.Scheduler = None,
    fitting: dict[str, Any],
    reading: ReadOptions,
) -> None:
    """Estimate a treatment's effect on the whole distribution."""
    remedy = instruments.Remedy(instrument, treatment_proxy, outcome_proxy, doses, shift)
    if remedy.asked:
        unused = {
            "--by": by,
            "--quantiles": quantiles,
            "--propensity": propensity,
            "--estimand": estimand != "ate",
            "--randomized": randomized,
            "--missing-outcome": missing_outcome != "refuse",
        }
        return instruments.run(
            path, remedy, context=context, treatment=treatment, outcome=outcome, control=control,
            groups=groups, weight=weight, minimize=minimize, unused=unused, report=report,
            as_json=as_json, scheduler=scheduler, fitting=fitting, reading=reading,
        )  # fmt: skip

    from cme import TreatmentEffect
    from cme.data.columns import combined
    from evaluation.cli import logs, output
    from evaluation.report.effects import EffectFindings
    from evaluation.report.logs import LogColumns

    columns, by = split(*context or []), by or []
    with ExitStack() as stack:
        with running(hold=True) as notes:
            if estimand not in ("ate", "att"):
                raise ValueError(f"--estimand takes ate or att, not {estimand!r}.")
            logs.require_context(columns, randomized)
            levels = None if quantiles is None else _levels(quantiles)
            gaps = [outcome] if options.adjusts(missing_outcome) else []
            output.check_report_path(report, path)
            stack.enter_context(logs.cluster(path, scheduler))

            def load(names: Sequence[str]) -> tuple[Any, "pd.DataFrame"]:
                roles = {"--treatment": names, "--outcome": [outcome]}
                logs.refuse_shared_columns(
                    {"--context": columns, **roles, "--propensity": [propensity]}
                )
                logs.refuse_shared_columns({"--by": by, **roles})
                logs.refuse_shared_columns({**roles, "--weight": [weight]})
                numeric, labels = [outcome, propensity, weight], [*names, groups]
                return logs.load(
                    path, reading, columns, numeric=numeric, labels=labels, extra=by, gaps=gaps
                )

            try:  # one column, even if its name holds a comma
                X, frame = load([treatment])
                given = frame[treatment]
            except SeveralColumns as several:
                if several.text != treatment:
                    raise
                X, frame = load(several.names)
                given = combined(frame[list(several.names)], "treatment").rename(treatment)
            y = frame[outcome]
            log = LogColumns(
                X, y, given, frame.get(propensity), frame.get(groups), frame.get(weight), randomized
            )
            if given.nunique() > min(MAX_LEVELS, max(len(given) // 2, 5)):
                raise ValueError(
                    f"--treatment has {given.nunique():,} levels in {len(given):,} rows, too many "
                    f"(the limit is {MAX_LEVELS}). Merge some or, for amounts, use cme evaluate."
                )
            subgroups = [_subgroups(frame[name]) for name in by]
            if levels is None:  # where one value fills most rows, most quantiles are that value
                varied = y.nunique() > 2 and y.value_counts(normalize=True).iloc[0] < 0.9
                levels = QUANTILES if varied else []

            model = TreatmentEffect(
                estimand,
                control,
                greater_is_better=not minimize,
                missing_outcome=missing_outcome,
                **fitting,
            )
            model.fit(X, y, given, log.propensity, log.groups, log.weight, randomized)
            findings = EffectFindings.of(model, log, levels, subgroups)
            data = findings.to_dict()
        output.show(findings.summary(), data, notes, as_json)
        if report:
            from evaluation.report.contents import effect_sections

            seed, title = fitting["random_state"], f"The effect of {treatment} on {outcome}"
            sections, facts = partial(effect_sections, findings, seed), log.facts(path, seed)
            output.write_report(
                report, title, findings.summary(sensitivity=False), sections, facts, notes
            )


def _levels(text: str) -> list[float]:
    problem = f"--quantiles takes numbers between 0 and 1, such as 0.1,0.5,0.9, not {text!r}."
    try:
        levels = sorted({float(item) for item in split(text)})
    except ValueError:
        raise ValueError(problem) from None
    if not all(0 < level < 1 for level in levels):
        raise ValueError(problem)
    return levels


def _subgroups(column: "pd.Series") -> "pd.Series":
    """A label for each row: its value or, among many numbers or dates, its quarter of them."""
    import pandas as pd

    from cme.data.columns import label_text
    from cme.designs.one_step.effects import MAX_SUBGROUPS
    from evaluation.report.wording import exact

    if column.dtype.kind in "iufM" and column.nunique() > MAX_NUMBERED_SUBGROUPS:
        edges = column.quantile([0.25, 0.5, 0.75], interpolation="lower").unique()
        quarter = pd.Series(edges.searchsorted(column), column.index).where(column.notna())
        ranges = column.groupby(quarter).agg(["min", "max"])
        text = "{:%Y-%m-%d}".format if column.dtype.kind == "M" else exact
        names = {
            key: f"{number}: {text(low)} to {text(high)}"
            for number, (key, low, high) in enumerate(ranges.itertuples(), 1)
        }
        column = quarter.map(names).rename(column.name)
    if column.nunique(dropna=False) > MAX_SUBGROUPS:
        raise ValueError(f"--by has over {MAX_SUBGROUPS} levels. Merge some of them in the file.")
    if column.hasnans:
        texts = ["(missing)" if pd.isna(value) else label_text(value) for value in column]
        return pd.Series(texts, column.index, name=column.name)
    return column
