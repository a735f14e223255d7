"""The observations that a model expects after a sequence's first few."""

from __future__ import annotations

import torch
from torch import Tensor

from drl.draws import Draws
from drl.models.dynamics import Dynamics
from drl.trajectories import Array

_PATHS = 64  # their mean's own noise adds a 64th to its squared error


def expected_observations(
    network: Dynamics, *, observed: list[Tensor], actions: list[Tensor], horizon: int, draws: Draws
) -> Array:
    """(n, horizon, *shape): the observed steps as the model sees them, then its forecasts.

    Args:
        network: The fitted model.
        observed: The (n, features) observations of each of the first steps.
        actions: The (n, action size) actions of each step from the first. Where they run out, the
            logging policy draws the rest, along the mean path.
        horizon: The steps of the result, the observed ones included.
        draws: For the confounder, and for those actions.
    """
    actions = list(actions)
    filtered = [network.filter_step(observed[0], previous=None)]
    belief = network.first_posterior(observed[0])
    for features, action in zip(observed[1:], actions, strict=False):
        state = filtered[-1]
        filtered.append(network.filter_step(features, previous=(state, action)))
        belief = network.update_belief(belief, state, action, next_state=filtered[-1])
    confounder = network.draw_confounder(len(belief), draws, belief)

    def decoded_path(noise: Draws | None) -> Tensor:
        """(n, horizon, features): one path of drawn states, or without `noise` of their means."""
        states, strata = list(filtered), confounder
        for step in range(len(observed) - 1, horizon - 1):
            if step == len(actions):
                actions.append(network.draw_logged_action(states[-1], strata, draws))
            states.append(network.next_state(states[-1], actions[step], noise, strata))
            strata = network.next_confounder(strata, actions[step], draws)
        return network.decode(torch.stack(states, 1), confounder[:, None])

    mean_path = decoded_path(noise=None)
    if not network.averages_paths:
        return network.observations.restore(mean_path)
    # The image of the mean state is one sharp guess, and errs more than the blur of all paths.
    noise = Draws(0, draws.device)
    return network.observations.mean_image(decoded_path(noise) for _ in range(_PATHS))
