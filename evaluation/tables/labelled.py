"""Stata, SPSS and SAS files, whose codes may have labels."""

import struct
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from evaluation.tables.compression import format_suffix, open_bytes
from evaluation.tables.layout import Body, table_body
from evaluation.tables.names import Request, quote
from evaluation.tables.options import ReadOptions

READSTAT = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
"""The name of pyreadstat's reader for each suffix of Stata, SPSS and SAS."""
_XPORT_RECORD = 80  # bytes


def read_labelled(path: Path, request: Request, options: ReadOptions) -> Body:
    """A Stata, SPSS or SAS file.

    Value labels stand for their codes, except where the codes are what was measured.
    """
    import pyreadstat  # slow to import, and needed by no other format

    try:
        whole, value_labels = _codes_and_labels(path, options.encoding)
    except (ValueError, struct.error, IndexError, pyreadstat.ReadstatError) as error:
        raise OSError(" ".join(str(error).split())) from None
    codes = whole[list(filter(request.wants, whole))]
    body = table_body(pa.Table.from_pandas(codes), request, header=list(whole))

    for name, at in request.resolve(list(codes)).items():
        column, role = codes.iloc[:, at], request.role(name)
        occurring = set(column.dropna().unique()) - {""}
        labels = value_labels.get(column.name, {})
        labels = {code: labels[code] for code in sorted(occurring.intersection(labels))}
        if not labels:
            continue
        if len(labels) < len(occurring) and role != "label":
            _warn_of_labelled_number(name, labels, options)
        elif {label.lower() for label in labels.values()} <= {"yes", "no", "true", "false"}:
            body.columns[name] = _as_labels(column, labels).cast(pa.string())
        elif role != "numeric":
            body.columns[name] = _as_labels(column, _told_apart(name, labels))
    return body


def _codes_and_labels(path: Path, encoding: str) -> tuple[pd.DataFrame, dict[str, dict[Any, str]]]:
    """The values as they are stored, and for each column that has labels, each code's label."""
    import pyreadstat

    suffix = format_suffix(path)
    read = getattr(pyreadstat, READSTAT[suffix])
    if suffix == ".dta":  # only pandas reads Stata's weeks, months and quarters as dates
        with open_bytes(path) as file:
            frame = pd.read_stata(file, convert_categoricals=False)
        with open_bytes(path) as file:
            _, metadata = read(file, metadataonly=True)
        return frame, metadata.variable_value_labels
    if suffix == ".xpt" and path.stat().st_size % _XPORT_RECORD:  # it would be read up to the cut
        raise OSError("It ends in the middle of a record")
    # Each file names its own encoding, which the flag overrides.
    override = {} if encoding == "utf-8" or suffix == ".por" else {"encoding": encoding}
    frame, metadata = read(path, **override)
    return frame, metadata.variable_value_labels


def _code_text(code: Any) -> str:
    return code if isinstance(code, str) else f"{code:.15g}"


def _as_labels(codes: pd.Series, labels: Mapping[Any, str]) -> pa.ChunkedArray:
    """The column as categories: each code's label, or the code itself if it has none."""
    texts = {code: labels.get(code, _code_text(code)) for code in codes.dropna().unique()}
    return pa.chunked_array([pa.array(codes.map(texts), pa.string()).dictionary_encode()])


def _told_apart(name: str, labels: Mapping[Any, str]) -> dict[Any, str]:
    """The labels, where each that several codes share is followed by its code: `drug (2)`."""
    counts = Counter(labels.values())
    if max(counts.values()) > 1:
        warnings.warn(
            f"Column {quote(name)} has several codes under one label. They stay different levels, "
            "each named by the label and its code.",
            stacklevel=5,
        )
    return {
        code: f"{label} ({_code_text(code)})" if counts[label] > 1 else label
        for code, label in labels.items()
    }


def _warn_of_labelled_number(name: str, labels: Mapping[Any, str], options: ReadOptions) -> None:
    """Among plain numbers, a labelled one such as `99 "refused"` is often a code for a gap."""
    numbers = [code for code in labels if not isinstance(code, str)]
    suspects = [code for code in numbers if _code_text(code) not in options.missing]
    if suspects:
        code, label = _code_text(suspects[-1]), labels[suspects[-1]]
        warnings.warn(
            f"Column {quote(name)} is read as numbers, though {code} is labelled {quote(label)}. "
            f"If that is a gap, pass --missing {code}.",
            stacklevel=5,
        )
