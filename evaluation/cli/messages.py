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

_RENAMED = {
    "X": "context",
    "y": "outcome",
    "sample_weight": "weight",
    "random_state": "seed",
    "amount": "shift",
    "max_depth": "tree",
}
_ADVICE = {
    "PARSE_NUMBERS": "Store it as numbers, or pass --categorical",
    "PARSE_DATES": "pass --date-format",
    "MARK_GAPS": "pass it to --missing",
    "AS_DOSES": "pass --action-type continuous",
    "AS_LABELS": "pass --action-type discrete",
    "EVALUATE": "use cme evaluate",
}


def in_flags(message: str | BaseException) -> str:
    """Only the terms that the library marks are reworded, so the user's own text stays."""
    if isinstance(message, SeveralColumns):
        for flag in (flag for flag, given in FLAGS.get({}).items() if message.text in given):
            each = [f"{flag} {shlex.quote(name)}" for name in message.names]
            if flag == "--by":
                return f"{flag} takes one column. Write {' '.join(each)}."
            runs = ", then with ".join(each)
            return f"{flag} takes one column. Run the command with {runs}."
    if isinstance(message, MissingValue):
        flags = FLAGS.get({})
        adjustable = "--missing-outcome" in flags and message.column in flags["--outcome"]
        adjustable &= not any(map(flags.get, ("--episode", "--instrument", "--outcome-proxy")))
        fix = " If the context and the action explain the gaps, pass --missing-outcome adjust."
        return f"{message}{fix * adjustable}"
    text = message.args[0] if isinstance(message, BaseException) and message.args else message
    return str(text.worded(_term) if hasattr(text, "worded") else message)


def _term(term: "Term") -> str:
    from cme.errors import Advice, Row

    if isinstance(term, Row):
        return f"data row {term.position + 1}"
    if isinstance(term, Advice):
        return _ADVICE[term.name]
    if (term.name, term.value) == ("policy", "tree"):
        return "--tree"
    flag = f"--{_RENAMED.get(term.name, term.name)}".replace("_", "-")
    if term.name == "policy" or flag not in FLAGS.get({}):  # a policy has three flags
        return str(term)
    if term.column is not None:
        return f"Column {term.column!r} of {flag}"
    return flag if term.value is None else f"{flag} {shlex.quote(term.value)}"
