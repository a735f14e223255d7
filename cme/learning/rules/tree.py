"""A rule that a person can read, in the user's own columns and units."""

from __future__ import annotations

import datetime
import decimal
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.data.columns import Label, find_labels, label_text
from cme.data.kinds import as_floats
from cme.data.times import seconds_since_midnight
from cme.results.display import printable
from cme.storage import storable

IN_UTC = "Times are compared in UTC: convert a column that has another time zone."
IN_SECONDS = "Durations are compared in seconds."
ON_24_HOURS = "Clock times are compared on the 24-hour clock."

_FLOAT32_DIGITS = decimal.Context(prec=9, rounding=decimal.ROUND_FLOOR)


def column_title(name: Label) -> str:
    """A column's name as text. An array's columns are x0, x1 and so on."""
    return f"x{name}" if isinstance(name, int | np.integer) else str(name)


def in_either_precision(bound: float) -> float:
    """A threshold that a value written as `bound` meets, as a float64 and as a float32.

    The float32 nearest to 0.7 is 0.699999988…, so that is the threshold for 0.7.
    """
    if bound.is_integer() or _as_float32_prints(bound) != bound:
        return bound
    single = float(np.float32(bound))
    return float(_FLOAT32_DIGITS.create_decimal(single)) if single < bound else bound


def _as_float32_prints(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(str(np.float32(number)))


def clock_text(time: datetime.time) -> str:
    """08:24, with seconds only if it has any."""
    return time.isoformat("auto" if time.second or time.microsecond else "minutes")


@storable("threshold")
@dataclass(frozen=True)
class Threshold:
    """The question column < bound if `below`, and otherwise column ≥ bound.

    `kind` is "number" or "time". A duration's bound is in seconds. A date's is in UTC, and says so
    if the column has a time zone. A gap answers yes only if `or_missing`.
    """

    column: Label
    kind: str
    bound: float | pd.Timestamp | datetime.time
    below: bool
    or_missing: bool

    def holds(self, frame: pd.DataFrame) -> np.ndarray:
        values = as_floats(frame[self.column], self.kind)
        inside = values < self._number if self.below else values >= self._number
        return inside | (np.isnan(values) & self.or_missing)

    @property
    def _number(self) -> float:
        """The bound on the scale of `as_floats`."""
        if isinstance(self.bound, datetime.time):
            return seconds_since_midnight(self.bound)
        return self.bound.timestamp() if isinstance(self.bound, pd.Timestamp) else self.bound

    @property
    def _bound_text(self) -> str:
        if isinstance(self.bound, datetime.time):
            return clock_text(self.bound)
        if isinstance(self.bound, pd.Timestamp):
            return str(self.bound.isoformat(" ").removesuffix(" 00:00:00"))
        if self.kind == "time":
            return f"{label_text(self.bound)} seconds"
        short = _as_float32_prints(self.bound)
        return label_text(short if in_either_precision(short) == self.bound else self.bound)

    def __str__(self) -> str:
        text = f"{column_title(self.column)} {'<' if self.below else '>='} {self._bound_text}"
        return f"{text} or is missing" if self.or_missing else text


@storable("among")
@dataclass(frozen=True)
class Among:
    """The question whether the column holds one of these levels, or a gap if `or_missing`."""

    column: Label
    levels: tuple[Label, ...]
    or_missing: bool

    def holds(self, frame: pd.DataFrame) -> np.ndarray:
        codes, found = pd.factorize(frame[self.column])
        inside = find_labels(found, np.array(self.levels, dtype=object)) >= 0
        return np.append(inside, self.or_missing)[codes]  # a gap has the code −1

    def __str__(self) -> str:
        choices = [repr(v) if isinstance(v, str) else label_text(v) for v in self.levels]
        if self.or_missing:
            choices.append("missing")
        return f"{column_title(self.column)} is {' or '.join(choices)}"


@storable("leaf")
@dataclass(frozen=True)
class Decision:
    """A leaf of a tree.

    Attributes:
        action: Its position among the actions.
        share: Of the logged rows, those that end here.
        gains: What each action is expected to gain over the safe one here; −∞ if it is barred.
    """

    action: int
    share: float = 1.0
    gains: tuple[float, ...] = ()


@storable("branch")
@dataclass(frozen=True)
class Branch:
    """A question, and the subtrees for the rows that answer yes and no."""

    condition: Threshold | Among
    then: Node
    otherwise: Node


Node = Decision | Branch


def questions(node: Node) -> Iterator[Threshold | Among]:
    """Every question of the tree, from the root down."""
    if isinstance(node, Branch):
        yield node.condition
        yield from questions(node.then)
        yield from questions(node.otherwise)


def leaves(
    node: Node, frame: pd.DataFrame, rows: np.ndarray | None = None
) -> Iterator[tuple[Decision, np.ndarray]]:
    """Each leaf, with the positions of those of the `rows` that end there. By default all do."""
    rows = np.arange(len(frame)) if rows is None else rows
    if isinstance(node, Decision):
        yield node, rows
        return
    answers = node.condition.holds(frame)[rows]
    yield from leaves(node.then, frame, rows[answers])
    yield from leaves(node.otherwise, frame, rows[~answers])


def decide(node: Node, frame: pd.DataFrame) -> np.ndarray:
    """The position of each row's action."""
    actions = np.zeros(len(frame), dtype=int)
    for leaf, rows in leaves(node, frame):
        actions[rows] = leaf.action
    return actions


def with_leaves(node: Node, new: Iterator[Node]) -> Node:
    """The tree with its leaves replaced, in the order of `leaves`."""
    if isinstance(node, Decision):
        return next(new)
    return Branch(node.condition, with_leaves(node.then, new), with_leaves(node.otherwise, new))


def as_text(node: Node, actions: np.ndarray, indent: str = "") -> Iterator[str]:
    """The lines of the tree as nested if and else."""
    if isinstance(node, Decision):
        share = f"({node.share:.1%} of rows)" if indent else "for everyone"
        yield f"{indent}{printable(label_text(actions[node.action]))} {share}"
        return
    yield f"{indent}if {printable(node.condition)}:"
    yield from as_text(node.then, actions, indent + "    ")
    yield f"{indent}else:"
    yield from as_text(node.otherwise, actions, indent + "    ")


def cases_of(node: Node, met: tuple[str, ...] = ()) -> Iterator[tuple[str, Decision]]:
    """The tree as a list of cases, of which the first that fits a row decides."""
    if isinstance(node, Decision):
        parts = (f"({text})" if len(met) > 1 and " or " in text else text for text in met)
        yield " and ".join(parts) or "everyone else", node
        return
    yield from cases_of(node.then, (*met, str(node.condition)))
    yield from cases_of(node.otherwise, met)


def time_notes(node: Node) -> list[str]:
    """What a reader must know of the tree's times. It holds no user's text."""
    notes = {pd.Timestamp: IN_UTC, datetime.time: ON_24_HOURS}
    times = [q for q in questions(node) if isinstance(q, Threshold) and q.kind == "time"]
    return sorted({notes.get(type(question.bound), IN_SECONDS) for question in times})
