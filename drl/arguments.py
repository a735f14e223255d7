"""Checks of the settings that users pass."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from sklearn.utils import check_scalar


def require_counts(least: int = 1, **counts: Any) -> None:
    """Refuse a named argument that is not a whole number of at least `least`."""
    for name, count in counts.items():
        check_scalar(count, name, Integral, min_val=least)


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    """Refuse the argument `name` if its `value` is none of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def require_device(device: str | torch.device) -> None:
    """Refuse a device on which torch cannot put a tensor."""
    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError, ImportError) as error:
        raise ValueError(
            f"torch cannot use the device {device!r}: {str(error).splitlines()[0]}. Pass "
            "device='cpu', or install a build of torch for that device."
        ) from error
