"""A mixture over whole episodes, in which the stratum may move every part of a step."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.default.mixture.likelihood import (
    ENDED,
    STATUSES,
    EpisodeLikelihood,
    MixtureSteps,
    OutcomeParameters,
)
from drl.models.default.mixture.next_code import CodeTargets, NextCodeModel
from drl.models.default.mixture.stratified import StratifiedNetwork
from drl.models.inputs.steps import Ragged
from drl.networks import mlp, of_cell

_LEAST_PROPENSITY = 0.05  # of an even share; the log shows too little of rarer actions to go on


@dataclass(frozen=True)
class Influence:
    """What the stratum moves, besides the actions and the rewards."""

    first_state: bool = False
    transitions: bool = False
    endings: bool = False


@dataclass(frozen=True)
class MixtureShape:
    """The sizes that every mixture of one log shares.

    Attributes:
        state_inputs, action_inputs: The widths of `MixtureSteps.states` and `.actions`.
        n_cells, n_bins: The action's cells, and the reward's bins.
        hidden: The networks' width.
        ends: Whether episodes can end.
    """

    state_inputs: int
    action_inputs: int
    n_cells: int
    n_bins: int
    hidden: int
    ends: bool


class Mixture(nn.Module):
    """p(u | z₁) Πₜ p(a | z, u) p(end | z, a, u) p(x′ | z, a, u) p(r | z, a, u, end, x′) P(u′|u, a).

    The reward comes last, so that an agent which never sees it can still update its belief, and a
    reward that reappears in the next observation x′ is not counted twice. States and actions come
    as in `MixtureSteps`.

    Attributes:
        influence: Which of the first state, the transitions and the endings depend on u.
        log_shares, prior_network: The logits of p(u), and what z₁ adds to them.
        behaviour_network: Gives the logits of p(a | z, u).
        outcome_network: Gives the `OutcomeParameters`.
        state_links: The effect of each variable of x′ on the later ones.
        reward_links: The effect of the next state on the logits of the reward's bin.
        switches: (cells, strata, strata) P; None for a fixed stratum, whose P is the identity.
    """

    switches: Tensor | None

    def __init__(
        self,
        shape: MixtureShape,
        next_code: NextCodeModel,
        *,
        n_strata: int,
        influence: Influence,
        draws: Draws,
    ) -> None:
        super().__init__()
        self.shape = shape
        self.next_code = next_code
        self.influence = influence
        self.outcome_widths = [1, next_code.n_outputs, len(STATUSES) * shape.n_bins, 2]
        prior_sizes = [shape.state_inputs, max(2, shape.hidden // 4), n_strata]
        self.prior_network = mlp(prior_sizes, draws, last_scale=0.0)
        self.behaviour_network = StratifiedNetwork(
            inputs=shape.state_inputs,
            outputs=shape.n_cells,
            n_strata=n_strata,
            hidden=shape.hidden,
            draws=draws,
        )
        self.outcome_network = StratifiedNetwork(
            inputs=shape.state_inputs + shape.action_inputs,
            outputs=sum(self.outcome_widths),
            n_strata=n_strata,
            hidden=shape.hidden,
            draws=draws,
        )
        self.state_links = nn.Parameter(torch.zeros(next_code.n_targets, next_code.n_targets))
        self.reward_links = nn.Parameter(torch.zeros(shape.state_inputs, shape.n_bins))
        self.log_shares = nn.Parameter(torch.zeros(n_strata))
        self.register_buffer("switches", None)

    @property
    def n_strata(self) -> int:
        return len(self.log_shares)

    @torch.no_grad()
    def start_from(self, steps: MixtureSteps, posterior: Tensor) -> None:
        """Start at each stratum's frequencies, and at a linear fit of the rewards, where the
        (rows, strata) `posterior` assigns the steps to the strata.

        Gradient steps are slow to part the strata, and until they have, an action takes its
        stratum's credit.
        """

        def log_frequencies(labels: Tensor, n_labels: int) -> Tensor:
            """(strata, n_labels): the log of each label's count, over the stratum's mean count."""
            counts = posterior.T @ nn.functional.one_hot(labels, n_labels).float() + 0.5
            return (counts / counts.mean(1, keepdim=True)).log()

        n_bins, ended = self.shape.n_bins, steps.status == ENDED
        self.log_shares.copy_((posterior.sum(0) + 1).log())
        self.behaviour_network.output_biases.copy_(log_frequencies(steps.cells, self.shape.n_cells))
        biases = OutcomeParameters._make(
            self.outcome_network.output_biases.split(self.outcome_widths, 1)
        )
        biases.ending.copy_(log_frequencies(ended.long(), 2).diff())
        biases.bins.copy_(
            log_frequencies(steps.status * n_bins + steps.bins, len(STATUSES) * n_bins)
        )

        design = torch.cat([steps.states, steps.actions, posterior], 1).double()
        ridge = torch.eye(design.shape[1]).to(design)
        weights_of_means = self.outcome_network.shared_weights[:, -2:]
        for kind, rows in enumerate((~ended, ended)):
            gram = design[rows].T @ design[rows] + ridge
            coefficients = torch.linalg.solve(gram, design[rows].T @ steps.rewards[rows].double())
            weights_of_means[:, kind] = coefficients[: -self.n_strata]
            biases.means[:, kind] = coefficients[-self.n_strata :]

    def set_shares(self, shares: Tensor) -> None:
        """Make `log_shares` the log of the strata's overall `shares`, and leave p(u | z₁) as it is.

        That matters only where the first state counts, and `prior_network` takes up the difference.
        """
        if self.influence.first_state:
            *_, last_bias = self.prior_network.parameters()
            last_bias.add_(self.log_shares - shares.log())
            self.log_shares.copy_(shares.log())

    def log_prior(self, states: Tensor) -> Tensor:
        """(n, strata): log p(u | z₁), for episodes that begin in `states`."""
        logits = self.log_shares + self.prior_network(states) * self.influence.first_state
        return logits.log_softmax(-1)

    def behaviour(self, states: Tensor, stratum: Tensor | None = None) -> Tensor:
        """(n, strata, cells): log p(a | z, u); or (n, 1, cells), in each row's one-hot stratum."""
        return self.behaviour_network(states, stratum=stratum).log_softmax(-1)

    def forward(
        self,
        states: Tensor,
        actions: Tensor,
        behaviour: Tensor | None = None,
        stratum: Tensor | None = None,
    ) -> OutcomeParameters:
        """The parameters of what follows `actions`: in every stratum, or in each row's one-hot
        `stratum` alone. Pass `behaviour(states, stratum)` if it is at hand.

        The action's propensity is an input. Without it, what follows the logger's rare actions is
        smoothed towards what follows its usual ones, which it often chose for being better.
        """
        n_cells = self.shape.n_cells
        if behaviour is None:
            behaviour = self.behaviour(states, stratum)
        propensity = (behaviour.detach().exp() * actions[:, None, -n_cells:]).sum(-1, keepdim=True)
        log_ratio = (n_cells * propensity).clamp(min=_LEAST_PROPENSITY).log()
        inputs = torch.cat([states, actions], 1)
        outputs = self.outcome_network(inputs, extra=log_ratio, stratum=stratum)
        ending, state, bins, means = outputs.split(self.outcome_widths, -1)
        if not self.influence.endings:
            ending = _same_for_all_strata(ending)
        if not self.influence.transitions:
            state = _same_for_all_strata(state)
        return OutcomeParameters(ending, state, bins, means)

    def survival(self, outcomes: OutcomeParameters) -> Tensor:
        """(n, strata): the chance that the episode goes on."""
        logits = outcomes.ending[..., 0]
        return torch.sigmoid(-logits) if self.shape.ends else torch.ones_like(logits)

    def bin_logits(
        self, outcomes: OutcomeParameters, status: Tensor, next_states: Tensor
    ) -> Tensor:
        """(n, strata, bins): the logits of the reward's bin, given what came after the step."""
        by_status = outcomes.bins.unflatten(-1, (len(STATUSES), -1))
        logits = by_status.take_along_dim(status[:, None, None, None], 2)[:, :, 0]
        return logits + (next_states @ self.reward_links)[:, None]

    def log_transition(
        self, outcomes: OutcomeParameters, ended: Tensor, next_codes: CodeTargets
    ) -> Tensor:
        """(n, strata): log p(end, x′ | z, a, u), of whether it `ended` and of what came next."""
        of_state = self.next_code.log_likelihood(outcomes.state, self.state_links, next_codes)
        if not self.shape.ends:
            return of_state
        signs = 2 * ended[:, None] - 1
        return of_state + nn.functional.logsigmoid(outcomes.ending[..., 0] * signs)

    def log_steps(
        self, steps: MixtureSteps, behaviour: Tensor, outcomes: OutcomeParameters
    ) -> Tensor:
        """(rows, strata): log p(a, end, x′, the reward's bin | z, u) of each logged step."""
        log_bins = self.bin_logits(outcomes, steps.status, steps.next_states).log_softmax(-1)
        next_codes = CodeTargets(steps.targets, steps.seen)
        return (
            of_cell(behaviour, steps.cells)
            + self.log_transition(outcomes, steps.status == ENDED, next_codes)
            + of_cell(log_bins, steps.bins)
        )

    def squared_errors(self, steps: MixtureSteps, outcomes: OutcomeParameters) -> Tensor:
        """(rows, strata): those of the standardised mean reward."""
        ended = (steps.status == ENDED)[:, None]
        going_on, ending = outcomes.means.unbind(-1)
        return (torch.where(ended, ending, going_on) - steps.rewards[:, None]).square()

    def likelihood(self, steps: MixtureSteps, index: Ragged) -> EpisodeLikelihood:
        """The likelihood of the whole episodes that `index` makes of `steps`."""
        behaviour = self.behaviour(steps.states)
        outcomes = self(steps.states, steps.actions, behaviour)
        return EpisodeLikelihood(
            log_prior=self.log_prior(steps.states[index.first]),
            log_steps=self.log_steps(steps, behaviour, outcomes),
            behaviour=behaviour,
            outcomes=outcomes,
            index=index,
            cells=steps.cells,
            switches=self.switches,
        )


def _same_for_all_strata(parameters: Tensor) -> Tensor:
    """(n, strata, ·) parameters, each replaced by its mean over the strata."""
    if parameters.shape[1] == 1:
        return parameters
    return parameters.mean(1, keepdim=True).expand_as(parameters)
