"""The parts of an answer. All their text is plain: whoever shows it escapes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class Table:
    """Rows of text, the first cell of each a name. `doubtful` lists the rows to play down.

    With a `folded` title, a page shows it only on request.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    doubtful: Sequence[int] = ()
    folded: str = ""


@dataclass(frozen=True)
class Figure:
    """An SVG drawing. Its title is drawn, and stands in for it for readers who cannot see it."""

    svg: bytes
    title: str
    caption: str


@dataclass(frozen=True)
class Bullets:
    """A list. With a `folded` title, a page shows it only on request."""

    items: Sequence[str]
    folded: str = ""


Block: TypeAlias = str | Table | Figure | Bullets


@dataclass(frozen=True)
class Section:
    """A part of a page. One that `is_folded` shows its title alone, until it is opened."""

    title: str
    blocks: Sequence[Block]
    is_folded: bool = False


@dataclass(frozen=True)
class KeyFigure:
    """One of the numbers that an answer opens with, such as the lift."""

    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class CheckResult:
    """One thing that was checked in the log. `text` says what held, or where it did not."""

    name: str
    status: Literal["passed", "warned", "failed"]
    text: str


@dataclass(frozen=True)
class Grounds:
    """What an answer rests on: the `verdict` of the checks, each check, and what none can show."""

    verdict: str
    checked: Sequence[CheckResult]
    assumed: Sequence[str]


@dataclass(frozen=True)
class Summary:
    """The answer and whether to trust it: all that a terminal shows, and the top of a page.

    Attributes:
        answer: The opening sentences.
        trust: Whether it is reliable, and what is assumed. A page shows any `grounds` instead.
        reliable: How many of the estimates are.
        details: More blocks, which a page leaves out because it has whole sections for them.
        warnings: What is wrong.
        notes: What was taken for granted.
        is_anytime: Whether the intervals and verdicts hold however often one looks.
        json_answer: The `answer` in the outcome's own units, if it may be in percent.
    """

    answer: str
    trust: str
    reliable: Literal["all", "some", "none"]
    blocks: Sequence[str | Table] = ()
    details: Sequence[str | Table] = ()
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
    is_anytime: bool = False
    key_figures: Sequence[KeyFigure] = ()
    grounds: Grounds | None = None
    json_answer: str = ""
