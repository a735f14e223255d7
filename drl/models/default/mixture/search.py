"""Fitting mixtures: split a stratum, train, and keep what held-out episodes confirm."""

from __future__ import annotations

import copy
from dataclasses import dataclass, fields, replace
from itertools import combinations

import torch
from torch import Tensor

from drl.models.default.dynamics import count_support
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.network import ENDED, Influence, Mixture, Outputs, Reading
from drl.models.default.selection import Choice, Gain
from drl.models.inputs.steps import CodedLog, Ragged, blocks
from drl.training import Trainer

# Their spread is the model's uncertainty. Fewer widen its t interval, and more cost time.
_MEMBERS, _FEWEST_MEMBERS = 6, 3
_MOST_STRATA = 4  # every member's cost grows with them
_STEPS, _ROWS = 750, 50_000  # gradient steps for a log of that size; from half to twice for others
_BATCH_ROWS = 512  # beyond that, a step costs in proportion
_RATE = 2.5  # times the other stages' learning rate, for the few steps that a member gets
_GUIDED = 0.25  # the share of the steps that follow the given split, before the likelihood leads
_WEIGHT_DECAY = 0.03  # holds the networks to what many episodes show
_CHECKS = 6  # validation losses a fit; each costs as much as several steps
_STARTED_FROM = 5000  # episodes enough for the linear start
_QUIET = 0.1  # residuals smaller than this are not scaled up: they are rare surprises
_SURPRISE = 5  # a residual counts no more than this, so that no outlier sets a split
_RIDGE = 0.02  # keeps the whitening from blowing up directions that hold only noise
_MATERIAL = 0.005  # nats a step, below which moving the state is not worth a mixture


@dataclass(frozen=True)
class Found:
    """What a search ends with."""

    single: Mixture
    posterior: Tensor
    """(n, strata), the largest stratum first."""
    choice: Choice
    reach: Influence
    """The parts in which the strata's differences do not lower the held-out likelihood."""
    moves_state: bool
    """Whether they clearly raise it in the first state or the transitions."""
    action_gain: float
    """What the strata add to the held-out log-likelihood of an episode's actions."""

    def supersedes(self, gain: Gain) -> bool:
        """Whether to prefer these strata to those, with this `gain`, that the actions alone show.
        They must move the state, and not have lost the confounder over it."""
        return self.moves_state and (not gain.accepted or self.action_gain > gain.value / 2)


