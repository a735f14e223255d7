"""The tables that tie the confounder to actions and rewards (App. H.3)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from drl.trajectories import Array


@dataclass(frozen=True)
class Confounding:
    """How a hidden stratum `u` moves the behaviour and the extra reward. The paper's by default.

    Parameters
    ----------
    prior : p(u), eq. 24.
    strong : the chance of a strong action (T₁) in each stratum, eq. 25–26.
    good_if_strong, good_if_weak : the chance of the good outcome (R₁) in each stratum, eq. 27–30.
    good, bad, noise : the means and the standard deviation of the extra reward, eq. 31.
    state_dependence : adds up to this much to the log-odds of a strong action, by the state.
    persistence : the chance of keeping the last step's strength, whatever the stratum. Above
        zero it breaks an assumption of `DeconfoundingModel`.
    """

    prior: Sequence[float] = (0.8, 0.2)
    strong: Sequence[float] = (0.24, 0.77)
    good_if_strong: Sequence[float] = (0.93, 0.73)
    good_if_weak: Sequence[float] = (0.87, 0.69)
    good: float = -1.0
    bad: float = -200.0
    noise: float = 2.0
    state_dependence: float = 0.0
    persistence: float = 0.0

    def __post_init__(self) -> None:
        for name in ("prior", "strong", "good_if_strong", "good_if_weak"):
            table = np.asarray(getattr(self, name), float)
            if table.shape != (len(self.prior),) or not ((table >= 0) & (table <= 1)).all():
                raise ValueError(
                    f"{name} must hold {len(self.prior)} probabilities, one a stratum."
                )
        if not np.isclose(sum(self.prior), 1):
            raise ValueError(f"prior must sum to 1, not {sum(self.prior):g}.")
        if not (0 <= self.persistence <= 1 and self.noise >= 0):
            raise ValueError("persistence must be a probability, and noise at least 0.")

    @property
    def means(self) -> Array:
        """(2, strata): the mean extra reward of a weak (row 0) and a strong (row 1) action."""
        return self.bad + (self.good - self.bad) * self._chances_of_good

    @property
    def do_means(self) -> Array:
        """(2,): the mean extra reward when everyone gets a weak, or a strong, action."""
        return self.means @ np.asarray(self.prior)

    @property
    def logged_means(self) -> Array:
        """(2,): the mean extra reward of the logged weak, and strong, actions. It holds for
        behaviour that looks at the stratum alone."""
        joint = np.array([1 - np.asarray(self.strong), self.strong]) * np.asarray(self.prior)
        return (joint * self.means).sum(1) / joint.sum(1)

    @property
    def contrast(self) -> float:
        """What a strong action is truly worth over a weak one, a step."""
        return float(self.do_means[1] - self.do_means[0])

    def draw_strata(self, n: int, rng: np.random.Generator) -> Array:
        """(n,): a stratum for each sequence."""
        return rng.choice(len(self.prior), n, p=np.asarray(self.prior))

    def chance_of_strong(self, lean: Array, previous: Array | None) -> Array:
        """(n, strata): the logger's chance of a strong action, given each state's `World.lean`
        and whether the `previous` action was strong:

            (1 − persistence) · expit(logit(strong) + state_dependence · lean)
            + persistence · previous.
        """
        chance = expit(logit(self.strong) + self.state_dependence * lean[:, None])
        if previous is None:
            return chance
        return (1 - self.persistence) * chance + self.persistence * previous[:, None]

    def draw_extra(self, strong: Array, strata: Array, rng: np.random.Generator) -> Array:
        """(n,): the extra reward (eq. 23), given whether each action is `strong` and its stratum:
        Gaussian about `good` or about `bad`."""
        is_good = rng.random(len(strata)) < self._chances_of_good[strong.astype(int), strata]
        return rng.normal(np.where(is_good, self.good, self.bad), self.noise)

    @property
    def _chances_of_good(self) -> Array:
        """(2, strata): the chance of the good outcome after a weak, and after a strong, action."""
        return np.array([self.good_if_weak, self.good_if_strong])
