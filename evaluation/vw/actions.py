"""Which actions of different events are the same one.

`cb_adf` and DSJSON describe each event's actions anew, in any order, and need give them no name.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from evaluation.vw.events import Candidate, Features

MOST_ACTIONS = 1_000
LONGEST_NAME = 40  # characters; actions with longer descriptions are numbered

Key = tuple[str, ...]


def _by_tag(action: Candidate) -> Key:
    return (action.tag,) if action.tag else ()


def _by_id(action: Candidate) -> Key:
    pairs = (name.partition("=") for name in action.features)
    return tuple(level for name, _, level in pairs if level and _own_name(name).lower() == "id")


def _by_words(action: Candidate, numeric: set[str]) -> Key:
    return tuple(sorted(action.features.keys() - numeric))


def _by_features(action: Candidate) -> Key:
    return tuple(sorted(f"{name}:{value!r}" for name, value in action.features.items()))


def _own_name(feature: str) -> str:
    """A feature's name, without its namespace."""
    name, equals, level = feature.partition("=")
    return name.rpartition(".")[2] + equals + level


def action_names(events: Sequence[Sequence[Candidate]]) -> list[list[str]]:
    """A name for each action of each event.

    An action is known by the first of these that tells every event's actions apart, and mostly
    recurs: its tag, its `id`, its words and categories, all its features, or its place in the list.
    """
    features = (action.features for event in events for action in event)
    numeric = {name for own in features for name, value in own.items() if value != 1}
    by_words = partial(_by_words, numeric=numeric)
    describers: list[Callable[[Candidate], Key]] = [_by_tag, _by_id, by_words, _by_features]
    for describe in describers:
        keys = [[describe(action) for action in event] for event in events]
        counts = Counter(key for event in keys for key in event)
        are_apart = () not in counts and all(len(set(event)) == len(event) for event in keys)
        singles = sum(count == 1 for count in counts.values()) if len(events) > 1 else 0
        if are_apart and len(counts) <= MOST_ACTIONS and 2 * singles <= counts.total():
            names = _names(list(counts), has_namespaces=describe in (by_words, _by_features))
            return [[names[key] for key in event] for event in keys]
    warnings.warn(
        "No tag, id or set of features marks the same action across events, so each is known by "
        "its place in the event's list, from 1.",
        stacklevel=4,
    )
    return [[str(place) for place in range(1, len(event) + 1)] for event in events]


def _names(keys: list[Key], *, has_namespaces: bool) -> dict[Key, str]:
    """Each key in words, if all are short. Otherwise numbers from 1, in the order first seen."""
    shared = set.intersection(*map(set, keys)) if len(keys) > 1 else set()
    parts = [[part for part in key if part not in shared] for key in keys]
    names = [" ".join(map(_own_name, own) if has_namespaces else own) for own in parts]
    is_plain = all(0 < len(name) <= LONGEST_NAME for name in names)
    if not is_plain or len(set(names)) < len(names):
        names = [str(number) for number in range(1, len(keys) + 1)]
    return dict(zip(keys, names, strict=True))


def changing_features(
    events: Sequence[Sequence[Candidate]], names: Sequence[Sequence[str]]
) -> list[Features]:
    """For each event, those of its actions' features that are not the same in all events, such as
    a price. They are part of the context, under names such as `action tea.price`."""
    first: dict[str, Features] = {}
    changing: dict[str, set[str]] = {}
    pairs = [list(zip(own, event, strict=True)) for own, event in zip(names, events, strict=True)]
    for name, action in (pair for event in pairs for pair in event):
        differences = first.setdefault(name, action.features).items() ^ action.features.items()
        changing.setdefault(name, set()).update(feature for feature, _ in differences)
    return [
        {
            f"action {name.replace('=', ' ')}.{feature}": value
            for name, action in event
            for feature, value in action.features.items()
            if feature in changing[name]
        }
        for event in pairs
    ]
