"""Logs that cannot support an answer never get a confident one."""

import numpy as np
import pandas as pd
import pytest

from cme import PolicyEvaluator
from cme.nuisance.holes import Holes
from evaluation.simulated.discrete import Smooth
from evaluation.simulated.effects import confounded_trial

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(1500, 3)), columns=["age", "income", "visits"])
coin, noise = rng.random(1500) < 0.5, rng.normal(size=1500)


def evaluate(action, policy=True, y=None, **more):
    y = X.income + (action == policy) + noise if y is None else y
    return PolicyEvaluator("kernel", random_state=0).fit(X, y, action, **more).evaluate(policy)


def complaint(estimate, code):
    """The text of the findings with this code, for which the estimate must be unreliable."""
    checks = estimate.diagnostics
    assert code in checks.codes and not checks.reliable and "NOT RELIABLE" in repr(estimate)
    return " ".join(each for each in checks.warnings if each.code == code)


def test_a_randomised_log_is_reliable():
    checks = evaluate(coin).diagnostics
    assert checks.reliable and not checks.warnings
    assert checks.effective_sample_size == pytest.approx(750, rel=0.15)
    assert "Hidden confounding is not checked" in repr(checks)


def test_weighting_balances_the_columns():
    balance = evaluate(X.age + 2 * rng.normal(size=1500) > 0).diagnostics.balance
    assert balance.before["age"] > 0.25 and balance.after.abs().max() < 0.02


def test_a_deterministic_logger_is_named():
    message = complaint(evaluate(X.age > 0), "no_overlap")
    assert "deterministic" in message and "'age'" in message


@pytest.mark.parametrize(
    "barred", [X.visits > 1.2, X.visits.abs() < 0.15, (X.visits > 0.5) & (X.age > 0.5)]
)
def test_a_region_without_the_action(barred):
    estimate = evaluate(coin & ~barred)
    assert complaint(estimate, "no_overlap")
    assert estimate.diagnostics.unsupported_share == pytest.approx(barred.mean(), abs=0.04)
    assert evaluate(coin & ~barred, policy=~barred).diagnostics.reliable


@pytest.mark.parametrize("seed", [0, 2, 6])
def test_the_thin_end_of_a_smooth_logger_on_coarse_columns_is_no_hole(seed):
    trial = confounded_trial(600, "none", seed)
    assert Holes.fit(trial.X.round(), trial.action == 1, seed).bands == []


def test_a_small_region_that_a_sum_of_columns_bounds():
    barred = X.age - X.income + X.visits > 2.7
    estimate = evaluate(coin & ~barred)
    assert complaint(estimate, "no_overlap") and barred.mean() < 0.07
    assert estimate.diagnostics.unsupported_share == pytest.approx(barred.mean(), abs=0.01)


@pytest.mark.parametrize("seed", [2002, 2046, 2122, 2149])
def test_a_slanted_hole_whose_nearest_rows_seldom_show_the_action(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2000, 5))
    barred, heads = x[:, :3].sum(axis=1) > 2.693, rng.random(2000) < 0.5
    assert np.mean(Holes.fit(x, heads & ~barred, 0).contain(x) != barred) < 0.015
    assert not Holes.fit(x, heads, 0).contain(x).any()


@pytest.mark.parametrize("share", [0.08, 0.25])
@pytest.mark.parametrize("spread", [0.1, 1.0])
@pytest.mark.parametrize("seed", range(3))
def test_a_hole_of_any_size_past_a_ratio_of_amounts(seed, spread, share):
    rng = np.random.default_rng(seed)
    x, heads = rng.lognormal(0, spread, (2000, 4)), rng.random(2000) < 0.5
    barred = x[:, 0] / x[:, 1] > np.quantile(x[:, 0] / x[:, 1], 1 - share)
    assert np.mean(Holes.fit(x, heads & ~barred, 0).contain(x) != barred) < 0.03
    assert not Holes.fit(x, heads, 0).contain(x).any()


