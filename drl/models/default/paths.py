"""Sums over all the paths that a switching stratum may take: the forward–backward algorithm."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from drl.models.inputs.steps import Ragged

_LEAST_LOG_RATIO = -30.0  # so that no step rules a stratum out, and no product underflows


class StratumPaths(NamedTuple):
    """What episodes say of the stratum uₜ of each of their steps.

    Attributes:
        beliefs: (rows, strata) p(uₜ | the steps before t).
        posterior: (rows, strata) p(uₜ | the whole episode).
        log_evidence: (rows,) log p(step t | the steps before t).
        switch_counts: (strata, strata) the expected number of moves from each stratum to each.
    """

    beliefs: Tensor
    posterior: Tensor
    log_evidence: Tensor
    switch_counts: Tensor


@torch.no_grad()
def sum_over_paths(
    first: Tensor, switches: Tensor, log_steps: Tensor, index: Ragged
) -> StratumPaths:
    """Filter and smooth a hidden Markov chain. With Lₜ the likelihood of step t in each stratum,

        forward:   fₜ = bₜ Lₜ / cₜ, where cₜ = Σ bₜ Lₜ;    bₜ₊₁ = fₜ P
        backward:  qₜ = fₜ · P (qₜ₊₁ / bₜ₊₁).

    Args:
        first: (episodes, strata) the belief b at each episode's first step.
        switches: (strata, strata) P, whose row u is the distribution of the stratum after u.
        log_steps: (rows, strata) log L.
        index: Which rows belong to which episode.
    """
    order, counts = index.by_position
    log_steps = log_steps[order]
    largest = log_steps.amax(1, keepdim=True)
    likelihoods = (log_steps - largest).clamp(min=_LEAST_LOG_RATIO).exp().split(counts)

    belief = first[index.owner[order[: counts[0]]]]
    beliefs, filtered, evidence = [], [], []
    for likelihood in likelihoods:
        beliefs.append(belief[: len(likelihood)])
        joint = beliefs[-1] * likelihood
        evidence.append(joint.sum(1, keepdim=True))
        filtered.append(joint / evidence[-1])
        belief = filtered[-1] @ switches

    posterior, switch_counts = filtered, torch.zeros_like(switches)
    for t in reversed(range(1, len(counts))):
        ratio = posterior[t] / beliefs[t].clamp(min=1e-30)
        going_on = posterior[t - 1][: counts[t]]
        switch_counts += going_on.T @ ratio
        going_on *= ratio @ switches.T

    def by_row(values: Tensor) -> Tensor:
        return torch.empty_like(values).index_copy_(0, order, values)

    return StratumPaths(
        beliefs=by_row(torch.cat(beliefs)),
        posterior=by_row(torch.cat(posterior)),
        log_evidence=by_row((torch.cat(evidence).log() + largest)[:, 0]),
        switch_counts=switch_counts * switches,
    )


def draw_paths(paths: StratumPaths, switches: Tensor, index: Ragged, *, uniform: Tensor) -> Tensor:
    """(rows,): one draw of each episode's whole path of strata, from (rows,) `uniform` numbers.

    With b the beliefs and q the posterior, the path is a Markov chain that starts from q₁:

        p(uₜ | uₜ₋₁, the episode) ∝ P(uₜ | uₜ₋₁) qₜ(uₜ) / bₜ(uₜ).
    """
    strata = torch.zeros_like(index.owner)
    order, counts = index.by_position
    for step, rows in enumerate(order.split(counts)):
        weights = paths.posterior[rows]
        if step:
            weights = weights * switches[strata[rows - 1]] / paths.beliefs[rows].clamp(min=1e-30)
        cumulative = weights.cumsum(1)
        strata[rows] = (cumulative[:, :-1] < uniform[rows, None] * cumulative[:, -1:]).sum(1)
    return strata
