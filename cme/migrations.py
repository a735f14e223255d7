"""Brings the document of an older policy file up to the current format.

A document is JSON, in which a stored object is {"class": name, "fields": {...}}. This is the only
module that knows the older formats.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cme.data.columns import find_labels

Fields = dict[str, Any]
Reader = Callable[[Any], Any]

_RENAMED_IN_VERSION_2 = {
    "episode policy": {"logger": "propensity_coefficients", "plan": "q_coefficients"},
    "ranking rule": {"spread": "item_scales"},
}


def migrated(document: Any, version: int, read: Reader) -> Any:
    """The document of a file of that format version, as the current version would write it.

    `read` gives the value of a part that holds no stored object. A step may put a plain array in.
    """
    for step in _STEPS[version - 1 :]:
        document = _with_new_fields(document, partial(step, read=read))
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


def _from_version_1(name: str, fields: Fields, read: Reader) -> Fields:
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


def _from_version_2(name: str, fields: Fields, read: Reader) -> Fields:
    """Version 2 had no guardrails and no costs by row. What is now the policy was spread over the
    learner, its parameters and its card."""
    if name != "policy learner":
        return fields
    card = fields["card"]["fields"]
    listed, safe_action = card.pop("actions"), read(card.pop("safe_action"))
    actions, safe, amounts = read(listed), None, np.zeros(1)
    if actions is not None:
        named = read(fields["parameters"]).get("cost", {})
        amounts = np.zeros(len(actions))
        amounts[find_labels(list(named), actions)] = list(named.values())
    if safe_action is not None:
        safe = int(find_labels([safe_action], actions)[0])
        coverage = fields["coverage"]
        for rule in fields["rule"], *([coverage["fields"]["rule"]] if coverage else []):
            if rule["class"] == "tree rule":
                others = np.delete(np.arange(len(actions)), safe)
                rule["fields"]["fallbacks"] = np.append(safe, others)
    policy = {part: fields.pop(part) for part in ("contexts", "rule", "coverage")}
    costs = {"class": "costs", "fields": {"actions": listed, "amounts": amounts}}
    policy |= {"actions": listed, "safe": safe, "costs": costs}
    policy = {"class": "policy", "fields": policy}
    return fields | {"policy": policy, "gain_over_safe": None, "guardrails": {"dict": []}}


def _from_version_3(name: str, fields: Fields, read: Reader) -> Fields:
    """Version 3 had no flags for categories that agree. It set no point mass of doses apart, and
    its log scales started at 0."""
    if name == "encoder":
        return fields | {"agreements": {"tuple": []}}
    if name == "doses":
        n_amounts = len(read(fields["low"]))
        return fields | {"origin": np.zeros(n_amounts), "gaps": np.zeros((2, n_amounts))}
    return fields


def _from_version_4(name: str, fields: Fields, read: Reader) -> Fields:
    """In version 4 an encoder's only flags were its agreements."""
    if name == "encoder":
        fields["flags"] = fields.pop("agreements")
    return fields


def _from_version_5(name: str, fields: Fields, read: Reader) -> Fields:
    """In version 5 a dose rule did not know where the log lacks a dose."""
    if name == "dose rule":
        return fields | {"barred": {"tuple": []}, "doubtful": None}
    return fields


_STEPS = [_from_version_1, _from_version_2, _from_version_3, _from_version_4, _from_version_5]
"""Step i takes version i + 1 to the next."""
