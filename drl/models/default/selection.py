"""How many strata held-out episodes support."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

_ACCEPTED = 2  # standard errors of held-out gain that earn another stratum
_CLEAR = 1  # standard errors from that line, within which another split might decide otherwise


@dataclass(frozen=True)
class Gain:
    """A rise in the held-out log-likelihood of a sequence."""

    value: float
    stderr: float

    @classmethod
    def of(cls, gains: Tensor) -> Gain:
        """From each held-out sequence's."""
        return cls(gains.mean().item(), gains.std().item() / len(gains) ** 0.5)

    @property
    def score(self) -> float:
        """In standard errors."""
        return self.value / (self.stderr + 1e-9)

    @property
    def accepted(self) -> bool:
        return self.score > _ACCEPTED

    @property
    def narrow(self) -> bool:
        """Whether it was a close call, either way."""
        return abs(self.score - _ACCEPTED) < _CLEAR


@dataclass(frozen=True)
class Choice:
    """The strata's gain over a single one, and what each stratum that was tried added."""

    gain: Gain
    trials: tuple[Gain, ...] = ()
    """From the second stratum on; none if their number was given."""
