"""What lessens the bias that is left after weighting, and what allows for it."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from cme import InputError, PolicyEvaluator, TreatmentEffect
from evaluation.simulated.discrete import Smooth
from evaluation.simulated.random_worlds import RandomWorld


def confounded(pattern, n, seed=0):
    """The effect is 1, and the standardised `pattern` moves both the action and the outcome."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 5))
    shape = pattern(X) / pattern(X).std()
    treated = 0.7 * shape + rng.logistic(size=n) > 0
    return X, treated + shape + rng.normal(size=n), treated


def test_faint_confounders_are_allowed_for_unless_the_propensities_are_known():
    log = RandomWorld(3).draw(1000)
    blind, told = (
        TreatmentEffect(random_state=0).fit(log.X, log.y, log.action, p).effect_
        for p in (None, log.propensity)
    )
    assert blind.bias_allowance > 0.5 * blind.sampling_error
    assert told.bias_allowance < 0.25 * told.sampling_error


def test_the_allowance_fades_as_the_log_grows():
    small, large = (
        TreatmentEffect(random_state=0).fit(*confounded(lambda X: np.sin(2 * X[:, 0]), n)).effect_
        for n in (500, 12_000)
    )
    assert large.bias_allowance / large.sampling_error < 0.35
    assert small.bias_allowance > 8 * large.bias_allowance


@pytest.mark.parametrize("model", ["auto", "kernel"])
def test_a_pattern_that_no_term_fits_is_measured_beyond_the_sampling_error(model):
    X, y, treated = confounded(lambda X: np.sign(np.sin(4 * X[:, 0] * X[:, 1])), 8000)
    effect = TreatmentEffect(random_state=0, outcome_model=model).fit(X, y, treated).effect_
    assert effect.value - 1 > 3 * effect.sampling_error
    assert effect.interval()[0] < 1 and effect.bias_allowance < 4 * (effect.value - 1)
    assert not effect.diagnostics.reliable


def test_a_missed_pattern_does_no_harm_in_an_experiment():
    X, y, treated = confounded(lambda X: np.sign(np.sin(3 * X[:, 0]) * np.sin(3 * X[:, 1])), 8000)
    coin = np.random.default_rng(1).random(len(y)) < 0.5
    fitted = TreatmentEffect(random_state=0).fit(X, y - treated + coin, coin)
    assert fitted.outcomes_.first.outcome.leftover.grids and fitted.effect_.diagnostics.reliable
    assert abs(fitted.effect_.value - 1) < 2.5 * fitted.effect_.stderr < 0.16


def segments(n, *, is_confounded):
    """The outcome follows the nearest of 12 centres in ten columns, and the effect is 1."""
    rng = np.random.default_rng(0)
    X, centres = rng.normal(size=(n, 11)), rng.normal(0, 0.7, (12, 10))
    level = rng.normal(size=12)[cdist(X[:, :10], centres).argmin(axis=1)]
    level = (level - level.mean()) / level.std()
    treated = (level if is_confounded else X[:, 10]) + rng.logistic(size=n) > 0
    y = treated + 1.5 * level + X[:, 10] + rng.normal(size=n)
    return X, y, treated


def segmented(n, *, is_confounded, groups=None):
    log = segments(n, is_confounded=is_confounded)
    return TreatmentEffect(random_state=0).fit(*log, groups=groups).effect_


