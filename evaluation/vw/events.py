"""One logged decision, whichever format recorded it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from evaluation.tables.names import quote

Features = dict[str, float]
"""Values by name, such as `user.age`. A category is a name such as `user.town=Elm`, worth 1."""


@dataclass(frozen=True)
class Candidate:
    """An action that is described by its features."""

    features: Features
    tag: str = ""


@dataclass(frozen=True, kw_only=True)
class Event:
    """A decision with its outcome.

    Attributes:
        line: Where it starts in the file, from 1.
        actions: Those that were open: `Candidate`s or, in the `cb` format, names. There, a single
            name means that all were open.
        taken: The place in `actions` of the one that was taken.
        policy: The action of a policy to be evaluated, as `vw --eval` reads it.
    """

    line: int
    context: Features
    actions: Sequence[Candidate] | Sequence[str]
    taken: int
    cost: float
    probability: float
    weight: float = 1.0
    time: str | None = None
    policy: str | None = None


class BadLine(ValueError):
    """What is wrong with a line. `on_line` adds its number."""


@contextmanager
def on_line(number: int) -> Iterator[None]:
    try:
        yield
    except BadLine as problem:
        raise ValueError(f"Line {number}: {problem}") from None


def finite(value: object, what: str) -> float:
    """A number, from its text or from JSON."""
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise BadLine(f"{what} must be a finite number, not {quote(str(value))}.")
    return number


def checked_probability(value: object) -> float:
    probability = finite(value, "the probability")
    if not 0 < probability <= 1:
        raise BadLine(f"the probability must be above 0 and at most 1, not {probability:g}.")
    return probability


def add_feature(features: Features, namespace: str, name: str, value: float) -> None:
    """A feature that stands twice counts twice."""
    key = f"{namespace}.{name}" if namespace else name
    features[key] = features.get(key, 0.0) + value
