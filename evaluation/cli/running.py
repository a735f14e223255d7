"""What every command does around its work: progress, notes and one-line errors, all on stderr."""

import logging
import sys
import time
import warnings
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import typer

from evaluation.cli.messages import in_flags

QUIET_SECONDS = 5.0
"""Off a terminal, the least time before the first line of progress, and between two."""

progress = logging.getLogger("cme").info


def complain(message: str, label: str = "Error") -> None:
    """Print `label: message` on stderr, as one line with its control characters spelled out."""
    line = " ".join(message.splitlines())
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    print(f"{label}: {line}", file=sys.stderr)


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


class Notes(list[str]):
    """A run's warnings, once each. Those that are `held` have not been shown yet."""

    def __init__(self) -> None:
        super().__init__()
        self.held: list[str] = []

    def tell(self, but: Container[str] = ()) -> None:
        """Show the held notes on stderr, except those in `but`."""
        while self.held:
            if (text := self.held.pop(0)) not in but:
                complain(text, "Note")


@contextmanager
def running(hold: bool = False) -> Iterator[Notes]:
    """Runs a piece of work, and yields the list in which its warnings gather as notes.

    Bad input ends the command with one line and a status of 1. Print results after it has ended.
    With `hold`, the notes wait for `output.show`, which leaves out those that the answer repeats.
    """
    notes = Notes()

    def note(message: Warning | str, *_: Any, **__: Any) -> None:
        if (text := in_flags(message)) not in notes:
            notes.append(text)
            notes.held.append(text)
        if not hold:
            notes.tell()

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
    except (ValueError, OSError) as error:
        notes.tell()
        complain(in_flags(error))
        raise typer.Exit(1) from None
