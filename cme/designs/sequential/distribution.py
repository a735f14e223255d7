"""The distribution of a policy's return.

The forward recursion again, with each row's mass split by the reward earned so far.
"""

from __future__ import annotations

import numpy as np
from scipy.optimize import isotonic_regression

from cme.compute.blocks import groups_of
from cme.designs.sequential.scoring import Plan, balancing_systems
from cme.inference.bootstrap import DRAWS
from cme.results.diagnostics import Diagnostics
from cme.results.distribution import OutcomeDistribution

LEVELS = 64  # of rewards and of running totals; sharing mass between two widens it by about 1%
POINTS = 4_000  # quantiles that stand for the whole distribution


def return_distribution(plan: Plan, stderr: float, diagnostics: Diagnostics) -> OutcomeDistribution:
    """The distribution of the return under the plan's policy.

    Its band is a Brownian bridge, as for a sample of the policy's own episodes whose mean would
    have this `stderr`.
    """
    model = plan.model
    rng = np.random.default_rng(plan.model.seed)
    returns, mass = (
        _atoms(plan, rng)
        if plan.observed_returns is None
        else (plan.observed_returns, model.log.weights)
    )
    points = _quantiles(returns, mass, (np.arange(POINTS) + 0.5) / POINTS)
    points = np.clip(points, model.bounds.low[-1], model.bounds.high[-1]) + model.offset
    grid = np.unique(np.append(points[POINTS // LEVELS :: POINTS // LEVELS], points[-1]))
    cdf = np.searchsorted(points, grid, side="right") / POINTS
    size = np.clip(points.var() / (stderr**2 or 1.0), 1, len(model.log.drawn))
    walk = np.cumsum(
        rng.standard_normal((DRAWS, len(cdf))) * np.diff(cdf, prepend=0) ** 0.5, axis=1
    )
    bridge = (walk - walk[:, -1:] * cdf)[:, :-1] / size**0.5
    return OutcomeDistribution(
        points, grid, cdf[:-1], bridge, seed=model.seed, diagnostics=diagnostics
    )


def _atoms(plan: Plan, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The returns that the policy can earn, and their masses, which may be negative.

    `mass` is (rows, levels): each state's weight, split by the reward earned before it.
    """
    model, horizon = plan.model, len(plan.flow.going)
    steps = model.steps
    systems = balancing_systems(model, plan.share)
    policy = steps.under(plan.start.target, model.features)
    rewards, groups = _reward_levels(steps.reward)
    levels = np.zeros(1)
    mass = (steps.step == 0)[:, None] * 1.0
    returns, masses = [], []
    for step in range(horizon):
        embedding = policy.embed_drawn(mass * steps.weight[:, None], rng)
        weights, onward = systems.weights(systems.balance(embedding))
        weights *= steps.weight[:, None]
        totals = levels + model.discount**step * rewards[:, None]
        ending = steps.terminal | (step == horizon - 1)
        returns.append(totals.ravel())
        masses.append(np.ravel([ending[rows] @ weights[rows] for rows in groups]))

        continuing = np.ravel([~ending[rows] @ weights[rows] for rows in groups])
        if continuing.sum() <= 0:
            break
        levels = _levels(totals.ravel(), continuing)
        mass = np.zeros((len(steps), len(levels)))
        for rows, group_totals in zip(groups, totals, strict=True):
            after = steps.following[rows[steps.linked[rows]]]
            mass[after] = onward[after] @ _shared_out(group_totals, levels)
    return np.concatenate(returns), np.concatenate(masses)


def _reward_levels(reward: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The rows in groups of like reward, and each group's mean reward.

    The cuts are quantiles, and also evenly spaced so that the tails stay apart.
    """
    edges = np.unique(reward)
    if len(edges) > LEVELS:
        even = np.linspace(0, 1, LEVELS // 2)
        edges = np.union1d(np.quantile(reward, even), edges[0] + even * np.ptp(edges))
    groups = [rows for _, rows in groups_of(np.searchsorted(edges, reward))]
    return np.array([reward[rows].mean() for rows in groups]), groups


def _quantiles(values: np.ndarray, mass: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Quantiles of values with signed masses, from their CDF made monotone."""
    values, position = np.unique(values, return_inverse=True)
    cdf = isotonic_regression(np.cumsum(np.bincount(position, mass)) / (mass.sum() or 1.0)).x
    return values[np.minimum(np.searchsorted(cdf, shares), len(values) - 1)]


def _levels(totals: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """A grid for the running totals: the totals themselves while they are few, else an even one."""
    tail = 1 / POINTS  # of the mass at each end, which the levels need not span
    low, high = _quantiles(totals, mass, np.array([tail, 1 - tail]))
    distinct = np.unique(totals[(mass != 0) & (totals >= low) & (totals <= high)])
    return distinct if 0 < len(distinct) <= LEVELS else np.unique(np.linspace(low, high, LEVELS))


def _shared_out(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """(values, levels): each value's mass, shared by the two levels around it to keep its mean."""
    position = np.interp(values, levels, np.arange(len(levels)))
    return np.maximum(1 - np.abs(position[:, None] - np.arange(len(levels))), 0)
