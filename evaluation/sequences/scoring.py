"""An agent's reward, estimated from the logged rewards that resemble its rollouts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from cme import Estimate, Finding, PolicyEvaluator
from cme.estimation.analysis import Analysis
from drl import DeconfoundingModel, Trajectories
from drl.arguments import require_counts
from drl.models import STRATA_ONLY, AgentLike, Rollouts
from evaluation.sequences.adjustment import (
    action_type,
    imputed_strata,
    prefers_greater,
    require_default_model,
)

AS_GIVEN = "Intervals take the model's states, strata and transitions as given."
_PLAYED = "Episodes end, so this is a mean over the steps that are played, and not a return."
_NO_RANKING = "Episodes end, so a reward a step cannot say which is better. Compare the returns."


class RolloutScorer:
    """The counterfactual embedding of one log's rewards, for scoring any number of agents.

    The sample is the logged (z, q, a), where q is the sequence's posterior over the strata. The
    target is the rollouts' (z′, q′, a′), where q′ is a logged q whose mean is the prior. Rewards
    depend linearly on q, so this is u′ drawn from the prior, without leaving the values of q that
    the log holds. The model's own rewards play no part. Where the model is an ensemble, q has seen
    the rewards, so a draw from it takes its place, and each imagined step keeps its own stratum.

    Args:
        model: Gives the states, the strata and the transitions.
        data: The log. An agent scores a little too well on the log it was trained from.
        n_rollouts: At most this many of the log's first states start a rollout.
        adjust: False leaves q out, and so gives the confounded score.
        greater_is_better: Decides a comparison's verdict.
        random_state: Fixes every draw. All agents get the same first states and noise.

    Examples:
        >>> action = np.random.default_rng(0).integers(2, size=(100, 3))
        >>> noise = np.random.default_rng(1).normal(size=(2, 100, 3))
        >>> data = Trajectories(noise[0], action, action + 0.1 * noise[1])  # action 1 pays 1
        >>> model = DeconfoundingModel(1, hidden=8, effort=0.01, random_state=0).fit(data)
        >>> round(RolloutScorer(model, data, random_state=0).score(1, horizon=2).value, 1)
        1.0
    """

    def __init__(
        self,
        model: DeconfoundingModel,
        data: Trajectories,
        *,
        n_rollouts: int = 10_000,
        adjust: bool = True,
        greater_is_better: bool = True,
        random_state: int | None = None,
    ) -> None:
        require_default_model(model)
        require_counts(least=2, n_rollouts=n_rollouts)
        self.model = model
        rng = np.random.default_rng(random_state)
        states = model.row_states(data)
        self._horizon = data.horizon
        if model.is_ensemble_:
            strata = imputed_strata(model, data, rng)
        else:
            strata = model.row_posterior(data)[:, 1:]
        if not adjust:
            strata = strata[:, :0]
        self._n_strata_columns = strata.shape[1]
        self._columns = _column_names(model, n_states=states.shape[1], n_strata=strata.shape[1])

        self._seed = int(rng.integers(2**31))
        self._starts = data[rng.permutation(len(data))[:n_rollouts]]
        # Each rollout keeps one quantile of q, under every action and for every agent.
        self._quantiles = (rng.permutation(len(self._starts)) + 0.5) / len(self._starts)
        cells = model.action_cells(data.rows.actions)
        self._posteriors_by_cell = [
            _tilted_posteriors(strata[cells == cell], everyone=strata[data.first])
            for cell in range(model.n_action_cells_)
        ]

        self.evaluator = PolicyEvaluator(
            "kernel",
            action_type=action_type(model),
            greater_is_better=greater_is_better,
            random_state=self._seed,
        ).fit(
            self._context(states, strata),
            data.rows.rewards,
            action=data.rows.actions,
            groups=data.owner,
        )

    def score(self, agent: AgentLike, horizon: int | None = None, name: str = "agent") -> Estimate:
        """The mean reward a step over `horizon` steps, by default the log's. An `agent` of None is
        the logger's mix of actions."""
        horizon = self._horizon if horizon is None else horizon
        rollouts = self.model.rollout(self._starts, agent, horizon, random_state=self._seed)
        played = rollouts.running
        rollout_of_step, _ = np.nonzero(played)
        context = self._context(rollouts.states[played], self._strata_of_steps(rollouts))
        actions = {name: rollouts.actions[played]}
        estimate = self.evaluator.evaluate_many(actions, context, groups=rollout_of_step)[name]
        return self._with_model_warnings(estimate)

    def compare(
        self, agent: AgentLike, baseline: AgentLike, horizon: int | None = None
    ) -> Estimate:
        """`agent` minus `baseline`."""
        first, second = self.score(agent, horizon), self.score(baseline, horizon, name="baseline")
        return self.difference(first, second)

    def difference(self, first: Estimate, second: Estimate) -> Estimate:
        """One of this scorer's scores minus another, paired by logged sequence and by rollout."""
        if not (self._is_own_score(first) and self._is_own_score(second)):
            raise ValueError("Only two results of this scorer's `score` can be subtracted.")
        if not self.model.ends_:
            assert first.by_row is not None and second.by_row is not None
            # Both have the same logged rows, and then the same steps of the same rollouts.
            return first - replace(second, by_row=replace(second.by_row, units=first.by_row.units))
        # Where episodes end, the two have played different steps, which cannot be paired.
        diagnostics = first.diagnostics.merged(second.diagnostics)
        return Estimate(
            value=first.value - second.value,
            stderr=float(np.hypot(first.stderr, second.stderr)),
            diagnostics=diagnostics.with_findings([Finding("unpaired_rollouts", _NO_RANKING)]),
            name=f"{first.name} − {second.name}",
            baseline=second.value,
            greater_is_better=first.greater_is_better,
        )

    def _is_own_score(self, estimate: Estimate) -> bool:
        """Whether `estimate` came straight from this scorer's `score`."""
        return (
            isinstance(estimate.details, Analysis)
            and estimate.details.policy.nuisances is self.evaluator.outcomes_.first
            and estimate.by_row is not None
            and estimate.baseline is None
        )

    def _strata_of_steps(self, rollouts: Rollouts) -> np.ndarray:
        """(played steps, strata columns): the q′ of each imagined step."""
        if self.model.is_ensemble_:
            return rollouts.step_confounders[rollouts.running][:, 1 : 1 + self._n_strata_columns]
        rollout_of_step, _ = np.nonzero(rollouts.running)
        cells = self.model.action_cells(rollouts.actions[rollouts.running])
        strata = np.empty((len(cells), self._n_strata_columns))
        for cell, (posteriors, cumulative) in enumerate(self._posteriors_by_cell):
            quantiles = self._quantiles[rollout_of_step[cells == cell]]
            strata[cells == cell] = posteriors[np.searchsorted(cumulative[:-1], quantiles)]
        return strata

    def _context(self, states: np.ndarray, strata: np.ndarray) -> pd.DataFrame:
        """The table that the evaluator adjusts for: each step's z, and then its q."""
        return pd.DataFrame(np.hstack([states, strata], dtype=float), columns=self._columns)

    def _with_model_warnings(self, estimate: Estimate) -> Estimate:
        """`estimate`, with the model's own warnings and what a score takes for granted."""
        findings = self.model.diagnostics_.warnings
        diagnostics = estimate.diagnostics.with_findings(findings).with_notes(AS_GIVEN)
        if self.model.ends_:
            diagnostics = diagnostics.with_notes(_PLAYED)
        return replace(estimate, diagnostics=replace(diagnostics, assumption=STRATA_ONLY))


