"""Long recursions, which are extrapolated once they have settled.

Each step of a recursion costs a pass over the rows, so a log of long episodes would cost the square
of their length. But a recursion forgets its start. From then on, each stretch of S steps changes it
by a fixed ratio ρ of what the stretch before did:

    xₜ = xₜ₋ₛ + ρ (xₜ₋ₛ − xₜ₋₂ₛ)

ρ is 1 where a return grows steadily, and less with endings or a discount. Errors in Q and in the
weights enter an estimate only as their product, so these small ones do not show.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

STRETCH = 24  # steps: enough for a change to stand out of float32's rounding, and a day of hours
TOLERANCE = 0.01  # of the state's size: the formula's error, added up over the stretches left


class Iterate(NamedTuple):
    """One step of a recursion: its (n,) `state`, and the named arrays that are `kept` of it."""

    state: np.ndarray
    kept: dict[str, np.ndarray | float]


def up_to(horizon: int, recursion: Iterable[Iterate]) -> dict[str, np.ndarray]:
    """Each kept array, with a last axis for the step: `horizon` of them, or fewer if the recursion
    ends before it settles."""
    kept = []
    states: list[np.ndarray] = []
    for count, (state, arrays) in enumerate(recursion, start=1):
        kept.append(arrays)
        if count == horizon:
            break
        if count % STRETCH:
            continue
        states = [*states[-2:], state.astype(float)]
        ratio = _steady_ratio(states, n_stretches=(horizon - count) / STRETCH)
        if ratio is not None:
            while len(kept) < horizon:
                last, earlier = kept[-STRETCH], kept[-2 * STRETCH]
                kept.append({k: last[k] + ratio * (last[k] - earlier[k]) for k in last})
            break
    return {name: np.stack([each[name] for each in kept], axis=-1) for name in kept[0]}


def _steady_ratio(states: list[np.ndarray], *, n_stretches: float) -> float | None:
    """ρ, from the states at the ends of the last three stretches; None if it does not fit them."""
    if len(states) < 3:
        return None
    before, change = np.diff(states, axis=0)
    ratio = float(np.clip(change @ before / (before @ before or 1.0), 0, 1))
    error = np.linalg.norm(change - ratio * before) * max(n_stretches, 1)
    return ratio if error <= TOLERANCE * np.linalg.norm(states[-1]) else None
