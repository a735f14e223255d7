"""Messages that keep their parts, so that a command line can word them in its own terms."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Self


@dataclass(frozen=True)
class Argument:
    """An argument: with a `value` to give it, or with the name of the `column` that it holds."""

    name: str
    value: str | None = None
    column: Hashable = None

    def __str__(self) -> str:
        if self.column is None:
            return self.name if self.value is None else f"{self.name}={self.value!r}"
        if self.name == "X":
            return f"Column {self.column!r} of X"
        return f"{self.name} (column {self.column!r})"


@dataclass(frozen=True)
class Row:
    """A row, counted from 0."""

    position: int

    def __str__(self) -> str:
        return f"row {self.position}"


class Advice(Enum):
    """A fix that is done one way in Python, and another way to a file."""

    PARSE_NUMBERS = "Convert it with pandas.to_numeric, or with .astype('category')"
    PARSE_DATES = "convert it with pandas.to_datetime"
    MARK_GAPS = "replace it with NaN"
    AS_DOSES = "set action_type to 'continuous'"
    AS_LABELS = "set action_type to 'discrete'"
    SAY_HOW_STOPPED = "pass terminal=True if every episode ended, or terminal=False if none did"
    PANEL = "compare their changes with PanelEffect"
    EVALUATE = "use PolicyEvaluator"

    def __str__(self) -> str:
        return self.value


class LoggedValue(str):
    """Part of a message that may come from one logged row. A stored policy leaves it out."""


Term = Argument | Row | Advice


class Message(str):
    """Text made of `parts`: plain strings and terms. Errors and warnings hold one."""

    parts: tuple[str | Term, ...]

    def __new__(cls, *parts: str | Term) -> Self:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = tuple(p for part in parts for p in getattr(part, "parts", (part,)))
        return message

    def worded(self, word: Callable[[Term], str]) -> str:
        """The text, with each term as `word` gives it."""
        return "".join(part if isinstance(part, str) else word(part) for part in self.parts)


class InputError(ValueError):
    """Bad input. `argument`, `column` and `row` say what it concerns, where that is known."""

    def __init__(
        self, *parts: str | Term, argument: str | None = None, column: Hashable = None
    ) -> None:
        self.message = Message(*parts)
        super().__init__(self.message)
        first = next((p for p in self.message.parts if isinstance(p, Argument)), None)
        self.argument = argument or (first.name if first else None)
        self.column = first.column if first and column is None else column
        self.row = next((p.position for p in self.message.parts if isinstance(p, Row)), None)


class Unavailable(ValueError, AttributeError):
    """A property that this fit cannot give. It is an AttributeError too, so that `hasattr` and
    notebooks pass over the property."""


@contextmanager
def as_attribute() -> Iterator[None]:
    """Raises any ValueError of a property as `Unavailable`."""
    try:
        yield
    except ValueError as error:
        raise Unavailable(str(error)) from None
