"""A mixture over whole episodes, in which the stratum may touch every part of a step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drl.models.default.mixture.next_state import MOST_LEVELS, Variables
from drl.models.inputs.steps import Ragged
from drl.networks import Draws, mlp

_EXAMPLES = 64  # logged rewards kept for each bin, to draw from
_TAILS = (0.02, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.98)  # finer where rare losses lie
_LEAST_PROPENSITY = 0.05  # of an even share; the log shows too little of rarer actions to go on
_OWN_RATE = 0.5  # the state mostly moves all strata alike, so their own slopes learn more slowly
FOLLOWED, ENDED, CUT_OFF = range(3)


@dataclass(frozen=True)
class Influence:
    """What the stratum moves, besides the actions and the rewards."""

    first_state: bool = False
    transitions: bool = False
    endings: bool = False


class Observed(NamedTuple):
    """Logged steps as a `Mixture` takes them, each (rows, ...)."""

    inputs: Tensor
    actions: Tensor
    cells: Tensor
    fate: Tensor
    """FOLLOWED, ENDED or CUT_OFF."""
    targets: Tensor
    seen: Tensor
    following: Tensor
    """The next step's inputs; zeros without one."""
    bins: Tensor
    rewards: Tensor

    def pick(self, rows: Tensor) -> Observed:
        """Some of the rows."""
        return Observed(*(part.index_select(0, rows) for part in self))


class Outputs(NamedTuple):
    """The parameters of what follows an action, each (n, strata, ·)."""

    ending: Tensor
    state: Tensor
    bins: Tensor
    """The logits of the reward's bin, for each fate."""
    means: Tensor
    """The standardised mean reward if the episode goes on, and if it ends."""


class RewardScale(nn.Module):
    """Bins of the reward, and its moments and range on steps that go on and on those that end."""

    edges: Tensor
    examples: Tensor
    moments: Tensor

    def __init__(self, n_bins: int) -> None:
        super().__init__()
        self.n_bins = n_bins
        self.edges = nn.Buffer(torch.zeros(n_bins - 1, dtype=torch.float64))
        self.examples = nn.Buffer(torch.zeros(n_bins, _EXAMPLES, dtype=torch.float64))
        self.moments = nn.Buffer(torch.zeros(4, 2, dtype=torch.float64))

    @classmethod
    def of(cls, rewards: Tensor, ended: Tensor, draws: Draws) -> RewardScale:
        """A reward with few values gets a bin for each."""
        ordered, values = rewards.sort().values, rewards.unique()
        if len(values) > MOST_LEVELS:
            edges = ordered[[int(level * len(ordered)) for level in _TAILS]].unique()
            # Rewards that tie at an edge, such as the zeros of a spend, get a bin to themselves.
            tied = edges[(rewards[:, None] == edges).double().mean(0) > _TAILS[0]]
            above = values[torch.searchsorted(values, tied, right=True).clamp(max=len(values) - 1)]
            values = torch.cat([values[:1], edges, above]).unique()
        self = cls(len(values)).to(rewards.device)
        self.edges = values[1:]
        bins = self.bin(rewards)
        pools = (rewards[bins == b] for b in range(self.n_bins))
        self.examples = torch.stack([pool[draws.integers(len(pool), _EXAMPLES)] for pool in pools])
        parts = (part if len(part) else rewards for part in (rewards[~ended], rewards[ended]))
        self.moments = torch.stack(
            [torch.stack([r.mean(), r.std(correction=0), r.min(), r.max()]) for r in parts], 1
        )
        return self

    def bin(self, rewards: Tensor) -> Tensor:
        """(rows,): each reward's bin."""
        return torch.bucketize(rewards, self.edges, right=True)

    def standardise(self, rewards: Tensor, ended: Tensor) -> Tensor:
        """(rows,): among the steps of the same kind."""
        mean, scale = self.moments[:2, ended.long()]
        return ((rewards - mean) / torch.where(scale > 0, scale, 1.0)).float()

    def restore(self, means: Tensor) -> Tensor:
        """(..., 2) to the log's units and ranges, so that no return exceeds what they allow."""
        mean, scale, low, high = self.moments
        return (mean + scale * means).clamp(low, high)


