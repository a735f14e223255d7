"""The names that a user types, matched to the names in a file."""

import difflib
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal


class SeveralColumns(ValueError):
    """A list of columns, such as `a,b`, where one column is wanted."""

    def __init__(self, text: str, names: Sequence[str]) -> None:
        super().__init__(f"{quote(text)} names {len(names)} columns. Give each by itself.")
        self.text, self.names = text, names


class MissingValue(ValueError):
    """A gap in a numeric column."""

    def __init__(self, message: str, column: str) -> None:
        super().__init__(message)
        self.column = column


def fold(name: str) -> str:
    """A name without its letter case and spaces."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def quote(text: str) -> str:
    """A file's text, short and with no control characters, for a one-line message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def match_columns(requested: Iterable[str], available: Iterable[str]) -> dict[str, str]:
    """Map each requested name to the available one.

    An exact match wins; otherwise letter case and spaces are ignored. A name that matches no
    column, or several, is a ``ValueError``.
    """
    names = list(available)
    folded = [fold(name) for name in names]
    matches = {}
    for wanted in requested:
        key = fold(wanted)
        alike = [name for name, other in zip(names, folded, strict=True) if other == key]
        found = [name for name in alike if name == wanted] or alike
        if not found and all(part and part in folded for part in key.split(",")):
            raise SeveralColumns(wanted, [part.strip() for part in wanted.split(",")])
        if not found:
            raise ValueError(f"There is no column {quote(wanted)}. {_suggest(wanted, names)}")
        if len(found) > 1:
            fix = f"({_listed(found)}). Rename all but one in the file."
            raise ValueError(f"{len(found)} columns are named {quote(wanted)} {fix}")
        matches[wanted] = found[0]
    return matches


@dataclass(frozen=True)
class Request:
    """The columns to read, by role. Those that start with a prefix are numeric."""

    context: Sequence[str] = ()
    numeric: Sequence[str] = ()
    labels: Sequence[str] = ()
    prefixes: Sequence[str] = ()
    gaps: Sequence[str] = ()  # the numeric columns that may have some
    ordered: Sequence[str] = ()  # dates of which only the order is wanted
    is_preview: bool = False  # a look at all the columns, to which a nested value is a gap

    @property
    def names(self) -> list[str]:
        return [*self.context, *self.labels, *self.numeric, *self.ordered]

    def role(self, name: str) -> Literal["numeric", "label", "context", "ordered"]:
        if name in self.ordered:
            return "ordered"
        if name in self.numeric or name not in self.names:
            return "numeric"
        return "label" if name in self.labels else "context"

    def wants(self, name: str) -> bool:
        """Whether a column of this name may be needed."""
        return self.score([name]) > 0

    def score(self, row: Iterable[str]) -> int:
        """How many of the names and prefixes a row holds."""
        cells = {fold(cell) for cell in row}
        return sum(fold(name) in cells for name in self.names) + sum(
            any(cell.startswith(fold(prefix)) for cell in cells) for prefix in self.prefixes
        )

    def resolve(self, header: Sequence[str]) -> dict[str, int]:
        """The position in the header of each column of the result."""
        matches = match_columns(self.names, header)
        for prefix in self.prefixes:
            found = [name for name in header if name.startswith(prefix)] or [
                name for name in header if fold(name).startswith(fold(prefix))
            ]
            if not found:
                hint = _suggest(prefix, header)
                raise ValueError(f"No column starts with {quote(prefix)}. {hint}")
            renamed = [prefix + _after(prefix, name) for name in found]
            match_columns(renamed, renamed)  # refuses a name that stands twice
            matches.update(zip(renamed, found, strict=True))
        return {wanted: header.index(name) for wanted, name in matches.items()}


def _after(prefix: str, name: str) -> str:
    if name.startswith(prefix):
        return name[len(prefix) :]
    cut = max(end for end in range(len(name) + 1) if fold(prefix).startswith(fold(name[:end])))
    return name[cut:]


def _suggest(wanted: str, names: Sequence[str]) -> str:
    by_key = {fold(name): name for name in names if name}
    if nearest := difflib.get_close_matches(fold(wanted), by_key, n=1):
        return f"Did you mean {quote(by_key[nearest[0]])}?"
    return f"The columns are: {_listed(list(by_key.values())) or 'none'}."


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return ", ".join(map(quote, names[:20])) + more
