"""What it gains to treat people in the order of a ranking."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Protocol, Self

import numpy as np
import pandas as pd

from cme.errors import Argument, InputError
from cme.results.diagnostics import Diagnostics
from cme.results.display import Json, Result, plain, shown
from cme.results.estimate import Estimate

SHARES = np.arange(1, 21) / 20  # at which the curve is drawn
PRINTED = 0.1, 0.3, 0.5  # shares in the printed summary


class Gains(Protocol):
    """What a ranking computes from the logged rows. The estimates are those of `QiniCurve`.
    `band_levels` gives the levels of the gains' and the advantages' own intervals, at which those
    at all the `shares` hold at once."""

    def gain(self, share: float) -> Estimate: ...

    def advantage(self, share: float) -> Estimate: ...

    def area(self) -> Estimate: ...

    def band_levels(self, shares: np.ndarray, level: float) -> tuple[float, float]: ...


@dataclass(frozen=True, eq=False, repr=False)
class QiniCurve(Result):
    """A Qini curve. Gains are changes in the mean outcome over the whole population.

    Attributes:
        area: What targeting gains over treating at random, averaged over all shares.
        curve: By share treated: the `gain` over treating no one, the gain of a `random` choice,
            and their difference, the `advantage`. The bands (`lower`, `upper`, `advantage_lower`,
            `advantage_upper`) hold the whole curve at once, with probability `level`.

    Examples:
        >>> from cme import TreatmentEffect
        >>> from evaluation.simulated.personal import WORLDS
        >>> log = WORLDS["Nie-Wager B"].draw(500, seed=0)
        >>> TreatmentEffect(random_state=0).fit(log.X, log.y, log.action).ranking().area.verdict
        'better'
    """

    area: Estimate
    curve: pd.DataFrame
    level: float
    name: str
    gains: Gains | None = None

    @classmethod
    def of(cls, gains: Gains, level: float, name: str) -> Self:
        """The curve at the `SHARES`, with bands at this `level`."""
        gain_level, advantage_level = gains.band_levels(SHARES, level)
        rows = []
        for share in SHARES:
            gain = gains.gain(share)
            advantage = gains.advantage(share)
            row = {"gain": gain.value}
            row["lower"], row["upper"] = gain.interval(gain_level)
            row["random"] = gain.value - advantage.value
            row["advantage"] = advantage.value
            row["advantage_lower"], row["advantage_upper"] = advantage.interval(advantage_level)
            rows.append(row | {"reliable": gain.reliable})
        curve = pd.DataFrame(rows, index=pd.Index(SHARES, name="share"))
        return cls(area=gains.area(), curve=curve, level=level, name=name, gains=gains)

    @property
    def diagnostics(self) -> Diagnostics:
        return self.area.diagnostics

    def gain(self, share: float) -> Estimate:
        """Treating the top `share`, against treating no one. Divided by `share`, it is the average
        effect of those treated."""
        return self._at(share).gain(share)

    def advantage(self, share: float) -> Estimate:
        """Treating the top `share`, against treating as many at random."""
        return self._at(share).advantage(share)

    def _at(self, share: float) -> Gains:
        if not (isinstance(share, Real) and 0 < share <= 1):
            problem = f" must be above 0 and at most 1, such as 0.3 for the top 30%, not {share!r}."
            raise InputError(Argument("share"), problem)
        if self.gains is None:
            raise ValueError("A pickled ranking keeps nothing of the log's rows. Read its curve.")
        return self.gains

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"gains": None}

    def lines(self) -> list[str]:
        headline, *checks = self.area.lines()
        shares = [
            f"The top {row.Index:.0%} gain {shown(row.gain, 3)} ({self.level:.0%} band "
            f"{shown(row.lower, 3)} to {shown(row.upper, 3)}), "
            f"and as many at random {shown(row.random, 3)}."
            for row in self.curve.loc[list(PRINTED)].itertuples()
        ]
        return [f"{self.name}, {headline}", *shares, *checks]

    def to_dict(self) -> Json:
        fields = {"name": self.name, "level": self.level, "curve": self.curve}
        return {"area": self.area.to_dict()} | plain(fields)

    def to_frame(self) -> pd.DataFrame:
        return self.curve.copy()
