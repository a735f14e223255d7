"""Which summaries of the past a log needs, and whether they point to a hidden trait."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from cme.compute.ridge import Ridge
from cme.designs.sequential.endings import CHANCE
from cme.designs.sequential.past.history import PREVIOUS, TOTAL

MISFIT = 0.05  # of the whole variance, added to what is unexplained: smooth features leave some
TRAIT_LEVEL = 0.01  # for the action, once the outcomes have shown that something lasts
CARRYOVER_LEVEL = 0.005  # so often a Markov log gets a needless summary of its actions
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
    `actions` are given the state alone. `taken` (n, k) holds each row's action, standardised."""

    outcomes: PartialRegression
    actions: PartialRegression
    taken: np.ndarray

    def needed(self) -> list[str]:
        """The summaries that help to predict an outcome or an action.

        Earlier actions are kept whenever they matter at all. They may explain little of one row, or
        no more than a stand-in does. But a policy moves them at every step, so that little adds up.
        """
        chosen = self._forward_selection()
        for name in PREVIOUS.format("action"), TOTAL.format("action"):
            if name in self.outcomes.summaries and name not in chosen and self._matters(name):
                chosen.append(name)
        return chosen

    def _matters(self, name: str) -> bool:
        """Whether a summary moves an outcome, or changes what an action does to one.

        These are score tests, with Bonferroni's correction: Σ r u over its standard error, for each
        residual r, and each u among the summary's columns and their products with the actions.
        The variance is the larger of the robust one and the plain one, with `MISFIT` added.
        """
        x, n = self.outcomes.summaries[name], len(self.taken)
        by = np.column_stack([np.ones(n), self.taken])
        sizes = (x**2).T @ by**2 + MISFIT * n
        statistics = []
        for residuals in self.outcomes.targets.T:
            terms = x * residuals[:, None]
            plain = (np.mean(residuals**2) + MISFIT) * sizes
            statistics.append((terms.T @ by) ** 2 / np.maximum((terms**2).T @ by**2, plain))
        return bool(np.max(statistics) > chdtri(1, CARRYOVER_LEVEL / np.size(statistics)))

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
