"""Which summaries of the past a log needs, and whether they point to a hidden trait."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from cme.compute.ridge import Ridge
from cme.designs.sequential.endings import CHANCE
from cme.designs.sequential.past.history import TOTAL

MISFIT = 0.05  # of the whole variance, added to what is unexplained: smooth features leave some
TRAIT_LEVEL = 0.01  # for the action, once the outcomes have shown that something lasts
REWARD_SHARE, STATE_SHARE, ACTION_SHARE = 0.005, 0.02, 0.25
"""That a first summary must explain: of a reward; of an ending or a next state; or of an action. A
past that moves only the action biases nothing, and sharp logging rules are fitted worst."""
FURTHER_SHARE = 0.1  # of those, for each further summary


@dataclass(frozen=True, eq=False)
class PartialRegression:
    """Some `targets` (n, m) and the named `summaries` (n, k), each less what the present row
    predicts of it. `n_rows` (m,) is how many rows speak for each target."""

    targets: np.ndarray
    summaries: dict[str, np.ndarray]
    n_rows: np.ndarray

    def explained(self, name: str, *, given: Sequence[str], level: float = CHANCE) -> np.ndarray:
        """(m,): of what the `given` summaries leave of each target, the share that one more
        explains. It is 0 where chance could give it."""
        before = self._unexplained(given)
        fall = before - self._unexplained([*given, name])
        is_real = self.n_rows * fall > chdtri(self.summaries[name].shape[1], level) * before
        return np.asarray(is_real * fall / (before + MISFIT))

    def _unexplained(self, names: Sequence[str]) -> np.ndarray:
        """(m,): the mean squared residuals of a ridge regression on these summaries.

        Of a summary that the state already holds, smooth features still leave about `MISFIT`. That
        remainder predicts the targets' own misfit, so the penalty is as large.
        """
        squares = np.sum(self.targets**2, axis=0)
        if names:
            x = np.hstack([self.summaries[name] for name in names])
            cross = x.T @ self.targets
            ridge = Ridge.factor(x.T @ x, MISFIT * len(x))
            squares -= np.sum(cross * ridge.solve(cross), axis=0)
        return np.asarray(squares / len(self.targets))


@dataclass(frozen=True, eq=False)
class SummaryRegressions:
    """`outcomes` are the reward, the ending and the next state, given the state and the action.
    `actions` are given the state alone."""

    outcomes: PartialRegression
    actions: PartialRegression

    def needed(self) -> list[str]:
        """The summaries that help to predict an outcome or an action.

        Another summary may predict about as well in place of the total dose. But a policy moves the
        dose and not its stand-in, so the dose is kept whenever it predicts the reward by itself.
        """
        chosen = self._forward_selection()
        dose = TOTAL.format("action")
        is_left_out = chosen and dose not in chosen and dose in self.outcomes.summaries
        if is_left_out and self.outcomes.explained(dose, given=[])[0] > REWARD_SHARE:
            chosen.append(dose)
        return chosen

    def _forward_selection(self) -> list[str]:
        chosen: list[str] = []
        while others := [name for name in self.outcomes.summaries if name not in chosen]:
            gains = {name: self._gain(name, given=chosen) for name in others}
            best = max(gains, key=gains.__getitem__)
            if gains[best] <= (FURTHER_SHARE if chosen else 1):
                break
            chosen.append(best)
        return chosen

    def _gain(self, name: str, *, given: Sequence[str]) -> float:
        """The most that a summary explains, as a multiple of what a first one must."""
        reward, *later = self.outcomes.explained(name, given=given)
        action = self.actions.explained(name, given=given).max()
        return float(max(reward / REWARD_SHARE, max(later) / STATE_SHARE, action / ACTION_SHARE))

    def show_lasting_trait(self) -> bool:
        """Whether the total of earlier rewards predicts an outcome and also, beyond all the other
        summaries, the action.

        That total measures a trait that the log lacks, but with noise. If the logging policy saw
        the trait itself, adjusting for the total leaves a bias, and hides the memory that shows it.
        """
        total = TOTAL.format("reward")
        others = [name for name in self.outcomes.summaries if name != total]
        return bool(
            total in self.outcomes.summaries
            and self.outcomes.explained(total, given=[]).any()
            and self.actions.explained(total, given=others, level=TRAIT_LEVEL).any()
        )
