"""The search for penalties, and the quick stand-ins that the screens use, against dense forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeRegressor

from cme.compute.backend import side_by_side
from cme.compute.crossfit import CrossFit
from cme.features.screening import coarsened

BLOCKS = np.repeat([0, 1, 2], [1, 3, 40])  # a constant, some signal, and much noise


def problem(seed, n_cells):
    rng = np.random.default_rng(seed)
    phi = np.column_stack([np.ones(300), rng.normal(size=(300, 43)) / 3])
    y = phi[:, 1:4].sum(axis=1) * 3 + rng.normal(size=300)
    folds, cells = np.arange(300) % 5, rng.integers(n_cells, size=300)
    member = (folds[:, None, None] == np.arange(5)[:, None]) & (cells[:, None] == range(n_cells))[
        :, None
    ]
    gram = np.einsum("ifc,ij,ik->fcjk", member, phi, phi)
    cross = np.einsum("ifc,ij,i->fcj", member, phi, y)[..., None]
    fit = CrossFit(gram, BLOCKS)

    def held_out_error(penalties):
        beta = fit.coefficients(cross, penalties)[folds, cells, :, 0]
        return np.sum((y - np.vecdot(phi, beta)) ** 2)

    return fit, cross, y, held_out_error


@pytest.mark.parametrize("n_cells", [1, 3])
def test_no_penalties_on_a_grid_are_much_better_than_the_tuned_ones(n_cells):
    fit, cross, y, error = problem(0, n_cells)
    tuned = fit.tune(cross, square=y @ y)
    grid = np.geomspace(0.04, 625, 7)
    errors = [error(np.array([[1e-3, a, b], [1, 3 * b, 3 * b]])) for a in grid for b in grid]
    assert tuned[0, 2] > 20 * tuned[0, 1]
    assert error(tuned) < 1.01 * min(errors) < np.median(errors)


def test_the_slopes_are_those_of_the_held_out_error():
    fit, cross, _, error = problem(1, n_cells=1)
    penalties = np.array([[1e-3, 2.0, 5.0], [1.0, 1.0, 1.0]])
    slopes = sum(fold.gain(penalties, BLOCKS)[1] for fold in fit._folds(cross, 5))
    for block in 1, 2:
        nudge = np.exp(1e-4 * (np.arange(3) == block))
        difference = (error(penalties / nudge) - error(penalties * nudge)) / 2e-4
        assert slopes[0, block] == pytest.approx(difference, rel=1e-4)


@given(seed=st.integers(0, 1000), n=st.integers(2, 1500))
def test_a_tree_on_coarsened_columns_parts_the_rows_as_they_were_logged(seed, n):
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.lognormal(size=n), rng.random(n) < 0.002]).astype(np.float32)
    coarse = coarsened(x)
    assert np.array_equal(coarse[:, 1], x[:, 1])  # a rare flag is kept
    tree = DecisionTreeRegressor(max_depth=1).fit(coarse, x[:, 0] > 1)
    assert np.array_equal(tree.apply(x), tree.apply(coarse))
    assert np.mean(tree.predict(x).round() != (x[:, 0] > 1)) <= 0.005


@given(widths=st.lists(st.integers(0, 4), min_size=1, max_size=5))
def test_parts_side_by_side_are_their_concatenation(widths):
    parts = [np.random.default_rng(width).normal(size=(7, width)) for width in widths]
    assert np.array_equal(side_by_side(parts), np.hstack(parts))
    assert np.array_equal(side_by_side(iter(parts), sum(widths)), np.hstack(parts))
