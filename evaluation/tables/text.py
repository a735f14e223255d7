"""A text file's lines, in the encoding that the user named."""

import gzip
from collections.abc import Generator
from pathlib import Path

from evaluation.tables.names import quote


def is_gzip(path: Path) -> bool:
    """Whether the file's name says that it is compressed."""
    return path.suffix.lower() == ".gz"


def read_lines(path: Path, encoding: str) -> Generator[str, None, None]:
    """Yield the lines with their endings, and refuse the first that is not in the encoding."""
    opener = gzip.open if is_gzip(path) else open
    with opener(path, "rt", encoding=encoding, errors="surrogateescape", newline="") as file:
        for number, line in enumerate(file, 1):
            try:
                line.replace("\0", "\udc00").encode()  # undecoded bytes are lone surrogates
            except UnicodeEncodeError as error:
                near = line[max(error.start - 20, 0) : error.start + 20].strip()
                raise ValueError(
                    f"Line {number} is not {encoding} text, near {quote(near)}. Pass the file's "
                    "--encoding: spreadsheets on Windows save cp1252 or utf-16. Unpack a .zip."
                ) from None
            yield line.lstrip("\ufeff")
