"""The text formats. A line reads `label 'tag |namespace feature feature:value |namespace ...`.

In `cb` a line is an event. In `cb_adf` a block of lines is: the context, then one an action.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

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

CACHED_LINES = 4_096  # the same actions' lines come again in every block


class _Outcome(NamedTuple):
    """A label's `action:cost:probability`. `place` is its place among the label's words."""

    place: int
    cost: float
    probability: float


class _Line(NamedTuple):
    """`actions` are all that the label names. Lines of one `block` have no blank line between."""

    number: int
    block: int
    actions: list[str]
    outcome: _Outcome | None
    tag: str
    features: Features

    @property
    def is_shared(self) -> bool:
        return self.actions == ["shared"]


def text_events(lines: Iterable[tuple[int, str]]) -> list[Event | None]:
    """The events of numbered lines, with None for each that has no outcome."""
    parsed, block = [], 0
    for number, text in lines:
        if not text.strip():
            block += 1
            continue
        with on_line(number):
            parsed.append(_parse(text, number=number, block=block))
    if _is_in_blocks(parsed):
        return [_block_event(list(own)) for _, own in groupby(parsed, key=lambda line: line.block)]
    return list(_line_events(parsed))


def _parse(text: str, *, number: int, block: int) -> _Line:
    label, bar, rest = text.partition("|")
    if not bar and label.strip() != "shared":
        raise BadLine(f"{quote(text.strip())} has no |. Write action:cost:probability | features.")
    words, tag = label.split(), ""
    if bar and words and (words[-1].startswith("'") or not label[-1].isspace()):
        tag = words.pop().removeprefix("'")
    if not words and (tag == "shared" or tag.count(":") == 2) and "'" not in label:
        raise BadLine(f"{quote(tag)} touches the |, which makes it a tag. Put a space between.")
    actions = [word.partition(":")[0] for word in words]
    return _Line(
        number=number,
        block=block,
        actions=actions,
        outcome=_outcome(words),
        tag=tag,
        features=_features(rest.rstrip()),
    )


def _outcome(words: Sequence[str]) -> _Outcome | None:
    """Of the one action in a label that has a probability."""
    found, has_cost = [], False
    for place, word in enumerate(words):
        action, *numbers = word.split(":")
        if not action or '"' in action or len(numbers) > 2:
            raise BadLine(f"{quote(word)} is not action:cost:probability.")
        if numbers:
            has_cost = True
            cost = finite(numbers[0], "the cost")
        if len(numbers) == 2 and (len(words) == 1 or finite(numbers[1], "the probability")):
            found.append(_Outcome(place, cost, checked_probability(numbers[1])))
    if len(found) > 1:
        raise BadLine("several actions have a probability. Only the one that was taken may.")
    if has_cost and not found:
        raise BadLine("the label has a cost and no probability. Write action:cost:probability.")
    return found[0] if found else None


@lru_cache(CACHED_LINES)
def _features(text: str) -> Features:
    """From all that follows the first bar. A word that touches a bar names a namespace."""
    features: Features = {}
    for group in text.split("|"):
        words = group.split()
        namespace, scale = "", 1.0
        if words and not group[0].isspace():
            namespace, colon, factor = words.pop(0).partition(":")
            scale = finite(factor, f"the scale of {quote(namespace)}") if colon else 1.0
        for word in words:
            name, value = _feature(word)
            add_feature(features, namespace, name, scale * value)
    return features


def _feature(word: str) -> tuple[str, float]:
    """`word` is worth 1, `word:2.5` has a value, and `word:text` is a category."""
    name, colon, value = word.partition(":")
    if not colon:
        return name, 1.0
    if not value:
        raise BadLine(f"the feature {quote(word)} has no value after its colon.")
    try:
        float(value)
    except ValueError:
        return f"{name}={value}", 1.0
    return name, finite(value, f"the feature {quote(name)}")


def _is_in_blocks(lines: Sequence[_Line]) -> bool:
    """Whether this is `cb_adf`, where at most half the lines have an outcome, often as action 0."""
    taken = [line.actions[line.outcome.place] for line in lines if line.outcome]
    if any(line.is_shared for line in lines) or set(taken) == {"0"}:
        return True
    return 2 * len(taken) <= len(lines) and not any(len(line.actions) > 1 for line in lines)


def _block_event(lines: list[_Line]) -> Event | None:
    first = lines[0]
    candidates = lines[1:] if first.is_shared else lines
    labelled = [place for place, line in enumerate(candidates) if line.outcome]
    starts = [line for line in candidates if line.is_shared]
    starts += [candidates[place] for place in labelled[1:]]
    if starts:
        with on_line(min(line.number for line in starts)):
            raise BadLine(
                f"the event of line {first.number} has a second outcome, or a late shared line. "
                "End each cb_adf event with a blank line; in a cb file, keep the labelled lines."
            )
    if not labelled:
        return None
    outcome = candidates[labelled[0]].outcome
    assert outcome is not None
    return Event(
        line=first.number,
        context=first.features if first.is_shared else {},
        actions=[Candidate(line.features, line.tag) for line in candidates],
        taken=labelled[0],
        cost=outcome.cost,
        probability=outcome.probability,
    )


def _line_events(lines: Sequence[_Line]) -> Iterator[Event | None]:
    """For `--eval`, each label starts with a policy's action. That shows where it comes twice."""
    has_policy = any(line.outcome and line.actions[0] in line.actions[1:] for line in lines)
    for line in lines:
        if line.outcome is None:
            yield None
            continue
        if has_policy and line.outcome.place == 0:
            with on_line(line.number):
                raise BadLine("other labels start with a policy's action, and this one does not.")
        start = int(has_policy)
        yield Event(
            line=line.number,
            context=line.features,
            actions=line.actions[start:],
            taken=line.outcome.place - start,
            cost=line.outcome.cost,
            probability=line.outcome.probability,
            policy=line.actions[0] if has_policy else None,
        )
