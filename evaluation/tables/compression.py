"""Text files that are compressed, and read as they are unpacked."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from evaluation.tables.names import quote


def _only_file(archive: zipfile.ZipFile) -> str:
    """The name of an archive's one file. What macOS adds beside it does not count."""
    names = [
        member.filename
        for member in archive.infolist()
        if not member.is_dir()
        and not member.filename.startswith("__MACOSX/")
        and not member.filename.endswith(".DS_Store")
    ]
    if len(names) != 1:
        name = Path(archive.filename or "").name
        raise ValueError(f"{quote(name)} holds {len(names)} files. Unpack it, and give one table.")
    return names[0]


@contextmanager
def _open_zip(path: Path, mode: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive:
        try:
            member = archive.open(_only_file(archive))
        except RuntimeError as error:  # it has a password, or an unknown kind of compression
            raise ValueError(f"Cannot open {quote(path.name)}: {error}. Unpack it.") from None
        with member:
            yield member


OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in OPENERS


def format_suffix(path: Path) -> str:
    """The suffix of the file once it is unpacked, in lower case: `.csv` for `log.csv.xz`."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            return Path(_only_file(archive)).suffix.lower()
    return Path(path.stem if is_compressed(path) else path).suffix.lower()


def open_bytes(path: Path) -> Any:
    """A context manager for the file's bytes, unpacked if its suffix says so."""
    return OPENERS.get(path.suffix.lower(), open)(path, "rb")


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """The text with its own line endings. A byte outside the encoding is a lone surrogate."""
    with (
        open_bytes(path) as raw,
        io.TextIOWrapper(raw, encoding=encoding, errors="surrogateescape", newline="") as text,
    ):
        yield text
