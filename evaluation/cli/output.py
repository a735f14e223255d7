"""Where an answer goes: the terminal, JSON, and the report's file."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from cme.files import write_atomically
from cme.results.display import plain, printable
from evaluation.cli.messages import in_flags
from evaluation.cli.running import Notes, complain, progress, running, write
from evaluation.report.blocks import KeyFigure, Section, Summary, Table
from evaluation.report.privacy.redaction import Redactor

_COLOURS = {"all": "", "some": "yellow", "none": "bold red"}
_LONGEST_WORD = 30  # characters: a longer one may be broken


def _text(text: str, style: str = "") -> Text:
    """Text that rich will not read as markup, and that holds no escape codes."""
    return Text(printable(text), style)


def _least_width(cell: str, *, is_name: bool) -> int:
    """Text may fold between its words. A number with its interval may not fold."""
    if not is_name and any(map(str.isdigit, cell)):
        return len(cell)
    return min(max(map(len, cell.split()), default=0), _LONGEST_WORD)


def _key_figures(figures: Sequence[KeyFigure]) -> rich.table.Table:
    grid = rich.table.Table.grid(padding=(0, 2))
    grid.add_column(overflow="fold")
    grid.add_column(justify="right", min_width=max(len(figure.value) for figure in figures))
    grid.add_column(overflow="fold")
    for figure in figures:
        grid.add_row(_text(figure.label), _text(figure.value, "bold"), _text(figure.detail))
    return grid


def _table(table: Table) -> rich.table.Table:
    grid = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for position, name in enumerate(table.header):
        width = max(_least_width(row[position], is_name=not position) for row in table.rows)
        justify: Any = "right" if position else "left"
        grid.add_column(_text(name), justify=justify, overflow="fold", min_width=width)
    for number, row in enumerate(table.rows):
        grid.add_row(*map(_text, row), style="dim" if number in table.doubtful else None)
    return grid


def _for_sharing(redactor: Redactor) -> Callable[[str], str]:
    """Words a message of the library in flags, and with nothing that singles out a few rows."""
    return lambda message: in_flags(redactor.message(message))


def _with_notes(summary: Summary, notes: Sequence[str], word: Callable[[str], str]) -> Summary:
    """The summary with the run's `notes` among its own, and all its messages put by `word`.

    Each is said once: as a warning if an estimate carries it, and else as a note.
    """
    notes = [word(note) for note in notes]
    warnings: dict[str, None] = {}
    for warning in map(word, summary.warnings):
        # An estimate may put its name before a remark that is about the whole log.
        warnings[next((note for note in notes if note in warning), warning)] = None
    others = dict.fromkeys([*notes, *map(word, summary.notes)])
    return replace(summary, warnings=list(warnings), notes=[n for n in others if n not in warnings])


def _in_flags_throughout(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _in_flags_throughout(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_in_flags_throughout(item) for item in data]
    return in_flags(data) if isinstance(data, str) else data


def show(
    summary: Summary,
    data: Mapping[str, Any],
    notes: Sequence[str],
    as_json: bool,
    redactor: Redactor | None = None,
) -> bool:
    """Print the summary on stdout or, with `as_json`, the data; and say whether that worked.

    The run's `notes` go to stderr, unless the summary has them word for word. They are whole
    there, for whoever must fix the file, and redacted on stdout, which is for sharing.
    """
    redactor = redactor or Redactor()
    word = _for_sharing(redactor)
    summary = _with_notes(summary, notes, word)
    run_notes = list(dict.fromkeys(map(word, notes)))
    own_notes = [note for note in summary.notes if note not in run_notes]
    if isinstance(notes, Notes):
        notes.tell(but=() if as_json else summary.warnings)
    if as_json:
        answer = _in_flags_throughout(redactor.data(plain(dict(data))))
        answer["answer"] = summary.json_answer or summary.answer
        answer["hidden_confounding_checked"] = False
        if summary.grounds:
            answer["checked"] = {each.name: each.status for each in summary.grounds.checked}
            answer["assumed"] = list(summary.grounds.assumed)
        answer["notes"] = [*run_notes, *own_notes]
        text = json.dumps(answer, indent=2, allow_nan=False) + "\n"
    else:
        console = Console()
        with console.capture() as captured:
            _print(replace(summary, notes=own_notes), console)
        text = captured.get()
    try:
        write(text, sys.stdout)
    except OSError as error:
        complain(f"The answer could not be written to standard output: {error.strerror}.")
        return False
    return True


def _print(summary: Summary, console: Console) -> None:
    def say(text: str, style: str = "", gap: bool = True) -> None:
        console.line(int(gap))
        console.print(_text(text, style), soft_wrap=not console.is_terminal)

    say(summary.answer, "bold", gap=False)
    if summary.key_figures:
        console.line()
        console.print(_key_figures(summary.key_figures), crop=False)
    for block in [*summary.blocks, *summary.details]:
        if isinstance(block, str):
            say(block)
            continue
        console.line()
        console.print(_table(block), crop=False)
        if block.caption:
            say(block.caption, "dim", gap=False)
    say(summary.trust, _COLOURS[summary.reliable])
    if summary.grounds:
        checks = [
            check.name.lower() + ("" if check.status == "passed" else f" ({check.status})")
            for check in summary.grounds.checked
        ]
        say(f"Checked in the log: {', '.join(checks)}.", gap=False)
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
    redactor: Redactor | None = None,
) -> None:
    """Make the sections and write the page, with the run's notes among its own."""
    from evaluation.report.page import render

    facts = {**facts, "Made by": f"cme-drl {version('cme-drl')}"}
    with running(hold=True) as later:
        progress("Making the report")
        word = _for_sharing(redactor or Redactor())
        summary = _with_notes(summary, notes, word)
        page = render(title, summary, sections=sections(), facts=facts, word=word)
        write_atomically(path, page.encode())
    # The other estimators read the same log, and remark on it again.
    later.tell(but=[in_flags(note) for note in notes])
    complain(str(path), "Report")
