"""Labels that are times, policies that are switches, and regressors that cannot predict."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from cme import Estimate, InputError, PolicyEvaluator, TreatmentEffect
from cme.results.diagnostics import Diagnostics

rng = np.random.default_rng(0)
X, arm = rng.normal(size=(200, 1)), rng.integers(2, size=200)
y = X[:, 0] + 2 * arm + 0.1 * rng.normal(size=200)


@pytest.mark.parametrize("unit", ["s", "us", "ns"])
@pytest.mark.parametrize(
    ("parse", "texts"),
    [(pd.to_datetime, ["2024-01-01", "2024-02-01"]), (pd.to_timedelta, ["1h", "2D"])],
)
def test_a_time_names_its_action_in_any_spelling(parse, texts, unit):
    times = parse(texts).as_unit(unit)
    action = pd.Series(times[arm])
    evaluator = PolicyEvaluator("kernel", random_state=0).fit(X, y, action, randomized=True)
    for policy in (times[1], evaluator.actions_[1], texts[1], pd.Series(times[[1] * 200])):
        assert evaluator.evaluate(policy).value == pytest.approx(X.mean() + 2, abs=0.05)
    for unknown in ("never", True, times[1] + pd.Timedelta(days=1)):
        with pytest.raises(ValueError, match="never shows"):
            evaluator.evaluate(unknown)
    effect = TreatmentEffect(control=times[1], outcome_model="kernel", random_state=0)
    assert effect.fit(X, y, action).effect_.value == pytest.approx(-2, abs=0.1)


def test_switches_are_a_policy_as_they_are_an_action():
    switches = pd.DataFrame({"e-mail (1)": arm == 1, "sms": rng.random(200) < 0.5})
    evaluator = PolicyEvaluator("kernel", random_state=0).fit(X, y, switches)
    value = evaluator.evaluate(switches.assign(**{"e-mail (1)": True})).value
    assert value == pytest.approx(X.mean() + 2, abs=0.05)


class Spoilt(LinearRegression):
    def predict(self, X):
        return np.where(X[:, 0] == X[:, 0].max(), np.nan, super().predict(X))


class Doubled(LinearRegression):
    def predict(self, X):
        return np.zeros((len(X), 2))


@pytest.mark.parametrize("model", [Spoilt(), Doubled()])
def test_a_regressor_must_predict_one_finite_number_a_row(model):
    with pytest.raises(ValueError, match="outcome_model must predict one finite number"):
        PolicyEvaluator(model).fit(X, y, arm)


def test_no_number_gets_no_verdict():
    assert (
        Estimate(np.nan, 1.0, Diagnostics(True, (), 99.0, 0.0), baseline=0.0).verdict
        == "unreliable"
    )


@pytest.mark.parametrize(
    ("action", "more", "advice"),
    [
        (pd.Series(list(rng.random((200, 2)))), {}, "a column of its own"),
        (["['u', 'v']"] * 200, {"item_features": pd.DataFrame([1, 2], ["u", "v"])}, "not a list"),
    ],
)
def test_lists_in_the_wrong_form_say_what_to_do(action, more, advice):
    with pytest.raises(ValueError, match=advice):
        PolicyEvaluator().fit(X, y, action, **more)


def test_a_column_in_another_order_is_refused_beside_cell_counts():
    cells = pd.DataFrame({"site": list("aaaabbbb"), "t": [0, 0, 1, 1] * 2, "y": [0, 1] * 4})
    counts = [90, 10, 50, 50, 90, 10, 90, 10]
    effect = TreatmentEffect().fit(None, cells.y, cells.t, counts=counts)
    assert effect.subgroups(cells.site)["a"].value == pytest.approx(0.4)
    with pytest.raises(InputError, match="indexes of X and by"):
        effect.subgroups(cells.site[::-1])
    evaluator = PolicyEvaluator().fit(None, cells.y, cells.t, counts=counts)
    with pytest.raises(InputError, match="indexes of X and policy"):
        evaluator.evaluate(cells.t[::-1])


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_numbers_with_no_variance_in_floats_are_refused(size):
    x, y = np.random.default_rng(0).normal(size=(2, 100))
    for columns in (size * x, y), (x, size * y):
        with pytest.raises(InputError, match="in other units"):
            TreatmentEffect().fit(*columns, np.arange(100) % 2)


def test_a_huge_outcome_prints_with_an_exponent():
    y = np.tile([1.0, 2, 3, 6], 25) * 1e30
    assert ": 2e+30 (" in repr(TreatmentEffect().fit(None, y, np.arange(100) % 2).effect_)


def test_dates_in_nanoseconds_name_their_subgroups_as_dates():
    days = pd.Series(pd.to_datetime(["2024-01-01", "2024-02-01"]).repeat(50).as_unit("ns"))
    y = np.random.default_rng(0).normal(size=100)
    effects = TreatmentEffect().fit(None, y, np.arange(100) % 2).subgroups(days)
    assert list(effects) == list(days.unique())
