"""Fits mixtures: split a stratum, train, and keep what held-out episodes confirm."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.default.checks.diagnostics import ModelDiagnostics
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.likelihood import EpisodeLikelihood
from drl.models.default.mixture.network import Influence, Mixture
from drl.models.default.mixture.splitting import split_a_stratum
from drl.models.default.selection import Gain, StrataEvidence
from drl.models.inputs.steps import EncodedLog, blocks
from drl.training import Trainer

MOST_STRATA = 4
"""The most unordered strata that a search chooses. Each one more costs a fit."""
_STEPS, _ROWS = 750, 50_000  # gradient steps for a log of that size; from half to twice for others
_BATCH_ROWS = 512  # beyond that, a step costs in proportion
_GUIDED_EPISODES = 32  # the fewest from which a batch of single rows is drawn
_RATE_FACTOR = 2.5  # on the other stages' learning rate, for the few steps that a member gets
_GUIDED_SHARE = 0.25  # of the steps, in which the episodes keep the strata that they start in
_WEIGHT_DECAY = 0.03  # holds the networks to what many episodes show
_VALIDATIONS = 6  # in one fit; each costs as much as several steps
_START_EPISODES = 5000  # enough for the linear start
_MATERIAL_GAIN = 0.005  # nats a step, below which moving the state is not worth a mixture


class Guide(NamedTuple):
    """Strata to train a mixture from.

    Attributes:
        posterior: (rows, strata) each step's share in each.
        switches: (cells, strata, strata) P(u′ | u, a); None if they are fixed.
    """

    posterior: Tensor
    switches: Tensor | None = None


@dataclass(frozen=True)
class SearchResult:
    """The strata that a `MixtureSearch` found.

    Attributes:
        one_stratum: The mixture without a confounder, from which the search began.
        posterior: (rows, strata), the largest stratum first.
        richer: The same with one more stratum, unless the user asked for a single one.
        evidence: What held-out episodes say for the strata.
        moves_state: Whether the strata's differences in the first state or in the transitions
            clearly raise the held-out likelihood.
        action_gain: What the strata add to the log-likelihood of a held-out episode's actions.
    """

    one_stratum: Mixture
    posterior: Tensor
    richer: Tensor
    evidence: StrataEvidence
    moves_state: bool
    action_gain: float

    def beats_staged(self, staged: ModelDiagnostics) -> bool:
        """Whether to prefer these strata to the `staged` form's. They must move the state, and not
        have lost the confounder in doing so; or be the only ones that were found."""
        if staged.n_strata == 1 and staged.flaws and self.posterior.shape[1] > 1:
            return True
        staged_gain = Gain(staged.gain, staged.gain_stderr)
        keeps_confounder = not staged_gain.accepted or self.action_gain > staged_gain.value / 2
        return self.moves_state and keeps_confounder


class MixtureSearch:
    """Trains mixtures on `log` that could be members of `ensemble`, and finds its fixed strata.

    `effort` scales the number of gradient steps.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        log: EncodedLog,
        trainer: Trainer,
        *,
        effort: float,
        learning_rate: float,
    ) -> None:
        self.ensemble = ensemble
        self.log = log
        self.trainer = trainer
        self.effort = effort
        self.learning_rate = learning_rate
        self.steps = ensemble.mixture_steps(log)
        self.all_episodes = torch.arange(len(log.index), device=log.rewards.device)

    def without_transitions(self) -> MixtureSearch:
        """This search, with the next observation left out of the likelihood.

        An image's long code would drown the split, and the held-out gain, in the noise of its fit.
        """
        other = copy.copy(self)
        other.steps = self.steps._replace(seen=0 * self.steps.seen)
        return other

    def on_states(self, states: Tensor) -> MixtureSearch:
        """This search, with these (rows, size) states in place of the filter's."""
        other = copy.copy(self)
        other.steps = self.ensemble.mixture_steps(self.log, states)
        return other

    def run(self, n_strata: int | None) -> SearchResult:
        """Add strata: up to `n_strata`, or else while the held-out likelihood clearly rises."""
        index, allowed = self.log.index, self.ensemble.allowed
        one_stratum = chosen = self.fit_one_stratum()
        posterior = richer = self.log.features.new_ones(len(index), 1)
        trials = []
        while n_strata != 1:
            larger = self.fit_larger(chosen, posterior, allowed)
            richer = self.posterior(larger)
            if chosen.n_strata == (n_strata or MOST_STRATA):
                break
            if n_strata is None:
                trials.append(self._gain(larger, over=chosen))
                if not trials[-1].accepted:
                    break
            chosen, posterior = larger, richer

        gains = self.influence_gains(chosen)
        material = _MATERIAL_GAIN * index.mean_length
        of_state = gains["first_state"], gains["transitions"]
        overall_gain = self._held_out_likelihood(chosen) - self._held_out_likelihood(one_stratum)
        return SearchResult(
            one_stratum=one_stratum,
            posterior=posterior[index.owner][:, posterior.sum(0).argsort(descending=True)],
            richer=richer[index.owner],
            evidence=StrataEvidence(Gain.of(overall_gain), tuple(trials)),
            moves_state=any(gain.accepted and gain.value > material for gain in of_state),
            action_gain=self._action_likelihood(chosen) - self._action_likelihood(one_stratum),
        )

    def influence_gains(self, mixture: Mixture) -> dict[str, Gain]:
        """For each part of an `Influence`, what the stratum's moving it adds to the held-out
        likelihood."""
        held_out = self._held_out_likelihood(mixture)
        return {
            part.name: Gain.of(held_out - self._held_out_likelihood(_without(mixture, part.name)))
            for part in fields(Influence)
        }

    def fit_one_stratum(self) -> Mixture:
        """Train a mixture without a confounder."""
        return self.fit_mixture(
            Guide(self.steps.rewards.new_ones(len(self.log.rewards), 1)), Influence()
        )

    def fit_larger(self, mixture: Mixture, posterior: Tensor, influence: Influence) -> Mixture:
        """Train one with a stratum more than `mixture`, which has this `posterior` by episode."""
        split = split_a_stratum(mixture, self.steps, self.log.index, posterior=posterior)
        return self.fit_mixture(Guide(split[self.log.index.owner]), influence)

    def fit_mixture(
        self, guide: Guide, influence: Influence, *, trainer: Trainer | None = None
    ) -> Mixture:
        """Train a mixture with the strata of `guide`.

        It first takes those as given. If they are fixed, it then goes on by its own posterior. If
        they switch, it keeps the guide's matrix and posterior throughout: one step of EM.
        """
        trainer, index = trainer or self.trainer, self.log.index
        n_strata = guide.posterior.shape[1]
        mixture = self.ensemble.new_mixture(n_strata, influence, trainer.draws)
        mixture.switches = guide.switches
        rows, _ = index.pick(trainer.training[:_START_EPISODES])
        mixture.start_from(self.steps.pick(rows), guide.posterior[rows])
        size_factor = min(2, max(0.5, (len(index.owner) / _ROWS) ** 0.5))
        n_steps = max(1, round(self.effort * size_factor * _STEPS))
        stays_guided = n_strata == 1 or guide.switches is not None
        steps_taken = 0

        def loss(episodes: Tensor) -> Tensor:
            nonlocal steps_taken
            steps_taken += mixture.training
            if mixture.training and (stays_guided or steps_taken <= _GUIDED_SHARE * n_steps):
                return self._sampled_loss(mixture, episodes, guide.posterior, trainer.draws)
            return self._loss(mixture, episodes, guide.posterior if stays_guided else None)

        fewest_episodes = _GUIDED_EPISODES if stays_guided else 4
        batch_size = max(fewest_episodes, round(_BATCH_ROWS / index.mean_length))
        trainer.train(
            f"episodes, {n_strata} strata",
            mixture,
            loss,
            steps=n_steps,
            batch_size=min(batch_size, len(trainer.training)),
            learning_rate=_RATE_FACTOR * self.learning_rate,
            weight_decay=_WEIGHT_DECAY,
            validations=_VALIDATIONS,
        )
        return mixture

    def likelihoods(self, mixture: Mixture, episodes: Tensor) -> Iterator[EpisodeLikelihood]:
        """The mixture's likelihood of these episodes of the log, in blocks."""
        index = self.log.index
        for block in blocks(index.lengths[episodes]):
            rows, part = index.pick(episodes[block])
            yield mixture.likelihood(self.steps.pick(rows), part)

    def posterior(self, mixture: Mixture) -> Tensor:
        """(episodes, strata): p(u | episode), for the whole log."""
        return torch.cat([part.posterior for part in self.likelihoods(mixture, self.all_episodes)])

    def _loss(self, mixture: Mixture, episodes: Tensor, given: Tensor | None) -> Tensor:
        """For each step of these episodes: half the squared error of the mean reward, less the
        log-likelihood.

        Both are averaged over the log's (rows, strata) `given` posterior. Without one, the stratum
        is summed out of the likelihood, and the error is averaged over the mixture's own posterior.
        """
        rows, part = self.log.index.pick(episodes)
        steps = self.steps.pick(rows)
        likelihood = mixture.likelihood(steps, part)
        if given is None:
            log_joint = likelihood.log_joint
            posterior = log_joint.detach().softmax(1)[part.owner]
            log_likelihood = log_joint.logsumexp(1).sum()
        else:
            posterior = given[rows]
            log_likelihood = (posterior[part.first] * likelihood.log_prior).sum()
            log_likelihood = log_likelihood + (posterior * likelihood.log_steps).sum()
        squared_error = (posterior * mixture.squared_errors(steps, likelihood.outcomes)).sum()
        return (squared_error / 2 - log_likelihood) / (self.log.index.mean_length * len(episodes))

    def _sampled_loss(
        self, mixture: Mixture, episodes: Tensor, given: Tensor, draws: Draws
    ) -> Tensor:
        """An unbiased estimate of `_loss`, whose cost grows with neither the strata nor the
        episodes' length: each row draws one stratum, and long episodes give only some rows."""
        index = self.log.index
        rows, _ = index.pick(episodes)
        n_rows = len(rows)
        if n_rows > 2 * _BATCH_ROWS:
            rows = rows[draws.integers(n_rows, _BATCH_ROWS)]
        steps = self.steps.pick(rows)
        drawn = (given[rows].cumsum(1)[:, :-1] <= draws.uniform((len(rows), 1))).sum(1)
        stratum = nn.functional.one_hot(drawn, mixture.n_strata).float()
        behaviour = mixture.behaviour(steps.states, stratum)
        outcomes = mixture(steps.states, steps.actions, behaviour, stratum)
        by_step = mixture.squared_errors(steps, outcomes) / 2
        total = n_rows * (by_step - mixture.log_steps(steps, behaviour, outcomes)).mean()
        if mixture.n_strata > 1:
            first = index.first[episodes]
            total = total - (given[first] * mixture.log_prior(self.steps.states[first])).sum()
        return total / (index.mean_length * len(episodes))

    def _held_out_likelihood(self, mixture: Mixture) -> Tensor:
        """(held-out episodes,): the log-likelihood of each."""
        parts = self.likelihoods(mixture, self.trainer.validation)
        return torch.cat([part.log_marginal for part in parts])

    def _action_likelihood(self, mixture: Mixture) -> float:
        """The mean over the held-out episodes of Σₜ log p(aₜ | all that came before it)."""
        rows, index = self.log.index.pick(self.trainer.validation)
        parts = self.likelihoods(mixture, self.trainer.validation)
        propensities = torch.cat([(p.beliefs[..., None] * p.behaviour.exp()).sum(1) for p in parts])
        return propensities.gather(1, self.steps.cells[rows, None]).log().sum().item() / len(index)

    def _gain(self, larger: Mixture, *, over: Mixture) -> Gain:
        """The least clear of the held-out gains of `larger`: over the smaller mixture, and over
        itself with any two strata drawn anew at every step.

        More strata also fit skewed noise better, and that is no fixed confounder.
        """
        parts = list(self.likelihoods(larger, self.trainer.validation))
        held_out = torch.cat([part.log_marginal for part in parts])
        alternatives = [self._held_out_likelihood(over)]
        for pair in combinations(range(larger.n_strata), 2):
            alternatives.append(torch.cat([_if_redrawn(part, list(pair)) for part in parts]))
        gains = [Gain.of(held_out - alternative) for alternative in alternatives]
        return min(gains, key=lambda gain: gain.score)


def _without(mixture: Mixture, part: str) -> Mixture:
    """The same weights, with the stratum taken out of the `part` of its `Influence`."""
    other = copy.copy(mixture)
    other.influence = replace(mixture.influence, **{part: False})
    return other


def _if_redrawn(likelihood: EpisodeLikelihood, pair: list[int]) -> Tensor:
    """(episodes,): the log-likelihood, if an episode in either of a `pair` of strata drew between
    the two anew at each step."""
    log_odds = likelihood.log_prior[:, pair].log_softmax(1)[likelihood.index.owner]
    log_steps = likelihood.log_steps.clone()
    log_steps[:, pair] = (log_odds + log_steps[:, pair]).logsumexp(1, keepdim=True)
    return replace(likelihood, log_steps=log_steps).log_marginal
