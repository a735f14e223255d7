"""The arguments and flags that commands share.

A command that has a parameter `reading` or `fitting` gets that whole group of flags, and receives
them as one value.
"""

import csv
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from evaluation.tables import ReadOptions

OPTIONAL_NAME = "[NAME]"
"""A flag with this metavar may stand bare, and then gets the empty text."""


def flag(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


LogPath = Annotated[
    Path,
    typer.Argument(
        metavar="LOG",
        help="A CSV, TSV, Parquet, Feather, Stata, JSON or .xlsx file, or a Parquet folder.",
    ),
]
Context = Annotated[
    list[str], flag("COLS", "Columns known before the action, separated by commas.")
]
OptionalContext = Annotated[
    list[str] | None,
    flag(
        "COLS", "Columns known before the action, separated by commas. Needed unless --randomized."
    ),
]
Outcome = Annotated[str, flag("COL", "The column of outcomes.")]
Propensity = Annotated[
    str | None, flag("COL", "The logger's probability of the action that each row got.")
]
Groups = Annotated[str | None, flag("COL", "Labels rows that are dependent, such as one user's.")]
Weight = Annotated[str | None, flag("COL", "How many people each row stands for.")]
MissingOutcome = Annotated[
    str, flag("RULE", "refuse (the default), or adjust for outcomes that are missing at random.")
]
Minimize = Annotated[bool, typer.Option("--minimize", help="Lower outcomes are better.")]
Report = Annotated[Path | None, flag("FILE.html", "Also write a self-contained report.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
Seed = Annotated[int, typer.Option(metavar="N", min=0, max=2**32 - 1, help="Fixes every draw.")]
Scheduler = Annotated[str | None, flag("ADDRESS", "A Dask scheduler, for a Parquet folder.")]


def split(*lists: str) -> list[str]:
    """The items of comma-separated lists, once each. An item with a comma goes in double quotes."""
    rows = csv.reader((text.replace("\n", " ") for text in lists), skipinitialspace=True)
    return list(dict.fromkeys(item.strip() for row in rows for item in row if item.strip()))


def adjusts(missing_outcome: str) -> bool:
    """Whether --missing-outcome lets the outcome have gaps."""
    if missing_outcome not in ("refuse", "adjust"):
        raise ValueError(f"--missing-outcome takes refuse or adjust, not {missing_outcome!r}.")
    return missing_outcome == "adjust"


def _fitting(
    outcome_model: Annotated[
        str, flag("MODEL", "auto (the default), kernel or boosting.")
    ] = "auto",
    device: Annotated[str | None, flag("NAME", "cpu (the default) or cuda.")] = None,
    memory_limit: Annotated[
        str | None, flag("SIZE", "Memory for features kept between passes, such as 2GB.")
    ] = None,
    seed: Seed = 0,
) -> dict[str, Any]:
    """The parameters that `PolicyEvaluator` and `TreatmentEffect` share."""
    if outcome_model not in ("auto", "kernel", "boosting"):
        raise ValueError(f"--outcome-model takes auto, kernel or boosting, not {outcome_model!r}.")
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"--device takes cpu or cuda, not {device!r}.")
    return {
        "outcome_model": outcome_model,
        "device": device,
        "memory_limit": memory_limit,
        "random_state": seed,
    }


def _reading(
    encoding: Annotated[str, flag("NAME", "The file's encoding, if not UTF-8.")] = "utf-8",
    delimiter: Annotated[str | None, flag("CHAR", "The character between cells.")] = None,
    decimal: Annotated[str | None, flag("MARK", "The decimal mark: . or ,")] = None,
    thousands: Annotated[str | None, flag("MARK", "The mark between groups of digits.")] = None,
    missing: Annotated[list[str] | None, flag("TEXT", "A spelling of a gap. Repeatable.")] = None,
    categorical: Annotated[
        list[str] | None, flag("COL", "A column to keep as text. Repeatable.")
    ] = None,
    skip_rows: Annotated[int | None, flag("N", "Lines above the header.")] = None,
    skip_footer: Annotated[int | None, flag("N", "Rows of totals or notes at the end.")] = None,
    sheet: Annotated[str | None, flag("NAME", "The sheet of a workbook.")] = None,
    date_format: Annotated[str | None, flag("FORMAT", "Dates' format, such as %d/%m/%y.")] = None,
) -> ReadOptions:
    return ReadOptions(
        encoding=encoding,
        delimiter=delimiter,
        decimal=decimal,
        thousands=thousands,
        missing=missing or (),
        categorical=categorical or (),
        skip_rows=skip_rows,
        skip_footer=skip_footer,
        sheet=sheet,
        date_format=date_format,
    )


_GROUPS: dict[str, Callable[..., Any]] = {"fitting": _fitting, "reading": _reading}


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer sees it, with each group's parameter replaced by the group's flags."""
    own = dict(inspect.signature(command, eval_str=True).parameters)
    groups = {
        name: inspect.signature(build).parameters
        for name, build in _GROUPS.items()
        if own.pop(name, None)
    }

    @functools.wraps(command)
    def expanded(**flags: Any) -> None:
        for name, members in groups.items():
            try:
                flags[name] = _GROUPS[name](**{member: flags.pop(member) for member in members})
            except ValueError as error:
                raise typer.BadParameter(str(error)) from None
        command(**flags)

    every = [*own.values(), *(flag for members in groups.values() for flag in members.values())]
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in every]
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
