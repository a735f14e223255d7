"""Fits mixtures: split a stratum, train, and keep what held-out episodes confirm."""

from __future__ import annotations

import copy
from dataclasses import dataclass, fields, replace
from itertools import combinations

import torch
from torch import Tensor

from drl.models.default.dynamics import count_support
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.network import ENDED, EpisodeLikelihood, Influence, Mixture
from drl.models.default.mixture.splitting import split_a_stratum
from drl.models.default.selection import Gain, StrataEvidence
from drl.models.inputs.steps import EncodedLog, blocks
from drl.training import Trainer

_MEMBERS, _FEWEST_MEMBERS = 6, 3  # fewer widen a t interval, and more cost time
_MOST_STRATA = 4  # every member's cost grows with them
_STEPS, _ROWS = 750, 50_000  # gradient steps for a log of that size; from half to twice for others
_BATCH_ROWS = 512  # beyond that, a step costs in proportion
_RATE_FACTOR = 2.5  # on the other stages' learning rate, for the few steps that a member gets
_GUIDED_SHARE = 0.25  # of the steps, in which the episodes keep the strata that they start in
_WEIGHT_DECAY = 0.03  # holds the networks to what many episodes show
_VALIDATIONS = 6  # in one fit; each costs as much as several steps
_START_EPISODES = 5000  # enough for the linear start
_MATERIAL_GAIN = 0.005  # nats a step, below which moving the state is not worth a mixture


@dataclass(frozen=True)
class SearchResult:
    """The strata that a `MixtureSearch` found.

    Attributes:
        one_stratum: The mixture without a confounder, from which the search began.
        posterior: (episodes, strata), the largest stratum first.
        evidence: What held-out episodes say for the strata.
        influence: The parts of a step in which the strata's differences raise the held-out
            likelihood at all.
        moves_state: Whether they clearly raise it in the first state or in the transitions.
        action_gain: What the strata add to the log-likelihood of a held-out episode's actions.
    """

    one_stratum: Mixture
    posterior: Tensor
    evidence: StrataEvidence
    influence: Influence
    moves_state: bool
    action_gain: float

    def beats_staged(self, staged_gain: Gain) -> bool:
        """Whether to prefer these strata to the staged form's, which gained `staged_gain` on the
        actions. They must move the state, and must not have lost the confounder in doing so."""
        keeps_confounder = not staged_gain.accepted or self.action_gain > staged_gain.value / 2
        return self.moves_state and keeps_confounder


