"""The tests of a fitted model's assumptions. If it is right, nothing predicts its residuals."""

from __future__ import annotations

from dataclasses import asdict

import torch
from scipy.stats import chi2
from torch import Tensor

from drl.models.default.checks.action_residuals import ActionResiduals
from drl.models.default.checks.dependence import Departure, dependence
from drl.models.default.checks.diagnostics import AssumptionTest, ModelDiagnostics
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.selection import StrataEvidence
from drl.models.default.staged.dynamics import StagedDynamics
from drl.models.inputs.steps import EncodedLog, Ragged, in_blocks
from drl.networks import of_cell

CHECKED_STEPS = 150_000
"""Enough to show any departure that matters."""
_REVEALED = 0.02  # of a reward's residual variance


def diagnose_staged(
    network: StagedDynamics, log: EncodedLog, evidence: StrataEvidence, *, endings_marked: bool
) -> tuple[ModelDiagnostics, Tensor]:
    """Test the staged form's assumptions on `log`.

    Args:
        evidence: What held-out sequences said for the strata.
        endings_marked: Whether the log says which episodes ended, and which were cut off.

    Returns:
        The diagnostics. And the (cells,) move of each action's standardised reward under ever more
        strata, which is what comparisons within sequences add to it. It is shrunk by James and
        Stein's factor, max(0, 1 − degrees of freedom / χ²), so chance alone moves little.
    """
    prior, index = network.prior, log.index
    of_endings = {} if endings_marked else _unmarked_endings(log)
    states, cells = network.infer_states(log), network.actions.cell(log.actions)
    scaled_states = in_blocks(network.filter.scaler, states)
    action_terms = in_blocks(network.strata.log_likelihood, scaled_states, cells)
    logits_before = prior.log() + index.total_before(action_terms)
    posterior = (prior.log() + index.total(action_terms)).softmax(1)
    actions = ActionResiduals(
        cells=cells,
        behaviour=in_blocks(network.behaviour, states).exp_(),
        beliefs=logits_before.softmax(1),
        prior=prior,
        centres=network.actions.centres,
        index=index,
    )
    expected = in_blocks(network.do_reward, states, log.actions, posterior[index.owner])
    reward_residuals = ((log.rewards - expected) / network.reward.scaler.scale).float()
    if len(prior) == 1:
        scaled = reward_residuals / reward_residuals.std().clamp(min=0.05)
        departures = {"left_over": actions.left_over(scaled[:, None])} | of_endings
        no_corrections = prior.new_zeros(network.actions.n_cells)
        return _diagnostics(departures, evidence, n_strata=1, separation=0.0), no_corrections

    signal = actions.stratum_signal[:, 1:]  # the first stratum's follows from the others'
    within, slopes = _within_sequences(
        reward_residuals,
        signal=signal[cells],
        centred_posterior=(posterior - prior)[:, 1:],
        index=index,
    )

    sequences = index.owner[index.first]
    scaled_posterior = posterior / (prior * (1 - prior)).sqrt()
    lengths = index.lengths[:, None].float()
    departures = {
        "action_carry_over": actions.carry_over(),
        "reward_feedback": actions.reward_feedback(reward_residuals),
        "within_sequences": within,
        "first_state": dependence(scaled_posterior, scaled_states[index.first], clusters=sequences),
        "transitions": _transitions(
            network, log, states=states, beliefs=(logits_before + action_terms).softmax(1)
        ),
        "length": dependence(
            lengths / lengths.std().clamp(min=1e-6),
            torch.cat([actions.residuals[index.first], posterior], -1),
            clusters=sequences,
        ),
    }
    diagnostics = _diagnostics(
        departures | of_endings,
        evidence,
        n_strata=len(prior),
        separation=_separation(posterior, prior),
    )
    beyond_chance = 1 - len(slopes) / max(len(slopes), chi2.isf(within.pvalue, df=len(slopes)))
    return diagnostics, float(beyond_chance) * signal @ slopes


def diagnose_ensemble(
    network: Ensemble, log: EncodedLog, evidence: StrataEvidence, *, endings_marked: bool
) -> ModelDiagnostics:
    """Test the mixture form's assumptions on `log`.

    Its posterior has seen the rewards, so every residual here is that of a prediction from the
    episode so far.

    Args:
        evidence: What held-out episodes said for the strata.
        endings_marked: Whether the log says which episodes ended, and which were cut off.
    """
    first_member, prior = network.first_member(), network.prior
    states, cells = network.infer_states(log), network.actions.cell(log.actions)
    beliefs = network.beliefs(log) if len(prior) > 1 else prior.expand(len(cells), -1)
    behaviour = network.behaviour(states).exp()
    actions = ActionResiduals(
        cells=cells,
        behaviour=behaviour,
        beliefs=beliefs,
        prior=prior,
        centres=network.actions.centres,
        index=log.index,
    )

    joint = beliefs * of_cell(behaviour, cells) + 1e-30
    beliefs_after_action = joint / joint.sum(1, keepdim=True)
    reward, survival = network.mean_outcomes(states, log.actions, beliefs_after_action)
    reward_residuals = (log.rewards - reward).float()
    ending_residuals = log.ended.float() + survival - 1
    residuals = torch.stack([reward_residuals, ending_residuals], 1)
    residuals = residuals / residuals.std(0).clamp(min=1e-12)

    departures = {"left_over": actions.left_over(residuals)}
    if not endings_marked:
        departures |= _unmarked_endings(log)
    if len(prior) > 1:
        departures["action_carry_over"] = actions.carry_over()
        departures["reward_feedback"] = actions.reward_feedback(residuals[:, 0])
    switching = network.switches is not None
    if switching:
        departures["delayed_effect"] = actions.delayed_effect(residuals)
    separation = 0.0
    if len(prior) > 1:
        posterior = first_member.step_posterior(log) if switching else first_member.posterior(log)
        separation = _separation(posterior, prior, least=not switching)
    return _diagnostics(
        departures,
        evidence,
        n_strata=len(prior),
        separation=separation,
        switching=switching,
        moves=tuple(part for part, moved in asdict(network.influence).items() if moved),
    )


