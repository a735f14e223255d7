"""The logged rewards, summarised for a mixture: as bins for its likelihood, and as moments."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.default.mixture.next_code import MOST_LEVELS

_EXAMPLES = 64  # logged rewards kept for each bin, to draw from
_EDGE_QUANTILES = (0.02, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.98)  # finer where rare losses lie


class RewardBins(nn.Module):
    """Cuts rewards into bins, and standardises them apart on steps that go on and steps that end.

    Attributes:
        edges: (bins − 1,) the least reward of each bin but the first.
        examples: (bins, ·) logged rewards from each bin.
        moments: (4, 2) the mean, standard deviation, least and greatest reward: in column 0 of the
            steps that go on, and in column 1 of those that end.
    """

    def __init__(self, n_bins: int) -> None:
        super().__init__()
        self.n_bins = n_bins
        self.edges: Tensor = nn.Buffer(torch.zeros(n_bins - 1, dtype=torch.float64))
        self.examples: Tensor = nn.Buffer(torch.zeros(n_bins, _EXAMPLES, dtype=torch.float64))
        self.moments: Tensor = nn.Buffer(torch.zeros(4, 2, dtype=torch.float64))

    @classmethod
    def of(cls, rewards: Tensor, ended: Tensor, draws: Draws) -> RewardBins:
        """Summarise (rows,) `rewards`, where `ended` says which rows end their episode."""
        edges = _edges(rewards)
        self = cls(len(edges) + 1).to(rewards.device)
        self.edges = edges
        bins = self.bin(rewards)
        pools = (rewards[bins == b] for b in range(self.n_bins))
        self.examples = torch.stack([pool[draws.integers(len(pool), _EXAMPLES)] for pool in pools])
        moments = []
        for rows in (~ended, ended):
            part = rewards[rows] if rows.any() else rewards
            moments.append(
                torch.stack([part.mean(), part.std(correction=0), part.min(), part.max()])
            )
        self.moments = torch.stack(moments, 1)
        return self

    @property
    def ranges(self) -> Tensor:
        """(2, 2): the least and then the greatest reward, of steps that go on and that end."""
        return self.moments[2:]

    def bin(self, rewards: Tensor) -> Tensor:
        """(rows,): each reward's bin."""
        return torch.bucketize(rewards, self.edges, right=True)

    def draw(self, bins: Tensor, ended: Tensor, draws: Draws) -> Tensor:
        """(n,): a logged reward from each of `bins`, within the range of its kind of step."""
        rewards = self.examples[bins, draws.integers(self.examples.shape[1], len(bins))]
        low, high = self.ranges[:, ended.long()]
        return rewards.clamp(low, high)

    def standardise(self, rewards: Tensor, ended: Tensor) -> Tensor:
        """(rows,): each reward standardised among the steps that end, or among those that go on."""
        mean, scale = self.moments[:2, ended.long()]
        return ((rewards - mean) / torch.where(scale > 0, scale, 1.0)).float()

    def restore(self, means: Tensor) -> Tensor:
        """(..., 2) standardised means, of going on and of ending, in the log's units.

        Each is kept within its logged range, so that no return exceeds what the rewards allow.
        """
        mean, scale, low, high = self.moments
        return (mean + scale * means).clamp(low, high)


def _edges(rewards: Tensor) -> Tensor:
    """The least reward of each bin but the first. A reward with few values gets a bin for each,
    and any other is cut at quantiles."""
    values = rewards.unique()
    if len(values) <= MOST_LEVELS:
        return values[1:]
    ordered = rewards.sort().values
    cuts = ordered[[int(level * len(ordered)) for level in _EDGE_QUANTILES]].unique()
    # Rewards that tie at a cut, such as the zeros of a spend, get a bin to themselves.
    tied = cuts[(rewards[:, None] == cuts).double().mean(0) > _EDGE_QUANTILES[0]]
    above_tied = values[torch.searchsorted(values, tied, right=True).clamp(max=len(values) - 1)]
    return torch.cat([values[:1], cuts, above_tied]).unique()[1:]
