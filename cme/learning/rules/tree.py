"""A rule that a person can read and a database can run, in the user's own columns and units."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import pandas as pd

from cme.data.columns import Label, find_labels, label_text
from cme.data.kinds import as_floats
from cme.errors import InputError
from cme.results.display import printable
from cme.storage import storable

IN_UTC = "Times are compared in UTC: convert a column that has another time zone."
IN_SECONDS = "Durations are compared in seconds."


@dataclass(frozen=True)
class Dialect:
    """How names and text are quoted in SQL."""

    quote: str
    backslash_escapes: bool

    def name(self, column: Label) -> str:
        return self._quoted(column_title(column), self.quote)

    def literal(self, value: Label) -> str:
        if isinstance(value, bool | np.bool_):
            return str(value).upper()
        text = label_text(value)
        if isinstance(value, Real) and np.isfinite(float(value)):
            return text
        return self._quoted(text.replace("\\", "\\\\") if self.backslash_escapes else text, "'")

    @staticmethod
    def _quoted(text: str, mark: str) -> str:
        if "\0" in text:
            raise InputError(f"SQL cannot hold the NUL character in {text!r}. Rename it.")
        return mark + text.replace(mark, 2 * mark) + mark


DIALECTS = {"standard": Dialect('"', False), "mysql": Dialect("`", True)}


def column_title(name: Label) -> str:
    """An array's columns are x0, x1 and so on."""
    return f"x{name}" if isinstance(name, int | np.integer) else str(name)


@storable("threshold")
@dataclass(frozen=True)
class Threshold:
    """column < bound or, unless `below`, column ≥ bound. A date's bound is in UTC, and says
    so if the column has a time zone."""

    column: Label
    kind: str
    bound: float | pd.Timestamp
    below: bool
    or_missing: bool

    def holds(self, frame: pd.DataFrame) -> np.ndarray:
        values = as_floats(frame[self.column], self.kind)
        bound = self.bound.timestamp() if isinstance(self.bound, pd.Timestamp) else self.bound
        inside = values < bound if self.below else values >= bound
        return inside | (np.isnan(values) & self.or_missing)

    def _comparison(self, name: str, literal: Callable[[Label], str]) -> str:
        bound: Label = self.bound
        if isinstance(bound, pd.Timestamp):
            bound = bound.isoformat(" ").removesuffix(" 00:00:00")
        return f"{name} {'<' if self.below else '>='} {literal(bound)}"

    def __str__(self) -> str:
        unit = " seconds" * (self.kind == "time" and not isinstance(self.bound, pd.Timestamp))
        text = self._comparison(column_title(self.column), label_text) + unit
        return text + " or is missing" * self.or_missing

    def sql(self, dialect: Dialect) -> str:
        name = dialect.name(self.column)
        return self._comparison(name, dialect.literal) + f" OR {name} IS NULL" * self.or_missing


@storable("among")
@dataclass(frozen=True)
class Among:
    """The column holds one of these levels. A level that the log never showed is none of them."""

    column: Label
    levels: tuple[Label, ...]
    or_missing: bool

    def holds(self, frame: pd.DataFrame) -> np.ndarray:
        codes, found = pd.factorize(frame[self.column])
        inside = find_labels(found, np.array(self.levels, dtype=object)) >= 0
        return np.append(inside, self.or_missing)[codes]

    def __str__(self) -> str:
        levels = [repr(v) if isinstance(v, str) else label_text(v) for v in self.levels]
        return f"{column_title(self.column)} is " + " or ".join(
            levels + ["missing"] * self.or_missing
        )

    def sql(self, dialect: Dialect) -> str:
        name, levels = dialect.name(self.column), ", ".join(map(dialect.literal, self.levels))
        tests = [f"{name} IN ({levels})"] * bool(levels) + [f"{name} IS NULL"] * self.or_missing
        return " OR ".join(tests)


@storable("leaf")
@dataclass(frozen=True)
class Decision:
    """The action's position among the actions, and the share of the logged rows that end here."""

    action: int
    share: float = 1.0


@storable("branch")
@dataclass(frozen=True)
class Branch:
    condition: Threshold | Among
    then: Node
    otherwise: Node


Node = Decision | Branch


def questions(node: Node) -> Iterator[Threshold | Among]:
    if isinstance(node, Branch):
        yield node.condition
        yield from questions(node.then)
        yield from questions(node.otherwise)


def respelt(node: Node, spellings: Mapping[Label, Mapping[Label, Sequence[str]]]) -> Node:
    """The tree with some columns' levels as a file spells them, such as True as 'yes' or 'Yes'."""
    if isinstance(node, Decision):
        return node
    asked = node.condition
    if isinstance(asked, Among) and (own := spellings.get(asked.column)):
        asked = replace(asked, levels=tuple(text for v in asked.levels for text in own[v]))
    return Branch(asked, respelt(node.then, spellings), respelt(node.otherwise, spellings))


def decide(node: Node, frame: pd.DataFrame) -> np.ndarray:
    """The position of each row's action."""
    if isinstance(node, Decision):
        return np.full(len(frame), node.action)
    sides = decide(node.then, frame), decide(node.otherwise, frame)
    return np.where(node.condition.holds(frame), *sides)


def as_text(node: Node, actions: np.ndarray, indent: str = "") -> Iterator[str]:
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
    """What a reader must know of the tree's dates and durations. It holds no user's text."""
    times = [q for q in questions(node) if isinstance(q, Threshold) and q.kind == "time"]
    return sorted({IN_UTC if isinstance(q.bound, pd.Timestamp) else IN_SECONDS for q in times})


def as_sql(node: Node, actions: np.ndarray, dialect: Dialect) -> str:
    """One expression, after a comment on any times."""
    return "".join(f"/* {note} */\n" for note in time_notes(node)) + _case(node, actions, dialect)


def _case(node: Node, actions: np.ndarray, dialect: Dialect, indent: str = "") -> str:
    """A comparison with NULL is not true, so a gap goes to ELSE as in `decide`."""
    if isinstance(node, Decision):
        return dialect.literal(actions[node.action])
    then, otherwise = (
        _case(n, actions, dialect, indent + "  ") for n in (node.then, node.otherwise)
    )
    return (
        f"CASE\n{indent}  WHEN {node.condition.sql(dialect)} THEN {then}\n"
        f"{indent}  ELSE {otherwise}\n{indent}END"
    )
