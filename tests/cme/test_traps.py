"""Inputs that invite a confident wrong answer, or a needless alarm."""

import subprocess
import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from cme import CounterfactualMeanEmbedding, PolicyEvaluator, TreatmentEffect
from cme.kernels import Gaussian
from cme.results.display import rounded, shown

rng, n = np.random.default_rng(0), 600
X = pd.DataFrame({"age": rng.normal(size=n), "spend": rng.normal(size=n)})
t = (rng.random(n) < expit(X.age / 2)).to_numpy().astype(int)
y = X.age.to_numpy() + t + rng.normal(size=n)
bought, value = 1.0 * (y > 1.2), rng.exponential(40, n)

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:X .* feature names", "ignore:.*makes over half"
)


def effect(X=X, y=y, t=t, **more):
    return TreatmentEffect(random_state=0, outcome_model="kernel").fit(X, y, t, **more)


@pytest.mark.parametrize("context", [X, None])
def test_an_effect_without_noise(context):
    found = effect(context, 3.0 * t).effect_
    assert found.value == pytest.approx(3, abs=1e-3) and found.verdict == "better"


def test_a_subgroup_that_is_one_cluster():
    site = np.arange(n) // 30
    found = effect(groups=site).subgroups(site == 0)[True]
    assert found.verdict == "unreliable" and found.value != 0 and found.stderr == np.inf


@pytest.mark.parametrize(
    ("outcome", "column"),
    [
        (bought, value * bought),
        (bought, value * bought * (rng.random(n) < 0.6)),
        (bought, np.where(bought * value > 10, value, np.nan)),
        (bought, np.where(bought * value > 10, rng.choice(["card", "cash"], n), "none")),
        (1 - bought, value * bought),
        (bought, value * (bought != (np.arange(n) % 50 == 0))),
        (value * bought, bought),
        (bought, y),
        (np.exp(y / 2), y),
    ],
)
def test_a_sibling_of_the_outcome(outcome, column):
    with pytest.warns(UserWarning, match="'sibling' of the context gives the outcome away,"):
        found = effect(X.assign(sibling=column), outcome).effect_
    assert found.verdict == "unreliable" and repr(found).count("gives the outcome away") == 1


def test_columns_that_add_up_to_the_outcome():
    with pytest.warns(UserWarning, match="computed from 'age', 'after' of the context"):
        assert effect(X.assign(after=X.age + y)).effect_.verdict == "unreliable"


def test_members_who_stay_members_are_a_warning():
    with pytest.warns(UserWarning, match="'member' of the context gives the outcome away in part"):
        found = effect(X.assign(member=value > 80), np.maximum(value > 80, bought)).effect_
    assert found.diagnostics.reliable


def test_one_customer_who_always_buys_is_no_leak():
    loyal, coins = np.arange(4000) < 100, np.random.default_rng(1).random((3, 4000))
    context = np.column_stack([loyal, coins[0]])
    assert effect(context, loyal | (coins[1] < 0.5), coins[2] < 0.5).effect_.diagnostics.reliable


def test_a_column_that_only_rules_the_outcome_out_is_a_warning():
    with pytest.warns(UserWarning, match="'visit' of the context gives the outcome away in part"):
        assert effect(
            X.assign(visit=(bought > 0) | (value > 40)), bought
        ).effect_.diagnostics.reliable


@pytest.mark.parametrize(
    ("context", "outcome", "copies"),
    [
        (X, y, np.where(t, 4, 1)),
        (X, bought, np.where(t, rng.poisson(2, n) + 1, 1)),
        (X > 0, y, np.where(t, rng.poisson(2, n) + 1, 1)),
        (X.iloc[:, :0], y, np.where(t, 4, 1)),
    ],
)
def test_oversampled_rows_are_named(context, outcome, copies):
    rows = np.repeat(np.arange(n), copies)
    columns = context.iloc[rows], outcome[rows], t[rows]
    message = f"{len(rows) - n:,} of {len(rows):,} rows repeat.*groups.*sample_weight"
    with pytest.warns(UserWarning, match=message):
        assert effect(*columns).effect_.verdict == "unreliable"
    assert effect(*columns, groups=rows).effect_.diagnostics.reliable


def test_coarse_columns_repeat_without_alarm():
    for context, outcome in ((X.round(), y.round()), (None, y.round(2) + 50 * t)):
        assert effect(context, outcome).effect_.diagnostics.reliable


@pytest.mark.parametrize("control", ["control", "Placebo", "no_email", "untreated", "usualCare"])
def test_a_control_that_does_not_sort_first(control):
    arm = np.where(t, "Active", control)
    fitted = effect(t=arm)
    assert fitted.control_ == control and not fitted.effect_.diagnostics.warnings


def test_a_name_that_only_begins_like_a_control_is_not_one():
    assert effect(t=np.where(t, "notice", "letter")).control_ == "letter"


@pytest.mark.parametrize("copy", [np.array([*"xyz"])[t + (value > 40)], 7 * (t + (value > 40))])
def test_the_action_in_the_context(copy):
    with pytest.warns(UserWarning, match="'arm' of the context is the action itself"):
        evaluator = PolicyEvaluator("kernel").fit(X.assign(arm=copy), y, t + (value > 40))
    assert evaluator.compare(t + (value > 40)).verdict == "unreliable"


