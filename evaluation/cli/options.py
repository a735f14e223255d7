"""The arguments and flags that commands share.

A parameter whose type is a dataclass, such as `fitting: FitFlags`, stands for a group of flags: one
for each field. The command receives the group as one value.
"""

import csv
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from evaluation.cli.running import complain
from evaluation.tables import ReadOptions

OPTIONAL_NAME = "[NAME]"
"""A flag with this metavar may stand bare, and then gets the empty text."""


def flag(metavar: str, text: str) -> Any:
    """A flag whose value is shown as `metavar` in the help, beside `text`."""
    return typer.Option(metavar=metavar, help=text, show_default=False)


_FORMATS = "A CSV, Parquet, Feather, JSON, Excel, Stata, SPSS or SAS file, or a Parquet folder."
_OR_VW = "Or a Vowpal Wabbit log, which needs no --context, --action or --outcome."
LogPath = Annotated[Path, typer.Argument(metavar="LOG", help=_FORMATS)]
DecisionLogPath = Annotated[Path, typer.Argument(metavar="LOG", help=f"{_FORMATS} {_OR_VW}")]
KNOWN_BEFORE = "Columns known before the action, separated by commas."
OptionalContext = Annotated[
    list[str] | None, flag("COLS", f"{KNOWN_BEFORE} Needed unless --randomized.")
]
Outcome = Annotated[str, flag("COL", "The column of outcomes.")]
Outcomes = Annotated[
    str, flag("COLS", "The column of outcomes. Several, or a pattern with *, give a scorecard.")
]
GroupsBefore = Annotated[
    str | None, flag("TEXT", "A group is the part of --groups before this text: 309 in 309_12.")
]
Allowed = Annotated[
    str | None,
    flag("PREFIX", "Columns named PREFIX and an action, true or 1 where it was open to the row."),
]
MissingOutcome = Annotated[
    str, flag("RULE", "refuse (the default), or adjust for outcomes that are missing at random.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
Seed = Annotated[int, typer.Option(metavar="N", min=0, max=2**32 - 1, help="Fixes every draw.")]


def split(*lists: str) -> list[str]:
    """The items of comma-separated lists, once each. An item with a comma goes in double quotes."""
    rows = csv.reader((text.replace("\n", " ") for text in lists), skipinitialspace=True)
    return list(dict.fromkeys(item.strip() for row in rows for item in row if item.strip()))


def as_flag(argument: str) -> str:
    """The flag for an argument or a field: `safe_action` gives `--safe-action`."""
    return "--" + argument.replace("_", "-")


def given_flags(flags: Any, names: Sequence[str] | None = None) -> list[str]:
    """The flags of a dataclass that are not at their defaults, among `names` or among all."""
    return [
        as_flag(field.name)
        for field in fields(flags)
        if (names is None or field.name in names) and getattr(flags, field.name) != field.default
    ]


@dataclass(frozen=True)
class OptionalFlags:
    """A group of flags that, if any is given, calls for another kind of analysis."""

    @property
    def given(self) -> bool:
        return bool(given_flags(self))


def refuse_unused(unused: Sequence[str], *, beside: str) -> None:
    """Refuse flags that were given, though they mean nothing `beside` some other."""
    if unused:
        raise ValueError(f"{unused[0]} does not go with {beside}. Drop it.")


def number_list(flag: str, text: str, *, example: str) -> list[float]:
    """The distinct finite numbers of a comma-separated list, in order."""
    try:
        numbers = sorted({float(item) for item in split(text)})
        if all(map(math.isfinite, numbers)):
            return numbers
    except ValueError:
        pass
    raise ValueError(f"{flag} takes numbers, such as {example}, not {text!r}.")


def check_choice(flag: str, value: str, choices: Sequence[str]) -> None:
    """Refuse a value that is none of the flag's choices."""
    if value not in choices:
        raise ValueError(f"{flag} takes {', '.join(choices[:-1])} or {choices[-1]}, not {value!r}.")


def require(flag: str, advice: str = "") -> NoReturn:
    """End the command with the usage error for a flag that is missing."""
    complain(f"Missing option '{flag}'. {advice}".strip())
    raise typer.Exit(2)


def require_context(columns: Sequence[str], randomized: bool = False) -> None:
    """End the command with a usage error if it has no context and the log is no experiment."""
    if not columns and not randomized:
        require(
            "--context",
            "Name the columns that were known before the action or, for an A/B test, pass "
            "--randomized.",
        )


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """How the models are fitted."""

    outcome_model: Annotated[str, flag("MODEL", "auto (the default), kernel or boosting.")] = "auto"
    device: Annotated[str | None, flag("NAME", "cpu (the default) or cuda.")] = None
    memory_limit: Annotated[
        str | None, flag("SIZE", "Memory for features kept between passes, such as 2GB.")
    ] = None
    seed: Seed = 0

    def __post_init__(self) -> None:
        check_choice("--outcome-model", self.outcome_model, ["auto", "kernel", "boosting"])
        if self.device is not None:
            check_choice("--device", self.device, ["cpu", "cuda"])

    @property
    def parameters(self) -> dict[str, Any]:
        """These flags as parameters of `PolicyEvaluator`, `TreatmentEffect` and their like."""
        return {
            "outcome_model": self.outcome_model,
            "device": self.device,
            "memory_limit": self.memory_limit,
            "random_state": self.seed,
        }


@dataclass(frozen=True, kw_only=True)
class FitFlags(ModelFlags):
    """How the models are fitted, and whether the same question is put again as the log grows."""

    anytime: Annotated[
        bool,
        typer.Option("--anytime", help="Intervals and verdicts that hold however often you look."),
    ] = False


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
    """`ReadOptions` from its flags."""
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


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer must see it, with each group of flags replaced by its members."""
    parameters: list[inspect.Parameter] = []
    builders: dict[str, Callable[..., Any]] = {}
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        group: Any = parameter.annotation
        if is_dataclass(group) and callable(group):
            builders[name] = _reading if group is ReadOptions else group
            parameters += inspect.signature(builders[name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def expanded(**flags: Any) -> None:
        for name, build in builders.items():
            members = {member: flags.pop(member) for member in inspect.signature(build).parameters}
            try:
                flags[name] = build(**members)
            except ValueError as error:
                raise typer.BadParameter(str(error)) from None
        command(**flags)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
