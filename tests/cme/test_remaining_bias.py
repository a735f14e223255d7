"""What lessens the bias that is left after weighting, and what allows for it."""

import numpy as np
import pytest

from cme import PolicyEvaluator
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
