"""The names of estimates that are computed from others."""

from __future__ import annotations

from typing import Protocol


class Named(Protocol):
    """An estimate's name, and the column of y that it is about, which may be ""."""

    @property
    def name(self) -> str: ...

    @property
    def outcome(self) -> str: ...


def joined(first: Named, sign: str, second: Named) -> str:
    """The name of a sum, a difference, a product or a ratio. It says which outcomes are meant
    where those differ, as in "clicks / views under always 1"."""
    if first.outcome == second.outcome:
        return f"{bracketed(first.name)} {sign} {bracketed(second.name)}"
    if first.name == second.name and first.outcome and second.outcome:
        return f"{first.outcome} {sign} {second.outcome} under {bracketed(first.name)}"
    return f"{bracketed(_with_outcome(first))} {sign} {bracketed(_with_outcome(second))}"


def bracketed(name: str) -> str:
    """In brackets, if it is itself a sum, a difference or a ratio."""
    return f"({name})" if any(sign in name for sign in (" − ", " + ", " / ")) else name


def _with_outcome(side: Named) -> str:
    return side.name if side.outcome in ("", side.name) else f"{side.outcome} under {side.name}"
