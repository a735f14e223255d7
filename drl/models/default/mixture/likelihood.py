"""What a mixture reads and returns: logged steps, and the terms of their likelihood."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from drl.models.default.paths import StratumPaths, sum_over_paths
from drl.models.inputs.steps import Ragged

FOLLOWED, ENDED, CUT_OFF = STATUSES = range(3)
"""What came after a step: another step; the episode's end; or the end of the log's record of it."""


class MixtureSteps(NamedTuple):
    """Logged steps as a `Mixture` takes them. Each tensor has a row for each step.

    Attributes:
        states: The standardised state, and an indicator for each level of its categories.
        actions: The encoded action, whose last columns are its cell's indicators.
        cells: The action's cell.
        status: FOLLOWED, ENDED or CUT_OFF.
        targets, seen: The next step's `CodeTargets`; zeros without one.
        next_states: The next step's `states`; zeros without one.
        bins: The reward's bin.
        rewards: The reward, as `RewardBins` standardises it.
    """

    states: Tensor
    actions: Tensor
    cells: Tensor
    status: Tensor
    targets: Tensor
    seen: Tensor
    next_states: Tensor
    bins: Tensor
    rewards: Tensor

    def pick(self, rows: Tensor) -> MixtureSteps:
        """Some of the steps."""
        return MixtureSteps._make(part.index_select(0, rows) for part in self)


class OutcomeParameters(NamedTuple):
    """The parameters of what follows an action, in each stratum.

    Attributes:
        ending: (n, strata, 1) the logit of the episode's ending.
        state: (n, strata, ·) the `outputs` that `NextCodeModel` takes.
        bins: (n, strata, statuses · bins) the logits of the reward's bin, for each status.
        means: (n, strata, 2) the standardised mean reward if the episode goes on, and if it ends.
    """

    ending: Tensor
    state: Tensor
    bins: Tensor
    means: Tensor


@dataclass(frozen=True)
class EpisodeLikelihood:
    """The terms of a mixture's likelihood of some episodes.

    Attributes:
        log_prior: (episodes, strata) log p(u | z₁).
        log_steps: (rows, strata) the log-likelihood of each whole step, given u.
        behaviour: (rows, strata, cells) log p(a | z, u).
        outcomes: The parameters of what follows each row's action.
        index: Which rows belong to which episode.
        cells: (rows,) the cell of each step's action.
        switches: (cells, strata, strata) P(u′ | u, a); None if the stratum is fixed.
    """

    log_prior: Tensor
    log_steps: Tensor
    behaviour: Tensor
    outcomes: OutcomeParameters
    index: Ragged
    cells: Tensor
    switches: Tensor | None

    @property
    def log_joint(self) -> Tensor:
        """(episodes, strata): log p(u, episode | z₁), for a stratum that is fixed."""
        return self.log_prior + self.index.total(self.log_steps)

    @property
    def log_marginal(self) -> Tensor:
        """(episodes,): log p(episode | z₁), with u summed out."""
        if self.paths is None:
            return self.log_joint.logsumexp(1)
        return self.index.total(self.paths.log_evidence)

    @property
    def posterior(self) -> Tensor:
        """(episodes, strata): p(u | the whole episode), or its mean over the episode's steps."""
        if self.paths is None:
            return self.log_joint.softmax(1)
        return self.index.total(self.paths.posterior) / self.index.lengths[:, None]

    @property
    def step_posterior(self) -> Tensor:
        """(rows, strata): p(uₜ | the whole episode)."""
        return self.posterior[self.index.owner] if self.paths is None else self.paths.posterior

    @property
    def beliefs(self) -> Tensor:
        """(rows, strata): p(uₜ | all that came before the row's action)."""
        if self.paths is not None:
            return self.paths.beliefs
        logits = self.log_prior[self.index.owner] + self.index.total_before(self.log_steps)
        return logits.softmax(1)

    @cached_property
    def paths(self) -> StratumPaths | None:
        """The sums over the paths of a stratum that switches; None for one that is fixed."""
        if self.switches is None:
            return None
        return sum_over_paths(
            first=self.log_prior.exp(),
            switches=self.switches,
            log_steps=self.log_steps,
            cells=self.cells,
            index=self.index,
        )
