"""The three kinds of action, behind the interface `ActionSpace`."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from cme.actions.base import ActionSpace
from cme.actions.continuous import Continuous
from cme.actions.discrete import Discrete
from cme.actions.slate import Slate
from cme.inputs.columns import labels, title, to_pandas

__all__ = ["ActionSpace", "Continuous", "Discrete", "Slate", "action_kind"]

MANY = 20


def action_kind(action: Any, action_type: str, item_features: Any) -> str:
    """`action_type`, with "auto" decided from the logged actions."""
    if action_type not in ("auto", "discrete", "continuous", "slate"):
        raise ValueError(
            f"action_type must be 'auto', 'discrete', 'continuous' or 'slate', not {action_type!r}."
        )
    if action is None:
        raise ValueError("action is missing: give the action that each row took.")
    if item_features is not None and action_type in ("discrete", "continuous"):
        raise ValueError(f"item_features describes slates, but action_type is {action_type!r}.")
    if action_type != "auto":
        return action_type
    values = to_pandas(action)
    first = np.asarray(values.iloc[0] if hasattr(values, "iloc") else values[0])
    if item_features is not None or first.ndim == 2:
        return "slate"
    if first.size > 1:
        return "continuous" if first.dtype.kind == "f" else "slate"
    levels = labels(action, "action")[1]
    if len(levels) > MANY and levels.dtype.kind == "f":
        return "continuous"
    if len(levels) > MANY and levels.dtype.kind in "iu":
        warnings.warn(
            f"{title(action, 'action')} holds {len(levels):,} different whole numbers, which are "
            "taken as ids. Set action_type to 'continuous' if they are amounts, or to 'discrete' "
            "to confirm.",
            stacklevel=3,
        )
    return "discrete"
