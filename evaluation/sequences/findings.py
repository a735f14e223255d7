"""From a log to both models, both agents and their scores: the work of `cme deconfound`."""

from __future__ import annotations

import logging
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.base import clone

from cme import Estimate
from cme.results.display import plain
from drl import ActorCritic, DeconfoundingModel, Trajectories
from evaluation.sequences.describe import strata_table, strata_traits, typical, where_agents_differ
from evaluation.sequences.realism import RolloutCheck, check_rollouts
from evaluation.sequences.returns import ModelReturn, ReturnScorer
from evaluation.sequences.scoring import RolloutScorer

FEWEST_EPISODES = 200  # so that the held-out ones can be fitted too
HELD_OUT = 1 / 3  # they must teach a model of their own, to judge the agents
_STEPWISE_HORIZON = 5  # a reward a step needs few steps, and rollouts are best when short
_LONG_EPISODE = 0.99  # the quantile of the lengths that a return covers by default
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
    """The dictionaries are keyed by "deconfounding" and "vanilla".

    Attributes:
        strata: Each stratum's share, mean logged reward, typical action, length and endings.
        traits: The features of the context that set the strata apart.
        returns: Those of both agents and of the "logger", over `return_horizon` steps, by a model
            of the held-out episodes.
        differences: Where the agents' actions differ.
        rewards: For each action, the observational and interventional mean rewards, and the
            latter's contrast with that of `reference`, with its standard error. All but the first
            are NaN unless the log shows the action in every stratum, and in most states.
        scores: Each agent's mean reward a step, on held-out episodes. `lead` is their difference.
        unadjusted: The same without the strata.
        imagined: The same by each agent's own model.
        choices: The agent's typical action.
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
    return_horizon: int
    returns: dict[str, ModelReturn]
    traits: pd.DataFrame
    differences: pd.DataFrame

    @classmethod
    def of(
        cls, data: Trajectories, model: DeconfoundingModel, agent: ActorCritic, horizon: int | None
    ) -> SequenceFindings:
        """Fit copies of `model` and `agent` on most episodes, and judge them on the rest."""
        if (usable := int((data.lengths >= 3).sum())) < FEWEST_EPISODES:
            raise ValueError(
                f"Finding a confounder takes at least {FEWEST_EPISODES} episodes of 3 or more "
                f"steps, and usually thousands; this log has {usable}. For single decisions, use "
                "cme evaluate."
            )
        seed, whole = model.random_state, horizon or int(np.quantile(data.lengths, _LONG_EPISODE))
        horizon = horizon or _STEPWISE_HORIZON
        fitting, held = _split(data, np.random.default_rng(seed))
        progress("Fitting the deconfounding model")
        model = clone(model).fit(fitting)
        progress("Fitting the vanilla model")
        vanilla = model
        if model.n_strata_ > 1:
            vanilla = clone(model).set_params(n_strata=1).fit(fitting, state_from=model)
        models = {"deconfounding": model, "vanilla": vanilla}
        progress("Training the deconfounding agent")
        agents = dict.fromkeys(models, clone(agent).fit(model))
        if vanilla is not model:
            progress("Training the vanilla agent")
            agents["vanilla"] = clone(agent).fit(vanilla)

        progress("Scoring the agents")
        options: dict[str, Any] = {"greater_is_better": agent.greater_is_better}
        judge = ReturnScorer(model, held, whole, refit=True, random_state=seed, **options)
        returns = {name: judge.score(p, name) for name, p in (agents | {"logger": None}).items()}
        scorer, naive = (
            RolloutScorer(model, held, adjust=adjust, random_state=seed, **options)
            for adjust in (True, False)
        )
        scores, unadjusted = (
            {name: each.score(player, horizon, name) for name, player in agents.items()}
            for each in (scorer, naive)
        )
        shown = held[: max(50, int(_SHOWN_STEPS / held.lengths.mean()))]
        plays = {name: models[name].rollout(shown, agents[name], horizon, seed) for name in agents}
        progress("Checking the model's rollouts")
        return cls(
            data,
            horizon,
            models,
            agents,
            strata_table(model, data),
            *_rewards(models, shown, data),
            scores,
            scorer.difference(*scores.values()),
            scorer.evaluator.logged(),
            unadjusted,
            {name: float(p.expected_rewards[p.running].mean()) for name, p in plays.items()},
            {name: typical(p.actions[p.running].ravel()) for name, p in plays.items()},
            check_rollouts(model, held, random_state=seed),
            whole,
            returns,
            strata_traits(model, data),
            where_agents_differ(agents, shown),
        )

    @property
    def gain(self) -> ModelReturn:
        """The deconfounding agent's return, less the logger's."""
        return self.returns["deconfounding"] - self.returns["logger"]

    @property
    def return_lead(self) -> ModelReturn:
        """The same, less the vanilla agent's."""
        return self.returns["deconfounding"] - self.returns["vanilla"]

    @property
    def model(self) -> DeconfoundingModel:
        return self.models["deconfounding"]

    def to_dict(self) -> dict[str, Any]:
        diagnostics = self.model.diagnostics_
        agents = [
            score.to_dict()
            | {"unadjusted": self.unadjusted[name].value, "imagined": self.imagined[name]}
            for name, score in self.scores.items()
        ]
        verdicts = {"identified": diagnostics.identified, "warnings": diagnostics.warnings}
        verdicts["unclear"] = diagnostics.unclear is not None
        found = {
            "episodes": len(self.data),
            "rows": self.data.lengths.sum(),
            "horizon": self.horizon,
            "strata": self.strata,
            "diagnostics": asdict(diagnostics) | verdicts,
            "actions": self.rewards,
            "reference": self.reference,
            "agents": agents,
            "lead": self.lead.to_dict() | {"verdict": self.return_lead.verdict},
            "logged": self.logged.to_dict(),
            "rollout_check": self.check.to_dict(),
            "return_horizon": self.return_horizon,
            "returns": [estimate.to_dict() for estimate in self.returns.values()],
            "gain": self.gain.to_dict(),
            "return_lead": self.return_lead.to_dict(),
            "traits": self.traits.rename(columns=str),
            "differences": self.differences,
        }
        return dict(plain(found))


