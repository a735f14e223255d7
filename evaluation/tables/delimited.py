"""CSV and TSV files, split into cells of text by pyarrow."""

import codecs
import csv
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from evaluation.tables.layout import (
    HEADER_SEARCH_ROWS,
    PADDING,
    Body,
    data_rows,
    find_header,
    last_label,
)
from evaluation.tables.names import Request, quote
from evaluation.tables.options import ReadOptions
from evaluation.tables.text import is_gzip, read_lines


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    line: int  # the line on which it ends


def read_delimited(path: Path, request: Request, options: ReadOptions) -> Body:
    """Read the requested columns as text, a block at a time."""
    header = _read_header(path, request, options)
    wanted = request.resolve(header.names)
    misfits: dict[int, pa.csv.InvalidRow] = {}  # rows with too few or too many cells, by record

    def set_aside(row: pa.csv.InvalidRow) -> str:
        misfits[row.number - header.line - 1] = row
        return "skip"

    chunks: dict[int, list[pa.Array]] = {position: [] for position in wanted.values()}
    kept, label, multiline = [np.zeros(0, dtype=bool)], "", False
    keys = [str(position) for position in range(len(header.names))]
    # Under its own name pyarrow leaves UTF-8 unchecked, and bad bytes would crash `set_aside`.
    encoding = "utf-8-sig" if codecs.lookup(options.encoding).name == "utf-8" else options.encoding
    try:
        with pa.input_stream(path, "gzip" if is_gzip(path) else None) as stream:
            for block in pa.csv.open_csv(
                stream,
                pa.csv.ReadOptions(
                    column_names=keys,
                    skip_rows=header.line,
                    encoding=encoding,
                    use_threads=False,  # threads cannot number the rows
                ),
                pa.csv.ParseOptions(
                    delimiter=header.delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=set_aside,
                ),
                pa.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
            ):
                multiline = multiline or any(map(_holds_line_break, block.columns))
                kept.append(data_rows(block, header.names))
                rows = block if kept[-1].all() else block.filter(kept[-1])
                label = last_label(rows) or label
                for position, column in chunks.items():
                    column.append(rows.column(position))
    except (pa.ArrowInvalid, UnicodeError):
        _record_lines(path, header, options)  # names the line, which pyarrow does not
        raise

    keep = np.concatenate(kept)
    lines = header.line + 1 + np.arange(len(keep) + len(misfits))
    if multiline or any("\n" in row.text for row in misfits.values()):
        lines = _record_lines(path, header, options)
    body = Body(
        {name: pa.chunked_array(chunks[at], pa.string()) for name, at in wanted.items()},
        np.delete(lines, list(misfits))[keep],
        "line",
        label,
        semicolons=header.delimiter == ";",
    )
    blank = PADDING + header.delimiter + "\x1a"  # DOS ends a file with Ctrl-Z
    strays = {lines[record]: row for record, row in misfits.items() if row.text.strip(blank)}
    _drop_footer(body, strays, options.skip_footer or 0)
    return body


def _read_header(path: Path, request: Request, options: ReadOptions) -> _Header:
    skipped = options.skip_rows or 0
    with closing(read_lines(path, options.encoding)) as lines:
        head = list(islice(lines, skipped, skipped + HEADER_SEARCH_ROWS))
    if not "".join(head).strip(f"{PADDING}\r\n{options.delimiter or ''}"):
        raise ValueError(f"{quote(path.name)} has no header and no rows.")
    candidates = []
    for delimiter in options.delimiter or ",;\t|":
        reader = csv.reader(head, delimiter=delimiter, skipinitialspace=delimiter != " ")
        rows = [
            _Header([cell.strip(PADDING) for cell in row], delimiter, skipped + reader.line_num)
            for row in reader
            if "".join(row).strip()
        ]
        if rows:
            given = options.skip_rows is not None
            candidates.append(rows[0 if given else find_header([r.names for r in rows], request) :])
    header, *below = max(
        candidates, key=lambda rows: (request.score(rows[0].names), len(rows[0].names))
    )
    if len(header.names) == 1 and not request.score(header.names):
        raise ValueError(
            f"Line {header.line} is the single cell {quote(header.names[0])}, with none of the "
            "requested names. Pass the file's --delimiter, or --skip-rows for lines above the "
            "header."
        )
    if not below and len(head) < HEADER_SEARCH_ROWS:
        request.resolve(header.names)
        raise ValueError(f"{quote(path.name)} has no rows of data.")
    # Some programs end the header, or every line but the header, with a delimiter.
    first = below[0].names if below else header.names
    if any(header.names[len(first) :]) or any(first[len(header.names) :]):
        return header
    names = (header.names + [""] * len(first))[: len(first)]
    return _Header(names, header.delimiter, header.line)


def _holds_line_break(cells: pa.StringArray) -> bool:
    text = cells.buffers()[2].to_pybytes()
    return b"\n" in text or b"\r" in text


def _record_lines(path: Path, header: _Header, options: ReadOptions) -> np.ndarray:
    """The line on which each record starts. Refuses an open quote, which would swallow rows."""
    starts = [header.line + 1]
    with closing(read_lines(path, options.encoding)) as lines:
        below = islice(lines, header.line, None)
        reader = csv.reader(below, delimiter=header.delimiter, strict=True)
        try:
            for _ in reader:
                starts.append(header.line + reader.line_num + 1)
        except csv.Error as error:
            raise ValueError(
                f"Line {starts[-1]} opens a quote that does not close with its cell ({error}). "
                "Close or remove the quote."
            ) from None
    return np.array(starts[:-1], dtype=int)


def _drop_footer(body: Body, strays: dict[int, pa.csv.InvalidRow], footer: int) -> None:
    """Drop the last rows, whatever their width, and refuse any other row of the wrong width."""
    lines = np.sort(np.append(body.positions, np.array(list(strays), dtype=int)))
    end = lines[-footer:][0] if footer and len(lines) else lines.max(initial=0) + 1
    for line, row in strays.items():
        if line < end:
            fix = "Mend the line: a cell that holds the delimiter needs quotes."
            if line > body.positions.max(initial=0) > 0:
                fix = f"If it starts a footer, pass --skip-footer {np.sum(lines >= line)}."
            raise ValueError(
                f"Line {line} has {row.actual_columns} cell(s) and the header has "
                f"{row.expected_columns}: {quote(row.text)}. {fix}"
            )
    body.drop_from(end)
