"""Writing a file so that a failure leaves the old one whole, and nothing else behind."""

from __future__ import annotations

import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

_ENDING_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)
]
"""By default each of these ends Python at once, and runs no `finally`."""
_drafts: set[Path] = set()
"""The files that are being written."""


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a draft: a new file beside `path` to write to. A link at `path` is followed.

    If the block ends well, the draft takes the name and the permissions of `path`. After an error,
    Ctrl-C or SIGTERM it is removed. Only SIGKILL or a crash can leave it, so its name is not hidden
    and says what it is: `list.csv.3f9a1c2e.partial`.

    Raises:
        OSError: If the write fails. Its `filename` is `path`, and its note says so in a sentence.
    """
    target = Path(path).resolve()
    draft = target.with_name(f"{target.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with _temporary(draft):
            if target.exists():
                shutil.copymode(target, draft)
            yield draft
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            draft.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):  # a full disk names no file
            error.filename = str(path)
            del error.filename2
            error.add_note(
                f"{str(path)!r} could not be written: {os.strerror(error.errno)}. Any earlier file "
                "of that name is unchanged."
            )
        raise


def write_atomically(path: str | Path, data: bytes) -> None:
    """Replace the file at `path` with `data`, whole or not at all."""
    with replacing(path) as draft:
        draft.write_bytes(data)


@contextmanager
def _temporary(draft: Path) -> Iterator[None]:
    """Create an empty file, and remove it when the block ends or a signal ends the process.

    A signal that the program handles or ignores itself is left alone.
    """
    caught = []
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        caught = [each for each in _ENDING_SIGNALS if signal.getsignal(each) is signal.SIG_DFL]
    _drafts.add(draft)
    for each in caught:
        signal.signal(each, _remove_drafts_and_end)
    try:
        draft.touch(exist_ok=False)
        try:
            yield
        finally:
            draft.unlink(missing_ok=True)
    finally:
        _drafts.discard(draft)
        for each in caught:
            signal.signal(each, signal.SIG_DFL)


def _remove_drafts_and_end(number: int, frame: FrameType | None) -> None:
    for draft in list(_drafts):
        draft.unlink(missing_ok=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise SystemExit(128 + number)  # a container's first process is not ended by the default