@pytest.mark.parametrize("groups", [None, np.arange(8000) // 10])
def test_confounding_that_is_spread_over_many_columns_is_not_called_reliable(groups):
    effect = segmented(8000, is_confounded=True, groups=groups)
    assert effect.value - 1 > 5 * effect.sampling_error
    assert "missed_pattern" in effect.diagnostics.codes


def test_such_a_pattern_does_no_harm_if_the_action_does_not_follow_it():
    effect = segmented(5000, is_confounded=False)
    assert effect.reliable and abs(effect.value - 1) < 2.5 * effect.stderr < 0.25


def test_such_a_bias_is_measured_for_each_question_by_its_own_weights():
    X, y, treated = segments(5000, is_confounded=True)
    evaluator = PolicyEvaluator(random_state=0).fit(X, y, treated)
    everyone = evaluator.evaluate(True)
    elsewhere = evaluator.evaluate(True, X=np.random.default_rng(1).normal(size=(5000, 11)))
    for estimate in everyone, elsewhere:  # the truth is 1
        assert 3 * estimate.sampling_error < estimate.value - 1 < 3 * estimate.stderr
    as_logged = evaluator.evaluate(treated)
    assert as_logged.reliable and as_logged.bias_allowance < 0.1 * everyone.bias_allowance


def diffuse_z(estimate):
    [parts] = estimate.by_row.allowance.signs.diffuse.values()
    return parts.sum() / np.linalg.norm(parts)


def test_weights_that_leave_a_harmless_imbalance_show_no_diffuse_bias():
    """The action follows a product that the outcome ignores, and the population is far narrower."""
    found = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(4000, 3))
        treated = 1.5 * np.tanh(2 * X[:, 0] * X[:, 1]) + rng.logistic(size=4000) > 0
        y = treated + X.sum(axis=1) + rng.normal(size=4000)
        evaluator = PolicyEvaluator(random_state=0).fit(X, y, treated)
        found += [diffuse_z(evaluator.evaluate(True, X=rows)) for rows in (None, 0.5 * X + 0.5)]
    assert np.sqrt(np.mean(np.square(found))) < 1.3


def test_a_group_that_shares_its_noise_and_its_action_shows_no_diffuse_bias():
    found = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        groups = np.arange(2000) // 10
        X, noise, coin = (rng.normal(size=size)[groups] for size in [(200, 4), 200, 200])
        fitted = TreatmentEffect(random_state=0).fit(X, noise, coin > 0, groups=groups)
        found.append(diffuse_z(fitted.effect_))
    assert np.sqrt(np.mean(np.square(found))) < 1.5


def test_weights_balance_what_the_model_says_of_the_other_actions():
    log = Smooth(3, 3).draw(500, 0)
    evaluator = PolicyEvaluator("kernel", random_state=0).fit(log.X, log.y, log.action)
    model, rows = evaluator.outcomes_.first.outcome, log.action == 0
    x = model.data.log.encoder(model.data.log.table.take(np.arange(500)))
    each = np.array([model.predictor(x, np.full(500, a), model.data.folds.codes) for a in range(3)])
    weights = evaluator.evaluate(0).weights
    for column in np.ptp(each, axis=0), each.mean(axis=0):
        assert weights @ column / 500 == pytest.approx(column.mean(), abs=0.003 * column.std())
        assert column[rows].mean() != pytest.approx(column.mean(), abs=0.015 * column.std())


@pytest.fixture(scope="module")
def searches():
    """Each row has candidates of its own, and the user stops at the first good one."""
    rng, n = np.random.default_rng(0), 1500
    X, items = rng.normal(size=(n, 2)), rng.normal(size=(n, 10, 1))

    def reward(slates):
        good = 1 / (1 + np.exp(1 - np.take_along_axis(items[..., 0], slates, 1)))
        return 1 - np.prod(1 - good, axis=1)

    shown, best = (np.argsort(-s)[:, :3] for s in (rng.random((n, 10)), items[..., 0]))
    y = reward(shown) + 0.05 * rng.normal(size=n)
    evaluator = PolicyEvaluator("kernel", random_state=0).fit(X, y, shown, item_features=items)
    return evaluator, X, y, best, reward(best).mean()


def test_one_good_item_among_poor_ones_is_not_taken_for_middling_ones(searches):
    evaluator, _, _, best, truth = searches
    assert evaluator.evaluate(best).value == pytest.approx(truth, abs=0.02)  # the mean alone: 0.03
    assert evaluator.outcomes_.first.outcome.residuals.std() == pytest.approx(0.05, rel=0.1)


def test_a_long_move_between_slates_is_doubted_beyond_the_sampling_error(searches):
    evaluator, _, _, best, truth = searches
    estimate = evaluator.evaluate(best)
    assert estimate.bias_allowance > estimate.sampling_error
    assert abs(estimate.value - truth) < 2 * estimate.stderr < 0.05


def test_moves_between_slates_are_doubted_though_gains_and_losses_cancel(searches):
    evaluator, X, _, best, _ = searches
    others = np.argsort(evaluator.outcomes_.first.space.items[..., 0])[:, :3]
    mixed = evaluator.evaluate(np.where(X[:, :1] > 0, best, others))
    assert mixed.bias_allowance > 0.7 * evaluator.evaluate(best).bias_allowance


def test_the_logs_candidates_serve_its_own_rows_alone(searches):
    evaluator, X, _, best, truth = searches
    assert evaluator.evaluate(best, X).value == pytest.approx(truth, abs=0.02)
    for rows in slice(None, None, -1), slice(1, None):
        with pytest.raises(InputError, match="cannot serve another population"):
            evaluator.evaluate(best[rows], X[rows])
