"""One verdict for each of several differences, allowing for how many there are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from cme import Estimate, Estimates

Name = TypeVar("Name")
UNCLEAR = "no clear difference"


@dataclass(frozen=True)
class Comparison:
    """A difference that is one of a family, such as the effects of all levels.

    Attributes:
        interval: Its simultaneous 95% interval, which holds for the whole family at once.
        family_size: How many differences the family has.
    """

    estimate: Estimate
    interval: tuple[float, float]
    family_size: int

    @classmethod
    def alone(cls, estimate: Estimate) -> Comparison:
        """A difference that is the only one, with its own interval."""
        return cls(estimate, estimate.interval(), family_size=1)

    @property
    def verdict(self) -> str:
        """As `Estimate.verdict`, but by the simultaneous interval."""
        low, high = self.interval
        if self.estimate.reliable and low <= 0 <= high:
            return UNCLEAR
        return str(self.estimate.verdict)

    def sentence(self, baseline: str, subject: str = "That") -> str:
        """The verdict in words. `baseline` names what was subtracted."""
        if self.verdict != UNCLEAR:
            return f"{subject} is {self.verdict} than {baseline}."
        text = f"{subject} shows {UNCLEAR} from {baseline}"
        if self.estimate.verdict != UNCLEAR:  # by itself, it would be clear
            text += f": one of {self.family_size} could stand out as far by chance"
        return f"{text}."

    def to_dict(self) -> dict[str, Any]:
        joint = {"simultaneous_interval": self.interval, "verdict": self.verdict}
        return self.estimate.to_dict() | joint


def compared(differences: Mapping[Name, Estimate]) -> dict[Name, Comparison]:
    """The differences as one family, each with its simultaneous interval."""
    intervals = Estimates(differences).simultaneous()[["lower", "upper"]].to_numpy().tolist()
    return {
        name: Comparison(estimate, interval=(low, high), family_size=len(differences))
        for (name, estimate), (low, high) in zip(differences.items(), intervals, strict=True)
    }
