"""Trains an ensemble whose strata switch, on the posteriors of a chain."""

from __future__ import annotations

import copy
from dataclasses import fields

import torch
from torch import Tensor, nn

from drl.models.default.dynamics import count_support
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.network import ENDED, Influence, Mixture, MixtureSteps
from drl.models.default.switching.chain import Chain
from drl.models.default.switching.search import ChainSearch
from drl.models.inputs.steps import in_blocks

_TOKEN_RIDGE = 1.0  # in steps: holds an action that a stratum never took to the network's guess


def fit_switching_members(search: ChainSearch, chain: Chain) -> Ensemble:
    """Train the members of the search's ensemble, with the strata of `chain`, and return it.

    Each member takes one step of EM from a chain: it keeps the chain's switches, and learns all
    else with each step shared among the strata by the chain's posterior. For all but the first,
    the chain and the member see the same bootstrap sample, so their spread has the errors of both.
    The strata are put in falling order of their logged reward.
    """
    mixtures, index = search.mixtures, search.index
    ensemble, log, draws = mixtures.ensemble, mixtures.log, mixtures.trainer.draws
    posterior = chain.paths(search.steps, index).posterior
    order = (log.rewards.float() @ posterior / posterior.sum(0)).argsort(descending=True)

    def fit_member(guide: Chain, episodes: Tensor, influence: Influence) -> Mixture:
        """A member from these episodes, which may repeat, and from a chain fitted to them."""
        shares = guide.paths(search.steps, index).posterior[:, order]
        trainer = copy.copy(mixtures.trainer)
        trainer.training = episodes[~torch.isin(episodes, trainer.validation)]
        switches = guide.switches.detach()[order][:, order]
        member = mixtures.fit_mixture(shares, influence, trainer=trainer, switches=switches)
        repeats = episodes.bincount(minlength=len(index))[index.owner]
        _balance_rewards(member, mixtures.steps, weights=shares * repeats[:, None])
        return member

    moves_state = not ensemble.layout.images
    allowed = Influence(moves_state, chain.reads_states, endings=ensemble.ends)
    first = fit_member(chain, mixtures.all_episodes.to(index.owner), allowed)
    gains = mixtures.influence_gains(first)
    first.influence = Influence(**{p.name: gains[p.name].value > 0 for p in fields(Influence)})
    ensemble.members.append(first)
    for _ in range(1, mixtures.n_members):
        episodes = draws.integers(len(index), len(index))
        member = fit_member(search.refitted(chain, episodes), episodes, first.influence)
        ensemble.members.append(member)

    posterior = posterior[:, order]
    mixtures.summarise_log(posterior)
    # Where strata switch, no step is sure of its own. So each stratum's counts sum to its size.
    counts = count_support(mixtures.steps.cells, ensemble.actions.n_cells, posterior)
    ensemble.counts = counts * posterior.sum(0) / counts.sum(0).clamp(min=1e-6)
    richer = search.richer(chain).paths(search.steps, index).posterior
    moves = _do_rewards(search, richer) - _do_rewards(search, posterior)
    ensemble.reward_moves = moves - moves[mixtures.steps.cells].mean()  # the logger's is known
    return ensemble


def _balance_rewards(member: Mixture, steps: MixtureSteps, *, weights: Tensor) -> None:
    """Shift a member's mean rewards, so that under the (rows, strata) `weights` its residuals have
    no slope in the state, and sum to zero for each action in each stratum.

    Gradient steps leave noise in just those sums, and a contrast is made of them.
    """
    network, n_cells = member.outcome_network, member.shape.n_cells
    means = in_blocks(lambda z, a: member(z, a).means, steps.states, steps.actions)
    ended = steps.status == ENDED
    for kind, rows in enumerate((~ended, ended)):
        slopes, shifts = _regress_by_stratum(
            (steps.rewards[:, None] - means[..., kind])[rows],
            states=steps.states[rows],
            cells=nn.functional.one_hot(steps.cells[rows], n_cells),
            weights=weights[rows],
        )
        network.add_linear(kind - 2, leading_slopes=slopes, last_slopes_by_stratum=shifts)


def _do_rewards(search: ChainSearch, posterior: Tensor) -> Tensor:
    """(cells,): each action's do-reward under this (rows, strata) `posterior`, in the log's units,
    by a regression that is linear in the state. Only its change between posteriors is of use."""
    steps, rewards = search.steps, search.mixtures.log.rewards
    _, levels = _regress_by_stratum(
        (rewards - rewards.mean())[:, None].expand_as(posterior),
        states=steps.first.own.T,  # whitened, and without the memory
        cells=nn.functional.one_hot(steps.cells, search.mixtures.ensemble.actions.n_cells),
        weights=posterior,
    )
    return levels @ posterior.mean(0)


def _regress_by_stratum(
    targets: Tensor, *, states: Tensor, cells: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Minimise Σᵢ Σᵤ wᵢᵤ (yᵢᵤ − zᵢᵀβ − γ[cellᵢ, u])², under a token ridge.

    Args:
        targets, weights: (rows, strata) y and w.
        states: (rows, d) z.
        cells: (rows, cells) the indicators of each row's cell.

    Returns:
        The (d,) slopes β, and the (cells, strata) levels γ.
    """
    z, cells, weights = states.double(), cells.double(), weights.double()
    weighted = weights * targets
    sizes = (cells.T @ weights).flatten()
    state_sums = torch.stack([cells.T @ (w[:, None] * z) for w in weights.T], 1).flatten(0, 1)
    gram = torch.cat(
        [
            torch.cat([z.T @ (weights.sum(1, keepdim=True) * z), state_sums.T], 1),
            torch.cat([state_sums, sizes.diag()], 1),
        ]
    )
    cross = torch.cat([z.T @ weighted.sum(1), (cells.T @ weighted).flatten()])
    ridge = _TOKEN_RIDGE * torch.eye(len(gram)).to(gram)
    slopes, levels = torch.linalg.solve(gram + ridge, cross).float().tensor_split([z.shape[1]])
    return slopes, levels.view(cells.shape[1], -1)
