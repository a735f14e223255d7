"""An agent's reward, estimated from the logged rewards that resemble its rollouts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from cme import Estimate, Finding, PolicyEvaluator
from cme.estimation.analysis import Analysis
from drl import ActorCritic, DeconfoundingModel, Trajectories
from drl.models.ensemble import Ensemble
from drl.models.players import AgentLike
from drl.training import require_counts

AS_GIVEN = "Intervals take the model's states, strata and transitions as given."
STRATA_ONLY = (
    "Strata stand only for what is fixed over an episode and shows in it. Other hidden confounding "
    "is not checked."
)
_PLAYED = "Episodes end, so this is a mean over the steps that are played, and not a return."
_NO_RANKING = "Episodes end, so a reward a step cannot say which is better. Compare the returns."


class RolloutScorer:
    """The counterfactual embedding of one log's rewards, for scoring any number of agents.

    The sample is the logged (z, q, a), where q is the sequence's posterior over the strata. The
    target is the rollouts' (z′, q′, a′), where q′ is a logged q whose mean is the prior. Rewards
    depend linearly on q, so this is u′ drawn from the prior, without leaving the values of q that
    the log holds. The model's own rewards play no part. Where the model is an ensemble, q has seen
    the rewards, so a draw from it takes its place, and each rollout keeps its own stratum.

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
        if not isinstance(model, DeconfoundingModel):
            raise TypeError(
                "Scoring needs a DeconfoundingModel, whose states have not seen the rewards. "
                "The agent itself may come from any model."
            )
        require_counts(2, n_rollouts=n_rollouts)
        rng, states = np.random.default_rng(random_state), model.row_states(data)
        self._drawn = isinstance(model.network_, Ensemble)
        beliefs = (
            imputed_strata(model, data, rng)
            if self._drawn
            else model.confounder_posterior(data)[:, 1:]
        )
        beliefs = beliefs[:, : None if adjust else 0]
        self.model, self._seed = model, int(rng.integers(2**31))
        self._starts = data[rng.permutation(len(data))[:n_rollouts]]
        self._levels = (rng.permutation(len(self._starts)) + 0.5) / len(self._starts)
        self._names = _column_names(
            model.network_.layout.columns or [], states.shape[-1], beliefs.shape[1]
        )
        kind = "discrete" if model.network_.layout.levels else "continuous"
        sequence, cells = data.owner, self._cells(data.rows.actions)
        self._pools = [
            _pool(beliefs[sequence[cells == cell]], beliefs)
            for cell in range(model.network_.actions.n_cells)
        ]
        self.evaluator = PolicyEvaluator("kernel", kind, greater_is_better, self._seed).fit(
            self._context(states, beliefs[sequence]),
            data.rows.rewards,
            action=data.rows.actions,
            groups=sequence,
        )

    def score(self, agent: AgentLike, horizon: int = 5, name: str = "agent") -> Estimate:
        """The mean reward a step over `horizon` steps. None is the logger's mix of actions."""
        rollouts = self.model.rollout(self._starts, agent, horizon, self._seed)
        rollout, played = np.nonzero(rollouts.running)[0], rollouts.running
        actions, size = rollouts.actions[played], self._pools[0][0].shape[1]
        if self._drawn:
            beliefs = rollouts.confounder[rollout, 1 : 1 + size]
        else:
            cells, beliefs = self._cells(actions), np.empty((len(rollout), size))
            for cell, (pool, cumulative) in enumerate(self._pools):
                rows = cells == cell
                beliefs[rows] = pool[np.searchsorted(cumulative[:-1], self._levels[rollout[rows]])]
        context = self._context(rollouts.states[played], beliefs)
        estimates = self.evaluator.evaluate_many({name: actions}, context, groups=rollout)
        return self._noted(estimates[name])

    def compare(self, agent: AgentLike, baseline: AgentLike, horizon: int = 5) -> Estimate:
        """`agent` minus `baseline`."""
        return self.difference(
            self.score(agent, horizon), self.score(baseline, horizon, "baseline")
        )

    def difference(self, first: Estimate, second: Estimate) -> Estimate:
        """One of this scorer's scores minus another, paired by logged sequence and by rollout."""
        scores = [
            replace(score, by_row=replace(score.by_row, units=first.by_row.units))
            for score in (first, second)
            if isinstance(score.details, Analysis)
            and score.details.policy.nuisances is self.evaluator.outcomes_.first
            and score.by_row is not None
            and first.by_row is not None
            and score.baseline is None
        ]
        if len(scores) < 2:
            raise ValueError("Only two results of this scorer's `score` can be subtracted.")
        if not self.model.network_.ends:
            return scores[0] - scores[1]
        return Estimate(  # the two have different steps, which cannot be paired
            first.value - second.value,
            float(np.hypot(first.stderr, second.stderr)),
            first.diagnostics.merged(second.diagnostics).with_findings(
                [Finding("unpaired_rollouts", _NO_RANKING)]
            ),
            name=f"{first.name} − {second.name}",
            baseline=second.value,
            greater_is_better=first.greater_is_better,
        )

    def _cells(self, actions: np.ndarray) -> np.ndarray:
        coder = self.model.network_.actions
        return coder.cell(coder(actions)).cpu().numpy()

    def _context(self, states: np.ndarray, beliefs: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(np.hstack([states, beliefs], dtype=float), columns=self._names)

    def _noted(self, estimate: Estimate) -> Estimate:
        found = self.model.diagnostics_
        diagnostics = estimate.diagnostics.with_findings(
            Finding("model_misfit", flaw) for flaw in found.flaws
        )
        if found.unclear:
            diagnostics = diagnostics.with_findings(
                [Finding("strata_unclear", found.unclear, unreliable=False)]
            )
        notes = (*diagnostics.notes, AS_GIVEN, *[_PLAYED] * self.model.network_.ends)
        return replace(
            estimate, diagnostics=replace(diagnostics, notes=notes, assumption=STRATA_ONLY)
        )


def score_rollouts(
    model: DeconfoundingModel,
    agent: AgentLike,
    data: Trajectories,
    horizon: int = 5,
    random_state: int | None = None,
    *,
    greater_is_better: bool | None = None,
    **options: Any,
) -> Estimate:
    """The agent's mean reward a step, from the log's first states. See `RolloutScorer`."""
    options["greater_is_better"] = aim(greater_is_better, agent)
    scorer = RolloutScorer(model, data, random_state=random_state, **options)
    return scorer.score(agent, horizon, "behaviour" if agent is None else "agent")


def compare_rollouts(
    model: DeconfoundingModel,
    agent: AgentLike,
    baseline: AgentLike,
    data: Trajectories,
    horizon: int = 5,
    random_state: int | None = None,
    *,
    greater_is_better: bool | None = None,
    **options: Any,
) -> Estimate:
    """The paired difference of two agents' scores. For a cost, pass `greater_is_better=False`."""
    options["greater_is_better"] = aim(greater_is_better, agent, baseline)
    scorer = RolloutScorer(model, data, random_state=random_state, **options)
    return scorer.compare(agent, baseline, horizon)


def aim(given: bool | None, *agents: AgentLike) -> bool:
    """Unless told otherwise, an agent that was trained on costs is judged on costs."""
    trained = (agent.greater_is_better for agent in agents if isinstance(agent, ActorCritic))
    return next(trained, True) if given is None else given


def imputed_strata(
    model: DeconfoundingModel, data: Trajectories, rng: np.random.Generator
) -> np.ndarray:
    """(n, strata − 1): indicators of a draw from each episode's posterior. If the model is right,
    the log with these is distributed as the log with the true strata."""
    posterior = model.confounder_posterior(data)
    drawn = (posterior.cumsum(1)[:, :-1] < rng.random((len(data), 1))).sum(1)
    return np.eye(posterior.shape[1])[drawn, 1:]


def _pool(alongside: np.ndarray, everyone: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Values of q for one action's rollouts to draw, and their cumulative chances.

    An action is itself evidence of u, so some values of q never occur `alongside` it. Those that
    do are tilted exponentially to `everyone`'s mean. If no tilt gets there, the draws come from
    everyone, and the diagnostics will find the lack of overlap.
    """
    pool, weights = everyone, np.full(len(everyone), 1 / len(everyone))
    if alongside.size:
        excess = alongside - everyone.mean(0, dtype=float)

        def objective(tilt: np.ndarray) -> tuple[float, np.ndarray]:
            return logsumexp(excess @ tilt), softmax(excess @ tilt) @ excess

        size = excess.shape[1]
        best = minimize(objective, np.zeros(size), jac=True, bounds=[(-50, 50)] * size)
        if np.abs(best.jac).max() < 1e-3:
            pool, weights = alongside, softmax(excess @ best.x)
    order = np.argsort(pool.sum(1))  # so that a rollout gets a like q under every action
    return pool[order], weights[order].cumsum()


def _column_names(known: list[str], n_states: int, n_beliefs: int) -> list[str]:
    """Names for the diagnostics to use. A vector's own columns lead its state."""
    states = [*known, *(f"the model's state {j + 1}" for j in range(len(known), n_states))]
    return states + [f"the inferred chance of stratum {k + 2}" for k in range(n_beliefs)]
