"""Where an answer goes: the terminal, JSON, and the report's file."""

import json
import os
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

from cme.files import write_atomically
from cme.results.display import plain, printable
from evaluation.cli.messages import in_flags
from evaluation.cli.running import Notes, complain, progress, running
from evaluation.report.blocks import Section, Summary, Table

_COLOURS = {"all": "green", "some": "yellow", "none": "bold red"}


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


def _with_notes(summary: Summary, notes: Sequence[str]) -> Summary:
    """In flags, with each remark once: as a warning if an estimate carries it, else as a note."""
    texts = map(in_flags, summary.warnings)
    warnings = dict.fromkeys(next((note for note in notes if note in text), text) for text in texts)
    others = dict.fromkeys([*notes, *map(in_flags, summary.notes)])
    return replace(summary, warnings=list(warnings), notes=[n for n in others if n not in warnings])


def _worded(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _worded(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(_worded, data))
    return in_flags(data) if isinstance(data, str) else data


def show(summary: Summary, data: Mapping[str, Any], notes: Sequence[str], as_json: bool) -> None:
    """Print the summary or, with `as_json`, the data."""
    summary = _with_notes(summary, notes)
    own = [note for note in summary.notes if note not in notes]
    if isinstance(notes, Notes):
        notes.tell(but=() if as_json else summary.warnings)
    shared = {
        "answer": summary.answer,
        "hidden_confounding_checked": False,
        "notes": [*notes, *own],
    }
    try:
        if as_json:
            print(
                json.dumps(_worded(plain({**data, **shared})), indent=2, allow_nan=False),
                flush=True,
            )
        else:
            _print(replace(summary, notes=own))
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
        say(f"Warning: {warning}", "yellow", gap=False)
    for note in summary.notes:
        say(f"Note: {note}", gap=False)


def write_report(
    path: Path,
    title: str,
    summary: Summary,
    sections: Callable[[], Sequence[Section]],
    facts: Mapping[str, Any],
    notes: Sequence[str],
) -> None:
    """Make the sections and write the page, with the run's notes among its own."""
    from evaluation.report.page import render

    facts = {**facts, "Made by": f"cme-drl {version('cme-drl')}"}
    with running(hold=True) as later:
        progress("Making the report")
        page = render(title, _with_notes(summary, notes), sections(), facts, in_flags)
        try:
            write_atomically(path, page.encode())
        except OSError as error:
            raise ValueError(
                f"--report {str(path)!r} could not be written: {error.strerror}. Any earlier "
                "file of that name is unchanged."
            ) from None
    later.tell(but=notes)  # the other estimators read the same log, and remark on it again
    complain(str(path), "Report")
