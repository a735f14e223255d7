"""The directions of the state that bear on what is earned, among many that do not.

A pilot fit's gradients show where it changes, and the next pilot measures distances along them.
Each half of the episodes has a fit of its own. Only what the two agree on is kept, so that noise
does not pass for a direction.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.pooled import Pooled
from cme.compute.ridge import Ridge
from cme.designs.sequential.state.features import BANDWIDTHS, StateFeatures
from cme.designs.sequential.steps import Steps
from cme.features.adaptive import AXIS_ROWS
from cme.features.screening import telling_columns

MAX_COLUMNS = 128  # the work grows as their square, so the rest are screened out
PILOT_RANK = 100  # coarse, since only directions are sought
PILOT_PENALTIES = np.array([[0.3, 0.3, 0.3], [1.0, 1e3, 3.0]])  # one linear part for all actions
FLOORS = (0.1, 0.03, 0.0)  # a round each: the share left to all directions, to find missed ones
FLATTENING = 0.7  # a power below 1 keeps a strong direction from crowding out the others
DOSE_SHARE = 0.3  # the dose is what the question is about, so it keeps this much of the distance
LOOKAHEAD_DISCOUNT, LOOKAHEAD = 0.8, 10  # the far future is noise
NEGLIGIBLE = 1e-4  # a direction with less of the distance is dropped


@dataclass(frozen=True)
class Metric:
    """Distances between rows of [context, dose] are those of `z[:, columns] @ directions`."""

    columns: np.ndarray
    directions: np.ndarray

    @classmethod
    def fit(cls, steps: Steps, actions: np.ndarray, rng: np.random.Generator) -> Metric:
        """Learns the directions from pilot fits.

        `actions` holds the rows' actions as numeric columns.
        """
        z = np.hstack([steps.x, steps.vectors])
        outcomes = _outcomes(steps)
        actions = standardised(actions)
        columns = telling_columns(steps.x, np.hstack([outcomes, actions]), MAX_COLUMNS)
        columns = np.append(columns, np.arange(steps.x.shape[1], z.shape[1]))
        doses = columns >= steps.x.shape[1]
        metric = np.eye(len(columns)) / len(columns)
        for product in _first_products(
            z=z[:, columns], doses=doses, outcomes=outcomes, actions=actions, half=steps.half
        ):
            metric = metric + _agreed(product, 0.0, otherwise=0 * metric)
        for floor in FLOORS:
            directions = _directions(metric, doses, z[steps.drawn.argmin(), columns])
            pilot = StateFeatures.fit(
                z[np.argsort(steps.drawn)],
                columns,
                directions,
                bandwidth=max(BANDWIDTHS),
                rank=PILOT_RANK,
                rng=rng,
                pivot=False,
            )
            product = _slope_product(steps.with_features(pilot), pilot, z, outcomes)
            metric = _agreed(product, floor, otherwise=metric)
        return cls(columns, _directions(metric, doses, z[steps.drawn.argmin(), columns]))

    def coordinates(self, steps: Steps) -> np.ndarray:
        """The rows' states along the directions, strongest first."""
        return np.hstack([steps.x, 0 * steps.vectors])[:, self.columns] @ self.directions[:, ::-1]


def standardised(values: np.ndarray) -> np.ndarray:
    """Each column with mean 0 and variance 1. One that never varies becomes 0."""
    std = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), np.inf)
    return (values - values.mean(axis=0)) / std


def _outcomes(steps: Steps) -> np.ndarray:
    """The reward, the ending, and the rewards of the next few steps."""
    soon = steps.reward
    for _ in range(LOOKAHEAD):
        soon = steps.reward + LOOKAHEAD_DISCOUNT * np.where(steps.cut, soon, steps.ahead(soon))
    return standardised(np.column_stack([steps.reward, steps.terminal, soon]))


def _first_products(
    z: np.ndarray, doses: np.ndarray, outcomes: np.ndarray, actions: np.ndarray, half: np.ndarray
) -> list[np.ndarray]:
    """Two (c, c) products of the halves' fits, from which the search for directions starts.

    Among many columns a kernel is nearly linear, and blind to a bowl. So one product is of the
    actions' slopes on the state, and the other of the outcomes' curvatures, Zᵀ diag(residual) Z.
    """
    slopes, curvatures = [], []
    for rows in half == 0, half == 1:
        points = z[rows].astype(float)
        penalty = 0.01 * len(points) + 1
        line = Ridge.factor(points.T @ points, penalty)
        state = points * ~doses
        slopes.append(Ridge.factor(state.T @ state, penalty).solve(state.T @ actions[rows]))
        residuals = outcomes[rows] - points @ line.solve(points.T @ outcomes[rows])
        curvatures.append(np.hstack([(points.T * column) @ points for column in residuals.T]))
    return [slopes[0] @ slopes[1].T, curvatures[0] @ curvatures[1].T]


def _slope_product(
    steps: Steps, pilot: StateFeatures, z: np.ndarray, outcomes: np.ndarray
) -> np.ndarray:
    """Σ g₀ g₁ᵀ over rows and outcomes, for the gradients g of the two halves' fits."""
    grams = [steps.gram(steps.half == half) for half in (0, 1)]
    # The next state's fitted value is a far less noisy outcome than what really followed.
    soon = outcomes[:, -1]
    fit = Ridge.factor(np.sum(grams, axis=(0, 1)), 1.0).solve(steps.cross(soon).sum(axis=0))
    next_value = np.where(steps.linked, steps.ahead(steps.phi @ fit.astype(z.dtype)), soon)
    targets = np.column_stack([outcomes, standardised(next_value)])
    fits = [
        Pooled.factor(gram, PILOT_PENALTIES[:, pilot.blocks]).solve(
            steps.cross(targets * (steps.half == half)[:, None])
        )
        for half, gram in enumerate(grams)
    ]
    product = np.zeros((len(pilot.columns),) * 2)
    for cell, rows in enumerate(steps.cells):
        some = z[rows][:: len(z) // AXIS_ROWS + 1]
        first, second = (pilot.slopes(some, fit[cell]).reshape(-1, len(product)) for fit in fits)
        product += first.T @ second
    return product


def _agreed(product: np.ndarray, floor: float, otherwise: np.ndarray) -> np.ndarray:
    """The part of a product of two halves that stands above its noise, as a metric.

    Noise is as often negative as positive, so the least eigenvalue gives its size.
    """
    values, vectors = np.linalg.eigh(product + product.T)
    noise = max(-values[0], 0)
    shares = np.maximum(values - 2 * noise, 0) ** FLATTENING
    if not shares.any():
        return otherwise
    shares = shares / shares.sum() + max(floor, noise / values[-1]) / len(values)
    return (vectors * shares) @ vectors.T


def _directions(metric: np.ndarray, doses: np.ndarray, row: np.ndarray) -> np.ndarray:
    """A root of the metric. Each direction points toward one given `row`, to fix its sign.

    It is rounded, since its last digits follow the order of the actions' labels, and would break
    ties between landmarks.
    """
    lacking = max(DOSE_SHARE * np.trace(metric) - np.diagonal(metric)[doses].sum(), 0)
    values, vectors = np.linalg.eigh(metric + np.diag(doses * lacking / max(doses.sum(), 1)))
    kept = values > NEGLIGIBLE * values.sum()
    lengths = np.copysign(np.sqrt(values[kept]), row @ vectors[:, kept])
    return np.round(vectors[:, kept] * lengths, 3)
