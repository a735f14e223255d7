"""From a file to the columns that the estimators take."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from evaluation.tables.compression import format_suffix
from evaluation.tables.delimited import read_lines
from evaluation.tables.names import fold, quote
from evaluation.tables.read import readable
from evaluation.vw.actions import action_names, changing_features
from evaluation.vw.context import context_table
from evaluation.vw.dsjson import dsjson_events
from evaluation.vw.events import BadLine, Candidate, Event, on_line
from evaluation.vw.text import text_events

_WHOLE_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")
_EVENT_START = re.compile(r"""\s*(\{.*"_multi"|shared\b|\||[^|]*\S:\S+:\S[^|]*\|)""")


@dataclass(frozen=True, kw_only=True)
class BanditLog:
    """A contextual bandit's log, with a row for each event.

    Attributes:
        context: The shared features, and any of an action's that change from event to event.
        action: The one that was taken.
        outcome: The reward, which is minus the file's cost.
        propensity: The logger's probability of that action.
        allowed: A column for each action, true where it was open.
        weight: 1 / (1 − pdrop), if any events were dropped at random. Pass it as `sample_weight`.
        time: DSJSON's `Timestamp`, if every event has one.
        policy: The actions to be evaluated, in a file for `vw --eval`.
    """

    context: pd.DataFrame
    action: pd.Series
    outcome: pd.Series
    propensity: pd.Series
    allowed: pd.DataFrame
    weight: pd.Series | None
    time: pd.Series | None
    policy: pd.Series | None


def read_vw(path: str | Path, *, max_columns: int = 100, encoding: str = "utf-8") -> BanditLog:
    """Read a Vowpal Wabbit log in the `cb`, `cb_adf` or DSJSON format, plain or compressed.

    Features become columns named `namespace.feature`, with 0 where absent, and `town=Elm` is a
    category. An action of `cb` is its number. In the other formats it is named by its tag, its
    `id`, its words or all its features, or else by its place in the list. An action's features
    that change, such as a price, join the context. Events that have no outcome, or have
    `_skipLearn`, are left out with a warning.

    Fit the result with `fit(log.context, log.outcome, log.action, propensity=log.propensity,
    allowed=log.allowed, sample_weight=log.weight, time=log.time)`.

    Args:
        path: The file. Its content tells the format.
        max_columns: How many features to keep in the context, from the commonest down.
        encoding: That of the file's text.

    Raises:
        ValueError: For a bad line, with its number.
    """
    events = _events(Path(path), encoding)
    contexts = [event.context for event in events]
    if isinstance(events[0].actions[0], Candidate):
        candidates = cast(list[list[Candidate]], [event.actions for event in events])
        names = action_names(candidates)
        own = changing_features(candidates, names)
        contexts = [shared | more for shared, more in zip(contexts, own, strict=True)]
        listed: Sequence[Sequence[str] | None] = names
    else:
        names = cast(list[list[str]], [event.actions for event in events])
        listed = [own if len(own) > 1 else None for own in names]

    policy = [event.policy for event in events if event.policy is not None]
    label = _labels({*chain.from_iterable(names), *policy})
    taken = [label[own[event.taken]] for own, event in zip(names, events, strict=True)]
    weight = pd.Series([event.weight for event in events], name="weight")
    return BanditLog(
        context=context_table(contexts, [event.line for event in events], most=max_columns),
        action=pd.Series(taken, name="action"),
        outcome=pd.Series([0.0 - event.cost for event in events], name="reward"),
        propensity=pd.Series([event.probability for event in events], name="probability"),
        allowed=_allowed(listed, label),
        weight=weight if (weight != 1).any() else None,
        time=_times(events),
        policy=pd.Series([label[name] for name in policy], name="policy") if policy else None,
    )


def looks_like_vw(path: Path, encoding: str) -> bool:
    """Whether a file is named `.vw`, or starts as an event does."""
    if not path.is_file():
        return path.suffix.lower() == ".vw"
    with readable(path):
        if format_suffix(path) == ".vw":
            return True
        try:
            first = next((line for line in read_lines(path, encoding) if line.strip()), "")
        except ValueError:  # it is not text
            return False
    return bool(_EVENT_START.match(first))


def _events(path: Path, encoding: str) -> list[Event]:
    with readable(path):
        lines = enumerate(read_lines(path, encoding), start=1)
        number, first = next(((number, text) for number, text in lines if text.strip()), (1, ""))
        parse = dsjson_events if first.lstrip().startswith("{") else text_events
        found = parse(chain([(number, first)], lines))
    events = [event for event in found if event is not None]
    if not events:
        raise ValueError(f"{quote(path.name)} has no event with a cost and a probability.")
    if len(events) < len(found):
        warnings.warn(
            f"{len(found) - len(events):,} of the {len(found):,} events have no outcome, or are "
            "marked to be skipped. They are left out, and taken to be like the rest.",
            stacklevel=3,
        )
    return events


def _labels(names: set[str]) -> dict[str, int | str]:
    """Each action's label, in sorted order: a whole number if all the names are."""
    if all(_WHOLE_NUMBER.fullmatch(name) for name in names):
        return {name: int(name) for name in sorted(names, key=int)}
    first: dict[str, str] = {}
    for name in sorted(names):
        if (twin := first.setdefault(fold(name), name)) != name:
            problem = f"The actions {quote(twin)} and {quote(name)} are spelled almost alike."
            warnings.warn(f"{problem} They are taken to be two.", stacklevel=3)
    return {name: name for name in sorted(names)}


def _allowed(listed: Sequence[Sequence[str] | None], label: dict[str, int | str]) -> pd.DataFrame:
    """An event that lists no actions had all open."""
    place = {name: column for column, name in enumerate(label)}
    table = np.zeros((len(listed), len(label)), dtype=bool)
    for row, names in enumerate(listed):
        table[row, slice(None) if names is None else [place[name] for name in names]] = True
    return pd.DataFrame(table, columns=list(label.values()))


def _times(events: Sequence[Event]) -> pd.Series | None:
    texts = pd.Series([event.time for event in events], name="Timestamp")
    if texts.hasnans:
        return None
    times = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
    if times.hasnans:
        event = events[int(times.isna().argmax())]
        with on_line(event.line):
            raise BadLine(f'"Timestamp" must be an ISO 8601 time, not {quote(str(event.time))}.')
    return times