class ByStratum(nn.Module):
    """A network whose strata differ by a bias in its first layer, and by a linear last term."""

    def __init__(self, inputs: int, outputs: int, n_strata: int, hidden: int, draws: Draws) -> None:
        super().__init__()
        self.first = draws.layer(nn.Linear, inputs, hidden)
        self.rest = mlp([hidden, hidden, outputs], draws, 0.0)
        self.direct = nn.Parameter(torch.zeros(inputs, outputs))
        self.inner = nn.Parameter(torch.zeros(n_strata, hidden))
        self.outer = nn.Parameter(torch.zeros(n_strata, outputs))
        self.deviations = nn.Parameter(torch.zeros(inputs, n_strata * outputs))
        self.slopes = nn.Parameter(torch.zeros(hidden + outputs))

    def forward(self, inputs: Tensor, own: Tensor | None = None) -> Tensor:
        """(n, inputs) to (n, strata, outputs). `own` is one more input, (n, strata, 1)."""
        inner, outer = self.inner[None], self.outer[None]
        if own is not None:
            first, last = self.slopes.tensor_split([inner.shape[-1]])
            inner, outer = inner.addcmul(own, first), outer.addcmul(own, last)
        hidden = nn.functional.silu(self.first(inputs)[:, None] + inner)
        direct = self.direct.repeat(1, len(self.outer)) + _OWN_RATE * self.deviations
        return self.rest(hidden) + (inputs @ direct).unflatten(1, self.outer.shape) + outer


@dataclass(frozen=True)
class Sizes:
    """What every mixture of one log shares."""

    inputs: int
    actions: int
    cells: int
    bins: int
    hidden: int
    ends: bool


