"""The observations that a model expects after a sequence's first few."""

from __future__ import annotations

import torch
from torch import Tensor

from drl.models.dynamics import Dynamics
from drl.networks import Draws
from drl.trajectories import Array

_PATHS = 64  # their mean's own noise adds a 64th to its squared error


def expected_path(
    network: Dynamics, seen: list[Tensor], actions: list[Tensor], horizon: int, draws: Draws
) -> Array:
    """(n, horizon, *shape), from a tensor a step. The logger draws the actions that lack."""
    path, actions = [network.track(seen[0], None)], list(actions)
    belief = network.glance(seen[0])
    for features, action in zip(seen[1:], actions, strict=False):
        path.append(network.track(features, (path[-1], action)))
        belief = network.update(belief, path[-2], action, path[-1])
    u = network.draw_confounder(len(belief), draws, belief)

    def carry_on(noise: Draws | None) -> Tensor:
        states = list(path)
        for step in range(len(seen) - 1, horizon - 1):
            if step == len(actions):
                actions.append(network.behave(states[-1], u, draws))
            states.append(network.imagine(states[-1], actions[step], noise, u))
        return network.decode(torch.stack(states, 1), u[:, None])

    mean_path = carry_on(None)
    if not network.branches:
        return network.observations.restore(mean_path)
    # The picture of the mean state is a sharp guess, and worse than the blur of all that may be.
    noise = Draws(0, draws.device)
    return network.observations.mean_image(carry_on(noise) for _ in range(_PATHS))
