"""The `cme` command.

Libraries are imported inside functions, so that help comes at once and Ctrl-C is caught at once.
"""

import atexit
import gc
import io
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

INTERRUPTED = 130
"""The status that shells give to a command which Ctrl-C ended."""
COLLECTION_GAP = 1_000_000
"""New objects between two searches for garbage. At Python's own 700, the searches go through the
libraries again and again while they load, for a fifth of that time."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 for bad input, and 2 for bad usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    atexit.register(gc.freeze)  # a last search for garbage takes a quarter of a short command
    thresholds = gc.get_threshold()
    gc.set_threshold(COLLECTION_GAP)
    try:
        from evaluation.cli.commands import run

        status = run(list(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:
        status = INTERRUPTED
    except MemoryError:
        advice = "Lower --memory-limit, or save the log as a Parquet folder."
        print(f"Error: Out of memory. {advice}", file=sys.stderr)
        return 1
    finally:
        gc.set_threshold(*thresholds)
    if status == INTERRUPTED:
        print("Interrupted.", file=sys.stderr)
    return status


def result_of(arguments: Sequence[str]) -> Any:
    """What a command prints with --json, parsed. If the command fails, the program exits."""
    with redirect_stdout(io.StringIO()) as printed:
        if status := main([*arguments, "--json"]):
            raise SystemExit(status)
    return json.loads(printed.getvalue())


def __getattr__(name: str) -> Any:
    if name == "app":
        from evaluation.cli.commands import app

        return app
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
