"""The files that a command is to write, checked before any work is done."""

import os
from collections.abc import Mapping
from pathlib import Path


def check_destinations(
    outputs: Mapping[str, Path | None], inputs: Mapping[str, Path | None]
) -> None:
    """Check each output, by flag, against the inputs and the other outputs."""
    taken = dict(inputs)
    for flag, path in outputs.items():
        check_target(flag, path, taken)
        taken[f"the file of {flag}"] = path


def check_target(flag: str, target: Path | None, others: Mapping[str, Path | None]) -> None:
    """Refuse a file that cannot be written, or that would replace one of `others`.

    `others` holds files and folders by what a message should call them, such as "the log".
    """
    if target is None:
        return
    name = f"{flag} {str(target)!r}"
    place = target.resolve()
    for what, other in others.items():
        if other and place.is_relative_to(other.resolve()):
            raise ValueError(f"{name} would overwrite or add to {what}. Give it another name.")
    if flag == "--report" and target.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"{name} must be a file whose name ends in .html.")
    if place.exists() and not place.is_file():
        raise ValueError(f"{name} is not a regular file. Give a file's name.")
    if not place.parent.is_dir():
        raise ValueError(f"{name} is in a folder that does not exist. Create it first.")
    if not all(os.access(each, os.W_OK) for each in (place, place.parent) if each.exists()):
        raise ValueError(f"{name} cannot be written. Choose a place where you may write.")