def test_a_disc_on_a_map_without_the_action():
    barred = np.hypot(X.age - 0.3, X.visits + 0.2) < 0.5
    estimate = evaluate(coin & ~barred)
    assert complaint(estimate, "no_overlap")
    assert estimate.diagnostics.unsupported_share == pytest.approx(barred.mean(), abs=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_a_curved_region_is_a_hole_only_if_the_action_is_never_taken_there(seed):
    rng = np.random.default_rng(seed)
    x, chance = rng.normal(size=(6000, 8)), rng.random(6000)
    inside = np.linalg.norm(x[:, :3], axis=1) < 0.8
    assert np.mean(Holes.fit(x, chance < np.where(inside, 0, 0.5), 0).contain(x) != inside) < 0.03
    assert not Holes.fit(x, chance < np.where(inside, 0.15, 0.5), 0).contain(x).any()


def test_a_ball_in_four_columns_is_found_for_either_of_two_actions():
    rng = np.random.default_rng(0)
    x, heads = rng.normal(size=(5000, 6)), rng.random(5000) < 0.5
    inside = np.linalg.norm(x[:, 1:5], axis=1) < 1.05
    taken = heads & ~inside
    opposite = Holes.fit(x, ~taken, 0)
    assert not opposite.contain(x).any()
    for holes in Holes.fit(x, taken, 0), Holes.fit(x, taken, 0, opposite=opposite):
        assert np.mean(holes.contain(x) != inside) < inside.mean() / 5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("step", [1e-9, 0.5])
def test_a_disc_is_found_beside_a_stronger_pattern_and_among_ties(step):
    rng = np.random.default_rng(0)
    x = step * np.round(rng.normal(size=(4000, 6)) / step)
    inside = np.hypot(x[:, 0], x[:, 1]) < 0.6
    taken = ~inside & (rng.random(4000) < 0.5 + 0.3 * np.sign(x[:, 2] * x[:, 3]))
    assert np.mean(Holes.fit(x, taken, 0).contain(x) != inside) < 0.03


@pytest.mark.parametrize("shape", ["band", "ring", "oval", "parabola", "sum of four"])
def test_a_thin_stripe_is_a_hole_only_if_the_action_is_never_taken_there(shape):
    rng = np.random.default_rng(0)
    x, chance = rng.normal(size=(4000, 5)), rng.random(4000)
    a, b = x[:, 1], x[:, 3]
    score = {
        "band": a - 0.7 * b,
        "ring": np.hypot(a - 0.3, b),
        "oval": np.hypot(a, 1.5 * b),
        "parabola": a + 0.6 * b**2,
        "sum of four": 0.6 * (a - b) + 0.35 * (x[:, 0] + x[:, 2]) + 0.7,
    }[shape]
    inside = np.abs(score - 1.1) < 0.08
    holes = Holes.fit(x, chance < np.where(inside, 0, 0.5), 0)
    assert np.mean(holes.contain(x) != inside) < inside.mean() / 5 and holes.column in (1, 3)
    assert not Holes.fit(x, chance < np.where(inside, 0.15, 0.5), 0).contain(x).any()


def test_a_pointed_hole_is_covered_to_its_corners_but_not_to_where_the_action_is_only_rare():
    rng = np.random.default_rng(0)
    x, chance = rng.normal(size=(3000, 4)), rng.random(3000)
    triangle = (x[:, 1] > -0.5) & (x[:, 1] < 0.9 - 1.5 * np.abs(x[:, 0]))
    found = Holes.fit(x, (chance < 0.5) & ~triangle, 0).contain(x)
    assert found[triangle].mean() > 0.9 and found[~triangle].mean() < 0.015
    disc = np.hypot(x[:, 0] - 0.3, x[:, 1]) < 0.5
    found = Holes.fit(x, (chance < 1 / (1 + np.exp(-2.5 * x[:, 0]))) & ~disc, 0).contain(x)
    assert np.mean(found != disc) < 0.015


def test_a_rare_action_s_hole_is_sought_among_all_its_rows_of_a_long_log():
    rng = np.random.default_rng(0)
    x, heads = rng.normal(size=(40_000, 6)), rng.random(40_000) < 0.03
    inside = np.hypot(x[:, 0] - 0.3, x[:, 1]) < 0.45
    assert np.mean(Holes.fit(x, heads & ~inside, 0).contain(x) != inside) < 0.03
    assert not Holes.fit(x, heads, 0).contain(x).any()


def test_a_steep_but_smooth_logger_leaves_no_slanted_hole():
    x = np.random.default_rng(0).logistic(size=(2000, 4))
    assert Holes.fit(x[:, :3], x[:, 0] - x[:, 1] > x[:, 3], 0).bands == []


@pytest.mark.parametrize("seed", [5, 24, 83])
def test_a_logger_that_bends_away_from_an_action_leaves_no_slanted_hole(seed):
    log = Smooth().draw(2000, seed)
    assert not any(Holes.fit(log.X, log.action == a, seed).bands for a in range(4))


def test_poor_overlap():
    world = Smooth(20, sharpness=4, seed=1)
    log = world.draw(2000, 1)
    evaluator = PolicyEvaluator("kernel", random_state=0).fit(log.X, log.y, log.action)
    assert complaint(evaluator.evaluate(world.target), "no_overlap")


def test_an_action_seen_once():
    action = np.where(np.arange(1500) == 7, 2, coin)
    assert complaint(evaluate(action, 2), "no_overlap")
    assert evaluate(action, 1).diagnostics.reliable


@pytest.mark.parametrize("events", [0, 3])
def test_too_few_events(events):
    assert complaint(evaluate(coin, y=1.0 * (np.arange(1500) < events)), "few_events")


def test_a_mostly_zero_outcome_keeps_its_atom():
    y = (rng.random(1500) < 0.1) * rng.exponential(50, 1500)
    estimate = evaluate(coin, y=y)
    assert estimate.interval()[0] < 5 < estimate.interval()[1]
    assert estimate.distribution.cdf([-1e-9, 0]) == pytest.approx([0, 0.9], abs=0.03)
    assert estimate.distribution.quantile(0.5) == 0


def test_a_binary_outcome_s_distribution_agrees_with_its_value():
    estimate = evaluate(coin, y=1.0 * (X.age + noise > 0))
    assert estimate.distribution.cdf(0) == pytest.approx(1 - estimate.value)


def test_few_groups():
    assert complaint(evaluate(coin, groups=np.arange(1500) % 5), "few_groups")


@pytest.mark.filterwarnings("ignore:.*repeat another row")
def test_duplicated_rows_do_not_shrink_the_interval():
    rows, y = np.repeat(np.arange(400), 4), (X.income + noise).to_numpy()
    once, grouped, naive = (
        PolicyEvaluator(random_state=0)
        .fit(X.iloc[r], y[r], coin[r], groups=g)
        .evaluate(True)
        .sampling_error
        for r, g in ((np.arange(400), None), (rows, rows), (rows, None))
    )
    assert 0.97 * once < grouped < 1.3 * once and naive < 0.65 * once


def test_no_row_is_predicted_from_its_own_group():
    rows = np.repeat(np.arange(100), 10)
    fitted = PolicyEvaluator(random_state=0).fit(X.iloc[rows], noise[rows], coin[rows], groups=rows)
    assert fitted.outcomes_.first.outcome.residuals.std() > 0.93 * noise[:100].std()


def test_a_level_that_the_log_never_shows():
    log = X.assign(city=np.where(noise > 0, "north", "south"))
    fitted = PolicyEvaluator("kernel", random_state=0).fit(log, noise, coin)
    assert "'city'" in complaint(fitted.evaluate(True, X=log.assign(city="west")), "no_overlap")


def test_a_small_level_that_never_gets_the_action():
    context = X.assign(age=np.where(np.arange(1500) < 45, "minor", "adult"))
    fitted = PolicyEvaluator("kernel", random_state=0).fit(
        context, noise, coin & (context.age == "adult")
    )
    estimate = fitted.evaluate(True)
    assert "'age'" in complaint(estimate, "no_overlap")
    assert "NOT RELIABLE" in repr(estimate.distribution) and "NOT RELIABLE" in repr(
        estimate.sensitivity(benchmark=False)
    )


def test_the_treated_s_propensity_given_for_the_controls():
    chance = 1 / (1 + np.exp(-1.2 * X.age))
    action = rng.random(1500) < chance
    assert complaint(evaluate(action, False, propensity=chance), "wrong_propensities")
    assert "0.5" in complaint(evaluate(coin, propensity=1.0), "wrong_propensities")
    assert evaluate(coin, propensity=0.5).diagnostics.reliable


def test_a_hole_is_found_among_hundreds_of_columns():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 200))
    action = (rng.random(1500) < 0.5) & (X[:, 170] < 1)
    evaluator = PolicyEvaluator("kernel", random_state=0).fit(X, rng.normal(size=1500), action)
    assert "column 170" in complaint(evaluator.evaluate(True), "no_overlap")
    assert evaluator.evaluate(False).diagnostics.reliable
