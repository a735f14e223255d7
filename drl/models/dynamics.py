"""What agents and rollouts need of a fitted model, on tensors.

The letters are the paper's: x is an observation, z the state behind it, a an action, r a reward,
and u the confounder, which may change between steps. Equation numbers refer to the paper,
"Deconfounding Reinforcement Learning in Observational Settings".
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.inputs.actions import ActionCoder
from drl.models.inputs.layout import Layout
from drl.models.inputs.observations import ObservationCoder
from drl.models.inputs.steps import EncodedLog, Ragged, blocks
from drl.trajectories import Trajectories

_MOST_STARTS = 20_000  # enough to cover the log's states, and small in a file


class Transition(NamedTuple):
    """What follows an action in each of n episodes.

    Attributes:
        reward: (n,) in the log's units.
        survival: (n,) the chance that the episode goes on; 0 or 1 where its ending was drawn.
        state: (n, state size) the next state, if it does go on.
    """

    reward: Tensor
    survival: Tensor
    state: Tensor


class ActionSupport(NamedTuple):
    """What the log says of each action cell in each of n states.

    Attributes:
        log_propensities: (n, cells) the logger's log-probabilities; zeros if a model gives none.
        unsupported: (n, cells) whether the log all but never shows the action there, so that what
            follows it is a guess.
    """

    log_propensities: Tensor
    unsupported: Tensor


class Dynamics(nn.Module, ABC):
    """A model of p(u) Πₜ p(xₜ | zₜ, u) p(aₜ | zₜ, u) p(rₜ | zₜ, aₜ, u) p(zₜ₊₁ | zₜ, aₜ, u).

    States are (n, state size), and actions (n, action size) as `actions` encodes them. A *belief*
    is p(u | the episode so far), (n, belief_size). Where the stratum does not show in what an agent
    sees, the belief is always the prior, and has no columns. The defaults here are for that case.

    Attributes:
        layout: The shapes and labels of the fitted log.
        observations, actions: Turn the user's values into tensors, and back.
        starts: (·, state size) a sample of the logged states, from which imagined episodes begin.
        ends: Whether episodes can end.
    """

    ends = False

    def __init__(self, layout: Layout, components: int | None) -> None:
        super().__init__()
        self.layout = layout
        self.observations = ObservationCoder(layout, components)
        self.actions = ActionCoder(layout)
        self.starts: Tensor = nn.Buffer(torch.zeros(0))

    @property
    def device(self) -> torch.device:
        """Where the model's tensors are."""
        return self.starts.device

    # Reading a log

    def encode(self, data: Trajectories) -> EncodedLog:
        """A log as tensors. A gap in a vector takes the last value seen in its sequence."""
        observations = self.layout.observations(data)
        last_seen = None
        if not self.layout.images and np.isnan(observations).any():
            last_seen = pd.DataFrame(observations).groupby(data.owner).ffill().to_numpy()
        return EncodedLog(
            features=self.observations(observations, last_seen),
            actions=self.actions(data.rows.actions),
            rewards=torch.as_tensor(data.rows.rewards, device=self.device),
            ended=torch.as_tensor(data.ended, device=self.device),
            index=Ragged(torch.as_tensor(data.lengths, device=self.device)),
        )

    def encode_blocks(self, data: Trajectories) -> Iterator[tuple[EncodedLog, slice]]:
        """A log as tensors, a few whole sequences at a time, each with its rows in `data.rows`."""
        for block in blocks(data.lengths):
            log, first = self.encode(data[block]), data.first[block.start]
            yield log, slice(first, first + len(log.rewards))

    @abstractmethod
    def infer_states(self, log: EncodedLog) -> Tensor:
        """(rows, state size): the mean of the state at each logged step."""

    @abstractmethod
    def posterior(self, log: EncodedLog) -> Tensor:
        """(sequences, ·): the parameters of p(u | the whole sequence)."""

    def step_posterior(self, log: EncodedLog) -> Tensor:
        """(rows, ·): the parameters of p(uₜ | the whole sequence), at each logged step."""
        return self.posterior(log)[log.index.owner]

    def beliefs(self, log: EncodedLog) -> Tensor:
        """(rows, belief_size): the belief just before each logged action."""
        return log.features[:, :0]

    # Following an episode as it happens

    @property
    def belief_size(self) -> int:
        """The number of strata; or 0 if the belief is always the prior."""
        return 0

    @abstractmethod
    def filter_step(self, features: Tensor, previous: tuple[Tensor, Tensor] | None) -> Tensor:
        """The state, from an observation's features and the `previous` state and action, which are
        None at an episode's first step."""

    @abstractmethod
    def first_posterior(self, features: Tensor) -> Tensor:
        """(n, ·): the parameters of p(u | x₁), from the features of a first observation."""

    def first_belief(self, state: Tensor) -> Tensor:
        """The belief in episodes that begin in `state`."""
        return state[:, :0]

    def update_belief(
        self, belief: Tensor, state: Tensor, action: Tensor, next_state: Tensor
    ) -> Tensor:
        """The belief once `action` has led from `state` to `next_state`.

        The action is an intervention, so it is itself no evidence of u.
        """
        return belief

    # Imagining episodes

    @property
    def holds_log(self) -> bool:
        """Whether it has the samples of the log from which episodes are imagined."""
        return True

    def keep_starts(self, states: Tensor, draws: Draws) -> Tensor:
        """Keep a sample of the logged `states` as `starts`, and return the sampled rows."""
        rows = draws.integers(len(states), min(len(states), _MOST_STARTS))
        self.starts = states[rows]
        return rows

    def draw_starts(self, n: int, draws: Draws) -> tuple[Tensor, Tensor]:
        """`n` logged states from any step, and the belief in each."""
        states = self.starts[draws.integers(len(self.starts), n)]
        return states, self.first_belief(states)

    def draw_first_states(self, n: int, draws: Draws) -> Tensor:
        """`n` states in which an episode may begin."""
        states, _ = self.draw_starts(n, draws)
        return states

    @abstractmethod
    def draw_confounder(self, n: int, draws: Draws, posterior: Tensor | None = None) -> Tensor:
        """(n, ·): draws of u from the prior, or one from each row of `posterior`."""

    def draw_first_confounder(self, state: Tensor, draws: Draws) -> Tensor:
        """(n, ·): draws of u for episodes that begin in `state`."""
        belief = self.first_belief(state) if self.belief_size else None
        return self.draw_confounder(len(state), draws, belief)

    def next_confounder(self, confounder: Tensor, action: Tensor, draws: Draws) -> Tensor:
        """(n, ·): draws of u at the step after one with this `confounder` and `action`."""
        return confounder

    @abstractmethod
    def draw_logged_action(self, state: Tensor, confounder: Tensor, draws: Draws) -> Tensor:
        """A draw from the logging policy, p(a | z, u) (eq. 4)."""

    @abstractmethod
    def next_state(
        self, state: Tensor, action: Tensor, draws: Draws | None, confounder: Tensor | None = None
    ) -> Tensor:
        """A draw from p(z′ | z, a, u) (eq. 6), or its mean without `draws`."""

    @abstractmethod
    def draw_step(
        self, state: Tensor, action: Tensor, confounder: Tensor, draws: Draws
    ) -> Transition:
        """Draw the reward, the ending and the next state, given u (eq. 5 and 6)."""

    def expected_step(
        self, state: Tensor, action: Tensor, belief: Tensor, draws: Draws
    ) -> Transition:
        """The mean reward and the chance of going on under `belief`, and a drawn next state."""
        reward = self.do_reward(state, action)
        return Transition(reward, torch.ones_like(reward), self.next_state(state, action, draws))

    @abstractmethod
    def decode(self, state: Tensor, confounder: Tensor) -> Tensor:
        """(..., features): the mean of p(x | z, u) (eq. 3), as `observations` encodes it."""

    @property
    def averages_paths(self) -> bool:
        """Whether a predicted observation is the mean over drawn paths of states, and not the
        decoded mean path."""
        return False

    # Rewards

    @abstractmethod
    def do_reward(self, state: Tensor, action: Tensor, posterior: Tensor | None = None) -> Tensor:
        """(n,): E[r | z, do(a)] = Σᵤ p(u) E[r | z, a, u] (eq. 8).

        p(u) is the prior, or else each row of `posterior`.
        """

    @abstractmethod
    def observational_reward(
        self, state: Tensor, action: Tensor, belief: Tensor | None = None
    ) -> Tensor:
        """(n,): E[r | z, a] = Σᵤ p(u | z, a) E[r | z, a, u], where the action is evidence of u."""

    # What an agent asks

    def agent_inputs(self, state: Tensor, belief: Tensor) -> Tensor:
        """(n, ·): what an agent's networks are given."""
        return state

    def action_support(self, state: Tensor, belief: Tensor) -> ActionSupport:
        """The logger's propensities in these states, and the actions that the log lacks there."""
        shape = len(state), self.actions.n_cells
        return ActionSupport(state.new_zeros(shape), state.new_zeros(shape, dtype=torch.bool))

    def return_stderr(self) -> float:
        """The standard error of the fitted log's mean return; 0 if a model does not keep it."""
        return 0.0

    def value_bounds(self, discount: float) -> tuple[float, float]:
        """The least and the greatest discounted return that the logged rewards allow."""
        return -np.inf, np.inf

    def shares_states(self, other: Dynamics) -> bool:
        """Whether a state, and an encoded action, mean the same in `other`."""
        if self.layout != other.layout:
            return False
        mine, theirs = self.state_weights(), other.state_weights()
        return len(mine) == len(theirs) and all(map(torch.equal, mine, theirs))

    def state_weights(self) -> list[Tensor]:
        """The tensors that decide what a state means, on the host."""
        return [tensor.cpu() for tensor in self.state_dict().values()]
