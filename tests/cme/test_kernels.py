import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import Matern as SklearnMatern

from cme.compute.blocks import CORE_NUMBERS
from cme.kernels import Constant, Delta, Gaussian, Linear, Matern, median_distance

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(7, 3)), rng.normal(size=(5, 3))


def naive(function):
    return np.array([[function(x, y) for y in Y] for x in X])


def test_composed_kernel_matches_a_loop():
    kernel = 2 * Gaussian(1.5, columns=[0, 2]) * Linear(columns=[1]) + Constant(0.5)
    expected = naive(
        lambda x, y: 2 * np.exp(-np.sum((x - y)[[0, 2]] ** 2) / 4.5) * x[1] * y[1] + 0.5
    )
    np.testing.assert_allclose(kernel(X, Y), expected)


@pytest.mark.parametrize("n_rows", [0, 1, 3 * CORE_NUMBERS // len(Y)])
def test_gaussian_is_right_in_every_cached_slice(n_rows):
    rows = np.random.default_rng(1).normal(size=(n_rows, 3))
    expected = np.exp(-cdist(rows, Y, "sqeuclidean") / 4.5)
    np.testing.assert_allclose(Gaussian(1.5).matrix(rows, Y), expected)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_matern_matches_scikit_learn(nu):
    np.testing.assert_allclose(Matern(0.8, nu)(X, Y), SklearnMatern(0.8, nu=nu)(X, Y))


def test_delta_needs_every_chosen_column_equal():
    frame = pd.DataFrame({"a": [1, 1, 2], "b": [0, 1, 1]})
    np.testing.assert_array_equal(Delta()(frame), np.eye(3))
    np.testing.assert_array_equal(Delta(columns=["a"])(frame)[0], [1, 1, 0])


def test_median_bandwidth_survives_ties():
    assert median_distance(np.r_[np.zeros(500), 3.0]) == 3
    assert median_distance(np.r_[0.0, 3.0, np.zeros(5000)]) == 3
    assert median_distance(np.ones(9)) == 1


def test_a_large_offset_costs_no_accuracy():
    np.testing.assert_allclose(Gaussian(1)(X + 1e8, Y + 1e8), Gaussian(1)(X, Y), atol=1e-6)


@given(st.integers(0, 1000), st.floats(0.1, 10))
def test_sums_and_products_are_positive_semidefinite(seed, bandwidth):
    points = np.random.default_rng(seed).normal(size=(12, 2)).round()
    K = (Gaussian(bandwidth) * Delta([0]) + Matern(bandwidth) * Linear() + 1)(points)
    assert np.linalg.eigvalsh(K).min() > -1e-7


@pytest.mark.parametrize(
    ("kernel", "message"),
    [(Gaussian(0), "positive"), (Matern(nu=1), "0.5"), (Linear([9]), "9"), (Constant(-1), "≥ 0")],
)
def test_bad_parameters_are_named(kernel, message):
    with pytest.raises(ValueError, match=message):
        kernel(X)
