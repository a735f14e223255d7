"""Where an answer goes: the terminal, JSON, and the report's file."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import rich.box
import rich.table
import typer
from rich.console import Console
from rich.text import Text

from cme.results.display import plain, printable
from evaluation.cli.running import complain, in_flags, progress, running
from evaluation.report.blocks import Section, Summary, Table

_COLOURS = {"all": "green", "some": "yellow", "none": "bold red"}


def check_report_path(report: Path | None, log: Path) -> None:
    """Refuse, before any work, a report that cannot be written or would replace data."""
    if report is None:
        return
    name, folder = f"--report {str(report)!r}", report.resolve().parent
    if report.exists() and log.exists() and report.samefile(log):
        raise ValueError(f"{name} is the log itself. Give the report another name.")
    if report.is_dir() or report.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"{name} must be a file whose name ends in .html.")
    if not folder.is_dir():
        raise ValueError(f"{name} is in a folder that does not exist. Create it first.")
    if not all(os.access(place, os.W_OK) for place in (report, folder) if place.exists()):
        raise ValueError(f"{name} cannot be written. Choose a place where you may write.")


def _text(text: str, style: str = "") -> Text:
    """Never read as markup, and with no escape codes."""
    return Text(printable(text), style)


def _table(table: Table) -> rich.table.Table:
    grid = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for position, name in enumerate(table.header):
        # Names may fold onto a second line; numbers may not.
        width = max(len(row[position]) for row in table.rows) if position else None
        justify: Any = "right" if position else "left"
        grid.add_column(_text(name), justify=justify, overflow="fold", min_width=width)
    for number, row in enumerate(table.rows):
        grid.add_row(*map(_text, row), style="dim" if number in table.doubtful else None)
    return grid


def show(summary: Summary, data: Mapping[str, Any], notes: Sequence[str], as_json: bool) -> None:
    """Print the summary or, with `as_json`, the data."""
    shared = {"answer": summary.answer, "hidden_confounding_checked": False, "notes": notes}
    try:
        if as_json:
            print(json.dumps(plain({**data, **shared}), indent=2, allow_nan=False), flush=True)
        else:
            _print(summary)
    except OSError as error:
        complain(f"The answer could not be written to standard output: {error.strerror}.")
        # Python would try again at exit, and fail aloud.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(1) from None


def _print(summary: Summary) -> None:
    console = Console()

    def say(text: str, style: str = "", gap: bool = True) -> None:
        console.line(int(gap))
        console.print(_text(text, style), soft_wrap=not console.is_terminal)

    say(summary.answer, "bold", gap=False)
    for block in summary.blocks:
        if isinstance(block, str):
            say(block)
            continue
        console.line()
        console.print(_table(block), crop=False)
        if block.caption:
            say(block.caption, "dim", gap=False)
    say(summary.trust, _COLOURS[summary.reliable])
    for warning in summary.warnings:
        say(f"Warning: {in_flags(warning)}", "yellow", gap=False)


def write_report(
    path: Path,
    title: str,
    summary: Summary,
    sections: Callable[[], Sequence[Section]],
    facts: Mapping[str, Any],
    notes: Sequence[str],
) -> None:
    """Make the sections and write the page, with the run's notes among its warnings."""
    from evaluation.report.page import render

    warnings = list(dict.fromkeys([*map(in_flags, summary.warnings), *notes]))
    facts = {**facts, "Made by": f"cme-drl {version('cme-drl')}"}
    with running():
        progress("Making the report")
        page = render(title, replace(summary, warnings=warnings), sections(), facts)
        try:
            _write_atomically(path, page.encode())
        except OSError as error:
            raise ValueError(
                f"--report {str(path)!r} could not be written: {error.strerror}. Any earlier "
                "file of that name is unchanged."
            ) from None
    complain(str(path), "Report")


def _write_atomically(path: Path, content: bytes) -> None:
    path = path.resolve()
    draft = path.with_name(f".cme-{os.urandom(8).hex()}.tmp")
    try:
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
