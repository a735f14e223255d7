"""A sharp interaction of two columns gets a surface of its own."""

import numpy as np
import pytest

from cme import PolicyEvaluator
from cme.nuisance.surface import fit_surfaces


def rates(n, seed):
    """The outcome under action 1 follows the ratio of two skewed columns."""
    rng = np.random.default_rng(seed)
    x, action = np.exp(rng.normal(size=(n, 4))), rng.integers(2, size=n)
    means = x[:, 0] + action * 3 * np.tanh(2 * np.log(x[:, 1] / x[:, 3])) * (x[:, 3] < 1)
    return x, action, means, means + 0.2 * rng.normal(size=n)


def surfaces(x, action, y, rival, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    return fit_surfaces(x, action, y, weights, np.arange(len(y)) % 5, rival, 2)


def test_the_pair_is_found_and_predicts_new_rows():
    (x, action, _, y), (new, taken, means, _) = rates(1500, 0), rates(500, 1)
    model = surfaces(x, action, y, x[:, 0])[0]
    errors = model.predict(np.column_stack([new, taken])) - means
    assert model.pair == (1, 3) and errors.std() < 0.35 * np.std(means - new[:, 0])


def test_noise_and_a_single_column_get_none():
    x, action, means, y = rates(1500, 0)
    assert not surfaces(x, action, y, means) and not surfaces(x[:, 1:2], action, y, x[:, 0])


def test_a_row_is_not_predicted_from_its_own_fold():
    x, action, _, y = rates(600, 0)
    moved = y + 0.01 * (np.arange(600) % 5 == 2)
    before, after = (surfaces(x, action, each, x[:, 0]) for each in (y, moved))
    assert after[2].coefficients == pytest.approx(before[2].coefficients, abs=1e-7)
    assert after[1].coefficients != pytest.approx(before[1].coefficients, abs=1e-4)


def test_rows_count_by_their_weights():
    x, action, means, y = rates(1500, 0)
    light = np.arange(1500) % 3 == 0
    model = surfaces(x, action, y + 2 * light, x[:, 0], np.where(light, 1e-4, 1))[0]
    assert abs(np.mean(model.predict(np.column_stack([x, action])) - means)) < 0.05


def test_a_confounder_that_shows_only_in_a_product_is_recovered():
    rng = np.random.default_rng(0)
    z, action = rng.normal(size=(600, 3)), rng.integers(2, size=600)
    X, y = np.column_stack([z[:, :2], z[:, 0] * z[:, 2]]), 3 * z[:, 1] + z[:, 2]
    auto, kernel = (
        PolicyEvaluator(model, random_state=0).fit(X, y, action).outcomes_.first.residuals.std()
        for model in ("auto", "kernel")
    )
    assert auto < 0.8 * kernel
