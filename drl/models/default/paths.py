"""Sums over all the paths that a switching stratum may take: the forward–backward algorithm."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from drl.models.inputs.steps import Ragged
from drl.trajectories import Array

_LEAST_LOG_RATIO = -30.0  # so that no step rules a stratum out, and no product underflows


class StratumPaths(NamedTuple):
    """What episodes say of the stratum uₜ of each of their steps.

    Attributes:
        beliefs: (rows, strata) p(uₜ | the steps before t).
        filtered: (rows, strata) p(uₜ | the steps up to and including t).
        posterior: (rows, strata) p(uₜ | the whole episode).
        log_evidence: (rows,) log p(step t | the steps before t).
        switch_counts: The expected number of moves from each stratum to each, shaped like P.
    """

    beliefs: Tensor
    filtered: Tensor
    posterior: Tensor
    log_evidence: Tensor
    switch_counts: Tensor


@torch.no_grad()
def sum_over_paths(
    *, first: Tensor, switches: Tensor, log_steps: Tensor, cells: Tensor, index: Ragged
) -> StratumPaths:
    """Filter and smooth a hidden Markov chain. With Lₜ the likelihood of step t in each stratum,

        forward:   fₜ = bₜ Lₜ / cₜ, where cₜ = Σ bₜ Lₜ;    bₜ₊₁ = fₜ Pₜ
        backward:  qₜ = fₜ · Pₜ (qₜ₊₁ / bₜ₊₁).

    Args:
        first: (episodes, strata) the belief b at each episode's first step.
        switches: (cells, strata, strata) P after each cell of the action, or (1, ·, ·) after all.
            Its row u is the distribution of the stratum that follows u.
        log_steps: (rows, strata) log L.
        cells: (rows,) the cell of each step's action.
        index: Which rows belong to which episode.
    """
    order, counts = index.by_position
    # The loops take a few small operations a step, which NumPy dispatches faster than torch does.
    # Strata lie along the first axis, where sums over them are fastest.
    matrices, cell_of = switches.cpu().numpy(), cells[order].cpu().numpy() % len(switches)
    log_steps = log_steps.T.index_select(1, order)
    largest = log_steps.amax(0)
    filtered = (log_steps - largest).clamp(min=_LEAST_LOG_RATIO).exp().cpu().numpy()
    beliefs, evidence = np.empty_like(filtered), np.empty_like(filtered[0])
    steps = [slice(*bounds) for bounds in pairwise(accumulate(counts, initial=0))]

    def times(matrices: Array, columns: Array, rows: slice) -> Array:
        """Each of these rows' (strata,) column, multiplied by the matrix of its action."""
        if len(matrices) == 1:
            return matrices[0] @ columns
        return np.einsum("ruv,vr->ur", matrices[cell_of[rows]], columns)

    belief = first[index.owner[order[: counts[0]]]].T.cpu().numpy()
    for rows, count in zip(steps, counts, strict=True):
        beliefs[:, rows] = belief[:, :count]
        joint = belief[:, :count] * filtered[:, rows]
        evidence[rows] = joint.sum(0)
        filtered[:, rows] = joint / evidence[rows]
        belief = times(matrices.swapaxes(1, 2), filtered[:, rows], rows)

    posterior, ratios = filtered.copy(), np.zeros_like(filtered)
    inverse_beliefs = 1 / np.maximum(beliefs, 1e-30)
    for before, after in reversed(list(pairwise(steps))):
        going_on = slice(before.start, before.start + after.stop - after.start)
        ratios[:, going_on] = posterior[:, after] * inverse_beliefs[:, after]
        posterior[:, going_on] *= times(matrices, ratios[:, going_on], going_on)
    pairs = np.stack([(filtered * (cell_of == cell)) @ ratios.T for cell in range(len(matrices))])

    def by_row(values: Array) -> Tensor:
        return torch.from_numpy(values.take(index.place_by_position, axis=-1)).to(switches)

    return StratumPaths(
        beliefs=by_row(beliefs).T,
        filtered=by_row(filtered).T,
        posterior=by_row(posterior).T,
        log_evidence=by_row(np.log(evidence) + largest.cpu().numpy()),
        switch_counts=torch.from_numpy(pairs).to(switches) * switches,
    )


def draw_paths(
    paths: StratumPaths, *, switches: Tensor, cells: Tensor, index: Ragged, uniform: Tensor
) -> Tensor:
    """(rows,): one draw of each episode's whole path of strata, from (rows,) `uniform` numbers.

    With b the beliefs and q the posterior, the path is a Markov chain that starts from q₁:

        p(uₜ | uₜ₋₁, the episode) ∝ P(uₜ | uₜ₋₁, aₜ₋₁) qₜ(uₜ) / bₜ(uₜ),

    where `switches` holds P for each of the action's `cells`.
    """
    strata = torch.zeros_like(index.owner)
    order, counts = index.by_position
    for step, rows in enumerate(order.split(counts)):
        weights = paths.posterior[rows]
        if step:
            chances = switches[cells[rows - 1], strata[rows - 1]]
            weights = weights * chances / paths.beliefs[rows].clamp(min=1e-30)
        cumulative = weights.cumsum(1)
        strata[rows] = (cumulative[:, :-1] < uniform[rows, None] * cumulative[:, -1:]).sum(1)
    return strata