class Search:
    """Trains the members of an `Ensemble` on a coded log."""

    def __init__(
        self,
        network: Ensemble,
        log: CodedLog,
        trainer: Trainer,
        effort: float,
        learning_rate: float,
    ) -> None:
        self.network, self.log, self.trainer = network, log, trainer
        self.effort, self.learning_rate = effort, learning_rate
        self.observed, self.everyone = network.observe(log), torch.arange(len(log.index))

    def without_transitions(self) -> Search:
        """For strata that cannot move the state. An image's long code would otherwise drown the
        split, and the held-out gain, in the noise of its own fit."""
        other = copy.copy(self)
        other.observed = self.observed._replace(seen=0 * self.observed.seen)
        return other

    def run(self, n_strata: int | None, allowed: Influence) -> Found:
        """Add strata up to `n_strata`, or without it while held-out episodes ask for more."""
        single = chosen = self.fit(self.log.features.new_ones(len(self.everyone), 1), allowed)
        trials = []
        for _ in range(1, n_strata or _MOST_STRATA):
            wider = self.fit(self._split(chosen), allowed)
            if n_strata is None:
                trials.append(self._gain(wider, chosen))
                if not trials[-1].accepted:
                    break
            chosen = wider
        held, posterior = self._likelihood(chosen), self.posterior(chosen)
        gains = {
            part.name: Gain.of(held - self._likelihood(self._without(chosen, part.name)))
            for part in fields(Influence)
        }
        material = _MATERIAL * self.log.index.lengths.float().mean().item()
        return Found(
            single,
            posterior[:, posterior.sum(0).argsort(descending=True)],
            Choice(Gain.of(held - self._likelihood(single)), tuple(trials)),
            Influence(
                **{part: chosen is not single and gain.value > 0 for part, gain in gains.items()}
            ),
            any(
                gains[part].accepted and gains[part].value > material
                for part in ("first_state", "transitions")
            ),
            self._action_likelihood(chosen) - self._action_likelihood(single),
        )

    def fill(self, posterior: Tensor, reach: Influence) -> Ensemble:
        """Train the members, all started from `posterior` so that their strata correspond."""
        network, draws, index = self.network, self.trainer.draws, self.log.index
        lead = self.fit(posterior, reach)
        posterior = self.posterior(lead)
        count = max(_FEWEST_MEMBERS, round(min(1, self.effort) * _MEMBERS))
        others = (self.fit(posterior, reach, self.trainer.resampled()) for _ in range(1, count))
        network.members.extend([lead, *others])
        states = network.infer(self.log)
        beliefs = torch.cat([reading.beliefs for reading in self._readings(lead, self.everyone)])
        network.kept_beliefs = beliefs[network.keep_starts(states, draws)]
        network.first_states = states[index.first[self.trainer.training[: len(network.starts)]]]
        network.return_error = index.total(self.log.rewards).std() / len(index) ** 0.5
        network.counts = count_support(
            self.observed.cells, network.actions.n_cells, posterior[index.owner]
        )
        return network

    def fit(self, start: Tensor, reach: Influence, trainer: Trainer | None = None) -> Mixture:
        """Train a mixture on the (n, strata) split `start`, and then on its own likelihood."""
        trainer, index = trainer or self.trainer, self.log.index
        mixture = self.network.mixture(start.shape[1], reach, trainer.draws)
        rows, part = index.pick(trainer.training[:_STARTED_FROM])
        mixture.start(self.observed.pick(rows), start[trainer.training[part.owner]])
        length = len(index.owner) / len(index)
        share = min(2, max(0.5, (len(index.owner) / _ROWS) ** 0.5))
        steps, taken = max(1, round(self.effort * share * _STEPS)), 0

        def loss(episodes: Tensor) -> Tensor:
            nonlocal taken
            taken += mixture.training
            rows, part = index.pick(episodes)
            observed = self.observed.pick(rows)
            reading = mixture.read(observed, part)
            joint = reading.joint
            if mixture.training and taken <= _GUIDED * steps:
                posterior, likelihood = start[episodes], (start[episodes] * joint).sum()
            else:
                posterior, likelihood = joint.detach().softmax(1), joint.logsumexp(1).sum()
            ended = (observed.fate == ENDED)[:, None]
            means = torch.where(ended, reading.outputs.means[..., 1], reading.outputs.means[..., 0])
            errors = posterior[part.owner] * (means - observed.rewards[:, None]).square()
            return (errors.sum() / 2 - likelihood) / (length * len(episodes))

        trainer.train(
            f"episodes, {start.shape[1]} strata",
            mixture,
            loss,
            steps=steps,
            batch_size=min(max(4, round(_BATCH_ROWS / length)), len(trainer.training)),
            learning_rate=_RATE * self.learning_rate,
            weight_decay=_WEIGHT_DECAY,
            checks=_CHECKS,
        )
        mixture.recentre(_shares(self.posterior(mixture)))
        return mixture

    def posterior(self, mixture: Mixture) -> Tensor:
        """(n, strata), for the whole log."""
        return torch.cat([r.joint.softmax(1) for r in self._readings(mixture, self.everyone)])

    def _readings(self, mixture: Mixture, episodes: Tensor) -> list[Reading]:
        parts = (self.log.index.pick(episodes[b]) for b in blocks(self.log.index.lengths[episodes]))
        return [mixture.read(self.observed.pick(rows), index) for rows, index in parts]

    def _likelihood(self, mixture: Mixture) -> Tensor:
        """Of each held-out episode."""
        readings = self._readings(mixture, self.trainer.validation)
        return torch.cat([reading.joint.logsumexp(1) for reading in readings])

    def _action_likelihood(self, mixture: Mixture) -> float:
        """Of a held-out episode's actions, each given all that came before it."""
        rows, index = self.log.index.pick(self.trainer.validation)
        readings = self._readings(mixture, self.trainer.validation)
        chances = torch.cat([(r.beliefs[..., None] * r.behaviour.exp()).sum(1) for r in readings])
        return chances.gather(1, self.observed.cells[rows, None]).log().sum().item() / len(index)

    def _without(self, mixture: Mixture, part: str) -> Mixture:
        blind = copy.copy(mixture)
        blind.reach = replace(mixture.reach, **{part: False})
        return blind

    def _gain(self, wider: Mixture, narrower: Mixture) -> Gain:
        """The least that `wider` gains over `narrower`, or over itself with two strata redrawn at
        every step. A mixture also fits skewed noise better, and that is no fixed confounder."""
        readings, held = self._readings(wider, self.trainer.validation), self._likelihood(wider)
        rivals = [self._likelihood(narrower)]
        for pair in combinations(range(len(wider.log_shares)), 2):
            rivals.append(torch.cat([_redrawn(reading, list(pair)) for reading in readings]))
        return min((Gain.of(held - rival) for rival in rivals), key=lambda gain: gain.score)

    def _split(self, mixture: Mixture) -> Tensor:
        """(n, strata + 1): the posterior, with one stratum split in two.

        A fixed confounder is what the residuals of an episode's odd steps share with those of its
        even ones. The split is along the top eigenvector of their cross-covariance.
        """
        posterior, index = self.posterior(mixture), self.log.index
        sums = [self._residual_sums(mixture, *index.pick(b)) for b in blocks(index.lengths)]
        odd, even, squares = torch.cat(sums, 1)
        best, chosen, side = -torch.inf, 0, posterior[:, 0]
        for stratum, weights in enumerate(posterior.T):
            scale = (weights @ squares[:, stratum] / (weights @ index.lengths.float() + 1)).sqrt()
            scale = (scale + _QUIET) * index.lengths[:, None].sqrt()
            first, second = odd[:, stratum] / scale, even[:, stratum] / scale
            # Whitened, or a slight link that many outputs repeat would beat a strong one.
            total = weights.sum() + 1
            own = sum((weights[:, None] * half).T @ half for half in (first, second)) / total
            whiten = torch.linalg.cholesky(
                own + _RIDGE * torch.eye(len(scale.T)).to(scale)
            ).inverse()
            first, second = first @ whiten.T, second @ whiten.T
            shared = (weights[:, None] * first).T @ second / total.sqrt()
            values, vectors = torch.linalg.eigh(shared + shared.T)
            if values[-1] > best:
                along = (first + second) @ vectors[:, -1]
                spread = (weights @ along.square() / total).sqrt() + 1e-9
                best, chosen, side = values[-1].item(), stratum, torch.sigmoid(3 * along / spread)
        parted = posterior[:, chosen] * side
        posterior[:, chosen] -= parted
        return torch.cat([posterior, parted[:, None]], 1)

    def _residual_sums(self, mixture: Mixture, rows: Tensor, index: Ragged) -> Tensor:
        """(3, n, strata, outputs): over odd steps, over even ones, and squared over all. A residual
        is the likelihood's gradient in an output, such as an indicator less its chance."""
        observed = self.observed.pick(rows)
        heads = mixture.actor(observed.inputs), *mixture(observed.inputs, observed.actions)
        logits, *outputs = (head.clone().requires_grad_() for head in heads)
        with torch.enable_grad():
            total = mixture.evidence(observed, logits.log_softmax(-1), Outputs(*outputs)).sum()
        gradients = torch.autograd.grad(total, [logits, *outputs], materialize_grads=True)
        # Along a head's own outputs, it shows a stratum that responds to the state the other way.
        along = [(g * head).sum(-1, keepdim=True) for g, head in zip(gradients, heads, strict=True)]
        residuals = torch.cat([*gradients, *along], -1).clamp(-_SURPRISE, _SURPRISE)
        odd = (index.position % 2)[:, None, None]
        parts = residuals * odd, residuals * (1 - odd), residuals.square()
        return torch.stack([index.total(part) for part in parts])


def _shares(posterior: Tensor) -> Tensor:
    return (posterior.sum(0) + 1) / sum(posterior.shape)


def _redrawn(reading: Reading, pair: list[int]) -> Tensor:
    """(n,): the log-likelihood, if an episode in either of two strata drew anew at each step."""
    odds = reading.opening[:, pair].log_softmax(1)[reading.index.owner]
    evidence = reading.evidence.clone()
    evidence[:, pair] = (odds + evidence[:, pair]).logsumexp(1, keepdim=True)
    return replace(reading, evidence=evidence).joint.logsumexp(1)
