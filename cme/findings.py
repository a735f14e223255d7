"""What a check says when something is wrong with a log or with an answer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self
from warnings import warn

from cme.errors import Message


class Finding(Message):
    """A warning with a code. It is its own text, so it prints and compares as a string.

    Attributes:
        code: Names the kind of fault, such as "no_overlap". Match this, and not the wording.
        message: What is wrong, and what to do.
        unreliable: Whether it spoils the answer. If not, it is only worth a look.
        subject: What it speaks of, such as one arm, where a result has several parts.
    """

    code: str
    message: str
    unreliable: bool
    subject: str

    def __new__(cls, code: str, message: str, unreliable: bool = True, subject: str = "") -> Self:
        finding = super().__new__(cls, f"{subject}: " if subject else "", message)
        finding.code, finding.message = code, message
        finding.unreliable, finding.subject = unreliable, subject
        return finding

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.code, self.message, self.unreliable, self.subject

    def about(self, subject: str) -> Finding:
        return Finding(self.code, self.message, self.unreliable, subject)


def announce(findings: Iterable[str], *, stacklevel: int) -> None:
    """Raises each as a Python warning too. `stacklevel` counts from the caller."""
    for finding in findings:
        warn(finding, stacklevel=stacklevel + 1)
