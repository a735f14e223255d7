"""The library's errors and warnings, in the command line's terms."""

import shlex
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from evaluation.tables.names import MissingValue, SeveralColumns

if TYPE_CHECKING:
    from cme.errors import Term

FLAGS: ContextVar[Mapping[str, list[Any]]] = ContextVar("flags")
"""Each flag of the command that is running, with the values that it was given."""
FILE_ROWS: ContextVar[Any] = ContextVar("file_rows", default=None)
"""Each analysed row's position in the file, with --counts or where rows were left out."""

_RENAMED = {
    "X": "context",
    "y": "outcome",
    "sample_weight": "weight",
    "random_state": "seed",
    "amount": "shift",
    "max_depth": "tree",
    "guardrails": "guardrail",
}
"""The flags whose names differ from those of the library's arguments."""
_ADVICE = {
    "PARSE_NUMBERS": "Store it as numbers, or pass --categorical",
    "PARSE_DATES": "pass --date-format",
    "MARK_GAPS": "pass it to --missing",
    "AS_DOSES": "pass --action-type continuous",
    "AS_LABELS": "pass --action-type discrete",
    "SAY_HOW_STOPPED": "pass --stopped ended if every episode ended, or --stopped cut if none did",
    "PANEL": "compare their changes as a panel, with cme effect --unit COL --time COL",
    "EVALUATE": "use cme evaluate",
}
"""Each member of `cme.errors.Advice`, as it applies to a file."""


def in_flags(message: str | BaseException) -> str:
    """An error, a warning or a note, with the library's arguments replaced by their flags.

    Only the terms that the library marks are reworded, so the user's own text stays as it is.
    """
    if isinstance(message, SeveralColumns):
        return _one_column_a_flag(message)
    if isinstance(message, MissingValue) and _can_adjust_for_gaps(message.column):
        fix = "If the context and the action explain the gaps, pass --missing-outcome adjust."
        return f"{message} {fix}"
    if isinstance(message, OSError) and hasattr(message, "__notes__"):  # a write that failed
        return " ".join(message.__notes__)
    text = message.args[0] if isinstance(message, BaseException) and message.args else message
    return str(text.worded(_term) if hasattr(text, "worded") else message)


def _one_column_a_flag(error: SeveralColumns) -> str:
    """What to type in place of a list of columns that was given to a flag which takes one."""
    for flag, values in FLAGS.get({}).items():
        if error.text in values:
            each = [f"{flag} {shlex.quote(name)}" for name in error.names]
            if flag == "--by":
                return f"{flag} takes one column. Write {' '.join(each)}."
            return f"{flag} takes one column. Run the command with {', then with '.join(each)}."
    return str(error)


def _can_adjust_for_gaps(column: str) -> bool:
    """Whether the column is the outcome, in a run that could take --missing-outcome adjust."""
    from evaluation.cli.options import split
    from evaluation.cli.scorecards import is_match

    flags = FLAGS.get({})
    if "--missing-outcome" not in flags:
        return False
    patterns = [*flags["--outcome"], *split(*flags["--outcome"])]
    if not any(is_match(column, pattern) for pattern in patterns):
        return False
    return not flags.get("--episode") and not flags.get("--event")


def _term(term: "Term") -> str:
    """One marked part of a message: a row, a piece of advice or an argument."""
    from cme.errors import Advice, Row

    if isinstance(term, Row):
        rows = FILE_ROWS.get()
        return f"data row {1 + (term.position if rows is None else rows[term.position])}"
    if isinstance(term, Advice):
        return _ADVICE[term.name]
    if (term.name, term.value) == ("policy", "tree"):
        return "--tree"
    flag = f"--{_RENAMED.get(term.name, term.name)}".replace("_", "-")
    if flag == "--time" and FLAGS.get({}).get("--event"):  # the time to an event is the outcome
        flag = "--outcome"
    if term.name == "policy" or flag not in FLAGS.get({}):  # a policy has three flags
        return str(term)
    if term.column is not None:
        return f"Column {term.column!r} of {flag}"
    return flag if term.value is None else f"{flag} {shlex.quote(term.value)}"
