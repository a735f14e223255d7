"""The Open Bandit Pipeline's feedback dictionaries and action distributions, in our forms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cme.policies import Sampler


def from_obp(feedback: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `PolicyEvaluator.fit`. A position becomes a category of the context.

    Slate feedback, which has a `slate_id`, becomes one row a slate, with the sum of its rewards.
    """
    for key in ("action", "reward"):
        if feedback.get(key) is None:
            raise ValueError(f"The feedback has no {key!r}. Pass obp's bandit feedback dictionary.")
    if feedback.get("slate_id") is not None:
        return _from_slates(feedback)
    X = _context(feedback)
    if feedback.get("position") is not None:
        X = (pd.DataFrame() if X is None else X).assign(
            position=pd.Categorical(feedback["position"])
        )
    propensity = feedback.get("pscore")
    return {"X": X, "y": feedback["reward"], "action": feedback["action"], "propensity": propensity}


def _context(feedback: Mapping[str, Any]) -> pd.DataFrame | None:
    context = feedback.get("context")
    return None if context is None else pd.DataFrame(context).add_prefix("x")


def _slots(feedback: Mapping[str, Any]) -> np.ndarray:
    """(n_slates, len_list): where each slot of each slate stands in the feedback's arrays."""
    slate, position = np.asarray(feedback["slate_id"]), feedback.get("position")
    lengths = np.unique(slate, return_counts=True)[1]
    if np.ptp(lengths):
        raise ValueError(
            f"The slates have from {lengths.min()} to {lengths.max()} slots. Give them one length."
        )
    within = np.arange(len(slate)) if position is None else position
    return np.lexsort((within, slate)).reshape(len(lengths), -1)


def _from_slates(feedback: Mapping[str, Any]) -> dict[str, Any]:
    """`from_obp` for feedback that has an entry for each slot of each slate."""
    slots = _slots(feedback)
    action = np.asarray(feedback["action"])
    X = _context(feedback)
    items = feedback.get("action_context")
    pscore = feedback.get("pscore")
    if X is not None and len(X) == slots.size:  # repeated for each slot
        X = X.iloc[slots[:, 0]].reset_index(drop=True)
    if items is None:
        items = np.eye(feedback.get("n_unique_action") or action.max() + 1)
    return {
        "X": X,
        "y": np.asarray(feedback["reward"])[slots].sum(axis=1),
        "action": action[slots],
        "propensity": None if pscore is None else np.asarray(pscore)[slots[:, 0]],
        "item_features": items,
    }


def _slate_policy(logits: np.ndarray, feedback: Mapping[str, Any], factorizable: bool) -> Sampler:
    """A policy that fills each slate from the softmax of its round's (n, items) `logits`."""
    n, length = _slots(feedback).shape
    if logits.ndim != 2 or len(logits) != n or logits.shape[1] < (1 if factorizable else length):
        raise ValueError(
            f"For slates, give the policy's logits, of shape ({n}, n_unique_action), not "
            f"{logits.shape}. Its pscore arrays describe only the slates that were logged."
        )

    def slates(X: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
        """The largest logit, after Gumbel noise, is a draw from their softmax."""
        own = logits[X.index]
        if factorizable:
            return (own[:, None] + rng.gumbel(size=(len(own), length, own.shape[1]))).argmax(axis=2)
        return np.argsort(-own - rng.gumbel(size=own.shape), axis=1)[:, :length].copy()

    return Sampler(slates)


def policy_from_obp(
    action_dist: Any, feedback: Mapping[str, Any], *, is_factorizable: bool = False
) -> pd.DataFrame | Sampler:
    """Each round's probabilities at its logged position, from (n_rounds, n_actions, len_list).

    The columns are named by action, so they match even if the log never shows some action.

    For slate feedback, pass the policy's logits, (n_rounds, n_unique_action). As in obp, slots are
    filled from their softmax without replacement or, if `is_factorizable`, with it.
    """
    if feedback.get("slate_id") is not None:
        return _slate_policy(np.asarray(action_dist), feedback, is_factorizable)
    chances = np.asarray(action_dist)
    n = len(feedback["action"])
    position = feedback.get("position")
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
