"""From a log to both models, both agents and their scores: the work of `cme deconfound`."""

from __future__ import annotations

import logging
import warnings
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.base import clone

from cme import Estimate
from cme.results.display import plain
from drl import ActorCritic, AssumptionWarning, DeconfoundingModel, Trajectories
from evaluation.sequences.describe import (
    strata_table,
    strata_traits,
    typical_action,
    where_agents_differ,
)
from evaluation.sequences.realism import RolloutCheck, check_rollouts
from evaluation.sequences.returns import ModelReturn, ReturnScorer
from evaluation.sequences.scoring import RolloutScorer

FEWEST_EPISODES = 200  # so that the held-out ones can be fitted too
HELD_OUT = 1 / 3  # they must teach a model of their own, to judge the agents
_SHOWN_STEPS = 10_000  # enough for the tables' means
_SHOWN_ACTIONS = 12  # rows of a table that a terminal shows at once

progress = logging.getLogger("cme").info


def estimators(
    n_strata: int | Literal["auto"], effort: float, greater_is_better: bool, seed: int
) -> tuple[DeconfoundingModel, ActorCritic]:
    """The default model and agent, with the training of both scaled by `effort`."""
    agent = ActorCritic(greater_is_better=greater_is_better, random_state=seed)
    agent.set_params(n_iterations=max(1, round(effort * agent.n_iterations)))
    return DeconfoundingModel(n_strata, effort=effort, random_state=seed), agent


@dataclass(frozen=True)
class SequenceFindings:
    """All that `cme deconfound` finds. The dictionaries are keyed by "deconfounding", the model
    with strata or its agent, and by "vanilla", those without.

    Attributes:
        data: The whole log.
        horizon: The steps that a return, and a mean reward a step, cover.
        strata: Each stratum's share, mean logged reward, typical action, length and endings.
        traits: The features of the context that set the strata apart.
        returns: Those of both agents and of the "logger", by a model of the held-out episodes.
        differences: Where the agents' actions differ.
        rewards: For each action, the observational and interventional mean rewards, and the
            latter's contrast with that of `reference`, with its standard error. All but the first
            are NaN unless the log shows the action in every stratum, and in most states.
        scores: Each agent's mean reward a step, on held-out episodes. `lead` is their difference.
        logged: The logger's mean reward a step on those episodes.
        unadjusted: Each agent's score without adjustment for the strata.
        imagined: Each agent's mean reward a step, by the model that it trained in.
        choices: Each agent's typical action, in words.
        check: Whether the model's rollouts can be told from held-out episodes.
    """

    data: Trajectories
    horizon: int
    models: dict[str, DeconfoundingModel]
    agents: dict[str, ActorCritic]
    strata: pd.DataFrame
    rewards: pd.DataFrame
    reference: Any
    scores: dict[str, Estimate]
    lead: Estimate
    logged: Estimate
    unadjusted: dict[str, Estimate]
    imagined: dict[str, float]
    choices: dict[str, str]
    check: RolloutCheck
    returns: dict[str, ModelReturn]
    traits: pd.DataFrame
    differences: pd.DataFrame

    @classmethod
    def of(
        cls, data: Trajectories, model: DeconfoundingModel, agent: ActorCritic, horizon: int | None
    ) -> SequenceFindings:
        """Fit copies of `model` and `agent` on most episodes, and judge them on the rest.

        `horizon` is by default the log's.
        """
        usable = int((data.lengths >= 3).sum())
        if usable < FEWEST_EPISODES:
            raise ValueError(
                f"Finding a confounder takes at least {FEWEST_EPISODES} episodes of 3 or more "
                f"steps, and usually thousands; this log has {usable}. For single decisions, use "
                "cme evaluate."
            )
        seed = model.random_state
        horizon = horizon or data.horizon
        training, held_out = _split(data, np.random.default_rng(seed))
        models = _fit_models(model, training)
        agents = _train_agents(agent, models)
        model = models["deconfounding"]

        progress("Scoring the agents")
        options: dict[str, Any] = {
            "greater_is_better": agent.greater_is_better,
            "random_state": seed,
        }
        return_scorer = ReturnScorer(model, held_out, horizon, refit=True, **options)
        policies = agents | {"logger": None}
        returns = {name: return_scorer.score(policy, name) for name, policy in policies.items()}
        scorer = RolloutScorer(model, held_out, **options)
        naive_scorer = RolloutScorer(model, held_out, adjust=False, **options)
        scores = {name: scorer.score(agents[name], horizon, name) for name in agents}
        unadjusted = {name: naive_scorer.score(agents[name], horizon, name) for name in agents}

        sample = held_out[: max(50, int(_SHOWN_STEPS / held_out.lengths.mean()))]
        imagined, choices = {}, {}
        for name in agents:
            rollouts = models[name].rollout(sample, agents[name], horizon, random_state=seed)
            imagined[name] = float(rollouts.expected_rewards[rollouts.running].mean())
            choices[name] = typical_action(rollouts.actions[rollouts.running].ravel())
        rewards, reference = _action_rewards(models, sample=sample, data=data)

        progress("Checking the model's rollouts")
        return cls(
            data=data,
            horizon=horizon,
            models=models,
            agents=agents,
            strata=strata_table(model, data),
            rewards=rewards,
            reference=reference,
            scores=scores,
            lead=scorer.difference(scores["deconfounding"], scores["vanilla"]),
            logged=scorer.evaluator.logged(),
            unadjusted=unadjusted,
            imagined=imagined,
            choices=choices,
            check=check_rollouts(model, held_out, random_state=seed),
            returns=returns,
            traits=strata_traits(model, data),
            differences=where_agents_differ(agents, sample),
        )

    @property
    def gain(self) -> ModelReturn:
        """The deconfounding agent's return, less the logger's."""
        return self.returns["deconfounding"] - self.returns["logger"]

    @property
    def return_lead(self) -> ModelReturn:
        """The deconfounding agent's return, less the vanilla agent's."""
        return self.returns["deconfounding"] - self.returns["vanilla"]

    @property
    def model(self) -> DeconfoundingModel:
        """The model with strata."""
        return self.models["deconfounding"]

    def to_dict(self) -> dict[str, Any]:
        """What `cme deconfound --json` prints."""
        diagnostics = self.model.diagnostics_
        agents = [
            score.to_dict()
            | {"unadjusted": self.unadjusted[name].value, "imagined": self.imagined[name]}
            for name, score in self.scores.items()
        ]
        verdicts = {
            "identified": diagnostics.identified,
            "warnings": diagnostics.warnings,
            "unclear": diagnostics.unclear is not None,
        }
        found = {
            "episodes": len(self.data),
            "rows": self.data.lengths.sum(),
            "horizon": self.horizon,
            "strata": self.strata,
            "switches": self.model.switches_,
            "diagnostics": asdict(diagnostics) | verdicts,
            "actions": self.rewards,
            "reference": self.reference,
            "agents": agents,
            "lead": self.lead.to_dict() | {"verdict": self.return_lead.verdict},
            "logged": self.logged.to_dict(),
            "rollout_check": self.check.to_dict(),
            "return_horizon": self.horizon,
            "returns": [estimate.to_dict() for estimate in self.returns.values()],
            "gain": self.gain.to_dict(),
            "return_lead": self.return_lead.to_dict(),
            "traits": self.traits.rename(columns=str),
            "differences": self.differences,
        }
        return dict(plain(found))


