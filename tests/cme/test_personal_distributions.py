"""Each person's distribution, and effects that follow a risk score."""

import numpy as np
import pytest
from scipy.special import expit

from cme import TreatmentEffect
from evaluation.simulated.outcomes import UnevenNoise

pytestmark = pytest.mark.filterwarnings("ignore:For .* rows the log does not show")


@pytest.mark.parametrize("kind", ["skewed", "spend"])
def test_quantiles_and_chances_are_each_persons_own(kind):
    world = UnevenNoise(kind)
    log, fresh = world.draw(3000, 0), world.draw(1000, 1).X
    effect = TreatmentEffect(random_state=0).fit(log.X, log.y, log.action)
    for arm in 0, 1:
        found = effect.predict_quantiles(fresh, [0.1, 0.9], treatment=arm)
        truth = world.quantile(fresh, arm, 0.9)
        assert found.shape == (1000, 2) and np.all(found[:, 0] <= found[:, 1])
        assert np.mean(np.abs(found[:, 1] - truth)) < 0.75 * np.mean(
            np.abs(truth - np.median(truth))
        )
        levels = np.linspace(0.005, 0.995, 100)
        chance = np.mean([world.quantile(fresh, arm, q) > 1 for q in levels], axis=0)
        error = np.abs(effect.predict_exceedance(fresh, 1, treatment=arm) - chance)
        assert error.mean() < 0.5 * np.abs(chance - chance.mean()).mean()
    assert kind != "spend" or np.mean(found[:, 0] == 0) > 0.9


def test_quantiles_of_a_long_tailed_outcome_that_can_be_negative():
    rng = np.random.default_rng(0)
    X, t = rng.normal(size=(2000, 3)), rng.integers(2, size=2000)
    level = X[:, 0] + X[:, 1] / 2
    wealth = np.exp(level + t / 2 + rng.normal(size=2000)) - 1
    found = TreatmentEffect(random_state=0).fit(X, wealth, t).predict_quantiles(X, 0.5, treatment=0)
    assert np.mean(np.abs(found[:, 0] - np.expm1(level))) < 0.3


def test_one_wild_outcome_does_not_widen_its_neighbours_quantiles():
    world = UnevenNoise("skewed", seed=3)
    log, fresh = world.draw(4000, 0), world.draw(4000, 1).X
    effect = TreatmentEffect(random_state=3).fit(log.X, log.y, log.action)
    errors = effect.predict_quantiles(fresh, 0.9, treatment=0)[:, 0] - world.quantile(fresh, 0, 0.9)
    assert np.sqrt(np.mean(errors**2)) < 0.6


def test_a_yes_no_outcomes_quantiles_are_yes_or_no():
    rng = np.random.default_rng(0)
    x, t = rng.normal(size=2000), rng.integers(2, size=2000)
    effect = TreatmentEffect(random_state=0).fit(x, rng.random(2000) < expit(2 * x + t), t)
    assert effect.predict_quantiles([-1.5, 1.5], 0.5).tolist() == [[0], [1]]
    assert effect.predict_exceedance([0.0], 0.5) == pytest.approx(expit(1), abs=0.07)
    with pytest.raises(ValueError, match="between 0 and 1"):
        effect.predict_quantiles([0.0], 90)
    with pytest.raises(ValueError, match="threshold"):
        effect.predict_exceedance([0.0], [1, 2])


def test_changes_that_cancel_on_average():
    rng = np.random.default_rng(1)
    X, noise = rng.normal(size=(1500, 4)), rng.normal(size=1500)
    t = X[:, 0] + rng.logistic(size=1500) > 0
    wide = (X[:, 2] > 0) == t  # the treatment swaps who has the wide noise
    effect = TreatmentEffect(random_state=0).fit(X, X[:, 0] + noise * (1 + wide), t)
    found = effect.test_anyone()
    assert found.pvalue < 0.01 < effect.test().pvalue and found.columns.index[0] == 2
    unchanged = TreatmentEffect(random_state=0).fit(X, X[:, 0] + noise * np.exp(X[:, 0] / 2), t)
    assert unchanged.test_anyone().pvalue > 0.05


def test_an_effect_that_follows_a_risk_score():
    rng = np.random.default_rng(2)
    X, t = rng.normal(size=(1600, 20)), rng.integers(2, size=600)
    risk = np.exp(X[:, :8].sum(axis=1) / 4) * 3
    y = risk[:600] * (1 - 0.6 * t) + rng.normal(size=600)
    effect = TreatmentEffect(random_state=0).fit(X[:600], y, t)
    assert np.std(effect.predict(X[600:]) + 0.6 * risk[600:]) < 0.25 * np.std(0.6 * risk)
