"""What lessens the bias that is left after weighting, and what allows for it."""

import numpy as np
import pytest

from cme import InputError, PolicyEvaluator
from evaluation.simulated.discrete import Smooth, kang_schafer


def test_a_long_move_from_the_plain_average_is_allowed_for():
    log = kang_schafer(400, 1)
    blind, told = (
        PolicyEvaluator("kernel", random_state=0).fit(log.X, log.y, log.action, p).evaluate(1)
        for p in (None, log.propensity)
    )
    move = blind.value - log.y[log.action == 1].mean()
    assert move > 5 and 0.05 * move <= blind.bias_allowance < 0.6 * blind.sampling_error
    assert told.bias_allowance < 0.05 * move


def test_weights_balance_what_the_model_says_of_the_other_actions():
    log = Smooth(3, 3).draw(500, 0)
    evaluator = PolicyEvaluator("kernel", random_state=0).fit(log.X, log.y, log.action)
    model, rows = evaluator.outcomes_.first, log.action == 0
    x = model.log.encoder(model.log.table.take(np.arange(500)))
    each = np.array([model.predictor(x, np.full(500, a), model.folds.codes) for a in range(3)])
    weights = evaluator.evaluate(0).weights
    for column in np.ptp(each, axis=0), each.mean(axis=0):
        assert weights @ column / 500 == pytest.approx(column.mean(), abs=0.003 * column.std())
        assert column[rows].mean() != pytest.approx(column.mean(), abs=0.03 * column.std())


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
    assert evaluator.outcomes_.first.residuals.std() == pytest.approx(0.05, rel=0.1)


def test_a_long_move_between_slates_is_doubted_beyond_the_sampling_error(searches):
    evaluator, _, y, best, _ = searches
    estimate = evaluator.evaluate(best)
    assert estimate.bias_allowance == pytest.approx(0.05 * (estimate.value - y.mean()), rel=0.1)
    assert estimate.bias_allowance > estimate.sampling_error


def test_the_logs_candidates_serve_its_own_rows_alone(searches):
    evaluator, X, _, best, truth = searches
    assert evaluator.evaluate(best, X).value == pytest.approx(truth, abs=0.02)
    for rows in slice(None, None, -1), slice(1, None):
        with pytest.raises(InputError, match="cannot serve another population"):
            evaluator.evaluate(best[rows], X[rows])