def context_reveals_rewards(log: EncodedLog) -> bool:
    """Whether an observation tells of the reward before it, beyond what that step's own observation
    and action do. It does if the last reward is a column."""
    rows, ones = log.index.followed, torch.ones_like(log.rewards)[:, None]
    before = torch.cat([ones, log.features, log.actions], 1)[rows].double()
    rewards = (log.rewards - log.rewards.mean()) / log.rewards.std().clamp(min=1e-300)
    after = torch.cat([rewards[:, None], log.features.roll(-1, 0)], 1)[rows]
    after = after - before @ _least_squares(before, after)
    residuals = after[:, :1] / after[:, 0].std().clamp(min=1e-6)
    return dependence(residuals, after[:, 1:], clusters=log.index.owner[rows]).effect > _REVEALED


def _diagnostics(
    departures: dict[str, Departure],
    evidence: StrataEvidence,
    *,
    n_strata: int,
    separation: float,
    moves: tuple[str, ...] = (),
    switching: bool = False,
) -> ModelDiagnostics:
    """The diagnostics, with a check for each named departure."""
    return ModelDiagnostics(
        n_strata=n_strata,
        gain=evidence.gain.value,
        gain_stderr=evidence.gain.stderr,
        separation=separation,
        checks=tuple(
            AssumptionTest(name, found.effect, found.pvalue) for name, found in departures.items()
        ),
        trials=evidence.trials,
        moves=moves,
        switching=switching,
    )


def _separation(posterior: Tensor, prior: Tensor, *, least: bool = True) -> float:
    """The share of the strata's variance that the (n, strata) `posterior` reveals, along the
    direction in which it reveals `least`, or else most.

    The shares are the eigenvalues of cov(posterior / √prior). The smallest is always 0, since the
    probabilities sum to 1, so the least is the second.
    """
    shares = torch.linalg.eigvalsh((posterior / prior.sqrt()).T.double().cov())
    return shares[1 if least else -1].clamp(0, 1).item()


def _transitions(
    network: StagedDynamics, log: EncodedLog, *, states: Tensor, beliefs: Tensor
) -> Departure:
    """Test whether the (rows, strata) `beliefs` after each action predict the error with which the
    filter forecasts the next code from `states`."""
    state_filter, rows = network.filter, log.index.followed
    codes = in_blocks(state_filter.encoder, log.features)
    forecasts = state_filter.code_of(in_blocks(state_filter.predict, states, log.actions))
    errors = (codes.roll(-1, 0) - forecasts) / state_filter.usual_change
    return dependence(errors[rows], beliefs[rows], clusters=log.index.owner[rows])


def _unmarked_endings(log: EncodedLog) -> dict[str, Departure]:
    """Test whether a step's action and reward predict that it is its sequence's last. There is no
    test if all sequences have one length."""
    index = log.index
    if index.lengths.min() == index.longest:
        return {}
    rows = index.position < index.longest - 1
    is_last = (~index.followed[rows, None]).float()
    rewards = (log.rewards - log.rewards.mean()) / log.rewards.std().clamp(min=1e-300)
    causes = torch.cat([log.actions, rewards[:, None], rewards[:, None].abs()], 1)
    departure = dependence(is_last / is_last.std(), causes[rows], clusters=index.owner[rows])
    return {"unmarked_endings": departure}


def _within_sequences(
    residuals: Tensor, *, signal: Tensor, centred_posterior: Tensor, index: Ragged
) -> tuple[Departure, Tensor]:
    """A fixed-effects regression of the rewards' residuals on the actions: its test and its slopes.

    Taking out each sequence's mean takes out any fixed confounder, however many values it has. The
    slopes may vary with the posterior, and the do-reward needs those at the prior. So the products
    of the signal and the centred posterior are partialled out.

    Args:
        residuals: (rows,) of the standardised rewards.
        signal: (rows, strata − 1) p(u | a) − p(u), for each row's action.
        centred_posterior: (sequences, strata − 1) each sequence's posterior less the prior.
    """
    columns = torch.cat([residuals[:, None], signal], -1).double()
    columns = columns - (index.total(columns) / index.lengths[:, None])[index.owner]
    interactions = (columns[:, 1:, None] * centred_posterior[index.owner, None]).flatten(-2)
    columns = columns - interactions @ _least_squares(interactions, columns)
    y, x = columns.tensor_split([1], -1)
    departure = dependence(y / y.std().clamp(min=0.05), x, clusters=index.owner)
    return departure, _least_squares(x, y)[:, 0].float()


def _least_squares(x: Tensor, y: Tensor) -> Tensor:
    """(xᵀx)⁺ xᵀy, for x of (rows, k) and y of (rows, m)."""
    return torch.linalg.pinv(x.T @ x, rtol=1e-6, hermitian=True) @ (x.T @ y)
