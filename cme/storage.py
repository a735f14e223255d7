"""A learned policy in a file: versioned, checksummed, and read without running code.

The first line is JSON: the format, its version, and the SHA-256 of the rest. The rest is a NumPy
archive of arrays. One of them is a JSON document that says how they fit together.
A change to a stored class's fields needs a new `VERSION`, and a step in `cme.migrations`.
"""

from __future__ import annotations

import dataclasses
import datetime
import hashlib
import io
import json
import zipfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import pandas as pd

from cme.errors import InputError
from cme.files import write_atomically
from cme.migrations import migrated

FORMAT = "cme-drl policy"
VERSION = 6
_LONGEST_HEADER = 200
_MISFITS = ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile

T = TypeVar("T")
_CLASSES: dict[str, Any] = {}
_NAMES: dict[type, str] = {}
_HOMES = (
    "cme.learning.rules.saved",
    "cme.learning.rules.doses",
    "cme.learning.rules.ranking",
    "cme.designs.sequential.learning.learner",
)
"""Between them these modules import every stored class. The quickest to import comes first."""


class Saved(Protocol):
    """The whole content of a file."""

    def restore(self) -> Any:
        """The estimator that was saved."""


def storable(name: str) -> Callable[[type[T]], type[T]]:
    """Lets a dataclass be stored. Its `name` and its fields' names are part of the format."""

    def register(cls: type[T]) -> type[T]:
        _CLASSES[name], _NAMES[cls] = cls, name
        return cls

    return register


def save(path: str | Path, saved: Saved) -> None:
    """Write a storable value. An existing file is replaced whole or not at all."""
    arrays: dict[str, Any] = {}
    document = json.dumps(_pack(saved, arrays)).encode()
    arrays["version"] = np.array(VERSION)  # the checksum does not cover the header's
    archive = io.BytesIO()
    np.savez_compressed(archive, document=np.frombuffer(document, np.uint8), **arrays)
    body = archive.getvalue()
    write_atomically(path, _header(VERSION, body) + body)


def load(path: str | Path) -> Any:
    """The learner that `save` wrote to `path`, ready to predict. Loading runs no code."""
    saved = read(path)
    try:
        return saved.restore()
    except _MISFITS as error:
        raise _damaged(path) from error


def read(path: str | Path) -> Saved:
    """The value that `save` wrote to `path`."""
    name = repr(str(path))
    with Path(path).open("rb") as file:
        header = file.readline(_LONGEST_HEADER)
        if FORMAT.encode() not in header:
            raise InputError(
                f"{name} is not a stored policy, or its start is damaged. Give a file that a "
                "learner's save or `cme learn --save` wrote."
            )
        body = file.read()
    damaged = _damaged(path)
    try:
        version = int(json.loads(header)["version"])
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    if version > VERSION:
        raise InputError(
            f"{name} has format version {version}, and this cme-drl reads up to {VERSION}. "
            "Upgrade cme-drl. If it is up to date, the file is damaged."
        )
    if version < 1 or header != _header(version, body):
        raise damaged
    try:
        with np.load(io.BytesIO(body), allow_pickle=False) as arrays:
            if arrays.get("version", version) != version:
                raise damaged
            document = json.loads(arrays["document"].tobytes())
            document = migrated(document, version, read=lambda part: _unpack(part, arrays))
            saved: Saved = _unpack(document, arrays)
    except _MISFITS as error:
        raise damaged from error
    if not hasattr(saved, "restore"):
        raise damaged
    return saved


def _damaged(path: str | Path) -> InputError:
    return InputError(f"{str(path)!r} is damaged. Copy it again, or save the policy again.")


def _stored_class(name: str) -> Any:
    for module in _HOMES:
        if name not in _CLASSES:
            import_module(module)
    return _CLASSES[name]


def _header(version: int, body: bytes) -> bytes:
    """The first line of a file whose other bytes are `body`."""
    fields = {"format": FORMAT, "version": version, "sha256": hashlib.sha256(body).hexdigest()}
    return json.dumps(fields).encode() + b"\n"


def _pack(value: Any, arrays: dict[str, Any]) -> Any:
    """A value as JSON holds it, with its arrays moved to `arrays`."""
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in _NAMES:
        fields = {f.name: _pack(getattr(value, f.name), arrays) for f in dataclasses.fields(value)}
        return {"class": _NAMES[type(value)], "fields": fields}
    if isinstance(value, np.ndarray) and value.dtype != object:
        arrays[key := str(len(arrays))] = value
        return {"array": key}
    if isinstance(value, pd.Timestamp | np.datetime64):
        return {"time": pd.Timestamp(value).isoformat()}
    if isinstance(value, datetime.time):
        return {"clock": value.isoformat()}
    if isinstance(value, pd.Interval):
        return {"interval": _pack([value.left, value.right, value.closed], arrays)}
    if isinstance(value, dict):
        return {"dict": _pack(list(value.items()), arrays)}
    if isinstance(value, list):
        return [_pack(item, arrays) for item in value]
    for tag, kind in ("tuple", tuple), ("labels", np.ndarray), ("index", pd.Index):
        if isinstance(value, kind):
            return {tag: _pack(list(value), arrays)}
    raise InputError(
        f"The policy holds {value!r}, and a {type(value).__name__} cannot be stored. Name columns "
        "and actions by text or numbers."
    )


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "time": pd.Timestamp,
    "clock": datetime.time.fromisoformat,
    "interval": lambda parts: pd.Interval(*parts),
    "dict": dict,
    "tuple": tuple,
    "labels": lambda items: np.fromiter(items, object, len(items)),
    "index": pd.Index,
}


def _unpack(node: Any, arrays: Any) -> Any:
    """The value that `_pack` turned into this part of a document."""
    if isinstance(node, list):
        return [_unpack(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    if "class" in node:
        fields = {name: _unpack(field, arrays) for name, field in node["fields"].items()}
        return _stored_class(node["class"])(**fields)
    ((tag, content),) = node.items()
    return arrays[content] if tag == "array" else _BUILDERS[tag](_unpack(content, arrays))
