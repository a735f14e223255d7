"""The `cme` command. Heavy libraries are imported inside commands, so that help comes at once."""

import io
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import typer

from evaluation.cli.deconfound import deconfound
from evaluation.cli.effect import effect
from evaluation.cli.evaluate import evaluate
from evaluation.cli.options import with_shared_flags
from evaluation.cli.running import complain

app = typer.Typer(
    help="What would have happened under another policy, from logged data alone.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (evaluate, effect, deconfound):
    app.command()(with_shared_flags(_command))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 for bad input, and 2 for bad usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        return int(app(arguments or ["--help"], prog_name="cme", standalone_mode=False) or 0)
    except Exception as error:
        # Typer's usage errors have no public base class: it is click's, or a private copy of it.
        if not hasattr(error, "format_message"):
            raise
        complain(error.format_message())
        return 2


def result_of(arguments: Sequence[str]) -> Any:
    """What a command prints with --json, parsed. If the command fails, the program exits."""
    with redirect_stdout(io.StringIO()) as printed:
        if status := main([*arguments, "--json"]):
            raise SystemExit(status)
    return json.loads(printed.getvalue())
