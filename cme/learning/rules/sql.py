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
            return dialect.literal(actions[node.action])
        question, notation = node.condition, notations[node.condition.column]
        name = dialect.name(notation.header or column_title(question.column))
        test = SqlColumn(name, notation, dialect).test(question)
        then, otherwise = case(node.then, indent + "  "), case(node.otherwise, indent + "  ")
        return f"CASE\n{indent}  WHEN {test} THEN {then}\n{indent}  ELSE {otherwise}\n{indent}END"

    comments = "".join(f"/* {note} */\n" for note in time_notes(node))
    return comments + case(node, indent="")


@dataclass(frozen=True)
class SqlColumn:
    """Writes the tests of one column, whose `name` is already quoted.

    Each private method for a kind of question returns its test, and then the test for a gap.
    """

    name: str
    notation: Notation
    dialect: Dialect

    def test(self, question: Threshold | Among) -> str:
        """True for the rows that answer yes, and false or NULL for the others."""
        if isinstance(question, Among):
            test, gap = self._among(question.levels)
            if not question.levels:
                return gap
        elif isinstance(question.bound, pd.Timestamp):
            test, gap = self._date(question.bound, below=question.below)
        elif isinstance(question.bound, datetime.time):
            test, gap = self._clock_time(question.bound, below=question.below)
        else:
            test, gap = self._number(question.bound, below=question.below)
        return f"{test} OR {gap}" if question.or_missing else test

    def _without(self, value: str, gaps: Iterable[Label]) -> str:
        """An expression that is NULL wherever `value` is one of `gaps`."""
        for gap in gaps:
            value = f"NULLIF({value}, {self.dialect.literal(gap)})"
        return value

    def _listed(self, values: Iterable[Label]) -> str:
        return f"({', '.join(map(self.dialect.literal, values))})"

    @property
    def _as_text(self) -> str:
        return self.dialect.trimmed.format(self.name)

    @property
    def _as_number(self) -> str:
        return self._without(self.name, self.notation.missing_numbers)

    @property
    def _is_no_number(self) -> str:
        return f"{self._as_number} IS NULL OR NOT ({self.name} <= {GREATEST})"

    def _number(self, bound: float, below: bool) -> tuple[str, str]:
        literal = self.dialect.literal(bound)
        side = f"< {literal}" if below else f"BETWEEN {literal} AND {GREATEST}"
        return f"{self._as_number} {side}", self._is_no_number

    def _among(self, levels: tuple[Label, ...]) -> tuple[str, str]:
        if self.notation.holds == NUMBERS:
            return f"{self._as_number} IN {self._listed(levels)}", self._is_no_number
        if self.notation.holds == BOOLEANS:
            word = f"LOWER({self._as_text})"
            named = self._listed(text for level in levels for text in TRUTHS[bool(level)])
            known = self._listed(TRUTHS[True] + TRUTHS[False])
            return f"{word} IN {named}", f"COALESCE({word}, '') NOT IN {known}"
        if self.notation.holds == TEXT:
            named = self._listed(text for v in levels for text in level_spellings(label_text(v)))
            gaps = self._listed(["", *self.notation.missing])
            return f"{self._as_text} IN {named}", f"COALESCE({self._as_text}, '') IN {gaps}"
        return f"{self.name} IN {self._listed(levels)}", f"{self.name} IS NULL"

    def _clock_time(self, bound: datetime.time, below: bool) -> tuple[str, str]:
        """Compared as text, in which 08:24 and 8:24 each sort among their like."""
        text, sign = self._without(self._as_text, self.notation.missing), "<" if below else ">="
        padded = clock_text(bound)
        unpadded = padded[1:] if bound.hour < 10 else "9:60"
        test = (
            f"{text} LIKE '__:%' AND {text} {sign} '{padded}' "
            f"OR {text} LIKE '_:%' AND {text} {sign} '{unpadded}'"
        )
        return test, f"COALESCE({text}, '') NOT LIKE '%_:__%'"

    def _date(self, bound: pd.Timestamp, below: bool) -> tuple[str, str]:
        zone = "+00:00" if bound.tzinfo or self.notation.zoned else ""
        bound = bound.tz_localize(None)
        if self.dialect.instant is None:
            return self._date_or_text(bound, zone, below=below)
        instant = self.dialect.instant.format
        value = instant(self.name)
        for gap in self.notation.missing_dates:
            value = f"NULLIF({value}, {instant(self.dialect.literal(gap))})"
        literal = instant(self.dialect.literal(bound.isoformat(" ") + zone))
        return f"{value} {'<' if below else '>='} {literal}", f"{value} IS NULL"

    def _date_or_text(self, bound: pd.Timestamp, zone: str, below: bool) -> tuple[str, str]:
        """By comparisons that are right both for dates and for ISO 8601 text.

        As text, all of a day's times with a space sort before all those with a T. So a bound within
        a day is met once in each spelling. Among dates, the second comparison adds nothing.
        """
        value = self._without(self.name, self.notation.missing_dates)
        day = bound.date().isoformat()
        clock = bound.time().isoformat() + zone if zone else clock_text(bound.time())
        if bound != bound.normalize():
            midnight = f"00:00:00{zone}" if zone else "00:00"
            before = (
                f"{value} < '{day} {clock}' "
                f"OR {value} >= '{day}T{midnight}' AND {value} < '{day}T{clock}'"
            )
        else:
            before = f"{value} < '{day} {clock}'" if zone else f"{value} < '{day}'"
        text = f"CAST({value} AS VARCHAR)"
        side = f"({before})" if below else f"NOT ({before})"
        return f"{text} LIKE '____-%' AND {side}", f"COALESCE({text}, '') NOT LIKE '____-%'"