def _split(data: Trajectories, rng: np.random.Generator) -> tuple[Trajectories, Trajectories]:
    """The episodes to fit, and the held-out ones in a random order. No episode is held out if it
    has a discrete action that the others lack."""
    held = rng.permutation(len(data)) < HELD_OUT * len(data)
    if data.discrete:
        known = np.isin(data.rows.actions, data.rows.actions[~held[data.owner]])
        held[data.owner[~known]] = False
    return data[np.flatnonzero(~held)], data[rng.permutation(np.flatnonzero(held))]


def _fit_models(blank: DeconfoundingModel, data: Trajectories) -> dict[str, DeconfoundingModel]:
    """A fitted copy of `blank`, and its twin with one stratum, which is itself if it has one."""
    progress("Fitting the deconfounding model")
    model = vanilla = clone(blank).fit(data)
    progress("Fitting the vanilla model")
    if model.n_strata_ > 1:
        with warnings.catch_warnings(action="ignore", category=AssumptionWarning):  # as expected
            vanilla = clone(blank).set_params(n_strata=1).fit(data, state_from=model)
    return {"deconfounding": model, "vanilla": vanilla}


def _train_agents(
    blank: ActorCritic, models: dict[str, DeconfoundingModel]
) -> dict[str, ActorCritic]:
    """A copy of `blank` trained in each of the two models; one for both, if they are the same."""
    progress("Training the deconfounding agent")
    agent = vanilla = clone(blank).fit(models["deconfounding"])
    if models["vanilla"] is not models["deconfounding"]:
        progress("Training the vanilla agent")
        vanilla = clone(blank).fit(models["vanilla"])
    return {"deconfounding": agent, "vanilla": vanilla}


def _action_rewards(
    models: dict[str, DeconfoundingModel], *, sample: Trajectories, data: Trajectories
) -> tuple[pd.DataFrame, Any]:
    """The table `SequenceFindings.rewards` over the states of `sample`, and its reference action:
    the most usual one in `data` whose do-reward is known."""
    sample = sample.head(sample.horizon)  # results come padded
    model, actions = models["deconfounding"], _actions_to_show(data)
    known = [action for action in actions if not model.lacks(sample, action).any()]
    reference = (known or actions)[0]
    rows = {}
    for action in sorted(actions):
        observational = models["vanilla"].expected_reward(sample, action)
        row = {"observational": float(np.nanmean(observational))}
        if action in known:
            contrast = model.contrast(sample, action, baseline=reference)
            row["interventional"] = float(np.nanmean(model.expected_reward(sample, action)))
            row |= {"contrast": contrast.value, "stderr": contrast.stderr}
        rows[action] = row
    columns = ["observational", "interventional", "contrast", "stderr"]
    table = pd.DataFrame(list(rows.values()), index=list(rows), columns=columns, dtype=float)
    return table.rename_axis("action"), reference


def _actions_to_show(data: Trajectories) -> list[Any]:
    """A few logged actions, the most usual first: the commonest labels, or evenly spaced quantiles
    of the amounts from the median outwards."""
    logged = data.rows.actions
    if data.discrete:
        return pd.Series(logged).value_counts().index[:_SHOWN_ACTIONS].tolist()
    levels = (np.arange(_SHOWN_ACTIONS) + 0.5) / _SHOWN_ACTIONS
    outwards = levels[np.argsort(np.abs(levels - 0.51))]  # just off the middle, to break ties
    return pd.unique(np.quantile(logged, outwards, method="nearest")).tolist()
