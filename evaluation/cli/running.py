"""What every command does around its work: progress, notes and one-line errors, all on stderr."""

import logging
import re
import shlex
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import typer

from evaluation.tables.names import SeveralColumns

QUIET_SECONDS = 5.0
"""Off a terminal, the least time before the first line of progress, and between two."""

FLAGS: ContextVar[Mapping[str, list[Any]]] = ContextVar("flags")
"""Each flag of the command that is running, with the values that it was given."""

progress = logging.getLogger("cme").info

_AS_FLAGS = {
    r"use PolicyEvaluator and set": "use cme evaluate and set",
    r"Convert it with pandas\.to_numeric, or with \.astype\('category'\)": "Store it as numbers, "
    "or pass --categorical",
    r"replace it with NaN": "pass it to --missing",
    r"[Ss]et action_type to '(\w+)'": r"pass --action-type \1",
    r"or to 'discrete'": "or --action-type discrete",
    r"\b(device|estimand)='(\w+)'": r"--\1 \2",
    r"\baction_type\b": "--action-type",
    r"\bmemory_limit\b": "--memory-limit",
    r"\bLeave device out": "Leave --device out",
    r"pass it as groups": "pass it as --groups",
    r"^groups has": "--groups has",
    r"^y \(column": "The outcome (column",
    r" of X\b": " of the context",
    r"convert it with pandas\.to_datetime": "pass --date-format",
}
_QUOTED = r"(?<![\w=])'[^']*'(?!\w)"


def in_flags(message: str) -> str:
    """A library's message in the command line's terms. Quoted text is the user's, and stays."""
    for pattern, flag in _AS_FLAGS.items():
        message = re.sub(
            f"{pattern}|(?P<quoted>{_QUOTED})",
            lambda match, flag=flag: match["quoted"] or match.expand(flag),  # type: ignore[misc]
            message,
        )
    message = message.replace(". pass --", ". Pass --")
    return re.sub(r"\b(in|but) row (\d+)", lambda m: f"{m[1]} data row {int(m[2]) + 1}", message)


def complain(message: str, label: str = "Error") -> None:
    """One line, whatever the message holds."""
    line = " ".join(message.splitlines())
    print(
        f"{label}: {''.join(c if c.isprintable() else ascii(c)[1:-1] for c in line)}",
        file=sys.stderr,
    )


class _Progress(logging.Handler):
    """Shows the stages that the library logs: as a spinner on a terminal, and else as lines."""

    def __init__(self, stack: ExitStack) -> None:
        from rich.console import Console

        super().__init__()
        self.started = self.shown = time.monotonic()
        spinner = Console(stderr=True).status("Starting")
        self.spinner = stack.enter_context(spinner) if sys.stderr.isatty() else None

    def emit(self, record: logging.LogRecord) -> None:
        now = time.monotonic()
        if self.spinner:
            self.spinner.update(record.getMessage())
        elif now - self.shown >= QUIET_SECONDS:
            self.shown = now
            complain(record.getMessage(), f"{now - self.started:.0f} s")


@contextmanager
def running() -> Iterator[list[str]]:
    """Runs a piece of work, and yields the list in which its warnings gather as notes.

    Bad input ends the command with one line and a status of 1. Print results after it has ended.
    """
    notes: list[str] = []

    def note(message: Warning | str, *_: Any, **__: Any) -> None:
        if (text := in_flags(str(message))) not in notes:
            notes.append(text)
            complain(text, "Note")

    logger = logging.getLogger("cme")
    try:
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.showwarning = note
            handler = _Progress(stack)
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, handler)
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
            yield notes
    except SeveralColumns as error:
        flag = next((f for f, given in FLAGS.get({}).items() if error.text in given), None)
        runs = ", then with ".join(f"{flag} {shlex.quote(name)}" for name in error.names)
        complain(f"{flag} takes one column. Run the command with {runs}." if flag else str(error))
        raise typer.Exit(1) from None
    except (ValueError, OSError) as error:
        complain(in_flags(str(error)))
        raise typer.Exit(1) from None