class MixtureSearch:
    """Finds the strata of `log` (`run`), and trains the members of `ensemble` (`fit_members`).

    `effort` scales the number of gradient steps, and below 1 also that of the members.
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
        self.all_episodes = torch.arange(len(log.index))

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

    @property
    def n_members(self) -> int:
        return max(_FEWEST_MEMBERS, round(min(1, self.effort) * _MEMBERS))

    def run(self, n_strata: int | None, allowed: Influence) -> SearchResult:
        """Add strata that may move what is `allowed`: up to `n_strata`, or if that is None while
        the held-out likelihood clearly rises."""
        index = self.log.index
        one_stratum = chosen = self.fit_mixture(
            self.log.features.new_ones(len(index.owner), 1), allowed
        )
        trials = []
        for _ in range(1, n_strata or _MOST_STRATA):
            split = split_a_stratum(chosen, self.steps, index, posterior=self._posterior(chosen))
            larger = self.fit_mixture(split[index.owner], allowed)
            if n_strata is None:
                trials.append(self._gain(larger, over=chosen))
                if not trials[-1].accepted:
                    break
            chosen = larger

        held_out = self._held_out_likelihood(chosen)
        gains = self.influence_gains(chosen)
        moved = {part: chosen.n_strata > 1 and gain.value > 0 for part, gain in gains.items()}
        material = _MATERIAL_GAIN * index.lengths.float().mean().item()
        of_state = gains["first_state"], gains["transitions"]
        overall_gain = Gain.of(held_out - self._held_out_likelihood(one_stratum))
        posterior = self._posterior(chosen)
        return SearchResult(
            one_stratum=one_stratum,
            posterior=posterior[:, posterior.sum(0).argsort(descending=True)],
            evidence=StrataEvidence(overall_gain, tuple(trials)),
            influence=Influence(**moved),
            moves_state=any(gain.accepted and gain.value > material for gain in of_state),
            action_gain=self._action_likelihood(chosen) - self._action_likelihood(one_stratum),
        )

    def fit_members(self, posterior: Tensor, influence: Influence) -> Ensemble:
        """Train the ensemble's members, and return it.

        The first starts from the (episodes, strata) `posterior`. The others start from the first's
        own, so that all name the strata alike.
        """
        ensemble, owner = self.ensemble, self.log.index.owner
        first = self.fit_mixture(posterior[owner], influence)
        posterior = self._posterior(first)[owner]
        ensemble.members.append(first)
        for _ in range(1, self.n_members):
            trainer = self.trainer.resampled()
            ensemble.members.append(self.fit_mixture(posterior, influence, trainer=trainer))
        self.summarise_log(posterior)
        return ensemble

    def summarise_log(self, posterior: Tensor) -> None:
        """Give the trained ensemble what it keeps of the log, whose rows have this `posterior`."""
        ensemble, trainer, index = self.ensemble, self.trainer, self.log.index
        states = ensemble.infer_states(self.log)
        parts = self._likelihoods(ensemble.members[0], self.all_episodes)
        beliefs = torch.cat([part.beliefs for part in parts])
        ensemble.beliefs_at_starts = beliefs[ensemble.keep_starts(states, trainer.draws)]
        ensemble.first_states = states[index.first[trainer.training[: len(ensemble.starts)]]]
        ensemble.return_error = index.total(self.log.rewards).std() / len(index) ** 0.5
        ensemble.counts = count_support(self.steps.cells, ensemble.actions.n_cells, posterior)

    def influence_gains(self, mixture: Mixture) -> dict[str, Gain]:
        """For each part of an `Influence`, what the stratum's moving it adds to the held-out
        likelihood."""
        held_out = self._held_out_likelihood(mixture)
        return {
            part.name: Gain.of(held_out - self._held_out_likelihood(_without(mixture, part.name)))
            for part in fields(Influence)
        }

    def fit_mixture(
        self,
        start: Tensor,
        influence: Influence,
        *,
        trainer: Trainer | None = None,
        switches: Tensor | None = None,
    ) -> Mixture:
        """Train a mixture, from the (rows, strata) assignment `start`.

        The loss is the negative log-likelihood, plus half the squared error of the mean reward in
        each stratum, weighted by the posterior. For the first steps the posterior stays at `start`.
        For strata that change, by the matrix `switches`, it stays there throughout.
        """
        trainer, index = trainer or self.trainer, self.log.index
        n_strata = start.shape[1]
        mixture = self.ensemble.new_mixture(n_strata, influence, trainer.draws)
        mixture.switches = switches
        rows, _ = index.pick(trainer.training[:_START_EPISODES])
        mixture.start_from(self.steps.pick(rows), start[rows])
        size_factor = min(2, max(0.5, (len(index.owner) / _ROWS) ** 0.5))
        n_steps = max(1, round(self.effort * size_factor * _STEPS))
        steps_taken = 0

        def loss(episodes: Tensor) -> Tensor:
            nonlocal steps_taken
            steps_taken += mixture.training
            rows, part = index.pick(episodes)
            steps = self.steps.pick(rows)
            likelihood = mixture.likelihood(steps, part)
            is_early = mixture.training and steps_taken <= _GUIDED_SHARE * n_steps
            if is_early or switches is not None:
                posterior = start[rows]
                log_likelihood = (posterior[part.first] * likelihood.log_prior).sum()
                log_likelihood = log_likelihood + (posterior * likelihood.log_steps).sum()
            else:
                log_joint = likelihood.log_joint
                posterior = log_joint.detach().softmax(1)[part.owner]
                log_likelihood = log_joint.logsumexp(1).sum()
            means = likelihood.outcomes.means
            mean = torch.where((steps.status == ENDED)[:, None], means[..., 1], means[..., 0])
            squared_errors = posterior * (mean - steps.rewards[:, None]).square()
            return (squared_errors.sum() / 2 - log_likelihood) / (index.mean_length * len(episodes))

        trainer.train(
            f"episodes, {n_strata} strata",
            mixture,
            loss,
            steps=n_steps,
            batch_size=min(max(4, round(_BATCH_ROWS / index.mean_length)), len(trainer.training)),
            learning_rate=_RATE_FACTOR * self.learning_rate,
            weight_decay=_WEIGHT_DECAY,
            validations=_VALIDATIONS,
        )
        mixture.set_shares((self._posterior(mixture).sum(0) + 1) / (len(index) + n_strata))
        return mixture

    def _likelihoods(self, mixture: Mixture, episodes: Tensor) -> list[EpisodeLikelihood]:
        """The mixture's likelihood of these episodes of the log, in blocks."""
        index = self.log.index
        parts = (index.pick(episodes[block]) for block in blocks(index.lengths[episodes]))
        return [mixture.likelihood(self.steps.pick(rows), part) for rows, part in parts]

    def _posterior(self, mixture: Mixture) -> Tensor:
        """(episodes, strata): p(u | episode), for the whole log."""
        return torch.cat([part.posterior for part in self._likelihoods(mixture, self.all_episodes)])

    def _held_out_likelihood(self, mixture: Mixture) -> Tensor:
        """(held-out episodes,): the log-likelihood of each."""
        parts = self._likelihoods(mixture, self.trainer.validation)
        return torch.cat([part.log_marginal for part in parts])

    def _action_likelihood(self, mixture: Mixture) -> float:
        """The mean over the held-out episodes of Σₜ log p(aₜ | all that came before it)."""
        rows, index = self.log.index.pick(self.trainer.validation)
        parts = self._likelihoods(mixture, self.trainer.validation)
        propensities = torch.cat([(p.beliefs[..., None] * p.behaviour.exp()).sum(1) for p in parts])
        return propensities.gather(1, self.steps.cells[rows, None]).log().sum().item() / len(index)

    def _gain(self, larger: Mixture, *, over: Mixture) -> Gain:
        """The least clear of the held-out gains of `larger`: over the smaller mixture, and over
        itself with any two strata drawn anew at every step.

        More strata also fit skewed noise better, and that is no fixed confounder.
        """
        parts = self._likelihoods(larger, self.trainer.validation)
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
