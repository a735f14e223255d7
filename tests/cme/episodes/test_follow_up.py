"""What the log lacks at some steps alone, and gaps that foretell what follows."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from cme import SequentialEvaluator, SequentialLearner

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def visits(n=800, barred=(), hazard=lambda x: 0.0):
    """Six steps. A quarter of the episodes are `new`, and never get action 1 at `barred` steps."""
    rng, rows = np.random.default_rng(0), []
    x, new, going = rng.normal(size=n), np.arange(n) % 4 == 0, np.ones(n, bool)
    for k in range(6):
        a = 1 * (rng.random(n) < expit(0.5 * x) * ~(new & (k in barred)))
        y = 1 + 0.3 * x + 0.3 * a + 0.5 * rng.normal(size=n)
        done, draw = rng.random(n) < hazard(x), rng.random(n)
        row = {"id": range(n), "k": k, "x": x, "new": new, "a": a, "y": y, "done": done}
        rows.append(pd.DataFrame(row | {"draw": draw})[going])
        x, going = 0.6 * x + 0.2 * a + 0.6 * rng.normal(size=n), going & ~done
    return pd.concat(rows, ignore_index=True)


def fit(table, horizon=6, estimator=SequentialEvaluator, **parameters):
    model = estimator(horizon, random_state=0, **parameters)
    return model.fit(table[["x", "new"]], table.y, table.a, table.id, table.k, table.done)


@pytest.mark.parametrize("barred", [(0,), (4, 5)])
def test_an_action_that_a_group_lacks_at_some_steps_has_no_overlap(barred):
    evaluator = fit(visits(barred=barred))
    found = evaluator.evaluate(1)
    assert "no_overlap" in found.diagnostics.codes and not found.reliable
    truth = 0.25 * np.isin(range(6), barred)
    assert found.steps.unsupported_share.to_numpy() == pytest.approx(truth, abs=0.06)
    assert evaluator.evaluate(lambda X: 1 - X.new).reliable


def test_a_hole_beyond_the_horizon_does_no_harm():
    assert fit(visits(barred=(4, 5)), horizon=4).evaluate(1).reliable


def test_a_gain_that_rests_on_such_a_hole_is_unreliable():
    gain = fit(visits(barred=(4, 5)), estimator=SequentialLearner).gain_
    assert "no_overlap" in gain.diagnostics.codes


def test_a_group_that_is_never_followed_to_the_horizon_is_flagged():
    table = visits().query("not (new and k > 2)")
    with pytest.warns(UserWarning, match="25% of the episodes .* to 3 or less"):
        evaluator = fit(table)
    for found in evaluator.evaluate(1), evaluator.logged():
        assert "not_followed" in found.diagnostics.codes and not found.reliable
    assert fit(table, horizon=3).evaluate(1).reliable
    assert fit(table, discount=0.4).evaluate(1).reliable


def test_a_group_that_ends_or_is_partly_followed_is_not():
    table = visits()
    ended = table.assign(done=table.new & (table.k == 2)).query("not (new and k > 2)")
    assert "not_followed" not in fit(ended).evaluate(1).diagnostics.codes
    assert fit(table.query("not (id % 8 == 0 and k > 2)")).evaluate(1).reliable


@pytest.mark.parametrize("outcome", ["done", "y > 2"])
def test_a_gap_that_foretells_an_outcome_is_flagged(outcome):
    table = visits(hazard=lambda x: 0.1)
    is_next = table.eval(outcome).groupby(table.id).shift(-1, fill_value=False)
    found = fit(table[~(is_next & (table.k > 0) & (table.draw < 0.5))]).evaluate(1)
    assert "informative_gaps" in found.diagnostics.codes and not found.reliable


def test_a_gap_that_the_state_explains_is_not():
    table = visits(1_500, hazard=lambda x: expit(x - 2.5))
    previous = table.groupby("id").x.shift(fill_value=-np.inf)
    found = fit(table[table.draw >= expit(previous - 2)]).evaluate(1)
    assert found.diagnostics.codes == {"missed_steps"}
