"""The shapes of a random world's terms. Each function draws one, or gives None if it cannot."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy.spatial.distance import cdist

from evaluation.simulated.random_tables import RandomTable, Rows

Term = Callable[[Rows], np.ndarray]
Shape = Callable[[RandomTable, Generator], Term | None]


def _amounts(table: RandomTable, rng: Generator, count: int) -> np.ndarray:
    return rng.choice(table.amounts, min(count, len(table.amounts)), replace=False)


def _index(table: RandomTable, rng: Generator) -> Term:
    """A weighted sum of 2 to 6 columns, with a spread of about 1."""
    columns = rng.choice(table.n_numbers, rng.integers(2, 7), replace=False)
    slopes = rng.uniform(0.5, 1.5, len(columns)) * rng.choice([-1, 1], len(columns))
    return lambda rows: rows.numbers[:, columns] @ slopes / np.linalg.norm(slopes)


def line(table: RandomTable, rng: Generator) -> Term:
    j = rng.integers(table.n_numbers)
    return lambda rows: rows.numbers[:, j]


def wave(table: RandomTable, rng: Generator) -> Term:
    (j,), frequency, phase = _amounts(table, rng, 1), rng.uniform(1, 3), rng.uniform(0, 2 * np.pi)
    return lambda rows: np.sin(frequency * rows.numbers[:, j] + phase)


def threshold(table: RandomTable, rng: Generator) -> Term:
    (j,), cut = _amounts(table, rng, 1), rng.uniform(-1, 1)
    return lambda rows: 1.0 * (rows.numbers[:, j] > cut)


def hinge(table: RandomTable, rng: Generator) -> Term:
    (j,), cut, side = _amounts(table, rng, 1), rng.uniform(-1, 1), rng.choice([-1, 1])
    return lambda rows: np.maximum(side * (rows.numbers[:, j] - cut), 0)


def product(table: RandomTable, rng: Generator) -> Term:
    columns = rng.choice(table.n_numbers, 2, replace=False)
    return lambda rows: rows.numbers[:, columns].prod(axis=1)


def box(table: RandomTable, rng: Generator) -> Term:
    columns = rng.choice(table.n_numbers, rng.integers(2, 4), replace=False)
    cuts, sides = rng.uniform(-0.7, 0.4, len(columns)), rng.choice([-1, 1], len(columns))
    return lambda rows: 1.0 * np.all(sides * rows.numbers[:, columns] > cuts, axis=1)


def curve_along_a_sum(table: RandomTable, rng: Generator) -> Term:
    index, phase, choice = _index(table, rng), rng.uniform(-1, 1), rng.integers(4)
    curves: list[Callable[[np.ndarray], np.ndarray]] = [np.sin, np.cos, np.tanh, np.abs]
    return lambda rows: curves[choice](1.7 * index(rows) + phase)


def level_effects(table: RandomTable, rng: Generator) -> Term | None:
    if not table.level_shares:
        return None
    j = rng.integers(len(table.level_shares))
    effects = rng.standard_normal(len(table.level_shares[j]))
    return lambda rows: effects[rows.levels[:, j]]


def slopes_by_level(table: RandomTable, rng: Generator) -> Term | None:
    effects, slope = level_effects(table, rng), line(table, rng)
    return None if effects is None else lambda rows: effects(rows) * slope(rows)


def ratio(table: RandomTable, rng: Generator) -> Term:
    i, j = _amounts(table, rng, 2)
    return lambda rows: rows.numbers[:, i] / (0.5 + np.abs(rows.numbers[:, j]))


def largest(table: RandomTable, rng: Generator) -> Term:
    columns = _amounts(table, rng, int(rng.integers(2, 5)))
    return lambda rows: rows.numbers[:, columns].max(axis=1)


def ring(table: RandomTable, rng: Generator) -> Term:
    columns = _amounts(table, rng, int(rng.integers(2, 4)))
    centre = rng.uniform(-0.5, 0.5, len(columns))
    return lambda rows: np.cos(1.5 * np.linalg.norm(rows.numbers[:, columns] - centre, axis=1))


def staircase(table: RandomTable, rng: Generator) -> Term:
    (j,), cuts, heights = _amounts(table, rng, 1), rng.normal(0, 0.8, 4), rng.standard_normal(5)
    return lambda rows: heights[np.searchsorted(np.sort(cuts), rows.numbers[:, j])]


def switched_wave(table: RandomTable, rng: Generator) -> Term:
    switch, curve = threshold(table, rng), wave(table, rng)
    return lambda rows: switch(rows) * curve(rows)


def cut_on_a_sum(table: RandomTable, rng: Generator) -> Term:
    index, cut = _index(table, rng), rng.uniform(-0.8, 0.8)
    return lambda rows: 1.0 * (index(rows) > cut)


def triple_product(table: RandomTable, rng: Generator) -> Term:
    columns, shifts = _amounts(table, rng, 3), rng.uniform(-0.7, 0.7, 3)
    return lambda rows: np.tanh(rows.numbers[:, columns] + shifts).prod(axis=1)


def share_of_two(table: RandomTable, rng: Generator) -> Term:
    i, j = _amounts(table, rng, 2)
    return lambda rows: 1 / (1 + (0.3 + rows.numbers[:, i] ** 2) / np.exp(rows.numbers[:, j]))


def nearest_centre(table: RandomTable, rng: Generator) -> Term:
    columns, centres = _amounts(table, rng, 2), rng.normal(0, 0.9, (3, 1, 2))
    return lambda rows: np.linalg.norm(rows.numbers[:, columns] - centres, axis=2).min(axis=0)


def product_of_sums(table: RandomTable, rng: Generator) -> Term:
    first, second = _index(table, rng), _index(table, rng)
    return lambda rows: np.tanh(first(rows)) * second(rows)


def band_on_a_sum(table: RandomTable, rng: Generator) -> Term:
    index, middle = _index(table, rng), rng.uniform(-0.7, 0.7)
    return lambda rows: 1.0 * (np.abs(index(rows) - middle) < 0.6)


def either_box(table: RandomTable, rng: Generator) -> Term:
    first, second = box(table, rng), box(table, rng)
    return lambda rows: np.maximum(first(rows), second(rows))


def points_score(table: RandomTable, rng: Generator) -> Term:
    """Two or more of four criteria are met."""
    criteria = [threshold(table, rng) for _ in range(4)]
    return lambda rows: 1.0 * (np.sum([each(rows) for each in criteria], axis=0) >= 2)


def step_by_level(table: RandomTable, rng: Generator) -> Term | None:
    effects, step = level_effects(table, rng), threshold(table, rng)
    return None if effects is None else lambda rows: effects(rows) * step(rows)


def _many(table: RandomTable, rng: Generator) -> np.ndarray:
    count = min(int(rng.integers(6, 13)), table.n_numbers)
    return rng.choice(table.n_numbers, count, replace=False)


def segments(table: RandomTable, rng: Generator) -> Term:
    """Each row has the level of the nearest of 12 centres."""
    columns = _many(table, rng)
    centres, levels = rng.normal(0, 0.7, (12, len(columns))), rng.standard_normal(12)
    return lambda rows: levels[cdist(rows.numbers[:, columns], centres).argmin(axis=1)]


def network(table: RandomTable, rng: Generator) -> Term:
    columns = _many(table, rng)
    slopes = rng.normal(0, 2.5 / len(columns) ** 0.5, (len(columns), 32))
    shifts, heights = rng.standard_normal((2, 32))
    return lambda rows: np.tanh(rows.numbers[:, columns] @ slopes + shifts) @ heights


def deep_tree(table: RandomTable, rng: Generator) -> Term:
    """Six levels of rules. Node k has the children 2k and 2k + 1, and each node adds its height."""
    columns = rng.choice(_many(table, rng), 64)
    cuts, heights = rng.normal(0, 0.4, 64), rng.standard_normal(128)

    def term(rows: Rows) -> np.ndarray:
        n = len(rows.numbers)
        nodes, total = np.ones(n, int), np.zeros(n)
        for _ in range(6):
            nodes = 2 * nodes + (rows.numbers[np.arange(n), columns[nodes]] > cuts[nodes])
            total += heights[nodes]
        return total

    return term


INTRICATE: list[Shape] = [segments, network, deep_tree]
"""Each reads 6 to 12 columns at once, so that no few terms can fit it."""
COMMON: list[Shape] = [line, wave, threshold, hinge, product, box, curve_along_a_sum, level_effects]
RARER: list[Shape] = [
    slopes_by_level, ratio, largest, ring, staircase, switched_wave, cut_on_a_sum, triple_product,
]  # fmt: skip
HELD_BACK: list[Shape] = [
    share_of_two, nearest_centre, product_of_sums, band_on_a_sum, either_box, points_score,
    step_by_level,
]  # fmt: skip
"""No change to the estimator is tuned on these. They are for a final run alone."""