class Mixture(nn.Module):
    """p(u | z₁) Πₜ p(a | z, u) p(end | z, a, u) p(x′ | z, a, u) p(r | z, a, u, end, x′).

    The reward comes last, so that an agent which never sees it can still update its belief, and a
    reward that reappears in the next observation is not counted twice.
    """

    def __init__(
        self, n_strata: int, reach: Influence, sizes: Sizes, variables: Variables, draws: Draws
    ) -> None:
        super().__init__()
        self.reach, self.sizes, self.variables = reach, sizes, variables
        self.widths = [1, variables.n_outputs, 3 * sizes.bins, 2]
        shared = n_strata, sizes.hidden, draws
        self.opening = mlp([sizes.inputs, max(2, sizes.hidden // 4), n_strata], draws, 0.0)
        self.actor = ByStratum(sizes.inputs, sizes.cells, *shared)
        self.course = ByStratum(sizes.inputs + sizes.actions, sum(self.widths), *shared)
        self.links = nn.Parameter(torch.zeros(variables.n_targets, variables.n_targets))
        self.reward_links = nn.Parameter(torch.zeros(sizes.inputs, sizes.bins))
        self.log_shares = nn.Parameter(torch.zeros(n_strata))

    @torch.no_grad()
    def start(self, log: Observed, posterior: Tensor) -> None:
        """Begin at each stratum's frequencies, and at a linear fit of the rewards. Gradient steps
        are slow to part the strata, and until they have, an action takes its stratum's credit."""

        def log_shares(indicators: Tensor) -> Tensor:
            counts = posterior.T @ indicators.float() + 0.5
            return (counts / counts.mean(1, keepdim=True)).log()

        one_hot, bins, ended = nn.functional.one_hot, self.sizes.bins, log.fate == ENDED
        self.log_shares.copy_((posterior.sum(0) + 1).log())
        self.actor.outer.copy_(log_shares(one_hot(log.cells, self.sizes.cells)))
        ending, _, by_bin, means = self.course.outer.split(self.widths, 1)
        ending.copy_(log_shares(one_hot(ended.long(), 2)).diff())
        by_bin.copy_(log_shares(one_hot(log.fate * bins + log.bins, 3 * bins)))
        design = torch.cat([log.inputs, log.actions, posterior], 1).double()
        for kind, rows in enumerate((~ended, ended)):
            gram = design[rows].T @ design[rows] + torch.eye(design.shape[1]).to(design)
            fit = torch.linalg.solve(gram, design[rows].T @ log.rewards[rows].double())
            self.course.direct[:, kind - 2], means[:, kind] = fit.tensor_split([-len(means)])

    def recentre(self, shares: Tensor) -> None:
        """Make `log_shares` the strata's mean `shares`. Where the first state counts, its network
        takes up the difference."""
        if self.reach.first_state:
            *_, bias = self.opening.parameters()
            bias.add_(self.log_shares - shares.log())
            self.log_shares.copy_(shares.log())

    def log_prior(self, inputs: Tensor) -> Tensor:
        """(n, strata): log p(u | z₁)."""
        return (self.log_shares + self.opening(inputs) * self.reach.first_state).log_softmax(-1)

    def behaviour(self, inputs: Tensor) -> Tensor:
        """(n, strata, cells): log p(a | z, u)."""
        return self.actor(inputs).log_softmax(-1)

    def forward(self, inputs: Tensor, actions: Tensor, behaviour: Tensor | None = None) -> Outputs:
        """`actions` end in their cell's indicators. A part that the stratum does not reach gets
        the strata's mean.

        The action's propensity is an input. Without it, what follows the logger's rare actions is
        smoothed towards what follows its usual ones, which it often chose for being better.
        """
        cells = self.sizes.cells
        behaviour = self.behaviour(inputs) if behaviour is None else behaviour
        chance = (behaviour.detach().exp() * actions[:, None, -cells:]).sum(-1, keepdim=True)
        propensity = (cells * chance).clamp(min=_LEAST_PROPENSITY).log()

        def within_reach(part: Tensor, reached: bool) -> Tensor:
            return part if reached else part.mean(1, keepdim=True).expand_as(part)

        outputs = self.course(torch.cat([inputs, actions], 1), propensity)
        ending, state, *reward = outputs.split(self.widths, -1)
        return Outputs(
            within_reach(ending, self.reach.endings),
            within_reach(state, self.reach.transitions),
            *reward,
        )

    def survival(self, outputs: Outputs) -> Tensor:
        """(n, strata): the chance that the episode goes on."""
        logits = outputs.ending[..., 0]
        return torch.sigmoid(-logits) if self.sizes.ends else torch.ones_like(logits)

    def bin_logits(self, outputs: Outputs, fate: Tensor, following: Tensor) -> Tensor:
        """(n, strata, bins), given how the step turned out."""
        by_fate = outputs.bins.unflatten(-1, (3, -1))
        own = by_fate.take_along_dim(fate[:, None, None, None], 2)[:, :, 0]
        return own + (following @ self.reward_links)[:, None]

    def state_evidence(
        self, outputs: Outputs, ended: Tensor, targets: Tensor, seen: Tensor
    ) -> Tensor:
        """(n, strata): log p(end, x′ | z, a, u)."""
        terms = self.variables.log_likelihood(outputs.state, self.links, targets, seen)
        if not self.sizes.ends:
            return terms
        return terms + nn.functional.logsigmoid(outputs.ending[..., 0] * (2 * ended[:, None] - 1))

    def evidence(self, log: Observed, behaviour: Tensor, outputs: Outputs) -> Tensor:
        """(rows, strata): the log-likelihood of each whole step."""
        bins = self.bin_logits(outputs, log.fate, log.following).log_softmax(-1)
        return (
            behaviour.take_along_dim(log.cells[:, None, None], -1)[..., 0]
            + self.state_evidence(outputs, log.fate == ENDED, log.targets, log.seen)
            + bins.take_along_dim(log.bins[:, None, None], -1)[..., 0]
        )

    def read(self, log: Observed, index: Ragged) -> Reading:
        """All that the mixture makes of some logged episodes."""
        behaviour = self.behaviour(log.inputs)
        outputs = self(log.inputs, log.actions, behaviour)
        opening = self.log_prior(log.inputs[index.first])
        return Reading(opening, self.evidence(log, behaviour, outputs), behaviour, outputs, index)


@dataclass(frozen=True)
class Reading:
    """A mixture's terms for some episodes."""

    opening: Tensor
    evidence: Tensor
    behaviour: Tensor
    outputs: Outputs
    index: Ragged

    @property
    def joint(self) -> Tensor:
        """(n, strata): log p(u, episode | z₁)."""
        return self.opening + self.index.total(self.evidence)

    @property
    def beliefs(self) -> Tensor:
        """(rows, strata): p(u | all that came before the row's action)."""
        return (self.opening[self.index.owner] + self.index.earlier(self.evidence)).softmax(1)
