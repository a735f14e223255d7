"""The next observation, column by column: categories as categories, and amounts as Gaussians."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from drl.models.inputs.layout import Layout
from drl.models.inputs.steps import Ragged
from drl.networks import Draws, normal

MOST_LEVELS = 12
"""A number with more different values than this is an amount, not a code."""
_SAME = 1e-5  # standardised values this close are one level
_LARGEST_LOGIT = 15.0  # keeps exp() in range, and a certainty short of absolute
NOISE_FLOOR = 0.3
"""Of a column's usual change. The model's own error in a nearly deterministic world lasts from step
to step, and would pass for strata if finer detail counted as evidence."""


@dataclass(frozen=True)
class StateVariable:
    """One of the user's columns, or a flag for its gaps, within a state's code."""

    coordinates: list[int]
    levels: list[list[float]] | None
    """A category's values at those coordinates; None for an amount."""
    moves: bool
    flag: int | None = None
    """The coordinate that is 1 where this is a gap."""


def find_variables(layout: Layout, codes: Tensor, index: Ragged) -> list[StateVariable]:
    """The variables of a log's (rows, width) codes. Flags come first, since values heed them."""
    if layout.images:
        return [StateVariable([j], None, True) for j in range(codes.shape[1])]
    flags = {span[0]: j for j, span in enumerate(layout.gaps, layout.observation_shape[0])}
    moving = (codes.diff(dim=0)[index.followed[:-1]] != 0).any(0)
    found = []
    for span in [*([j] for j in flags.values()), *layout.spans]:
        values = codes[:, span].unique(dim=0) if len(span) > 1 else codes[:, span].unique()[:, None]
        coded = len(values) <= max(MOST_LEVELS, len(span) + 1)
        for part in [span] if coded else [[j] for j in span]:
            levels, moves = values.tolist() if coded else None, bool(moving[part].any())
            found.append(StateVariable(part, levels, moves, flags.get(span[0])))
    return found


class Variables(nn.Module):
    """The likelihood and the draws of the variables that move, each given those before it.

    A network supplies `outputs`: a logit for each level, then a mean and a log-scale for each
    amount, which is measured from a forecast. `links` adds the effect of earlier variables.
    """

    def __init__(self, variables: list[StateVariable], width: int) -> None:
        super().__init__()
        self.variables = variables
        self.categories = [v for v in variables if v.levels and v.moves]
        amounts = [v for v in variables if not v.levels and v.moves]
        fixed = [v for v in variables if v.levels and not v.moves]
        self.amounts = [v.coordinates[0] for v in amounts]
        self.sizes = [len(v.levels or ()) for v in self.categories]
        self.n_levels = sum(self.sizes)
        self.n_targets = self.n_levels + len(amounts)
        self.n_outputs = self.n_targets + len(amounts)

        # Each level is told by its largest coordinate.
        keys = [
            max(zip(level, v.coordinates, strict=True))
            for v in [*self.categories, *fixed]
            for level in v.levels or ()
        ]
        self.n_indicators = len(keys)
        heads = [*self.categories, *amounts]
        order = torch.arange(len(heads)).repeat_interleave(
            torch.tensor(self.sizes + [1] * len(amounts), dtype=torch.long)
        )
        flags = torch.zeros(width, len(heads))
        for head, variable in enumerate(heads):
            if variable.flag is not None:
                flags[variable.flag, head] = 1

        def constant(values: Tensor) -> Tensor:
            return nn.Buffer(values, persistent=False)

        self.key_values = constant(torch.tensor([value for value, _ in keys]))
        self.key_places = constant(torch.tensor([place for _, place in keys], dtype=torch.long))
        self.flags = constant(flags)
        self.precedes = constant((order[:, None] < order).float())
        self.membership = constant(torch.eye(len(self.sizes))[order[: self.n_levels]])

    def indicators(self, codes: Tensor) -> Tensor:
        """(n, indicators): one for each level of every category, those that move first."""
        return ((codes[:, self.key_places] - self.key_values).abs() < _SAME).float()

    def targets(self, codes: Tensor, forecast: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        """The next codes as (n, targets), and which of the (n, variables) were seen."""
        levels = self.indicators(codes)[:, : self.n_levels]
        seen = 1 - codes @ self.flags
        seen[:, : len(self.sizes)] *= levels @ self.membership  # a new level is no evidence
        amounts = ((codes - forecast) / change)[:, self.amounts] * seen[:, len(self.sizes) :]
        return torch.cat([levels, amounts], 1), seen

    def log_likelihood(
        self, outputs: Tensor, links: Tensor, targets: Tensor, seen: Tensor
    ) -> Tensor:
        """(n, strata), for (n, strata, outputs)."""
        linked = outputs[..., : self.n_targets] + (targets @ (links * self.precedes))[:, None]
        logits, means = linked.tensor_split([self.n_levels], -1)
        levels, amounts = targets[:, None].tensor_split([self.n_levels], -1)
        # Categories differ in size, so each one's softmax is a product with `membership`.
        logits = logits.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        chosen = (logits * levels) @ self.membership - (logits.exp() @ self.membership).log()
        scales = (self._scales(outputs) ** 4 + NOISE_FLOOR**4) ** 0.25  # a smooth maximum
        terms = torch.cat([chosen, normal(means, scales).log_prob(amounts)], -1)
        return (terms * seen[:, None]).sum(-1)

    def draw(
        self,
        outputs: Tensor,
        links: Tensor,
        codes: Tensor,
        forecast: Tensor,
        change: Tensor,
        draws: Draws | None,
    ) -> Tensor:
        """The codes that follow `codes`; without `draws`, the likeliest levels and mean amounts."""
        links, linked = links * self.precedes, outputs[:, : self.n_targets]
        following, start = codes.clone(), 0
        for variable, size in zip(self.categories, self.sizes, strict=True):
            logits = linked[:, start : start + size]
            level = logits.argmax(1) if draws is None else draws.categorical(logits)
            if variable.flag is not None:
                last = self.indicators(codes)[:, start : start + size].argmax(1)
                level = torch.where(following[:, variable.flag] > 0, last, level)
            following[:, variable.coordinates] = codes.new_tensor(variable.levels)[level]
            linked, start = linked + links[start + level], start + size
        if self.amounts:
            own = linked[:, start:]
            if draws is not None:
                own = own + self._scales(outputs) * draws.normal(*own.shape)
            # amounts = own + amounts @ links, where links is strictly upper triangular
            amounts = torch.linalg.solve_triangular(
                -links[start:, start:], own, upper=True, left=False, unitriangular=True
            )
            gaps = (following @ self.flags)[:, len(self.sizes) :] > 0
            moved = forecast[:, self.amounts] + change[self.amounts] * amounts
            following[:, self.amounts] = torch.where(gaps, codes[:, self.amounts], moved)
        return following

    def _scales(self, outputs: Tensor) -> Tensor:
        return outputs[..., self.n_targets :].clamp(-_LARGEST_LOGIT, 3).exp()
