"""What both scorers share: the model's strata as columns to adjust for, and the agent's aim."""

from __future__ import annotations

import numpy as np

from drl import ActorCritic, DeconfoundingModel, Trajectories
from drl.models import AgentLike


def require_default_model(model: object) -> None:
    """Refuse to score with a model whose states may have seen the rewards."""
    if not isinstance(model, DeconfoundingModel):
        raise TypeError(
            "Scoring needs a DeconfoundingModel, whose states have not seen the rewards. "
            "The agent itself may come from any model."
        )


def action_type(model: DeconfoundingModel) -> str:
    """The `action_type` that `cme`'s estimators take for this model's actions."""
    return "discrete" if model.action_labels_ else "continuous"


def imputed_strata(
    model: DeconfoundingModel, data: Trajectories, rng: np.random.Generator
) -> np.ndarray:
    """(rows, strata − 1): indicators of `model.draw_strata`, but for stratum 1."""
    return np.eye(model.n_strata_)[model.draw_strata(data, rng), 1:]


def prefers_greater(given: bool | None, agents: list[AgentLike]) -> bool:
    """`greater_is_better`: as `given`, or else as the first `ActorCritic` here was trained."""
    if given is not None:
        return given
    trained = [agent for agent in agents if isinstance(agent, ActorCritic)]
    return trained[0].greater_is_better if trained else True