def score_rollouts(
    model: DeconfoundingModel,
    agent: AgentLike,
    data: Trajectories,
    horizon: int | None = None,
    random_state: int | None = None,
    *,
    greater_is_better: bool | None = None,
    **options: Any,
) -> Estimate:
    """The agent's mean reward a step, from the log's first states. See `RolloutScorer`."""
    options["greater_is_better"] = prefers_greater(greater_is_better, [agent])
    scorer = RolloutScorer(model, data, random_state=random_state, **options)
    return scorer.score(agent, horizon, name="behaviour" if agent is None else "agent")


def compare_rollouts(
    model: DeconfoundingModel,
    agent: AgentLike,
    baseline: AgentLike,
    data: Trajectories,
    horizon: int | None = None,
    random_state: int | None = None,
    *,
    greater_is_better: bool | None = None,
    **options: Any,
) -> Estimate:
    """The paired difference of two agents' scores. For a cost, pass `greater_is_better=False`."""
    options["greater_is_better"] = prefers_greater(greater_is_better, [agent, baseline])
    scorer = RolloutScorer(model, data, random_state=random_state, **options)
    return scorer.compare(agent, baseline, horizon)


class _PosteriorDistribution(NamedTuple):
    """A distribution over logged posteriors.

    Attributes:
        posteriors: (k, strata − 1) in the order of their sums, so that one quantile gives a like
            posterior under every action.
        cumulative: (k,) their cumulative probabilities.
    """

    posteriors: np.ndarray
    cumulative: np.ndarray


def _tilted_posteriors(with_action: np.ndarray, *, everyone: np.ndarray) -> _PosteriorDistribution:
    """The distribution of q that one action's imagined steps draw from.

    An action is itself evidence of u, so some values of q never occur with it. Those that do,
    `with_action`, get the weights wᵢ ∝ exp(θᵀqᵢ), with the θ that gives them `everyone`'s mean.
    If no θ gets there, the draws come from everyone, and the diagnostics find the lack of overlap.
    """
    posteriors, weights = everyone, np.full(len(everyone), 1 / len(everyone))
    if with_action.size:
        centred = with_action - everyone.mean(0, dtype=float)

        def log_partition(theta: np.ndarray) -> tuple[float, np.ndarray]:
            """log Σ exp(θᵀ centredᵢ), and its gradient, which is the weighted mean of `centred`."""
            return logsumexp(centred @ theta), softmax(centred @ theta) @ centred

        size = centred.shape[1]
        best = minimize(log_partition, np.zeros(size), jac=True, bounds=[(-50, 50)] * size)
        if np.abs(best.jac).max() < 1e-3:
            posteriors, weights = with_action, softmax(centred @ best.x)
    order = np.argsort(posteriors.sum(1))
    return _PosteriorDistribution(posteriors[order], weights[order].cumsum())


def _column_names(model: DeconfoundingModel, *, n_states: int, n_strata: int) -> list[str]:
    """Names for so many columns of z and of q, which warnings quote. A vector's own columns lead
    its state."""
    own = model.columns_ or []
    states = [f"the model's state {j + 1}" for j in range(len(own), n_states)]
    return own + states + [f"the inferred chance of stratum {k + 2}" for k in range(n_strata)]
