"""Brings the document of an older policy file up to the current format.

A document is JSON, in which a stored object is {"class": name, "fields": {...}}. This is the only
module that knows the older formats.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]

_RENAMED_IN_VERSION_2 = {
    "episode policy": {"logger": "propensity_coefficients", "plan": "q_coefficients"},
    "ranking rule": {"spread": "item_scales"},
}


def migrated(document: Any, version: int) -> Any:
    """The document of a file of that format version, as the current version would write it."""
    for step in _STEPS[version - 1 :]:
        document = _with_new_fields(document, step)
    return document


def _with_new_fields(node: Any, step: Callable[[str, Fields], Fields]) -> Any:
    """The document, with each object's fields replaced by `step(its class, its fields)`."""
    if isinstance(node, list):
        return [_with_new_fields(item, step) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _with_new_fields(value, step) for key, value in node.items()}
    if "class" in node:
        node["fields"] = step(node["class"], node["fields"])
    return node


def _from_version_1(name: str, fields: Fields) -> Fields:
    """Version 1 had other names for some fields. It did not say how the log was written, so its
    cells count as they are."""
    renamed = _RENAMED_IN_VERSION_2.get(name, {})
    fields = {renamed.get(field, field): value for field, value in fields.items()}
    if name == "policy learner":
        return fields | {"coverage": None}
    if name == "context columns":
        names = [column["fields"]["name"] for column in fields["encoder"]["fields"]["columns"]]
        unknown = [{"tuple": [name, {"class": "notation", "fields": {}}]} for name in names]
        return {"logged": {"tuple": []}} | fields | {"notations": {"dict": unknown}}
    return fields


_STEPS = [_from_version_1]
"""Step i takes version i + 1 to the next."""
