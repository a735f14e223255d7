"""The distribution of the next observation's code: categories as such, and amounts as Gaussians."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.inputs.layout import Layout
from drl.models.inputs.steps import Ragged

MOST_LEVELS = 12
"""A number with more different values than this is an amount, and with fewer a category."""
NOISE_FLOOR = 0.3
"""The least standard deviation in an amount's likelihood, in units of its usual change. The model's
own error in a nearly deterministic world lasts from step to step, and would pass for strata if
finer detail counted as evidence."""
_SAME = 1e-5  # standardised values this close are one level
_LARGEST_LOGIT = 15.0  # keeps exp() in range, and a certainty short of absolute
_LARGEST_LOG_SCALE = 3.0


@dataclass(frozen=True)
class StateVariable:
    """One of the user's columns, or the flag of its gaps, as a part of a state's code.

    Attributes:
        coordinates: Where it lies in the code.
        levels: For a category, the values that each level has at those coordinates. None for an
            amount.
        moves: Whether it ever changes within a logged sequence.
        flag: The coordinate that is 1 where this variable is a gap, if it has gaps.
    """

    coordinates: list[int]
    levels: list[list[float]] | None
    moves: bool
    flag: int | None = None


def find_variables(layout: Layout, codes: Tensor, index: Ragged) -> list[StateVariable]:
    """The variables of a log's (rows, width) codes. An image's code is all amounts.

    The gaps' flags come first, since they are drawn before the values that they hide.
    """
    if layout.images:
        return [StateVariable([j], levels=None, moves=True) for j in range(codes.shape[1])]
    flags = {span[0]: j for j, span in enumerate(layout.gaps, start=layout.observation_shape[0])}
    moves = (codes.diff(dim=0)[index.followed[:-1]] != 0).any(0)
    variables = []
    for span in [[flag] for flag in flags.values()] + layout.spans:
        values = codes[:, span].unique(dim=0) if len(span) > 1 else codes[:, span].unique()[:, None]
        flag = flags.get(span[0])
        if len(values) <= max(MOST_LEVELS, len(span) + 1):
            variables.append(StateVariable(span, values.tolist(), bool(moves[span].any()), flag))
        else:
            variables += [StateVariable([j], None, bool(moves[j]), flag) for j in span]
    return variables


class CodeTargets(NamedTuple):
    """Logged next codes, as `NextCodeModel.log_likelihood` takes them.

    Attributes:
        targets: (n, targets) an indicator for each level of the categories that move, then each
            moving amount's distance from its forecast, in units of its usual change.
        seen: (n, moving variables) 1 where the variable was observed, and 0 at a gap.
    """

    targets: Tensor
    seen: Tensor


class NextCodeModel(nn.Module):
    """The likelihood and the draws of the variables that move, each given those before it.

    It has no weights of its own. A network supplies `outputs`: a logit for each level, a mean for
    each amount, and then a log-scale for each amount. `links`, (targets, targets), adds a linear
    effect of each variable on the logits and means of the later ones.

    Attributes:
        categories: The categorical variables that move.
        amounts: The coordinates of the amounts that move.
        n_levels: The levels of all of `categories`.
        n_targets, n_outputs: The widths of `CodeTargets.targets` and of `outputs`.
        n_indicators: The levels of all categories, whether they move or not.
    """

    def __init__(self, variables: list[StateVariable], width: int) -> None:
        super().__init__()
        self.variables = variables
        self.categories = [v for v in variables if v.levels and v.moves]
        amounts = [v for v in variables if not v.levels and v.moves]
        fixed_categories = [v for v in variables if v.levels and not v.moves]
        self.amounts = [v.coordinates[0] for v in amounts]
        self.level_counts = [len(v.levels or ()) for v in self.categories]
        self.n_levels = sum(self.level_counts)
        self.n_targets = self.n_levels + len(amounts)
        self.n_outputs = self.n_targets + len(amounts)

        # A level is known by its largest value, and the coordinate at which it has it.
        keys = [
            max(zip(level, variable.coordinates, strict=True))
            for variable in self.categories + fixed_categories
            for level in variable.levels or ()
        ]
        self.n_indicators = len(keys)
        self.key_values = _constant(torch.tensor([value for value, _ in keys]))
        self.key_coordinates = _constant(torch.tensor([j for _, j in keys], dtype=torch.long))

        moving = self.categories + amounts
        gap_flags = torch.zeros(width, len(moving))
        for k, variable in enumerate(moving):
            if variable.flag is not None:
                gap_flags[variable.flag, k] = 1
        # codes @ gap_flags is 1 where a moving variable is a gap.
        self.gap_flags = _constant(gap_flags)

        widths = torch.tensor(self.level_counts + [1] * len(amounts), dtype=torch.long)
        variable_of = torch.arange(len(moving)).repeat_interleave(widths)  # each target
        # (targets, targets): whether the row's variable is drawn before the column's.
        self.precedes = _constant((variable_of[:, None] < variable_of).float())
        # (levels, categories): whether the level is one of the category's.
        self.membership = _constant(torch.eye(len(self.categories))[variable_of[: self.n_levels]])

    def indicators(self, codes: Tensor) -> Tensor:
        """(n, n_indicators): one for each level of every category, those that move first."""
        return ((codes[:, self.key_coordinates] - self.key_values).abs() < _SAME).float()

    def targets(self, next_codes: Tensor, *, forecast: Tensor, usual_change: Tensor) -> CodeTargets:
        """(n, width) `next_codes` as the likelihood takes them, given the filter's `forecast`."""
        n_categories = len(self.categories)
        levels = self.indicators(next_codes)[:, : self.n_levels]
        seen = 1 - next_codes @ self.gap_flags
        seen[:, :n_categories] *= levels @ self.membership  # a new level is no evidence
        amounts = ((next_codes - forecast) / usual_change)[:, self.amounts] * seen[:, n_categories:]
        return CodeTargets(torch.cat([levels, amounts], 1), seen)

    def log_likelihood(self, outputs: Tensor, links: Tensor, observed: CodeTargets) -> Tensor:
        """(n, strata): the log-density of `observed`, by (n, strata, n_outputs) `outputs`."""
        widths = [self.n_levels, len(self.amounts)]
        logits, means, log_scales = outputs.split([*widths, len(self.amounts)], -1)
        linked = (observed.targets @ (links * self.precedes))[:, None].split(widths, -1)
        levels, amounts = observed.targets[:, None].split(widths, -1)
        seen = observed.seen[:, None].split([len(self.categories), len(self.amounts)], -1)
        total = outputs.new_zeros(outputs.shape[:2])
        if self.categories:
            # Categories differ in size, so each one's softmax is a product with `membership`.
            logits = (logits + linked[0]).clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
            terms = (logits * levels) @ self.membership - (logits.exp() @ self.membership).log()
            total = total + (terms * seen[0]).sum(-1)
        if self.amounts:
            # A smooth maximum of the scale and its floor: (σ⁴ + floor⁴)^¼.
            fourth_powers = (4 * log_scales.clamp(-_LARGEST_LOGIT, _LARGEST_LOG_SCALE)).exp()
            fourth_powers = fourth_powers + NOISE_FLOOR**4
            squares = (amounts - linked[1] - means).square() * fourth_powers.rsqrt()
            terms = squares.add(fourth_powers.log(), alpha=0.5) + math.log(2 * math.pi)
            total = total - (terms * seen[1]).sum(-1) / 2
        return total

    def draw(
        self,
        outputs: Tensor,
        links: Tensor,
        *,
        codes: Tensor,
        forecast: Tensor,
        usual_change: Tensor,
        draws: Draws | None,
    ) -> Tensor:
        """(n, width): the codes that follow `codes`, by (n, n_outputs) `outputs`.

        Without `draws` they have the likeliest levels and the mean amounts. A variable that is
        drawn to be a gap keeps its last value.
        """
        links = links * self.precedes
        linked = outputs[:, : self.n_targets]
        next_codes = codes.clone()
        start = 0
        for variable, count in zip(self.categories, self.level_counts, strict=True):
            own = slice(start, start + count)
            level = linked[:, own].argmax(1) if draws is None else draws.categorical(linked[:, own])
            if variable.flag is not None:
                last_level = self.indicators(codes)[:, own].argmax(1)
                level = torch.where(next_codes[:, variable.flag] > 0, last_level, level)
            next_codes[:, variable.coordinates] = codes.new_tensor(variable.levels)[level]
            linked = linked + links[start + level]
            start += count
        if not self.amounts:
            return next_codes

        shocks = linked[:, start:]
        if draws is not None:
            shocks = shocks + self._scales(outputs) * draws.normal(shocks.shape)
        # Solve amounts = shocks + amounts @ links, where links is strictly upper triangular.
        amounts = torch.linalg.solve_triangular(
            -links[start:, start:], shocks, upper=True, left=False, unitriangular=True
        )
        is_gap = (next_codes @ self.gap_flags)[:, len(self.categories) :] > 0
        moved = forecast[:, self.amounts] + usual_change[self.amounts] * amounts
        next_codes[:, self.amounts] = torch.where(is_gap, codes[:, self.amounts], moved)
        return next_codes

    def _scales(self, outputs: Tensor) -> Tensor:
        """(..., amounts): each amount's standard deviation, in units of its usual change."""
        return outputs[..., self.n_targets :].clamp(-_LARGEST_LOGIT, _LARGEST_LOG_SCALE).exp()


def _constant(values: Tensor) -> Tensor:
    """A tensor that moves to a device with its module, and is not saved."""
    return nn.Buffer(values, persistent=False)
