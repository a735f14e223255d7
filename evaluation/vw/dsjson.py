"""DSJSON: an event on each line, as a JSON object whose `c` holds the context and the actions."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from evaluation.tables.names import quote
from evaluation.vw.events import (
    BadLine,
    Candidate,
    Event,
    Features,
    add_feature,
    checked_probability,
    finite,
    on_line,
)


def dsjson_events(lines: Iterable[tuple[int, str]]) -> list[Event | None]:
    """The events of numbered lines, with None for each that has no outcome or is to be skipped."""
    events = []
    for number, text in lines:
        if text.strip():
            with on_line(number):
                try:
                    events.append(_event(json.loads(text), line=number))
                except (json.JSONDecodeError, RecursionError) as error:
                    cause = getattr(error, "msg", "nested too deeply")
                    raise BadLine(f"this is not one whole JSON object ({cause}).") from None
    return events


def _event(record: Any, *, line: int) -> Event | None:
    context = record.get("c") if isinstance(record, dict) else None
    if not isinstance(context, dict):
        raise BadLine('the event has no context, "c".')
    record = {key.lower(): value for key, value in record.items()}
    if "_slots" in context or "_outcomes" in record or "_label_ca" in record:
        raise BadLine("events with several slots, or with a continuous action, are not read.")
    actions = context.get("_multi")
    if not (isinstance(actions, list) and actions and all(isinstance(a, dict) for a in actions)):
        raise BadLine('"_multi" must list the actions, as objects.')
    if record.get("_skiplearn") is True or "_label_cost" not in record:
        return None

    dropped = finite(record.get("pdrop", 0), '"pdrop"')
    if not 0 <= dropped < 1:
        raise BadLine(f'"pdrop" must be at least 0 and below 1, not {dropped:g}.')
    return Event(
        line=line,
        context=_features(context),
        actions=[Candidate(_features(each), str(each.get("_tag", ""))) for each in actions],
        taken=_taken(record, n_actions=len(actions)),
        cost=finite(record["_label_cost"], "the cost"),
        probability=checked_probability(record.get("_label_probability")),
        weight=1 / (1 - dropped),
        time=str(record["timestamp"]) if record.get("timestamp") else None,
    )


def _taken(record: dict[str, Any], *, n_actions: int) -> int:
    """`_labelIndex` counts from 0. `_label_Action` is not used: files count it from 0 or from 1."""
    place = finite(record.get("_labelindex"), '"_labelIndex"')
    if not (place.is_integer() and 0 <= place < n_actions):
        raise BadLine(
            f'"_labelIndex" must be the place of the action taken, from 0 to {n_actions - 1}, '
            f"not {place:g}."
        )
    return int(place)


def _features(record: dict[str, Any]) -> Features:
    features: Features = {}
    for key, value in record.items():
        _add(features, "", key, value)
    return features


def _add(features: Features, namespace: str, key: str, value: Any) -> None:
    """An object is a namespace, and text a category. A key that starts with _ is a note."""
    if key == "_text" and isinstance(value, str):
        for word in value.split():
            add_feature(features, namespace, word, 1.0)
    elif key.startswith("_") or value is None:
        return
    elif isinstance(value, dict):
        for name, member in value.items():
            _add(features, f"{namespace}.{key}" if namespace else key, name, member)
    elif isinstance(value, list):
        for place, member in enumerate(value):
            _add(features, namespace, key if isinstance(member, dict) else f"{key}.{place}", member)
    elif isinstance(value, str):
        add_feature(features, namespace, f"{key}={value}", 1.0)
    else:
        add_feature(features, namespace, key, finite(+value, f"the feature {quote(key)}"))
