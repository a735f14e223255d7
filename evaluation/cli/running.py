"""What every command does around its work: progress, notes and one-line errors, all on stderr."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO

import typer

from evaluation.cli.messages import in_flags

QUIET_SECONDS = 5.0
"""Off a terminal, the least time before the first line of progress, and between two."""

progress = logging.getLogger("cme").info


def write(text: str, stream: TextIO | None) -> None:
    """Write to stdout or stderr. If its reader has left, as `head` does, the work goes on unheard.

    Raises:
        OSError: For any other failure, such as a full disk.
    """
    if stream is None:  # it was closed before the command started
        return
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        with open(os.devnull, "w") as nowhere:  # or Python would try again at exit, and fail aloud
            os.dup2(nowhere.fileno(), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def complain(message: str, label: str = "Error") -> None:
    """Print `label: message` on stderr, as one line with its control characters spelled out."""
    line = " ".join(message.splitlines())
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    with suppress(OSError):  # there is nowhere left to say so
        write(f"{label}: {line}\n", sys.stderr)


class _Progress(logging.Handler):
    """Shows the stages that the library logs: as a spinner on a terminal, and else as lines."""

    def __init__(self, stack: ExitStack) -> None:
        super().__init__()
        self.started = self.shown = time.monotonic()
        self.spinner = None
        if sys.stderr and sys.stderr.isatty():
            from rich.console import Console

            self.spinner = stack.enter_context(Console(stderr=True).status("Starting"))

    def emit(self, record: logging.LogRecord) -> None:
        now = time.monotonic()
        if self.spinner:
            self.spinner.update(record.getMessage())
        elif now - self.shown >= QUIET_SECONDS:
            self.shown = now
            complain(record.getMessage(), f"{now - self.started:.0f} s")


class Notes(list[str]):
    """A run's warnings, once each, as the library worded them.

    Attributes:
        held: The notes that have not been shown yet, in the command line's terms.
    """

    def __init__(self) -> None:
        super().__init__()
        self.held: list[str] = []

    def add(self, message: Warning | str) -> None:
        """Keep a warning's own text, which may have parts that can be reworded."""
        text = message.args[0] if isinstance(message, Warning) and message.args else message
        text = text if isinstance(text, str) else str(message)
        if text not in self:
            self.append(text)
            self.held.append(in_flags(text))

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
        notes.add(message)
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
