"""The evidence by which the number of strata is chosen: gains in the held-out likelihood."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

_ACCEPTED = 2  # standard errors of held-out gain that earn another stratum
_CLOSE = 1  # standard errors from that line, within which another split might decide otherwise


@dataclass(frozen=True)
class Gain:
    """The mean rise in a held-out sequence's log-likelihood, and its standard error."""

    value: float
    stderr: float

    @classmethod
    def of(cls, gains: Tensor) -> Gain:
        """From the (n,) rise in each held-out sequence's log-likelihood."""
        return cls(gains.mean().item(), gains.std().item() / len(gains) ** 0.5)

    @property
    def score(self) -> float:
        """The gain in standard errors."""
        return self.value / (self.stderr + 1e-9)

    @property
    def accepted(self) -> bool:
        """Whether the gain is clear enough to keep the larger model."""
        return self.score > _ACCEPTED

    @property
    def close_call(self) -> bool:
        """Whether the gain was nearly accepted, or nearly refused."""
        return abs(self.score - _ACCEPTED) < _CLOSE


@dataclass(frozen=True)
class StrataEvidence:
    """What held-out sequences say for the chosen strata.

    Attributes:
        gain: Their gain over a single stratum.
        trials: What the second stratum, the third and so on each added; none if the user gave
            their number.
    """

    gain: Gain
    trials: tuple[Gain, ...] = ()
