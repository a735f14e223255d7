"""A difference of policies, or the top of a ranking, is checked on the rows that it rests on."""

import numpy as np
import pandas as pd
import pytest

from cme import PolicyEvaluator, TreatmentEffect

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
N = 8000


@pytest.fixture(scope="module")
def log():
    """The VIPs, who are too few to matter in the whole, were always mailed."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"vip": rng.random(N) < 0.015, "age": rng.normal(size=N)})
    mailed = (X.vip | (rng.random(N) < 0.4)).to_numpy()
    return X, X.age + mailed + rng.normal(size=N), mailed


def test_policies_that_differ_only_where_the_log_lacks_an_action(log):
    X, y, mailed = log
    fitted = PolicyEvaluator(random_state=0).fit(X, y, mailed)
    sparing, everyone = fitted.evaluate(~X.vip), fitted.evaluate(True)
    assert sparing.reliable and everyone.reliable
    two = PolicyEvaluator(random_state=0).fit(X, np.column_stack([y, -y]), mailed)
    for change in (
        sparing - everyone,
        sparing / everyone,
        fitted.compare(True, ~X.vip),
        fitted.compare(mailed & ~X.vip),
        two.scorecard(True, ~X.vip)[1],
    ):
        assert not change.reliable and "no_overlap" in change.diagnostics.codes

    is_old = (X.age > 2) & ~X.vip  # as few, but the log shows both actions for them
    change = fitted.compare(True, ~is_old)
    assert change.reliable and abs(change.value - is_old.mean()) < 2.5 * change.stderr


def test_a_ranking_whose_top_lacks_an_arm(log):
    X, y, mailed = log
    fitted = TreatmentEffect(random_state=0).fit(X, y, mailed)
    assert not fitted.ranking(by="vip").gain(0.025).reliable
    assert fitted.ranking(by="age").gain(0.025).reliable


def test_every_answer_inherits_a_failed_check_of_the_assignment():
    rng = np.random.default_rng(0)
    is_late, x = rng.random(2000) < 0.5, rng.normal(size=(2000, 1))
    treated = rng.random(2000) < np.where(is_late, 0.7, 0.3)
    fitted = TreatmentEffect(random_state=0)
    fitted.fit(x, is_late + rng.normal(size=2000), treated, randomized=True).predict(x)
    fitted.check_assignment(is_late)
    answers = [fitted.effect_, fitted.arms()[True], fitted.test(), fitted.ranking().gain(1.0)]
    assert all("assignment_changes" in each.diagnostics.codes for each in answers)
