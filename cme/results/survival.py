"""Survival curves with their bands, and the test of whether two differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from cme.data.columns import Label
from cme.results.diagnostics import Diagnostics
from cme.results.display import Json, Result, plain, printable, pvalue_text
from cme.results.estimate import Estimate, Estimates
from cme.results.joint import largest_gap


class Curve(Estimates):
    """One arm's estimates by time."""

    def band(self, level: float = 0.95) -> pd.DataFrame:
        """By time: the `value`, a band from `lower` to `upper` that holds at all the times at once,
        and whether the point is `reliable`."""
        return self.simultaneous(level).rename_axis("time")


@dataclass(frozen=True, eq=False, repr=False)
class SurvivalCurves(Result):
    """`curves[level][time]` is an `Estimate`. Each time is estimated by itself, so a curve that is
    adjusted for a context may turn back a little, within its error.

    Attributes:
        arms: Each level's `Curve`, the treatment's first.
        at_risk: By level and time, the rows that were still followed and free of events.
        cause: The cause whose cumulative incidence this is. With None, the curves give the chance
            of being free of any event.
    """

    arms: dict[Label, Curve]
    at_risk: pd.DataFrame
    cause: Label = None

    def __getitem__(self, level: Label) -> Curve:
        return self.arms[level]

    @property
    def title(self) -> str:
        return "Free of any event" if self.cause is None else f"Risk of cause {self.cause}"

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """By arm and time: each arm's `Curve.band`, and its number `at_risk`."""
        bands = pd.concat(
            {arm: curve.band(level) for arm, curve in self.arms.items()}, names=["arm"]
        )
        return bands.assign(at_risk=self.at_risk.to_numpy().ravel())

    def to_dict(self) -> Json:
        points = self.to_frame().reset_index().to_dict("records")
        return dict(plain({"cause": self.cause, "points": points}))

    def lines(self) -> list[str]:
        table = self.to_frame().rename(index=printable, level="arm")
        headline = f"{self.title}, with a 95% band along each curve"
        return [headline, *table.to_string(float_format="{:.3f}".format).splitlines()]


@dataclass(frozen=True, eq=False, repr=False)
class CurveTest(Result):
    """A test that two arms have the same curve, at every time up to the horizon.

    Attributes:
        statistic: The largest gap between the curves, as a normal score.
        pvalue: The chance of one so large at any of the times.
        n_times: How many were compared.
        diagnostics: Whether the log can support the test, as of the horizon.
    """

    statistic: float
    pvalue: float
    n_times: int
    diagnostics: Diagnostics

    @classmethod
    def of(cls, gaps: Sequence[Estimate], *, seed: int) -> CurveTest:
        """From the risk differences, in the order of their times."""
        found = largest_gap(gaps, seed=seed)
        return cls(
            found.statistic, found.pvalue, n_times=len(gaps), diagnostics=gaps[-1].diagnostics
        )

    def lines(self) -> list[str]:
        times = f"{self.n_times} time{'s' * (self.n_times > 1)}"
        return [
            f"Test of equal curves: {pvalue_text(self.pvalue)} (compared at {times}).",
            *self.diagnostics.lines(),
        ]

    def to_dict(self) -> Json:
        own = {"statistic": self.statistic, "pvalue": self.pvalue, "n_times": self.n_times}
        return dict(plain(own)) | self.diagnostics.to_dict()
