"""How each database quotes names and text, trims text, and reads a time."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np

from cme.data.columns import Label, label_text, suggest
from cme.errors import Argument, InputError

_BACKSLASHED = {"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r"}


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """One database's SQL.

    Attributes:
        quote: The mark around a name.
        name_escapes: How a name writes each of its special characters.
        text_escapes: How text in single quotes does.
        trimmed: A template for a value of any type as text, without its padding.
        instant: A template for a date, or ISO 8601 text, as a point in time. None if there is no
            such function.
        capitals: Whether a plain name is stored in capitals.
        substitutes: Whether ${name} is replaced by a variable before the query is parsed.
    """

    quote: str
    name_escapes: Mapping[str, str]
    text_escapes: Mapping[str, str]
    trimmed: str
    instant: str | None
    capitals: bool = False
    substitutes: bool = False

    def name(self, name: str) -> str:
        """A column's name, quoted."""
        if self.substitutes and "${" in name:
            raise InputError(f"This database reads the ${{ in {name!r} as a variable. Rename it.")
        if self.capitals and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_$]*", name):
            name = name.upper()
        return _quoted(name, mark=self.quote, escapes=self.name_escapes)

    def literal(self, value: Label) -> str:
        """A boolean, a number or, for anything else, text."""
        if isinstance(value, bool | np.bool_):
            return str(value).upper()
        text = label_text(value)
        if isinstance(value, Real) and np.isfinite(float(value)):
            return text
        quoted = _quoted(text, mark="'", escapes=self.text_escapes)
        return quoted.replace("${", r"$\u007B") if self.substitutes else quoted


def _quoted(text: str, mark: str, escapes: Mapping[str, str]) -> str:
    if "\0" in text:
        raise InputError(f"SQL cannot hold the NUL character in {text!r}. Rename it.")
    return mark + "".join(escapes.get(character, character) for character in text) + mark


DIALECTS = {
    # Standard SQL has no escapes, so the tab and the no-break space stand in the query themselves.
    "standard": Dialect(
        quote='"',
        name_escapes={'"': '""'},
        text_escapes={"'": "''"},
        trimmed="TRIM(CAST({} AS VARCHAR), ' \t\xa0')",
        instant=None,
    ),
    # SQLite takes an unknown name in double quotes for text, and one in backticks for an error.
    "sqlite": Dialect(
        quote="`",
        name_escapes={"`": "``"},
        text_escapes={"'": "''"},
        trimmed="TRIM({}, CHAR(9, 10, 13, 32, 160))",
        instant="JULIANDAY({})",
    ),
    "mysql": Dialect(
        quote="`",
        name_escapes={"`": "``"},
        text_escapes={"\\": r"\\", "'": "''"},
        trimmed=(
            "REGEXP_REPLACE(CONVERT({} USING utf8mb4) COLLATE utf8mb4_bin, "
            "'^[[:space:]]+|[[:space:]]+$', '')"
        ),
        instant="CAST({} AS DATETIME(6))",
    ),
    "spark": Dialect(
        quote="`",
        name_escapes={"`": "``"},
        text_escapes=_BACKSLASHED,
        trimmed=r"BTRIM(CAST({} AS STRING), ' \t\r\n\u00A0')",
        instant="TRY_CAST({} AS TIMESTAMP)",
        substitutes=True,
    ),
    "bigquery": Dialect(
        quote="`",
        name_escapes=_BACKSLASHED | {"`": r"\`"},
        text_escapes=_BACKSLASHED,
        trimmed="TRIM(CAST({} AS STRING))",
        instant="SAFE_CAST({} AS TIMESTAMP)",
    ),
    "snowflake": Dialect(
        quote='"',
        name_escapes={'"': '""'},
        text_escapes=_BACKSLASHED,
        trimmed=r"TRIM(CAST({} AS VARCHAR), ' \t\r\n\u00A0')",
        instant="CAST({} AS TIMESTAMP_TZ)",
        capitals=True,
    ),
}


def dialect_named(name: str) -> Dialect:
    if name not in DIALECTS:
        raise InputError("Unknown ", Argument("dialect"), f" {name!r}. {suggest(name, DIALECTS)}")
    return DIALECTS[name]
