"""A tree as one SQL expression, which decides as `predict` and `cme apply` do.

Each question becomes a test that no gap passes, and "or is missing" adds a test for gaps. A gap is
NULL, NaN, empty text, or a spelling that the log's `Notation` lists.
"""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cme.data.columns import Label, label_text
from cme.data.notation import BOOLEANS, NUMBERS, TEXT, TRUTHS, Notation, level_spellings
from cme.data.times import CLOCK_TIMES, DATES, DURATIONS
from cme.learning.rules.dialects import Dialect
from cme.learning.rules.tree import (
    Among,
    Decision,
    Node,
    Threshold,
    clock_text,
    column_title,
    time_notes,
)

GREATEST = "1e308"
"""Every number is at most this, and NaN is not: most databases sort NaN above all numbers, and the
others make every comparison with it false. SQLite sorts stray text above all numbers too."""


def as_sql(
    node: Node, actions: np.ndarray, dialect: Dialect, notations: Mapping[Label, Notation]
) -> str:
    """One CASE expression, after a comment on any times."""

    def case(node: Node, indent: str) -> str:
        if isinstance(node, Decision):
            action = actions[node.action]
            return "NULL" if action is None else dialect.literal(action)
        question, notation = node.condition, notations[node.condition.column]
        name = dialect.name(notation.header or column_title(question.column))
        test = SqlColumn(name, notation, dialect).test(question)
        then = case(node.then, indent + "  ")
        otherwise = case(node.otherwise, indent + "  ")
        return f"CASE\n{indent}  WHEN {test} THEN {then}\n{indent}  ELSE {otherwise}\n{indent}END"

    comments = "".join(f"/* {note} */\n" for note in time_notes(node))
    return comments + case(node, indent="")


@dataclass(frozen=True)
class SqlColumn:
    """Writes the tests of one column, whose `name` is already quoted."""

    name: str
    notation: Notation
    dialect: Dialect

    def test(self, question: Threshold | Among) -> str:
        """True for the rows that answer yes, and false or NULL for the others."""
        if isinstance(question, Among):
            holds = self.notation.holds
            if not question.levels:
                return self._is_gap(holds)
            test = self._among(question.levels)
        elif isinstance(question.bound, pd.Timestamp):
            holds = DATES
            test = self._date(question.bound, below=question.below)
        elif isinstance(question.bound, datetime.time):
            holds = CLOCK_TIMES
            test = self._clock_time(question.bound, below=question.below)
        else:
            holds = NUMBERS
            test = self._number(question.bound, below=question.below)
        return f"{test} OR {self._is_gap(holds)}" if question.or_missing else test

    def _is_gap(self, holds: str | None) -> str:
        """The test for a gap, in a column that `holds` such values."""
        if holds in (NUMBERS, DURATIONS):
            return f"{self._as_number} IS NULL OR NOT ({self.name} <= {GREATEST})"
        if holds == BOOLEANS:
            known = self._listed(TRUTHS[True] + TRUTHS[False])
            return f"COALESCE(LOWER({self._as_text}), '') NOT IN {known}"
        if holds == TEXT:
            return f"COALESCE({self._as_text}, '') IN {self._listed(['', *self.notation.missing])}"
        if holds == CLOCK_TIMES:
            return f"COALESCE({self._as_clock_time}, '') NOT LIKE '%_:__%'"
        if holds == DATES and self.dialect.instant is None:
            return f"COALESCE(CAST({self._as_date} AS VARCHAR), '') NOT LIKE '____-%'"
        return f"{self._as_date if holds == DATES else self.name} IS NULL"

    def _listed(self, values: Iterable[Label]) -> str:
        return f"({', '.join(map(self.dialect.literal, values))})"

    def _without(self, gaps: Iterable[Label], value: str, template: str = "{}") -> str:
        """An expression that is NULL where `value` is one of `gaps`, each put in `template`."""
        for gap in gaps:
            value = f"NULLIF({value}, {template.format(self.dialect.literal(gap))})"
        return value

    @property
    def _as_text(self) -> str:
        return self.dialect.trimmed.format(self.name)

    @property
    def _as_number(self) -> str:
        return self._without(self.notation.missing_numbers, self.name)

    @property
    def _as_clock_time(self) -> str:
        return self._without([gap for gap in self.notation.missing if ":" in gap], self._as_text)

    @property
    def _as_date(self) -> str:
        instant = self.dialect.instant or "{}"
        return self._without(self.notation.missing_dates, instant.format(self.name), instant)

    def _number(self, bound: float, below: bool) -> str:
        literal = self.dialect.literal(bound)
        side = f"< {literal}" if below else f"BETWEEN {literal} AND {GREATEST}"
        return f"{self._as_number} {side}"

    def _among(self, levels: tuple[Label, ...]) -> str:
        if self.notation.holds == BOOLEANS:
            words = [word for level in levels for word in TRUTHS[bool(level)]]
            return f"LOWER({self._as_text}) IN {self._listed(words)}"
        if self.notation.holds == TEXT:
            texts = [text for level in levels for text in level_spellings(label_text(level))]
            return f"{self._as_text} IN {self._listed(texts)}"
        return f"{self.name} IN {self._listed(levels)}"

    def _clock_time(self, bound: datetime.time, below: bool) -> str:
        """Compared as text, in which 08:24 and 8:24 each sort among their like."""
        text = self._as_clock_time
        sign = "<" if below else ">="
        padded = clock_text(bound)
        unpadded = padded[1:] if bound.hour < 10 else "9:60"
        return (
            f"{text} LIKE '__:%' AND {text} {sign} '{padded}' "
            f"OR {text} LIKE '_:%' AND {text} {sign} '{unpadded}'"
        )

    def _date(self, bound: pd.Timestamp, below: bool) -> str:
        zone = "+00:00" if bound.tzinfo or self.notation.zoned else ""
        bound = bound.tz_localize(None)
        if self.dialect.instant is not None:
            literal = self.dialect.instant.format(f"'{bound.isoformat(' ')}{zone}'")
            return f"{self._as_date} {'<' if below else '>='} {literal}"
        before = _is_before(self._as_date, bound, zone)
        is_date = f"CAST({self.name} AS VARCHAR) LIKE '____-%'"
        return f"{is_date} AND ({before})" if below else f"{is_date} AND NOT ({before})"


def _is_before(value: str, bound: pd.Timestamp, zone: str) -> str:
    """A test that is right both for dates and for ISO 8601 text, with no function of dates.

    As text, all of a day's times with a space sort before all those with a T. So a bound within a
    day is compared once in each spelling. Among dates, the second comparison adds nothing.
    """
    day = bound.date().isoformat()
    clock = bound.time().isoformat() + zone if zone else clock_text(bound.time())
    if bound == bound.normalize():
        return f"{value} < '{day} {clock}'" if zone else f"{value} < '{day}'"
    midnight = f"00:00:00{zone}" if zone else "00:00"
    with_t = f"{value} >= '{day}T{midnight}' AND {value} < '{day}T{clock}'"
    return f"{value} < '{day} {clock}' OR {with_t}"
