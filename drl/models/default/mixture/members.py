"""Trains an ensemble's members, once a search has found the strata: fixed ones, or switching."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from drl.models.default.dynamics import count_support
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.likelihood import ENDED, MixtureSteps
from drl.models.default.mixture.network import Influence, Mixture
from drl.models.default.mixture.search import Guide, MixtureSearch
from drl.models.inputs.steps import in_blocks

_MEMBERS, _FEWEST_MEMBERS = 6, 3  # fewer widen a t interval, and more cost time
_TOKEN_RIDGE = 1.0  # in steps: holds an action that a stratum never took to the network's guess


def fit_members(
    search: MixtureSearch,
    guide: Guide,
    allowed: Influence,
    *,
    refit: Callable[[Tensor], Guide] | None = None,
) -> Ensemble:
    """Train the members of the search's ensemble, and return it.

    The first sees the whole log, and decides which of the `allowed` parts the stratum moves. Each
    other one sees a bootstrap sample of the episodes, so their spread is the sampling error.

    That error includes the strata's own. Members learn fixed strata again themselves, starting
    from the first member's. Strata that switch they take as given, so `refit` must find those
    again from each sample of episodes.
    """
    ensemble, index, draws = search.ensemble, search.log.index, search.trainer.draws
    episodes_alike = (index.mean_length / index.lengths)[index.owner]  # weights for the rows

    def add_member(guide: Guide, episodes: Tensor, influence: Influence) -> Guide:
        """Train a member on these episodes, which may repeat. Gives the strata that it ends on."""
        trainer = copy.copy(search.trainer)
        trainer.training = episodes[~torch.isin(episodes, trainer.validation)]
        member = search.fit_mixture(guide, influence, trainer=trainer)
        if guide.switches is None:
            guide = Guide(search.posterior(member)[index.owner])
        sizes = episodes_alike @ guide.posterior + 1
        member.set_shares(sizes / sizes.sum())
        repeats = episodes.bincount(minlength=len(index))[index.owner]
        _balance_rewards(member, search.steps, weights=guide.posterior * repeats[:, None])
        ensemble.members.append(member)
        return guide

    guide = add_member(guide, search.all_episodes, allowed)
    first = ensemble.members[0]
    gains = search.influence_gains(first)
    first.influence = Influence(**{part: gain.value > 0 for part, gain in gains.items()})
    for _ in range(1, max(_FEWEST_MEMBERS, round(min(1, search.effort) * _MEMBERS))):
        episodes = draws.integers(len(index), len(index))
        add_member(refit(episodes) if refit else guide, episodes, first.influence)
    _summarise_log(search, guide)
    return ensemble


def reward_moves(search: MixtureSearch, posterior: Tensor, *, richer: Tensor) -> Tensor:
    """(cells,): how far each action's do-reward moves from the strata of one (rows, strata)
    `posterior` to those of a `richer` one, in the log's units.

    Each do-reward comes from a regression that is linear in the observation, whose own errors
    cancel in the difference. The logger's mean reward is known, so the moves average to 0 over it.
    """
    log, cells = search.log, search.steps.cells
    rewards = (log.rewards - log.rewards.mean())[:, None]
    codes = in_blocks(search.ensemble.filter.encoder, log.features)

    def do_rewards(weights: Tensor) -> Tensor:
        _, levels = _regress_by_stratum(
            rewards,
            states=codes - codes.mean(0),
            cells=cells,
            n_cells=search.ensemble.actions.n_cells,
            weights=weights,
        )
        return levels @ weights.mean(0)

    moves = do_rewards(richer) - do_rewards(posterior)
    return moves - moves[cells].mean()


def _summarise_log(search: MixtureSearch, guide: Guide) -> None:
    """Give the trained ensemble what it keeps of the log, whose strata are those of `guide`."""
    ensemble, trainer, log = search.ensemble, search.trainer, search.log
    states = ensemble.infer_states(log)
    parts = search.likelihoods(ensemble.members[0], search.all_episodes)
    beliefs = torch.cat([part.beliefs for part in parts])
    ensemble.beliefs_at_starts = beliefs[ensemble.keep_starts(states, trainer.draws)]
    ensemble.first_states = states[log.index.first[trainer.training[: len(ensemble.starts)]]]
    ensemble.return_error = log.index.total(log.rewards).std() / len(log.index) ** 0.5
    counts = count_support(search.steps.cells, ensemble.actions.n_cells, guide.posterior)
    if guide.switches is not None:
        # Where strata switch, no step is sure of its own. So each stratum's counts sum to its size.
        counts = counts * guide.posterior.sum(0) / counts.sum(0).clamp(min=1e-6)
    ensemble.counts = counts


def _balance_rewards(member: Mixture, steps: MixtureSteps, *, weights: Tensor) -> None:
    """Shift a member's mean rewards, so that under the (rows, strata) `weights` its residuals have
    no slope in the state, and sum to zero for each action in each stratum.

    Gradient steps leave noise in just those sums, and a contrast is made of them.
    """
    used = weights.any(1).nonzero()[:, 0]
    steps, weights = steps.pick(used), weights[used]
    means = in_blocks(lambda z, a: member(z, a).means, steps.states, steps.actions)
    ended = steps.status == ENDED
    for kind, rows in enumerate((~ended, ended)):
        slopes, shifts = _regress_by_stratum(
            (steps.rewards[:, None] - means[..., kind])[rows],
            states=steps.states[rows],
            cells=steps.cells[rows],
            n_cells=member.shape.n_cells,
            weights=weights[rows],
        )
        member.outcome_network.add_linear(
            kind - 2, leading_slopes=slopes, last_slopes_by_stratum=shifts
        )


def _regress_by_stratum(
    targets: Tensor, *, states: Tensor, cells: Tensor, n_cells: int, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Minimise Σᵢ Σᵤ wᵢᵤ (yᵢᵤ − zᵢᵀβ − γ[cellᵢ, u])², under a token ridge.

    Args:
        targets, weights: (rows, strata) y and w.
        states: (rows, d) z.
        cells: (rows,) each row's cell, of `n_cells`.

    Returns:
        The (d,) slopes β, and the (cells, strata) levels γ.
    """

    def by_cell(values: Tensor) -> Tensor:
        return values.new_zeros(n_cells, values.shape[1]).index_add_(0, cells, values)

    z, weights = states.double(), weights.double()
    weighted = weights * targets
    state_sums = torch.stack([by_cell(w[:, None] * z) for w in weights.T], 1).flatten(0, 1)
    gram = torch.cat(
        [
            torch.cat([z.T @ (weights.sum(1, keepdim=True) * z), state_sums.T], 1),
            torch.cat([state_sums, by_cell(weights).flatten().diag()], 1),
        ]
    )
    cross = torch.cat([z.T @ weighted.sum(1), by_cell(weighted).flatten()])
    ridge = _TOKEN_RIDGE * torch.eye(len(gram)).to(gram)
    slopes, levels = torch.linalg.solve(gram + ridge, cross).float().tensor_split([z.shape[1]])
    return slopes, levels.view(n_cells, -1)
