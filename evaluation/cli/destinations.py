"""The files that a command is to write, checked before any work is done."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

_REPORT_SUFFIXES = (".html", ".htm")
_SQL_EXPRESSION = re.compile(
    rb"\s*(/\*.*?\*/\s*)*(CASE\s+WHEN\s.*|'[^\n]*'|[-+.\w]+)\s*", re.DOTALL
)
"""A tree as SQL: any comments, and a CASE expression or, for one leaf, a single value."""
_AGENT_HEADER = re.compile(rb'\{"__metadata__":.*"cme-drl":.*"ActorCritic\W')
"""The JSON with which a safetensors file goes on after its first 8 bytes."""
_HEAD_BYTES = 1_000
"""Enough of a file's start to tell what it is."""


def check_destinations(
    outputs: Mapping[str, Path | None], inputs: Mapping[str, Path | None]
) -> None:
    """Check each output, by flag, against the inputs and the other outputs."""
    taken = dict(inputs)
    for flag, path in outputs.items():
        check_target(flag, path, taken)
        taken[f"the file of {flag}"] = path


def check_target(flag: str, target: Path | None, others: Mapping[str, Path | None]) -> None:
    """Refuse a file that cannot be written, or that would replace something of another kind.

    `others` holds the command's other files and folders, by what a message should call them, such
    as "the log". The target may not be one of them nor, unless it is a report, lie in one.
    """
    if target is None:
        return
    name = f"{flag} {str(target)!r}"
    place = Path(os.path.realpath(target))
    enclosing = [place] if flag == "--report" else [place, *place.parents]
    for what, other in others.items():
        if other and any(_is_same(each, other) for each in enclosing):
            raise ValueError(f"{name} would overwrite or add to {what}. Give it another name.")
    if flag == "--report" and target.suffix.lower() not in _REPORT_SUFFIXES:
        raise ValueError(f"{name} must be a file whose name ends in .html.")
    if os.path.lexists(place) and not place.is_file():
        raise ValueError(f"{name} is not a regular file. Give a file's name.")
    if not place.parent.is_dir():
        raise ValueError(f"{name} is in a folder that does not exist. Create it first.")
    if not all(os.access(each, os.W_OK) for each in (place, place.parent) if each.exists()):
        raise ValueError(f"{name} cannot be written. Choose a place where you may write.")
    if place.exists() and not _is_earlier_output(flag, place):
        raise ValueError(
            f"{name} would overwrite a file that {flag} did not write. Give it another name, or "
            "delete that file first."
        )


def is_agent_file(file: Path) -> bool:
    """Whether a file starts as those of `drl.ActorCritic.save` do. That takes no torch to tell."""
    with file.open("rb") as opened:
        return bool(_AGENT_HEADER.match(opened.read(_HEAD_BYTES)[8:]))


def _is_same(first: Path, second: Path) -> bool:
    """Whether two paths are one file or folder, through links or another letter case."""
    if first.exists() and second.exists():
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def _is_earlier_output(flag: str, file: Path) -> bool:
    """Whether an existing file is empty or of the kind that the flag writes, and so may go."""
    from cme.storage import FORMAT

    with file.open("rb") as opened:
        head = opened.read(_HEAD_BYTES)
    if not head:
        return True
    if flag == "--save":
        return FORMAT.encode() in head.partition(b"\n")[0] or is_agent_file(file)
    if flag == "--sql":
        return bool(_SQL_EXPRESSION.fullmatch(head))
    if flag == "--report":
        return file.suffix.lower() in _REPORT_SUFFIXES or head.startswith(b"<!doctype html>")
    return True  # --out writes a table, which `cme apply` knows by its columns
