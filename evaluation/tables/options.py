"""What a file cannot say about itself."""

from collections.abc import Sequence
from dataclasses import dataclass

OTHER_MARK = {".": ",", ",": "."}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    r"""Settles an ambiguous file. Each field is the command-line flag of the same name.

    Attributes:
        encoding: The encoding of a text file.
        delimiter: The character between cells (``\t`` for a tab). By default, the one of comma,
            semicolon, tab, ``|`` and space that sets the requested names apart.
        decimal: ``.`` or ``,``. By default, the one that the numbers prove.
        thousands: The character between groups of digits.
        missing: Further spellings of a gap in context and numeric columns, such as ``?``.
        categorical: Context or label columns to keep as text, whatever they look like.
        skip_rows: Lines above the header. By default the header is found by its names.
        skip_footer: Non-empty rows to drop from the end. 0 keeps a last row that looks like totals.
        sheet: The name of a workbook's sheet. By default, the one with the requested columns.
        date_format: The ``strptime`` format of dates that are not ISO 8601.
    """

    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    missing: Sequence[str] = ()
    categorical: Sequence[str] = ()
    skip_rows: int | None = None
    skip_footer: int | None = None
    sheet: str | None = None
    date_format: str | None = None

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise ValueError(
                f"Unknown --encoding {self.encoding!r}. Common ones are utf-8, cp1252 and utf-16."
            ) from None
        if self.delimiter in (r"\t", "tab"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (
            len(self.delimiter.encode()) != 1 or self.delimiter in '"\r\n'
        ):
            raise ValueError(f"--delimiter takes one ASCII character, not {self.delimiter!r}.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal takes '.' or ',', not {self.decimal!r}.")
        if self.thousands not in (None, ".", ",", " ", "'"):
            raise ValueError(
                f"--thousands takes '.', ',', a space or an apostrophe, not {self.thousands!r}."
            )
        if self.decimal and self.decimal == self.thousands:
            raise ValueError("--decimal and --thousands must differ.")
        if min(self.skip_rows or 0, self.skip_footer or 0) < 0:
            raise ValueError("--skip-rows and --skip-footer cannot be negative.")
        for field in ("missing", "categorical"):
            given = getattr(self, field)
            object.__setattr__(self, field, (given,) if isinstance(given, str) else tuple(given))

    @property
    def decimal_mark(self) -> str | None:
        """The one that `decimal` states, or `thousands` implies."""
        return self.decimal or OTHER_MARK.get(self.thousands or "")
