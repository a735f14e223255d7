"""Doses that are skewed, or of which many are exactly 0 or at a cap."""

import numpy as np
import pytest

import cme
from cme import PolicyEvaluator, PolicyLearner
from cme.actions import Continuous


def spend(rng, n, spread=1.0):
    """Half are 0, and the rest are lognormal."""
    return np.where(rng.random(n) < 0.5, 0, rng.lognormal(3, spread, n))


@pytest.mark.parametrize("seed", range(3))
def test_small_doses_beside_a_jump_at_zero(seed):
    rng = np.random.default_rng(seed)
    X, dose = rng.normal(size=(4000, 2)), spend(rng, 4000, spread=1.8)
    y = X[:, 0] + (dose > 0) + np.log1p(dose) + 0.3 * rng.normal(size=4000)
    asked = np.array([0, 0.5, 1, 3, 20])
    curve = PolicyEvaluator(random_state=0).fit(X, y, action=dose).dose_response(asked)
    truth = X[:, 0].mean() + (asked > 0) + np.log1p(asked)
    assert curve.values == pytest.approx(truth, abs=0.08)
    assert all(each.reliable for each in curve.estimates)


def test_a_learned_rule_gives_nothing_or_enough(tmp_path):
    def gain(X, dose):
        return (dose > 0) * (X[:, 0] - 0.5 * np.log(np.maximum(dose, 1e-9) / 20) ** 2)

    rng = np.random.default_rng(0)
    X, dose = rng.normal(size=(3000, 2)), spend(rng, 3000)
    y = gain(X, dose) + 0.5 * rng.normal(size=3000)
    learner = PolicyLearner(random_state=0).fit(X, y, action=dose)
    assert gain(X, learner.predict(X)).mean() > np.maximum(X[:, 0], 0).mean() - 0.04
    assert not learner.predict_proba(X[:5], np.full(5, 20.123)).any()  # not among its amounts
    assert learner.predict_proba(X[:5], learner.predict(X[:5])).all()
    learner.save(tmp_path / "rule.cme")
    assert np.array_equal(cme.load(tmp_path / "rule.cme").predict(X), learner.predict(X))


@pytest.mark.parametrize("n", [2000, 120_000])
def test_only_point_masses_are_set_apart(n):
    rng = np.random.default_rng(0)
    doses = np.column_stack(
        [
            spend(rng, n),
            np.minimum(rng.normal(size=n), 0.7),
            rng.integers(0, 10, n),
            rng.exponential(size=n) - 5,
        ]
    )
    space, vectors = Continuous.fit(doses)
    assert (space.gaps > 0).tolist() == [[True, False, False, False], [False, True, False, False]]
    assert space.on_log_scale.tolist() == [True, False, False, True]
    assert np.allclose(space.decode(vectors), doses)
    assert np.allclose(
        space.encode(doses[:50, None].astype(np.float32))[:, 0], vectors[:50], atol=1e-4
    )
