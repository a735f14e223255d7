"""Whether the log can speak for an answer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from cme.findings import Finding
from cme.results.display import Json, Result, plain

NOT_CHECKED = "Hidden confounding is not checked."
NOTHING_CHECKED = "Neither overlap nor hidden confounding is checked."  # in a user's own design
OVERLAP_NOT_CHECKED = "With no context, overlap is not checked."  # it ends a design's assumption


@dataclass(frozen=True, eq=False, repr=False)
class Diagnostics(Result):
    """`reliable` speaks only of what a log can show: hidden confounding is not checked.

    Attributes:
        reliable: Whether the log holds enough rows like those the policy would produce.
        warnings: What is wrong, and what to do. Each is a `Finding`: a text with a `code`.
        notes: What the answer takes for granted. Nothing in them is wrong with the log.
        assumption: What no log can check. It is printed wherever the result is.
        effective_sample_size: The number of equally weighted rows that would be as precise.
        unsupported_share: The share of the policy's decisions with almost no example in the log.
        imbalance: The largest standardised difference left after weighting.
        balance: Each column's standardised difference, `before` and `after` weighting.
        sources: With several logs, each one's rows, weight and answer.
    """

    reliable: bool
    warnings: tuple[Finding, ...]
    effective_sample_size: float
    unsupported_share: float = 0.0
    imbalance: float = 0.0
    balance: pd.DataFrame | None = None
    sources: pd.DataFrame | None = None
    notes: tuple[str, ...] = ()
    assumption: str = NOT_CHECKED

    @classmethod
    def of(
        cls, findings: Iterable[Finding], *, effective_sample_size: float, **measures: Any
    ) -> Diagnostics:
        """Reliable, unless one of the findings says otherwise."""
        clean = cls(True, warnings=(), effective_sample_size=effective_sample_size, **measures)
        return clean.with_findings(findings)

    @property
    def codes(self) -> frozenset[str]:
        """The warnings' codes, such as "no_overlap". They stay when the wording changes."""
        return frozenset(each.code for each in self.warnings if isinstance(each, Finding))

    def with_findings(self, findings: Iterable[Finding]) -> Diagnostics:
        """The same with more warnings. Any that is `unreliable` makes the result so."""
        new = tuple(findings)
        reliable = self.reliable and not any(finding.unreliable for finding in new)
        return replace(self, reliable=reliable, warnings=(*self.warnings, *new))

    def with_notes(self, *notes: str) -> Diagnostics:
        return replace(self, notes=(*self.notes, *notes))

    def about(self, subject: str) -> Diagnostics:
        """The same, with each warning and note headed by what it speaks of."""
        return replace(
            self,
            warnings=tuple(each.about(subject) for each in self.warnings),
            notes=tuple(_as_finding(note).about(subject) for note in self.notes),
        )

    def merged(self, other: Diagnostics) -> Diagnostics:
        """The diagnostics of a comparison, which is as sound as its weaker side."""
        return replace(
            self if self.imbalance >= other.imbalance else other,
            reliable=self.reliable and other.reliable,
            warnings=_each_once(self.warnings, other.warnings),
            effective_sample_size=min(self.effective_sample_size, other.effective_sample_size),
            unsupported_share=max(self.unsupported_share, other.unsupported_share),
            sources=self.sources,
            notes=_each_once(self.notes, other.notes),
        )

    def lines(self) -> list[str]:
        verdict = "Reliable as to overlap"
        if not self.reliable:
            verdict = "NOT RELIABLE"
        elif self.assumption.endswith((NOTHING_CHECKED, OVERLAP_NOT_CHECKED)):
            verdict = "Enough units"
        size = f"effective sample size {self.effective_sample_size:,.0f}"
        return [f"{verdict} ({size}). {self.assumption}", *self.warnings, *self.notes]

    def to_dict(self) -> Json:
        fields = vars(self) | {"codes": sorted(self.codes), "hidden_confounding_checked": False}
        return dict(plain({name: value for name, value in fields.items() if value is not None}))


def _as_finding(text: str) -> Finding:
    return text if isinstance(text, Finding) else Finding("note", text, unreliable=False)


def _each_once(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[Finding, ...]:
    """What both sides say is said once, with no heading."""
    of_first, of_second = ([_as_finding(text) for text in side] for side in (first, second))
    shared = {each.message for each in of_first} & {each.message for each in of_second}
    both = (each.about("") if each.message in shared else each for each in of_first + of_second)
    return tuple(dict.fromkeys(both))
