"""The Open Bandit Pipeline's feedback dictionaries and action distributions, in our forms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd


def from_obp(feedback: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `PolicyEvaluator.fit`. A position becomes a category of the context."""
    for key in ("action", "reward"):
        if feedback.get(key) is None:
            raise ValueError(f"The feedback has no {key!r}. Pass obp's bandit feedback dictionary.")
    context, n = feedback.get("context"), len(feedback["action"])
    X = pd.DataFrame(np.zeros((n, 1)) if context is None else context).add_prefix("x")
    if feedback.get("position") is not None:
        X["position"] = pd.Categorical(feedback["position"])
    propensity = feedback.get("pscore")
    return {"X": X, "y": feedback["reward"], "action": feedback["action"], "propensity": propensity}


def policy_from_obp(action_dist: Any, feedback: Mapping[str, Any]) -> pd.DataFrame:
    """Each round's probabilities at its logged position, from (n_rounds, n_actions, len_list).

    The columns are named by action, so they match even if the log never shows some action.
    """
    chances, n, position = (
        np.asarray(action_dist),
        len(feedback["action"]),
        feedback.get("position"),
    )
    slots = 1 if position is None else int(np.max(position)) + 1
    if chances.ndim != 3 or len(chances) != n or chances.shape[2] < slots:
        raise ValueError(
            f"action_dist must have shape ({n}, n_actions, {slots}), not {chances.shape}."
        )
    if position is None and chances.shape[2] > 1:
        raise ValueError(
            "action_dist has several positions, but the feedback names none. Add them."
        )
    return pd.DataFrame(chances[np.arange(n), :, 0 if position is None else position])
