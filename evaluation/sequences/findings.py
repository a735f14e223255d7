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
from evaluation.sequences.realism import RolloutCheck, check_rollouts
from evaluation.sequences.scoring import RolloutScorer

FEWEST_EPISODES = 200
HELD_OUT = 0.25
_SHOWN_STEPS = 10_000
_SHOWN_LABELS = 12
_SHOWN_AMOUNTS = 12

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
        strata: Each stratum's share, mean logged reward and typical action.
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

    @classmethod
    def of(
        cls, data: Trajectories, model: DeconfoundingModel, agent: ActorCritic, horizon: int
    ) -> SequenceFindings:
        """Fit copies of `model` and `agent` on most episodes, and judge them on the rest."""
        if (usable := int((data.lengths >= 3).sum())) < FEWEST_EPISODES:
            raise ValueError(
                f"Finding a confounder takes at least {FEWEST_EPISODES} episodes of 3 or more "
                f"steps, and usually thousands; this log has {usable}. For single decisions, use "
                "cme evaluate."
            )
        seed = model.random_state
        fitting, held = _split(data, np.random.default_rng(seed))
        progress("Fitting the deconfounding model")
        model = clone(model).fit(fitting)
        progress("Fitting the vanilla model")
        vanilla = model
        if model.n_strata_ > 1:
            vanilla = clone(model).set_params(n_strata=1).fit(fitting, state_from=model)
        models, agents = {"deconfounding": model, "vanilla": vanilla}, {}
        for name, world in models.items():
            progress(f"Training the {name} agent")
            agents[name] = clone(agent).fit(world)

        progress("Scoring the agents")
        options: dict[str, Any] = {"greater_is_better": agent.greater_is_better}
        scorer, naive = (
            RolloutScorer(model, held, adjust=adjust, random_state=seed, **options)
            for adjust in (True, False)
        )
        scores, unadjusted = (
            {name: judge.score(player, horizon, name) for name, player in agents.items()}
            for judge in (scorer, naive)
        )
        shown = held[: max(50, int(_SHOWN_STEPS / held.lengths.mean()))]
        plays = {name: models[name].rollout(shown, agents[name], horizon, seed) for name in agents}
        progress("Checking the model's rollouts")
        return cls(
            data,
            horizon,
            models,
            agents,
            _strata(model, data),
            *_rewards(models, shown, data),
            scores,
            scorer.difference(*scores.values()),
            scorer.evaluator.logged(),
            unadjusted,
            {name: float(play.expected_rewards.mean()) for name, play in plays.items()},
            {name: _typical(play.actions.ravel(), None) for name, play in plays.items()},
            check_rollouts(model, held, random_state=seed),
        )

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
        found = {
            "episodes": len(self.data),
            "rows": self.data.lengths.sum(),
            "horizon": self.horizon,
            "strata": self.strata,
            "diagnostics": asdict(diagnostics) | verdicts,
            "actions": self.rewards,
            "reference": self.reference,
            "agents": agents,
            "lead": self.lead.to_dict(),
            "logged": self.logged.to_dict(),
            "rollout_check": self.check.to_dict(),
        }
        return dict(plain(found))


def _split(data: Trajectories, rng: np.random.Generator) -> tuple[Trajectories, Trajectories]:
    """Hold out a share of the episodes, but none that would take a label from the models."""
    held = rng.permutation(len(data)) < HELD_OUT * len(data)
    if data.discrete:
        known = np.isin(data.actions, data.actions[~held][data.mask[~held]])
        held &= (known | ~data.mask).all(1)
    return data[np.flatnonzero(~held)], data[rng.permutation(np.flatnonzero(held))]


def _typical(actions: np.ndarray, weights: np.ndarray | None) -> str:
    """The commonest label, or the quartiles of the amounts."""
    if actions.dtype.kind == "f":
        low, high = np.quantile(actions, [0.25, 0.75], weights=weights, method="inverted_cdf")
        return f"{low:.3g} to {high:.3g}"
    labels, codes = np.unique(actions, return_inverse=True)
    counts = np.bincount(codes, weights)
    return f"{labels[counts.argmax()]} ({counts.max() / counts.sum():.0%})"


def _strata(model: DeconfoundingModel, data: Trajectories) -> pd.DataFrame:
    beliefs = model.confounder_posterior(data)[np.nonzero(data.mask)[0]].astype(float)
    # Regressing on the posterior undoes the blur that weighting by it would leave.
    means = np.linalg.lstsq(beliefs, data.rewards[data.mask])[0]
    if not model.diagnostics_.distinct:
        means[:] = np.nan
    table = {
        "share": model.prior_,
        "mean_outcome": means,
        "typical_action": [_typical(data.actions[data.mask], weights) for weights in beliefs.T],
    }
    return pd.DataFrame(table, index=pd.RangeIndex(1, model.n_strata_ + 1, name="stratum"))


def _rewards(
    models: dict[str, DeconfoundingModel], shown: Trajectories, data: Trajectories
) -> tuple[pd.DataFrame, Any]:
    """The table of actions, and the one that the others are compared with."""
    taken, model = data.actions[data.mask], models["deconfounding"]
    if data.discrete:
        usual_first = pd.Series(taken).value_counts().index[:_SHOWN_LABELS].tolist()
    else:
        levels = (np.arange(_SHOWN_AMOUNTS) + 0.5) / _SHOWN_AMOUNTS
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
