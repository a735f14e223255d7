"""The kinds of action, behind the interface `ActionSpace`."""

from __future__ import annotations

import warnings

import numpy as np

from cme.actions.base import ActionSpace
from cme.actions.catalogue import Catalogue
from cme.actions.continuous import Continuous
from cme.actions.discrete import Discrete
from cme.actions.slate import Slate
from cme.data.columns import ColumnLike, labels, title, to_pandas
from cme.data.table import TableLike
from cme.errors import Advice, Argument, InputError, Message

__all__ = ["ActionSpace", "Catalogue", "Continuous", "Discrete", "Slate", "action_kind"]

MANY_VALUES = 20  # more different numbers than this are likelier to be amounts than labels


def action_kind(action: ColumnLike, action_type: str, item_features: TableLike) -> str:
    """`action_type`, with "auto" decided from the logged actions."""
    if action_type not in ("auto", "discrete", "continuous", "slate", "item"):
        raise InputError(
            Argument("action_type"),
            f" must be 'auto', 'discrete', 'continuous', 'slate' or 'item', not {action_type!r}.",
        )
    if action is None:
        raise InputError(Argument("action"), " is missing: give the action that each row took.")
    if item_features is not None and action_type == "continuous":
        problem = f" describes items or slates, but action_type is {action_type!r}."
        raise InputError(Argument("item_features"), problem)
    if item_features is not None and action_type == "discrete":
        return "item"
    if action_type != "auto":
        return action_type
    return _guessed_kind(action, has_items=item_features is not None)


def _guessed_kind(action: ColumnLike, has_items: bool) -> str:
    """From the shape and type of the first row's action, and then from how many values occur."""
    values = to_pandas(action)
    first = np.asarray(values.iloc[0] if hasattr(values, "iloc") else values[0])
    if has_items and first.ndim == 0:
        return "item"
    if has_items or first.ndim == 2:
        return "slate"
    if first.size > 1 and first.dtype.kind == "b":  # several switches, whose combinations are arms
        return "discrete"
    if first.size > 1:
        return "continuous" if first.dtype.kind == "f" else "slate"
    levels = labels(action, "action")[1]
    if len(levels) > MANY_VALUES and levels.dtype.kind == "f":
        return "continuous"
    if len(levels) > MANY_VALUES and levels.dtype.kind in "iu":
        message = Message(
            title(action, "action"),
            f" holds {len(levels):,} different whole numbers, which are taken as ids. "
            "If they are amounts, ",
            Advice.AS_DOSES,
            "; to confirm, ",
            Advice.AS_LABELS,
            ".",
        )
        warnings.warn(message, stacklevel=6)
    return "discrete"
