"""Whether the log overlaps a policy enough to speak for it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import pandas as pd

from cme.errors import Message
from cme.results.display import Json, Result, plain

NOT_CHECKED = "Hidden confounding is not checked."


class _Headed(Message):
    """A warning or a note whose first part says what it speaks of."""


def _body(warning: str) -> str:
    return Message(*warning.parts[1:]) if isinstance(warning, _Headed) else warning


def _once(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    """Both sides' texts. What both say is said once, with no heading."""
    shared = set(map(_body, first)) & set(map(_body, second))
    return tuple(dict.fromkeys(_body(t) if _body(t) in shared else t for t in first + second))


@dataclass(frozen=True, eq=False, repr=False)
class Diagnostics(Result):
    """`reliable` speaks only of what a log can show: hidden confounding is not checked.

    Attributes:
        reliable: Whether the log holds enough rows like those the policy would produce.
        warnings: What is wrong, and what to do.
        notes: What the answer takes for granted. Nothing in them is wrong with the log.
        assumption: What no log can check. It is printed wherever the result is.
        effective_sample_size: The number of equally weighted rows that would be as precise.
        unsupported_share: The share of the policy's decisions with almost no example in the log.
        imbalance: The largest standardised difference left after weighting.
        balance: Each column's standardised difference, `before` and `after` weighting.
        sources: With several logs, each one's rows, weight and answer.
    """

    reliable: bool
    warnings: tuple[str, ...]
    effective_sample_size: float
    unsupported_share: float
    imbalance: float = 0.0
    balance: pd.DataFrame | None = None
    sources: pd.DataFrame | None = None
    notes: tuple[str, ...] = ()
    assumption: str = NOT_CHECKED

    def warned(self, *warnings: str, reliable: bool = True) -> Diagnostics:
        """The same, with more warnings. With `reliable=False`, any of them spoils the result."""
        sound = self.reliable and (reliable or not warnings)
        return replace(self, reliable=sound, warnings=(*self.warnings, *warnings))

    def about(self, subject: str) -> Diagnostics:
        """The same, with each warning and note headed by what it speaks of."""
        head = partial(_Headed, f"{subject}: ")
        warnings, notes = (tuple(map(head, texts)) for texts in (self.warnings, self.notes))
        return replace(self, warnings=warnings, notes=notes)

    def merged(self, baseline: Diagnostics) -> Diagnostics:
        """The diagnostics of a comparison, which is as sound as its weaker side."""
        return replace(
            self if self.imbalance >= baseline.imbalance else baseline,
            reliable=self.reliable and baseline.reliable,
            warnings=_once(self.warnings, baseline.warnings),
            effective_sample_size=min(self.effective_sample_size, baseline.effective_sample_size),
            unsupported_share=max(self.unsupported_share, baseline.unsupported_share),
            sources=self.sources,
            notes=_once(self.notes, baseline.notes),
        )

    def lines(self) -> list[str]:
        verdict = "Reliable as to overlap" if self.reliable else "NOT RELIABLE"
        size = f"effective sample size {self.effective_sample_size:,.0f}"
        return [f"{verdict} ({size}). {self.assumption}", *self.warnings, *self.notes]

    def to_dict(self) -> Json:
        fields = vars(self) | {"hidden_confounding_checked": False}
        return dict(plain({name: value for name, value in fields.items() if value is not None}))