def _split(data: Trajectories, rng: np.random.Generator) -> tuple[Trajectories, Trajectories]:
    """Hold out a share of the episodes, but none that would take a label from the models."""
    held = rng.permutation(len(data)) < HELD_OUT * len(data)
    if data.discrete:
        known = np.isin(data.rows.actions, data.rows.actions[~held[data.owner]])
        held[data.owner[~known]] = False
    return data[np.flatnonzero(~held)], data[rng.permutation(np.flatnonzero(held))]


def _rewards(
    models: dict[str, DeconfoundingModel], shown: Trajectories, data: Trajectories
) -> tuple[pd.DataFrame, Any]:
    """The table of actions, and the one that the others are compared with."""
    shown = shown.head(int(np.quantile(shown.lengths, _LONG_EPISODE)))  # results come padded
    taken, model = data.rows.actions, models["deconfounding"]
    if data.discrete:
        usual_first = pd.Series(taken).value_counts().index[:_SHOWN_ACTIONS].tolist()
    else:
        levels = (np.arange(_SHOWN_ACTIONS) + 0.5) / _SHOWN_ACTIONS
        outwards = levels[np.argsort(np.abs(levels - 0.51))]
        usual_first = pd.unique(np.quantile(taken, outwards, method="nearest")).tolist()
    known = [a for a in usual_first if not model.lacks(shown, a).any()]
    reference, rows = (known or usual_first)[0], {}
    for action in sorted(usual_first):
        rows[action] = [float(np.nanmean(models["vanilla"].expected_reward(shown, action)))]
        if action in known:
            contrast = model.contrast(shown, action, reference)
            done = float(np.nanmean(model.expected_reward(shown, action)))
            rows[action] += [done, contrast.value, contrast.stderr]
        else:
            rows[action] += [np.nan] * 3
    columns = ["observational", "interventional", "contrast", "stderr"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("action"), reference
