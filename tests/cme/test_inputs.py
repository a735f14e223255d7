"""The data that people really have gives the clean answer, or a message that names the cause."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.linear_model import LogisticRegression

from cme import PolicyEvaluator

rng, n = np.random.default_rng(0), 300
X = pd.DataFrame(
    {
        "age": rng.integers(18, 80, n),
        "spend": rng.normal(size=n),
        "city": rng.choice(["a", "b", "c"], n),
    }
)
action = (X.spend + rng.normal(0, 2, n) > 0).to_numpy().astype(int)
y = np.round(X.spend.to_numpy() + action + rng.normal(size=n))  # with ties


def answer(X=X, y=y, action=action, policy=1, **more):
    estimate = PolicyEvaluator(random_state=0).fit(X, y, action, **more).evaluate(policy)
    return estimate.value, estimate.stderr


@pytest.fixture(scope="module")
def clean():
    return answer()


by_action, shuffled = np.argsort(action), rng.permutation(n)
SPELLINGS = {
    "strings": {"action": np.where(action, "mail", "none"), "policy": "mail"},
    "booleans": {"action": action == 1, "policy": True},
    "unused levels": {"action": pd.Categorical(action, categories=[5, 1, 0])},
    "sparse ids": {"action": action.astype(np.uint64) * np.uint64(2**63 + 1), "policy": 2**63 + 1},
    "float ids": {"action": action + 1.0, "policy": 2},
    "nullable": {
        "X": X.convert_dtypes(),
        "y": pd.Series(y, dtype="Float64"),
        "action": pd.Series(action, dtype="Int8"),
    },
    "arrow types": {"X": X.convert_dtypes(dtype_backend="pyarrow")},
    "shuffled index": {
        "X": X.iloc[shuffled],
        "y": pd.Series(y).iloc[shuffled],
        "action": action[shuffled],
    },
    "sorted by action": {"X": X.iloc[by_action], "y": y[by_action], "action": action[by_action]},
    "reordered columns": {"X": X[["city", "spend", "age"]]},
    "polars": {"X": pl.from_pandas(X), "y": pl.Series(y), "action": pl.Series(action)},
    "arrow": {"X": pa.table(X), "y": pa.array(y), "action": pa.array(action)},
    "lists": {"y": list(y), "action": list(action)},
    "constants": {"X": X.assign(one=1, word="same", empty=np.nan)},
    "scales": {"X": X.assign(age=X.age * 1e12, spend=X.spend * 1e-6)},
    "dates": {  # within one day, so that they have no cycle
        "X": X.assign(age=pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(X.age, "min"))
    },
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_give_the_clean_answer(name, clean):
    assert answer(**SPELLINGS[name]) == pytest.approx(clean, abs=1e-3)


def test_an_outcome_with_a_large_offset(clean):
    value, stderr = answer(y=y + 1e9)
    assert (value - 1e9, stderr) == pytest.approx(clean, abs=1e-3)


def test_gaps_that_confound_are_adjusted_for():
    rng = np.random.default_rng(1)
    missing = rng.random(2000) < 0.4
    treated = rng.random(2000) < np.where(missing, 0.8, 0.3)
    context = np.where(missing, np.nan, rng.normal(size=2000))
    value, stderr = answer(context, 3 * missing + rng.normal(size=2000), treated, True)
    assert abs(value - 1.2) < 3 * stderr < 0.2


def with_cell(values, cell):
    return np.where(np.arange(n) == 7, cell, values)


REFUSALS = {
    "y has 299 rows, but X has 300": {"y": y[1:]},
    "row 7.*dropping those rows can bias": {"y": with_cell(y, np.nan)},
    r"row 7 \(inf\)": {"y": with_cell(y, np.inf)},
    "action is missing in row 7": {"action": with_cell(action, None)},
    r"\(0, 1\], but row 7 holds 0": {"propensity": with_cell(0.5, 0)},
    "percentages": {"propensity": np.full(n, 50)},
    "row 7 sum to 1.2": {"policy": np.column_stack([np.full(n, 0.5), with_cell(0.5, 0.7)])},
    "never shows the action 'mial'.*Did you mean 'mail'": SPELLINGS["strings"] | {"policy": "mial"},
    "2 discrete actions": {"policy": np.full((n, 3), 1 / 3)},
    "indexes of X and y disagree": {"y": pd.Series(y, index=shuffled)},
    "indexes of X and policy disagree": {"policy": pd.Series(action, index=shuffled)},
    "'revenue' of the context is the outcome": {"X": X.assign(revenue=100 * y)},
    "'user'.*like an id": {"X": X.assign(user=[f"u{i}" for i in range(n)])},
    "'spend' of X holds numbers as text, and also 'n/a'": {
        "X": X.assign(spend=with_cell(X.spend.astype(str), "n/a"))
    },
    "'spend' of X is infinite in row 7": {"X": X.assign(spend=with_cell(X.spend, np.inf))},
    "limit is 5,000": {"X": np.zeros((n, 5001))},
    "two rows each": {"action": np.arange(n).astype(str)},
    "No row has the source 'trail'": {"source": ["trial", "log"] * 150, "randomized": "trail"},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_named(message):
    with pytest.raises(ValueError, match=message):
        answer(**REFUSALS[message])


def test_a_numeric_id_is_flagged_by_name():
    with pytest.warns(UserWarning, match="'customer' looks like an id"):
        fitted = PolicyEvaluator("kernel").fit(X.assign(customer=shuffled + 1000), y, action)
    [finding] = (
        each for each in fitted.evaluate(1).diagnostics.warnings if each.code == "odd_column"
    )
    assert "'customer'" in finding


def test_many_whole_numbers_may_be_amounts():
    with pytest.warns(UserWarning, match="action_type to 'continuous'"):
        assert PolicyEvaluator("kernel").fit(X, y, shuffled % 30).action_type_ == "discrete"


def test_another_population_is_matched_by_name():
    fitted = PolicyEvaluator("kernel", random_state=0).fit(X, y, action)
    assert fitted.evaluate(1, X=X[["city", "age", "spend"]]).value == fitted.evaluate(1, X=X).value
    with pytest.raises(ValueError, match=r"lacks the log's column 'spend'\. Did you mean 'spent'"):
        fitted.evaluate(1, X=X.rename(columns={"spend": "spent"}))


def test_a_rounded_copy_of_the_outcome_is_flagged():
    outcome = y + X.spend
    with pytest.warns(UserWarning, match="'copy' of the context is almost the outcome"):
        answer(X.assign(copy=outcome.round(1)), outcome)


def test_a_sentinel_value_does_not_erase_a_confounder():
    rng = np.random.default_rng(2)
    x = rng.normal(size=800)
    treated = x + rng.logistic(size=800) > 0
    context, outcome = np.r_[[-9999] * 3, x[3:]], 2 * x + treated + 0.5 * rng.normal(size=800)
    with pytest.warns(UserWarning, match="holds -9999, far from every other value"):
        fitted = PolicyEvaluator("kernel", random_state=0).fit(context, outcome, treated)
    assert fitted.compare(True, False).value == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("value", "message"), [(-999, "is -999 in row 7.*marks a gap"), (5000, "5000 in row 7 makes")]
)
def test_a_wild_outcome_is_named(value, message):
    with pytest.warns(UserWarning, match=message):
        fitted = PolicyEvaluator("kernel").fit(X, np.where(np.arange(n) == 7, value, y), action)
    assert "odd_outcome" in fitted.evaluate(1).diagnostics.codes


def test_probabilities_follow_their_labels():
    fitted = PolicyEvaluator("kernel", random_state=0).fit(
        X[["spend", "age"]], y, np.where(action, 10, 2)
    )
    model = LogisticRegression().fit(
        X[["spend", "age"]].to_numpy(), np.where(X.spend > 0, "10", "2")
    )
    ten = model.predict_proba(X[["spend", "age"]].to_numpy())[:, 0]
    expected = fitted.evaluate({10: ten, 2: 1 - ten}).value
    with pytest.warns(UserWarning, match="feature names"):
        assert fitted.evaluate(model.predict_proba).value == pytest.approx(expected)
        reordered = fitted.evaluate(model.predict_proba, X=X[["age", "spend"]])
    assert reordered.value == pytest.approx(expected, abs=0.03)


def test_an_ordered_categorical_keeps_its_order():
    levels = pd.Categorical(np.where(action, "high", "low"), ["low", "high"], ordered=True)
    assert PolicyEvaluator("kernel").fit(X, y, levels).actions_.tolist() == ["low", "high"]
