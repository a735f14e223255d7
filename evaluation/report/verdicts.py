"""One verdict for each of several differences, allowing for how many there are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from cme import Estimate, Estimates

Name = TypeVar("Name")


@dataclass(frozen=True)
class Comparison:
    """A difference, with a 95% `interval` that holds at once for all `among` of its family."""

    estimate: Estimate
    interval: tuple[float, float]
    among: int

    @property
    def verdict(self) -> str:
        low, high = self.interval
        unclear = self.estimate.diagnostics.reliable and low <= 0 <= high
        return "no clear difference" if unclear else str(self.estimate.verdict)

    def sentence(self, baseline: str) -> str:
        if self.verdict != "no clear difference":
            return f"That is {self.verdict} than {baseline}."
        chance = f": one of {self.among} could stand out as far by chance"
        alone = self.estimate.verdict != self.verdict
        return f"That is not clearly different from {baseline}{chance * alone}."

    def to_dict(self) -> dict[str, Any]:
        joint = {"simultaneous_interval": self.interval, "verdict": self.verdict}
        return self.estimate.to_dict() | joint


def compared(differences: Mapping[Name, Estimate]) -> dict[Name, Comparison]:
    ends = Estimates(differences).simultaneous()[["lower", "upper"]].to_numpy().tolist()
    return {
        name: Comparison(estimate, (low, high), len(ends))
        for (name, estimate), (low, high) in zip(differences.items(), ends, strict=True)
    }
