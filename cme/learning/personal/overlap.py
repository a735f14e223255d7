"""Which single rows the log can compare two arms on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cme.features.terms import Level, Values
from cme.nuisance.holes import Holes
from cme.nuisance.nuisances import Nuisances

MARGIN = 0.25  # of a feature's logged range: fresh rows of a long tail often pass its end a little
RARE, EXPECTED = 0.02, 25
"""An arm is absent from the rows least likely to get it if they show under `RARE` of its usual
rate, and are so many that the usual rate would show it `EXPECTED` times."""


@dataclass(frozen=True)
class PairSupport:
    """Where the log shows both `arms`. It holds no logged row, and travels to Dask workers.

    A supported row lies from `lowest` to `highest` in every feature, and in none of the `holes`.
    The `rankers` also score each arm there above its entry in `floors`, (rankers, arms). A
    number that acts as a code has one of its logged values, which are in `codes`.
    """

    lowest: np.ndarray
    highest: np.ndarray
    holes: list[Holes]
    rankers: Callable[[np.ndarray, np.ndarray], np.ndarray]
    arms: list[int]
    floors: np.ndarray
    codes: dict[Level, np.ndarray]

    @classmethod
    def of(
        cls, nuisances: Nuisances, pair: tuple[int, int], codes: dict[Level, np.ndarray]
    ) -> PairSupport:
        """`codes` holds the logged values of any numbers that only the effect shows to be codes."""
        support, log, x = nuisances.support, nuisances.log, nuisances.data.sample_x
        low = x.min(axis=0)
        high = x.max(axis=0)
        margin = MARGIN * (high - low)
        is_counted = nuisances.outcome.seen * log.weights > 0
        usable = is_counted[log.sample[: support.size]]
        taken = {arm: usable & (support.action == arm) for arm in pair}
        floors = [
            [_floor(scores[:, arm], taken[arm], support.clustering) for arm in pair]
            for scores in support.expected
        ]
        of_outcome = {part.term.level: part.levels for part in nuisances.outcome.codes.values()}
        return cls(
            lowest=low - margin,
            highest=high + margin,
            holes=[support.holes(arm, among=usable) for arm in pair],
            rankers=support.rankers,
            arms=list(pair),
            floors=np.array(floors),
            codes=codes | of_outcome,
        )

    def covers(self, x: np.ndarray) -> np.ndarray:
        """Which of the encoded contexts x are supported, (n,)."""
        covered = np.all((x >= self.lowest) & (x <= self.highest), axis=1)
        x = np.clip(x, self.lowest, self.highest)  # trees refuse what float32 cannot hold
        for category, keys in self.codes.items():
            covered &= np.isin(Values(x)[category], keys)
        if np.isfinite(self.floors).any():
            scores = self.rankers(x, np.zeros(len(x), dtype=int))[:, :, self.arms]
            covered &= np.all(scores > self.floors[:, None], axis=(0, 2))
        return covered & ~np.any([hole.contain(x) for hole in self.holes], axis=0)


def _floor(scores: np.ndarray, taken: np.ndarray, clustering: float) -> float:
    """The highest score at and below which the arm is absent."""
    values, codes = np.unique(scores, return_inverse=True)
    found = np.bincount(codes, taken).cumsum()
    usual = np.bincount(codes).cumsum() * taken.mean()
    absent = values[(found <= RARE * usual) & (usual >= EXPECTED * clustering)]
    return float(absent[-1]) if len(absent) else -np.inf