def test_a_heavy_tail_is_marked():
    def reliable(sigma, seed):
        outcome = np.random.default_rng(seed).lognormal(0, sigma, n)
        return effect(None, outcome).effect_.diagnostics.reliable

    assert not any(reliable(3, seed) for seed in range(10))
    assert all(reliable(1, seed) for seed in range(10))


def test_a_rate_s_interval_stays_within_its_bounds():
    clicks = 1.0 * np.isin(np.arange(n), [np.flatnonzero(t)[0], *np.flatnonzero(t == 0)[:8]])
    for sign in (1, -1):
        rate = effect(y=clicks if sign > 0 else 1 - clicks).arms()[1]
        edge = rate.interval()[sign < 0]
        assert (
            edge == (sign < 0) and rate.value != edge and sign * (rate.value - edge) < rate.stderr
        )


def test_predictions_match_columns_by_name():
    fitted, swapped = effect(y=y + 2 * t * X.spend), dd.from_pandas(X[["spend", "age"]], 2)
    np.testing.assert_allclose(fitted.predict(swapped), fitted.predict(X))
    core = CounterfactualMeanEmbedding(rank=20).fit(X, y)
    np.testing.assert_allclose(core.predict(swapped), core.predict(X))


@pytest.mark.parametrize("kernel", [None, Gaussian()])
@pytest.mark.parametrize("fitted_on", [X, X.to_numpy()])
@pytest.mark.parametrize("asked", [X[["age"]], X[["age"]].to_numpy()])
def test_too_few_columns_are_refused(kernel, fitted_on, asked):
    core = CounterfactualMeanEmbedding(kernel, ridge=0.1, rank=5).fit(fitted_on, y)
    with pytest.raises(ValueError, match=r"column|features"):
        core.predict(asked)


def test_a_lazy_merge_gives_the_answer_in_memory():
    left = dd.from_pandas(X.assign(user=np.arange(n)), npartitions=4)
    right = pd.DataFrame({"user": np.arange(n), "y": y, "t": t}).sample(frac=1, random_state=0)
    table = left.merge(dd.from_pandas(right, npartitions=3, sort=False), on="user")
    fitted = effect(table[list(X)], table.y, table.t)
    assert fitted.effect_.value == pytest.approx(effect().effect_.value, abs=1e-6)
    for outcome in (table.y.compute(), left.merge(table[["user", "y"]], on="user").y):
        with pytest.raises(ValueError, match=r"y cannot be matched.*persist"):
            effect(table[list(X)], outcome, table.t)
    with pytest.raises(ValueError, match=r"by cannot be matched.*persist"):
        fitted.subgroups(table.age > 0)


def test_a_table_that_changes_between_readings():
    table = dd.from_pandas(X, npartitions=2).map_partitions(lambda part: part.sample(frac=1))
    with pytest.raises(ValueError, match="when it was read again"):
        effect(table)


@pytest.mark.parametrize("gap", ["NA", "", "null"])
def test_a_gap_among_numbered_treatments(gap):
    with pytest.raises(ValueError, match="treatment is missing in row 7"):
        effect(t=np.where(np.arange(n) % 10 == 7, gap, t.astype(str)))


def test_a_context_of_constants():
    with pytest.warns(UserWarning, match="No column of the context varies"):
        found = effect(X.assign(age=1, spend="same")).effect_
    assert found.value == pytest.approx(y[t == 1].mean() - y[t == 0].mean())


@pytest.mark.parametrize("seed", range(3))
def test_a_cluster_randomised_trial_is_reliable(seed):
    rng, school = np.random.default_rng(seed), np.arange(1600) // 40
    arm, size, shock = (rng.permutation(40) % 2)[school], *rng.normal(size=(2, 40))[:, school]
    context = pd.DataFrame({"size": size, "age": rng.normal(size=1600)})
    outcome = arm + size + 0.3 * shock + rng.normal(size=1600)
    found = effect(context, outcome, arm, groups=school).effect_
    assert found.diagnostics.reliable and abs(found.value - 1) < 3 * found.stderr < 0.6
    assert effect(context, outcome, size > 0, groups=school).effect_.verdict == "unreliable"


def test_two_treatments_and_two_subgroup_columns():
    both = pd.DataFrame({"email": t, "sms": value > 30})
    context = X.assign(old=X.age > 0, rich=X.spend > 0)
    fitted = effect(context, y + 2 * both.sms + 3 * t * both.sms, both)
    assert fitted.control_ == "email=0, sms=False"
    assert [e.value for e in fitted.effects_.values()] == pytest.approx([2, 1, 6], abs=0.35)
    groups = fitted.subgroups(["old", "rich"], "email=1, sms=True")
    assert list(groups)[1] == "old=False, rich=True"
    assert [e.value for e in groups.values()] == pytest.approx([6] * 4, abs=0.7)


def test_numbers_read_plainly():
    assert [shown(v) for v in (-15690.2, 0.000012345, -0.0, 2.5)] == [
        "-15,690",
        "0.00001234",
        "0",
        "2.5",
    ]
    assert rounded(-0.001, 0.5) == "0.00" and rounded(1234567.8, 0) == "1,234,568"


def test_the_warning_filters_are_left_alone():
    code = (
        "import numpy as np, warnings; before = warnings.filters[:]; import cme;"
        "x = np.random.default_rng(0).normal(size=(3, 99));"
        "cme.TreatmentEffect().fit(x[0], x[1], x[2] > 0).test(); print(warnings.filters == before)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "True"
